/*
 * Preloaded into the sandbox's Slurm. Slurm listens on every address, or on the one that the host's
 * name resolves to, which is often not loopback. With this name it is.
 */
#include <stdio.h>
#include <unistd.h>

int gethostname(char *name, size_t size)
{
	snprintf(name, size, "localhost");
	return 0;
}
