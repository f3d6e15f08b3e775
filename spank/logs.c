/* A batch job's logs, which keep_logs in etc/colo_cli.lua has had Slurm open for appending. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "colo.h"

static bool has(spank_t spank, const char *name)
{
	char value[32];

	return spank_getenv(spank, name, value, sizeof(value)) == ESPANK_SUCCESS;
}

/* JobFileAppend, as slurmstepd has read it. In doubt, nothing is emptied. */
static bool site_appends(void)
{
	const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");

	return !conf || conf->job_file_append;
}

/* Empties them as Slurm would have, unless they hold an earlier run of a shared job. */
void logs_begin(spank_t spank)
{
	if (!step_is_batch() || !has(spank, KEPT "FRESH_LOGS"))
		return;
	spank_unsetenv(spank, KEPT "FRESH_LOGS");
	spank_unsetenv(spank, "SLURM_OPEN_MODE"); /* or the steps' own files would be appended to */
	if (site_appends() || (has(spank, "SLURM_RESTART_COUNT") && has(spank, "SLURM_SHARDS_ON_NODE")))
		return;
	for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
		if (ftruncate(fd, 0) != 0 && errno != EINVAL) /* such as /dev/null */
			slurm_error("colo: cannot empty the job's log: %m");
}
