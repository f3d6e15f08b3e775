/* A double of libcuda, with cuda.h's signatures, for the real cuda-bindings to load. It runs no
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

static int cuInit(unsigned flags) {
    NEED(!flags, INVALID_VALUE);
    initialized = 1;
    return setting("DOUBLE_INIT_ERROR", OK);
}
static int cuDriverGetVersion(int *version) {
    *version = setting("DOUBLE_VERSION", 13000);
    return OK;
}
static int cuDeviceGet(int *device, int ordinal) {
    NEED(initialized, NOT_INITIALIZED);
    *device = ordinal;
    return OK;
}
static int cuDeviceGetName(char *name, int length, int device) {
    NEED(length > 32 && !device, INVALID_VALUE);
    strcpy(name, "libcuda double (emulated)");
    return OK;
}
static int cuDeviceGetUuid(unsigned char *uuid, int device) {
    for (int i = 0; i < 16; i++) uuid[i] = 17 * i;
    return device ? INVALID_VALUE : OK;
}
static int cuDeviceGetAttribute(int *value, int attribute, int device) {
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
static int cuDevicePrimaryCtxRetain(void **handle, int device) {
    *handle = &context;
    return device ? INVALID_VALUE : OK;
}
static int cuCtxSetCurrent(void *handle) {
    current = handle;
    return OK;
}
static int cuModuleLoadData(void **handle, const char *image) {
    IN_CONTEXT;
    NEED(!memcmp(image, "\177ELF", 4), INVALID_IMAGE);
    *handle = &module;
    return OK;
}
static int cuModuleGetFunction(void **handle, void *from, const char *name) {
    NEED(from == &module, INVALID_HANDLE);
    NEED(!strcmp(name, "work"), NOT_FOUND);
    *handle = &function;
    return OK;
}
static int cuMemAlloc(pointer_t *pointer, size_t bytes) {
    IN_CONTEXT;
    NEED(bytes <= 1 << 30, OUT_OF_MEMORY);
    *pointer = bytes == sizeof counter ? (pointer_t)&counter : 1;
    return OK;
}
static int cuMemsetD32(pointer_t pointer, unsigned value, size_t count) {
    NEED(pointer == (pointer_t)&counter && count == 1, INVALID_VALUE);
    counter = value;
    return OK;
}
static int cuMemcpyDtoH(void *host, pointer_t pointer, size_t bytes) {
    NEED(pointer == (pointer_t)&counter && bytes == sizeof counter, INVALID_VALUE);
    memcpy(host, &counter, bytes);
    return OK;
}
static int cuLaunchKernel(void *handle, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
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
static int cuEventCreate(float **event, unsigned flags) {
    IN_CONTEXT;
    NEED(flags <= 1, INVALID_VALUE); /* 2 would disable timing */
    *event = &events[events_made++];
    return OK;
}
static int cuEventRecord(float *event, void *stream) {
    *event = now_ms;
    return stream ? INVALID_HANDLE : OK;
}
static int cuEventSynchronize(float *event) { return event ? OK : INVALID_HANDLE; }
static int cuEventElapsedTime(float *ms, float *start, float *end) {
    *ms = *end - *start;
    return OK;
}

#define OFFER(name) if (!strcmp(symbol, #name)) *found = (void *)name
int cuGetProcAddress_v2(const char *symbol, void **found, int version, pointer_t flags, int *why) {
    (void)flags;
    *found = NULL;
    if (version <= setting("DOUBLE_VERSION", 13000)) {
        OFFER(cuInit); OFFER(cuDriverGetVersion); OFFER(cuDeviceGet); OFFER(cuDeviceGetName);
        OFFER(cuDeviceGetUuid); OFFER(cuDeviceGetAttribute); OFFER(cuDevicePrimaryCtxRetain);
        OFFER(cuCtxSetCurrent); OFFER(cuModuleLoadData); OFFER(cuModuleGetFunction);
        OFFER(cuMemAlloc); OFFER(cuMemsetD32); OFFER(cuMemcpyDtoH); OFFER(cuLaunchKernel);
        OFFER(cuEventCreate); OFFER(cuEventRecord); OFFER(cuEventSynchronize);
        OFFER(cuEventElapsedTime);
    }
    if (why) *why = !*found;
    return OK;
}
