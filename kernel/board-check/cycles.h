/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Counts cycles with no PMU, which many kernels lack or keep from users. An addition
 * that needs the one before takes a cycle, so a chain of them tells the clock's rate.
 */
#include <time.h>

#define BATCHES		200
#define ADDITIONS	100000

static double nanoseconds(void (*function)(void), int times)
{
	struct timespec start, end;

	clock_gettime(CLOCK_MONOTONIC, &start);
	while (times--)
		function();
	clock_gettime(CLOCK_MONOTONIC, &end);
	return (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
}

static void additions(void)
{
	unsigned long sum = 1;

	asm volatile(".rept 1000; add %0, %0, %0; .endr" : "+r"(sum));
}

static double least(double a, double b)
{
	return a < b ? a : b;
}

/* What @function takes beyond @baseline. The best batch had no interrupt, and the full clock. */
static double added_cycles(void (*function)(void), void (*baseline)(void), int times)
{
	double chain = 1e18, with = 1e18, without = 1e18;

	for (int i = 0; i < BATCHES; i++) {
		chain = least(chain, nanoseconds(additions, ADDITIONS / 1000));
		with = least(with, nanoseconds(function, times));
		without = least(without, nanoseconds(baseline, times));
	}
	return (with - without) / times / (chain / ADDITIONS);
}
