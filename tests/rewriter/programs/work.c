/* Ordinary code in many shapes. With an argument, it overwrites a return address. */
#include <alloca.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../support/attacker.h"

#define KEEP __attribute__((noinline))

#ifdef BSS
char big[BSS];
#endif
static __thread long per_thread = 3;
static jmp_buf way_out;
static int constructed;

__attribute__((constructor)) static void construct(void)
{
	constructed = getenv("NO_SUCH_VARIABLE") ? 1 : 2;
}

KEEP static long fibonacci(long n)
{
	return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

KEEP static long sum(int count, ...)
{
	va_list list;
	long total = 0;

	va_start(list, count);
	while (count--)
		total += fibonacci(va_arg(list, int));
	va_end(list);
	return total;
}

KEEP static long choose(int which, long n)
{
	switch (which) {
	case 0: return fibonacci(n) * 3;
	case 1: return sum(2, 4, 5) - n;
	case 2: return n << 3;
	case 3: return printf("three\n");
	case 4: return fibonacci(n + 1);
	case 5: return atol("55") ^ n;
	case 6: return per_thread++;
	case 7: return sum(1, 9) / n;
	case 8: return n % 7;
	case 9: return fibonacci(n) + fibonacci(3);
	case 10: return strtol("a", NULL, 16) + n;
	case 11: return n * n;
	}
	return -1;
}

KEEP static long frames(int size)
{
	char large[70000], *dynamic = alloca(size);

	snprintf(large, sizeof(large), "%d", size);
	snprintf(dynamic, size, "%.8s!", large);
	return strlen(dynamic);
}

KEEP static int compare(const void *left, const void *right)
{
	return fibonacci(*(const int *)left) - fibonacci(*(const int *)right);
}

KEEP static void leave(int depth)
{
	if (!depth)
		longjmp(way_out, 1);
	if (depth > 0)
		leave(depth - 1);
	per_thread++;
}

KEEP static long caller_is_plain(void)
{
	return fibonacci(2) && (unsigned long)__builtin_return_address(0) >> 48 == 0;
}

/* A function that read its own slot would get no added signing. */
static void bump(long *frame)
{
	frame[1] += 4;
}

static void (*volatile stray_write)(long *) = bump;

KEEP static void corrupt(void)
{
	fibonacci(3);
	stray_write(attacked_record());
	fibonacci(per_thread);
	per_thread++;
}

int main(int argc, char **argv)
{
	int numbers[] = {9, 3, 12, 5, 7};

	if (argc > 1)
		corrupt();
#ifdef BSS
	big[BSS - 1] = 1;
#endif
	for (int which = 0; which < 13; which++)
		printf("%ld ", choose(which, 10));
	qsort(numbers, 5, sizeof(*numbers), compare);
	if (!setjmp(way_out))
		leave(5);
	printf("%d %ld %ld %d done\n", numbers[4], frames(100), caller_is_plain(), constructed);
	return 0;
}
