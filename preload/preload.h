/* What the preload's files share. docs/concepts/preload.md says what it does, and why so.
 *
 *   lookup.c   gets the hooks into a program, and finds the driver's own functions
 *   watcher.c  the line to the watcher, and the gate
 *   launch.c   the hooks on launches, copies, waits and captures
 *   queue.c    how long kernels take, and how much of them is queued
 *   bubbles.c  when a GPU waits, and a filler may run
 *   memory.c   the hooks on memory
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "driver.h"
#include "page.h"

/* A container may have an older glibc than the node, so ask for these functions' first versions. */
#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#elif defined(__aarch64__)
#define FIRST_GLIBC "GLIBC_2.17"
#else
#error "the preload needs x86_64 or aarch64; set watcher.preload = false"
#endif
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@" FIRST_GLIBC)

#define DECLARE(name, ...) int name(__VA_ARGS__);
HOOKED(DECLARE)
CALLED(DECLARE)

#pragma GCC visibility push(hidden)

#define US 1000ULL
#define MS 1000000ULL

/* lookup.c. DRIVER(cuInit, 0) calls the driver's own function, or fails if there is none. */
#define NUMBER(name, ...) AT_##name,
enum { HOOKED(NUMBER) CALLED(NUMBER) FUNCTIONS };
void *driver_function(int number);
#define DRIVER(name, ...) ({ \
	__typeof__(name) *function_ = driver_function(AT_##name); \
	function_ ? function_(__VA_ARGS__) : NO_DEVICE; \
})

/* watcher.c. Without a watcher, `page` and `slot` point to private memory. */
extern atomic_bool active; /* from cuInit until exit, and not in a forked child */
extern struct page *_Atomic page;
extern struct slot *_Atomic slot;
uint64_t now_ns(void);
void nap(uint64_t ns);
int column_of(int device); /* its place in a slot's arrays, or -1 */
bool say(const char *message);
void pass_gate(void);
void announce_busy(void);
bool room_is_coming(int device, uint64_t bytes);

/* queue.c */
static inline uint64_t mix(uint64_t key, uint64_t value) { return (key ^ key >> 29 ^ value) * 0x9e3779b97f4a7c15; }
struct launch {
	void *function, *stream; /* `function` is NULL for a copy or a graph */
	uint64_t key;            /* launches with one key take about the same time */
	bool is_copy;
	/* queue_before leaves these for queue_after. */
	struct queue *queue;
	struct marker *marker;
	uint64_t era;
};
void queue_before(struct launch *launch);
void queue_after(struct launch *launch, bool launched);
bool queue_drained(void);
void queue_note_wait(void *stream);
struct progress {
	bool waits; /* it has run `place` launches, and cannot begin the next */
	uint64_t place;
	int device;
};
struct progress queue_progress(int number); /* of one of the process's contexts, up to GPUS */
void queue_count_capture(int change);
bool queue_capturing(void);
void queue_forget(void);
void queue_finish(void);

/* bubbles.c */
bool bubbles_look(void); /* whether one may have begun, so that we should look again soon */

/* memory.c */
void memory_start(void);
void memory_publish(void);

#pragma GCC visibility pop
