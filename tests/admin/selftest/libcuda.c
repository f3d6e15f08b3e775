/* A double of libcuda, with cuda.h's signatures, under the names that it exports. It runs no
 * kernel. It refuses arguments and orders of calls that the driver would refuse. */
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_IMAGE = 200, INVALID_CONTEXT };
enum { INVALID_HANDLE = 400, NOT_FOUND = 500 };
typedef unsigned long long pointer_t;

static int initialized, context, module, function, events_made;
static void *current;
static float now_ms, events[8];
static unsigned counter = 12345; /* new memory holds anything */

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}
#define NEED(condition, error) if (!(condition)) return error
#define IN_CONTEXT NEED(current == &context, INVALID_CONTEXT)

int cuInit(unsigned flags) {
    NEED(!flags, INVALID_VALUE);
    initialized = 1;
    return setting("DOUBLE_INIT_ERROR", OK);
}
int cuDriverGetVersion(int *version) {
    *version = setting("DOUBLE_VERSION", 13000);
    return OK;
}
int cuDeviceGet(int *device, int ordinal) {
    NEED(initialized, NOT_INITIALIZED);
    *device = ordinal;
    return OK;
}
int cuDeviceGetName(char *name, int length, int device) {
    NEED(length > 32 && !device, INVALID_VALUE);
    strcpy(name, "libcuda double (emulated)");
    return OK;
}
int cuDeviceGetUuid(unsigned char *uuid, int device) {
    for (int i = 0; i < 16; i++) uuid[i] = 17 * i;
    return device ? INVALID_VALUE : OK;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    NEED(!device, INVALID_VALUE);
    switch (attribute) {
    case 16: *value = 108; return OK;
    case 75: *value = 8; return OK;
    case 76: *value = 0; return OK;
    case 133:
        NEED(setting("DOUBLE_VERSION", 13000) >= 12030, INVALID_VALUE);
        *value = setting("DOUBLE_MPS", 0);
        return OK;
    }
    return INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(void **handle, int device) {
    *handle = &context;
    return device ? INVALID_VALUE : OK;
}
int cuCtxSetCurrent(void *handle) {
    current = handle;
    return OK;
}
int cuModuleLoadData(void **handle, const char *image) {
    IN_CONTEXT;
    NEED(!memcmp(image, "\177ELF", 4) || strstr(image, ".entry work("), INVALID_IMAGE);
    *handle = &module;
    return OK;
}
int cuModuleGetFunction(void **handle, void *from, const char *name) {
    NEED(from == &module, INVALID_HANDLE);
    NEED(!strcmp(name, "work"), NOT_FOUND);
    *handle = &function;
    return OK;
}
int cuMemAlloc_v2(pointer_t *pointer, size_t bytes) {
    IN_CONTEXT;
    NEED(bytes <= 1 << 30, OUT_OF_MEMORY);
    *pointer = bytes == sizeof counter ? (pointer_t)&counter : 1;
    return OK;
}
int cuMemsetD32_v2(pointer_t pointer, unsigned value, size_t count) {
    NEED(pointer == (pointer_t)&counter && count == 1, INVALID_VALUE);
    counter = value;
    return OK;
}
int cuMemcpyDtoH_v2(void *host, pointer_t pointer, size_t bytes) {
    NEED(pointer == (pointer_t)&counter && bytes == sizeof counter, INVALID_VALUE);
    memcpy(host, &counter, bytes);
    return OK;
}
int cuLaunchKernel(void *handle, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                   unsigned by, unsigned bz, unsigned shared, void *stream,
                   void **arguments, void **extra) {
    IN_CONTEXT;
    NEED(handle == &function && !stream, INVALID_HANDLE);
    NEED(bx * by * bz > 0 && bx * by * bz <= 1024 && !shared && !extra, INVALID_VALUE);
    NEED(*(unsigned **)arguments[1] == &counter, INVALID_VALUE);
    now_ms += *(unsigned *)arguments[0] / 1000.0f; /* a round takes a microsecond */
    counter += gx * gy * gz - setting("DOUBLE_LOST_BLOCKS", 0);
    return OK;
}
int cuEventCreate(float **event, unsigned flags) {
    IN_CONTEXT;
    NEED(flags <= 1, INVALID_VALUE); /* 2 would disable timing */
    *event = &events[events_made++];
    return OK;
}
int cuEventRecord(float *event, void *stream) {
    *event = now_ms;
    return stream ? INVALID_HANDLE : OK;
}
int cuEventSynchronize(float *event) { return event ? OK : INVALID_HANDLE; }
int cuEventElapsedTime(float *ms, float *start, float *end) {
    *ms = *end - *start;
    return OK;
}
int cuGetErrorName(int error, const char **name) {
    *name = error == 805 ? "CUDA_ERROR_MPS_CONNECTION_FAILED" : NULL;
    return *name ? OK : INVALID_VALUE;
}
int cuCheckpointProcessLock(int pid, const char *arguments) {
    static const char defaults[64];
    return pid == 77 && !memcmp(arguments, defaults, sizeof defaults) ? OK : INVALID_VALUE;
}
int cuGetExportTable(void) { return NOT_FOUND; } /* NVRTC asks for the driver's cache */
