/* The one table of the driver's functions that we hook or call. Every other function that NVIDIA's
 * libcuda exports is listed in tests/preload/harmless.txt, with the reason why it needs no hook.
 *
 * A function that takes a stream has a twin, _ptsz, for which no stream means the thread's own. One
 * that uses the default stream unasked has such a twin too, _ptds.
 */
#define ONE(X, name, ...) X(name, NULL, __VA_ARGS__)
#define PTSZ(X, name, ...) ONE(X, name, __VA_ARGS__) X(name##_ptsz, STREAM_PER_THREAD, __VA_ARGS__)
#define PTDS(X, name, ...) ONE(X, name, __VA_ARGS__) X(name##_ptds, STREAM_PER_THREAD, __VA_ARGS__)

/* What gives the GPU work. work.c makes a hook from each row: the number of arguments, and what
 * the work is, in terms of the arguments a1, a2 and so on. A size of 0 is one that we do not read. */
#define WORK(X) \
	PTSZ(X, cuLaunchKernel, 11, kernel(a1, a2, a3, a4, a9)) \
	PTSZ(X, cuLaunchCooperativeKernel, 10, kernel(a1, a2, a3, a4, a9)) \
	PTSZ(X, cuLaunchKernelEx, 4, configured(a2, a1)) \
	PTSZ(X, cuGraphLaunch, 2, graph(a1, a2)) \
	ONE(X, cuLaunch, 1, kernel(a1, 1, 1, 1, 0)) \
	ONE(X, cuLaunchGrid, 3, kernel(a1, a2, a3, 1, 0)) \
	ONE(X, cuLaunchGridAsync, 4, kernel(a1, a2, a3, 1, a4)) \
	ONE(X, cuLaunchCooperativeKernelMultiDevice, 3, untimed()) \
	\
	PTSZ(X, cuMemcpyAsync, 4, copy(a3, a4)) \
	PTSZ(X, cuMemcpyHtoDAsync_v2, 4, copy(a3, a4)) \
	PTSZ(X, cuMemcpyDtoHAsync_v2, 4, copy(a3, a4)) \
	PTSZ(X, cuMemcpyDtoDAsync_v2, 4, copy(a3, a4)) \
	PTSZ(X, cuMemcpyAtoHAsync_v2, 5, copy(a4, a5)) \
	PTSZ(X, cuMemcpyHtoAAsync_v2, 5, copy(a4, a5)) \
	PTSZ(X, cuMemcpyPeerAsync, 6, copy(a5, a6)) \
	PTSZ(X, cuMemcpyWithAttributesAsync, 5, copy(a3, a5)) \
	PTSZ(X, cuMemcpy2DAsync_v2, 2, copy(0, a2)) \
	PTSZ(X, cuMemcpy3DAsync_v2, 2, copy(0, a2)) \
	PTSZ(X, cuMemcpy3DPeerAsync, 2, copy(0, a2)) \
	PTSZ(X, cuMemcpy3DWithAttributesAsync, 3, copy(0, a3)) \
	PTSZ(X, cuMemcpyBatchAsync, 9, copy(a4, a9)) \
	PTSZ(X, cuMemcpyBatchAsync_v2, 8, copy(a4, a8)) \
	PTSZ(X, cuMemcpy3DBatchAsync, 5, copy(a1, a5)) \
	PTSZ(X, cuMemcpy3DBatchAsync_v2, 4, copy(a1, a4)) \
	PTSZ(X, cuMemsetD8Async, 4, copy(a3, a4)) \
	PTSZ(X, cuMemsetD16Async, 4, copy(a3, a4)) \
	PTSZ(X, cuMemsetD32Async, 4, copy(a3, a4)) \
	PTSZ(X, cuMemsetD2D8Async, 6, copy(a4 * a5, a6)) \
	PTSZ(X, cuMemsetD2D16Async, 6, copy(a4 * a5, a6)) \
	PTSZ(X, cuMemsetD2D32Async, 6, copy(a4 * a5, a6)) \
	PTSZ(X, cuMemPrefetchAsync, 4, copy(a2, a4)) \
	PTSZ(X, cuMemPrefetchAsync_v2, 5, copy(a2, a5)) \
	PTSZ(X, cuMemPrefetchBatchAsync, 8, copy(a3, a8)) \
	PTSZ(X, cuMemDiscardBatchAsync, 5, copy(a3, a5)) \
	PTSZ(X, cuMemDiscardAndPrefetchBatchAsync, 8, copy(a3, a8)) \
	PTSZ(X, cuMemBatchDecompressAsync, 5, copy(a2, a5)) \
	PTSZ(X, cuMemMapArrayAsync, 3, untimed()) \
	PTSZ(X, cuStreamAttachMemAsync, 4, untimed()) \
	PTSZ(X, cuGraphUpload, 2, untimed()) \
	\
	PTDS(X, cuMemcpy, 3, untimed()) \
	PTDS(X, cuMemcpyHtoD_v2, 3, untimed()) \
	PTDS(X, cuMemcpyDtoH_v2, 3, untimed()) \
	PTDS(X, cuMemcpyDtoD_v2, 3, untimed()) \
	PTDS(X, cuMemcpyAtoA_v2, 5, untimed()) \
	PTDS(X, cuMemcpyAtoD_v2, 4, untimed()) \
	PTDS(X, cuMemcpyAtoH_v2, 4, untimed()) \
	PTDS(X, cuMemcpyDtoA_v2, 4, untimed()) \
	PTDS(X, cuMemcpyHtoA_v2, 4, untimed()) \
	PTDS(X, cuMemcpyPeer, 5, untimed()) \
	PTDS(X, cuMemcpy2D_v2, 1, untimed()) \
	PTDS(X, cuMemcpy2DUnaligned_v2, 1, untimed()) \
	PTDS(X, cuMemcpy3D_v2, 1, untimed()) \
	PTDS(X, cuMemcpy3DPeer, 1, untimed()) \
	PTDS(X, cuMemsetD8_v2, 3, untimed()) \
	PTDS(X, cuMemsetD16_v2, 3, untimed()) \
	PTDS(X, cuMemsetD32_v2, 3, untimed()) \
	PTDS(X, cuMemsetD2D8_v2, 5, untimed()) \
	PTDS(X, cuMemsetD2D16_v2, 5, untimed()) \
	PTDS(X, cuMemsetD2D32_v2, 5, untimed()) \
	\
	PTSZ(X, cuStreamWaitEvent, 3, waiting(a1)) \
	PTSZ(X, cuStreamWaitValue32, 4, waiting(a1)) \
	PTSZ(X, cuStreamWaitValue32_v2, 4, waiting(a1)) \
	PTSZ(X, cuStreamWaitValue64, 4, waiting(a1)) \
	PTSZ(X, cuStreamWaitValue64_v2, 4, waiting(a1)) \
	PTSZ(X, cuStreamBatchMemOp, 4, waiting(a1)) \
	PTSZ(X, cuStreamBatchMemOp_v2, 4, waiting(a1)) \
	PTSZ(X, cuWaitExternalSemaphoresAsync, 4, waiting(a4)) \
	PTSZ(X, cuStreamWriteValue32, 4, signalling()) \
	PTSZ(X, cuStreamWriteValue32_v2, 4, signalling()) \
	PTSZ(X, cuStreamWriteValue64, 4, signalling()) \
	PTSZ(X, cuStreamWriteValue64_v2, 4, signalling()) \
	PTSZ(X, cuSignalExternalSemaphoresAsync, 4, signalling())

/* What begins and ends the capture of a graph. work.c makes these hooks too. */
#define BEGINS_CAPTURE(X) \
	PTSZ(X, cuStreamBeginCapture, 1) \
	PTSZ(X, cuStreamBeginCapture_v2, 2) \
	PTSZ(X, cuStreamBeginCaptureToGraph, 6) \
	PTSZ(X, cuStreamBeginCaptureToCig, 2) \
	PTSZ(X, cuStreamBeginRecaptureToGraph, 5)
#define ENDS_CAPTURE(X) \
	PTSZ(X, cuStreamEndCapture, 2) \
	PTSZ(X, cuStreamEndCaptureToCig, 1)

/* What may look up the memory behind a pointer, and so must not run while that is remapped. */
#define LOOKS(X) \
	ONE(X, cuGraphAddMemcpyNode, 6) \
	ONE(X, cuGraphAddMemsetNode, 6) \
	ONE(X, cuGraphExecMemcpyNodeSetParams, 4) \
	ONE(X, cuGraphExecMemsetNodeSetParams, 4) \
	ONE(X, cuGraphExecUpdate, 4) \
	ONE(X, cuGraphExecUpdate_v2, 3) \
	ONE(X, cuGraphInstantiate, 5) \
	ONE(X, cuGraphInstantiate_v2, 5) \
	ONE(X, cuGraphInstantiateWithFlags, 3) \
	PTSZ(X, cuGraphInstantiateWithParams, 3) \
	ONE(X, cuTexObjectCreate, 4)

/* Hooks that are written by hand, with their parameters. */
#define BY_HAND(X) \
	ONE(X, cuInit, unsigned) \
	ONE(X, cuGetProcAddress, const char *, void **, int, uint64_t) \
	ONE(X, cuGetProcAddress_v2, const char *, void **, int, uint64_t, void *) \
	ONE(X, cuDevicePrimaryCtxRetain, void **, int) \
	ONE(X, cuCtxDestroy_v2, void *) \
	ONE(X, cuCtxDetach, void *) \
	ONE(X, cuGreenCtxDestroy, void *) \
	ONE(X, cuDevicePrimaryCtxRelease, int) \
	ONE(X, cuDevicePrimaryCtxRelease_v2, int) \
	ONE(X, cuDevicePrimaryCtxReset, int) \
	ONE(X, cuDevicePrimaryCtxReset_v2, int) \
	ONE(X, cuMemAlloc_v2, uint64_t *, size_t) \
	ONE(X, cuMemAllocPitch_v2, uint64_t *, size_t *, size_t, size_t, unsigned) \
	PTSZ(X, cuMemAllocAsync, uint64_t *, size_t, void *) \
	PTSZ(X, cuMemAllocFromPoolAsync, uint64_t *, size_t, uint64_t, void *) \
	ONE(X, cuMemFree_v2, uint64_t) \
	PTSZ(X, cuMemFreeAsync, uint64_t, void *) \
	ONE(X, cuMemPoolCreate, uint64_t *, const struct allocation_properties *) \
	ONE(X, cuMemPoolDestroy, uint64_t) \
	ONE(X, cuMemGetMemPool, uint64_t *, const struct location *, int) \
	ONE(X, cuMemGetDefaultMemPool, uint64_t *, const struct location *, int) \
	ONE(X, cuDeviceGetMemPool, uint64_t *, int) \
	ONE(X, cuDeviceGetDefaultMemPool, uint64_t *, int) \
	ONE(X, cuArrayCreate_v2, uint64_t *, const struct array_2d *) \
	ONE(X, cuArray3DCreate_v2, uint64_t *, const struct array_3d *) \
	ONE(X, cuMipmappedArrayCreate, uint64_t *, const struct array_3d *, unsigned) \
	ONE(X, cuArrayDestroy, uint64_t) \
	ONE(X, cuMipmappedArrayDestroy, uint64_t) \
	ONE(X, cuMemCreate, uint64_t *, size_t, const struct allocation_properties *, uint64_t) \
	ONE(X, cuMemRelease, uint64_t) \
	ONE(X, cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t) \
	ONE(X, cuMemUnmap, uint64_t, size_t) \
	ONE(X, cuMemGetInfo_v2, size_t *, size_t *) \
	ONE(X, cuMemGetAddressRange_v2, uint64_t *, size_t *, uint64_t) \
	ONE(X, cuMemGetHandleForAddressRange, void *, uint64_t, size_t, int, uint64_t) \
	ONE(X, cuMemRetainAllocationHandle, uint64_t *, uint64_t) \
	ONE(X, cuPointerGetAttribute, void *, int, uint64_t) \
	ONE(X, cuPointerGetAttributes, unsigned, int *, void **, uint64_t) \
	ONE(X, cuPointerSetAttribute, const void *, int, uint64_t) \
	ONE(X, cuCtxEnablePeerAccess, void *, unsigned) \
	ONE(X, cuIpcGetMemHandle, struct ipc_handle *, uint64_t) \
	ONE(X, cuIpcOpenMemHandle, uint64_t *, struct ipc_handle, unsigned) \
	ONE(X, cuIpcOpenMemHandle_v2, uint64_t *, struct ipc_handle, unsigned) \
	ONE(X, cuIpcCloseMemHandle, uint64_t)

#define GENERATED(X) WORK(X) BEGINS_CAPTURE(X) ENDS_CAPTURE(X) LOOKS(X)
#define HOOKED(X) GENERATED(X) BY_HAND(X)

/* These we only call. */
#define CALLED(X) \
	ONE(X, cuCtxGetCurrent, void **) \
	ONE(X, cuCtxGetDevice, int *) \
	ONE(X, cuCtxPopCurrent_v2, void **) \
	ONE(X, cuCtxPushCurrent_v2, void *) \
	ONE(X, cuCtxSynchronize, void) \
	ONE(X, cuDeviceGetAttribute, int *, int, int) \
	ONE(X, cuDeviceGetUuid, unsigned char *, int) \
	ONE(X, cuDevicePrimaryCtxGetState, int, unsigned *, int *) \
	ONE(X, cuDeviceTotalMem_v2, size_t *, int) \
	ONE(X, cuEventCreate, void **, unsigned) \
	ONE(X, cuEventRecord, void *, void *) \
	ONE(X, cuEventQuery, void *) \
	ONE(X, cuEventElapsedTime, float *, void *, void *) \
	ONE(X, cuFuncGetName, const char **, void *) \
	ONE(X, cuKernelGetName, const char **, void *) \
	ONE(X, cuMemAddressFree, uint64_t, size_t) \
	ONE(X, cuMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t) \
	ONE(X, cuMemExportToShareableHandle, int *, uint64_t, int, uint64_t) \
	ONE(X, cuMemGetAllocationGranularity, size_t *, const struct handle_properties *, int) \
	ONE(X, cuMemImportFromShareableHandle, uint64_t *, intptr_t, int) \
	ONE(X, cuMemSetAccess, uint64_t, size_t, const struct access *, size_t) \
	ONE(X, cuStreamGetDevice, void *, int *) \
	ONE(X, cuStreamIsCapturing, void *, int *) \
	ONE(X, cuThreadExchangeStreamCaptureMode, int *)

/* A generated hook passes its arguments on as words. Each is an integer, a pointer or a struct of
 * eight bytes, and so fills one register or one place on the stack, on x86_64 as on aarch64. */
typedef uint64_t word;
#define EACH_1(type) type a1
#define EACH_2(type) EACH_1(type), type a2
#define EACH_3(type) EACH_2(type), type a3
#define EACH_4(type) EACH_3(type), type a4
#define EACH_5(type) EACH_4(type), type a5
#define EACH_6(type) EACH_5(type), type a6
#define EACH_7(type) EACH_6(type), type a7
#define EACH_8(type) EACH_7(type), type a8
#define EACH_9(type) EACH_8(type), type a9
#define EACH_10(type) EACH_9(type), type a10
#define EACH_11(type) EACH_10(type), type a11
#define PARAMETERS(count) EACH_##count(word)
#define ARGUMENTS(count) EACH_##count()
