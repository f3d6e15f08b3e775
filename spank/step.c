/*
 * In slurmstepd. The plugin and the watcher meet in the job's folder, which the prolog makes and
 * only root can write (watcher/jobdir.py lists its files). A job without a GPU has none.
 */
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "colo.h"

#define BATCH_STEP 0xfffffffb /* SLURM_BATCH_SCRIPT; the steps that srun starts count from 0 */
#define FIRST_SPECIAL_STEP 0xfffffff0

/* They describe the GPU request that job_submit removed, and would make srun ask for it again. */
static const char *const stale_variables[] = {
	"SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET",
	"SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURM_CPUS_PER_GPU", "SLURM_MEM_PER_GPU",
	"SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND", "SLURM_GPU_FREQ", NULL,
};

/* Set for a --colo job, and copied by sbatch into any job that it submits. */
static const char *const our_variables[] = {
	"COLO_SOCKET", "COLO_MEM_MIB", "CUDA_MPS_PIPE_DIRECTORY",
	"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", NULL,
};

static char job_dir[PATH_MAX];
static uint32_t step_id;
static bool speaks; /* of a job's steps, only the first writes our lines to its log */

static FILE *open_file(const char *name, const char *mode)
{
	char path[PATH_MAX + 32];

	snprintf(path, sizeof(path), "%s/%s", job_dir, name);
	return job_dir[0] ? fopen(path, mode) : NULL;
}

static void find_job_dir(spank_t spank, const char *run_dir)
{
	char pattern[PATH_MAX];
	uint32_t job_id;
	glob_t found;

	if (spank_get_item(spank, S_JOB_ID, &job_id) != ESPANK_SUCCESS)
		return;
	/* SPANK cannot name the node, and the environment is still the user's. */
	snprintf(pattern, sizeof(pattern), "%s/*/jobs/%u", run_dir, job_id);
	if (glob(pattern, 0, NULL, &found) == 0) {
		snprintf(job_dir, sizeof(job_dir), "%s", found.gl_pathv[0]);
		globfree(&found);
	}
}

/* Slurm 24.11 shows nobody a job's arguments, and the history is keyed by them. */
static void save_arguments(spank_t spank, FILE *file)
{
	char **argv;
	int argc;

	if (spank_get_item(spank, S_JOB_ARGV, &argc, &argv) == ESPANK_SUCCESS)
		for (int i = 1; i < argc; i++)
			fprintf(file, "%s%s", i > 1 ? " " : "", argv[i]);
	fclose(file);
}

void step_begin(spank_t spank, const char *run_dir)
{
	char name[32];
	FILE *file;

	find_job_dir(spank, run_dir);
	spank_get_item(spank, S_JOB_STEPID, &step_id);
	snprintf(name, sizeof(name), "step-%d", (int)getpid());
	if ((file = open_file(name, "we")))
		fclose(file);
	if (step_id != BATCH_STEP && step_id >= FIRST_SPECIAL_STEP)
		return;
	if ((file = open_file("arguments", "wxe"))) {
		speaks = true;
		save_arguments(spank, file);
	}
}

static bool first_task(spank_t spank)
{
	int task = 0;

	spank_get_item(spank, S_TASK_ID, &task);
	return task == 0;
}

static bool has_variable(spank_t spank, const char *name)
{
	char value[PATH_MAX];

	return spank_getenv(spank, name, value, sizeof(value)) == ESPANK_SUCCESS;
}

static void unset(spank_t spank, const char *const *names)
{
	for (; *names; names++)
		spank_unsetenv(spank, *names);
}

void step_prepare_task(spank_t spank)
{
	FILE *file = open_file("task", "re");
	char line[PATH_MAX], *value;

	if (has_variable(spank, "COLO_SOCKET"))
		unset(spank, our_variables);
	if (!file && !(options_colo() && has_variable(spank, "SLURM_SHARDS_ON_NODE")))
		return; /* not sharing: leave the job as it is */
	unset(spank, stale_variables);
	if (!file) {
		if (first_task(spank))
			dprintf(STDERR_FILENO, "colo: this node's watcher did not answer, so the job runs "
					       "without MPS limits or SLO control; tell your admin\n");
		return;
	}
	while (fgets(line, sizeof(line), file)) {
		line[strcspn(line, "\n")] = '\0';
		if (line[0] == '>') {
			if (speaks && first_task(spank))
				dprintf(STDERR_FILENO, "colo: %s\n", line + 1);
		} else if ((value = strchr(line, '='))) {
			*value++ = '\0';
			spank_setenv(spank, line, value, 1);
		}
	}
	fclose(file);
}

void step_end(spank_t spank)
{
	FILE *file = speaks && first_task(spank) ? open_file("summary", "re") : NULL;
	char line[1024];

	if (!file)
		return;
	if (fgets(line, sizeof(line), file))
		slurm_spank_log("colo: %s", line);
	fclose(file);
}
