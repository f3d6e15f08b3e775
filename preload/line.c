/* The line to the node's watcher. One packet is one message:
 *
 *   hello PROTOCOL          answered by `slot N`, with the descriptor of the job's page
 *   busy, idle              a server has given the GPU work, or has had none there for a moment
 *   bubble COLUMN PLACE     a protected trainer's GPU stands still, after so many launches
 *   work COLUMN LENGTH      it goes on, after so many microseconds
 *   room CALL COLUMN BYTES  an allocation found the GPU full; answered in the slot's `room`
 *   wake                    a call has begun to wait because the job is swapped out
 *   moved                   an order to move memory has been carried out, as far as it could be
 */
#include "preload.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define ANSWER_MS 2000

_Atomic uint32_t busy;
atomic_bool launched;

static struct sockaddr_un address = { .sun_family = AF_UNIX };
static _Atomic int line = -1;
static _Atomic uint64_t line_cookie;
static pthread_mutex_t line_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t room_lock = PTHREAD_MUTEX_INITIALIZER;

bool line_aim(const char *path)
{
	return snprintf(address.sun_path, sizeof(address.sun_path), "%s", path) < (int)sizeof(address.sun_path);
}

static uint64_t cookie_of(int descriptor)
{
	uint64_t cookie = 0;

	getsockopt(descriptor, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){ sizeof(cookie) });
	return cookie;
}

/* The program may have closed our descriptor, and opened something else under its number. */
static bool line_is_ours(void) { return line >= 0 && cookie_of(line) == line_cookie; }

/* It takes no lock, since in a forked child one may be held for good. */
void line_hang_up(void)
{
	page_leave();
	if (line_is_ours())
		close(line);
	line = -1;
}

bool say(const char *message)
{
	bool sent;

	pthread_mutex_lock(&line_lock);
	sent = line_is_ours() && send(line, message, strlen(message), MSG_NOSIGNAL) > 0;
	pthread_mutex_unlock(&line_lock);
	return sent;
}

/* A protected trainer tells of its bubbles instead. */
void say_busy(bool is_busy)
{
	if (!page->lends)
		say(is_busy ? "busy" : "idle");
}

static void adopt(struct page *shared, int number)
{
	unsigned char uuids[GPUS][16];
	int devices = 0;

	while (devices < GPUS && DRIVER(cuDeviceGetUuid, uuids[devices], devices) == SUCCESS)
		devices++;
	page_adopt(shared, number, uuids, devices);
}

static bool receive_page(int from)
{
	char text[32] = "";
	union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = { 0 };
	struct iovec part = { text, sizeof(text) - 1 };
	struct msghdr message = {
		.msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof(control),
	};
	void *shared = MAP_FAILED;
	int file, seals, number = 0;

	if (poll(&(struct pollfd){ from, POLLIN, 0 }, 1, ANSWER_MS) < 1 ||
	    recvmsg(from, &message, MSG_CMSG_CLOEXEC) < 1 || control.header.cmsg_type != SCM_RIGHTS)
		return false;
	memcpy(&file, CMSG_DATA(&control.header), sizeof(file));
	for (char *digit = text + 5; *digit >= '0' && *digit <= '9' && number < SLOTS; digit++)
		number = 10 * number + *digit - '0';
	seals = fcntl(file, F_GET_SEALS); /* a page that could shrink could end us with SIGBUS */
	if (memcmp(text, "slot ", 5) == 0 && number < SLOTS && seals > 0 && seals & F_SEAL_SHRINK &&
	    lseek(file, 0, SEEK_END) >= (off_t)sizeof(struct page))
		shared = mmap(NULL, sizeof(struct page), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	close(file);
	if (shared != MAP_FAILED)
		adopt(shared, number);
	return shared != MAP_FAILED;
}

bool line_keep(void)
{
	char byte;

	if (page_is_shared() && line_is_ours() && recv(line, &byte, 1, 0) < 0 && errno == EAGAIN)
		return false;
	pthread_mutex_lock(&line_lock);
	line_hang_up();
	line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	line_cookie = cookie_of(line);
	pthread_mutex_unlock(&line_lock);
	return connect(line, (struct sockaddr *)&address, sizeof(address)) == 0 && say("hello " PROTOCOL) &&
	       receive_page(line);
}

void announce_busy(void)
{
	if (!launched)
		launched = true;
	if (!busy && !atomic_exchange(&busy, 1)) {
		say_busy(true);
		wake(&busy);
	}
}

enum answer ask_for_room(int device, uint64_t bytes)
{
	static uint32_t call;
	char message[64];
	uint32_t answer = 0;
	uint64_t until_ns;
	enum answer said;

	pthread_mutex_lock(&room_lock);
	call = call % INT_MAX + 1;
	until_ns = now_ns() + ANSWER_MS * MS;
	snprintf(message, sizeof(message), "room %u %d %llu", call, column_of(device), (unsigned long long)bytes);
	if (page_is_shared() && say(message))
		while ((answer = slot->room) / 2 != call && now_ns() < until_ns)
			sleep_while(&slot->room, answer, LEASE_NS / 10);
	said = answer / 2 != call ? NO_ANSWER : answer % 2 ? ROOM_IS_COMING : NO_ROOM;
	pthread_mutex_unlock(&room_lock);
	return said;
}
