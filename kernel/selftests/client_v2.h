/* SPDX-License-Identifier: GPL-2.0-only */
/* The user side of version 2 of the cache, step by step. */
#ifndef CLIENT_V2_H
#define CLIENT_V2_H

#include "client.h"

struct pair {
	u64 pointer, modifier;
};

/* How the current thread's requests were answered. */
extern __thread struct tally {
	long first, second, key_page, traps;
} tally;

#define request_v2(...)	request_as(KPAC_REQUEST_V2, __VA_ARGS__)

static inline bool is_tagged(const struct header *header)
{
	return (u64)header >> KPAC_V2_BIT;
}

static inline char *untagged(const struct header *header)
{
	return (char *)((u64)header & KPAC_ADDRESS_MASK);
}

/* Run a routine of the key page. It comes back to routine_return. */
u64 call_routine(u64 routine, u64 pointer, u64 modifier);
extern const char routine_return[];

size_t table_size(void);
const struct pair *place_of(const struct header *header, int probe, u64 pointer, u64 modifier);
int probes_for(u64 pointer, u64 modifier);
u64 v2_sign(u64 pointer, u64 modifier);
u64 v2_auth(u64 pointer, u64 modifier);
struct tally call_many(int count);
struct header *warm_v2(void);
void empty_log(void);
void need_key_page(void);

#endif
