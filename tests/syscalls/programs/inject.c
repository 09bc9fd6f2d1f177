/*
 * Injects each fault into one system call of a child, through ptrace.
 * Prints a line for each: the fault, whether the child was stopped, and the call that it made next.
 */
#define _GNU_SOURCE
#include <elf.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#define BRK 0xd4200000
#define NOBODY 65534

static const char *way;
static pid_t child;
static struct user_regs_struct regs;
static struct iovec all_regs = { &regs, sizeof(regs) };

static void *idle(void *unused)
{
	return unused;
}

static long number(void)
{
	return !strcmp(way, "direct") ? SYS_setpgid : !strcmp(way, "syscall") ? SYS_setuid : SYS_fsync;
}

static void start(void)
{
	pthread_t thread;

	if ((child = fork())) {
		waitpid(child, NULL, 0);
		ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD);
		return;
	}
	if (!strcmp(way, "threaded") && !pthread_create(&thread, NULL, idle, NULL))
		pthread_join(thread, NULL);	/* glibc does not go back to its single-threaded path. */
	ptrace(PTRACE_TRACEME, 0, 0, 0);
	raise(SIGSTOP);
	if (!strcmp(way, "direct"))
		setpgid(NOBODY, 0);
	else if (!strcmp(way, "syscall"))
		syscall(SYS_setuid, NOBODY, 0, 0);
	else
		fsync(NOBODY);
	_exit(0);
}

static int resume(int how, long signal)
{
	int status;

	ptrace(how, child, 0, signal);
	waitpid(child, &status, 0);
	ptrace(PTRACE_GETREGSET, child, NT_PRSTATUS, &all_regs);
	return status;
}

static void finish(void)
{
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
}

static uint32_t exchange(uint64_t address, uint32_t new)
{
	uint64_t old = ptrace(PTRACE_PEEKTEXT, child, address, 0);

	ptrace(PTRACE_POKETEXT, child, address, (old & ~0xffffffffUL) | new);
	return old;
}

static void inject(uint64_t svc, const char *name, int bit, uint64_t in_x8, uint32_t in_svc, int skip)
{
	uint32_t word;
	long made = -1;
	int status;

	start();
	word = exchange(svc, BRK);
	resume(PTRACE_CONT, 0);
	if (regs.pc != svc || regs.regs[8] != (uint64_t)number())
		abort();
	exchange(svc, word ^ in_svc);
	regs.regs[8] ^= in_x8;
	regs.pc += 4 * skip;
	ptrace(PTRACE_SETREGSET, child, NT_PRSTATUS, &all_regs);

	status = resume(PTRACE_SYSCALL, 0);
	if (WSTOPSIG(status) == (SIGTRAP | 0x80)) {
		made = (int)regs.regs[8];
		if (made != SYS_exit_group)
			status = resume(PTRACE_CONT, 0);
	}
	printf("%s %d %s %ld\n", name, bit,
	       WIFSTOPPED(status) && WSTOPSIG(status) == SIGILL ? "stopped" : "unnoticed", made);
	if (WIFSTOPPED(status))
		finish();
}

int main(int argc, char **argv)
{
	uint64_t svc;

	way = argv[argc - 1];
	setvbuf(stdout, NULL, _IONBF, 0);
	start();
	do
		resume(PTRACE_SYSCALL, 0);
	while (regs.regs[8] != (uint64_t)number());
	svc = regs.pc - 4;
	finish();

	inject(svc, "none", 0, 0, 0, 0);
	inject(svc, "replace", 0, number() ^ SYS_getpid, 0, 0);
	inject(svc, "skip", 0, 0, 0, 1);
	for (int bit = 0; bit < 64; bit++)
		inject(svc, "x8", bit, 1UL << bit, 0, 0);
	for (int bit = 0; bit < 16; bit++)
		inject(svc, "immediate", bit, 0, 1 << (5 + bit), 0);
	return 0;
}
