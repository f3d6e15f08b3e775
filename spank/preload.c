/* Our library in a task's LD_PRELOAD, beside whatever the user has put there. */
#include <limits.h>
#include <string.h>

#include "colo.h"

#define MAX_LIST 16384

/* Takes out the library that COLO_PRELOAD names, which a job inherits from one that submits it. */
void preload_remove(spank_t spank)
{
	char ours[PATH_MAX], list[MAX_LIST], kept[MAX_LIST] = "", *rest;

	if (spank_getenv(spank, "COLO_PRELOAD", ours, sizeof(ours)) != ESPANK_SUCCESS ||
	    spank_getenv(spank, "LD_PRELOAD", list, sizeof(list)) != ESPANK_SUCCESS)
		return;
	for (char *each = strtok_r(list, ": ", &rest); each; each = strtok_r(NULL, ": ", &rest))
		if (strcmp(each, ours) != 0)
			strcat(strcat(kept, *kept ? ":" : ""), each);
	if (*kept)
		spank_setenv(spank, "LD_PRELOAD", kept, 1);
	else
		spank_unsetenv(spank, "LD_PRELOAD");
}

/* Last, so that a library of the user's that wraps CUDA's calls finds ours as the next. */
void preload_add(spank_t spank)
{
	char ours[PATH_MAX], list[MAX_LIST + PATH_MAX] = "";

	if (spank_getenv(spank, "COLO_PRELOAD", ours, sizeof(ours)) == ESPANK_SUCCESS &&
	    spank_getenv(spank, "LD_PRELOAD", list, MAX_LIST) != ESPANK_NOSPACE)
		spank_setenv(spank, "LD_PRELOAD", strcat(strcat(list, *list ? ":" : ""), ours), 1);
}
