/*
 * When a step's last task has exited, slurmstepd kills whatever is left of it. An MPS client that
 * dies with kernels queued can fail its neighbours, so the watcher gets to end such clients first.
 */
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "colo.h"

#define PATIENCE_S 10 /* far below UnkillableStepTimeout, which would drain the node */

static bool last_task(spank_t spank)
{
	static uint32_t exited;
	uint32_t tasks = 1;

	spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
	return ++exited == tasks;
}

/* Only a job that uses MPS has this file. */
static bool find_watcher(struct sockaddr_un *address)
{
	FILE *file = step_open("hook", "re");
	bool found = file && fgets(address->sun_path, sizeof(address->sun_path), file);

	if (file)
		fclose(file);
	return found;
}

void ending_task_exit(spank_t spank)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	struct timeval patience = { .tv_sec = PATIENCE_S };
	uint32_t job_id = 0;
	char line[64];
	int fd, length;

	if (!last_task(spank) || !find_watcher(&address))
		return;
	if ((fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) < 0)
		return;
	spank_get_item(spank, S_JOB_ID, &job_id);
	length = snprintf(line, sizeof(line), "%u %d %s\n", job_id, (int)getpid(),
			  step_is_batch() ? "batch" : "step");
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	if (connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0 &&
	    send(fd, line, length, MSG_NOSIGNAL) == length)
		recv(fd, line, 1, 0); /* it hangs up when it is done */
	close(fd);
}
