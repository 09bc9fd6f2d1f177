// SPDX-License-Identifier: GPL-2.0-only
/* What board-check adds to the self-tests: hardened code under stress, and what requests cost. */
#include "client.h"
#include "cycles.h"

#define CARRY(mode)								\
	extern const char mode##_start[], mode##_end[];				\
	asm(".pushsection .rodata; .globl " #mode "_start, " #mode "_end\n"	\
	    #mode "_start: .incbin \"" CARRIED "/" #mode "\"\n" #mode "_end:\n"	\
	    ".popsection")

CARRY(svc);
CARRY(rcsc);
CARRY(cached);

/* Run hardened.c in @mode, and give what it prints. */
#define RUN(mode, ...) \
	run(mode##_start, mode##_end, (char *[]){ "/proc/self/exe", __VA_ARGS__, NULL })

static const char *run(const char *start, const char *end, char **argv)
{
	static char text[1024];
	int program = memfd_create("hardened", MFD_CLOEXEC), output = memfd_create("output", 0);
	int status;

	CHECK(write(program, start, end - start) == end - start);
	status = IN_CHILD(alarm(300); dup2(output, 1); dup2(output, 2);
			  fexecve(program, argv, environ); perror("exec"); _exit(1));
	CHECK(pread(output, text, sizeof(text) - 1, 0) >= 0);
	if (status)
		printf("# %s\n", WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : text);
	CHECK(!status);
	return text;
}

#define STRESS(mode, requests)	printf("# %s", RUN(mode, #mode, #requests, "5", "gently"))

TEST(stress_in_svc_mode)
{
	STRESS(svc, 500000);
}

TEST(stress_in_cached_mode)
{
	STRESS(cached, 5000000);
}

TEST(stress_in_rcsc_mode)
{
	need_cpus(2);
	set("service_cores", "1");
	STRESS(rcsc, 500000);
}

/* `kpac-rewrite profile --prices` reads these lines. */
static void print_price(const char *name, double cycles)
{
	CHECK(cycles > 0);
	printf("# cycles of %s: %.1f\n", name, cycles);
}

/* On one CPU, since a board's may differ. */
TEST(price_of_a_trap)
{
	pin_to(0);
	print_price("trap", atof(RUN(svc, "time", "200")));
}

TEST(price_of_a_hit)
{
	pin_to(0);
	warm_table();
	print_price("hit", atof(RUN(cached, "time", "10000")));
}

static u64 routine, genuine;

static void just_return(void)
{
}

static void ask_key_page(void)
{
	call_routine(routine, genuine, MODIFIER);
}

static void ask_nobody(void)
{
	call_routine((u64)just_return, genuine, MODIFIER);
}

/* A check, because that writes no log. */
TEST(price_of_a_miss)
{
	need_key_page();
	routine = routine_for(true);
	/* The routines leave one pair in 256 to the kernel. */
	for (u64 pointer = POINTER; !(genuine >> 56); pointer += 4)
		genuine = request(KPAC_SVC_SIGN_CACHED, pointer, MODIFIER);
	print_price("miss", added_cycles(ask_key_page, ask_nobody, 1000));
}

TEST(price_of_a_mailbox_request)
{
	u64 answers = counter("rcsc_ops"), traps = counter("svc_ops");
	double cycles;

	need_service_core();
	open_mailbox();
	cycles = atof(RUN(rcsc, "time", "200"));
	if (counter("rcsc_ops") - answers < counter("svc_ops") - traps)
		skip("the service core answered less than half, as on a busy host");
	print_price("mailbox", cycles);
}
