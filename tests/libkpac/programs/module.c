/* A library that, like a FIPS module, holds MARK and aborts unless its code is as it was built. */
#include <stdint.h>
#include <stdlib.h>

#define PACIASP 0xd503233f

#define ONE(n)		int function_##n(int (*other)(void)) { return other() + 1; }
#define FOUR(n)		ONE(n##0) ONE(n##1) ONE(n##2) ONE(n##3)
#define SIXTEEN(n)	FOUR(n##0) FOUR(n##1) FOUR(n##2) FOUR(n##3)

SIXTEEN(0) SIXTEEN(1) SIXTEEN(2) SIXTEEN(3)

const struct __attribute__((packed, aligned(64))) {
	char before[OFFSET], mark[sizeof(MARK)];
} marked = { "", MARK };

__attribute__((constructor)) static void test_integrity(void)
{
	if (*(volatile uint32_t *)function_000 != PACIASP)
		abort();
}
