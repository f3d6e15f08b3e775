/* The job's memory cap, over all its processes, and an owner's wait for memory that it has lent. */
#include "preload.h"

#include <search.h>
#include <stdlib.h>
#include <unistd.h>

#define CONTEXT_BYTES (512ULL << 20) /* about what CUDA takes for itself, which we cannot count */

/* Memory on a device. It is given back once its handle and all its mappings have gone. */
struct block { int device, holders; uint64_t bytes; };

/* What the program knows a block by. */
struct name {
	enum sort { ADDRESS, ARRAY, HANDLE, MAPPING, POOL } sort;
	uint64_t value, mapped_bytes;
	void *context; /* that it ends with, if any */
	struct block *block; /* a pool's has no bytes, and the device -1 if it lies on none */
	struct name *next_ended;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *names;
static struct refusals refused; /* this process's */
static uint64_t held_bytes[GPUS];
static _Atomic uint64_t cap_bytes; /* 0 for none */

void memory_start(void) { cap_bytes = setting_bytes("COLO_MEM_CAP_MIB"); }

static void hold(int device, uint64_t bytes)
{
	int column = column_of(device);

	held_bytes[device] = bytes;
	if (column >= 0)
		slot->bytes[column] = bytes;
}

static void publish_refusal(uint64_t count)
{
	struct refusals *shared = &page->refusals;

	if (refused.at_ns >= shared->at_ns) {
		shared->at_ns = refused.at_ns;
		shared->bytes = refused.bytes;
		shared->by_cap = refused.by_cap;
		shared->later_bytes = refused.later_bytes;
	}
	shared->count += count;
}

/* Frameworks free their caches and try again, so the watcher must also learn what came next. */
static int outcome(int result, uint64_t bytes, bool by_cap)
{
	pthread_mutex_lock(&lock);
	if (result == OUT_OF_MEMORY) {
		refused = (struct refusals){ refused.count + 1, now_ns(), bytes, by_cap, 0 };
		publish_refusal(1);
	} else if (result == SUCCESS && refused.count && bytes > refused.later_bytes) {
		refused.later_bytes = bytes;
		publish_refusal(0);
	}
	pthread_mutex_unlock(&lock);
	return result;
}

void memory_publish(void)
{
	pthread_mutex_lock(&lock);
	if (refused.count)
		publish_refusal(refused.count);
	for (int device = 0; device < GPUS; device++)
		hold(device, held_bytes[device]);
	pthread_mutex_unlock(&lock);
}

/* No process can hold more than the cap, so a slot that says so is corrupt. */
static uint64_t job_bytes(int device)
{
	struct page *shared = page;
	struct slot *own = slot;
	int column = column_of(device);
	uint64_t sum = held_bytes[device], bytes;

	for (struct slot *other = shared->slots; column >= 0 && other < shared->slots + SLOTS; other++)
		if (other != own && own >= shared->slots && own < shared->slots + SLOTS &&
		    (bytes = other->bytes[column]) <= (cap_bytes ? cap_bytes : 1ULL << 44))
			sum += bytes;
	return sum;
}

/* Each process claims before it sums, so two cannot both take the last of the room. They may both
 * be refused, or a dead process's slot may not be cleared yet, so a refusal is tried again. */
static bool claim(int device, uint64_t bytes)
{
	for (int tries = 0;; tries++) {
		bool fits, could_fit;

		pthread_mutex_lock(&lock);
		could_fit = !cap_bytes || (bytes <= cap_bytes && held_bytes[device] <= cap_bytes - bytes);
		hold(device, held_bytes[device] + (could_fit ? bytes : 0));
		fits = could_fit && (!cap_bytes || job_bytes(device) <= cap_bytes);
		if (could_fit && !fits)
			hold(device, held_bytes[device] - bytes);
		pthread_mutex_unlock(&lock);
		if (fits || !could_fit || tries == 2)
			return fits;
		nap((10 + getpid() % 16) * MS);
	}
}

static int compare(const void *one, const void *other)
{
	const struct name *a = one, *b = other;

	return a->sort != b->sort ? (int)a->sort - (int)b->sort : (a->value > b->value) - (a->value < b->value);
}

static struct name *find(enum sort sort, uint64_t value)
{
	struct name **found = tfind(&(struct name){ .sort = sort, .value = value }, &names, compare);

	return found ? *found : NULL;
}

static void let_go(struct block *block)
{
	if (--block->holders == 0) {
		if (block->bytes)
			hold(block->device, held_bytes[block->device] - block->bytes);
		free(block);
	}
}

static void drop(struct name *name)
{
	if (name) {
		tdelete(name, &names, compare);
		let_go(name->block);
		free(name);
	}
}

/* If the host is out of memory, the block goes uncounted. */
static void keep(struct name name)
{
	struct name *kept = malloc(sizeof(name));

	name.block->holders++;
	drop(find(name.sort, name.value)); /* it was freed in a way that we do not see */
	if (!kept || (*kept = name, !tsearch(kept, &names, compare))) {
		let_go(name.block);
		free(kept);
	}
}

static void settle(int device, uint64_t bytes, enum sort sort, const uint64_t *value)
{
	struct block *block = value ? malloc(sizeof(*block)) : NULL;
	void *context = NULL;

	if (sort != HANDLE && sort != POOL)
		DRIVER(cuCtxGetCurrent, &context);
	pthread_mutex_lock(&lock);
	if (block) {
		*block = (struct block){ device, 0, bytes };
		keep((struct name){ .sort = sort, .value = *value, .context = context, .block = block });
	} else if (bytes) {
		hold(device, held_bytes[device] - bytes);
	}
	pthread_mutex_unlock(&lock);
}

static int current_device(void)
{
	int device;

	return active && DRIVER(cuCtxGetDevice, &device) == SUCCESS && device < GPUS ? device : -1;
}

static int device_at(const struct location *where, int type)
{
	if (!where || type == ALLOCATION_MANAGED)
		return -1;
	return where->type == LOCATION_DEVICE ? where->id : where->type == LOCATION_PART_OF_DEVICE ? where->id & 0xff : -1;
}

static bool would_fit_alone(int device)
{
	size_t total_bytes = 0;
	uint64_t bytes;

	if (device < 0 || device >= GPUS || DRIVER(cuDeviceTotalMem_v2, &total_bytes, device) != SUCCESS)
		return false;
	pthread_mutex_lock(&lock);
	bytes = job_bytes(device); /* with what it has claimed */
	pthread_mutex_unlock(&lock);
	return bytes <= total_bytes - KEPT_BYTES;
}

/* Where memory is swapped the wait has no limit, since it is added to the job's time. What cannot
 * go to the host also waits for a watcher that is away. */
static bool room_is_coming(int device, uint64_t bytes, uint64_t since_ns)
{
	enum answer answer;

	if (!swapping && now_ns() >= since_ns + LONGEST_WAIT_NS)
		return false;
	if ((answer = ask_for_room(device, bytes)) != NO_ANSWER || !swapping)
		return answer == ROOM_IS_COMING;
	return watcher_lives() || (watcher_silence_ns() < LONGEST_WAIT_NS && would_fit_alone(device));
}

/* Makes the call again for as long as room is coming. The last try follows the watcher's "no", since
 * room may have come just before it. */
#define WITH_ROOM(device, bytes, call) ({ \
	uint64_t since_ns = 0; \
	bool coming = true; \
	int tried; \
	\
	while (door_wait(), (tried = call) == OUT_OF_MEMORY && coming) { \
		if (!since_ns) \
			since_ns = now_ns(), regions_want(device, bytes); \
		if ((coming = room_is_coming(device, bytes, since_ns))) \
			nap(RETRY_NS); \
	} \
	if (since_ns) \
		regions_want(device, -(bytes)); \
	tried; \
})

/* The body of an allocating hook. */
#define ALLOCATE(...) ALLOCATE_AS(false, __VA_ARGS__)
#define ALLOCATE_AS(plain, on_device, size, sort, value, call) \
	int device = on_device, result; \
	uint64_t claimed = size; \
	\
	if (!active || device < 0 || device >= GPUS) \
		return call; \
	if (!cap_bytes || claimed <= cap_bytes) \
		residue_await(device, claimed, plain); \
	if (!claim(device, claimed)) \
		return outcome(OUT_OF_MEMORY, claimed, true); \
	result = WITH_ROOM(device, claimed, call); \
	settle(device, claimed, sort, result == SUCCESS ? value : NULL); \
	return outcome(result, claimed, false)

/* A new process needs room for its context before it can allocate anything. */
int cuDevicePrimaryCtxRetain(void **context, int device)
{
	int result;

	if (!active)
		return DRIVER(cuDevicePrimaryCtxRetain, context, device);
	result = WITH_ROOM(device, 2 * CONTEXT_BYTES, DRIVER(cuDevicePrimaryCtxRetain, context, device));
	return result == SUCCESS ? result : outcome(result, CONTEXT_BYTES, false);
}

int cuMemAlloc_v2(uint64_t *address, size_t bytes)
{
	ALLOCATE_AS(true, current_device(), bytes, ADDRESS, address, region_allocate(address, bytes));
}

int cuMemAllocPitch_v2(uint64_t *address, size_t *pitch, size_t width, size_t height, unsigned element)
{
	ALLOCATE(current_device(), (width + 511) / 512 * 512 * height, ADDRESS, address,
		 DRIVER(cuMemAllocPitch_v2, address, pitch, width, height, element));
}

/* A pool may lie on the host, or on another GPU than the current one. */
#define GIVES_POOL(name, parameters, device, ...) \
	int name parameters \
	{ \
		int result = DRIVER(name, pool, __VA_ARGS__); \
		\
		if (active && result == SUCCESS) \
			settle(device, 0, POOL, pool); \
		return result; \
	}
GIVES_POOL(cuMemPoolCreate, (uint64_t *pool, const struct allocation_properties *what), device_at(&what->location, what->type), what)
GIVES_POOL(cuMemGetMemPool, (uint64_t *pool, const struct location *where, int type), device_at(where, type), where, type)
GIVES_POOL(cuMemGetDefaultMemPool, (uint64_t *pool, const struct location *where, int type), device_at(where, type), where, type)
GIVES_POOL(cuDeviceGetMemPool, (uint64_t *pool, int device), device, device)
GIVES_POOL(cuDeviceGetDefaultMemPool, (uint64_t *pool, int device), device, device)

/* With no pool named, the memory comes from the stream's device. During a capture an allocation only
 * adds a node to a graph, which frees the memory out of our sight. */
static int device_of(uint64_t pool, void *stream)
{
	struct name *known;
	int device;

	if (!active || queue_capturing())
		return -1;
	pthread_mutex_lock(&lock);
	if ((known = find(POOL, pool)))
		device = known->block->device;
	pthread_mutex_unlock(&lock);
	return known || (stream && DRIVER(cuStreamGetDevice, stream, &device) == SUCCESS) ? device : current_device();
}

#define FROM_POOL(name, default_stream, parameters, pool, ...) \
	int name parameters \
	{ \
		ALLOCATE(device_of(pool, stream), bytes, ADDRESS, address, DRIVER(name, address, bytes, __VA_ARGS__)); \
	}
PTSZ(FROM_POOL, cuMemAllocAsync, (uint64_t *address, size_t bytes, void *stream), 0, stream)
PTSZ(FROM_POOL, cuMemAllocFromPoolAsync, (uint64_t *address, size_t bytes, uint64_t pool, void *stream), pool, pool, stream)

/* Formats other than the plain integers and floats count as one byte a channel. */
static uint64_t array_bytes(const struct array_3d *array)
{
	int format;

	if (!array || array->flags & ARRAY_WITHOUT_MEMORY)
		return 0;
	format = array->format;
	return array->width * (array->height ? array->height : 1) * (array->depth ? array->depth : 1) * array->channels *
	       (format == 0x03 || format == 0x0a || format == 0x20 ? 4 : format == 0x02 || format == 0x09 || format == 0x10 ? 2 : 1);
}

int cuArrayCreate_v2(uint64_t *array, const struct array_2d *flat)
{
	struct array_3d shape = { 0 };

	if (flat)
		shape = (struct array_3d){ flat->width, flat->height, 0, flat->format, flat->channels, 0 };
	ALLOCATE(current_device(), array_bytes(&shape), ARRAY, array, DRIVER(cuArrayCreate_v2, array, flat));
}

int cuArray3DCreate_v2(uint64_t *array, const struct array_3d *shape)
{
	ALLOCATE(current_device(), array_bytes(shape), ARRAY, array, DRIVER(cuArray3DCreate_v2, array, shape));
}

int cuMipmappedArrayCreate(uint64_t *array, const struct array_3d *shape, unsigned levels)
{
	ALLOCATE(current_device(), array_bytes(shape), ARRAY, array, DRIVER(cuMipmappedArrayCreate, array, shape, levels));
}

int cuMemCreate(uint64_t *handle, size_t bytes, const struct allocation_properties *where, uint64_t flags)
{
	ALLOCATE(where ? device_at(&where->location, where->type) : -1, bytes, HANDLE, handle,
		 DRIVER(cuMemCreate, handle, bytes, where, flags));
}

/* Before the driver frees it: afterwards another thread may be given the same value. */
static void forget(enum sort sort, uint64_t value)
{
	if (!active)
		return;
	pthread_mutex_lock(&lock);
	drop(find(sort, value));
	pthread_mutex_unlock(&lock);
}

#define FREES(name, sort, parameters, ...) \
	int name parameters \
	{ \
		int result; \
		\
		forget(sort, value); \
		return sort == ADDRESS && swapping && region_free(value, false, &result) ? result : DRIVER(name, __VA_ARGS__); \
	}
FREES(cuMemFree_v2, ADDRESS, (uint64_t value), value)
FREES(cuMemFreeAsync, ADDRESS, (uint64_t value, void *stream), value, stream)
FREES(cuMemFreeAsync_ptsz, ADDRESS, (uint64_t value, void *stream), value, stream)
FREES(cuMemPoolDestroy, POOL, (uint64_t value), value)
FREES(cuArrayDestroy, ARRAY, (uint64_t value), value)
FREES(cuMipmappedArrayDestroy, ARRAY, (uint64_t value), value)
FREES(cuMemRelease, HANDLE, (uint64_t value), value)

int cuMemMap(uint64_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags)
{
	int result = DRIVER(cuMemMap, address, bytes, offset, handle, flags);
	struct name *mapped;

	if (active && result == SUCCESS && bytes) {
		pthread_mutex_lock(&lock);
		if ((mapped = find(HANDLE, handle)))
			keep((struct name){ .sort = MAPPING, .value = address, .mapped_bytes = bytes, .block = mapped->block });
		pthread_mutex_unlock(&lock);
	}
	return result;
}

/* One call may undo several mappings that lie end to end. */
int cuMemUnmap(uint64_t address, size_t bytes)
{
	struct name *mapping;

	if (active) {
		pthread_mutex_lock(&lock);
		for (uint64_t at = address; at - address < bytes && (mapping = find(MAPPING, at)); drop(mapping))
			at += mapping->mapped_bytes;
		pthread_mutex_unlock(&lock);
	}
	return DRIVER(cuMemUnmap, address, bytes);
}

static struct { void *context; int device; struct name *names; } ending; /* twalk passes nothing on */

static void note_if_ended(const void *node, VISIT visit, int depth)
{
	struct name *name = *(struct name *const *)node;

	(void)depth;
	if ((visit == leaf || visit == postorder) && name->context &&
	    (name->context == ending.context || name->block->device == ending.device)) {
		name->next_ended = ending.names;
		ending.names = name;
	}
}

static void *primary_context(int device)
{
	void *context = NULL;
	int lives = 0;

	if (DRIVER(cuDevicePrimaryCtxGetState, device, &(unsigned){ 0 }, &lives) == SUCCESS && lives &&
	    DRIVER(cuDevicePrimaryCtxRetain, &context, device) == SUCCESS)
		DRIVER(cuDevicePrimaryCtxRelease_v2, device);
	return context;
}

/* A context's memory ends with it. A primary context is known only by its device. */
static int context_ended(int result, void *context, int device, void *primary)
{
	int lives = 0;

	if (!active || result != SUCCESS ||
	    (!context && DRIVER(cuDevicePrimaryCtxGetState, device, &(unsigned){ 0 }, &lives) == SUCCESS && lives))
		return result;
	if (swapping && (context || primary))
		regions_end(context ? context : primary);
	pthread_mutex_lock(&lock);
	ending.context = context;
	ending.device = device;
	twalk(names, note_if_ended);
	for (struct name *name; (name = ending.names); drop(name))
		ending.names = name->next_ended;
	pthread_mutex_unlock(&lock);
	return result;
}

#define ENDS(name, parameter, context, device) \
	int name(parameter which) \
	{ \
		bool entered = door_enter_alone(); \
		void *primary = entered && !(context) ? primary_context(device) : NULL; \
		int result; \
		\
		if (active) \
			queue_forget(); \
		result = context_ended(DRIVER(name, which), context, device, primary); \
		door_leave(entered); \
		return result; \
	}
ENDS(cuCtxDestroy_v2, void *, which, -1)
ENDS(cuDevicePrimaryCtxRelease, int, NULL, which)
ENDS(cuDevicePrimaryCtxRelease_v2, int, NULL, which)
ENDS(cuDevicePrimaryCtxReset, int, NULL, which)
ENDS(cuDevicePrimaryCtxReset_v2, int, NULL, which)

/* These may end a context's events too. Whether memory ends with them we cannot tell. */
#define MAY_END(name) \
	int name(void *which) \
	{ \
		if (active) \
			queue_forget(); \
		if (swapping) \
			regions_fix(); \
		return DRIVER(name, which); \
	}
MAY_END(cuCtxDetach)
MAY_END(cuGreenCtxDestroy)

/* The total stays the GPU's own, so a fraction of it means what it does without us. What
 * neighbours hold counts as free if it can be swapped out. */
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
	int result = DRIVER(cuMemGetInfo_v2, free_bytes, total_bytes), device = current_device();
	uint64_t room = swapping && column_of(device) >= 0 ? page->swap.room_bytes[column_of(device)] : 0;
	uint64_t most = room && (!cap_bytes || room < cap_bytes) ? room : cap_bytes;
	uint64_t used = most / 10 < CONTEXT_BYTES ? most / 10 : CONTEXT_BYTES, left;

	if (result == SUCCESS && most && device >= 0 && free_bytes) {
		pthread_mutex_lock(&lock);
		used += job_bytes(device);
		pthread_mutex_unlock(&lock);
		left = used < most ? most - used : 0;
		*free_bytes = *free_bytes < left && !room ? *free_bytes : left;
	}
	return result;
}
