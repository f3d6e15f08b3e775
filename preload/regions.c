/* Allocations that can be swapped: each is a range of addresses, backed by chunks that move singly
 * between the GPU and the host. All who change a region are inside the door, so the mover, which
 * has locked it, has them to itself.
 */
#include "preload.h"

#include <stdlib.h>
#include <string.h>

#define NUMA_NODES 16

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region **regions; /* by address */
static size_t count, room;
static struct region *freed; /* by the program, and not yet by us */
static struct { uint64_t movable, away, building, wanted; } sums[GPUS];
static _Atomic uint32_t peers[GPUS]; /* a bit for each other device that may use this one's memory */
static atomic_bool fixed;
static uint64_t most_away_bytes;

void regions_start(uint64_t host_bytes) { most_away_bytes = host_bytes; }

static void publish(void)
{
	struct swap_slot *own = swap_slot;
	uint64_t away = 0;

	for (int device = 0, column; device < GPUS; device++) {
		uint64_t building = sums[device].building, wanted = sums[device].wanted;

		away += sums[device].away;
		if ((column = column_of(device)) < 0)
			continue;
		own->wanted[column] = wanted > building ? wanted - building : 0;
		own->movable[column] = sums[device].movable + building;
		own->away[column] = sums[device].away;
	}
	own->fixed = fixed;
	away_bytes = away;
}

#define PUBLISHING(change) do { pthread_mutex_lock(&lock); change; publish(); pthread_mutex_unlock(&lock); } while (0)

void regions_publish(void) { PUBLISHING(); }
void regions_fix(void) { PUBLISHING(fixed = true); }

void regions_want(int device, int64_t bytes)
{
	if (device >= 0 && device < GPUS)
		PUBLISHING(sums[device].wanted += bytes);
}

uint64_t chunk_bytes(const struct region *region, size_t number)
{
	uint64_t left = region->bytes - number * CHUNK;

	return left < CHUNK ? left : CHUNK;
}

static void tally(const struct region *region, int sign)
{
	for (size_t i = 0; !region->pinned && i < CHUNKS(region); i++)
		*(region->chunks[i].away ? &sums[region->device].away : &sums[region->device].movable) += sign * chunk_bytes(region, i);
}

/* The place of the first region that ends beyond this address. */
static size_t place_of(uint64_t address)
{
	size_t low = 0, high = count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (regions[middle]->start + regions[middle]->bytes <= address)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static struct region *around(uint64_t address)
{
	size_t place = place_of(address);

	return place < count && regions[place]->start <= address ? regions[place] : NULL;
}

static bool insert(struct region *region)
{
	size_t place = place_of(region->start);
	struct region **more;

	if (count == room) {
		if (!(more = realloc(regions, (2 * room + 64) * sizeof(*regions))))
			return false;
		regions = more, room = 2 * room + 64;
	}
	memmove(regions + place + 1, regions + place, (count++ - place) * sizeof(*regions));
	regions[place] = region;
	tally(region, 1);
	return true;
}

static struct region *take_out(size_t place)
{
	struct region *region = regions[place];

	memmove(regions + place, regions + place + 1, (--count - place) * sizeof(*regions));
	tally(region, -1);
	return region;
}

static int attribute(int number, int device)
{
	int value = 0;

	return DRIVER(cuDeviceGetAttribute, &value, number, device) == SUCCESS ? value : 0;
}

static struct handle_properties properties(int type, int id)
{
	return (struct handle_properties){ .of = { ALLOCATION_PINNED, HANDLE_IS_FILE, { type, id } } };
}

static bool can_swap(int device)
{
	static _Atomic int known[GPUS];
	struct handle_properties wanted = properties(LOCATION_DEVICE, device);
	size_t grain = 0;

	if (!known[device]) {
		DRIVER(cuMemGetAllocationGranularity, &grain, &wanted, 0);
		known[device] = grain && GRAIN % grain == 0 && attribute(HAS_FILE_HANDLES, device) &&
				attribute(HAS_HOST_HANDLES, device) ? 1 : -1;
	}
	return known[device] > 0;
}

static int create(struct chunk *chunk, uint64_t bytes, int device, bool away)
{
	struct handle_properties wanted = properties(LOCATION_DEVICE, device);
	int result = OUT_OF_MEMORY, nearest;

	chunk->away = away;
	if (!away) {
		wanted.rdma = attribute(HAS_RDMA_HANDLES, device);
		return DRIVER(cuMemCreate, &chunk->handle, bytes, &wanted.of, 0);
	}
	nearest = attribute(NEAREST_NUMA_NODE, device);
	for (int i = 0; result != SUCCESS && i < NUMA_NODES; i++) {
		wanted = properties(LOCATION_NUMA_NODE, ((nearest > 0 ? nearest : 0) + i) % NUMA_NODES);
		result = DRIVER(cuMemCreate, &chunk->handle, bytes, &wanted.of, 0);
	}
	return result == SUCCESS ? SUCCESS : OUT_OF_MEMORY;
}

static int grant(uint64_t address, uint64_t bytes, int device)
{
	uint32_t devices = peers[device] | 1U << device;
	struct access access[GPUS];
	size_t number = 0;

	for (int each = 0; each < GPUS; each++)
		if (devices >> each & 1)
			access[number++] = (struct access){ { LOCATION_DEVICE, each }, READ_AND_WRITE };
	return DRIVER(cuMemSetAccess, address, bytes, access, number);
}

/* For a call that undoes one of ours, and without which memory would be lost or unmapped. Other
 * errors than these two do not pass. */
#define INSIST(call) ({ \
	int tries_ = 0, failure_; \
	while (((failure_ = call) == OUT_OF_MEMORY || failure_ == UNKNOWN_ERROR) && ++tries_ < 8) \
		nap(tries_ * MS); \
	failure_; \
})

static int map(uint64_t address, uint64_t bytes, uint64_t handle, int device)
{
	int result = DRIVER(cuMemMap, address, bytes, 0, handle, 0);

	if (result == SUCCESS && (result = grant(address, bytes, device)) != SUCCESS)
		INSIST(DRIVER(cuMemUnmap, address, bytes));
	return result;
}

void region_discard(struct region *region)
{
	for (size_t i = 0; i < region->mapped; i++) {
		INSIST(DRIVER(cuMemUnmap, region->start + i * CHUNK, chunk_bytes(region, i)));
		INSIST(DRIVER(cuMemRelease, region->chunks[i].handle));
	}
	INSIST(DRIVER(cuMemAddressFree, region->start, region->bytes));
	free(region);
}

struct region *region_reserve(uint64_t asked)
{
	struct region shape = { .asked = asked, .bytes = (asked + GRAIN - 1) / GRAIN * GRAIN }, *region;

	if (asked > 1ULL << 44 || DRIVER(cuCtxGetCurrent, &shape.context) != SUCCESS ||
	    DRIVER(cuCtxGetDevice, &shape.device) != SUCCESS || shape.device >= GPUS ||
	    !(region = calloc(1, sizeof(shape) + CHUNKS(&shape) * sizeof(struct chunk))))
		return NULL;
	*region = shape;
	if (contexts_add(shape.context) && DRIVER(cuMemAddressReserve, &region->start, shape.bytes, GRAIN, 0, 0) == SUCCESS)
		return region;
	free(region);
	return NULL;
}

/* The handle is the region's from now on, or is released. */
int region_extend(struct region *region, struct chunk chunk)
{
	size_t number = region->mapped;
	int result = map(region->start + number * CHUNK, chunk_bytes(region, number), chunk.handle, region->device);

	if (result == SUCCESS)
		region->chunks[region->mapped++] = chunk;
	else
		INSIST(DRIVER(cuMemRelease, chunk.handle));
	return result;
}

static int keep(struct region *region, uint64_t built_bytes, uint32_t had_peers)
{
	bool entered = door_enter(), kept;

	PUBLISHING(sums[region->device].building -= built_bytes; kept = region->mapped == CHUNKS(region) && insert(region));
	if (kept && peers[region->device] != had_peers)
		INSIST(grant(region->start, region->bytes, region->device));
	door_leave(entered);
	if (!kept)
		region_discard(region);
	return kept ? SUCCESS : OUT_OF_MEMORY;
}

int region_keep(struct region *region) { return keep(region, 0, 0); }

static uint64_t spill_bytes(int device)
{
	int column = column_of(device);
	uint64_t bytes = column < 0 ? 0 : page->swap.spill_bytes[column];

	return bytes <= most_away_bytes ? bytes : 0;
}

/* With no watcher to make room, what would have fitted on a GPU of the job's own goes to the host. */
static bool may_spill(int device, uint64_t bytes, uint64_t total_bytes)
{
	bool fits;

	pthread_mutex_lock(&lock);
	fits = sums[device].movable + sums[device].away + bytes + KEPT_BYTES <= total_bytes &&
	       sums[device].away + bytes <= most_away_bytes;
	pthread_mutex_unlock(&lock);
	return fits && !watcher_lives();
}

/* How much of an allocation to put on the GPU. With the watcher's leave, the rest goes to the host,
 * and a chunk's room stays free for the driver. */
static uint64_t part_on_gpu(int device, uint64_t bytes, uint64_t free_bytes)
{
	uint64_t allowed = spill_bytes(device), room = free_bytes > CHUNK ? free_bytes - CHUNK : 0;

	return allowed && bytes > free_bytes && bytes - free_bytes <= allowed ? room : bytes;
}

static int back(struct region *region)
{
	uint64_t built_bytes = 0, here_bytes = region->bytes;
	uint32_t had_peers = peers[region->device];
	size_t free_bytes = -1, total_bytes = 0;
	int device = region->device, result = SUCCESS, kept;
	bool spills = false;

	/* Chunk by chunk, a request that is too large would fill the GPU before it failed. */
	if (region->bytes > CHUNK || !watcher_lives() || spill_bytes(device)) {
		DRIVER(cuMemGetInfo_v2, &free_bytes, &total_bytes);
		spills = may_spill(device, region->bytes, total_bytes);
		here_bytes = part_on_gpu(device, region->bytes, free_bytes);
	}
	if (here_bytes > free_bytes && !spills)
		result = OUT_OF_MEMORY;
	while (result == SUCCESS && region->mapped < CHUNKS(region)) {
		uint64_t bytes = chunk_bytes(region, region->mapped);
		struct chunk chunk;

		if ((result = create(&chunk, bytes, device, built_bytes + bytes > here_bytes)) == OUT_OF_MEMORY && spills)
			result = create(&chunk, bytes, device, true);
		if (result == SUCCESS && (result = region_extend(region, chunk)) == SUCCESS && !chunk.away)
			PUBLISHING(sums[device].building += bytes; built_bytes += bytes);
	}
	kept = keep(region, built_bytes, had_peers);
	return result == SUCCESS ? kept : result;
}

/* As the driver's own free does, this waits for the work that may still use the memory. That would
 * spoil a capture, so during one it is left for later. */
static int discard_freed(void)
{
	bool entered = door_enter(), capturing = queue_capturing();
	struct region *region = NULL;
	int result = SUCCESS;

	PUBLISHING(if (!capturing) { region = freed; freed = NULL; });
	for (struct region *next; region; region = next) {
		next = region->next_freed;
		result = peers[region->device] ? contexts_synchronize() : IN_CONTEXT(region->context, DRIVER(cuCtxSynchronize));
		region_discard(region);
	}
	door_leave(entered);
	return result;
}

bool region_suits(int device, uint64_t bytes) { return !fixed && bytes >= GRAIN && device < GPUS && can_swap(device); }

/* Whatever cannot be a region is allocated as it would be without us, and stays on the GPU. */
int region_allocate(uint64_t *address, size_t bytes)
{
	struct region *region;
	int device, result;

	if (swapping && address && DRIVER(cuCtxGetDevice, &device) == SUCCESS && region_suits(device, bytes) &&
	    (region = region_reserve(bytes))) {
		uint64_t start = region->start;

		discard_freed();
		if ((result = back(region)) == SUCCESS)
			*address = start;
		if (result == SUCCESS || result == OUT_OF_MEMORY)
			return result;
	}
	return DRIVER(cuMemAlloc_v2, address, bytes);
}

bool region_find(uint64_t address, struct region *copy)
{
	struct region *region;

	pthread_mutex_lock(&lock);
	if ((region = around(address)))
		*copy = *region;
	pthread_mutex_unlock(&lock);
	return region;
}

bool region_free(uint64_t address, bool imported, int *result)
{
	struct region *region, found;
	bool entered;

	if (!region_find(address, &found))
		return false;
	*result = INVALID_VALUE;
	if (found.start != address || found.imported != imported)
		return true;
	entered = door_enter();
	pthread_mutex_lock(&lock);
	if ((region = around(address)) && region->opens-- <= 1) {
		take_out(place_of(address))->next_freed = freed;
		freed = region;
	}
	pthread_mutex_unlock(&lock);
	*result = discard_freed();
	door_leave(entered);
	return true;
}

/* Call it inside the door. Gives a copy to free, or NULL if the address is in no region. */
struct region *region_pin(uint64_t address, uint64_t secret)
{
	struct region *region, *copy = NULL;
	size_t bytes;

	pthread_mutex_lock(&lock);
	if ((region = around(address))) {
		tally(region, -1);
		region->pinned = true;
		region->secret = region->secret ? region->secret : secret;
		if ((copy = malloc(bytes = sizeof(*region) + CHUNKS(region) * sizeof(struct chunk))))
			memcpy(copy, region, bytes);
		publish();
	}
	pthread_mutex_unlock(&lock);
	return copy;
}

/* Counts one more opening of what this context has imported already. Gives its address, or 0. */
uint64_t region_reopen(uint64_t secret, void *context)
{
	uint64_t start = 0;

	pthread_mutex_lock(&lock);
	for (size_t i = 0; !start && i < count; i++)
		if (regions[i]->imported && regions[i]->secret == secret && regions[i]->context == context)
			regions[i]->opens++, start = regions[i]->start;
	pthread_mutex_unlock(&lock);
	return start;
}

/* Call it inside the door, as the next. */
int regions_share(int device, int peer)
{
	struct region found = { 0 };
	int result = SUCCESS, granted;

	peers[device] |= 1U << peer;
	for (bool more = true; more;) {
		size_t place;

		pthread_mutex_lock(&lock);
		if ((more = (place = place_of(found.start + found.bytes)) < count))
			found = *regions[place];
		pthread_mutex_unlock(&lock);
		if (more && found.device == device && (granted = INSIST(grant(found.start, found.bytes, device))) &&
		    region_find(found.start, &(struct region){ 0 }))
			result = granted;
	}
	return result;
}

/* The driver frees a context's plain memory with it, but not its handles. */
void regions_end(void *context)
{
	struct region *region;

	contexts_drop(context);
	do {
		PUBLISHING(region = NULL; for (size_t i = count; !region && i--;) region = regions[i]->context == context ? take_out(i) : NULL);
		if (region)
			region_discard(region);
	} while (region);
}

static int copy_to(uint64_t handle, uint64_t address, uint64_t bytes, int device)
{
	uint64_t spare;
	int result = DRIVER(cuMemAddressReserve, &spare, bytes, GRAIN, 0, 0), waited;

	if (result != SUCCESS)
		return result;
	if ((result = map(spare, bytes, handle, device)) == SUCCESS) {
		result = DRIVER(cuMemcpyAsync, spare, address, bytes, 0);
		waited = INSIST(DRIVER(cuCtxSynchronize));
		result = result == SUCCESS ? waited : result;
		INSIST(DRIVER(cuMemUnmap, spare, bytes));
	}
	INSIST(DRIVER(cuMemAddressFree, spare, bytes));
	return result;
}

/* The old handle is released last, so one whole copy always exists. */
static int move(struct region *region, size_t number)
{
	uint64_t address = region->start + number * CHUNK, bytes = chunk_bytes(region, number);
	struct chunk old = region->chunks[number], new;
	int device = region->device, result = create(&new, bytes, device, !old.away);

	if (result != SUCCESS)
		return result;
	if ((result = copy_to(new.handle, address, bytes, device)) == SUCCESS &&
	    (result = DRIVER(cuMemUnmap, address, bytes)) == SUCCESS &&
	    (result = map(address, bytes, new.handle, device)) != SUCCESS)
		while (INSIST(map(address, bytes, old.handle, device)) != SUCCESS && DRIVER(cuCtxSynchronize) == SUCCESS)
			; /* nothing may run until it is back, unless the context has died anyway */
	INSIST(DRIVER(cuMemRelease, result == SUCCESS ? old.handle : new.handle));
	if (result == SUCCESS)
		PUBLISHING(tally(region, -1); region->chunks[number] = new; tally(region, 1));
	return result;
}

/* Call it with the door locked. Gives the bytes that it moved, of one chunk, or 0 if it could not. */
uint64_t regions_move(int device, bool out)
{
	static size_t place;

	for (size_t tried = 0; !(out && fixed) && tried < count; tried++, place++) {
		struct region *region = regions[place %= count];

		for (size_t i = 0; region->device == device && !region->pinned && i < CHUNKS(region); i++)
			if (region->chunks[i].away != out)
				return IN_CONTEXT(region->context, move(region, i)) == SUCCESS ? chunk_bytes(region, i) : 0;
	}
	return 0;
}

/* Whether moving memory back is worth stopping the program for. */
bool regions_could_return(int device)
{
	size_t free_bytes = 0, total_bytes;
	void *context = NULL;

	pthread_mutex_lock(&lock);
	for (size_t i = 0; sums[device].away && !context && i < count; i++)
		context = regions[i]->device == device ? regions[i]->context : NULL;
	pthread_mutex_unlock(&lock);
	return context && IN_CONTEXT(context, DRIVER(cuMemGetInfo_v2, &free_bytes, &total_bytes)) == SUCCESS && free_bytes >= CHUNK;
}
