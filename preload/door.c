/* Keeping the GPU away from memory that is being remapped, and a swapped-out job from running.
 *
 * The two are separate. Every call that may touch memory is between door_enter and door_leave, and
 * the door is locked only when none is, and all their work has ended. Nothing opens that lock but
 * its holder. door_wait merely delays a call, and may let it by at any time: memory on the host is
 * slow, but correct.
 */
#include "preload.h"

#define INSIDE 0xffffffULL     /* the calls and captures in progress */
#define SYNCING (1ULL << 24)   /* the mover waits for the GPU */
#define LOCKED (1ULL << 25)
#define ENTRY (1ULL << 32)     /* the upper half counts all calls */
#define CONTEXTS (2 * GPUS)
#define SILENCE_NS (5000 * MS) /* after which the watcher counts as dead */
#define DRAIN_NS (15000 * MS)
#define FIRST_PATIENCE_NS (100 * MS)
#define POLL_NS (200 * US)

atomic_bool swapping;
_Atomic uint64_t away_bytes;

static _Atomic uint64_t door;
static void *_Atomic contexts[CONTEXTS];
static _Atomic int captures, waiters;
static uint64_t drained_entries = -1;
static atomic_bool settled; /* no call has been let by since the last drain */
static _Atomic uint64_t drains_until_ns, nudge_ns, patience_ns = FIRST_PATIENCE_NS;

uint64_t watcher_silence_ns(void)
{
	static _Atomic uint32_t seen;
	static _Atomic uint64_t seen_ns;
	uint32_t beat = page->swap.beat;
	uint64_t last_ns;

	if (!seen_ns || (beat && beat != seen)) {
		seen_ns = now_ns();
		seen = beat;
	}
	last_ns = seen_ns; /* before the clock is read, since another thread may set it */
	return now_ns() - last_ns;
}

bool watcher_lives(void) { return watcher_silence_ns() < SILENCE_NS; }

bool door_is_held(void) { return (page_is_shared() ? page->swap.hold : away_bytes) && watcher_lives(); }

static bool another_is_stalled(void)
{
	struct page *shared = page;
	uint64_t at_ns, time_ns = now_ns();

	for (struct swap_slot *other = shared->swap.slots; other < shared->swap.slots + SLOTS; other++)
		if (other != swap_slot && (at_ns = other->stalls_ns) && at_ns < time_ns)
			return true;
	return false;
}

/* Queued work may be waiting for this very call, as in an all-reduce. So while a drain is overdue,
 * here or in another process of the job, calls pass one at a time. */
static bool is_nudged(void)
{
	uint64_t due_ns = nudge_ns;

	if (drains_until_ns && now_ns() >= due_ns)
		return atomic_compare_exchange_strong(&nudge_ns, &due_ns, now_ns() + patience_ns);
	return settled && another_is_stalled() && atomic_exchange(&settled, false);
}

static bool must_wait(void) { return active && !captures && (door_is_held() || now_ns() < drains_until_ns); }

void door_wait(void)
{
	uint64_t pause_ns = POLL_NS;

	if (!swapping || !(page->swap.hold || away_bytes || drains_until_ns) || !must_wait())
		return;
	swap_slot->waits = 1;
	if (!waiters++)
		say("wake");
	/* Python acts on a signal only once the call returns, so a signal lets one call by. */
	while (must_wait() && !is_nudged() && sleep_while(&page->swap.hold, page->swap.hold, pause_ns)) {
		swap_slot->waits = 1;
		pause_ns = pause_ns < 50 * MS ? 2 * pause_ns : pause_ns;
	}
	if (!--waiters)
		swap_slot->waits = 0;
}

static bool enter_unless(uint64_t barred)
{
	if (!swapping)
		return false;
	for (uint64_t seen = door;;) {
		/* A synchronization that has lasted beyond its drain awaits a kernel which may never end. */
		if (seen & barred & LOCKED || (seen & barred & SYNCING && now_ns() < drains_until_ns))
			nap(POLL_NS), seen = door;
		else if (atomic_compare_exchange_weak(&door, &seen, seen + ENTRY + 1))
			return true;
	}
}

bool door_enter(void) { return enter_unless(LOCKED); }
bool door_enter_alone(void) { return enter_unless(LOCKED | SYNCING); }

void door_leave(bool entered)
{
	if (!entered)
		return;
	door--;
	if (page->swap.hold)
		wake(&swap_slot->move);
}

/* A synchronization would spoil a capture, so a capture stays inside from its beginning to its end. */
void door_count_capture(int change)
{
	int count = captures;

	if (change > 0) {
		door_wait();
		captures += door_enter_alone();
		return;
	}
	while (count && !atomic_compare_exchange_weak(&captures, &count, count - 1))
		;
	door_leave(count);
}

uint32_t door_entries(void) { return door / ENTRY; }

bool contexts_add(void *context)
{
	for (int i = 0; i < CONTEXTS; i++)
		if (contexts[i] == context)
			return true;
	for (int i = 0; i < CONTEXTS; i++)
		if (atomic_compare_exchange_strong(&contexts[i], &(void *){ NULL }, context))
			return true;
	return false;
}

void contexts_drop(void *context)
{
	for (int i = 0; i < CONTEXTS; i++)
		atomic_compare_exchange_strong(&contexts[i], &(void *){ context }, NULL);
}

int contexts_synchronize(void)
{
	int worst = SUCCESS, result;

	for (int i = 0; i < CONTEXTS; i++) {
		void *context = contexts[i];

		if (context && (result = IN_CONTEXT(context, DRIVER(cuCtxSynchronize))) &&
		    result != INVALID_CONTEXT && result != CONTEXT_DESTROYED)
			worst = result;
	}
	return worst;
}

/* False if the driver has failed. It may return with work still queued, so the caller looks again. */
static bool drain(void)
{
	uint64_t stalls_ns = nudge_ns = now_ns() + patience_ns, seen;
	int result = SUCCESS;

	swap_slot->stalls_ns = stalls_ns;
	while ((seen = door) & INSIDE && active && now_ns() < drains_until_ns)
		nap(POLL_NS);
	if (!(seen & INSIDE) && atomic_compare_exchange_strong(&door, &seen, seen | SYNCING)) {
		if (active && (result = contexts_synchronize()) == SUCCESS)
			drained_entries = seen / ENTRY;
		door &= ~SYNCING;
	}
	swap_slot->stalls_ns = 0;
	if (now_ns() > stalls_ns && patience_ns < DRAIN_NS / 4)
		patience_ns += patience_ns; /* or else long kernels would be let in for ever */
	return result == SUCCESS;
}

bool door_lock(void)
{
	uint64_t until_ns = now_ns() + DRAIN_NS;
	bool locked = false;

	while (!locked && active && now_ns() < until_ns) {
		uint64_t seen = door;

		if (seen == drained_entries * ENTRY) {
			locked = atomic_compare_exchange_strong(&door, &seen, seen | LOCKED);
			continue;
		}
		if (!drains_until_ns)
			drains_until_ns = nudge_ns = until_ns;
		if (!drain())
			break;
	}
	drains_until_ns = 0;
	settled = true;
	if (locked && !active) /* door_finish may have looked just before */
		door_unlock();
	return locked && door & LOCKED;
}

void door_unlock(void) { door &= ~LOCKED; }

void door_rest(void) { patience_ns = FIRST_PATIENCE_NS; }

/* The driver is about to shut down. A move ends soon, but a synchronization may not. */
void door_finish(void)
{
	for (uint64_t until_ns = now_ns() + 2000 * MS; door & (LOCKED | SYNCING) && now_ns() < until_ns;)
		nap(POLL_NS);
}
