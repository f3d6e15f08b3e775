/*
 * Holds a step open at its last task's exit, until the watcher has had its say. Slurm still counts
 * the job as running, so the watcher can requeue it before any dependant sees it end. It also ends
 * the MPS clients that the step has left, which slurmstepd is about to kill.
 */
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "colo.h"

#define PATIENCE_S 30 /* far below KillWait plus UnkillableStepTimeout, which would drain the node */

static bool last_task(spank_t spank)
{
	static uint32_t exited;
	uint32_t tasks = 1;

	spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
	return ++exited == tasks;
}

/* Only a --colo job has this file. */
static bool find_watcher(struct sockaddr_un *address)
{
	FILE *file = step_open("hook", "re");
	bool found = file && fgets(address->sun_path, sizeof(address->sun_path), file);

	if (file)
		fclose(file);
	return found;
}

static bool exposed(void)
{
	FILE *file = step_is_batch() ? step_open("exposed", "re") : NULL;

	if (file)
		fclose(file);
	return file != NULL;
}

/* False if no watcher has seen it through. */
static bool tell(const struct sockaddr_un *address, const char *line, time_t wait_s)
{
	struct timeval patience = { .tv_sec = wait_s };
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	char answer;
	bool told;

	if (fd < 0)
		return false;
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	told = connect(fd, (const struct sockaddr *)address, sizeof(*address)) == 0 &&
	       send(fd, line, strlen(line), MSG_NOSIGNAL) > 0 && recv(fd, &answer, 1, 0) == 1;
	close(fd);
	return told;
}

static time_t now_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec;
}

void ending_task_exit(spank_t spank)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	time_t until_s = now_s() + PATIENCE_S, left_s;
	uint32_t job_id = 0;
	int status = 0;
	char line[64];

	if (!last_task(spank) || !find_watcher(&address))
		return;
	spank_get_item(spank, S_JOB_ID, &job_id);
	spank_get_item(spank, S_TASK_EXIT_STATUS, &status);
	snprintf(line, sizeof(line), "%u %d %s %d\n", job_id, (int)getpid(),
		 step_is_batch() ? "batch" : "step", status);
	while ((left_s = until_s - now_s()) > 0 && !tell(&address, line, left_s) && exposed())
		usleep(250000);
}
