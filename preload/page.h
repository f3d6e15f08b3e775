/* The memory that a job's processes share with the watcher. watcher/sessions/page.py mirrors it.
 *
 * Any process of the job can write all of it. So the watcher takes no order from it, and no value
 * in it may crash this library or make it wait for long. All zeroes mean "do nothing".
 */
#include <stdint.h>

#define PROTOCOL "2"
#define SLOTS 128
#define GPUS 16

/* One process's. The arrays follow the order of the page's `uuids`. */
struct slot {
	/* From the watcher. */
	_Atomic uint32_t gate; /* 0 is open. It is closed for as long as the number keeps changing */
	_Atomic uint32_t room; /* twice the number of the last call for room, plus 1 if it is coming */
	/* From the process. */
	_Atomic uint64_t launches;       /* of kernels and graphs */
	_Atomic uint64_t work_ns[GPUS];  /* how long its kernels would have run alone */
	_Atomic uint64_t taken_ns[GPUS]; /* how long they did run */
	_Atomic uint64_t bytes[GPUS];
};

/* The allocations that the job was refused, for lack of memory. It outlasts the job's processes. */
struct refusals {
	_Atomic uint64_t count;
	/* Of the last one. */
	_Atomic uint64_t at_ns; /* on the monotonic clock */
	_Atomic uint64_t bytes;
	_Atomic uint64_t by_cap;      /* whether the job's own cap refused it, and not the driver */
	_Atomic uint64_t later_bytes; /* the largest allocation that its process has been given since */
};

/* One process's part in swapping. The arrays are of bytes. */
struct swap_slot {
	/* From the watcher: an order, which stands while its number differs from `moved`. */
	_Atomic uint32_t move, move_column, move_out;
	/* From the process. */
	_Atomic uint32_t moved;
	_Atomic uint64_t move_bytes; /* from the watcher */
	_Atomic uint64_t stalls_ns;  /* when its drain is overdue; 0 without one */
	_Atomic uint32_t calls;      /* that used a GPU, counted about once a second */
	_Atomic uint32_t waits;      /* whether a call is waiting for the job to wake */
	_Atomic uint32_t fixed;      /* whether its memory must never move out */
	_Atomic uint32_t barred;     /* whether it waits to take more than `residue_bytes` */
	_Atomic uint64_t movable[GPUS], away[GPUS];
	_Atomic uint64_t wanted[GPUS]; /* by allocations that wait for room */
};

struct swap {
	_Atomic uint32_t beat; /* it keeps changing while the watcher lives */
	_Atomic uint32_t hold; /* whether the job must wait */
	_Atomic uint64_t room_bytes[GPUS]; /* what it could have with its neighbours swapped out; 0 without any */
	struct swap_slot slots[SLOTS];
	_Atomic uint64_t residue_bytes[GPUS]; /* the most that it may allocate and not be able to move; 0 for any */
	_Atomic uint64_t spill_bytes[GPUS];   /* how much of an allocation may be made in the host's memory */
	_Atomic uint32_t fixed;               /* whether none of the job's memory can move */
};

struct page {
	_Atomic uint32_t bound_us; /* the most work to keep queued; 0 for any amount */
	_Atomic uint32_t serves;   /* whether to say when the GPU is busy for this job */
	_Atomic uint32_t alone;    /* whether no other job is on its GPUs */
	_Atomic uint32_t lends;    /* whether to tell of its bubbles */
	struct refusals refusals;
	unsigned char uuids[GPUS][16];
	struct slot slots[SLOTS];
	struct swap swap;
};
