/* The system calls that do more than return. Prints a line for each. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOBODY 65534

static int ends[2];
static volatile int count;

static int status_of(pid_t child)
{
	int status;

	while (waitpid(child, &status, 0) < 0)
		;
	return status;
}

static void on_tick(int signal)
{
	if (++count == 5 && write(ends[1], &signal, 1) != 1)
		abort();
	syscall(SYS_getppid);
}

static int read_through_signals(int flags)
{
	struct itimerval often = { { 0, 2000 }, { 0, 2000 } }, never = {};
	char byte;
	int result;

	count = flags ? 0 : 100;
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_tick, .sa_flags = flags }, NULL);
	setitimer(ITIMER_REAL, &often, NULL);
	result = read(ends[0], &byte, 1) < 0 ? -errno : 1;
	setitimer(ITIMER_REAL, &never, NULL);
	return result;
}

/* The kernel goes on with restart_syscall, at the same svc. */
static int sleep_through_stops(int by_syscall)
{
	struct timespec time = { 0, 100000000 };
	pid_t child = fork();
	int status;

	if (!child)
		_exit(by_syscall ? syscall(SYS_nanosleep, &time, NULL) : nanosleep(&time, NULL));
	while (!waitpid(child, &status, WNOHANG)) {
		kill(child, SIGSTOP);
		usleep(2000);
		kill(child, SIGCONT);
		usleep(2000);
	}
	return status;
}

static void clean_up(void *unused)
{
	(void)unused;
	count++;
}

static void *read_for_ever(void *busy)
{
	char byte;

	pthread_cleanup_push(clean_up, NULL);
	while (read(busy ? -1 : ends[0], &byte, 1))
		;
	pthread_cleanup_pop(0);
	return NULL;
}

static int cancel(void *busy)
{
	count = 0;
	for (int round = 0; round < 50; round++) {
		pthread_t thread;
		void *result;

		pthread_create(&thread, NULL, read_for_ever, busy);
		usleep(round * 37);
		pthread_cancel(thread);
		pthread_join(thread, &result);
		count += result == PTHREAD_CANCELED;
	}
	return count;
}

static int return_argument(void *argument)
{
	return (intptr_t)argument + (getpid() <= 0);
}

static void *count_and_leave(void *unused)
{
	__atomic_fetch_add(&count, 1, __ATOMIC_SEQ_CST);
	return unused;
}

/* With musl, each unmaps its own stack before it exits. */
static int detached(void)
{
	pthread_attr_t attributes;
	pthread_t thread;

	count = 0;
	pthread_attr_init(&attributes);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	for (int round = 0; round < 10; round++)
		pthread_create(&thread, &attributes, count_and_leave, NULL);
	while (count < 10)
		usleep(1000);
	return count;
}

static void on_trap(int signal, siginfo_t *info, void *context)
{
	((ucontext_t *)context)->uc_mcontext.regs[0] = 1000 * signal + info->si_syscall;
}

static int filter(void)
{
	struct { uint16_t code; uint8_t yes, no; uint32_t value; } rules[] = {
		{ 0x20, 0, 0, 0 },
		{ 0x15, 0, 1, SYS_getsid }, { 6, 0, 0, 0x50000 | EDOM },
		{ 0x15, 0, 1, SYS_getpgid }, { 6, 0, 0, 0x30000 },
		{ 6, 0, 0, 0x7fff0000 },
	};
	struct { unsigned short count; void *rules; } program = { 6, rules };

	sigaction(SIGSYS, &(struct sigaction){ .sa_sigaction = on_trap, .sa_flags = SA_SIGINFO }, NULL);
	return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &program);
}

int main(int argc, char **argv)
{
	static char stack[1 << 16] __attribute__((aligned(16)));
	char *again[] = { argv[0], "again", NULL };
	pthread_t thread;
	pid_t child;

	if (argc > 1)
		return 5;
	if (pipe(ends))
		return 1;
	printf("restarted %d\n", read_through_signals(SA_RESTART));
	printf("interrupted %d\n", read_through_signals(0));
	printf("slept %d %d\n", sleep_through_stops(0), sleep_through_stops(1));
	printf("cancelled %d %d\n", cancel(NULL), cancel(stack));
	if (!(child = vfork()))
		_exit(3);
	printf("vfork %#x\n", status_of(child));
	child = clone(return_argument, stack + sizeof(stack), SIGCHLD, (void *)4);
	printf("clone %#x\n", status_of(child));
	posix_spawn(&child, argv[0], NULL, NULL, again, NULL);
	printf("spawn %#x\n", status_of(child));
	printf("detached %d\n", detached());
	pthread_create(&thread, NULL, read_for_ever, NULL);
	printf("setgid %d\n", setgid(NOBODY) ? -1 : (int)getgid());
	printf("unknown %d\n", syscall(511) < 0 && syscall(100000) < 0 ? errno : 0);
	printf("seccomp %d\n", filter());
	printf("denied %d\n", getsid(0) < 0 ? errno : 0);
	printf("trapped %d\n", getpgid(0));
	return 0;
}
