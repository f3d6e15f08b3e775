/* How long a process's kernels take, and how much of them the GPU has yet to run.
 *
 * Now and then a launch is timed between two events, which teaches us its duration. Beside an SLO,
 * in a server and in a protected trainer, an event also follows every half millisecond of work. These
 * markers tell how far the GPU has got. In a protected trainer another one follows each wait for NCCL
 * or for another stream. While any stream is being captured we touch no event, which would spoil the graph.
 */
#include "preload.h"

#include <string.h>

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
#define FEW_MARKERS 8
#define EVENT_CALL_NS (2000 * MS) /* a call of ours that takes longer is waiting for another thread */
#define AWAITED_LAUNCHES 64       /* that may follow a kernel which waits for the host */

/* Parts of the names of kernels that spin until a kernel on another GPU has begun: those of NCCL and
 * its like, and the all-reduces and barriers of vLLM, TensorRT-LLM, PyTorch and XLA. */
static const char *const collectives[] = {
	"nccl", "nvshmem", "mscclpp", "deep_ep", "cross_device_reduce", "allreduce", "all_reduce",
	"multimem", "barrier_kernel", "gpubarrier", "signal_kernel",
};

struct kind {
	uint64_t key;
	uint64_t usual_ns, alone_ns; /* 0 until it has been timed */
	bool timed_alone, is_collective, awaits_host;
};

struct marker {
	void *began, *ended; /* events, made at their first use */
	uint64_t work_ns;    /* what was launched between the marker before and this one */
	uint64_t key;        /* of the launch that it times, or 0 */
	uint64_t place;      /* if it follows a wait and no work: the launches before it, plus 1 */
	bool alone;
	enum { RESERVED, RECORDED, VOID } state; /* a reserved one belongs to one thread */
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
	bool reaping;            /* a thread is asking the driver about it */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct kind kinds[KINDS];
static struct queue queues[GPUS];
static uint64_t era; /* it changes when contexts, and so their events, may have gone */
static uint64_t guess_ns = 50 * US; /* for a kind that is new */
static _Atomic uint64_t waited; /* a bit for each stream, by its hash, whose next launch follows a wait */
static int captures, credit = MOST_CREDIT;
static _Atomic int event_calls; /* in progress */
static bool gpus_meet;          /* it has launched a collective, and drives several GPUs */

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* Only this process writes these, and under the lock, so they need no atomic addition. */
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

static bool may_use_events(uint64_t since_era) { return active && !captures && since_era == era; }

/* Makes a call that uses events, without the lock. Afterwards anything may have changed, and if the
 * era has, no queue or marker may be touched. Gives NO_EVENTS if none may be used now. */
#define NO_EVENTS (-1)
#define EVENT_CALL(since_era, call) ({ \
	int result_ = NO_EVENTS; \
	event_calls++; \
	if (may_use_events(since_era)) { \
		pthread_mutex_unlock(&lock); \
		result_ = call; \
		pthread_mutex_lock(&lock); \
	} \
	event_calls--; \
	result_; \
})

static void await_event_calls(uint64_t most_ns)
{
	for (uint64_t until_ns = event_calls ? now_ns() + most_ns : 0; event_calls && now_ns() < until_ns;)
		nap(POLL_NS);
}

static bool drives_several_gpus(void)
{
	int count = 0, lives;

	for (int device = 0; device < GPUS; device++)
		count += DRIVER(cuDevicePrimaryCtxGetState, device, &(unsigned){ 0 }, &lives) == SUCCESS && lives;
	return count != 1; /* with none, its contexts are its own, and we cannot count them */
}

static struct kind named_kind(const struct launch *launch)
{
	struct kind kind = { .key = launch->key };
	const char *name = NULL;

	if (launch->function && DRIVER(cuFuncGetName, &name, launch->function) != SUCCESS)
		DRIVER(cuKernelGetName, &name, launch->function);
	for (size_t i = 0; name && i < sizeof(collectives) / sizeof(*collectives); i++)
		kind.is_collective |= strcasestr(name, collectives[i]) != NULL;
	kind.awaits_host = name && strstr(name, "DelayKernel"); /* XLA's, before what its autotuner times */
	return kind;
}

/* One function and grid may serve products of many sizes. The kernel before tells most apart. */
static struct kind kind_of(struct launch *launch)
{
	static PER_THREAD uint64_t before;
	struct kind *known, kind;
	bool meet;

	if (launch->function) {
		uint64_t own = launch->key;

		launch->key = mix(before, own);
		before = own;
	}
	if ((known = place_of(launch->key))->key == launch->key)
		return *known;
	pthread_mutex_unlock(&lock);
	kind = named_kind(launch);
	meet = kind.is_collective && drives_several_gpus();
	pthread_mutex_lock(&lock);
	gpus_meet |= meet;
	return *place_of(launch->key) = kind;
}

/* Its own, or else the first that is free. */
static struct queue *place_for(void *context)
{
	for (struct queue *queue = queues; context && queue < queues + GPUS; queue++)
		if (queue->context == context || !queue->context)
			return queue;
	return NULL;
}

static struct queue *queue_of(void *context)
{
	struct queue *queue = place_for(context);
	int device, result;

	if (!queue || queue->context)
		return queue;
	pthread_mutex_unlock(&lock);
	result = DRIVER(cuCtxGetDevice, &device);
	pthread_mutex_lock(&lock);
	if (result != SUCCESS || !(queue = place_for(context)))
		return NULL;
	queue->context = context;
	queue->device = device;
	return queue;
}

/* Without a time on a GPU of its own, a kind's shortest time stands for that. */
static void learn(const struct marker *marker, float took_ms)
{
	struct kind *kind = place_of(marker->key);
	uint64_t took_ns;

	if (kind->key != marker->key || !(took_ms >= 0 && took_ms < LONGEST_NS / MS))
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

/* In the relaxed mode, a query cannot spoil a capture that began in a way which we do not know. */
static int query(const struct marker *marker, float *took_ms)
{
	int mode = CAPTURE_RELAXED, result;
	bool relaxed = DRIVER(cuThreadExchangeStreamCaptureMode, &mode) == SUCCESS;

	result = DRIVER(cuEventQuery, marker->ended);
	if (result != SUCCESS || !marker->key || DRIVER(cuEventElapsedTime, took_ms, marker->began, marker->ended) != SUCCESS)
		*took_ms = -1;
	if (relaxed)
		DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
	return result;
}

/* Takes off the markers that the GPU has passed. One that gives an error counts as passed. */
static void reap(struct queue *queue)
{
	for (uint64_t since_era = era; !queue->reaping && queue->first != queue->next; queue->first++) {
		struct marker marker = queue->markers[queue->first % MARKERS];
		float took_ms;
		int result;

		if (marker.state == RESERVED)
			return;
		if (marker.state == RECORDED) {
			queue->reaping = true;
			result = EVENT_CALL(since_era, query(&marker, &took_ms));
			if (since_era != era)
				return;
			queue->reaping = false;
			if (result == NOT_READY || result == NO_EVENTS)
				return;
			learn(&marker, took_ms);
		}
		queue->marked_ns -= marker.work_ns;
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

/* The wait has a limit, since queued work may itself await a launch from this very thread. */
static void wait_for_room(struct launch *launch, uint64_t work_ns, uint64_t bound_ns)
{
	struct queue *queue = launch->queue;
	uint64_t until_ns = 0;

	while (may_use_events(launch->era) && !has_room(queue, work_ns, bound_ns) && launch->era == era) {
		if (!until_ns)
			until_ns = now_ns() + PATIENCE_NS + least(2 * queue->marked_ns, LONGEST_NS);
		queue->stuck = now_ns() >= until_ns;
		pthread_mutex_unlock(&lock);
		nap(POLL_NS);
		pthread_mutex_lock(&lock);
	}
}

/* A stream may be captured by a call that is newer than calls.h, and our event would join its graph. */
static int record_unless_captured(void **event, void *stream)
{
	int captured = 0, result = DRIVER(cuStreamIsCapturing, stream, &captured);

	if (captured || (result != SUCCESS && result != NOT_FOUND))
		return NO_EVENTS;
	if (!*event && (result = DRIVER(cuEventCreate, event, 0)) != SUCCESS)
		return result;
	return DRIVER(cuEventRecord, *event, stream);
}

/* The event is one of a marker that this thread has reserved. */
static bool record(const struct launch *launch, void **place)
{
	void *event = *place;
	int result = EVENT_CALL(launch->era, record_unless_captured(&event, launch->stream));

	if (launch->era != era)
		return false;
	*place = event;
	return result == SUCCESS;
}

static void record_end(const struct launch *launch, struct marker *marker, bool wanted)
{
	bool recorded = launch->era == era && wanted && record(launch, &marker->ended);

	if (launch->era == era)
		marker->state = recorded ? RECORDED : VOID;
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
	marker->state = RESERVED;
	record_end(launch, marker, true);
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
	if (launch->era != era)
		return;
	if (times) {
		queue->untimed_ns %= TIME_EVERY_NS;
		credit -= is_new && credit >= NEW_KIND_COST ? NEW_KIND_COST : 0;
	}
	/* Our events take room in the GPU's queue. A thread that they blocked there might be the one
	 * that has yet to launch the other GPU's half of a collective. */
	if (gpus_meet && queue->next - queue->first >= FEW_MARKERS) {
		times = false;
		if (queue->stuck || !marks || queue->unmarked_ns < MARK_EVERY_NS)
			return;
	}
	append_marker(queue);
	/* In a full ring the last marker is moved up instead, so that it still follows all the work. */
	marker = &queue->markers[(queue->next - 1) % MARKERS];
	if (marker->state == RESERVED)
		return;
	marker->state = RESERVED;
	marker->place = 0;
	marker->alone = page->alone;
	marker->key = 0;
	marker->work_ns += queue->unmarked_ns;
	queue->marked_ns += queue->unmarked_ns;
	queue->unmarked_ns = 0;
	launch->marker = marker;
	if (times && record(launch, &marker->began))
		marker->key = launch->key;
}

static void count(const struct launch *launch, const struct kind *kind, uint64_t work_ns, bool marks)
{
	struct queue *queue = launch->queue;
	int column = column_of(queue->device);

	if (launch->sort != COPY && column >= 0) {
		add(&slot->work_ns[column], kind->alone_ns ? kind->alone_ns : work_ns);
		add(&slot->taken_ns[column], work_ns);
	}
	queue->launches++;
	credit += credit < MOST_CREDIT;
	queue->untimed_ns += work_ns + LEAST_WEIGHT_NS;
	queue->unmarked_ns += marks ? work_ns : 0;
}

void queue_before(struct launch *launch)
{
	static PER_THREAD int awaited; /* launches of this thread for which the GPU may be spinning */
	uint64_t bound_ns = page->bound_us * US, work_ns;
	bool marks = bound_ns || page->serves || page->lends;
	void *context = NULL;
	struct kind kind;

	DRIVER(cuCtxGetCurrent, &context);
	pthread_mutex_lock(&lock);
	kind = kind_of(launch);
	/* A collective that we held back would leave the other ranks spinning on their GPUs. */
	if (kind.is_collective) {
		queue_note_wait(launch->stream);
		pthread_mutex_unlock(&lock);
		return;
	}
	work_ns = kind.usual_ns ? kind.usual_ns : guess_ns;
	launch->queue = captures ? NULL : queue_of(context);
	launch->era = era;
	if (bound_ns && launch->queue && !awaited)
		wait_for_room(launch, work_ns, bound_ns < 2 * MARK_EVERY_NS ? 2 * MARK_EVERY_NS : bound_ns);
	if (slot->gate && !awaited) {
		pthread_mutex_unlock(&lock);
		pass_gate();
		pthread_mutex_lock(&lock);
	}
	awaited = kind.awaits_host ? AWAITED_LAUNCHES : awaited - (awaited > 0);
	add(&slot->launches, launch->sort != COPY);
	if (launch->queue && may_use_events(launch->era))
		mark_wait(launch);
	if (launch->queue && may_use_events(launch->era)) {
		count(launch, &kind, work_ns, marks);
		plan_marker(launch, !kind.usual_ns, marks);
	}
	pthread_mutex_unlock(&lock);
}

void queue_after(struct launch *launch, bool launched)
{
	pthread_mutex_lock(&lock);
	record_end(launch, launch->marker, launched);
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
	if (change > 0)
		await_event_calls(EVENT_CALL_NS);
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
	await_event_calls(EVENT_CALL_NS);
}

/* Call it once `active` is off. It does not wait long, and takes no lock: a program may call exit
 * from a signal handler, on a thread that is inside one of our calls. */
void queue_finish(void) { await_event_calls(PATIENCE_NS); }
