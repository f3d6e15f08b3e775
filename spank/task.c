/* A task's environment: what the watcher wrote for its job, narrowed to the task's own GPUs. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "colo.h"

#define MAX_GPUS 64

/* They describe the GPU request that job_submit removed, and would make srun ask for it again. */
static const char *const stale_variables[] = {
	"SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET",
	"SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURM_CPUS_PER_GPU", "SLURM_MEM_PER_GPU",
	"SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND", "SLURM_GPU_FREQ", NULL,
};

/* Set for a --colo job, and copied by sbatch into any job that it submits. */
static const char *const our_variables[] = {
	"COLO_SOCKET", "COLO_MEM_MIB", "COLO_GPUS_PER_TASK", "CUDA_MPS_PIPE_DIRECTORY",
	"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", NULL,
};

static char step_gpus[MAX_GPUS * 4]; /* those of the job's that Slurm gave to this step */

/* Empty if it is unset. Good until the next call. */
static const char *variable(spank_t spank, const char *name)
{
	static char value[PATH_MAX];

	return spank_getenv(spank, name, value, sizeof(value)) == ESPANK_SUCCESS ? value : "";
}

static void unset(spank_t spank, const char *const *names)
{
	for (; *names; names++)
		spank_unsetenv(spank, *names);
}

static bool lists(const char *list, int number)
{
	for (char *end; *list; list = *end ? end + 1 : end)
		if (strtol(list, &end, 10) == number)
			return true;
	return false;
}

/* Slurm binds no task to a GPU once a job holds shards, so we do. `per_task` 0: each sees all. */
static void show_gpus(spank_t spank, char uuids[][64], int count, int per_task)
{
	char visible[MAX_GPUS * 64] = "";
	uint32_t tasks = 1;
	int task = 0, first = 0, shown = count;

	spank_get_item(spank, S_TASK_ID, &task);
	spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
	if (per_task > 0 && per_task < count && !step_is_batch()) {
		first = (int)tasks > count ? task * count / (int)tasks : task * per_task;
		shown = per_task;
	}
	for (int i = 0; i < shown; i++)
		strcat(strcat(visible, i ? "," : ""), uuids[(first + i) % count]);
	if (count)
		spank_setenv(spank, "CUDA_VISIBLE_DEVICES", visible, 1);
}

static void apply(spank_t spank, FILE *file, int per_task)
{
	char line[PATH_MAX], uuids[MAX_GPUS][64], *value;
	int gpus = 0, number;

	while (fgets(line, sizeof(line), file)) {
		line[strcspn(line, "\n")] = '\0';
		if (line[0] == '>') {
			if (step_speaks(spank))
				dprintf(STDERR_FILENO, "colo: %s\n", line + 1);
		} else if (gpus < MAX_GPUS && sscanf(line, "gpu %d %63s", &number, uuids[gpus]) == 2) {
			gpus += !step_gpus[0] || lists(step_gpus, number);
		} else if ((value = strchr(line, '='))) {
			*value++ = '\0';
			spank_setenv(spank, line, value, 1);
		}
	}
	if (!per_task)
		per_task = atoi(variable(spank, "COLO_GPUS_PER_TASK"));
	show_gpus(spank, uuids, gpus, per_task);
}

/* Under a GPU binding, Slurm has cleared this variable by the time of task_prepare. */
void task_note_gpus(spank_t spank)
{
	if (!step_is_batch())
		spank_getenv(spank, "SLURM_STEP_GPUS", step_gpus, sizeof(step_gpus));
}

void task_prepare(spank_t spank)
{
	FILE *file = step_open("task", "re");
	int per_task = atoi(variable(spank, "COLO_STEP_GPUS_PER_TASK")); /* from colo_cli.lua */

	if (*variable(spank, "COLO_SOCKET"))
		unset(spank, our_variables);
	if (!file && !(options_colo() && *variable(spank, "SLURM_SHARDS_ON_NODE")))
		return; /* not sharing: leave the job as it is */
	unset(spank, stale_variables);
	spank_unsetenv(spank, "COLO_STEP_GPUS_PER_TASK");
	if (file) {
		apply(spank, file, per_task);
		fclose(file);
	} else if (step_speaks(spank)) {
		dprintf(STDERR_FILENO, "colo: this node's watcher did not answer, so the job runs "
				       "without MPS limits or SLO control; tell your admin\n");
	}
}
