// SPDX-License-Identifier: MIT
/* run --boot: an image's own init becomes the first process, and its child goes on relaying. */
#include "init.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#define QUIET_SECONDS	3
#define ROOT_SECONDS	40	/* Debian's initramfs waits 30 for its root */
#define BUSY_TICKS	10	/* of the 100 that a CPU has in a second */

const char *find_init(const char *chosen)
{
	static const char *const usual[] = { "/sbin/init", "/etc/init", "/bin/init", "/init" };

	if (*chosen)
		return access(chosen, X_OK) ? NULL : chosen;
	for (size_t i = 0; i < sizeof(usual) / sizeof(*usual); i++)
		if (!access(usual[i], X_OK))
			return usual[i];
	return NULL;
}

/* Returns only in the child. @argv and the environment are still the kernel's. */
void hand_over(const char *init, char **argv)
{
	argv[0] = (char *)find_init(init);
	check(argv[0] ? 0 : -1, "the image's init (name it with --append init=PATH)");
	if (check(fork(), "fork"))
		execute(argv);
	setsid();
}

static unsigned long long busy_ticks(int proc)
{
	unsigned long long user = 0, nice = 0, system = 0, waiting = 0;
	FILE *file = fdopen(openat(proc, "stat", O_RDONLY), "r");

	check(fscanf(file, "cpu %llu %llu %llu %*u %llu", &user, &nice, &system, &waiting), "stat");
	fclose(file);
	return user + nice + system + waiting;
}

static void follow_init(int proc)
{
	int root = openat(proc, "1/root", O_RDONLY);

	if (root >= 0)
		check(fchdir(root) || chroot(".") ? -1 : close(root), "init's root");
}

/* Append what systemctl prints to @text. */
static void systemctl(char *text, size_t room, char *verb, char *option)
{
	size_t used = strlen(text);
	int ends[2];
	pid_t child;

	check(pipe2(ends, O_CLOEXEC), "pipe");
	child = check(fork(), "fork");
	if (!child) {
		dup2(ends[1], 1);
		dup2(ends[1], 2);
		execute((char *[]){ "systemctl", "--plain", "--no-legend", verb, option, NULL });
	}
	close(ends[1]);
	for (ssize_t size; (size = read(ends[0], text + used, room - used - 1)) > 0;)
		used += size;
	text[used] = 0;
	close(ends[0]);
	waitpid(child, NULL, 0);
}

static const char *wait_for_systemd(void)
{
	static char text[8192] = "systemd is not running, but ";
	char *state = text + strlen(text);

	while (access("/run/systemd/private", F_OK))
		usleep(100000);
	do {
		*state = 0;
		systemctl(text, sizeof(text), "is-system-running", "--wait");
	} while (!strncmp(state, "Failed to ", 10) && !sleep(1));	/* it may execute itself again */
	if (!strcmp(state, "running\n"))
		return NULL;
	systemctl(text, sizeof(text), "list-units", "--failed");
	return text;
}

static int is_in_memory(void)
{
	struct statfs root;

	return !statfs("/", &root) && (root.f_type == TMPFS_MAGIC || root.f_type == RAMFS_MAGIC);
}

/* Only systemd can be asked. Any other init is up once the machine has gone quiet. */
const char *wait_until_up(int proc, int leaves_initramfs)
{
	unsigned long long before = busy_ticks(proc), now;
	int is_early = 0;

	for (int quiet = 0; quiet < (is_early ? ROOT_SECONDS : QUIET_SECONDS); before = now) {
		sleep(1);
		follow_init(proc);
		is_early = leaves_initramfs && is_in_memory();
		if (!is_early && !access("/run/systemd/system", F_OK))
			return wait_for_systemd();
		now = busy_ticks(proc);
		quiet = now - before > BUSY_TICKS ? 0 : quiet + 1;
	}
	return is_early ? "init has not left the initramfs; --append noinitrd boots without it" : NULL;
}
