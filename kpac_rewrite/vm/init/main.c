// SPDX-License-Identifier: MIT
/*
 * The guest's first process. It mounts the root, starts one command and relays for it.
 *
 * /kpac-job, written by guest.py, is a list of NUL-terminated strings, each starting with a tag.
 * All traffic shares one virtio port, in frames (see relay.py), so the exit status cannot
 * overtake output, and nothing the command prints can pass for a status or a boot message.
 * The host sends one INPUT frame at a time: a command that does not read cannot hold up a signal.
 */
#include "init.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <pty.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/klog.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum frame {
	INPUT = 0, OUTPUT = 1, ERROR = 2, READY = 3, SIGNAL = 4, CLOSE = 5, RESIZE = 6,
	COUNTER = 7, LOG = 8, EXIT = 9, PROBLEM = 10, DEATH = 11,
};

struct header { uint32_t kind, size; };

#define CHUNK		32768
#define LINGER_MS	1000	/* for children that outlive the command and still hold its output */

static int port = -1;
static int streams[3] = { -1, -1, -1 };	/* our ends of the command's standard streams */
static int terminal;			/* streams 0 and 1 are one pseudo-terminal */
static pid_t command;
static int booted;			/* the first process is an image's init, and not this one */
static char input[CHUNK];
static size_t input_size, input_done;

/* The host reports a guest that stops without a status as lost, and shows the console. */
int check(int result, const char *what)
{
	if (result < 0) {
		fprintf(stderr, "kpac-init: %s: %m\n", what);
		tcdrain(2);
		reboot(RB_POWER_OFF);
	}
	return result;
}

static void transfer(int sending, void *data, size_t size)
{
	for (char *at = data; size;) {
		ssize_t done = sending ? write(port, at, size) : read(port, at, size);

		check(done > 0 ? 0 : -1, "lost the host");
		at += done;
		size -= done;
	}
}

static void send_frame(enum frame kind, void *data, size_t size)
{
	struct header header = { kind, size };

	transfer(1, &header, sizeof(header));
	transfer(1, data, size);
}

/* The driver adds and connects the port some time after it has probed, and may be a module. */
static void open_port(int devices)
{
	DIR *dev = fdopendir(devices);

	while (port < 0) {
		for (struct dirent *entry; port < 0 && (entry = readdir(dev));)
			if (!strncmp(entry->d_name, "vport", 5))
				port = openat(devices, entry->d_name, O_RDWR | O_CLOEXEC);
		rewinddir(dev);
		usleep(booted ? 100000 : 1000);
	}
	for (struct pollfd p = { .fd = port }; poll(&p, 1, 0) > 0;)
		usleep(1000);
}

static void start_loopback(void)
{
	struct ifreq request = { .ifr_name = "lo", .ifr_flags = IFF_UP };
	int sock = socket(AF_INET, SOCK_DGRAM, 0);

	if (sock >= 0) {
		check(ioctl(sock, SIOCSIFFLAGS, &request), "loopback");
		close(sock);
	}
}

/* With `merged`, output and errors share a stream, which keeps their order. */
static void start(char **argv, int merged, struct winsize *window)
{
	int theirs[3];
	sigset_t none;

	if (terminal) {
		check(openpty(&streams[0], &theirs[0], NULL, NULL, window), "pseudo-terminal");
		streams[1] = dup(streams[0]);
		theirs[1] = dup(theirs[0]);
	}
	for (int i = terminal ? 2 : 0; i < 3 - merged; i++) {
		int ends[2];

		check(pipe(ends), "pipe");
		fchmod(ends[0], 0666);	/* /dev/stdout must open for any user */
		streams[i] = ends[i == 0];
		theirs[i] = ends[i != 0];
	}
	if (merged)
		theirs[2] = dup(theirs[1]);
	fcntl(streams[0], F_SETFL, O_NONBLOCK);

	command = check(fork(), "fork");
	if (!command) {
		sigemptyset(&none);
		sigprocmask(SIG_SETMASK, &none, NULL);
		setsid();
		if (terminal)
			ioctl(theirs[0], TIOCSCTTY, 0);
		for (int i = 0; i < 3; i++)
			dup2(theirs[i], i);
		for (int i = 0; i < 3; i++) {
			close(theirs[i]);
			close(streams[i]);
		}
		execute(argv);
	}
	for (int i = 0; i < 3; i++)
		close(theirs[i]);
}

static void close_stream(int i)
{
	close(streams[i]);
	streams[i] = -1;
}

static void receive_frame(void)
{
	struct header header;
	union { uint32_t number; struct winsize window; } body;

	transfer(0, &header, sizeof(header));
	transfer(0, header.kind == INPUT ? (void *)input : &body, header.size);
	if (header.kind == INPUT) {
		input_size = header.size;
		input_done = 0;
	} else if (header.kind == SIGNAL) {
		/* The command may not have its own group yet. */
		if (kill(-command, body.number))
			kill(command, body.number);
	} else if (header.kind == CLOSE) {
		close_stream(body.number);
	} else if (header.kind == RESIZE) {
		ioctl(streams[0], TIOCSWINSZ, &body.window);
	}
}

static void feed_input(void)
{
	ssize_t done = write(streams[0], input + input_done, input_size - input_done);

	if (done < 0 && errno != EAGAIN)
		close_stream(0);
	else if (done > 0 && (input_done += done) == input_size)
		send_frame(READY, NULL, 0);
}

static void drain_output(int i)
{
	static char buffer[CHUNK];
	ssize_t size = read(streams[i], buffer, sizeof(buffer));

	if (size > 0)
		send_frame(i, buffer, size);
	else if (size == 0 || errno != EAGAIN)
		close_stream(i);
}

static long now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Returns the command's status, as a shell would give it, once its output has ended. */
static int relay(int children)
{
	int status = -1, raw;
	long deadline = 0;

	while (status < 0 || streams[1] >= 0 || streams[2] >= 0) {
		struct pollfd fds[] = {
			{ input_done < input_size ? streams[0] : -1, POLLOUT, 0 },
			{ streams[1], POLLIN, 0 }, { streams[2], POLLIN, 0 },
			{ port, POLLIN, 0 }, { children, POLLIN, 0 },
		};
		struct signalfd_siginfo info;

		poll(fds, 5, status < 0 ? -1 : LINGER_MS / 10);
		if (fds[0].revents)
			feed_input();
		for (int i = 1; i < 3; i++)
			if (fds[i].revents)
				drain_output(i);
		if (fds[3].revents)
			receive_frame();
		if (fds[4].revents && read(children, &info, sizeof(info)) > 0)
			for (pid_t pid; (pid = waitpid(-1, &raw, WNOHANG)) > 0;)
				if (pid == command) {
					status = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
					deadline = now_ms() + LINGER_MS;
				}
		if (status >= 0 && now_ms() > deadline) {
			if (booted)	/* whatever holds the output may be one of the image's services */
				break;
			kill(-1, SIGKILL);
		}
	}
	if (!booted)
		kill(-1, SIGKILL);
	while (wait(NULL) > 0)
		;
	return status;
}

static unsigned long long read_number(int directory, const char *name)
{
	char text[32] = "";
	int fd = openat(directory, name, O_RDONLY);
	ssize_t size = read(fd, text, sizeof(text) - 1);

	close(fd);
	return size > 0 ? strtoull(text, NULL, 10) : 0;
}

static void report(int status, int sys, int proc)
{
	DIR *stats = fdopendir(openat(sys, "kernel/kpac/stats", O_RDONLY));
	static char text[1 << 20];
	uint32_t ending[] = { status, read_number(proc, "sys/kernel/tainted") };
	int size = klogctl(3 /* SYSLOG_ACTION_READ_ALL */, text, sizeof(text));

	send_frame(LOG, text, size > 0 ? size : 0);
	for (struct dirent *entry; stats && (entry = readdir(stats));)
		if (entry->d_type == DT_REG)
			send_frame(COUNTER, text, sprintf(text, "%s %llu", entry->d_name,
							  read_number(dirfd(stats), entry->d_name)));
	send_frame(EXIT, ending, sizeof(ending));
}

static char *next_item(FILE *job)
{
	char *item = NULL;
	size_t room;

	return getdelim(&item, &room, 0, job) > 0 ? item : NULL;
}

/* A job begins with the kind of root, as in image.py; the init to start; and the root's device. */
static void start_system(FILE *job, char **kernel_argv, int proc)
{
	const char *kind = next_item(job), *init = next_item(job), *device = next_item(job), *problem;
	int devices = open_unseen("devtmpfs");
	int in_initramfs = *kind == 'i' || *kind == 'b';
	struct rlimit files = { 1024, 1 << 19 };
	struct death death;

	booted = *kind && *kind != 'r';
	if (booted)
		record_deaths();
	if (*kind == 'd')
		enter_disk(device, init);
	else if (*kind == 'r')
		enter_tree_on_disk();
	else if (!in_initramfs)
		enter_tree();
	if (!booted) {
		open_port(devices);
		furnish_root();
		start_loopback();
		check(sethostname("kpac", 4), "host name");
		check(setrlimit(RLIMIT_NOFILE, &files), "file limit");
		return;
	}
	hand_over(in_initramfs && !*init && !access("/init", X_OK) ? "/init" : init, kernel_argv);
	problem = wait_until_up(proc, *kind == 'b');
	freeze_deaths();
	open_port(devices);
	while (next_death(proc, &death))
		send_frame(DEATH, &death, sizeof(death));
	if (problem)
		send_frame(PROBLEM, (char *)problem, strlen(problem));
}

int main(int kernel_argc, char **kernel_argv)
{
	struct winsize window = { 0 };
	FILE *job = fopen("/kpac-job", "re");
	char **argv = NULL, *item, tag[16];
	int argc = 0, shares = 0, merged = 0, children, proc, sys, status = 0;
	sigset_t blocked;

	check(job && !unlink("/kpac-job") ? unlink("/kpac-init") : -1, "the job");
	proc = open_unseen("proc");
	sys = open_unseen("sysfs");
	start_system(job, kernel_argv, proc);

	clearenv();
	while ((item = next_item(job))) {
		char *value = item + 1;

		switch (item[0]) {
		case 'A':	/* an argument */
			argv = realloc(argv, (argc + 2) * sizeof(*argv));
			argv[argc++] = value;
			argv[argc] = NULL;
			break;
		case 'E':	/* an environment variable */
			putenv(value);
			break;
		case 'S':	/* where the next shared directory goes */
		case 's':	/* the same, if an image and its kernel allow it */
			sprintf(tag, "share%d", shares++);
			if (try_mount(tag, value, "9p", NINE_P "cache=mmap") && item[0] == 'S')
				check(-1, value);
			break;
		case 'R':	/* a part of a share to make read-only */
			check(mount(value, value, NULL, MS_BIND, NULL), value);
			check(mount(NULL, value, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL), value);
			break;
		case 'D':	/* the current directory */
			check(chdir(value) && !booted ? -1 : 0, value);
			break;
		case 'M':
			merged = 1;
			break;
		case 'T':
			terminal = sscanf(value, "%hu %hu", &window.ws_row, &window.ws_col) == 2;
			break;
		}
	}

	sigemptyset(&blocked);
	sigaddset(&blocked, SIGCHLD);
	sigprocmask(SIG_BLOCK, &blocked, NULL);
	children = check(signalfd(-1, &blocked, SFD_CLOEXEC), "signalfd");
	if (argv)
		start(argv, merged, &window);
	send_frame(READY, NULL, 0);
	if (argv)
		status = relay(children);
	sync();
	report(status, sys, proc);
	for (;;)	/* until the host has read it all and ends the machine */
		receive_frame();
}
