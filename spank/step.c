/*
 * In slurmstepd. The plugin and the watcher meet in the job's folder, which the prolog makes and
 * only root can write (watcher/jobs/jobdir.py lists its files). A job without a GPU has none.
 */
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "colo.h"

#define BATCH_STEP 0xfffffffb /* SLURM_BATCH_SCRIPT; the steps that srun starts count from 0 */
#define FIRST_SPECIAL_STEP 0xfffffff0

static char job_dir[PATH_MAX];
static char turns_path[PATH_MAX + 32];
static FILE *script_file; /* opened as root, for the script's own process to fill in */
static uint32_t step_id;
static bool first_step; /* of a job's steps, only the first writes our lines to its log */

FILE *step_open(const char *name, const char *mode)
{
	char path[PATH_MAX + 32];

	snprintf(path, sizeof(path), "%s/%s", job_dir, name);
	return job_dir[0] ? fopen(path, mode) : NULL;
}

/* Before anything is written. Names and arguments are not for other users to read. */
static FILE *keep_private(FILE *file)
{
	if (file && fchmod(fileno(file), 0600) != 0) {
		fclose(file);
		return NULL;
	}
	return file;
}

static void find_job_dir(spank_t spank, const char *run_dir)
{
	const char *node = getenv("COLO_NODE");
	char pattern[PATH_MAX];
	uint32_t job_id;
	glob_t found;

	if (spank_get_item(spank, S_JOB_ID, &job_id) != ESPANK_SUCCESS)
		return;
	/* SPANK cannot name the node. Where a host runs several, each slurmd is given its name. */
	snprintf(pattern, sizeof(pattern), "%s/%s/jobs/%u", run_dir, node ? node : "*", job_id);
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

/* Its start time tells this process from a later one with the same pid. */
static void save_identity(FILE *file)
{
	FILE *status = fopen("/proc/self/stat", "re");
	char line[2048];

	if (status) {
		if (fgets(line, sizeof(line), status))
			fputs(line, file);
		fclose(status);
	}
	fclose(file);
}

/* The job's steps write here, to agree on who takes which GPUs (take_turn in colo_cli.lua). */
static void make_turns(spank_t spank)
{
	FILE *file = step_open("turns", "wxe");
	uid_t uid;

	if (!file)
		return;
	if (spank_get_item(spank, S_JOB_UID, &uid) == ESPANK_SUCCESS && fchown(fileno(file), uid, -1) == 0)
		snprintf(turns_path, sizeof(turns_path), "%s/turns", job_dir);
	fclose(file);
}

const char *step_turns(void) { return turns_path[0] ? turns_path : NULL; }

void step_begin(spank_t spank, const char *run_dir)
{
	char name[32];
	FILE *file;

	find_job_dir(spank, run_dir);
	spank_get_item(spank, S_JOB_STEPID, &step_id);
	snprintf(name, sizeof(name), "step-%d", (int)getpid());
	if ((file = step_open(name, "we")))
		save_identity(file);
	if (step_id != BATCH_STEP && step_id >= FIRST_SPECIAL_STEP)
		return;
	if (SLURM_VERSION_MAJOR(SLURM_VERSION_NUMBER) < 23 && step_is_batch() && (file = step_open("task", "re"))) {
		fclose(file);
		make_turns(spank);
	}
	if (step_is_batch())
		script_file = keep_private(step_open("script", "we"));
	if (!job_dir[0])
		first_step = step_id == 0 || step_is_batch();
	if ((file = keep_private(step_open("arguments", "wxe")))) {
		first_step = true;
		save_arguments(spank, file);
	}
}

/* In the script's process. Slurm has opened its logs by now, so no name needs expanding. */
void step_note_script(void)
{
	char link[32], path[PATH_MAX];
	struct stat status;

	if (!script_file)
		return;
	fprintf(script_file, "%d%c", (int)getpid(), '\0');
	for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
		ssize_t length;

		snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
		length = readlink(link, path, sizeof(path));
		if (length > 0 && fstat(fd, &status) == 0)
			fprintf(script_file, "%lld%c%.*s%c", (long long)status.st_size, '\0', (int)length, path, '\0');
	}
	fclose(script_file);
}

bool step_is_batch(void) { return step_id == BATCH_STEP; }

bool step_speaks(spank_t spank)
{
	int task = 0;

	spank_get_item(spank, S_TASK_ID, &task);
	return task == 0 && first_step;
}

void step_end(spank_t spank)
{
	FILE *file = step_speaks(spank) ? step_open("summary", "re") : NULL;
	char line[1024];

	if (!file)
		return;
	if (fgets(line, sizeof(line), file))
		slurm_spank_log("colo: %s", line);
	fclose(file);
}
