/* The line to the node's watcher, and the gate that it closes. One packet is one message:
 *
 *   hello PROTOCOL          answered by `slot N`, with the descriptor of the job's page
 *   busy, idle              a server has given the GPU work, or has had none there for a moment
 *   bubble COLUMN PLACE     a protected trainer's GPU stands still, after so many launches
 *   work COLUMN LENGTH      it goes on, after so many microseconds
 *   room CALL COLUMN BYTES  an allocation found the GPU full; answered in the slot's `room`
 */
#include "preload.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#ifndef __SANITIZE_THREAD__ /* which must see these calls */
FIRST_VERSION(pthread_create);
FIRST_VERSION(pthread_detach);
#endif
FIRST_VERSION(pthread_sigmask);
/* What pthread_atfork calls in glibc. It is weak so that musl can load us. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));

#define LEASE_NS (1000 * MS) /* the watcher changes a closed gate's number ten times as often */
#define ANSWER_MS 2000
#define RECONNECT_NS (1000 * MS)
#define IDLE_AFTER_NS (3 * MS) /* longer than the gap between two steps of a language model */
#define BUSY_POLL_NS (500 * US)

static struct page no_page;
atomic_bool active;
struct page *_Atomic page = &no_page;
struct slot *_Atomic slot = no_page.slots;

static struct sockaddr_un address = { .sun_family = AF_UNIX };
static _Atomic int line = -1;
static _Atomic uint64_t line_cookie;
static _Atomic int columns[GPUS]; /* by device, plus 1 */
static _Atomic uint32_t busy;     /* a futex, on which our thread sleeps */
static atomic_bool launched;      /* since that thread last looked */
static pthread_mutex_t line_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t room_lock = PTHREAD_MUTEX_INITIALIZER;

uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 * MS + now.tv_nsec;
}

static struct timespec span(uint64_t ns) { return (struct timespec){ ns / (1000 * MS), ns % (1000 * MS) }; }

void nap(uint64_t ns)
{
	struct timespec time = span(ns);

	nanosleep(&time, NULL);
}

/* False if a signal's handler has run. */
static bool sleep_while(_Atomic uint32_t *word, uint32_t value, uint64_t most_ns)
{
	struct timespec time = span(most_ns);

	return syscall(SYS_futex, word, FUTEX_WAIT, value, &time, NULL, 0) == 0 || errno != EINTR;
}

int column_of(int device) { return device >= 0 && device < GPUS ? columns[device] - 1 : -1; }

void pass_gate(void)
{
	static _Atomic uint32_t expired;
	uint32_t seen = 0, number;
	uint64_t seen_ns = 0;

	while ((number = slot->gate) && number != expired) {
		if (number != seen)
			seen = number, seen_ns = now_ns();
		if (now_ns() - seen_ns >= LEASE_NS)
			expired = number;
		/* Python acts on a signal only once the call returns, so a signal lets one launch by. */
		else if (!sleep_while(&slot->gate, number, LEASE_NS / 10))
			return;
	}
}

static uint64_t cookie_of(int descriptor)
{
	uint64_t cookie = 0;

	getsockopt(descriptor, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){ sizeof(cookie) });
	return cookie;
}

/* The program may have closed our descriptor, and opened something else under its number. */
static bool line_is_ours(void) { return line >= 0 && cookie_of(line) == line_cookie; }

/* A page is never unmapped, since other threads may be reading it. */
static void hang_up(void)
{
	page = &no_page;
	slot = no_page.slots;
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
static void say_busy(bool is_busy)
{
	if (!page->lends)
		say(is_busy ? "busy" : "idle");
}

static void adopt(struct page *shared, int number)
{
	unsigned char uuid[16];

	for (int device = 0; device < GPUS && DRIVER(cuDeviceGetUuid, uuid, device) == SUCCESS; device++) {
		columns[device] = 0;
		for (int column = 0; column < GPUS; column++)
			if (memcmp(uuid, shared->uuids[column], sizeof(uuid)) == 0)
				columns[device] = column + 1;
	}
	slot = &shared->slots[number];
	page = shared;
	memory_publish();
	if (busy)
		say_busy(true);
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

/* Notices that the watcher has gone, and calls it or its successor. */
static void keep_in_touch(void)
{
	char byte;

	if (page != &no_page && line_is_ours() && recv(line, &byte, 1, 0) < 0 && errno == EAGAIN)
		return;
	pthread_mutex_lock(&line_lock);
	hang_up();
	line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	line_cookie = cookie_of(line);
	pthread_mutex_unlock(&line_lock);
	if (connect(line, (struct sockaddr *)&address, sizeof(address)) == 0 && say("hello " PROTOCOL))
		receive_page(line);
}

void announce_busy(void)
{
	if (!launched)
		launched = true;
	if (!busy && !atomic_exchange(&busy, 1)) {
		say_busy(true);
		syscall(SYS_futex, &busy, FUTEX_WAKE, 1, NULL, NULL, 0);
	}
}

static void *attend(void *unused)
{
	uint64_t worked_ns = 0, touched_ns = now_ns();
	bool unsure = false;

	/* So that our queries cannot spoil a capture that another thread begins. */
	DRIVER(cuThreadExchangeStreamCaptureMode, &(int){ CAPTURE_RELAXED });
	while (active) {
		if (now_ns() - touched_ns >= RECONNECT_NS) {
			keep_in_touch();
			touched_ns = now_ns();
		}
		if (!busy) {
			sleep_while(&busy, 0, unsure ? BUSY_POLL_NS : RECONNECT_NS);
		} else if (atomic_exchange(&launched, false) || !queue_drained()) {
			worked_ns = now_ns();
		} else if (now_ns() - worked_ns >= IDLE_AFTER_NS) {
			say_busy(false); /* first, so that it cannot overtake the next `busy` */
			busy = 0;
			if (launched)
				announce_busy();
		}
		unsure = bubbles_look();
		if (busy)
			nap(BUSY_POLL_NS);
	}
	return unused;
}

bool room_is_coming(int device, uint64_t bytes)
{
	static uint32_t call;
	char message[64];
	uint32_t answer = 0;
	uint64_t until_ns;

	pthread_mutex_lock(&room_lock);
	call = call % INT_MAX + 1;
	until_ns = now_ns() + ANSWER_MS * MS;
	snprintf(message, sizeof(message), "room %u %d %llu", call, column_of(device), (unsigned long long)bytes);
	if (page != &no_page && say(message))
		while ((answer = slot->room) / 2 != call && now_ns() < until_ns)
			sleep_while(&slot->room, answer, LEASE_NS / 10);
	answer = answer == 2 * call + 1;
	pthread_mutex_unlock(&room_lock);
	return answer;
}

/* CUDA does not work in a forked child, and our locks may be held there for good. */
static void in_child(void)
{
	active = false;
	hang_up();
}

/* Runs before the driver's own exit handlers, which were registered earlier. */
static void at_exit(void)
{
	if (atomic_exchange(&active, false))
		queue_finish();
}

static void start(void)
{
	const char *path = getenv("COLO_PRELOAD_SOCKET");
	sigset_t all, before;
	pthread_t thread;

	if (!path || strlen(path) >= sizeof(address.sun_path) || !__register_atfork ||
	    __register_atfork(NULL, NULL, in_child, NULL) || atexit(at_exit))
		return;
	memcpy(address.sun_path, path, strlen(path));
	memory_start();
	active = true;
	keep_in_touch();
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before); /* the program's signals are not for our thread */
	if (pthread_create(&thread, NULL, attend, NULL) == 0) {
		pthread_detach(thread);
	} else {
		pthread_mutex_lock(&line_lock);
		in_child();
		pthread_mutex_unlock(&line_lock);
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int cuInit(unsigned flags)
{
	static atomic_bool started;
	int result = DRIVER(cuInit, flags);

	if (result == SUCCESS && !atomic_exchange(&started, true))
		start();
	return result;
}
