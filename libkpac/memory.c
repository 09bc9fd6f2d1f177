// SPDX-License-Identifier: MIT
/*
 * A compiler calls these for a large struct. The process's own may be a sanitizer's, and not ready.
 * They are volatile so that it does not turn each loop into a call to itself.
 */
#include <stddef.h>

void *memset(void *start, int byte, size_t size)
{
	for (volatile char *to = start; size--;)
		*to++ = byte;
	return start;
}

void *memcpy(void *start, const void *source, size_t size)
{
	const char *from = source;

	for (volatile char *to = start; size--;)
		*to++ = *from++;
	return start;
}
