/* SPDX-License-Identifier: GPL-2.0-only */
#include <stdint.h>

struct chain;
typedef uint64_t work_t(uint64_t seed, int depth, const struct chain *chain);

/* The functions that a call may go on to. The result does not depend on them. */
struct chain {
	int length;
	work_t *links[8];
};

work_t work_plain, work_svc, work_rcsc, work_cached, work_pacpl;
work_t work_rcsc_race_free, work_cached_v1, work_cached_v2;

#define REQUESTS(depth)	(2 * ((2UL << (depth)) - 1))
