/* The stand-in driver's virtual memory, which libcuda.c includes.
 *
 * A reservation is a range that cannot be accessed, a handle is a sparse file in memory, and a mapping
 * maps that file. Copies between the host's handles and the GPU's take what 5 GiB/s gives. A kernel
 * uses this memory when it ends, and faults its MPS server's clients if it is not mapped then.
 */
#define GRAIN (2 * MIB)
#define COPY_BYTES_S (5.0 * 1024 * MIB)
#define HOST_SLOWDOWN 50 /* of a kernel whose memory lies on the host */

struct properties { int type, handle_types, location, id; };
struct access { int location, id, flags; };
struct handle { int file, holders, handle_types; size_t bytes; struct gpu *gpu; bool on_host; };
/* A reservation has no handle. */
static struct range { char *start; size_t bytes; struct handle *handle; unsigned devices; struct range *next; } *reserved, *mapped;
static size_t host_bytes, most_host_bytes = -1;
static _Atomic int calls, failing_call, fatal_call, stopping_call;

/* For tests. Calls are counted from now, and 0 is none. Gives how many there were since last time. */
int emulator_fail(int failing, int fatal)
{
	failing_call = failing;
	fatal_call = fatal;
	return __atomic_exchange_n(&calls, 0, __ATOMIC_SEQ_CST);
}

/* That call, counted as above, waits until this is called with 0. Gives how many there have been. */
int emulator_stop_at(int call)
{
	stopping_call = call;
	return calls;
}

int emulator_limit_host(int mib) { return LOCKED((most_host_bytes = mib * MIB, SUCCESS)); }
int emulator_host_mib(void) { return LOCKED(host_bytes / MIB); }

static int counted(void)
{
	int number = ++calls;

	if (number == fatal_call)
		raise(SIGKILL);
	while (number == stopping_call)
		usleep(1000);
	return !count ? NOT_INITIALIZED : number == failing_call ? UNKNOWN : SUCCESS;
}

/* The link to the first range that overlaps these bytes, or else to the list's end. */
static struct range **overlap(struct range **link, const char *start, size_t bytes)
{
	while (*link && ((*link)->start >= start + bytes || (*link)->start + (*link)->bytes <= start))
		link = &(*link)->next;
	return link;
}

static void add_range(struct range **list, struct range range)
{
	range.next = *list;
	*(*list = malloc(sizeof(range))) = range;
}

static void drop_range(struct range **link)
{
	struct range *range = *link;

	*link = range->next;
	free(range);
}

/* Whether mappings cover these bytes with no gap, and each lets all these devices in. */
static bool covered(const char *start, size_t bytes, unsigned devices, bool exactly)
{
	const char *at = start;

	for (struct range *range; at < start + bytes; at = range->start + range->bytes)
		if (!(range = *overlap(&mapped, at, 1)) || (range->devices & devices) != devices || (exactly && range->start != at))
			return false;
	return bytes && (!exactly || at == start + bytes);
}

static void *no_access(void *at, size_t bytes)
{
	return mmap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = GRAIN, SUCCESS; }

int cuMemAddressReserve(char **address, size_t bytes)
{
	char *wide;

	TRY(counted());
	TRY(!bytes || bytes % GRAIN ? INVALID_VALUE : (wide = no_access(NULL, bytes + GRAIN)) == MAP_FAILED ? OUT_OF_MEMORY : SUCCESS);
	*address = wide + GRAIN - (uintptr_t)wide % GRAIN;
	munmap(wide, *address - wide);
	munmap(*address + bytes, wide + GRAIN - *address);
	return LOCKED((add_range(&reserved, (struct range){ .start = *address, .bytes = bytes }), SUCCESS));
}

static int unreserve(char *address, size_t bytes)
{
	struct range **link = overlap(&reserved, address, bytes);

	if (!*link || (*link)->start != address || (*link)->bytes != bytes || *overlap(&mapped, address, bytes))
		return INVALID_VALUE;
	drop_range(link);
	return munmap(address, bytes);
}

int cuMemAddressFree(char *address, size_t bytes)
{
	TRY(counted());
	return LOCKED(unreserve(address, bytes));
}

static struct handle *new_handle(struct handle handle)
{
	return memcpy(malloc(sizeof(handle)), &handle, sizeof(handle));
}

int cuMemCreate(struct handle **handle, size_t bytes, const struct properties *where, uint64_t flags)
{
	bool on_host = where && where->location == 3;
	int file;

	TRY(counted());
	if (!where || flags || !bytes || bytes % GRAIN || where->type != 1 || (on_host ? where->id != 0 : where->location != 1))
		return INVALID_VALUE;
	TRY(on_host ? SUCCESS : reach(where->id, true));
	if ((file = memfd_create("emulated-gpu", MFD_CLOEXEC)) < 0)
		return OUT_OF_MEMORY;
	if (ftruncate(file, bytes) ||
	    (on_host ? !LOCKED(host_bytes + bytes <= most_host_bytes && (host_bytes += bytes)) : allocate(&gpus[where->id], bytes / MIB)))
		return close(file), OUT_OF_MEMORY;
	*handle = new_handle((struct handle){ file, 1, where->handle_types, bytes, on_host ? NULL : &gpus[where->id], on_host });
	return SUCCESS;
}

static int let_go(struct handle *handle)
{
	if (LOCKED(--handle->holders))
		return SUCCESS;
	if (handle->gpu)
		allocate(handle->gpu, -(long long)(handle->bytes / MIB));
	LOCKED(host_bytes -= handle->on_host ? handle->bytes : 0);
	close(handle->file);
	return free(handle), SUCCESS;
}

int cuMemRelease(struct handle *handle)
{
	TRY(counted());
	return handle ? let_go(handle) : INVALID_VALUE;
}

static int map(char *address, size_t bytes, struct handle *handle)
{
	struct range *range = *overlap(&reserved, address, bytes);

	if (!range || address < range->start || address + bytes > range->start + range->bytes || *overlap(&mapped, address, bytes) ||
	    mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, handle->file, 0) == MAP_FAILED)
		return INVALID_VALUE;
	handle->holders++;
	add_range(&mapped, (struct range){ .start = address, .bytes = bytes, .handle = handle });
	return SUCCESS;
}

int cuMemMap(char *address, size_t bytes, size_t offset, struct handle *handle, uint64_t flags)
{
	TRY(counted());
	TRY(!handle || offset || flags || bytes != handle->bytes || (uintptr_t)address % GRAIN ? INVALID_VALUE : SUCCESS);
	return LOCKED(map(address, bytes, handle));
}

int cuMemUnmap(char *address, size_t bytes)
{
	TRY(counted());
	TRY(LOCKED(covered(address, bytes, 0, true)) ? SUCCESS : INVALID_VALUE);
	for (char *at = address; at < address + bytes;) {
		struct range **link, range;

		pthread_mutex_lock(&lock);
		range = **(link = overlap(&mapped, at, 1));
		drop_range(link);
		no_access(at, range.bytes);
		pthread_mutex_unlock(&lock);
		let_go(range.handle);
		at += range.bytes;
	}
	return SUCCESS;
}

static int set_access(char *address, size_t bytes, const struct access *access)
{
	if (access->location != 1 || access->id < 0 || access->id >= count || !covered(address, bytes, 0, true))
		return INVALID_VALUE;
	for (struct range **link = &mapped; *(link = overlap(link, address, bytes)); link = &(*link)->next)
		(*link)->devices = ((*link)->devices & ~(1U << access->id)) | (unsigned)(access->flags == 3) << access->id;
	return SUCCESS;
}

int cuMemSetAccess(char *address, size_t bytes, const struct access *access, size_t number)
{
	TRY(counted());
	while (number--)
		TRY(LOCKED(set_access(address, bytes, access++)));
	return SUCCESS;
}

int cuMemExportToShareableHandle(int *file, struct handle *handle, int type)
{
	TRY(counted());
	return type == 1 && handle->handle_types & 1 && (*file = dup(handle->file)) >= 0 ? SUCCESS : INVALID_VALUE;
}

/* The memory stays charged to its exporter. */
int cuMemImportFromShareableHandle(struct handle **handle, intptr_t file, int type)
{
	struct stat found;

	TRY(counted());
	TRY(type == 1 && fstat(file, &found) == 0 ? SUCCESS : INVALID_VALUE);
	return *handle = new_handle((struct handle){ .file = dup(file), .holders = 1, .bytes = found.st_size }), SUCCESS;
}

/* Legacy IPC refuses virtual memory, and the stand-in's plain memory cannot be shared. */
int cuIpcGetMemHandle(void *handle, char *address) { return (void)handle, LOCKED(*overlap(&reserved, address, 1)) ? INVALID_VALUE : NOT_SUPPORTED; }
int cuIpcOpenMemHandle_v2(void) { return INVALID_VALUE; }
int cuIpcCloseMemHandle(void) { return INVALID_VALUE; }

/* Copies one whole mapping to another, and leaves holes as holes. Gives its time, or -1 if these are not two such. */
static double copy_mapping(char *to, const char *from, size_t bytes)
{
	struct range *target = *overlap(&mapped, to, 1), *source = *overlap(&mapped, from, 1);
	unsigned device = 1U << (current - gpus);
	off_t end = 0;

	if (!target || !source || target->start != to || source->start != from || target->bytes != bytes ||
	    source->bytes != bytes || !(target->devices & source->devices & device) || target->handle == source->handle)
		return -1;
	fallocate(target->handle->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, bytes);
	for (off_t at; (at = lseek(source->handle->file, end, SEEK_DATA)) >= 0;)
		memcpy(to + at, from + at, (end = lseek(source->handle->file, at, SEEK_HOLE)) - at);
	return target->handle->on_host != source->handle->on_host ? bytes / COPY_BYTES_S : 0;
}

static bool lies_on_host(const char *start)
{
	struct range *range = *overlap(&mapped, start, 1);

	return range && range->handle->on_host;
}
