/* A stand-in for libcuda.so.1 on emulated GPUs: some documented calls, from any number of threads.
 *
 * Each GPU in CUDA_VISIBLE_DEVICES has one context, which takes memory, and one queue for all its
 * streams. Launches and events share the queue's places, and block while it is full. A thread that
 * has chosen no context has the first GPU's. Memory holds real bytes.
 * The selftest's `work(rounds, blocks_done)` takes `rounds` microseconds for every 2048 blocks, and a
 * function named `width_0.75` is the same with that width. Any other compiled kernel takes 10 us.
 * Two more use `words` words that lie `stride` apart: `stir(data, words, stride, value)` sets each to
 * 31 times itself plus the value, and `checksum(data, words, stride, sum)` adds them to `*sum`.
 * A process captures one stream at a time, and a graph holds only kernels.
 * Link it with -Bsymbolic, as NVIDIA's is.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum {
	SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED,
	NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600,
	ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, UNKNOWN = 999,
};
#define GPUS 16
#define DEPTH 1024 /* launches and events that may be queued before the next one blocks */
#define CONTEXT_MIB 512
#define MIB (1ULL << 20)
#define LINE 1024

/* What a queued kernel will do to memory. */
struct effect { enum { NOTHING, ADD, STIR, CHECKSUM } sort; uint32_t *data, *sum, value; uint64_t words, stride; };

struct launch { double work_ns, width; struct effect effect; struct launch *next; };
struct graph { void *stream; struct gpu *gpu; struct launch *first, **end; };
static struct graph *_Atomic capture;

/* A pointer to one is its context. `lock` guards all that changes once it is open. */
static struct gpu {
	int node, failure;
	bool is_open, has_context;
	FILE *replies;
	char grant[LINE], answer[LINE];
	uint64_t launched, ended;
	unsigned queued_events, events_after[DEPTH + 1]; /* in all, and behind each queued launch */
	struct event *events;
	struct effect effects[DEPTH + 1];
	unsigned peers; /* the devices that may use its plain memory */
} gpus[GPUS];

struct module { bool is_compiled; };
struct function { char name[256]; double width; bool is_work; int effect; };
/* It happens when the launches before it have ended. */
struct event { struct gpu *gpu; uint64_t launches; double at_s; struct event *next; };
static struct block { char *start; size_t bytes; struct gpu *gpu; struct block *next; } *blocks;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, asking = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;
static _Atomic int count; /* of GPUs, from cuInit on */
static _Thread_local struct gpu *current = gpus, *pushed[8];
static _Thread_local int depth;
static char reason[LINE];

#define LOCKED(value) ({ \
	pthread_mutex_lock(&lock); \
	__auto_type value_ = value; \
	pthread_mutex_unlock(&lock); \
	value_; \
})

static double now_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static const char *after(const char *text, const char *start)
{
	const char *found = strstr(text, start);

	return found ? found + strlen(start) : "";
}

static int connect_to(const char *folder, const char *name, const char *suffix)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	snprintf(address.sun_path, sizeof(address.sun_path), "%s/%s%s", folder ? folder : "", name ? name : "", suffix);
	if (connect(line, (struct sockaddr *)&address, sizeof(address)) == 0)
		return line;
	close(line);
	return -1;
}

#define SAY(line, ...) ({ \
	char text_[4 * LINE]; \
	snprintf(text_, sizeof(text_), __VA_ARGS__); \
	send(line, text_, strlen(text_), MSG_NOSIGNAL); \
})

/* The emulator's errors read "CUDA error 807: ...". */
static int refuse(const char *reply)
{
	int code = atoi(after(reply, "CUDA error "));

	snprintf(reason, sizeof(reason), "%s", *reply ? after(reply, "\"error\": \"") : "the emulated GPU has gone");
	reason[strcspn(reason, "\"")] = '\0';
	return strstr(reply, "out of memory") ? OUT_OF_MEMORY : code ? code : UNKNOWN;
}

static void take_effect(struct gpu *gpu, struct effect *effect);

static void end_launch(struct gpu *gpu, double at_s)
{
	unsigned *behind = &gpu->events_after[++gpu->ended % (DEPTH + 1)];

	take_effect(gpu, &gpu->effects[gpu->ended % (DEPTH + 1)]);
	gpu->queued_events -= *behind;
	*behind = 0;
	for (struct event *event = gpu->events; event; event = event->next)
		if (event->launches == gpu->ended && event->at_s < at_s)
			event->at_s = at_s;
}

static void *listen_to_node(void *which)
{
	struct gpu *gpu = which;

	for (bool open = true; open;) {
		char reply[LINE] = "";

		open = fgets(reply, sizeof(reply), gpu->replies);
		pthread_mutex_lock(&lock);
		if (strstr(reply, "\"ended_ns\"")) {
			end_launch(gpu, atof(after(reply, ": ")) / 1e9);
		} else if (!open || (strstr(reply, "\"error\"") && !strstr(reply, "out of memory"))) {
			gpu->failure = gpu->failure ? gpu->failure : refuse(reply);
			open = false;
		} else {
			strcpy(gpu->answer, reply);
		}
		pthread_cond_broadcast(&news);
		pthread_mutex_unlock(&lock);
	}
	return NULL;
}

static int ask(struct gpu *gpu, const char *request, char reply[LINE])
{
	int result;

	pthread_mutex_lock(&asking);
	pthread_mutex_lock(&lock);
	*gpu->answer = '\0';
	SAY(gpu->node, "%s\n", request);
	while (!*gpu->answer && !gpu->failure)
		pthread_cond_wait(&news, &lock);
	strcpy(reply, gpu->answer);
	result = gpu->failure ? gpu->failure : strstr(reply, "\"error\"") ? refuse(reply) : SUCCESS;
	pthread_mutex_unlock(&lock);
	pthread_mutex_unlock(&asking);
	return result;
}

static int allocate(struct gpu *gpu, long long mib)
{
	char request[64], reply[LINE];

	snprintf(request, sizeof(request), "{\"op\": \"allocate\", \"mib\": %lld}", mib);
	return ask(gpu, request, reply);
}

static const char *quoted(char text[LINE], const char *variable, const char *otherwise)
{
	if (!getenv(variable))
		return otherwise;
	snprintf(text, LINE, "\"%.*s\"", (int)strcspn(getenv(variable), "\"\\\n"), getenv(variable));
	return text;
}

/* As in CUDA, a daemon that can't be reached is passed over in silence. */
static int open_gpu(struct gpu *gpu)
{
	const char *folder = getenv("COLO_EMULATOR"), *name = getenv("SLURMD_NODENAME");
	const char *pipe = getenv("CUDA_MPS_PIPE_DIRECTORY");
	char texts[3][LINE], reply[LINE] = "", *grant = gpu->grant;
	const char *devices = quoted(texts[0], "CUDA_VISIBLE_DEVICES", "null");
	int daemon, ordinal = gpu - gpus;
	sigset_t all, before;
	pthread_t thread;

	if ((gpu->node = connect_to(folder, name, ".sock")) < 0)
		return refuse("\"error\": \"CUDA error 100: no emulated GPU answers; run it in a sandbox's job");
	gpu->replies = fdopen(gpu->node, "r");
	if ((daemon = pipe ? connect_to(pipe, "control", "") : connect_to(folder, name, ".mps/control")) >= 0) {
		SAY(daemon, "{\"devices\": %s, \"ordinal\": %d, \"threads\": %s, \"limits\": %s}\n", devices, ordinal,
		    quoted(texts[1], "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "null"),
		    quoted(texts[2], "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "\"\""));
		if (!fgets(grant, LINE, fdopen(daemon, "r")))
			*grant = '\0';
	}
	if (!*grant) {
		SAY(gpu->node, "{\"op\": \"grant\", \"devices\": %s, \"ordinal\": %d}\n", devices, ordinal);
		if (!fgets(grant, LINE, gpu->replies))
			return refuse("");
	}
	if (strstr(grant, "\"error\""))
		return refuse(grant);
	SAY(gpu->node, "{\"op\": \"open\", %s", grant + 1);
	if (!fgets(reply, sizeof(reply), gpu->replies) || strstr(reply, "\"error\""))
		return refuse(reply);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_create(&thread, NULL, listen_to_node, gpu);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return SUCCESS;
}

static int state(struct gpu *gpu) { return count ? LOCKED(gpu->failure) : NOT_INITIALIZED; }

/* Opens the device at its first use, and its context too if that is wanted. */
static int reach(int device, bool with_context)
{
	struct gpu *gpu;
	int result;

	if (device < 0 || device >= count)
		return count ? INVALID_DEVICE : NOT_INITIALIZED;
	gpu = &gpus[device];
	pthread_mutex_lock(&opening);
	if (!gpu->is_open && (result = open_gpu(gpu)))
		LOCKED(gpu->failure = result);
	gpu->is_open = true;
	if (!(result = state(gpu)) && with_context && !gpu->has_context)
		gpu->has_context = !(result = allocate(gpu, CONTEXT_MIB));
	pthread_mutex_unlock(&opening);
	return result;
}

static int in_context(void) { return current ? reach(current - gpus, true) : INVALID_CONTEXT; }

#define TRY(call) do { int result_ = call; if (result_) return result_; } while (0)
#define ALSO(name, other) __typeof__(other) name __attribute__((alias(#other)))
#define NO_EFFECT(name) int name(void) { return count ? SUCCESS : NOT_INITIALIZED; }

/* The driver and its devices */

int cuInit(unsigned flags)
{
	int listed = 1;

	for (const char *text = getenv("CUDA_VISIBLE_DEVICES"); text && (text = strchr(text, ',')); text++)
		listed += listed < GPUS;
	count = listed;
	return flags ? INVALID_VALUE : reach(0, false);
}

/* Only the newest version of each function is here. */
int cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags, int *missing)
{
	void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
	char newer[128];

	(void)version, (void)flags;
	snprintf(newer, sizeof(newer), "%s_v2", name);
	if (!(*address = dlsym(self, newer)))
		*address = dlsym(self, name);
	if (missing)
		*missing = !*address;
	return SUCCESS;
}

int cuDriverGetVersion(int *version) { return *version = 13000, SUCCESS; }
int cuGetErrorName(int error, const char **name) { return *name = error ? "CUDA_ERROR" : "CUDA_SUCCESS", SUCCESS; }
int cuGetErrorString(int error, const char **text) { return *text = error ? reason : "no error", SUCCESS; }
int cuGetExportTable(void) { return INVALID_VALUE; } /* undocumented, and the CUDA runtime stops here */
int cuDeviceGetCount(int *found) { return *found = count, state(gpus); }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, reach(ordinal, false); }
int cuDeviceCanAccessPeer(int *can) { return *can = 1, SUCCESS; }

int cuDeviceGetName(char *name, int length, int device)
{
	snprintf(name, length, "NVIDIA A100-SXM4-80GB (emulated)");
	return reach(device, false);
}

int cuDeviceGetPCIBusId(char *name, int length, int device)
{
	snprintf(name, length, "0000:%02x:00.0", device + 1);
	return reach(device, false);
}

int cuDeviceGetUuid(unsigned char *uuid, int device)
{
	const char *digits;

	TRY(reach(device, false));
	digits = after(gpus[device].grant, "\"GPU");
	for (int i = 0; *digits && i < 16; i++, digits += 2) {
		digits += *digits == '-';
		sscanf(digits, "%2hhx", &uuid[i]);
	}
	return SUCCESS;
}
ALSO(cuDeviceGetUuid_v2, cuDeviceGetUuid);

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
	/* An A100's limits on blocks, grids, shared memory and registers, its clocks, and its version. */
	static const int fixed[160] = {
		[1] = 1024, 1024, 1024, 64, INT32_MAX, 65535, 65535, 49152, 65536, 32, [12] = 65536, 1410000,
		[36] = 1593000, 5120, 40 << 20, 2048, [41] = 1, [75] = 8, 0, [81] = 167936, 65536, [97] = 166912, [106] = 32,
		[102] = 1, 1, [110] = 1, [141] = 1, /* virtual memory: at all, as files, for RDMA, and on the host */
	};

	TRY(reach(device, false));
	if (attribute < 1 || attribute >= 160)
		return INVALID_VALUE;
	*value = fixed[attribute];
	if (attribute == 16) /* SMs */
		*value = 108 * atof(after(gpus[device].grant, "\"threads_pct\": ")) / 100;
	if (attribute == 133) /* under MPS */
		*value = atoi(after(gpus[device].grant, "\"server_pid\": ")) != 0;
	return SUCCESS;
}

/* Contexts and streams. A context lasts until it is reset. */

int cuDevicePrimaryCtxRetain(struct gpu **context, int device)
{
	TRY(reach(device, true));
	return *context = &gpus[device], SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
	if (device < 0 || device >= count)
		return INVALID_DEVICE;
	pthread_mutex_lock(&opening);
	*flags = 0, *active = gpus[device].has_context;
	pthread_mutex_unlock(&opening);
	return SUCCESS;
}

int cuCtxSetCurrent(struct gpu *gpu) { return gpu && (gpu < gpus || gpu >= gpus + count) ? INVALID_CONTEXT : (current = gpu, SUCCESS); }
int cuCtxPushCurrent_v2(struct gpu *gpu) { return depth == 8 ? INVALID_VALUE : (pushed[depth++] = current, cuCtxSetCurrent(gpu)); }
int cuCtxGetCurrent(struct gpu **gpu) { return *gpu = current, SUCCESS; }
int cuCtxGetDevice(int *device) { return current ? (*device = current - gpus, SUCCESS) : INVALID_CONTEXT; }

int cuCtxPopCurrent_v2(struct gpu **gpu)
{
	if (gpu)
		*gpu = current;
	return current = depth ? pushed[--depth] : NULL, SUCCESS;
}

static int wait_for(struct gpu *gpu, const uint64_t *launches)
{
	int result;

	pthread_mutex_lock(&lock);
	for (uint64_t awaited = *launches; gpu->ended < awaited && !gpu->failure;)
		pthread_cond_wait(&news, &lock);
	result = gpu->failure;
	pthread_mutex_unlock(&lock);
	return result;
}

int cuCtxSynchronize(void)
{
	TRY(!current ? INVALID_CONTEXT : LOCKED(capture && capture->gpu == current) ? CAPTURE_UNSUPPORTED : SUCCESS);
	return wait_for(current, &current->launched);
}
ALSO(cuStreamSynchronize, cuCtxSynchronize);
int cuCtxEnablePeerAccess(struct gpu *owner)
{
	TRY(in_context());
	return owner == current ? INVALID_DEVICE : LOCKED((owner->peers |= 1U << (current - gpus), SUCCESS));
}

int cuCtxGetStreamPriorityRange(int *least, int *most) { return *least = *most = 0, SUCCESS; }
int cuStreamCreate(void **stream) { return *stream = malloc(1), in_context(); }
ALSO(cuStreamCreateWithPriority, cuStreamCreate);
int cuStreamDestroy_v2(void *stream) { return free(stream), SUCCESS; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = LOCKED(capture && capture->stream == stream), SUCCESS; }
int cuCtxGetLimit(size_t *value) { return *value = MIB, SUCCESS; }
NO_EFFECT(cuCtxSetLimit) NO_EFFECT(cuDevicePrimaryCtxRelease_v2) NO_EFFECT(cuDevicePrimaryCtxSetFlags_v2) NO_EFFECT(cuStreamWaitEvent)

int cuStreamBeginCapture_v2(void *stream)
{
	struct graph *graph;

	TRY(!stream || capture ? CAPTURE_UNSUPPORTED : in_context());
	graph = malloc(sizeof(*graph));
	*graph = (struct graph){ stream, current, NULL, &graph->first };
	capture = graph;
	return SUCCESS;
}

int cuStreamEndCapture(void *stream, struct graph **graph)
{
	TRY(capture && capture->stream == stream ? SUCCESS : INVALID_VALUE);
	*graph = capture;
	capture = NULL;
	return SUCCESS;
}

int cuGraphInstantiateWithFlags(struct graph **executable, struct graph *graph) { return (*executable = graph) ? SUCCESS : INVALID_VALUE; }

/* Memory */

#include "virtual.h"

static int sizes(struct gpu *gpu, size_t *free_bytes, size_t *total_bytes)
{
	char reply[LINE];

	TRY(ask(gpu, "{\"op\": \"memory\"}", reply));
	*free_bytes = MIB * atoi(after(reply, "\"free_mib\": "));
	*total_bytes = MIB * atoi(after(reply, "\"total_mib\": "));
	return SUCCESS;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
	TRY(in_context());
	return sizes(current, free_bytes, total_bytes);
}

int cuDeviceTotalMem_v2(size_t *bytes, int device)
{
	TRY(reach(device, false));
	return sizes(&gpus[device], &(size_t){ 0 }, bytes);
}

/* The host pays only for the pages that are written. */
int cuMemAlloc_v2(char **address, size_t bytes)
{
	struct block *block;

	TRY(bytes ? in_context() : INVALID_VALUE);
	TRY(allocate(current, bytes / MIB));
	*address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (*address == MAP_FAILED || !(block = malloc(sizeof(*block))))
		return allocate(current, -(long long)(bytes / MIB)), OUT_OF_MEMORY;
	pthread_mutex_lock(&lock);
	*block = (struct block){ *address, bytes, current, blocks };
	blocks = block;
	pthread_mutex_unlock(&lock);
	return SUCCESS;
}

/* The link to the block that holds these bytes, or else to the list's end. Call it under the lock. */
static struct block **link_to(const char *start, size_t bytes)
{
	struct block **link = &blocks;

	while (*link && !(start >= (*link)->start && bytes <= (*link)->bytes && (size_t)(start - (*link)->start) <= (*link)->bytes - bytes))
		link = &(*link)->next;
	return link;
}

static int on_device(const void *start, size_t bytes)
{
	return LOCKED(*link_to(start, bytes) || covered(start, bytes, 0, false)) ? SUCCESS : INVALID_VALUE;
}

static bool can_use(struct gpu *gpu, const void *start, size_t bytes)
{
	struct block *block = *link_to(start, bytes);
	unsigned device = 1U << (gpu - gpus);

	return block ? block->gpu == gpu || block->gpu->peers & device : covered(start, bytes, device, false);
}

static void take_effect(struct gpu *gpu, struct effect *effect)
{
	struct effect its = *effect;

	effect->sort = NOTHING;
	if (its.sort == NOTHING || !its.words || gpu->failure)
		return;
	if (!can_use(gpu, its.data, 4 * ((its.words - 1) * its.stride + 1)) || (its.sort == CHECKSUM && !can_use(gpu, its.sum, 4))) {
		gpu->failure = refuse("\"error\": \"CUDA error 700: a kernel used memory that is not mapped");
		SAY(gpu->node, "{\"op\": \"fault\"}\n");
		return;
	}
	for (uint32_t *word = its.data; its.words--; word += its.stride)
		if (its.sort == CHECKSUM)
			*its.sum += *word;
		else
			*word = *word * (its.sort == STIR ? 31 : 1) + its.value;
}

int cuMemFree_v2(char *address)
{
	struct block **link, *block;
	int result;

	pthread_mutex_lock(&lock);
	if ((block = *(link = link_to(address, 1))))
		*link = block->next;
	pthread_mutex_unlock(&lock);
	if (!block)
		return address ? INVALID_VALUE : SUCCESS;
	munmap(block->start, block->bytes);
	result = allocate(block->gpu, -(long long)(block->bytes / MIB));
	free(block);
	return result;
}

int cuMemAllocAsync(char **address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
NO_EFFECT(cuMemFreeAsync) /* the pool keeps it, as PyTorch's does */

/* Its plain memory ends with it. Handles and mappings belong to no context. */
int cuDevicePrimaryCtxReset_v2(int device)
{
	struct gpu *gpu = &gpus[device];

	TRY(reach(device, true));
	wait_for(gpu, &gpu->launched);
	for (;;) {
		struct block *block;

		pthread_mutex_lock(&lock);
		for (block = blocks; block && block->gpu != gpu;)
			block = block->next;
		pthread_mutex_unlock(&lock);
		if (!block)
			break;
		cuMemFree_v2(block->start);
	}
	pthread_mutex_lock(&opening);
	gpu->has_context = false;
	pthread_mutex_unlock(&opening);
	return allocate(gpu, -CONTEXT_MIB);
}

int cuPointerGetAttribute(void **value, int attribute, void *address)
{
	TRY(attribute == 3 ? on_device(address, 1) : INVALID_VALUE); /* its address on the device */
	return *value = address, SUCCESS;
}

/* Of virtual memory it gives one mapping. */
int cuMemGetAddressRange_v2(char **start, size_t *bytes, char *address)
{
	struct block *block;
	struct range *range;

	pthread_mutex_lock(&lock);
	if ((block = *link_to(address, 1)))
		*start = block->start, *bytes = block->bytes;
	if ((range = *overlap(&mapped, address, 1)))
		*start = range->start, *bytes = range->bytes;
	pthread_mutex_unlock(&lock);
	return block || range ? SUCCESS : INVALID_VALUE;
}

int cuMemHostAlloc(void **address, size_t bytes) { return (*address = malloc(bytes)) ? SUCCESS : OUT_OF_MEMORY; }
int cuMemFreeHost(void *address) { return free(address), SUCCESS; }

int cuMemsetD32_v2(uint32_t *to, uint32_t value, size_t words)
{
	TRY(on_device(to, 4 * words));
	while (words--)
		*to++ = value;
	return in_context();
}
ALSO(cuMemsetD32Async, cuMemsetD32_v2);

static int copy(void *to, const void *from, size_t bytes, const void *device_side)
{
	TRY(on_device(device_side, bytes));
	return memmove(to, from, bytes), in_context();
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) { return copy(to, from, bytes, to); }
ALSO(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2);
ALSO(cuMemcpyDtoDAsync_v2, cuMemcpyHtoDAsync_v2);
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) { return copy(to, from, bytes, from); }

int cuMemcpyAsync(void *to, const void *from, size_t bytes)
{
	double began_s = now_s(), takes_s;

	TRY(counted());
	TRY(in_context());
	if ((takes_s = LOCKED(copy_mapping(to, from, bytes))) < 0)
		return copy(to, from, bytes, on_device(to, bytes) ? from : to);
	if ((takes_s -= now_s() - began_s) > 0)
		usleep(1e6 * takes_s);
	return SUCCESS;
}

int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes)
{
	TRY(cuCtxSynchronize());
	return copy(to, from, bytes, from);
}

/* Kernels */

int cuModuleLoadData(const struct module **module, const char *image)
{
	static const struct module written = { false }, compiled = { true };

	TRY(image ? in_context() : INVALID_VALUE);
	*module = !strncmp(image, "\177ELF", 4) || !strncmp(image, "\x50\xed\x55\xba", 4) || strstr(image, ".entry") ? &compiled : &written;
	return SUCCESS;
}
ALSO(cuModuleLoadDataEx, cuModuleLoadData);
ALSO(cuModuleLoadFatBinary, cuModuleLoadData);

int cuModuleGetFunction(struct function **function, const struct module *module, const char *name)
{
	TRY(module ? in_context() : INVALID_HANDLE);
	*function = calloc(1, sizeof(**function));
	snprintf((*function)->name, sizeof((*function)->name), "%s", name);
	(*function)->width = *after(name, "width_") ? atof(after(name, "width_")) : 1;
	(*function)->effect = !strcmp(name, "stir") ? STIR : !strcmp(name, "checksum") ? CHECKSUM : NOTHING;
	(*function)->is_work = !(*function)->effect && (!module->is_compiled || strcmp(name, "work") == 0);
	return SUCCESS;
}

int cuFuncGetName(const char **name, struct function *function) { return *name = function->name, SUCCESS; }
int cuFuncGetAttribute(int *value, int attribute) { return *value = attribute == 0 ? 1024 : 0, SUCCESS; } /* threads */
NO_EFFECT(cuFuncSetAttribute) NO_EFFECT(cuFuncSetCacheConfig) NO_EFFECT(cuModuleUnload)

/* Returns with the lock held. */
static int await_place(struct gpu *gpu)
{
	pthread_mutex_lock(&lock);
	while (gpu->launched - gpu->ended + gpu->queued_events >= DEPTH && !gpu->failure)
		pthread_cond_wait(&news, &lock);
	return gpu->failure;
}

static int enqueue(struct launch launch)
{
	struct effect *effect = &launch.effect;
	int result = await_place(current);

	if (effect->sort == ADD && !*overlap(&reserved, (char *)effect->data, 1))
		*effect->data += effect->value, effect->sort = NOTHING;
	current->effects[++current->launched % (DEPTH + 1)] = *effect;
	launch.work_ns *= effect->sort && lies_on_host((char *)effect->data) ? HOST_SLOWDOWN : 1;
	pthread_mutex_unlock(&lock);
	SAY(current->node, "{\"op\": \"kernel\", \"work_ns\": %.0f, \"width_pct\": %.0f}\n", launch.work_ns, 100 * launch.width);
	return result;
}

int cuLaunchKernel(struct function *function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by,
		   unsigned bz, unsigned shared, void *stream, void **arguments, void **extra)
{
	struct launch launch = { .work_ns = 10000 };
	struct graph *graph = capture;
	uint32_t *blocks_done;

	(void)shared, (void)extra;
	if (!function || !(x && y && z && bx && by && bz) || ((function->is_work || function->effect) && !arguments))
		return INVALID_VALUE;
	TRY(in_context());
	launch.width = function->width;
	if (function->is_work) {
		launch.work_ns = 1000.0 * *(uint32_t *)arguments[0] * x * y * z / 2048;
		if ((blocks_done = *(uint32_t **)arguments[1]))
			launch.effect = (struct effect){ ADD, blocks_done, NULL, x * y * z, 1, 1 };
	} else if (function->effect) {
		uint64_t last = *(uint64_t *)arguments[3];

		launch.effect = (struct effect){ function->effect, *(uint32_t **)arguments[0], (uint32_t *)last, last,
						 *(uint64_t *)arguments[1], *(uint64_t *)arguments[2] };
	}
	if (!graph || graph->stream != stream)
		return enqueue(launch);
	*graph->end = memcpy(malloc(sizeof(launch)), &launch, sizeof(launch));
	graph->end = &(*graph->end)->next;
	return SUCCESS;
}

int cuGraphLaunch(struct graph *graph)
{
	TRY(!graph ? INVALID_VALUE : graph->gpu != current ? INVALID_CONTEXT : in_context());
	for (struct launch *launch = graph->first; launch; launch = launch->next)
		TRY(enqueue(*launch));
	return SUCCESS;
}

struct launch_config { unsigned x, y, z, bx, by, bz, shared; void *stream; };

int cuLaunchKernelEx(const struct launch_config *c, struct function *function, void **arguments, void **extra)
{
	return cuLaunchKernel(function, c->x, c->y, c->z, c->bx, c->by, c->bz, c->shared, c->stream, arguments, extra);
}

/* Events */

int cuEventCreate(struct event **event)
{
	TRY(in_context());
	*event = calloc(1, sizeof(**event));
	pthread_mutex_lock(&lock);
	**event = (struct event){ .gpu = current, .next = current->events };
	current->events = *event;
	pthread_mutex_unlock(&lock);
	return SUCCESS;
}
NO_EFFECT(cuEventDestroy_v2)

int cuEventRecord(struct event *event)
{
	struct gpu *gpu = event->gpu;
	int result;

	if (gpu != current)
		return INVALID_HANDLE;
	result = await_place(gpu);
	event->launches = gpu->launched;
	event->at_s = now_s();
	if (gpu->launched > gpu->ended)
		gpu->queued_events++, gpu->events_after[gpu->launched % (DEPTH + 1)]++;
	pthread_mutex_unlock(&lock);
	return result;
}

int cuEventSynchronize(struct event *event) { return wait_for(event->gpu, &event->launches); }

int cuEventQuery(struct event *event)
{
	return LOCKED(event->gpu->failure ? event->gpu->failure : event->gpu->ended < event->launches ? NOT_READY : SUCCESS);
}

int cuEventElapsedTime(float *ms, struct event *first, struct event *last)
{
	TRY(cuEventQuery(last));
	return *ms = LOCKED(1000 * (last->at_s - first->at_s)), SUCCESS;
}
ALSO(cuEventElapsedTime_v2, cuEventElapsedTime);
