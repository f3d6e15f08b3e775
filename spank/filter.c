/*
 * In sbatch, salloc and srun: what etc/colo_cli.lua needs and Lua cannot do, which is to set
 * variables. The filter runs between filter_begin and filter_end, and writes NAME=VALUE lines to
 * a file in memory. A name in lower case is for job_submit, and one in upper case for the tasks.
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <slurm/slurm.h>

#include "colo.h"

/* srun reads these as a request for GPUs, and Slurm refuses that in a job that holds shards. */
const char *const request_variables[] = {
	"GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "GPUS_PER_SOCKET", "GPU_BIND", "GPU_FREQ",
	"TRES_PER_TASK", "TRES_BIND", "CPUS_PER_GPU", "MEM_PER_GPU", "NTASKS_PER_GPU",
	"NTASKS_PER_TRES", NULL,
};

static const char *const notes[] = { "COLO_model", "COLO_deadline", "COLO_reserved", "COLO_whole",
	"COLO_signal", "COLO_default", "COLO_gpus", "COLO_bound", "COLO_untyped", NULL };

static int notes_fd = -1;
static bool offers_default; /* the job may share though its user did not ask */

/*
 * Slurm gives a filter no way to remove an option, and srun's step must lose its --gres in order to
 * inherit several GPUs' shards. srun exports these two. If it ever stops, such a job runs unshared.
 */
static bool (*reset_option)(void *options, const char *name);
static void *srun_options;

void filter_begin(void)
{
	char number[16];

	notes_fd = memfd_create("colo", MFD_CLOEXEC);
	snprintf(number, sizeof(number), "%d", notes_fd);
	setenv("COLO_FILTER_FD", number, 1);
	*(void **)&reset_option = dlsym(RTLD_DEFAULT, "slurm_option_reset");
	srun_options = dlsym(RTLD_DEFAULT, "opt");
	if (reset_option && srun_options)
		setenv("COLO_FILTER_DROPS_GRES", "1", 1);
}

/* On a node its variables tell. In salloc's shell only slurmctld can. */
static bool job_holds_shards(void)
{
	const char *id = getenv("SLURM_JOB_ID"), *gres;
	job_info_msg_t *found;
	bool holds = false;

	if (!id || getenv("SLURM_SHARDS_ON_NODE") || getenv("SLURM_JOB_GPUS"))
		return id && getenv("SLURM_SHARDS_ON_NODE");
	if (slurm_load_job(&found, atol(id), SHOW_ALL) != SLURM_SUCCESS)
		return false;
	for (uint32_t i = 0; i < found->record_count; i++)
		if (found->job_array[i].job_id == atol(id) && (gres = found->job_array[i].tres_per_node))
			holds = strstr(gres, "shard");
	slurm_free_job_info_msg(found);
	return holds;
}

/* The filter reads the request under the new names, and the tasks get the old ones back. */
void filter_hide_request(void)
{
	const char *value;
	char name[64], kept[64];
	bool asked = false;

	if (getenv("SLURM_JOB_ID") && getenv("SLURM_MEM_PER_GPU"))
		unsetenv("SLURM_MEM_PER_NODE"); /* job_submit's sum, which is not for each step */
	for (const char *const *each = request_variables; *each; each++) {
		snprintf(name, sizeof(name), "SLURM_%s", *each);
		snprintf(kept, sizeof(kept), KEPT "%s", *each);
		if ((value = getenv(name)) && (strncmp(*each, "TRES", 4) != 0 || strstr(value, "gpu"))) {
			if (!asked && !job_holds_shards())
				return;
			asked = true;
			setenv(kept, value, 1);
			unsetenv(name);
		}
	}
}

bool filter_offers_default(void) { return offers_default; }

void filter_end(spank_t spank)
{
	FILE *file = notes_fd < 0 ? NULL : fdopen(notes_fd, "r");
	char *line = NULL, *value, name[64];
	size_t size = 0;

	notes_fd = -1; /* a heterogeneous job comes here once for each of its parts */
	unsetenv("COLO_FILTER_FD");
	unsetenv("COLO_FILTER_DROPS_GRES");
	for (const char *const *each = notes; *each; each++)
		spank_job_control_unsetenv(spank, *each); /* srun inherits a calling job's */
	if (!file)
		return;
	while (getline(&line, &size, file) > 0 && (value = strchr(line, '='))) {
		*value++ = '\0';
		value[strcspn(value, "\n")] = '\0';
		snprintf(name, sizeof(name), "%s%s", islower(line[0]) ? "COLO_" : KEPT, line);
		if (strcmp(line, "gpus") == 0 && reset_option && srun_options)
			reset_option(srun_options, "gres");
		offers_default |= strcmp(line, "default") == 0;
		if (strcmp(line, "FRESH_LOGS") == 0)
			unsetenv("SLURM_RESTART_COUNT"); /* a calling job's would mislead logs.c */
		if (islower(line[0]))
			spank_job_control_setenv(spank, name, value, 1);
		else
			setenv(name, value, 1);
	}
	free(line);
	fclose(file);
}
