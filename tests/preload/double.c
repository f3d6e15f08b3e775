/* A strict double of libcuda with two 80 GiB devices. It aborts at a call that would spoil a capture
 * or that uses a dead context's event. Work takes 1 ms by its events, and is done at once unless
 * the GPU is stalled, or may run only so far. Each launch and each wait is one step. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver.h"

struct event { int era; _Atomic uint64_t steps; struct event *next; };
static _Atomic int capturing, secret_capture, records, stalled, era, lives = 1, full;
static _Atomic uint64_t launches, waits, most_steps = -1, next_value = 1 << 20;
static struct event *_Atomic events; /* so that none counts as leaked */
static _Thread_local int device;

int double_stall(int on) { return stalled = on; }
int double_run_to(int steps) { return most_steps = steps; }
int double_fill(int on) { return full = on; }
int double_choose(int number) { return device = number; }
int double_capture(int on) { return secret_capture = on; } /* by a call that the preload does not know */
int double_records(void) { return records; }
int double_launches(void) { return launches; }

int cuInit(unsigned flags) { return flags; }
int cuCtxGetCurrent(void **context) { return *context = (void *)(0x100L + device), SUCCESS; }
int cuCtxGetDevice(int *number) { return *number = device, SUCCESS; }
int cuDeviceGetUuid(unsigned char *uuid, int number) { return memset(uuid, 0x11 * (number + 1), 16), number > 1; }
int cuFuncGetName(const char **name, void *function) { return *name = function, SUCCESS; }
int cuDevicePrimaryCtxGetState(int number, unsigned *flags, int *active) { return *active = lives, SUCCESS; }
int cuDevicePrimaryCtxRelease_v2(int number) { return SUCCESS; }
int cuDevicePrimaryCtxReset_v2(int number) { return lives = 0, era++, SUCCESS; }
int cuCtxDestroy_v2(void *context) { return era++, SUCCESS; }

int cuLaunchKernel(void *function, unsigned x) { return x ? (launches++, SUCCESS) : 1; }
int cuLaunchKernel_ptsz(void) { return launches++, SUCCESS; }
int cuLaunchKernelEx(struct launch_config *config) { return config ? (launches++, SUCCESS) : 1; }
int cuGraphLaunch(void) { return launches++, SUCCESS; }
int cuMemcpyHtoDAsync_v2(void) { return launches++, SUCCESS; }
int cuMemcpyHtoD_v2(void) { return launches++, SUCCESS; }
int cuMemsetD8Async_ptsz(void) { return launches++, SUCCESS; }
int cuMemcpyBatchAsync_v2(void) { return launches++, SUCCESS; }
int cuStreamWriteValue32_v2(void) { return SUCCESS; }
int cuStreamWaitEvent(void) { return waits++, SUCCESS; }
int cuStreamBeginCapture_v2(void) { return capturing++, SUCCESS; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = secret_capture, SUCCESS; }
int cuStreamEndCapture(void) { return capturing--, SUCCESS; }

static int use(struct event *event)
{
	if (capturing || event->era != era)
		abort();
	return SUCCESS;
}

int cuEventCreate(struct event **event)
{
	*event = calloc(1, sizeof(**event));
	(*event)->era = era;
	(*event)->next = atomic_exchange(&events, *event);
	return use(*event);
}
int cuEventRecord(struct event *event)
{
	if (secret_capture)
		abort();
	for (records++; stalled == 3 && device == 0;) /* the GPU's queue is full */
		usleep(1000);
	return event->steps = launches + waits, use(event);
}
int cuEventQuery(struct event *event)
{
	if (stalled == 2) /* as a signal handler might */
		exit(7);
	return use(event), stalled || event->steps > most_steps ? NOT_READY : SUCCESS;
}
int cuEventElapsedTime(float *ms, struct event *first) { return *ms = 1, use(first); }

#define MAKES(name) int name(uint64_t *value) { return full ? OUT_OF_MEMORY : (*value = next_value += 4096, SUCCESS); }
MAKES(cuMemAlloc_v2) MAKES(cuMemAllocPitch_v2) MAKES(cuMemAllocAsync) MAKES(cuMemAllocFromPoolAsync_ptsz)
MAKES(cuMemCreate) MAKES(cuArrayCreate_v2) MAKES(cuArray3DCreate_v2) MAKES(cuMipmappedArrayCreate)
#define DOES(name) int name(void) { return SUCCESS; }
DOES(cuMemFree_v2) DOES(cuMemFreeAsync) DOES(cuMemRelease) DOES(cuMemMap) DOES(cuMemUnmap)
DOES(cuArrayDestroy) DOES(cuMipmappedArrayDestroy)

MAKES(cuDevicePrimaryCtxRetain) MAKES(cuMemPoolCreate) MAKES(cuDeviceGetDefaultMemPool) MAKES(cuMemGetMemPool) DOES(cuMemPoolDestroy)
int cuStreamGetDevice(void *stream, int *number) { return *number = stream == (void *)101, SUCCESS; }

int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = 80ULL << 30, SUCCESS; }
int cuMemGetInfo_v2(size_t *left, size_t *total) { return *left = full ? 0 : 80ULL << 30, cuDeviceTotalMem_v2(total); }
