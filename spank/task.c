/* A task's environment: what the watcher wrote for its job, narrowed to the task's own GPUs. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "colo.h"

#define MAX_GPUS 64
#define MAX_NAME 64

/* Set for a --colo job, and copied by sbatch into any job that it submits. */
static const char *const our_variables[] = {
	"COLO_SOCKET", "COLO_MEM_MIB", "COLO_MEM_FRACTION", "COLO_GPU_UUIDS", "COLO_STEP_TURNS",
	"COLO_PORT", "COLO_PYTHONPATH", "COLO_PRELOAD", "COLO_PRELOAD_SOCKET", "COLO_MEM_CAP_MIB",
	"COLO_SWAP_MIB",
	"CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
	"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUDA_MPS_CLIENT_PRIORITY", NULL,
};

/* The Lua modules set these options in place of the ones that are given per GPU. */
static const char *const restated_variables[] = { "MEM_PER_NODE", "CPUS_PER_TASK", NULL };

struct list {
	int count;
	char items[MAX_GPUS][MAX_NAME];
};

/* Some GPUs by Slurm's number, by the name that CUDA is given, and by UUID, in the same order. */
struct gpus {
	struct list numbers, names, uuids;
};

static struct gpus from_slurm; /* the step's; Slurm knows no UUIDs */
static bool holds_shards;

/* Empty if it is unset. Good until the next call. */
static const char *variable(spank_t spank, const char *name)
{
	static char value[PATH_MAX];

	return spank_getenv(spank, name, value, sizeof(value)) == ESPANK_SUCCESS ? value : "";
}

static void add(struct list *list, const char *item, size_t length)
{
	if (list->count < MAX_GPUS)
		snprintf(list->items[list->count++], MAX_NAME, "%.*s", (int)length, item);
}

static void split(struct list *list, const char *text)
{
	list->count = 0;
	for (size_t length; (length = strcspn(text, ",")); text += length + (text[length] == ','))
		add(list, text, length);
}

static bool lists(const struct list *list, const char *item)
{
	for (int i = 0; i < list->count; i++)
		if (strcmp(list->items[i], item) == 0)
			return true;
	return false;
}

/* Keeps the items whose bit is set in `mask`. */
static void narrow(struct list *list, uint64_t mask)
{
	int kept = 0;

	for (int i = 0; i < list->count; i++)
		if (mask >> i & 1)
			memmove(list->items[kept++], list->items[i], MAX_NAME);
	list->count = kept;
}

static void show(spank_t spank, const char *name, const struct list *list)
{
	char text[MAX_GPUS * MAX_NAME] = "";

	for (int i = 0; i < list->count; i++)
		strcat(strcat(text, i ? "," : ""), list->items[i]);
	if (list->count)
		spank_setenv(spank, name, text, 1);
}

/* This task's entry in the list of map_gpu or mask_gpu, such as 0*2,1. The list repeats. */
static uint64_t entry_for(int task, const char *text, int base)
{
	struct list entries;

	split(&entries, text);
	for (int i = 0; entries.count; i++) {
		char *end;
		uint64_t value = strtoull(entries.items[i % entries.count], &end, base);

		task -= *end == '*' && atoi(end + 1) > 0 ? atoi(end + 1) : 1;
		if (task < 0)
			return value;
	}
	return 0;
}

/* Slurm binds no task to a GPU once a job holds shards, so we do. One bit for each of the step's. */
static uint64_t bound_gpus(spank_t spank, int count)
{
	const char *binding = variable(spank, KEPT "BINDING");
	uint64_t mask = 0;
	int task = 0, number;

	spank_get_item(spank, S_TASK_ID, &task);
	if (sscanf(binding, "per_task:%d", &number) == 1)
		for (int i = 0; i < number && i < count; i++)
			mask |= 1ULL << ((uint64_t)task * number + i) % count;
	else if (sscanf(binding, "single:%d", &number) == 1 && number > 0)
		mask = 1ULL << task / number % count;
	else if (strncmp(binding, "map_gpu:", 8) == 0)
		mask = 1ULL << entry_for(task, binding + 8, 0) % count;
	else if (strncmp(binding, "mask_gpu:", 9) == 0)
		mask = entry_for(task, binding + 9, 16);
	mask &= UINT64_MAX >> (MAX_GPUS - count);
	return mask ? mask : UINT64_MAX;
}

static void put_first_on_path(spank_t spank, const char *folder)
{
	static char path[1 << 16];
	int length = snprintf(path, sizeof(path), "%s:", folder);

	if (spank_getenv(spank, "PATH", path + length, sizeof(path) - length) == ESPANK_SUCCESS &&
	    strncmp(path + length, path, length) != 0)
		spank_setenv(spank, "PATH", path, 1);
}

/* Sets the watcher's variables, prints its notices and returns the job's GPUs. */
static void read_task_file(spank_t spank, FILE *file, struct gpus *job)
{
	char line[PATH_MAX], number[MAX_NAME], uuid[MAX_NAME], *value;

	while (fgets(line, sizeof(line), file)) {
		line[strcspn(line, "\n")] = '\0';
		if (line[0] == '>') {
			if (step_speaks(spank))
				dprintf(STDERR_FILENO, "colo: %s\n", line + 1);
		} else if (sscanf(line, "gpu %63s %63s", number, uuid) == 2) {
			add(&job->numbers, number, MAX_NAME);
			add(&job->uuids, uuid, MAX_NAME);
		} else if ((value = strchr(line, '='))) {
			*value++ = '\0';
			if (strcmp(line, "CUDA_VISIBLE_DEVICES") == 0)
				split(&job->names, value);
			else if (strcmp(line, "COLO_BIN") == 0)
				put_first_on_path(spank, value);
			else if (holds_shards || !strstr(line, "CUDA_"))
				spank_setenv(spank, line, value, 1);
		}
	}
}

static void show_gpus(spank_t spank, struct gpus *gpus)
{
	uint64_t mask = 0;
	char count[16];

	for (int i = 0; i < gpus->numbers.count; i++)
		if (!from_slurm.numbers.count || lists(&from_slurm.numbers, gpus->numbers.items[i]))
			mask |= 1ULL << i;
	narrow(&gpus->numbers, mask);
	narrow(&gpus->names, mask);
	narrow(&gpus->uuids, mask);
	if (!gpus->numbers.count)
		gpus->numbers = from_slurm.numbers;
	if (!gpus->names.count)
		gpus->names = from_slurm.names;
	if (!gpus->numbers.count)
		return;
	snprintf(count, sizeof(count), "%d", gpus->numbers.count);
	spank_setenv(spank, "SLURM_GPUS_ON_NODE", count, 1);
	if (gpus->numbers.count > 2 && step_turns())
		spank_setenv(spank, "COLO_STEP_TURNS", step_turns(), 1);
	mask = bound_gpus(spank, gpus->numbers.count);
	narrow(&gpus->names, mask);
	narrow(&gpus->uuids, mask);
	narrow(&gpus->numbers, mask);
	if (from_slurm.numbers.count)
		show(spank, "SLURM_STEP_GPUS", &gpus->numbers);
	show(spank, "CUDA_VISIBLE_DEVICES", &gpus->names);
	show(spank, "COLO_GPU_UUIDS", &gpus->uuids);
}

/* Gives back what filter.c hid from srun, or what the filter says that the task would have seen. */
static void restore(spank_t spank, const char *const *suffixes)
{
	char name[64], kept[64], value[PATH_MAX];

	for (; *suffixes; suffixes++) {
		snprintf(name, sizeof(name), "SLURM_%s", *suffixes);
		snprintf(kept, sizeof(kept), KEPT "%s", *suffixes);
		if (spank_getenv(spank, kept, value, sizeof(value)) != ESPANK_SUCCESS)
			continue;
		spank_unsetenv(spank, kept);
		if (value[0])
			spank_setenv(spank, name, value, 1);
		else
			spank_unsetenv(spank, name);
	}
}

/* Under a GPU binding, Slurm has cleared these variables by the time of task_prepare. */
void task_note_gpus(spank_t spank)
{
	holds_shards = *variable(spank, "SLURM_SHARDS_ON_NODE");
	split(&from_slurm.names, variable(spank, "CUDA_VISIBLE_DEVICES"));
	if (!step_is_batch())
		split(&from_slurm.numbers, variable(spank, "SLURM_STEP_GPUS"));
}

void task_prepare(spank_t spank)
{
	static struct gpus gpus;
	FILE *file = step_open(shm_task_file(), "re");
	bool by_default = *variable(spank, KEPT "BY_DEFAULT");
	bool sharing = file || ((options_colo() || by_default) && holds_shards);

	preload_remove(spank);
	if (*variable(spank, "COLO_SOCKET"))
		for (const char *const *name = our_variables; *name; name++)
			spank_unsetenv(spank, *name);
	restore(spank, request_variables);
	restore(spank, restated_variables);
	if (file) {
		read_task_file(spank, file, &gpus);
		fclose(file);
		preload_add(spank);
	} else if (sharing && step_speaks(spank)) {
		dprintf(STDERR_FILENO, "colo: this node's watcher did not answer, so the job runs "
				       "without MPS limits or SLO control; tell your admin\n");
	}
	if (sharing && holds_shards)
		show_gpus(spank, &gpus);
	else if (sharing)
		spank_unsetenv(spank, "COLO_GPU_UUIDS");
	spank_unsetenv(spank, KEPT "BINDING");
}
