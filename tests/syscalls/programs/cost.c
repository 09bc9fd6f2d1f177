/* Under icount a nanosecond is an instruction. Prints what a call of getppid() takes. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define ROUNDS 1000

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(void)
{
	long best = 1L << 60;

	for (int run = 0; run < 20; run++) {	/* The best leaves out timer interrupts. */
		long time = now();

		asm volatile(".rept %0; bl getppid; .endr"
			     : : "i"(ROUNDS) : "x0", "x8", "x16", "x17", "x30", "memory");
		time = now() - time;
		best = time < best ? time : best;
	}
	printf("%ld\n", best / ROUNDS);
	return 0;
}
