/* The hook on cuInit, and the background thread that it starts. */
#include "preload.h"

#include <stdlib.h>

/* What pthread_atfork calls in glibc. It is weak so that musl can load us. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));

#define RECONNECT_NS (1000 * MS)
#define IDLE_AFTER_NS (3 * MS) /* longer than the gap between two steps of a language model */
#define BUSY_POLL_NS (500 * US)

static void keep_in_touch(void)
{
	bool was_shared = page_is_shared();

	if (!line_keep() && was_shared == page_is_shared())
		return;
	memory_publish();
	regions_publish();
	if (busy)
		say_busy(true);
}

static void *attend(void *unused)
{
	uint64_t worked_ns = 0, touched_ns = now_ns();
	bool unsure = false;

	while (active) {
		if (now_ns() - touched_ns >= RECONNECT_NS) {
			keep_in_touch();
			touched_ns = now_ns();
		}
		if (!busy) {
			sleep_while(&busy, 0, unsure ? BUSY_POLL_NS : RECONNECT_NS);
		} else if (atomic_exchange(&launched, false) || !work_is_done()) {
			worked_ns = now_ns();
		} else if (now_ns() - worked_ns >= IDLE_AFTER_NS) {
			say_busy(false); /* first, so that it cannot overtake the next `busy` */
			busy = 0;
			if (launched)
				announce_busy();
		}
		unsure = bubbles_look();
		if (busy)
			nap(BUSY_POLL_NS);
	}
	return unused;
}

/* CUDA does not work in a forked child, and our locks may be held there for good. */
static void in_child(void)
{
	active = swapping = false;
	line_hang_up();
}

/* Runs before the driver's own exit handlers, which were registered earlier. */
static void at_exit(void)
{
	if (atomic_exchange(&active, false)) {
		queue_finish();
		door_finish();
	}
}

static void start(void)
{
	const char *path = getenv("COLO_PRELOAD_SOCKET");

	if (!path || !line_aim(path) || !__register_atfork || __register_atfork(NULL, NULL, in_child, NULL) || atexit(at_exit))
		return;
	memory_start();
	active = true;
	keep_in_touch();
	if (start_thread(attend, NULL))
		mover_start();
	else
		in_child();
}

/* TensorFlow and others have a cuInit of their own, which loads the driver from where they choose.
 * Ours has taken its place, so we call it. It then looks up the driver's, and is given ours again. */
static void let_program_load_driver(void *caller, unsigned flags)
{
	static PER_THREAD bool asked;
	__typeof__(cuInit) *own;

	if (asked || driver_find(false))
		return;
	asked = true;
	if ((own = function_near(caller, "cuInit")))
		own(flags);
}

int cuInit(unsigned flags)
{
	static atomic_bool started;
	int result;

	let_program_load_driver(__builtin_return_address(0), flags);
	result = DRIVER(cuInit, flags);
	if (result == SUCCESS && !atomic_exchange(&started, true))
		start();
	return result;
}
