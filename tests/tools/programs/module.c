/*
 * The shape of BoringSSL's FIPS module: a constructor inside a stretch of code hands on that
 * stretch's ends, a stored value and the name of the test. The test fills the value in.
 */
#include <stdio.h>

#define HIDDEN __attribute__((visibility(VISIBILITY)))
#define IN_MODULE __attribute__((noinline, section(".text.module")))

extern const char module_start[] HIDDEN, module_end[] HIDDEN;
extern const char constants_start[] HIDDEN, constants_end[] HIDDEN, stored[] HIDDEN;

__attribute__((noinline)) int outside_before(void)
{
	return 1 + puts("before");
}

asm(".pushsection .rodata\n"
    ".global constants_start, constants_end, stored\n"
    "constants_start: .ascii \"some constants\"\n"
    "constants_end: .byte 0\n"
    "stored: .ascii \"the value that the test fills in\"\n"
    ".section .text.module, \"ax\"\n"
    ".global module_start\n"
    "module_start:\n"
    ".popsection");

IN_MODULE __attribute__((constructor)) static void inside_test(void)
{
	printf("%s %p %p %p\n", "FIPS integrity test", module_start, module_end, stored);
	printf("%p %p %p\n", constants_start, constants_end, (void *)outside_before);
	asm volatile("");
}

IN_MODULE long inside_other(void)
{
	register long number asm("x8") = 172, result asm("x0");

	puts(__builtin_return_address(0));
	asm volatile("svc #0" : "=r"(result) : "r"(number));
	return result;
}

asm(".pushsection .text.module, \"ax\"\n"
    ".global module_end\n"
    "module_end:\n"
    ".popsection");

IN_MODULE int outside_after(void)
{
	return 1 + puts("after");
}
