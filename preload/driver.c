/* Finding the driver's own functions. */
#include "preload.h"

#include <dlfcn.h>

FIRST_VERSION(dladdr);
FIRST_VERSION(dlopen);
FIRST_VERSION(dlclose);
FIRST_VERSION(dlvsym);
FIRST_VERSION(dlerror);
#pragma weak dlvsym /* musl has none, and must still be able to load us */

#define NAME(name, ...) #name,
const char *const function_names[] = { HOOKED(NAME) CALLED(NAME) };
void *_Atomic driver_functions[FUNCTIONS];
atomic_bool driver_found;

PLAIN dlsym_t *libc_dlsym(void)
{
	static dlsym_t *volatile found; /* every thread would store the same */

	if (!found && dlvsym)
		found = dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
	return found;
}

bool driver_find(bool may_load)
{
	void *driver;

	if (driver_found)
		return true;
	if (!libc_dlsym() || !(driver = dlopen("libcuda.so.1", RTLD_LAZY | (may_load ? 0 : RTLD_NOLOAD))))
		return false;
	for (int i = 0; i < FUNCTIONS; i++)
		driver_functions[i] = libc_dlsym()(driver, function_names[i]);
	dlerror(); /* an older driver lacks some, which is not the program's error */
	return driver_found = true;
}

void *function_near(void *caller, const char *name)
{
	void *library, *function;
	Dl_info found;

	if (!libc_dlsym() || !dladdr(caller, &found) || !(library = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD)))
		return NULL;
	function = libc_dlsym()(library, name);
	dlclose(library);
	return function;
}
