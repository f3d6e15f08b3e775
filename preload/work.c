/* The hooks on everything that gives the GPU work, and on the capture of graphs. calls.h lists them. */
#include "preload.h"

static _Atomic int untimed_calls; /* in progress, where the watcher asks whether we are busy */

static struct launch kernel(word function, unsigned x, unsigned y, unsigned z, word stream)
{
	uint64_t key = mix(mix(mix(0, function), x), (uint64_t)y << 32 | z);

	return (struct launch){ .sort = KERNEL, .function = (void *)function, .stream = (void *)stream, .key = key };
}

static struct launch configured(word function, word address)
{
	const struct launch_config *config = (void *)address;

	if (!config)
		return kernel(0, 0, 0, 0, 0); /* the driver refuses it */
	return kernel(function, config->grid[0], config->grid[1], config->grid[2], (word)config->stream);
}

static struct launch graph(word executable, word stream)
{
	return (struct launch){ .sort = GRAPH, .stream = (void *)stream, .key = mix(1, executable) };
}

/* Copies by one function count as alike if their sizes are within a factor of two. */
static struct launch copy(word size, word stream)
{
	return (struct launch){ .sort = COPY, .stream = (void *)stream, .key = __builtin_clzll(size | 1) };
}

static struct launch untimed(void) { return (struct launch){ .sort = UNTIMED }; }
static struct launch waiting(word stream) { return (struct launch){ .sort = WAIT, .stream = (void *)stream }; }
static struct launch signalling(void) { return (struct launch){ .sort = SIGNAL }; }

/* Every call that gives the GPU work passes here first. Returns whether it is among `untimed_calls`. */
static bool before(struct launch *launch, int number, void *default_stream)
{
	bool watched = page->serves || page->lends;

	launch->stream = launch->stream ? launch->stream : default_stream;
	if (!active || launch->sort == SIGNAL)
		return false;
	if (launch->sort == WAIT) {
		queue_note_wait(launch->stream);
		return false;
	}
	door_wait();
	if (watched)
		announce_busy();
	if (launch->sort == UNTIMED) {
		pass_gate();
		untimed_calls += watched;
		return watched;
	}
	if (launch->sort == COPY)
		launch->key = mix(mix(2, number), launch->key);
	queue_before(launch);
	return false;
}

bool work_is_done(void) { return !untimed_calls && queue_drained(); }

#define GOVERN(name, default_stream, count, description) \
	int name(PARAMETERS(count)) \
	{ \
		struct launch launch = description; \
		bool counted = before(&launch, AT_##name, default_stream), entered = door_enter(); \
		int result = DRIVER(name, ARGUMENTS(count)); \
		\
		door_leave(entered); \
		if (counted) \
			untimed_calls--; \
		if (launch.marker) \
			queue_after(&launch, result == SUCCESS); \
		return result; \
	}
WORK(GOVERN)

static void count_capture(int change)
{
	door_count_capture(change);
	queue_count_capture(change);
}

#define BEGIN(name, default_stream, count) \
	int name(PARAMETERS(count)) \
	{ \
		int result; \
		\
		count_capture(1); \
		if ((result = DRIVER(name, ARGUMENTS(count))) != SUCCESS) \
			count_capture(-1); \
		return result; \
	}
BEGINS_CAPTURE(BEGIN)

/* After any other error, the capture may be going on. */
static int ended(int result)
{
	if (result == SUCCESS || result == CAPTURE_INVALIDATED || result == CAPTURE_UNJOINED)
		count_capture(-1);
	return result;
}

#define END(name, default_stream, count) \
	int name(PARAMETERS(count)) { return ended(DRIVER(name, ARGUMENTS(count))); }
ENDS_CAPTURE(END)
