/* `stress SEED PAGES`: threads call the hooks at random, for the sanitizers to watch. It is its own
 * watcher, and a bad one: it scribbles over the page, sends nonsense and hangs up. */
#include "preload.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int double_choose(int), double_stall(int);
static atomic_bool done;
static atomic_int pages;
static unsigned seed;

static void *work(void *number)
{
	unsigned state = seed + (uintptr_t)number;
	uint64_t held[8] = { 0 };
	size_t left, total;

	while (!done) {
		uint64_t *value = &held[rand_r(&state) % 8], bytes = (uint64_t)rand_r(&state) >> rand_r(&state) % 31;
		struct allocation_properties where = { 1, 0, { 1, rand_r(&state) % 40 - 20 } };

		switch (rand_r(&state) % 200) {
		case 0: cuMemAlloc_v2(value, bytes); break;
		case 1: cuMemAllocAsync(value, -bytes, NULL); break;
		case 2: case 3: cuMemFree_v2(*value); break;
		case 4: cuMemCreate(value, bytes, &where, 0); break;
		case 5: cuMemMap(bytes % 4 * 4096, 4096, 0, *value, 0); break;
		case 6: cuMemUnmap(bytes % 4 * 4096, bytes); break;
		case 7: cuMemRelease(*value); break;
		case 8: cuMemGetInfo_v2(&left, &total); break;
		case 9: double_choose(bytes % 20); break;
		case 10: cuDevicePrimaryCtxRelease_v2(bytes % 2); break;
		case 11: cuLaunchKernelEx(0, 0, 0, 0); break;
		case 12: double_stall(bytes % 8 == 0); break;
		case 13:
			cuStreamBeginCapture_v2(0, 0);
			cuGraphLaunch((word)value, 0);
			cuStreamEndCapture(0, 0);
			break;
		case 14: cuStreamWaitEvent(0, 0, 0); break;
		case 15: cuMemcpyHtoD_v2(0, 0, bytes); break;
		case 16: cuMemPoolCreate(value, &where); break;
		case 17: cuMemAllocFromPoolAsync_ptsz(value, bytes, *value, NULL); break;
		case 18: cuMemPoolDestroy(*value); break;
		default: cuLaunchKernel((word)(bytes % 9 ? "gemm" : "nccl"), bytes % 20000, 1, 1, 1, 1, 1, 0, 0, 0, 0);
		}
	}
	return NULL;
}

static void offer(int line, const char *text, int file)
{
	union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = { 0 };
	struct iovec part = { (char *)text, strlen(text) };
	struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof(control) };

	control.header = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA(&control.header), &file, sizeof(file));
	sendmsg(line, &message, MSG_NOSIGNAL);
}

/* The first page is sound, and so is every third. Its last scribble stays when it hangs up. */
static void *watch(void *listener)
{
	static const char *const nonsense[] = { "slot 128", "slot 99999999999999999999", "slot -1", "s", "slot 5" };
	unsigned state = seed;

	for (; !done; pages++) {
		int line = accept((intptr_t)listener, NULL, NULL), file = memfd_create("page", MFD_ALLOW_SEALING);
		bool sound = pages % 3 == 0;
		int fault = rand_r(&state) % 7, own = rand_r(&state) % SLOTS;
		struct page *shared;
		char text[64];

		if (ftruncate(file, sound || fault != 5 ? sizeof(*shared) : 100))
			abort();
		if (sound || fault != 4)
			fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK);
		shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
		for (int i = 0; sound && i < 2; i++)
			memset(shared->uuids[(own + i) % GPUS], 0x11 * (i + 1), 16);
		snprintf(text, sizeof(text), "slot %d", own);
		offer(line, sound || fault > 4 ? text : nonsense[fault], file);
		for (int round = 0; sound && round < 500; round++) {
			for (int i = 0; i < 200; i++) {
				size_t start = i % 2 ? offsetof(struct page, slots[own]) : 0;
				size_t bytes = i % 2 ? sizeof(struct slot) : i % 4 ? sizeof(*shared) : offsetof(struct page, uuids);
				_Atomic uint32_t *word = (void *)((char *)shared + start + rand_r(&state) % bytes / 4 * 4);

				*word = rand_r(&state) % 2 ? 2u * rand_r(&state) >> rand_r(&state) % 32 : 0;
			}
			shared->slots[own].gate = round > 495 ? 1 + pages : 0;
			while (recv(line, text, sizeof(text), MSG_DONTWAIT) > 0)
				;
			usleep(1000);
		}
		close(line);
		close(file);
	}
	return NULL;
}

int main(int count, char **arguments)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	pthread_t workers[4], watcher;

	seed = atoi(arguments[1]);
	snprintf(address.sun_path, sizeof(address.sun_path), "%s", getenv("COLO_PRELOAD_SOCKET"));
	if (count != 3 || bind(listener, (void *)&address, sizeof(address)) || listen(listener, 8))
		return 2;
	pthread_create(&watcher, NULL, watch, (void *)(intptr_t)listener);
	pthread_detach(watcher);
	cuInit(0);
	for (uintptr_t i = 0; i < 4; i++)
		pthread_create(&workers[i], NULL, work, (void *)i);
	while (pages < atoi(arguments[2]))
		usleep(10000);
	done = true;
	for (int i = 0; i < 4; i++)
		pthread_join(workers[i], NULL);
	return 0;
}
