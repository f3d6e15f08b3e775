/* The clock, the page that is shared with the watcher, and its gate. */
#include "preload.h"

#include <errno.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef __SANITIZE_THREAD__ /* which must see these calls */
FIRST_VERSION(pthread_create);
FIRST_VERSION(pthread_detach);
#endif
FIRST_VERSION(pthread_sigmask);

static struct page no_page;
atomic_bool active;
struct page *_Atomic page = &no_page;
struct slot *_Atomic slot = no_page.slots;
struct swap_slot *_Atomic swap_slot = no_page.swap.slots;
static _Atomic int columns[GPUS]; /* by device, plus 1 */

uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 * MS + now.tv_nsec;
}

static struct timespec span(uint64_t ns) { return (struct timespec){ ns / (1000 * MS), ns % (1000 * MS) }; }

void nap(uint64_t ns)
{
	struct timespec time = span(ns);

	nanosleep(&time, NULL);
}

bool sleep_while(_Atomic uint32_t *futex, uint32_t value, uint64_t most_ns)
{
	struct timespec time = span(most_ns);

	return syscall(SYS_futex, futex, FUTEX_WAIT, value, &time, NULL, 0) == 0 || errno != EINTR;
}

void wake(_Atomic uint32_t *futex) { syscall(SYS_futex, futex, FUTEX_WAKE, 1, NULL, NULL, 0); }

bool start_thread(void *(*work)(void *), void *argument)
{
	sigset_t all, before;
	pthread_t thread;
	bool started;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before); /* the program's signals are not for our threads */
	if ((started = pthread_create(&thread, NULL, work, argument) == 0))
		pthread_detach(thread);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return started;
}

uint64_t setting_bytes(const char *variable)
{
	const char *digit = getenv(variable);
	uint64_t mib = 0;

	for (; digit && *digit >= '0' && *digit <= '9' && mib < 1ULL << 32; digit++)
		mib = 10 * mib + *digit - '0';
	return digit && !*digit ? mib << 20 : 0;
}

void page_adopt(struct page *shared, int number, unsigned char uuids[][16], int devices)
{
	for (int device = 0; device < devices; device++) {
		columns[device] = 0;
		for (int column = 0; column < GPUS; column++)
			if (memcmp(uuids[device], shared->uuids[column], sizeof(*uuids)) == 0)
				columns[device] = column + 1;
	}
	slot = &shared->slots[number];
	swap_slot = &shared->swap.slots[number];
	page = shared;
}

/* A page is never unmapped, since other threads may be reading it. */
void page_leave(void)
{
	page = &no_page;
	slot = no_page.slots;
	swap_slot = no_page.swap.slots;
}

bool page_is_shared(void) { return page != &no_page; }

int column_of(int device) { return device >= 0 && device < GPUS ? columns[device] - 1 : -1; }

void pass_gate(void)
{
	static _Atomic uint32_t expired;
	uint32_t seen = 0, number;
	uint64_t seen_ns = 0;

	while ((number = slot->gate) && number != expired) {
		if (number != seen)
			seen = number, seen_ns = now_ns();
		if (now_ns() - seen_ns >= LEASE_NS)
			expired = number;
		/* Python acts on a signal only once the call returns, so a signal lets one launch by. */
		else if (!sleep_while(&slot->gate, number, LEASE_NS / 10))
			return;
	}
}
