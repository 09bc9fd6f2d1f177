// SPDX-License-Identifier: GPL-2.0-only
/* Built once for each mode, as WORK. Every call makes two requests. */
#include "work.h"

uint64_t WORK(uint64_t seed, int depth, const struct chain *chain)
{
	/* Frames of many sizes, so that the cache has to grow and evict. */
	volatile uint64_t *frame = __builtin_alloca(16 + (seed >> 20 & 0x70));
	work_t *next = chain->links[(seed >> 32) % chain->length];

	*frame = seed * 6364136223846793005 + 1442695040888963407;
	if (depth)
		*frame += next(*frame, depth - 1, chain) ^ next(~*frame, depth - 1, chain) >> 1;
	return *frame;
}
