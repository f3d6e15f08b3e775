/* Getting between a program and the driver.
 *
 * A program that is linked with libcuda binds to our hooks, since we are loaded first. The CUDA
 * runtime, and nearly everything else, asks dlsym and cuGetProcAddress instead. We let the real ones
 * answer, and swap the answer only if it is the address of a function that we hook. So a function
 * that a newer driver adds, or a new version of an old one, reaches the program untouched.
 */
#include "preload.h"

#include <dlfcn.h>
#include <string.h>

#define ADDRESS(name, ...) name,
static void *const hooks[] = { HOOKED(ADDRESS) };
#define HOOKS (int)(sizeof(hooks) / sizeof(*hooks))

static void *swapped(void *address)
{
	for (int i = 0; address && i < HOOKS; i++)
		if (address == driver_functions[i])
			return hooks[i];
	return address;
}

PLAIN static bool is_hooked(const char *name)
{
	for (int i = 0; name && name[0] == 'c' && name[1] == 'u' && i < HOOKS; i++)
		if (strcmp(name, function_names[i]) == 0)
			return true;
	return false;
}

__attribute__((noinline)) static void *look_up_hooked(void *handle, const char *name)
{
	void *address;

	driver_find(false); /* a program that only looks may not want it */
	address = libc_dlsym()(handle, name);
	/* A program that looks everywhere for a function must not find ours if the driver has none. */
	for (int i = 0; i < HOOKS; i++)
		if (address == hooks[i] && !driver_functions[i])
			return libc_dlsym()(RTLD_NEXT, name);
	return swapped(address);
}

/* dlsym searches from its caller, whom it knows by the return address. So we must jump to it, and
 * not call it, whatever the level of optimization. */
#if __has_attribute(musttail)
#define JUMPS
#define JUMP __attribute__((musttail)) return
#else
#define JUMPS __attribute__((optimize("O2", "optimize-sibling-calls")))
#define JUMP return
#endif

/* Neither version is the default one. That hides both from musl, whose dlsym we could not find. */
#define DLSYM(function, version) \
	__asm__(".symver " #function ",dlsym@" version); \
	PLAIN JUMPS void *function(void *handle, const char *name) \
	{ \
		if (handle != RTLD_NEXT && is_hooked(name)) \
			return look_up_hooked(handle, name); \
		JUMP libc_dlsym()(handle, name); \
	}
DLSYM(hooked_dlsym_first, FIRST_GLIBC)
DLSYM(hooked_dlsym_today, "GLIBC_2.34")

static int with_hook(int result, void **address)
{
	if (result == SUCCESS && address)
		*address = swapped(*address);
	return result;
}

int cuGetProcAddress(const char *name, void **address, int version, uint64_t flags)
{
	return with_hook(DRIVER(cuGetProcAddress, name, address, version, flags), address);
}

int cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags, void *status)
{
	return with_hook(DRIVER(cuGetProcAddress_v2, name, address, version, flags, status), address);
}

/* Otherwise a program built with AddressSanitizer refuses to start behind any preloaded library. */
PLAIN const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
