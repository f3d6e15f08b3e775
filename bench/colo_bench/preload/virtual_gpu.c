/* A driver, a GPU and a trainer in virtual time, on which the real preload runs. It is loaded as
 * libcuda.so.1 and also takes over the trainer's clock, so results do not depend on the machine. */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* What we assume each thing takes, in nanoseconds. */
#define LAUNCH 10000      /* of the host */
#define RECORD 2000       /* of the host */
#define QUERY 1000        /* of the host */
#define EVENT 1000        /* of the GPU */
#define TO_START 5000     /* from a launch until an idle GPU begins */
#define OVERSLEEP 60000   /* Linux's timer slack, and a wake-up */
#define JITTER 0.1        /* of a kernel's time, either way */
#define DEPTH 1024        /* launches that the driver queues */
#define SAMPLE_EVERY 137000

static _Thread_local bool is_trainer;
static uint64_t now, idle_at, launches, ends[DEPTH], sample_at;
static double *samples;
static size_t sampled, most_samples;

static uint64_t later(uint64_t a, uint64_t b) { return a > b ? a : b; }

static void pass(uint64_t ns)
{
	for (now += ns; sample_at <= now && sampled < most_samples; sample_at += SAMPLE_EVERY)
		samples[sampled++] = later(idle_at, sample_at) - sample_at;
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
	if (!is_trainer || clock != CLOCK_MONOTONIC)
		return syscall(SYS_clock_gettime, clock, time);
	*time = (struct timespec){ now / 1000000000, now % 1000000000 };
	return 0;
}

int nanosleep(const struct timespec *time, struct timespec *left)
{
	if (!is_trainer)
		return syscall(SYS_nanosleep, time, left);
	pass(time->tv_sec * 1000000000 + time->tv_nsec + OVERSLEEP);
	return 0;
}

int cuInit(unsigned flags) { return flags; }
int cuCtxGetCurrent(void **context) { return *context = &now, 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDeviceGetUuid(uint64_t *uuid, int device) { return uuid[0] = uuid[1] = 0, device; }
int cuEventCreate(uint64_t **event) { return !(*event = calloc(1, sizeof(**event))); }
int cuEventQuery(uint64_t *event) { return pass(QUERY), *event <= now ? 0 : 600; }
int cuEventElapsedTime(float *ms, uint64_t *first, uint64_t *last) { return *ms = (*last - *first) / 1e6, 0; }

int cuEventRecord(uint64_t *event)
{
	*event = idle_at = later(idle_at, now + TO_START) + EVENT;
	pass(RECORD);
	return 0;
}

int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
		   unsigned shared, void *stream, void **arguments, void **extra)
{
	uint64_t *end = &ends[launches++ % DEPTH];

	pass(later(*end, now) - now);
	*end = idle_at = later(idle_at, now + TO_START) + *(uint64_t *)arguments[0];
	pass(LAUNCH);
	return 0;
}

/* Each kernel is three numbers: its function, its grid and its time. The trainer never waits for
 * the GPU by itself. Returns the time taken, and fills `queued` with the work queued at moments. */
double train(const uint64_t *kernels, size_t count, unsigned steps, double *queued, size_t *room)
{
	uint64_t began = now = sample_at = later(now, idle_at);
	unsigned seed = 1;

	is_trainer = true;
	samples = queued, most_samples = *room, sampled = 0;
	while (steps--)
		for (const uint64_t *kernel = kernels; kernel < kernels + 3 * count; kernel += 3) {
			uint64_t ns = kernel[2] * (1 + JITTER * (2.0 * rand_r(&seed) / RAND_MAX - 1));

			cuLaunchKernel((void *)kernel[0], kernel[1], 1, 1, 1, 1, 1, 0, NULL, (void *[]){ &ns }, NULL);
		}
	is_trainer = false;
	*room = sampled;
	return later(now, idle_at) - began;
}
