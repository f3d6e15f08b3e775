/* CUDA's legacy IPC refuses virtual memory, so for a region its handle holds a ticket of ours. The
 * importer shows that to a thread of the exporter, and gets a descriptor for each chunk. A region
 * that has been exported never moves again.
 */
#include "preload.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define MARK "slurm-colo IPC 1"
#define ANSWER_S 120

struct ticket { char mark[16]; uint64_t exporter, secret, start, asked, unused[2]; };
_Static_assert(sizeof(struct ticket) == sizeof(struct ipc_handle), "");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t exporter; /* names our socket */

static uint64_t random_number(void)
{
	uint64_t number = 0;

	return syscall(SYS_getrandom, &number, sizeof(number), 0) == sizeof(number) ? number : 0;
}

static struct sockaddr_un address_of(uint64_t number)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "slurm-colo-ipc-%llx", (unsigned long long)number);
	return address;
}

static bool is_our_user(int line)
{
	struct ucred peer;

	return getsockopt(line, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }) == 0 && peer.uid == geteuid() &&
	       setsockopt(line, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ .tv_sec = ANSWER_S }, sizeof(struct timeval)) == 0;
}

/* Sends `file`, or receives one if that is -1. Gives the descriptor, or -1. */
static int pass(int line, int file)
{
	union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = { 0 };
	struct iovec part = { &(char){ 0 }, 1 };
	struct msghdr message = {
		.msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof(control),
	};

	if (file >= 0) {
		control.header = (struct cmsghdr){ CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
		memcpy(CMSG_DATA(&control.header), &file, sizeof(file));
		return sendmsg(line, &message, MSG_NOSIGNAL) > 0 ? file : -1;
	}
	if (TEMP_FAILURE_RETRY(recvmsg(line, &message, MSG_CMSG_CLOEXEC)) > 0 && control.header.cmsg_type == SCM_RIGHTS)
		memcpy(&file, CMSG_DATA(&control.header), sizeof(file));
	return file;
}

static void answer(int line)
{
	struct region *region, found;
	struct ticket ticket;
	int file = 0;

	if (!is_our_user(line) || recv(line, &ticket, sizeof(ticket), 0) != sizeof(ticket) || !region_find(ticket.start, &found) ||
	    !found.secret || found.secret != ticket.secret || !(region = region_pin(ticket.start, 0)))
		return;
	for (size_t i = 0; file >= 0 && i < CHUNKS(region); i++) {
		int exported;

		if (DRIVER(cuMemExportToShareableHandle, &exported, region->chunks[i].handle, HANDLE_IS_FILE, 0) != SUCCESS)
			break;
		file = pass(line, exported);
		close(exported);
	}
	free(region);
}

static void *serve(void *listener)
{
	for (int line; (line = accept4((intptr_t)listener, NULL, NULL, SOCK_CLOEXEC)) >= 0 || (errno != EBADF && errno != ENOTSOCK);) {
		if (line < 0) {
			nap(10 * MS);
			continue;
		}
		answer(line);
		close(line);
	}
	return NULL;
}

static bool serving(void)
{
	pthread_mutex_lock(&lock);
	if (!exporter) {
		uint64_t number = random_number();
		struct sockaddr_un address = address_of(number);
		int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

		if (number && bind(listener, (struct sockaddr *)&address, sizeof(address)) == 0 && listen(listener, SLOTS) == 0 &&
		    start_thread(serve, (void *)(intptr_t)listener))
			exporter = number;
		else
			close(listener);
	}
	pthread_mutex_unlock(&lock);
	return exporter;
}

int cuIpcGetMemHandle(struct ipc_handle *handle, uint64_t address)
{
	struct ticket ticket = { 0 };
	struct region *region, found;
	bool entered;

	if (!swapping || !handle || !region_find(address, &found))
		return DRIVER(cuIpcGetMemHandle, handle, address);
	if (found.imported)
		return INVALID_VALUE;
	residue_await_pin(address);
	door_wait();
	entered = door_enter();
	region = serving() ? region_pin(address, random_number()) : NULL;
	door_leave(entered);
	if (!region)
		return OUT_OF_MEMORY;
	ticket = (struct ticket){ .exporter = exporter, .secret = region->secret, .start = region->start, .asked = region->asked };
	memcpy(ticket.mark, MARK, sizeof(ticket.mark));
	memcpy(handle, &ticket, sizeof(ticket));
	free(region);
	return SUCCESS;
}

static int fetch(struct region *region, const struct ticket *ticket)
{
	struct sockaddr_un address = address_of(ticket->exporter);
	int line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), result = INVALID_HANDLE, file;

	if (TEMP_FAILURE_RETRY(connect(line, (struct sockaddr *)&address, sizeof(address))) == 0 && is_our_user(line) &&
	    send(line, ticket, sizeof(*ticket), MSG_NOSIGNAL) > 0)
		result = SUCCESS;
	while (result == SUCCESS && region->mapped < CHUNKS(region)) {
		struct chunk chunk = { 0 };

		if ((file = pass(line, -1)) < 0) {
			result = INVALID_HANDLE;
			break;
		}
		if ((result = DRIVER(cuMemImportFromShareableHandle, &chunk.handle, file, HANDLE_IS_FILE)) == SUCCESS)
			result = region_extend(region, chunk);
		close(file);
	}
	close(line);
	return result;
}

static int import(uint64_t *address, const struct ipc_handle *handle)
{
	struct region *region;
	struct ticket ticket;
	void *context = NULL;
	int result;

	memcpy(&ticket, handle, sizeof(ticket));
	if (DRIVER(cuCtxGetCurrent, &context) != SUCCESS || !context || ticket.exporter == exporter)
		return INVALID_CONTEXT;
	if ((*address = region_reopen(ticket.secret, context)))
		return SUCCESS;
	if (!(region = region_reserve(ticket.asked)))
		return OUT_OF_MEMORY;
	region->imported = region->pinned = true;
	region->secret = ticket.secret;
	region->opens = 1;
	if ((result = fetch(region, &ticket)) != SUCCESS)
		return region_discard(region), result;
	*address = region->start;
	return region_keep(region);
}

#define OPENS(name) \
	int name(uint64_t *address, struct ipc_handle handle, unsigned flags) \
	{ \
		bool is_ours = address && memcmp(&handle, MARK, strlen(MARK)) == 0; \
		\
		return is_ours ? import(address, &handle) : DRIVER(name, address, handle, flags); \
	}
OPENS(cuIpcOpenMemHandle)
OPENS(cuIpcOpenMemHandle_v2)

int cuIpcCloseMemHandle(uint64_t address)
{
	int result;

	return active && region_free(address, true, &result) ? result : DRIVER(cuIpcCloseMemHandle, address);
}
