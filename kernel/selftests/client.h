/* SPDX-License-Identifier: GPL-2.0-only */
/* The user side of the KPAC ABI in C, step by step, so that a test can stop in between. */
#ifndef CLIENT_H
#define CLIENT_H

#include <asm/kpac_abi.h>

#include "harness.h"

#define POINTER		0x0000aaaabbbb1234UL
#define MODIFIER	0x0000ffffcccc5670UL

struct header {
	u64 hash;
	struct mailbox *mailbox;
	u64 sign, auth;
};

struct entry {
	u64 pointer, check;
};

struct mailbox {
	volatile u64 status, plain, tweak, cipher;
	volatile uint32_t spins;
};

/* x16 with x17. @kind goes in x8. */
#define request_as(kind, immediate, pointer, modifier)				\
({										\
	u64 __pointer = (pointer), __modifier = (modifier);			\
	register u64 __x8 asm("x8") = (kind);					\
	register u64 __x16 asm("x16") = __pointer;				\
	register u64 __x17 asm("x17") = __modifier;				\
										\
	asm volatile("svc %3" : "+r"(__x16) : "r"(__x17), "r"(__x8), "i"(immediate) : "memory"); \
	(u64)__x16;								\
})

/* In version 1. */
#define request(immediate, pointer, modifier)	request_as(0, immediate, pointer, modifier)

static inline u64 header_register(void)
{
	u64 value;

	asm volatile("mrs %0, tpidrro_el0" : "=r"(value) : : "memory");
	return value;
}

/* With only a version 2 tag. NULL for the blank one, which alone starts no page. */
static inline struct header *header(void)
{
	u64 value = header_register();

	if (!(value >> KPAC_V2_BIT))
		value &= ~(1UL << KPAC_SERVICE_BIT);	/* a window may lie above bit 48 */
	return value % 4096 ? NULL : (struct header *)value;
}

/* x30 with SP, which is @modifier for that instruction: signals need an alternate stack. */
u64 svc_sign(u64 pointer, u64 modifier);
u64 svc_auth(u64 pointer, u64 modifier);
extern const char svc_auth_instruction[];

/* A signed pointer that is certain to be wrong. */
u64 forge(u64 pointer, u64 modifier);

/* Is this the wait status of a process whose request failed? */
bool was_rejected(int status);
void need_sigill(void);

struct entry *cache_set(const struct header *header, u64 hash, u64 pointer, u64 modifier);
bool cache_holds(u64 pointer, u64 modifier, u64 *signed_pointer);
u64 cached_sign(u64 pointer, u64 modifier);
u64 cached_auth(u64 pointer, u64 modifier);
size_t cache_sets(void);
struct header *warm_cache(void);
int sign_many(int count);

bool mailbox_ask(u64 op, u64 pointer, u64 modifier, u64 *result);
bool mailbox_insist(u64 op, u64 pointer, u64 modifier, u64 *result);
u64 rcsc_sign(u64 pointer, u64 modifier);
u64 rcsc_auth(u64 pointer, u64 modifier);
void need_service_core(void);
struct mailbox *open_mailbox(void);
bool is_served(double seconds);
void check_served(void);

#endif
