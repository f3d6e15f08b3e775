/* The hooks on everything that queues work for the GPU, on its waits, and on the capture of graphs. */
#include "preload.h"

static struct launch kernel(void *function, unsigned x, unsigned y, unsigned z, void *stream)
{
	uint64_t key = mix(mix(mix(0, (uintptr_t)function), x), (uint64_t)y << 32 | z);

	return (struct launch){ .function = function, .stream = stream, .key = key };
}

static struct launch configured(void *function, const struct launch_config *config)
{
	if (!config)
		return kernel(NULL, 0, 0, 0, NULL); /* the driver refuses it */
	return kernel(function, config->grid[0], config->grid[1], config->grid[2], config->stream);
}

static struct launch graph(void *executable, void *stream)
{
	return (struct launch){ .stream = stream, .key = mix(1, (uintptr_t)executable) };
}

/* Copies of one kind count as alike if their sizes are within a factor of two. */
static struct launch copy(int kind, size_t bytes, void *stream)
{
	uint64_t key = mix(mix(2, kind), __builtin_clzll(bytes | 1));

	return (struct launch){ .stream = stream, .key = key, .is_copy = true };
}

#define GOVERNED(name, default_stream, parameters, description, ...) \
	int name parameters \
	{ \
		struct launch launch = description; \
		int result; \
		\
		launch.stream = launch.stream ? launch.stream : default_stream; \
		queue_before(&launch); \
		result = DRIVER(name, __VA_ARGS__); \
		queue_after(&launch, result == SUCCESS); \
		return result; \
	}
#define LAUNCH(name, ...) \
	GOVERNED(name, NULL, __VA_ARGS__) GOVERNED(name##_ptsz, STREAM_PER_THREAD, __VA_ARGS__)

LAUNCH(cuLaunchKernel,
       (void *function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
	unsigned shared, void *stream, void **arguments, void **extra),
       kernel(function, x, y, z, stream), function, x, y, z, bx, by, bz, shared, stream, arguments, extra)
LAUNCH(cuLaunchCooperativeKernel,
       (void *function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
	unsigned shared, void *stream, void **arguments),
       kernel(function, x, y, z, stream), function, x, y, z, bx, by, bz, shared, stream, arguments)
LAUNCH(cuLaunchKernelEx, (const struct launch_config *config, void *function, void **arguments, void **extra),
       configured(function, config), config, function, arguments, extra)
LAUNCH(cuGraphLaunch, (void *executable, void *stream), graph(executable, stream), executable, stream)

#define COPY(name) \
	LAUNCH(name, (uint64_t to, uint64_t from, size_t bytes, void *stream), \
	       copy(AT_##name, bytes, stream), to, from, bytes, stream)
COPY(cuMemcpyAsync)
COPY(cuMemcpyHtoDAsync_v2)
COPY(cuMemcpyDtoHAsync_v2)
COPY(cuMemcpyDtoDAsync_v2)
LAUNCH(cuMemcpyPeerAsync, (uint64_t to, void *there, uint64_t from, void *here, size_t bytes, void *stream),
       copy(AT_cuMemcpyPeerAsync, bytes, stream), to, there, from, here, bytes, stream)
LAUNCH(cuMemcpy2DAsync_v2, (const void *what, void *stream), copy(AT_cuMemcpy2DAsync_v2, 0, stream), what, stream)
LAUNCH(cuMemcpy3DAsync_v2, (const void *what, void *stream), copy(AT_cuMemcpy3DAsync_v2, 0, stream), what, stream)

#define WAITS(name, default_stream) \
	int name(void *stream, void *event, unsigned flags) \
	{ \
		queue_note_wait(stream ? stream : default_stream); \
		return DRIVER(name, stream, event, flags); \
	}
WAITS(cuStreamWaitEvent, NULL)
WAITS(cuStreamWaitEvent_ptsz, STREAM_PER_THREAD)

#define BEGINS(name, parameters, ...) \
	int name parameters \
	{ \
		int result; \
		\
		queue_count_capture(1); \
		if ((result = DRIVER(name, __VA_ARGS__)) != SUCCESS) \
			queue_count_capture(-1); \
		return result; \
	}
TWINS(BEGINS, cuStreamBeginCapture, (void *stream), stream)
TWINS(BEGINS, cuStreamBeginCapture_v2, (void *stream, int mode), stream, mode)
TWINS(BEGINS, cuStreamBeginCaptureToGraph,
      (void *stream, void *into, const void *after, const void *edges, size_t count, int mode),
      stream, into, after, edges, count, mode)

/* After any other error, the capture may be going on. */
static int ended(int result)
{
	if (result == SUCCESS || result == CAPTURE_INVALIDATED || result == CAPTURE_UNJOINED)
		queue_count_capture(-1);
	return result;
}

int cuStreamEndCapture(void *stream, void **made) { return ended(DRIVER(cuStreamEndCapture, stream, made)); }
int cuStreamEndCapture_ptsz(void *stream, void **made) { return ended(DRIVER(cuStreamEndCapture_ptsz, stream, made)); }
