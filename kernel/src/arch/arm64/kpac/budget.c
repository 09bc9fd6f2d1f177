// SPDX-License-Identifier: GPL-2.0-only
/*
 * The memory in tables. It has a cap in each process and one for the system,
 * and it gives way to all other uses: a table can be taken whole from any
 * thread, which then starts again with a small one.
 *
 * The kernel sees no hits, so it cannot tell which tables are in use. It takes
 * those whose owners have not run since it last looked, as a clock algorithm
 * does with pages.
 */
#include <linux/jiffies.h>
#include <linux/list_lru.h>
#include <linux/mm.h>
#include <linux/shrinker.h>
#include <linux/slab.h>
#include <linux/swap.h>

#include "cache.h"
#include "compat.h"

#define LOOKS_PER_REQUEST	64
#define MISSES_BEFORE_RETRY	64
#define LONG_IDLE		HZ

static struct kmem_cache *table_cache __ro_after_init;
static struct list_lru reclaimable;
static struct kpac_pool system_pool;

void kpac_pool_init(struct kpac_pool *pool)
{
	spin_lock_init(&pool->lock);
	INIT_LIST_HEAD(&pool->tables);
}

static struct kpac_pool *pool_of(const struct kpac_table *table, enum kpac_level level)
{
	return level == KPAC_PROCESS ? &table->kmm->pool : &system_pool;
}

static long cap_of(const struct kpac_table *table, enum kpac_level level)
{
	if (level == KPAC_PROCESS)
		return table->kmm->max_pages;
	return READ_ONCE(kpac_cache_total_kb) / (PAGE_SIZE / SZ_1K);
}

static void account(struct kpac_table *table, long pages)
{
	atomic_long_add(pages, &table->kmm->pool.pages);
	atomic_long_add(pages, &system_pool.pages);
	add_mm_counter(table->kmm->mm, MM_ANONPAGES, pages);
	this_cpu_add(kpac_stats[KPAC_CACHE_BYTES], pages * PAGE_SIZE);
}

/* @table has just got its first page. */
void kpac_table_enlist(struct kpac_table *table)
{
	enum kpac_level level;

	for (level = 0; level < KPAC_NR_LEVELS; level++) {
		struct kpac_pool *pool = pool_of(table, level);

		spin_lock(&pool->lock);
		list_add_tail(&table->in_pool[level], &pool->tables);
		spin_unlock(&pool->lock);
	}
	list_lru_add_obj(&reclaimable, &table->lru);
}

static void start_anew(struct kpac_table *table)
{
	for (enum kpac_part_id id = 0; id < KPAC_NR_PARTS; id++) {
		WRITE_ONCE(table->parts[id].nr_pages, 0);
		WRITE_ONCE(table->parts[id].wanted_pages, 1);
	}
	table->nr_pages = 0;
	table->has_header = false;
	table->v2 = (struct kpac_v2){};
}

static void delist(struct kpac_table *table)
{
	enum kpac_level level;

	list_lru_del_obj(&reclaimable, &table->lru);
	for (level = 0; level < KPAC_NR_LEVELS; level++) {
		struct kpac_pool *pool = pool_of(table, level);

		spin_lock(&pool->lock);
		list_del(&table->in_pool[level]);
		spin_unlock(&pool->lock);
	}
}

/* Free the pages of a table that is locked and unmapped. */
static void empty(struct kpac_table *table)
{
	if (table->nr_pages)
		delist(table);

	account(table, -(long)table->nr_pages);
	for (enum kpac_part_id id = 0; id < KPAC_NR_PARTS; id++) {
		for (unsigned int i = 0; i < table->parts[id].nr_pages; i++)
			free_page((unsigned long)table->parts[id].pages[i]);
	}
	start_anew(table);
}

/* Unmap and free the pages of a locked table, unless that would have to wait. */
bool kpac_table_try_empty(struct kpac_table *table)
{
	if (!kpac_arena_try_unmap(table))
		return false;

	empty(table);
	return true;
}

/* Take the pages of a locked table, and unlock it. Returns how many there were. */
static unsigned int take(struct kpac_table *table)
{
	unsigned int pages = table->nr_pages;

	if (kpac_table_try_empty(table)) {
		for (enum kpac_part_id id = 0; id < KPAC_NR_PARTS; id++)
			WRITE_ONCE(table->parts[id].delay, KPAC_MISSES_BEFORE_TABLE);
		this_cpu_inc(kpac_stats[KPAC_CACHE_RECLAIMS]);
	} else {
		pages = 0;
	}
	kpac_table_let_go(table);
	return pages;
}

/* Lock @table if its owner has not run since the last look. */
static bool lock_if_idle(struct kpac_table *table)
{
	u64 runtime;

	if (!kpac_table_trylock(table))
		return false;

	runtime = READ_ONCE(table->owner->se.sum_exec_runtime);
	if (runtime == table->runtime)
		return true;

	table->runtime = runtime;
	table->ran_at = jiffies;
	kpac_table_let_go(table);
	return false;
}

/*
 * Where the cap is too small for the threads that are at work, they would take
 * each other's tables in turn. So of those that only nap, one with less takes
 * from one with more, and the sizes even out.
 */
static bool must_yield(const struct kpac_table *table, unsigned int asker_pages)
{
	if (task_is_running(table->owner))
		return false;
	return table->nr_pages > asker_pages || time_after(jiffies, table->ran_at + LONG_IDLE);
}

static bool make_room(const struct kpac_table *asker, int lacking, enum kpac_level level)
{
	struct kpac_pool *pool = pool_of(asker, level);
	struct kpac_table *table, *victim = NULL, *first = NULL;
	/* The smallest version 2 table has two pages, which it asks for one by one. */
	unsigned int asker_pages = READ_ONCE(asker->nr_pages) + max(lacking, 2);
	int looks = LOOKS_PER_REQUEST;

	spin_lock(&pool->lock);
	while (!victim && looks-- && !list_empty(&pool->tables)) {
		table = list_first_entry(&pool->tables, struct kpac_table, in_pool[level]);
		if (table == first)
			break;
		first = first ?: table;

		list_rotate_left(&pool->tables);
		if (!lock_if_idle(table))
			continue;
		if (must_yield(table, asker_pages))
			victim = table;
		else
			kpac_table_let_go(table);
	}
	spin_unlock(&pool->lock);

	return victim && take(victim);
}

/*
 * A zeroed page for the current thread's table, which must not be locked, so
 * that reclaim can have it meanwhile. There is none unless the caps have room
 * for all that the part lacks.
 */
void *kpac_page_alloc(struct kpac_table *table, enum kpac_part_id id)
{
	int lacking = kpac_pages_lacking(table, id);
	enum kpac_level level;
	void *page;

	account(table, 1);
	for (level = 0; level < KPAC_NR_LEVELS; level++) {
		long others = atomic_long_read(&pool_of(table, level)->pages) - 1;

		if (others + lacking > cap_of(table, level)) {
			account(table, -1);
			if (!make_room(table, lacking, level))
				WRITE_ONCE(table->parts[id].delay, MISSES_BEFORE_RETRY);
			return NULL;
		}
	}

	page = (void *)get_zeroed_page(GFP_KPAC);
	if (!page)
		kpac_page_free(table, id, NULL);
	return page;
}

/* Give back a page that could not be added. */
void kpac_page_free(struct kpac_table *table, enum kpac_part_id id, void *page)
{
	free_page((unsigned long)page);
	account(table, -1);
	WRITE_ONCE(table->parts[id].delay, MISSES_BEFORE_RETRY);
}

/* A table for the current thread, with a slot but no pages yet; or NULL. */
struct kpac_table *kpac_table_alloc(struct kpac_mm *kmm, bool wide)
{
	unsigned long address = kmm ? kpac_arena_claim(kmm, wide) : 0;
	struct kpac_table *table;

	if (!address)
		return NULL;

	table = kmem_cache_alloc_lru(table_cache, &reclaimable, GFP_KPAC | __GFP_ZERO);
	if (!table)
		return NULL;

	refcount_set(&table->users, 1);
	table->owner = current;
	table->kmm = kmm;
	table->address = address;
	table->wide = wide;
	start_anew(table);
	INIT_LIST_HEAD(&table->lru);
	return table;
}

/* The owner is leaving its process. */
void kpac_table_leave(struct kpac_table *table)
{
	wait_on_bit_lock(&table->busy, 0, TASK_UNINTERRUPTIBLE);
	kpac_arena_unmap(table);
	empty(table);
	for (enum kpac_part_id id = 0; id < KPAC_NR_PARTS; id++)
		kfree(table->parts[id].pages);
	kpac_table_unlock(table);
	kpac_table_put(table);
}

/* A reference keeps the record, but none of its pages. */
struct kpac_table *kpac_table_get(struct kpac_table *table)
{
	if (table)
		refcount_inc(&table->users);
	return table;
}

void kpac_table_put(struct kpac_table *table)
{
	if (table && refcount_dec_and_test(&table->users))
		kmem_cache_free(table_cache, table);
}

static unsigned long shrinker_count(struct shrinker *shrinker, struct shrink_control *sc)
{
	return list_lru_shrink_count(&reclaimable, sc) ?: SHRINK_EMPTY;
}

static enum lru_status choose(LRU_WALK_PARAMETERS(item, victim))
{
	struct kpac_table *table = container_of(item, struct kpac_table, lru);

	if (!*(struct kpac_table **)victim && lock_if_idle(table))
		*(struct kpac_table **)victim = table;
	return LRU_ROTATE;
}

/* Under enough pressure two looks come within a tick, and then running threads give way too. */
static unsigned long shrinker_scan(struct shrinker *shrinker, struct shrink_control *sc)
{
	struct kpac_table *victim = NULL;
	unsigned int pages;

	list_lru_shrink_walk(&reclaimable, sc, choose, &victim);
	pages = victim ? take(victim) : 0;
	mm_account_reclaimed_pages(pages);
	return !!pages;
}

static int __init kpac_budget_init(void)
{
	unsigned long ram_kb = totalram_pages() * (PAGE_SIZE / SZ_1K);
	struct shrinker *shrinker;

	if (kpac_cache_total_kb == KPAC_BY_RAM)
		kpac_cache_total_kb = min_t(unsigned long, ram_kb / 16, INT_MAX);
	if (kpac_cache_process_kb == KPAC_BY_RAM)
		kpac_cache_process_kb = min_t(unsigned long, ram_kb / 32, SZ_64K);

	kpac_pool_init(&system_pool);
	table_cache = KMEM_CACHE(kpac_table, SLAB_ACCOUNT | SLAB_PANIC);
	shrinker = shrinker_alloc(SHRINKER_NUMA_AWARE | SHRINKER_MEMCG_AWARE, "kpac-cache");
	if (!shrinker || list_lru_init_memcg(&reclaimable, shrinker))
		panic("kpac: no memory for the shrinker\n");

	shrinker->count_objects = shrinker_count;
	shrinker->scan_objects = shrinker_scan;
	shrinker->seeks = 1;
	shrinker->batch = 1;
	shrinker_register(shrinker);
	return 0;
}
arch_initcall(kpac_budget_init);
