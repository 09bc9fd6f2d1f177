/* client CASE: use the accelerator as docs/kernel-abi.md describes it, and print what came back. */
#define _GNU_SOURCE
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kpac_abi.h"

#define REGISTER(name)	(*(volatile uint64_t *)(page + KPAC_PL_##name))

static char *page;
static sigjmp_buf recovery;

static uint64_t sign_by_svc(uint64_t pointer, uint64_t modifier)
{
	register uint64_t x16 asm("x16") = pointer, x17 asm("x17") = modifier;
	register uint64_t x8 asm("x8") = KPAC_REQUEST_PL;

	asm volatile("svc %3" : "+r"(x16) : "r"(x17), "r"(x8), "i"(KPAC_SVC_SIGN_RCSC) : "memory");
	return x16;
}

static void move_to(int cpu)
{
	cpu_set_t set = {};

	CPU_SET(cpu, &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		abort();
}

static void ask(uint64_t pointer, uint64_t modifier)
{
	REGISTER(PLAIN) = pointer;
	REGISTER(TWEAK) = modifier;
}

/* On each CPU in turn. Only a request that was preempted may go unanswered. */
static void agree(void)
{
	int right = 0, wrong = 0;

	for (int i = 0; i < 1000; i++) {
		uint64_t pointer = (uint64_t)mrand48() << 20 | 4, modifier = mrand48() * mrand48();
		uint64_t expected = sign_by_svc(pointer, modifier), got[2];

		move_to(i & 1);
		ask(pointer, modifier);
		got[0] = REGISTER(CIPHER);
		REGISTER(TWEAK) = modifier;
		REGISTER(CIPHER) = expected;
		got[1] = REGISTER(CIPHER);
		right += got[0] == expected && got[1] == (pointer & KPAC_ADDRESS_MASK);
		wrong += got[0] && got[0] != expected;
	}
	printf("%d %d\n", right, wrong);
}

/* A wrong guess, and no svc after it. */
static void guess(void)
{
	uint64_t wrong = sign_by_svc(4, 16) ^ 1UL << 63;

	for (int i = 0; i < 10; i++) {	/* One may be preempted. */
		REGISTER(TWEAK) = 16;
		REGISTER(CIPHER) = wrong;
		for (volatile int turn = 0; turn < 100000; turn++)
			;
	}
}

static void guess_and_sleep(void)
{
	guess();
	usleep(10000);
}

static void show(int unused)
{
	printf("%lx\n", REGISTER(CIPHER));
	fflush(stdout);
}

static void leave_an_answer(int unused)
{
	ask(8, 32);
}

/* No answer reaches other code, and none of theirs reaches us. */
static void interrupted(void)
{
	move_to(0);
	signal(SIGUSR1, show);
	signal(SIGUSR2, leave_an_answer);

	ask(4, 16);
	raise(SIGUSR1);

	raise(SIGUSR2);
	show(0);

	ask(4, 16);
	move_to(1);
	show(0);
	move_to(0);
	show(0);

	ask(4, 16);
	if (!vfork()) {
		show(0);
		leave_an_answer(0);
		_exit(0);
	}
	show(0);
}

static void recover(int unused)
{
	siglongjmp(recovery, 1);
}

/* What precedes the page is the mailbox, not the privileged page. */
static void surroundings(void)
{
	uint64_t seen = 0;

	for (char *at = page - 4096 + KPAC_MAILBOX_SPINS + 8; at < page + 4096; at += 8)
		seen |= *(volatile uint64_t *)at;
	printf("%lx %d", seen, mprotect(page, 4096, PROT_READ | PROT_EXEC));
	signal(SIGSEGV, recover);
	if (!sigsetjmp(recovery, 1))
		printf(" %d", *(volatile char *)(page + 4096));
	printf("\n");
}

static void interrupts(void)
{
	FILE *file = fopen("/proc/interrupts", "r");
	char line[256];

	while (fgets(line, sizeof(line), file))
		if (strstr(line, "pacpl"))
			fputs(line, stdout);
}

int main(int argc, char **argv)
{
	char *header;

	sign_by_svc(4, 16);
	asm volatile("mrs %0, tpidrro_el0" : "=r"(header));
	page = *(char **)(header + KPAC_HEADER_PL);
	if (!page)
		return puts("none") < 0;

#define CASE(name)	if (!strcmp(argv[1], #name)) name()
	CASE(agree);
	CASE(guess);
	CASE(guess_and_sleep);
	CASE(interrupted);
	CASE(surroundings);
	CASE(interrupts);
	return 0;
}
