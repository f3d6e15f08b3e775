/* libnvidia-ml.so.1 for the emulated GPU: enough of NVML for nvidia-ml-py to run unchanged.
 *
 * Each call makes its own connection to the node's emulator. That is what makes the library safe
 * across threads and forks, and lets it outlive a restart of the emulator. */
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, TIMEOUT = 10, GPU_IS_LOST = 15, UNKNOWN = 999,
};
enum { TIMEOUT_S = 5, REPLY_BYTES = 16384, MIB_SHIFT = 20 };

typedef unsigned long long u64;
typedef void *handle_t; /* the GPU's index plus one */
typedef struct { u64 total, free, used; } memory_t;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2_t;
typedef struct { unsigned gpu, memory; } utilization_t;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } process_t;
typedef struct { unsigned pid; u64 time_us; unsigned sm, memory, encoder, decoder; } sample_t;

#define TRY(call) do { int status_ = (call); if (status_ != SUCCESS) return status_; } while (0)
#define NEED(condition) do { if (!(condition)) return INVALID_ARGUMENT; } while (0)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct driver { struct sockaddr_un address; unsigned users, gpus; } shared;

static int get_driver(struct driver *driver) {
    pthread_mutex_lock(&lock);
    *driver = shared;
    pthread_mutex_unlock(&lock);
    return driver->users ? SUCCESS : UNINITIALIZED;
}

static int failure(void) { return errno == EAGAIN ? TIMEOUT : GPU_IS_LOST; }

static int converse(int fd, const struct sockaddr_un *address, const char *request, char *reply) {
    struct timeval limit = {.tv_sec = TIMEOUT_S};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    while (connect(fd, (const struct sockaddr *)address, sizeof *address) < 0)
        if (errno != EINTR) return failure();
    if (send(fd, request, strlen(request), MSG_NOSIGNAL) < 0) return failure();
    for (size_t length = 0; length < REPLY_BYTES;) {
        ssize_t got = recv(fd, reply + length, REPLY_BYTES - length, 0);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return got ? failure() : GPU_IS_LOST;
        length += (size_t)got;
        if (reply[length - 1] == '\n') {
            reply[length - 1] = '\0';
            return reply[0] == '{' ? GPU_IS_LOST : SUCCESS; /* only refusals come as JSON */
        }
    }
    return UNKNOWN;
}

static int ask_at(const struct sockaddr_un *address, const char *query, unsigned index,
                  u64 since_us, char *reply) {
    char request[128];
    snprintf(request, sizeof request,
             "{\"op\":\"nvml\",\"query\":\"%s\",\"index\":%u,\"since_us\":%llu}\n", query, index,
             since_us);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return UNKNOWN;
    int status = converse(fd, address, request, reply);
    close(fd);
    return status;
}

static unsigned index_of(handle_t gpu) { return (unsigned)((uintptr_t)gpu - 1); }

static int check(handle_t gpu, struct driver *driver) {
    TRY(get_driver(driver));
    NEED(index_of(gpu) < driver->gpus);
    return SUCCESS;
}

static int ask(handle_t gpu, const char *query, u64 since_us, char *reply) {
    struct driver driver;
    TRY(check(gpu, &driver));
    return ask_at(&driver.address, query, index_of(gpu), since_us, reply);
}

static u64 next_number(char **cursor) { return strtoull(*cursor, cursor, 10); }

static unsigned count_numbers(char *cursor) {
    unsigned count = 0;
    for (char *last = NULL; *cursor && cursor != last; count++) {
        last = cursor;
        next_number(&cursor);
    }
    return count;
}

static int copy_text(const char *text, char *out, unsigned size) {
    NEED(out);
    if (strlen(text) >= size) return INSUFFICIENT_SIZE;
    memcpy(out, text, strlen(text) + 1);
    return SUCCESS;
}

static int get_text(handle_t gpu, const char *query, char *out, unsigned size) {
    char reply[REPLY_BYTES];
    TRY(ask(gpu, query, 0, reply));
    return copy_text(reply, out, size);
}

static int get_constant(handle_t gpu, unsigned value, unsigned *out) {
    struct driver driver;
    TRY(check(gpu, &driver));
    NEED(out);
    *out = value;
    return SUCCESS;
}

/* NVML's lists: *count is the room on entry, and the number of rows on return. */
static int fit(unsigned rows, unsigned *count, const void *array) {
    NEED(count);
    unsigned room = array ? *count : 0;
    *count = rows;
    return rows > room ? INSUFFICIENT_SIZE : SUCCESS;
}

static int get_processes(handle_t gpu, const char *query, unsigned *count, process_t *processes) {
    char reply[REPLY_BYTES], *cursor = reply;
    TRY(ask(gpu, query, 0, reply));
    TRY(fit(count_numbers(reply) / 2, count, processes));
    for (unsigned i = 0; i < *count; i++) {
        processes[i].pid = (unsigned)next_number(&cursor);
        processes[i].memory = next_number(&cursor) << MIB_SHIFT;
        processes[i].gpu_instance = processes[i].compute_instance = UINT32_MAX; /* no MIG */
    }
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    const char *folder = getenv("COLO_EMULATOR"), *node = getenv("SLURMD_NODENAME");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char reply[REPLY_BYTES], *cursor = reply;
    if (!folder || !node) return DRIVER_NOT_LOADED;
    int length = snprintf(address.sun_path, sizeof address.sun_path, "%s/%s.sock", folder, node);
    if (length < 0 || (size_t)length >= sizeof address.sun_path) return DRIVER_NOT_LOADED;
    int status = ask_at(&address, "count", 0, 0, reply);
    if (status != SUCCESS) return status == TIMEOUT ? TIMEOUT : DRIVER_NOT_LOADED;
    pthread_mutex_lock(&lock);
    shared = (struct driver){address, shared.users + 1, (unsigned)next_number(&cursor)};
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    pthread_mutex_lock(&lock);
    int status = shared.users ? SUCCESS : UNINITIALIZED;
    if (shared.users) shared.users--;
    pthread_mutex_unlock(&lock);
    return status;
}

const char *nvmlErrorString(int status) {
    switch (status) {
    case SUCCESS: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case NOT_FOUND: return "Not Found";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case TIMEOUT: return "Timeout";
    case GPU_IS_LOST: return "GPU is lost";
    default: return "Unknown Error";
    }
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    struct driver driver;
    TRY(get_driver(&driver));
    return copy_text("580.0.0", out, size);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    struct driver driver;
    TRY(get_driver(&driver));
    NEED(count);
    *count = driver.gpus;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle_t *gpu) {
    unsigned count;
    TRY(nvmlDeviceGetCount_v2(&count));
    NEED(gpu && index < count);
    *gpu = (handle_t)((uintptr_t)index + 1);
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, handle_t *gpu) {
    unsigned count;
    char reply[REPLY_BYTES];
    TRY(nvmlDeviceGetCount_v2(&count));
    NEED(uuid);
    for (unsigned index = 0; index < count; index++) {
        TRY(nvmlDeviceGetHandleByIndex_v2(index, gpu));
        TRY(ask(*gpu, "uuid", 0, reply));
        if (strcmp(reply, uuid) == 0) return SUCCESS;
    }
    return NOT_FOUND;
}

int nvmlDeviceGetName(handle_t gpu, char *out, unsigned size) {
    return get_text(gpu, "name", out, size);
}

int nvmlDeviceGetUUID(handle_t gpu, char *out, unsigned size) {
    return get_text(gpu, "uuid", out, size);
}

int nvmlDeviceGetIndex(handle_t gpu, unsigned *out) {
    return get_constant(gpu, index_of(gpu), out);
}

int nvmlDeviceGetMinorNumber(handle_t gpu, unsigned *out) { return nvmlDeviceGetIndex(gpu, out); }

int nvmlDeviceGetComputeMode(handle_t gpu, unsigned *mode) {
    return get_constant(gpu, 0, mode); /* DEFAULT */
}

int nvmlDeviceGetMigMode(handle_t gpu, unsigned *current, unsigned *pending) {
    char reply[REPLY_BYTES], *cursor = reply;
    TRY(ask(gpu, "mig", 0, reply));
    TRY(get_constant(gpu, (unsigned)next_number(&cursor), current));
    return get_constant(gpu, *current, pending);
}

/* GPUs 0 and 1 are linked, 2 and 3, and so on. */
int nvmlDeviceGetP2PStatus(handle_t gpu, handle_t peer, unsigned capability, unsigned *status) {
    enum { NVLINK = 2, OK = 0, NO_LINK = 5 };
    int linked = capability != NVLINK || (index_of(gpu) ^ 1) == index_of(peer);
    return get_constant(gpu, linked ? OK : NO_LINK, status);
}

int nvmlDeviceGetCudaComputeCapability(handle_t gpu, unsigned *major, unsigned *minor) {
    char reply[REPLY_BYTES], *cursor = reply;
    TRY(ask(gpu, "major", 0, reply));
    TRY(get_constant(gpu, (unsigned)next_number(&cursor), major));
    return get_constant(gpu, 0, minor);
}

int nvmlDeviceGetMemoryInfo_v2(handle_t gpu, memory_v2_t *memory) {
    char reply[REPLY_BYTES], *cursor = reply;
    NEED(memory);
    TRY(ask(gpu, "memory", 0, reply));
    if (!reply[0]) return NOT_SUPPORTED;
    memory->total = next_number(&cursor) << MIB_SHIFT;
    memory->used = next_number(&cursor) << MIB_SHIFT;
    memory->reserved = next_number(&cursor) << MIB_SHIFT;
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(handle_t gpu, memory_t *memory) {
    memory_v2_t split;
    NEED(memory);
    TRY(nvmlDeviceGetMemoryInfo_v2(gpu, &split));
    *memory = (memory_t){split.total, split.free, split.used + split.reserved};
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(handle_t gpu, utilization_t *utilization) {
    char reply[REPLY_BYTES], *cursor = reply;
    NEED(utilization);
    TRY(ask(gpu, "utilization", 0, reply));
    *utilization = (utilization_t){.gpu = (unsigned)next_number(&cursor)};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle_t gpu, unsigned *count, process_t *processes) {
    return get_processes(gpu, "compute", count, processes);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(handle_t gpu, unsigned *count,
                                               process_t *processes) {
    return get_processes(gpu, "mps", count, processes);
}

int nvmlDeviceGetProcessUtilization(handle_t gpu, sample_t *samples, unsigned *count,
                                    u64 since_us) {
    char reply[REPLY_BYTES], *cursor = reply;
    TRY(ask(gpu, "activity", since_us, reply));
    TRY(fit(count_numbers(reply) / 3, count, samples));
    for (unsigned i = 0; i < *count; i++) {
        samples[i] = (sample_t){.pid = (unsigned)next_number(&cursor)};
        samples[i].time_us = next_number(&cursor);
        samples[i].sm = (unsigned)next_number(&cursor);
    }
    return *count ? SUCCESS : NOT_FOUND;
}
