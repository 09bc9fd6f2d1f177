// SPDX-License-Identifier: GPL-2.0-only
/*
 * The entries of version 2 tables, and the log that most come from. See cache.h.
 *
 * A pair has two places, and a hit in the second costs more than twice as much.
 * The kernel sees no hits, so it cannot put the busiest pairs first. It keeps
 * tables sparse, and lets pairs that are no longer asked for drop out.
 */
#include <linux/mm.h>
#include <linux/ptrace.h>

#include "cache.h"

/* A table doubles when more than one place in this many is taken. */
#define SPARSENESS		4

/* See demote(). The chance is one in so many, if the other place is free or taken. */
#define KEEP_IF_FREE		2
#define KEEP_IF_TAKEN		4

/* A longer log saves traps, but a pair goes on missing while it waits there. */
#define LOG_ROOM		32

/* A thread without a table must make about this many signatures to get one. */
#define COMMON_LOG_ROOM		64

/* A trap that ends a run of the key page stands for this many misses. */
#define MISSES_PER_LOG		8

#define PAIRS_PER_PAGE		(PAGE_SIZE / sizeof(struct kpac_pair))

static_assert(sizeof(struct kpac_pair) == KPAC_CACHE_ENTRY_SIZE);
static_assert(sizeof(union kpac_log) <= SZ_4K);

/* A table's geometry, which the compiler may keep in registers while pairs are stored. */
struct view {
	void **pages;
	unsigned long mask;
};

static __always_inline struct view view_of(const struct kpac_table *table)
{
	return (struct view){ table->parts[KPAC_V2].pages, table->v2.size - 1 };
}

/* These three are the same computation as in the stubs. */
static __always_inline struct kpac_pair *place(struct view view, u64 index)
{
	return view.pages[(index & view.mask) >> PAGE_SHIFT] +
	       (~index & (PAGE_SIZE - sizeof(struct kpac_pair)));
}

static __always_inline struct kpac_pair *first_place(struct view view, struct kpac_pair pair)
{
	return place(view, pair.modifier + (pair.pointer << KPAC_V2_POINTER_SHIFT));
}

static __always_inline struct kpac_pair *second_place(struct view view, struct kpac_pair pair)
{
	u64 folded = pair.pointer + (pair.pointer >> KPAC_V2_FOLD_SHIFT);

	return place(view, pair.modifier - (folded << KPAC_V2_POINTER_SHIFT));
}

static __always_inline bool is_same(struct kpac_pair a, struct kpac_pair b)
{
	return a.pointer == b.pointer && a.modifier == b.modifier;
}

static __always_inline bool may_enter(struct kpac_pair pair)
{
	return pair.modifier && IS_ALIGNED(pair.modifier, sizeof(pair));
}

/*
 * @pair has lost its place to a newer one. If it is busy and is dropped, it will
 * miss and take its first place back, perhaps from an idle pair; in its second
 * it would stay for good. But two busy pairs must not go on like that, so
 * sometimes it moves to its other place.
 */
static noinline void demote(struct kpac_table *table, struct kpac_pair pair,
			    const struct kpac_pair *lost)
{
	struct kpac_pair *other = first_place(view_of(table), pair);

	if (other == lost)
		other = second_place(view_of(table), pair);

	table->v2.dice = table->v2.dice * 1664525 + 1013904223;
	if (other != lost &&
	    !reciprocal_scale(table->v2.dice, other->modifier ? KEEP_IF_TAKEN : KEEP_IF_FREE)) {
		swap(*other, pair);
		if (!pair.modifier) {
			table->v2.live++;
			return;
		}
	}
	this_cpu_inc(kpac_stats[KPAC_CACHE_EVICTIONS]);
}

static __always_inline void insert(struct kpac_table *table, struct kpac_pair *first,
				   struct kpac_pair pair)
{
	swap(*first, pair);
	if (likely(!pair.modifier))
		table->v2.live++;
	else
		demote(table, pair, first);
}

/* Find a place for a pair that is counted as live. It ousts none from a first place. */
static __always_inline void settle(struct kpac_table *table, struct view view,
				   struct kpac_pair pair)
{
	struct kpac_pair *at;

	for (;;) {
		at = first_place(view, pair);
		if (likely(!at->modifier)) {
			*at = pair;
			return;
		}
		if (first_place(view, *at) == at)
			break;
		swap(*at, pair);
	}

	if (!is_same(*at, pair))
		at = second_place(view, pair);
	if (at->modifier)
		table->v2.live--;
	else
		*at = pair;
}

static noinline void rehash_some(struct kpac_table *table)
{
	struct view view = view_of(table);

	for (int i = 0; i < KPAC_PAGES_PER_REQUEST && table->v2.unsettled; i++) {
		struct kpac_pair *at = view.pages[--table->v2.unsettled];
		struct kpac_pair *end = at + PAIRS_PER_PAGE;

		for (; at < end; at++) {
			struct kpac_pair pair = {};

			if (likely(!at->modifier) || first_place(view, *at) == at)
				continue;
			swap(*at, pair);
			settle(table, view, pair);
		}
	}
}

static void want_pages(struct kpac_table *table, unsigned long pages)
{
	unsigned long most = min(1 << (table->kmm->max_order + KPAC_CACHE_SET_SHIFT),
				 KPAC_V2_MAX_SIZE);

	pages = min(pages, DIV_ROUND_UP(most, PAGE_SIZE));
	if (!kpac_pages_lacking(table, KPAC_V2) && pages > table->parts[KPAC_V2].nr_pages)
		WRITE_ONCE(table->parts[KPAC_V2].wanted_pages, pages);
}

void kpac_v2_grown(struct kpac_table *table)
{
	table->v2.unsettled = table->v2.size / PAGE_SIZE;
	table->v2.size = table->parts[KPAC_V2].nr_pages * PAGE_SIZE;
}

static void copy_some(struct kpac_table *table, const struct kpac_table *parent)
{
	struct view view = view_of(table);

	/* It may have been taken since, and started again. */
	table->v2.to_inherit = min_t(int, table->v2.to_inherit, parent->v2.size / PAGE_SIZE);

	for (int i = 0; i < KPAC_PAGES_PER_REQUEST && table->v2.to_inherit; i++) {
		const struct kpac_pair *at = parent->parts[KPAC_V2].pages[--table->v2.to_inherit];
		const struct kpac_pair *end = at + PAIRS_PER_PAGE;

		for (; at < end; at++) {
			if (unlikely(at->modifier)) {
				table->v2.live++;
				settle(table, view, *at);
			}
		}
	}
}

/* The parent's table also tells what it has run since the fork, which a sandbox must not see. */
static bool may_read(const struct kpac_table *parent)
{
#ifdef CONFIG_SECCOMP
	if (current->seccomp.mode != READ_ONCE(parent->owner->seccomp.mode) ||
	    current->seccomp.filter != READ_ONCE(parent->owner->seccomp.filter))
		return false;
#endif
	return ptrace_may_access(parent->owner, PTRACE_MODE_READ_REALCREDS | PTRACE_MODE_NOAUDIT);
}

/*
 * A forked child may copy the table of the thread that forked it. Most children
 * run other code than their parents, or soon call exec, and would only pay for
 * that. So it waits until it has trapped for a @pair that the parent has.
 * Returns false once there is no more to be had.
 */
static bool inherit_some(struct kpac_table *table, const struct kpac_table *parent,
			 struct kpac_pair pair)
{
	if (parent->v2.size < table->v2.size)
		return false;
	/* A security module may log a refusal, so it is asked only when there is a gain. */
	if (!table->v2.to_inherit && !is_same(*first_place(view_of(parent), pair), pair))
		return true;
	if (!may_read(parent))
		return false;

	if (!table->v2.to_inherit)
		table->v2.to_inherit = parent->v2.size / PAGE_SIZE;

	want_pages(table, parent->v2.size / PAGE_SIZE);
	if (!kpac_pages_lacking(table, KPAC_V2))
		copy_some(table, parent);
	return table->v2.to_inherit;
}

static noinline void look_at_parent(struct kpac_table *table, struct kpac_pair pair)
{
	struct kpac_table *parent = table->kmm->parent;

	if (kpac_table_trylock(parent)) {
		table->v2.inherited = !inherit_some(table, parent, pair);
		kpac_table_let_go(parent);
	}
}

/*
 * Enter what the key page has signed. Anyone can write the log, so each pair is
 * read once and signed again. The first false one ends it, in *@forged: to go
 * on would allow many guesses for one failure.
 *
 * Interrupts are masked for all of it, which is at most LOG_ROOM hashes.
 */
static KPAC_HANDLES_KEY bool drain(struct kpac_table *table, struct kpac_pair *forged)
{
	union kpac_log *log = table->parts[KPAC_LOG].pages[0];
	const struct kpac_pair *next = &log->pairs[table->v2.log_room];
	const struct kpac_pair *end = &log->pairs[READ_ONCE(log->room)];
	const struct kpac_key *key = kpac_key_of(current);
	struct view view = view_of(table);

	if (next > end)
		this_cpu_add(kpac_stats[KPAC_LOG_ENTRIES], next - end);
	table->v2.log_room = LOG_ROOM;
	WRITE_ONCE(log->room, LOG_ROOM);

	for (; next > end; next--) {
		struct kpac_pair pair = { READ_ONCE(next->pointer), READ_ONCE(next->modifier) };
		struct kpac_pair *first = first_place(view, pair);

		if (is_same(*first, pair) || unlikely(!may_enter(pair)))
			continue;
		if (unlikely(kpac_sign(key, pair.pointer, pair.modifier) != pair.pointer)) {
			*forged = pair;
			return false;
		}
		insert(table, first, pair);
	}
	return true;
}

static bool update(struct kpac_table *table, struct kpac_pair *pair)
{
	struct kpac_pair *first;
	bool genuine = true;

	if (unlikely(table->v2.unsettled))
		rehash_some(table);
	if (table->parts[KPAC_LOG].nr_pages)
		kpac_unobserved(genuine = drain(table, pair));
	if (!genuine)
		return false;

	first = first_place(view_of(table), *pair);
	if (may_enter(*pair) && !is_same(*first, *pair))
		insert(table, first, *pair);

	if (table->kmm->parent && !table->v2.inherited)
		look_at_parent(table, *pair);
	if (table->v2.live * SPARSENESS > table->v2.size / sizeof(*pair) && !table->v2.unsettled)
		want_pages(table, table->v2.size / PAGE_SIZE * 2);
	return true;
}

/* Has the current thread, which has no table, done enough to deserve one? */
static bool is_busy(struct kpac_mm *kmm)
{
	struct kpac_thread *thread = &current->thread.kpac;

	if (!kmm->key_page) {
		if (++thread->misses < KPAC_MISSES_BEFORE_TABLE)
			return false;
		thread->misses = 0;
		return true;
	}

	/* A program's first thread nearly always will, so spare it the common log. */
	if (!(current->flags & PF_FORKNOEXEC) && !READ_ONCE(kmm->common_log))
		return true;
	return kpac_common_log_renew(kmm, COMMON_LOG_ROOM);
}

/* A table with no log would trap at each miss, so that comes first. */
static noinline void grow_some(struct kpac_table *table)
{
	bool logs = table->kmm->key_page;

	if (logs && kpac_pages_lacking(table, KPAC_LOG))
		kpac_table_grow(table, KPAC_LOG, MISSES_PER_LOG);
	if (!logs || !kpac_pages_lacking(table, KPAC_LOG))
		kpac_table_grow(table, KPAC_V2, logs ? MISSES_PER_LOG : 1);
}

/*
 * Remember a request of the current thread that has just succeeded, and those
 * in its log. Returns false, with the culprit in *@pair, if one was forged.
 */
bool kpac_v2_fill(struct kpac_pair *pair)
{
	struct kpac_thread *thread = &current->thread.kpac;
	struct kpac_table *table = thread->table;
	bool genuine = true, has_header;
	struct kpac_mm *kmm;

	if (likely(table && READ_ONCE(table->v2.size)))
		kmm = table->kmm;
	else
		kmm = kpac_common_open();
	if (!kmm)
		return true;

	if (unlikely(!table)) {
		thread->header = kpac_common_header(kmm);
		if (!is_busy(kmm))
			return true;
		thread->table = table = kpac_table_alloc(kmm, false);
		if (!table)
			goto stay_common;
	}

	if (unlikely(kpac_pages_lacking(table, KPAC_V2) ||
		     (kmm->key_page && kpac_pages_lacking(table, KPAC_LOG))))
		grow_some(table);
	if (unlikely(!kpac_table_trylock(table)))
		goto stay_common;

	if (likely(table->v2.size))
		genuine = update(table, pair);
	has_header = table->has_header;
	thread->header = kpac_tagged(table->address, table->v2.size);
	kpac_table_unlock(table);
	if (likely(has_header))
		return genuine;

stay_common:
	thread->header = kpac_common_header(kmm);
	if (kmm->key_page)
		kpac_common_log_renew(kmm, U8_MAX);
	return true;
}
