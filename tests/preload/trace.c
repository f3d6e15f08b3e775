/* With -finstrument-functions: names each exported function of a library that is entered. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

__attribute__((no_instrument_function, visibility("hidden"))) void __cyg_profile_func_enter(void *function, void *caller)
{
	Dl_info found;

	if (caller && dladdr(function, &found) && found.dli_saddr == function)
		dprintf(2, "entered %s\n", found.dli_sname);
}
