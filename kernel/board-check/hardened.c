// SPDX-License-Identifier: GPL-2.0-only
/*
 * With stress.c, the program that board-check carries once for each mode, as the rewriter
 * leaves it. "time CALLS" prints the cycles of a request. Other arguments go to stress.c.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cycles.h"

/* A static program has one mode. */
#define WORK work_plain
#include "work.c"
#define SAME(name) work_t name __attribute__((alias("work_plain")))
SAME(work_svc);
SAME(work_rcsc);
SAME(work_rcsc_race_free);
SAME(work_cached);
SAME(work_cached_v1);
SAME(work_cached_v2);
SAME(work_pacpl);

static void nothing(void)
{
}

/* A call that the rewriter cannot follow makes it sign. */
static void (*volatile callee)(void) = nothing;

static void signed_call(void)
{
	callee();
	asm volatile("");
}

__attribute__((target("branch-protection=none"))) static void plain_call(void)
{
	callee();
	asm volatile("nop; nop");	/* what PACIASP and AUTIASP were */
}

int __real_main(int argc, char **argv);

int __wrap_main(int argc, char **argv)
{
	void (*volatile with)(void) = signed_call, (*volatile without)(void) = plain_call;

	if (argc != 3 || strcmp(argv[1], "time"))
		return __real_main(argc, argv);

	printf("%.1f\n", added_cycles(with, without, atoi(argv[2])) / 2);
	return 0;
}
