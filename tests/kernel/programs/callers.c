/* Spends its time in inner(), which middle() and outer() call, for a profiler to find. */
#include <time.h>

static volatile unsigned long sink;

__attribute__((noipa)) static void leaf(void)
{
	sink++;
}

__attribute__((noipa)) static void inner(void)
{
	leaf();
	for (int i = 0; i < 1000000; i++)
		sink++;
}

__attribute__((noipa)) static void middle(void)
{
	inner();
	sink++;
}

__attribute__((noipa)) static void outer(void)
{
	middle();
	sink++;
}

int main(void)
{
	while (clock() < CLOCKS_PER_SEC / 2)
		outer();
	return 0;
}
