/* The part of NVIDIA's driver API that we use, by its documented names, values and layouts. */
#include <stddef.h>
#include <stdint.h>

enum {
	SUCCESS = 0,
	OUT_OF_MEMORY = 2,
	NO_DEVICE = 100,
	NOT_READY = 600,
	CAPTURE_INVALIDATED = 901,
	CAPTURE_UNJOINED = 904,
};

#define STREAM_PER_THREAD ((void *)2)
#define CAPTURE_RELAXED 2
#define LOCATION_DEVICE 1
#define ARRAY_WITHOUT_MEMORY (0x40 | 0x80) /* sparse, or mapped later */

struct launch_config { unsigned grid[3], block[3], shared_bytes; void *stream; };
struct allocation_properties { int type, handle_types, location_type, device; };
struct array_2d { size_t width, height; int format; unsigned channels; };
struct array_3d { size_t width, height, depth; int format; unsigned channels, flags; };

/* Each hook is declared from this list, and takes the place of the driver's function of its name.
 * A function that takes a stream has a twin, _ptsz, for which no stream means the thread's own. */
#define TWINS(X, name, ...) X(name, __VA_ARGS__) X(name##_ptsz, __VA_ARGS__)
#define SHAPE unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned
#define HOOKED(X) \
	X(cuInit, unsigned) \
	X(cuGetProcAddress, const char *, void **, int, uint64_t) \
	X(cuGetProcAddress_v2, const char *, void **, int, uint64_t, void *) \
	TWINS(X, cuLaunchKernel, void *, SHAPE, void *, void **, void **) \
	TWINS(X, cuLaunchCooperativeKernel, void *, SHAPE, void *, void **) \
	TWINS(X, cuLaunchKernelEx, const struct launch_config *, void *, void **, void **) \
	TWINS(X, cuGraphLaunch, void *, void *) \
	TWINS(X, cuMemcpyAsync, uint64_t, uint64_t, size_t, void *) \
	TWINS(X, cuMemcpyHtoDAsync_v2, uint64_t, uint64_t, size_t, void *) \
	TWINS(X, cuMemcpyDtoHAsync_v2, uint64_t, uint64_t, size_t, void *) \
	TWINS(X, cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, void *) \
	TWINS(X, cuMemcpyPeerAsync, uint64_t, void *, uint64_t, void *, size_t, void *) \
	TWINS(X, cuMemcpy2DAsync_v2, const void *, void *) \
	TWINS(X, cuMemcpy3DAsync_v2, const void *, void *) \
	TWINS(X, cuStreamBeginCapture, void *) \
	TWINS(X, cuStreamBeginCapture_v2, void *, int) \
	TWINS(X, cuStreamBeginCaptureToGraph, void *, void *, const void *, const void *, size_t, int) \
	TWINS(X, cuStreamEndCapture, void *, void **) \
	TWINS(X, cuStreamWaitEvent, void *, void *, unsigned) \
	X(cuCtxDestroy_v2, void *) \
	X(cuDevicePrimaryCtxRelease, int) \
	X(cuDevicePrimaryCtxRelease_v2, int) \
	X(cuDevicePrimaryCtxReset, int) \
	X(cuDevicePrimaryCtxReset_v2, int) \
	X(cuMemAlloc_v2, uint64_t *, size_t) \
	X(cuMemAllocPitch_v2, uint64_t *, size_t *, size_t, size_t, unsigned) \
	TWINS(X, cuMemAllocAsync, uint64_t *, size_t, void *) \
	TWINS(X, cuMemAllocFromPoolAsync, uint64_t *, size_t, void *, void *) \
	X(cuMemFree_v2, uint64_t) \
	TWINS(X, cuMemFreeAsync, uint64_t, void *) \
	X(cuArrayCreate_v2, uint64_t *, const struct array_2d *) \
	X(cuArray3DCreate_v2, uint64_t *, const struct array_3d *) \
	X(cuMipmappedArrayCreate, uint64_t *, const struct array_3d *, unsigned) \
	X(cuArrayDestroy, uint64_t) \
	X(cuMipmappedArrayDestroy, uint64_t) \
	X(cuMemCreate, uint64_t *, size_t, const struct allocation_properties *, uint64_t) \
	X(cuMemRelease, uint64_t) \
	X(cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t) \
	X(cuMemUnmap, uint64_t, size_t) \
	X(cuMemGetInfo_v2, size_t *, size_t *) \
	X(cuDeviceTotalMem_v2, size_t *, int)

/* These we only call. */
#define CALLED(X) \
	X(cuCtxGetCurrent, void **) \
	X(cuCtxGetDevice, int *) \
	X(cuDeviceGetUuid, unsigned char *, int) \
	X(cuDevicePrimaryCtxGetState, int, unsigned *, int *) \
	X(cuEventCreate, void **, unsigned) \
	X(cuEventRecord, void *, void *) \
	X(cuEventQuery, void *) \
	X(cuEventElapsedTime, float *, void *, void *) \
	X(cuFuncGetName, const char **, void *) \
	X(cuKernelGetName, const char **, void *) \
	X(cuThreadExchangeStreamCaptureMode, int *)
