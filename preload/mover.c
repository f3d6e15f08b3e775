/* The thread that moves memory: at the watcher's order, or by itself if the watcher has died. */
#include "preload.h"

#define LOOK_NS (1000 * MS)

static uint64_t move_a_chunk(int device, bool out)
{
	uint64_t bytes;

	if (!door_lock())
		return 0;
	bytes = regions_move(device, out);
	door_unlock();
	return bytes;
}

/* A new number, or a new page, calls the order off. */
static void obey(struct swap_slot *orders, uint32_t number)
{
	uint64_t left = orders->move_bytes, bytes;
	bool out = orders->move_out;
	int device = 0;

	while (device < GPUS && (column_of(device) < 0 || (uint32_t)column_of(device) != orders->move_column))
		device++;
	if (out)
		look_for_hazards();
	while (device < GPUS && left && swap_slot == orders && orders->move == number && (bytes = move_a_chunk(device, out)))
		left -= bytes < left ? bytes : left;
	orders->moved = number;
	say("moved");
}

static void fend_for_itself(void)
{
	for (int device = 0; device < GPUS; device++)
		while (!watcher_lives() && regions_could_return(device) && move_a_chunk(device, false))
			;
}

static void *attend(void *unused)
{
	uint64_t looked_ns = 0;
	uint32_t entries = 0;

	while (active) {
		struct swap_slot *orders = swap_slot;
		uint32_t number = orders->move;
		bool lives = watcher_lives(), held = door_is_held();

		orders->calls = door_entries();
		if (now_ns() - looked_ns >= LOOK_NS) {
			if (entries != door_entries()) {
				entries = door_entries();
				look_for_hazards();
				if (!lives)
					fend_for_itself();
			}
			looked_ns = now_ns();
		}
		if (number != orders->moved) {
			obey(orders, number);
			continue;
		}
		/* A rank that stopped with a collective queued would spin on its GPU until NCCL gave up. */
		if (!held)
			door_rest();
		else if (door_lock())
			door_unlock();
		sleep_while(&orders->move, number, held ? LOOK_NS / 10 : LOOK_NS);
	}
	return unused;
}

void mover_start(void)
{
	uint64_t host_bytes = setting_bytes("COLO_SWAP_MIB");

	if (!host_bytes)
		return;
	regions_start(host_bytes);
	swapping = true;
	if (!start_thread(attend, NULL))
		regions_fix();
}
