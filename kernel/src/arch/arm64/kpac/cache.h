/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The signature cache: each thread's table of answers it has had before.
 *
 *   cache_v1.c	the entries for each version of the ABI, and when they need
 *   cache_v2.c	more room;
 *   table.c	how a table gets its pages;
 *   header.c	what a thread has until then;
 *   arena.c	where tables are mapped;
 *   budget.c	how much memory they may have, and whose is taken back.
 *
 * A stub believes whatever it finds in a table, so:
 *
 * - User space can read a table but never write, move or replace it.
 * - Only a signature that the kernel has computed is entered.
 * - A table is written only by its own thread, while that is in the kernel.
 *   A 16-byte load is not atomic on Armv8.0, but no store can overlap it.
 *   Other threads may unmap and free its pages, but it keeps its address.
 * - A stub may be interrupted at any point and resume with a stale header or
 *   hash. So every address in the arena is readable, and any that a probe can
 *   reach holds either zeroes or true entries for this process's key.
 *
 * A request is a function's prologue, so it waits for no lock and does a
 * bounded amount of work. Whatever it has to leave undone only means more
 * misses, and those carry on with it.
 */
#ifndef __ARM64_KPAC_CACHE_H
#define __ARM64_KPAC_CACHE_H

#include <linux/bitops.h>
#include <linux/refcount.h>
#include <linux/wait_bit.h>

#include <asm/cpufeature.h>

#include "kpac.h"
#include "layout.h"

#define KPAC_MIN_ORDER		(PAGE_SHIFT - KPAC_CACHE_SET_SHIFT - 1)

/* Setting up a table costs about as much as this many misses. */
#define KPAC_MISSES_BEFORE_TABLE	16

/* The most that one request adds to a part, or rehashes. */
#define KPAC_PAGES_PER_REQUEST	8

/* A cache's pages are never worth an OOM kill. Page tables take no such flags. */
#define GFP_KPAC		(GFP_KERNEL_ACCOUNT | __GFP_NORETRY | __GFP_NOWARN)

enum kpac_level { KPAC_PROCESS, KPAC_SYSTEM, KPAC_NR_LEVELS };

/* See layout.h. The header is in the first page of KPAC_V1, if there is one. */
enum kpac_part_id { KPAC_V1, KPAC_V2, KPAC_LOG, KPAC_NR_PARTS };

struct kpac_part {
	void **pages;			/* from the header outwards */
	unsigned int nr_pages;
	unsigned int wanted_pages;	/* more than nr_pages while it grows */
	int delay;			/* misses before it may grow; only a hint */
};

/* The key page stores to pairs[room] and counts down. User space can write it all. */
union kpac_log {
	u8 room;
	struct kpac_pair pairs[U8_MAX + 1];
};

struct kpac_table {
	refcount_t users;		/* the owner, and processes that it forked */

	/* These stay until the owner leaves the process. */
	struct task_struct *owner;
	struct kpac_mm *kmm;

	unsigned long busy;		/* bit 0 is the lock for all below */
	unsigned long address;		/* of the header */
	bool wide;			/* its slot has room for KPAC_V1 */
	bool has_header;		/* its own or the common one is mapped */
	unsigned int nr_pages;		/* in all parts */
	struct kpac_part parts[KPAC_NR_PARTS];

	struct {
		u64 hash;
		unsigned int order;	/* of the number of sets */
		unsigned int unsettled;	/* sets from 0 that still follow an old hash */
		unsigned int live;	/* entries */
		unsigned int evictions;	/* since the hash last changed */
		unsigned int reseeds;	/* since the size last changed */
	} v1;

	struct kpac_v2 {
		unsigned int size;	/* in bytes, as stubs see it; 0 for none */
		unsigned int live;	/* entries */
		u32 dice;		/* pseudo-random */
		u8 unsettled;		/* pages from 0 that still follow an old size */
		u8 to_inherit;		/* pages from 0 of the parent's table */
		bool inherited;		/* all that it ever will */
		u8 log_room;		/* as last granted; 0 in a new log */
	} v2;

	/* budget.c. A table is on these lists while it has pages. */
	struct list_head in_pool[KPAC_NR_LEVELS];
	struct list_head lru;
	u64 runtime;			/* the owner's, when last looked at */
	unsigned long ran_at;		/* when that was seen to have changed */
};

/* While the table has pages, this keeps the owner in its process, and so the arena mapped. */
static inline bool kpac_table_trylock(struct kpac_table *table)
{
	return !test_and_set_bit_lock(0, &table->busy);
}

/* For the owner only: no other thread ever waits for the lock. */
static inline void kpac_table_unlock(struct kpac_table *table)
{
	clear_bit_unlock(0, &table->busy);
}

/* For other threads. The owner may be waiting to free the table, and may have on return. */
static inline void kpac_table_let_go(struct kpac_table *table)
{
	clear_and_wake_up_bit(0, &table->busy);
}

/* Without the lock it is only a hint, since the table may be taken meanwhile. */
static inline int kpac_pages_lacking(const struct kpac_table *table, enum kpac_part_id id)
{
	return READ_ONCE(table->parts[id].wanted_pages) - READ_ONCE(table->parts[id].nr_pages);
}

static inline unsigned int kpac_order_to_pages(unsigned int order)
{
	return DIV_ROUND_UP(KPAC_HEADER_SETS + (1UL << (order + KPAC_CACHE_SET_SHIFT)), PAGE_SIZE);
}

/* TPIDRRO_EL0 for a header with a version 2 table of @size below it, or with none. */
static __always_inline unsigned long kpac_tagged(unsigned long header, unsigned long size)
{
	if (!size && !system_supports_address_auth())
		return header | BIT(KPAC_SERVICE_BIT);
	return header | -size << KPAC_V2_MASK_SHIFT;
}

/* arena.c */
struct kpac_mm *kpac_arena_open(void);
unsigned long kpac_arena_common(const struct kpac_mm *kmm);
unsigned long kpac_arena_claim(struct kpac_mm *kmm, bool wide);
bool kpac_map_page(struct mm_struct *mm, unsigned long address, void *page, pgprot_t prot);
bool kpac_arena_map(struct kpac_table *table, enum kpac_part_id id, void *page);
bool kpac_arena_map_log(struct kpac_mm *kmm, unsigned long header, void *page);
bool kpac_arena_try_unmap(struct kpac_table *table);
void kpac_arena_unmap(struct kpac_table *table);

/* budget.c */
struct kpac_table *kpac_table_alloc(struct kpac_mm *kmm, bool wide);
void *kpac_page_alloc(struct kpac_table *table, enum kpac_part_id id);
void kpac_page_free(struct kpac_table *table, enum kpac_part_id id, void *page);
void kpac_table_enlist(struct kpac_table *table);
bool kpac_table_try_empty(struct kpac_table *table);

/* table.c */
void kpac_table_grow(struct kpac_table *table, enum kpac_part_id id, int misses);

/* cache_v1.c and cache_v2.c. The part has all the pages that it wanted. */
void kpac_v1_grown(struct kpac_table *table);
void kpac_v2_grown(struct kpac_table *table);

/* header.c */
struct kpac_mm *kpac_common_open(void);
bool kpac_common_log_renew(struct kpac_mm *kmm, u8 room);
bool kpac_header_provide(struct kpac_table *table);

/* keypage.c */
bool kpac_key_page_open(struct kpac_mm *kmm, struct kpac_header *header);

#endif /* __ARM64_KPAC_CACHE_H */
