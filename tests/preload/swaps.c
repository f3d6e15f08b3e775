/* Threads on two GPUs that allocate, compute, check and free until stdin closes, while a test swaps
 * their memory. Each knows what every word should be. `swaps SEED` fails at the first difference. */
#include "preload.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define THREADS 3
#define WORDS 4

int cuCtxSetCurrent(void *), cuModuleLoadData(void **, const char *), cuModuleGetFunction(void **, void *, const char *);

static atomic_bool done;
static void *contexts[2], *stir, *checksum;

#define MUST(call) do { if (call) { fprintf(stderr, "line %d: %s\n", __LINE__, #call); _exit(1); } } while (0)

struct buffer { uint64_t address, stride; uint32_t each; };

static void launch(void *kernel, struct buffer *buffer, uint64_t last)
{
	void *arguments[] = { &buffer->address, &(uint64_t){ WORDS }, &buffer->stride, &last };

	MUST(cuLaunchKernel((word)kernel, 1, 1, 1, 1, 1, 1, 0, 0, (word)arguments, 0));
}

static void check(struct buffer *buffer, uint64_t sum)
{
	uint32_t found;

	MUST(cuMemsetD32_v2(sum, 0, 1));
	launch(checksum, buffer, sum);
	MUST(cuMemcpyDtoH_v2((word)&found, sum, 4));
	MUST(found != WORDS * buffer->each);
}

static void *work(void *first_seed)
{
	unsigned seed = (uintptr_t)first_seed;
	struct buffer buffers[2] = { 0 };
	uint64_t sum;

	MUST(cuCtxSetCurrent(contexts[seed % 2]) || cuMemAlloc_v2(&sum, 4));
	while (!done) {
		struct buffer *buffer = &buffers[rand_r(&seed) % 2];
		uint32_t value = rand_r(&seed);

		if (!buffer->address) {
			size_t bytes = (2 + value % 4) << 20;

			*buffer = (struct buffer){ .stride = bytes / 4 / WORDS };
			MUST(cuMemAlloc_v2(&buffer->address, bytes));
		} else if (value % 4) {
			launch(stir, buffer, value);
			buffer->each = 31 * buffer->each + value;
		} else if (check(buffer, sum), value % 256 == 0) {
			launch(stir, buffer, value); /* the free must wait for it */
			MUST(cuMemFree_v2(buffer->address));
			buffer->address = 0;
		}
		usleep(value % 500);
	}
	for (struct buffer *buffer = buffers; buffer < buffers + 2; buffer++)
		if (buffer->address)
			check(buffer, sum);
	return NULL;
}

int main(int count, char **arguments)
{
	pthread_t threads[THREADS];
	void *module;

	MUST(count != 2 || cuInit(0) || cuDevicePrimaryCtxRetain(&contexts[0], 0) || cuDevicePrimaryCtxRetain(&contexts[1], 1));
	MUST(cuModuleLoadData(&module, "") || cuModuleGetFunction(&stir, module, "stir") || cuModuleGetFunction(&checksum, module, "checksum"));
	for (uintptr_t i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, work, (void *)(THREADS * atoi(arguments[1]) + i));
	getchar();
	done = true;
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
}
