/* How long a process's kernels take, and how much of them the GPU has yet to run.
 *
 * Now and then a launch is timed between two events, which teaches us its duration. Beside an SLO,
 * in a server and in a protected trainer, an event also follows every half millisecond of work. These
 * markers tell how far the GPU has got. In a protected trainer another one follows each wait for NCCL
 * or for another stream. While any stream is being captured we touch no event, which would spoil the graph.
 */
#include "preload.h"

#include <string.h>

#ifndef __SANITIZE_THREAD__
FIRST_VERSION(pthread_mutex_trylock);
#endif

#define KINDS 16384 /* of launches whose durations are kept */
#define PROBES 8
#define MARKERS 1024 /* about as many launches as the driver lets a host run ahead */
#define MARK_EVERY_NS (500 * US)
#define TIME_EVERY_NS (10 * MS)
#define LEAST_WEIGHT_NS (40 * US) /* so that at least one launch in 250 is timed */
#define LONGEST_NS (10000 * MS)
#define POLL_NS (50 * US)
#define PATIENCE_NS (100 * MS)
/* A program whose shapes keep changing has one launch in 16 timed, after the first 4096. */
#define NEW_KIND_COST 16
#define MOST_CREDIT (4096 * NEW_KIND_COST)

struct kind {
	uint64_t key;
	uint64_t usual_ns, alone_ns; /* 0 until it has been timed */
	bool timed_alone, is_collective;
};

struct marker {
	void *began, *ended; /* events, made at their first use */
	uint64_t work_ns;    /* what was launched between the marker before and this one */
	uint64_t key;        /* of the launch that it times, or 0 */
	uint64_t place;      /* if it follows a wait and no work: the launches before it, plus 1 */
	bool alone;
	enum { RESERVED, RECORDED, VOID } state;
};

/* One context's. `markers` is a ring, from `first` up to `next`. */
struct queue {
	void *context;
	int device;
	struct marker markers[MARKERS];
	unsigned first, next;
	uint64_t launches, marked_ns, unmarked_ns, untimed_ns;
	uint64_t first_began_ns; /* about when the GPU got to the first marker's work */
	bool stuck;              /* we gave up waiting for the first marker */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* never held across a launch or a wait */
static struct kind kinds[KINDS];
static struct queue queues[GPUS];
static uint64_t era; /* it changes when contexts, and so their events, may have gone */
static uint64_t guess_ns = 50 * US; /* for a kind that is new */
static _Atomic uint64_t waited; /* a bit for each stream, by its hash, whose next launch follows a wait */
static int captures, credit = MOST_CREDIT;

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* Only this process writes these, under the lock, so they need no atomic addition. */
static void add(_Atomic uint64_t *counter, uint64_t amount)
{
	atomic_store_explicit(counter, *counter + amount, memory_order_relaxed);
}

/* Its place in the table, which may hold another kind. */
static struct kind *place_of(uint64_t key)
{
	for (unsigned probe = 0; probe < PROBES; probe++) {
		struct kind *kind = &kinds[((key >> 40) + probe) % KINDS];

		if (kind->key == key || !kind->key)
			return kind;
	}
	return &kinds[(key >> 40) % KINDS];
}

/* One function and grid may serve products of many sizes. The kernel before tells most apart. */
static struct kind *kind_of(struct launch *launch)
{
	static uint64_t before;
	const char *name = NULL;
	struct kind *kind;

	if (launch->function) {
		uint64_t own = launch->key;

		launch->key = mix(before, own);
		before = own;
	}
	kind = place_of(launch->key);
	if (kind->key != launch->key) {
		if (launch->function && DRIVER(cuFuncGetName, &name, launch->function) != SUCCESS)
			DRIVER(cuKernelGetName, &name, launch->function);
		*kind = (struct kind){ .key = launch->key, .is_collective = name && strstr(name, "nccl") };
	}
	return kind;
}

static struct queue *current_queue(void)
{
	void *context = NULL;

	DRIVER(cuCtxGetCurrent, &context);
	for (struct queue *queue = queues; context && queue < queues + GPUS; queue++) {
		if (!queue->context && DRIVER(cuCtxGetDevice, &queue->device) == SUCCESS)
			queue->context = context;
		if (queue->context == context)
			return queue;
	}
	return NULL;
}

/* Without a time on a GPU of its own, a kind's shortest time stands for that. */
static void learn(const struct marker *marker)
{
	struct kind *kind = place_of(marker->key);
	uint64_t took_ns;
	float took_ms;

	if (kind->key != marker->key ||
	    DRIVER(cuEventElapsedTime, &took_ms, marker->began, marker->ended) != SUCCESS ||
	    !(took_ms >= 0 && took_ms < LONGEST_NS / MS))
		return;
	took_ns = (uint64_t)(took_ms * MS) + 1;
	if (!kind->usual_ns) {
		kind->usual_ns = kind->alone_ns = took_ns;
		guess_ns = (15 * guess_ns + least(took_ns, 2 * MARK_EVERY_NS)) / 16;
	}
	/* A first launch also loads the kernel, so a far shorter time replaces what we had. */
	kind->usual_ns = took_ns < kind->usual_ns / 4 ? took_ns : (3 * kind->usual_ns + took_ns) / 4;
	kind->timed_alone |= marker->alone;
	if (marker->alone)
		kind->alone_ns = kind->usual_ns;
	else
		kind->alone_ns = least(kind->alone_ns, kind->timed_alone ? kind->usual_ns : took_ns);
}

/* Takes off the markers that the GPU has passed. One that gives an error counts as passed. */
static void reap(struct queue *queue)
{
	for (; queue->first != queue->next; queue->first++) {
		struct marker *marker = &queue->markers[queue->first % MARKERS];

		if (marker->state == RESERVED ||
		    (marker->state == RECORDED && DRIVER(cuEventQuery, marker->ended) == NOT_READY))
			return;
		if (marker->state == RECORDED && marker->key)
			learn(marker);
		queue->marked_ns -= marker->work_ns;
		queue->first_began_ns = now_ns();
		queue->stuck = false;
	}
}

/* A launch that is longer than the bound goes just before the GPU would run dry. */
static bool has_room(struct queue *queue, uint64_t work_ns, uint64_t bound_ns)
{
	uint64_t ahead_ns = queue->marked_ns + queue->unmarked_ns;

	if (ahead_ns + work_ns <= bound_ns)
		return true;
	reap(queue);
	if (queue->first == queue->next || queue->stuck)
		return true;
	ahead_ns = queue->marked_ns + queue->unmarked_ns -
		   least(now_ns() - queue->first_began_ns, queue->markers[queue->first % MARKERS].work_ns);
	return ahead_ns + work_ns <= bound_ns || ahead_ns <= bound_ns / 4;
}

static bool may_use_events(const struct launch *launch) { return active && !captures && launch->era == era; }

/* The wait has a limit, since queued work may itself await a launch from this very thread. */
static void wait_for_room(struct launch *launch, uint64_t work_ns, uint64_t bound_ns)
{
	struct queue *queue = launch->queue;
	uint64_t until_ns = 0;

	while (may_use_events(launch) && !has_room(queue, work_ns, bound_ns)) {
		if (!until_ns)
			until_ns = now_ns() + PATIENCE_NS + least(2 * queue->marked_ns, LONGEST_NS);
		queue->stuck = now_ns() >= until_ns;
		pthread_mutex_unlock(&lock);
		nap(POLL_NS);
		pthread_mutex_lock(&lock);
	}
}

static bool record(void **event, void *stream)
{
	return (*event || DRIVER(cuEventCreate, event, 0) == SUCCESS) && DRIVER(cuEventRecord, *event, stream) == SUCCESS;
}

static struct marker *append_marker(struct queue *queue)
{
	struct marker *marker = &queue->markers[queue->next % MARKERS];

	if (queue->next - queue->first == MARKERS)
		return NULL;
	if (queue->first == queue->next++)
		queue->first_began_ns = now_ns();
	*marker = (struct marker){ marker->began, marker->ended, .state = VOID };
	return marker;
}

static uint64_t bit_of(void *stream) { return 1ULL << (mix(0, (uintptr_t)stream) >> 58); }

void queue_note_wait(void *stream)
{
	if (page->lends)
		waited |= bit_of(stream);
}

/* Not at the wait itself: NCCL's own stream waits too, and a marker there would lag behind its kernels. */
static void mark_wait(struct launch *launch)
{
	struct marker *marker;

	if (!(waited & bit_of(launch->stream)) || !(marker = append_marker(launch->queue)))
		return;
	waited &= ~bit_of(launch->stream);
	marker->place = launch->queue->launches + 1;
	marker->state = record(&marker->ended, launch->stream) ? RECORDED : VOID;
}

/* Reserves a marker to follow the launch, if one is due. */
static void plan_marker(struct launch *launch, bool is_new, bool marks)
{
	struct queue *queue = launch->queue;
	bool times = queue->untimed_ns >= TIME_EVERY_NS || (is_new && credit >= NEW_KIND_COST);
	struct marker *marker;

	if (!times && !(marks && queue->unmarked_ns >= MARK_EVERY_NS))
		return;
	if (times || queue->next - queue->first == MARKERS)
		reap(queue);
	if (times) {
		queue->untimed_ns %= TIME_EVERY_NS;
		credit -= is_new && credit >= NEW_KIND_COST ? NEW_KIND_COST : 0;
	}
	append_marker(queue);
	/* In a full ring the last marker is moved up instead, so that it still follows all the work. */
	marker = &queue->markers[(queue->next - 1) % MARKERS];
	if (marker->state == RESERVED)
		return;
	marker->state = RESERVED;
	marker->place = 0;
	marker->alone = page->alone;
	marker->key = times && record(&marker->began, launch->stream) ? launch->key : 0;
	marker->work_ns += queue->unmarked_ns;
	queue->marked_ns += queue->unmarked_ns;
	queue->unmarked_ns = 0;
	launch->marker = marker;
}

void queue_before(struct launch *launch)
{
	uint64_t bound_ns = page->bound_us * US, work_ns;
	bool watched = page->serves || page->lends;
	struct kind kind;
	int column;

	if (!active)
		return;
	if (watched)
		announce_busy();
	pthread_mutex_lock(&lock);
	kind = *kind_of(launch);
	/* A collective that we held back would leave the other ranks spinning on their GPUs. */
	if (kind.is_collective) {
		queue_note_wait(launch->stream);
		pthread_mutex_unlock(&lock);
		return;
	}
	work_ns = kind.usual_ns ? kind.usual_ns : guess_ns;
	launch->era = era;
	launch->queue = captures ? NULL : current_queue();
	if (bound_ns && launch->queue)
		wait_for_room(launch, work_ns, bound_ns < 2 * MARK_EVERY_NS ? 2 * MARK_EVERY_NS : bound_ns);
	if (slot->gate) {
		pthread_mutex_unlock(&lock);
		pass_gate();
		pthread_mutex_lock(&lock);
	}
	add(&slot->launches, 1);
	if (launch->queue && may_use_events(launch)) {
		if (!launch->is_copy && (column = column_of(launch->queue->device)) >= 0) {
			add(&slot->work_ns[column], kind.alone_ns ? kind.alone_ns : work_ns);
			add(&slot->taken_ns[column], work_ns);
		}
		mark_wait(launch);
		launch->queue->launches++;
		credit += credit < MOST_CREDIT;
		launch->queue->untimed_ns += work_ns + LEAST_WEIGHT_NS;
		launch->queue->unmarked_ns += bound_ns || watched ? work_ns : 0;
		plan_marker(launch, !kind.usual_ns, bound_ns || watched);
	}
	pthread_mutex_unlock(&lock);
}

void queue_after(struct launch *launch, bool launched)
{
	struct marker *marker = launch->marker;

	if (!marker)
		return;
	pthread_mutex_lock(&lock);
	if (launch->era == era)
		marker->state = launched && may_use_events(launch) && record(&marker->ended, launch->stream) ? RECORDED : VOID;
	pthread_mutex_unlock(&lock);
}

bool queue_drained(void)
{
	bool drained = true;

	pthread_mutex_lock(&lock);
	for (struct queue *queue = queues; active && !captures && queue < queues + GPUS; queue++) {
		reap(queue);
		drained &= queue->first == queue->next;
	}
	pthread_mutex_unlock(&lock);
	return drained;
}

struct progress queue_progress(int number)
{
	struct queue *queue = &queues[number];
	struct progress progress = { 0 };

	pthread_mutex_lock(&lock);
	if (active && !captures && queue->launches) {
		uint64_t place;

		reap(queue);
		place = queue->first == queue->next ? queue->launches + 1 : queue->markers[queue->first % MARKERS].place;
		progress = (struct progress){ place > 0, place - 1, queue->device };
	}
	pthread_mutex_unlock(&lock);
	return progress;
}

void queue_count_capture(int change)
{
	if (!active)
		return;
	pthread_mutex_lock(&lock);
	captures += captures + change >= 0 ? change : 0;
	pthread_mutex_unlock(&lock);
}

bool queue_capturing(void)
{
	bool capturing;

	pthread_mutex_lock(&lock);
	capturing = captures;
	pthread_mutex_unlock(&lock);
	return capturing;
}

/* Call it before a context may end. The events of those that live on are lost, which costs little. */
void queue_forget(void)
{
	pthread_mutex_lock(&lock);
	memset(queues, 0, sizeof(queues));
	era++;
	pthread_mutex_unlock(&lock);
}

/* Waits for our calls into the driver to return. Not for long: a program may call exit from a signal
 * handler, on the very thread that holds the lock. */
void queue_finish(void)
{
	for (uint64_t until_ns = now_ns() + PATIENCE_NS; now_ns() < until_ns; nap(MS))
		if (pthread_mutex_trylock(&lock) == 0) {
			pthread_mutex_unlock(&lock);
			return;
		}
}
