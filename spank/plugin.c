/* Routes each SPANK hook by its context. On a node, no hook ever fails: that could drain it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "colo.h"

SPANK_PLUGIN(colo, 1)

/* A pipe from the sbatch wrapper, which reads a byte from it to learn that this is a --colo job. */
static int wrapper_fd = -1;

static void find_wrapper(void)
{
	const char *text = getenv("COLO_WRAPPER_FD");
	struct stat status;

	if (text && fstat(atoi(text), &status) == 0 && S_ISFIFO(status.st_mode))
		wrapper_fd = atoi(text);
	unsetenv("COLO_WRAPPER_FD"); /* before sbatch copies its environment into the job */
}

/* Launchers take any text on stderr for a failure, so notices are only for people. */
static bool has_reader(void) { return isatty(STDERR_FILENO) || getenv("COLO_NOTICES"); }

/* What follows `key` in one of the plugin's arguments in plugstack.conf. */
static const char *argument(int argc, char **argv, const char *key, const char *otherwise)
{
	for (int i = 0; i < argc; i++)
		if (strncmp(argv[i], key, strlen(key)) == 0)
			return argv[i] + strlen(key);
	return otherwise;
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	switch (spank_context()) {
	case S_CTX_ALLOCATOR:
		find_wrapper();
		options_forget_inherited();
		filter_begin();
		return options_register(spank);
	case S_CTX_LOCAL:
		if (!argument(argc, argv, "observe_only", NULL))
			filter_hide_request();
		filter_begin();
		return options_register(spank);
	case S_CTX_REMOTE:
		options_register(spank);
		step_begin(spank, argument(argc, argv, "run_dir=", "/run/slurm-colo"));
		return 0;
	default:
		return 0;
	}
}

int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
	if (spank_context() != S_CTX_ALLOCATOR && spank_context() != S_CTX_LOCAL)
		return 0;
	filter_end(spank);
	spank_job_control_unsetenv(spank, "COLO_reader");
	if (has_reader() && (options_colo() || filter_offers_default()))
		spank_job_control_setenv(spank, "COLO_reader", "1", 1);
	if (argument(argc, argv, "observe_only", NULL)) {
		if (options_colo() && has_reader() &&
		    (spank_context() == S_CTX_ALLOCATOR || !getenv("SLURM_JOB_ID")))
			fprintf(stderr, "colo: this site does not share GPUs yet; the job gets whole GPUs\n");
		return 0;
	}
	if (options_colo() && wrapper_fd >= 0 && write(wrapper_fd, "c", 1) == 1)
		spank_job_control_setenv(spank, "COLO_wrapper", "1", 1); /* it gives the notice */
	if (options_submit(spank) != 0)
		exit(EXIT_FAILURE); /* Slurm would submit all the same, as the plugin is "optional" */
	return 0;
}

int slurm_spank_task_init_privileged(spank_t spank, int argc, char **argv)
{
	task_note_gpus(spank);
	return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
	logs_begin(spank);
	step_note_script();
	task_prepare(spank);
	return 0;
}

int slurm_spank_task_exit(spank_t spank, int argc, char **argv)
{
	ending_task_exit(spank);
	step_end(spank);
	return 0;
}
