/* The hooks that make a region behave as plain memory does: queries, peer access and pinning. */
#include "preload.h"

#include <stdlib.h>

/* A job that is swapped out would be told that its memory lies on the host, so it wakes first. */
#define AWAKE(call) ({ \
	bool entered_ = (door_wait(), door_enter()); \
	int outcome_ = call; \
	door_leave(entered_); \
	outcome_; \
})

#define LOOK(name, default_stream, count) \
	int name(PARAMETERS(count)) { return AWAKE(DRIVER(name, ARGUMENTS(count))); }
LOOKS(LOOK)

/* Whoever asks for these is about to give the memory's pages to another device. */
static int pinning(uint64_t address)
{
	if (swapping)
		free(region_pin(address, 0));
	return SUCCESS;
}

static int amended(int result, unsigned count, const int *attributes, void **values, uint64_t address)
{
	struct region region;

	if (result != SUCCESS || !swapping || !region_find(address, &region))
		return result;
	for (unsigned i = 0; i < count; i++) {
		if (attributes[i] == POINTER_RANGE_START)
			*(uint64_t *)values[i] = region.start;
		else if (attributes[i] == POINTER_RANGE_SIZE)
			*(size_t *)values[i] = region.asked;
		else if (attributes[i] == POINTER_CONTEXT)
			*(void **)values[i] = region.context;
		else if (attributes[i] == POINTER_HAS_LEGACY_IPC)
			*(bool *)values[i] = true;
		else if (attributes[i] == POINTER_P2P_TOKENS)
			pinning(address);
	}
	return result;
}

int cuPointerGetAttribute(void *value, int attribute, uint64_t address)
{
	return AWAKE(amended(DRIVER(cuPointerGetAttribute, value, attribute, address), 1, &attribute, &value, address));
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, uint64_t address)
{
	return AWAKE(amended(DRIVER(cuPointerGetAttributes, count, attributes, values, address), count, attributes, values, address));
}

int cuPointerSetAttribute(const void *value, int attribute, uint64_t address)
{
	residue_await_pin(address);
	return AWAKE((pinning(address), DRIVER(cuPointerSetAttribute, value, attribute, address)));
}

int cuMemGetHandleForAddressRange(void *handle, uint64_t address, size_t bytes, int type, uint64_t flags)
{
	residue_await_pin(address);
	return AWAKE((pinning(address), DRIVER(cuMemGetHandleForAddressRange, handle, address, bytes, type, flags)));
}

int cuMemGetAddressRange_v2(uint64_t *start, size_t *bytes, uint64_t address)
{
	struct region region;

	if (!swapping || !region_find(address, &region))
		return DRIVER(cuMemGetAddressRange_v2, start, bytes, address);
	if (start)
		*start = region.start;
	if (bytes)
		*bytes = region.asked;
	return SUCCESS;
}

/* Plain memory has no handle, by which NCCL and others tell the two kinds apart. */
int cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address)
{
	return swapping && region_find(address, &(struct region){ 0 }) ? INVALID_VALUE : DRIVER(cuMemRetainAllocationHandle, handle, address);
}

static int share_with_current(void *owner)
{
	void *context = NULL;
	int device = -1, peer = -1;

	DRIVER(cuCtxGetCurrent, &context);
	DRIVER(cuCtxGetDevice, &peer);
	IN_CONTEXT(owner, DRIVER(cuCtxGetDevice, &device));
	if (!contexts_add(context) || peer >= GPUS)
		regions_fix();
	return device >= 0 && device < GPUS && peer >= 0 && peer < GPUS ? regions_share(device, peer) : SUCCESS;
}

int cuCtxEnablePeerAccess(void *owner, unsigned flags)
{
	int result = DRIVER(cuCtxEnablePeerAccess, owner, flags), shared;

	if (swapping && (result == SUCCESS || result == PEER_ACCESS_IS_ON) && (shared = AWAKE(share_with_current(owner))))
		return shared;
	return result;
}
