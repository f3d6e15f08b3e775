/* Finds a protected trainer's bubbles: the times at which a GPU has no work of ours that it can run.
 *
 * Either the host waits and has queued nothing, or it has run ahead and the queued work waits for
 * NCCL. In both the GPU stands still at one place in the process's launches.
 */
#include "preload.h"

#include <stdio.h>

/* Work that no marker follows yet, or a host that is slow to launch, takes less than this. */
#define STILL_NS (1000 * US)

/* Only the thread that attends to the watcher uses these. */
static struct stand {
	struct progress seen;
	uint64_t since_ns;
	uint64_t told_ns; /* when we told of this bubble, or 0 */
} stands[GPUS];

static void follow(struct stand *stand, struct progress now)
{
	uint64_t at_ns = now_ns();
	char message[80];

	if (!now.waits || !stand->seen.waits || now.place != stand->seen.place) {
		if (stand->told_ns) {
			snprintf(message, sizeof(message), "work %d %llu", column_of(stand->seen.device),
				 (unsigned long long)((at_ns - stand->told_ns) / US));
			say(message);
		}
		*stand = (struct stand){ now, at_ns, 0 };
	} else if (!stand->told_ns && at_ns - stand->since_ns >= STILL_NS) {
		snprintf(message, sizeof(message), "bubble %d %llu", column_of(now.device), (unsigned long long)now.place);
		say(message);
		stand->told_ns = at_ns;
	}
}

bool bubbles_look(void)
{
	bool unsure = false;

	/* Time at a closed gate is not the program's own idleness. */
	for (int number = 0; page->lends && !slot->gate && number < GPUS; number++) {
		follow(&stands[number], queue_progress(number));
		unsure |= stands[number].seen.waits && !stands[number].told_ns;
	}
	return unsure;
}
