/* MPS clients must see their server's /dev/shm. job_container/tmpfs gives a job one of its own. */
#include <sys/stat.h>

#include "colo.h"

/* Which of the watcher's two environments suits this task. Call it in the task's own process. */
const char *shm_task_file(void)
{
	FILE *file = step_open("shm", "re");
	unsigned long long device, inode;
	struct stat mine;
	bool differs;

	if (!file)
		return "task";
	differs = fscanf(file, "%llu %llu", &device, &inode) == 2 && stat("/dev/shm", &mine) == 0 &&
		  (mine.st_dev != device || mine.st_ino != inode);
	fclose(file);
	return differs ? "task-without-mps" : "task";
}
