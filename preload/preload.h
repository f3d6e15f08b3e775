/* What the preload's files share. docs/concepts/preload.md says what it does, and why so.
 * Each file calls only those above it in this list.
 *
 *   page.c     the clock, the page that is shared with the watcher, and its gate
 *   driver.c   finds the driver's own functions, which calls.h lists
 *   line.c     the line to the watcher
 *   queue.c    how long kernels take, and how much of them is queued
 *   door.c     keeps calls away from memory that moves, and a swapped-out job from running
 *   work.c     the hooks on launches, copies, waits and captures
 *   regions.c  allocations that can be swapped, and how they move
 *   residue.c  allocations that cannot, and how much of them a borrower may have
 *   pointers.c the hooks that make regions look like plain memory
 *   ipc.c      the hooks that share them between processes
 *   memory.c   the hooks on memory, and on the end of a context
 *   bubbles.c  when a GPU waits, and a filler may run
 *   mover.c    the thread that swaps
 *   thread.c   the hook on cuInit, and the background thread that it starts
 *   lookup.c   gets the hooks into a program
 *
 * The driver is never called with a lock held. Any of its calls may block until another thread has
 * launched something, as when two GPUs meet in an all-reduce.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "driver.h"
#include "calls.h"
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
/* Sanitizers call dlsym before they are ready for any instrumented code. */
#define PLAIN __attribute__((no_sanitize("address", "thread", "undefined")))
#define PER_THREAD _Thread_local __attribute__((tls_model("initial-exec")))

#define DECLARE(name, default_stream, ...) int name(__VA_ARGS__);
#define DECLARE_BY_COUNT(name, default_stream, count, ...) int name(PARAMETERS(count));
GENERATED(DECLARE_BY_COUNT)
BY_HAND(DECLARE)
CALLED(DECLARE)

#pragma GCC visibility push(hidden)

#define US 1000ULL
#define MS 1000000ULL

/* page.c. Without a watcher, `page` and `slot` point to private memory. */
#define LEASE_NS (1000 * MS) /* the watcher changes a closed gate's number ten times as often */
extern atomic_bool active;   /* from cuInit until exit, and not in a forked child */
extern struct page *_Atomic page;
extern struct slot *_Atomic slot;
extern struct swap_slot *_Atomic swap_slot;
uint64_t now_ns(void);
void nap(uint64_t ns);
bool sleep_while(_Atomic uint32_t *futex, uint32_t value, uint64_t most_ns); /* false after a signal */
void wake(_Atomic uint32_t *futex);
bool start_thread(void *(*work)(void *), void *argument);
uint64_t setting_bytes(const char *variable); /* which is in MiB; 0 if it is not set */
void page_adopt(struct page *shared, int number, unsigned char uuids[][16], int devices);
void page_leave(void);
bool page_is_shared(void);
int column_of(int device); /* its place in a slot's arrays, or -1 */
void pass_gate(void);

/* driver.c. DRIVER(cuInit, 0) calls the driver's own function, or fails if there is none. A hook
 * that is called proves that the program wants the driver, so that loads it if need be. */
#define NUMBER(name, ...) AT_##name,
enum { HOOKED(NUMBER) CALLED(NUMBER) FUNCTIONS };
extern const char *const function_names[];
extern void *_Atomic driver_functions[FUNCTIONS];
extern atomic_bool driver_found;
typedef void *dlsym_t(void *, const char *);
dlsym_t *libc_dlsym(void);
bool driver_find(bool may_load);
void *function_near(void *caller, const char *name); /* in the caller's library, or one that it needs */
#define DRIVER(name, ...) ({ \
	bool found_ = driver_found || driver_find(true); \
	__typeof__(name) *function_ = driver_functions[AT_##name]; \
	function_ ? function_(__VA_ARGS__) : found_ ? NOT_FOUND : NO_DEVICE; \
})
#define IN_CONTEXT(context, call) ({ \
	int inside_ = DRIVER(cuCtxPushCurrent_v2, context); \
	if (inside_ == SUCCESS) { \
		inside_ = call; \
		DRIVER(cuCtxPopCurrent_v2, &(void *){ NULL }); \
	} \
	inside_; \
})

/* line.c */
extern _Atomic uint32_t busy; /* a futex, on which the background thread sleeps */
extern atomic_bool launched;  /* since that thread last looked */
bool line_aim(const char *path);
bool line_keep(void); /* calls the watcher if there is no line; true if that brought a new page */
void line_hang_up(void);
bool say(const char *message);
void say_busy(bool is_busy);
void announce_busy(void);
enum answer { NO_ROOM, ROOM_IS_COMING, NO_ANSWER } ask_for_room(int device, uint64_t bytes);

/* queue.c */
static inline uint64_t mix(uint64_t key, uint64_t value) { return (key ^ key >> 29 ^ value) * 0x9e3779b97f4a7c15; }
struct launch {
	enum {
		KERNEL,
		GRAPH,
		COPY,
		UNTIMED, /* it may be done when the call returns, or is rare */
		WAIT,    /* for another stream, GPU or process */
		SIGNAL,  /* to one of those, which may be spinning */
	} sort;
	void *function, *stream;
	uint64_t key; /* launches with one key take about the same time */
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

/* door.c. Unless the job may be swapped, the door does nothing. */
extern atomic_bool swapping;
extern _Atomic uint64_t away_bytes; /* this process's, on the host */
uint64_t watcher_silence_ns(void);
bool watcher_lives(void);
bool door_is_held(void);
void door_wait(void);
bool door_enter(void);       /* gives what door_leave takes */
bool door_enter_alone(void); /* it also waits until the mover is not synchronizing */
void door_leave(bool entered);
void door_count_capture(int change);
uint32_t door_entries(void);
bool door_lock(void); /* for the mover only. False if the process's work did not end in time */
void door_unlock(void);
void door_rest(void);
void door_finish(void);
bool contexts_add(void *context); /* to those whose work may use a region. False if they are too many */
void contexts_drop(void *context);
int contexts_synchronize(void);

/* work.c */
bool work_is_done(void);

/* regions.c */
#define GRAIN (2ULL << 20)
#define KEPT_BYTES (1ULL << 30) /* of a GPU, for contexts */
#define CHUNK (256ULL << 20)
#define CHUNKS(region) (((region)->bytes + CHUNK - 1) / CHUNK)
struct region {
	uint64_t start, asked, bytes; /* `bytes` is rounded up */
	void *context;
	int device, opens;
	bool pinned, imported;
	uint64_t secret; /* of its ticket, if it is shared between processes */
	struct region *next_freed;
	size_t mapped;   /* of its chunks */
	struct chunk { uint64_t handle; bool away; } chunks[];
};
void regions_start(uint64_t host_bytes);
void regions_publish(void);
void regions_fix(void); /* from now on nothing moves out */
void regions_want(int device, int64_t bytes);
uint64_t chunk_bytes(const struct region *region, size_t number);
struct region *region_reserve(uint64_t asked); /* in the current context */
int region_extend(struct region *region, struct chunk chunk);
int region_keep(struct region *region);
void region_discard(struct region *region);
bool region_suits(int device, uint64_t bytes);
int region_allocate(uint64_t *address, size_t bytes);
bool region_find(uint64_t address, struct region *copy); /* without its chunks */
bool region_free(uint64_t address, bool imported, int *result); /* false if it is no region's */
struct region *region_pin(uint64_t address, uint64_t secret);
uint64_t region_reopen(uint64_t secret, void *context);
int regions_share(int device, int peer);
void regions_end(void *context);
uint64_t regions_move(int device, bool out);
bool regions_could_return(int device);

/* residue.c */
#define RETRY_NS (100 * MS)
#define LONGEST_WAIT_NS (180000 * MS) /* a borrower has a minute to save its work, and then is killed */
void look_for_hazards(void);
void residue_await(int device, uint64_t bytes, bool plain); /* before an allocation; `plain` for cuMemAlloc */
void residue_await_pin(uint64_t address);

/* memory.c */
void memory_start(void);
void memory_publish(void);

/* bubbles.c */
bool bubbles_look(void); /* whether one may have begun, so that we should look again soon */

/* mover.c */
void mover_start(void);

#pragma GCC visibility pop
