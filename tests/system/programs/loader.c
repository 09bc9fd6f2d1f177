/*
 * A static PIE program that serves as another's PT_INTERP, as gcompat's loader does. It needs no
 * relocations and no C library, and only shows that its .bss is there, and is clear.
 */
static volatile char bss[100000];
static volatile char data[] = "done\n";

static long system_call(long number, long first, long second, long third)
{
	register long x8 __asm__("x8") = number;
	register long x0 __asm__("x0") = first, x1 __asm__("x1") = second, x2 __asm__("x2") = third;

	__asm__ volatile("svc #0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
	return x0;
}

static __attribute__((noinline)) int is_clear(unsigned at)
{
	return !bss[at]++;
}

static __attribute__((noinline)) int all_are_clear(void)
{
	unsigned count = 0;

	for (unsigned at = 0; at < sizeof(bss); at++)
		count += is_clear(at);
	return count == sizeof(bss);
}

void _start(void)
{
	if (all_are_clear())
		system_call(64, 1, (long)data, sizeof(data) - 1);
	system_call(94, 0, 0, 0);
	__builtin_unreachable();
}
