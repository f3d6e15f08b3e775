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

#include "colo.h"

/* srun reads these as a request for GPUs, and Slurm refuses that in a job that holds shards. */
const char *const request_variables[] = {
	"GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "GPUS_PER_SOCKET", "GPU_BIND", "GPU_FREQ",
	"TRES_PER_TASK", "TRES_BIND", "CPUS_PER_GPU", "MEM_PER_GPU", "NTASKS_PER_GPU",
	"NTASKS_PER_TRES", NULL,
};

static const char *const notes[] = { "COLO_model", "COLO_deadline", "COLO_reserved", "COLO_whole",
	"COLO_signal", "COLO_default", "COLO_gpus", "COLO_bound", NULL };

static int notes_fd = -1;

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

/* The filter reads the request under the new names, and the tasks get the old ones back. */
void filter_hide_request(const char *pool)
{
	const char *partition = getenv("SLURM_JOB_PARTITION"), *value;
	char name[64], kept[64];

	if (!getenv("SLURM_JOB_ID") || !partition || strcmp(partition, pool) != 0)
		return;
	if (getenv("SLURM_MEM_PER_GPU"))
		unsetenv("SLURM_MEM_PER_NODE"); /* job_submit's sum, which is not for each step */
	for (const char *const *each = request_variables; *each; each++) {
		snprintf(name, sizeof(name), "SLURM_%s", *each);
		snprintf(kept, sizeof(kept), KEPT "%s", *each);
		if ((value = getenv(name)) && (strncmp(*each, "TRES", 4) != 0 || strstr(value, "gpu"))) {
			setenv(kept, value, 1);
			unsetenv(name);
		}
	}
}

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
