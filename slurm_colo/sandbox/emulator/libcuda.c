/* A stand-in for libcuda.so.1 on an emulated GPU: some documented calls, one device, one stream.
 *
 * Kernels compute nothing. The selftest's `work(rounds, blocks_done)` takes `rounds` microseconds
 * for every 2048 blocks, and a function named `width_0.75` is the same with that width. Link it with
 * -Bsymbolic, as NVIDIA's is.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, NOT_READY = 600, UNKNOWN = 999 };
#define DEPTH 1024 /* launches that may be queued before the next one blocks */
#define MIB (1ULL << 20)
#define LINE 1024

struct function { char name[64]; double width; };
/* It happens when the launches before it have ended. */
struct event { uint64_t launches; double at_s; struct event *next; };
/* Only the start of a block can be written: a kernel's counter is all that programs read back. */
struct block { uint64_t start[8], mib; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, asking = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;
static int node = -1, failure = NOT_INITIALIZED, context;
static FILE *replies;
static char grant[LINE], answer[LINE], reason[LINE];
static uint64_t launched, ended;
static struct event *events;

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

static void *listen_to_node(void *unused)
{
	for (bool open = true; open;) {
		char reply[LINE] = "";

		open = fgets(reply, sizeof(reply), replies);
		pthread_mutex_lock(&lock);
		if (strstr(reply, "\"ended_ns\"")) {
			double at_s = atof(after(reply, ": ")) / 1e9;

			ended++;
			for (struct event *event = events; event; event = event->next)
				if (event->launches == ended && event->at_s < at_s)
					event->at_s = at_s;
		} else if (!open || (strstr(reply, "\"error\"") && !strstr(reply, "out of memory"))) {
			failure = refuse(reply);
			open = false;
		} else {
			strcpy(answer, reply);
		}
		pthread_cond_broadcast(&news);
		pthread_mutex_unlock(&lock);
	}
	return unused;
}

static int ask(const char *request, char reply[LINE])
{
	int result;

	pthread_mutex_lock(&asking);
	pthread_mutex_lock(&lock);
	*answer = '\0';
	SAY(node, "%s\n", request);
	while (!*answer && !failure)
		pthread_cond_wait(&news, &lock);
	strcpy(reply, answer);
	result = failure ? failure : strstr(reply, "\"error\"") ? refuse(reply) : SUCCESS;
	pthread_mutex_unlock(&lock);
	pthread_mutex_unlock(&asking);
	return result;
}

static const char *quoted(char text[LINE], const char *variable, const char *otherwise)
{
	if (!getenv(variable))
		return otherwise;
	snprintf(text, LINE, "\"%.*s\"", (int)strcspn(getenv(variable), "\"\\\n"), getenv(variable));
	return text;
}

/* As in CUDA, a daemon that can't be reached is passed over in silence. */
static int open_gpu(void)
{
	const char *folder = getenv("COLO_EMULATOR"), *name = getenv("SLURMD_NODENAME");
	const char *pipe = getenv("CUDA_MPS_PIPE_DIRECTORY");
	char texts[3][LINE], reply[LINE] = "";
	const char *devices = quoted(texts[0], "CUDA_VISIBLE_DEVICES", "null");
	sigset_t all, before;
	pthread_t thread;
	int daemon;

	if ((node = connect_to(folder, name, ".sock")) < 0)
		return refuse("\"error\": \"CUDA error 100: no emulated GPU answers; run it in a sandbox's job");
	replies = fdopen(node, "r");
	if ((daemon = pipe ? connect_to(pipe, "control", "") : connect_to(folder, name, ".mps/control")) >= 0) {
		SAY(daemon, "{\"devices\": %s, \"threads\": %s, \"limits\": %s}\n", devices,
		    quoted(texts[1], "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "null"),
		    quoted(texts[2], "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "\"\""));
		if (!fgets(grant, sizeof(grant), fdopen(daemon, "r")))
			*grant = '\0';
	}
	if (!*grant && (SAY(node, "{\"op\": \"grant\", \"devices\": %s}\n", devices), !fgets(grant, sizeof(grant), replies)))
		return refuse("");
	if (strstr(grant, "\"error\""))
		return refuse(grant);
	SAY(node, "{\"op\": \"open\", %s", grant + 1);
	if (!fgets(reply, sizeof(reply), replies) || strstr(reply, "\"error\""))
		return refuse(reply);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_create(&thread, NULL, listen_to_node, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return SUCCESS;
}

static int state(void)
{
	int result;

	pthread_mutex_lock(&lock);
	result = failure;
	pthread_mutex_unlock(&lock);
	return result;
}

static int on(int device) { return device ? INVALID_VALUE : state(); }

int cuInit(unsigned flags)
{
	pthread_mutex_lock(&lock);
	if (failure == NOT_INITIALIZED && !flags)
		failure = open_gpu();
	pthread_mutex_unlock(&lock);
	return state();
}

int cuDriverGetVersion(int *version) { return *version = 13000, SUCCESS; }
int cuGetErrorName(int error, const char **name) { return *name = error ? "CUDA_ERROR" : "CUDA_SUCCESS", SUCCESS; }
int cuGetErrorString(int error, const char **text) { return *text = error ? reason : "no error", SUCCESS; }
int cuGetExportTable(void) { return INVALID_VALUE; } /* NVRTC crashes if it cannot ask */
int cuDeviceGetCount(int *count) { return *count = 1, state(); }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, on(ordinal); }
int cuDevicePrimaryCtxRetain(void **handle, int device) { return *handle = &context, on(device); }
int cuCtxSetCurrent(void *handle) { return handle == &context ? state() : INVALID_VALUE; }
int cuCtxGetCurrent(void **handle) { return *handle = &context, SUCCESS; }
int cuCtxGetDevice(int *device) { return *device = 0, SUCCESS; }

int cuDeviceGetName(char *name, int length, int device)
{
	snprintf(name, length, "NVIDIA A100-SXM4-80GB (emulated)");
	return on(device);
}

int cuDeviceGetUuid(unsigned char *uuid, int device)
{
	const char *digits = after(grant, "\"GPU");

	for (int i = 0; *digits && i < 16; i++, digits += 2) {
		digits += *digits == '-';
		sscanf(digits, "%2hhx", &uuid[i]);
	}
	return on(device);
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
	switch (attribute) {
	case 16: *value = 108 * atof(after(grant, "\"threads_pct\": ")) / 100; break; /* SMs */
	case 75: *value = 8; break; /* the compute capability */
	case 76: *value = 0; break;
	case 133: *value = atoi(after(grant, "\"server_pid\": ")) != 0; break; /* under MPS */
	default: return INVALID_VALUE;
	}
	return on(device);
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
	char reply[LINE];
	int result = ask("{\"op\": \"memory\"}", reply);

	*free_bytes = MIB * atoi(after(reply, "\"free_mib\": "));
	*total_bytes = MIB * atoi(after(reply, "\"total_mib\": "));
	return result;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device)
{
	return device ? INVALID_VALUE : cuMemGetInfo_v2(&(size_t){ 0 }, bytes);
}

static int allocate(long long mib)
{
	char request[64], reply[LINE];

	snprintf(request, sizeof(request), "{\"op\": \"allocate\", \"mib\": %lld}", mib);
	return ask(request, reply);
}

int cuMemAlloc_v2(struct block **block, size_t bytes)
{
	int result = bytes ? allocate(bytes / MIB) : INVALID_VALUE;

	if (result == SUCCESS) {
		*block = calloc(1, sizeof(**block));
		(*block)->mib = bytes / MIB;
	}
	return result;
}

int cuMemFree_v2(struct block *block)
{
	int result = block ? allocate(-(long long)block->mib) : SUCCESS;

	free(block);
	return result;
}

int cuMemsetD32_v2(uint32_t *to, uint32_t value, size_t count)
{
	return count == 1 ? (*to = value, state()) : INVALID_VALUE;
}

static int wait_for(const uint64_t *launches)
{
	int result;

	pthread_mutex_lock(&lock);
	for (uint64_t awaited = *launches; ended < awaited && !failure;)
		pthread_cond_wait(&news, &lock);
	result = failure;
	pthread_mutex_unlock(&lock);
	return result;
}

int cuCtxSynchronize(void) { return wait_for(&launched); }

int cuMemcpyDtoH_v2(void *to, const struct block *from, size_t bytes)
{
	return bytes <= sizeof(from->start) ? (memcpy(to, from, bytes), cuCtxSynchronize()) : INVALID_VALUE;
}

int cuModuleLoadData(void **module, const void *image) { return *module = &context, image ? state() : INVALID_VALUE; }
int cuFuncGetName(const char **name, struct function *function) { return *name = function->name, SUCCESS; }

int cuModuleGetFunction(struct function **function, void *module, const char *name)
{
	*function = calloc(1, sizeof(**function));
	snprintf((*function)->name, sizeof((*function)->name), "%s", name);
	(*function)->width = *after(name, "width_") ? atof(after(name, "width_")) : 1;
	return module == &context ? state() : INVALID_VALUE;
}

int cuLaunchKernel(struct function *function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by,
		   unsigned bz, unsigned shared, void *stream, void **arguments, void **extra)
{
	uint32_t *blocks_done;
	int result;

	if (!function || !(x && y && z && bx && by && bz) || shared || stream || !arguments || extra)
		return INVALID_VALUE;
	pthread_mutex_lock(&lock);
	while (launched - ended >= DEPTH && !failure)
		pthread_cond_wait(&news, &lock);
	launched++;
	if ((blocks_done = *(uint32_t **)arguments[1]))
		*blocks_done += x * y * z;
	result = failure;
	pthread_mutex_unlock(&lock);
	SAY(node, "{\"op\": \"kernel\", \"work_ns\": %.0f, \"width_pct\": %.0f}\n",
	    1000.0 * *(uint32_t *)arguments[0] * x * y * z / 2048, 100 * function->width);
	return result;
}

int cuEventCreate(struct event **event, unsigned flags)
{
	(void)flags;
	*event = calloc(1, sizeof(**event));
	pthread_mutex_lock(&lock);
	(*event)->next = events;
	events = *event;
	pthread_mutex_unlock(&lock);
	return state();
}

int cuEventRecord(struct event *event, void *stream)
{
	pthread_mutex_lock(&lock);
	event->launches = launched;
	event->at_s = now_s();
	pthread_mutex_unlock(&lock);
	return stream ? INVALID_VALUE : state();
}

int cuEventSynchronize(struct event *event) { return wait_for(&event->launches); }

int cuEventQuery(struct event *event)
{
	int result;

	pthread_mutex_lock(&lock);
	result = failure ? failure : ended < event->launches ? NOT_READY : SUCCESS;
	pthread_mutex_unlock(&lock);
	return result;
}

int cuEventElapsedTime(float *ms, struct event *first, struct event *last)
{
	int result = cuEventQuery(last);

	if (result == SUCCESS)
		*ms = 1000 * (last->at_s - first->at_s);
	return result;
}
