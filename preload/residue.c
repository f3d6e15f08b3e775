/* Memory that cannot be swapped. A borrower waits rather than take more of it than owners can spare. */
#include "preload.h"

#include <dirent.h>
#include <link.h>
#include <string.h>
#include <unistd.h>

/* With these, a program can reach GPU memory by ways that pass none of our hooks. */
static const char *const devices[] = { "/dev/infiniband/", "/dev/nvidia-fs", "/dev/gdrdrv", "/dev/cxi", "/dev/hfi1", NULL };
static const char *const libraries[] = {
	"libnvcuvid", "libnvidia-encode", "libnvidia-opticalflow", "libnvoptix", "libnvidia-glcore", "libnvidia-eglcore", NULL,
};

static bool mentions(const char *text, const char *const *names)
{
	while (*names && !strstr(text, *names))
		names++;
	return *names;
}

static int is_unsafe(struct dl_phdr_info *library, size_t size, void *unused)
{
	(void)size, (void)unused;
	return library->dlpi_name && mentions(library->dlpi_name, libraries);
}

void look_for_hazards(void)
{
	DIR *files = opendir("/proc/self/fd");
	bool found = dl_iterate_phdr(is_unsafe, NULL);

	for (struct dirent *file; files && !found && (file = readdir(files));) {
		char target[32] = "";

		found = readlinkat(dirfd(files), file->d_name, target, sizeof(target) - 1) > 0 && mentions(target, devices);
	}
	if (files)
		closedir(files);
	if (found)
		regions_fix();
}

/* It stands while the watcher is being restarted. */
static uint64_t limit_bytes(int device)
{
	static _Atomic uint64_t known[GPUS];
	struct page *shared = page;
	int column = column_of(device);

	if (!swapping || column < 0)
		return 0;
	if (page_is_shared() && shared == page)
		known[device] = shared->swap.residue_bytes[column];
	return known[device] && watcher_silence_ns() < LONGEST_WAIT_NS ? known[device] : 0;
}

static bool may_take(int device, uint64_t bytes, bool movable)
{
	uint64_t limit = limit_bytes(device), taken = bytes, moving = 0, waiting = 0;
	struct page *shared = page;
	int column = column_of(device);
	bool fixed = shared->swap.fixed;

	if (!limit || column < 0)
		return true;
	for (int i = 0; i < SLOTS; i++) {
		struct swap_slot *each = &shared->swap.slots[i];

		taken += shared->slots[i].bytes[column];
		moving += each->movable[column] + each->away[column];
		waiting += each->wanted[column];
		fixed |= each->fixed;
	}
	return (movable && !fixed) || taken <= limit + waiting + (fixed ? 0 : moving);
}

void residue_await(int device, uint64_t bytes, bool plain)
{
	static _Atomic int waiters;
	bool movable;

	if (!limit_bytes(device))
		return;
	if (plain && bytes >= GRAIN)
		look_for_hazards();
	if (may_take(device, bytes, movable = plain && region_suits(device, bytes)))
		return;
	waiters++;
	while (active && !may_take(device, bytes, movable)) {
		swap_slot->barred = 1;
		nap(RETRY_NS);
	}
	if (!--waiters)
		swap_slot->barred = 0;
}

void residue_await_pin(uint64_t address)
{
	struct region region;

	if (swapping && region_find(address, &region) && !region.pinned)
		residue_await(region.device, region.bytes, false);
}
