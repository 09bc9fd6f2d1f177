// SPDX-License-Identifier: GPL-2.0-only
/* The conditions under which a stub may believe the signature cache. */
#include "client.h"

static bool is_cached(u64 pointer, u64 modifier)
{
	u64 found;

	return cache_holds(pointer, modifier, &found);
}

static struct entry *entries_of(const struct header *table)
{
	return (void *)((char *)table + KPAC_HEADER_SETS);
}

static bool is_zero(const void *start, size_t size)
{
	for (const volatile u64 *word = start; size; size -= sizeof(*word)) {
		if (*word++)
			return false;
	}
	return true;
}

TEST(table_comes_only_after_some_misses)
{
	u64 before = counter("cache_misses");

	for (int i = 0; i < 4; i++)
		cached_sign(POINTER, MODIFIER);
	CHECK(!header() && !find_mapping("[kpac").start);
	CHECK(counter("cache_misses") >= before + 4);
	CHECK(!warm_cache()->mailbox && !find_mapping("[kpac_mailbox]").start);
}

TEST(sign_and_auth_both_fill)
{
	warm_cache();
	CHECK(!is_cached(POINTER, MODIFIER));
	cached_sign(POINTER, MODIFIER);
	CHECK(is_cached(POINTER, MODIFIER));

	cached_auth(svc_sign(POINTER + 4, MODIFIER), MODIFIER);
	CHECK(is_cached(POINTER + 4, MODIFIER));
}

static void check_not_filled(int signal)
{
	_exit(signal != SIGILL || is_cached(POINTER, MODIFIER));
}

TEST(failure_fills_nothing)
{
	need_sigill();
	warm_cache();
	signal(SIGILL, check_not_filled);
	cached_auth(forge(POINTER, MODIFIER), MODIFIER);
	CHECK(!"failed");
}

/* Through growth and rehashing too: whole, true, and under the full modifier. */
TEST(every_entry_is_genuine_or_zero)
{
	struct entry *entries = entries_of(warm_cache());
	size_t live = 0;

	sign_many(3000);
	cached_sign(POINTER, MODIFIER | 1UL << 63);
	CHECK(is_cached(POINTER, MODIFIER | 1UL << 63));

	for (struct entry *entry = entries; entry < entries + 2 * cache_sets(); entry++) {
		u64 modifier = entry->check ^ entry->pointer;

		if (is_zero(entry, sizeof(*entry)))
			continue;
		CHECK(modifier && svc_sign(entry->pointer, modifier) == entry->pointer);
		CHECK(is_cached(entry->pointer, modifier));
		live++;
	}
	CHECK(live >= 100);
}

TEST(warm_cache_passes_no_forgery_or_replay)
{
	u64 signed_pointer, sp = MODIFIER;

	warm_cache();
	signed_pointer = cached_sign(POINTER, MODIFIER);
	CHECK(was_rejected(IN_CHILD(warm_cache(); cached_sign(POINTER, MODIFIER);
				    cached_auth(forge(POINTER, MODIFIER), MODIFIER))));

	if (!strcmp(read_text(SYSFS "backend"), "none\n"))
		return;
	while (svc_sign(POINTER, sp) == signed_pointer)
		sp += 16;
	CHECK(was_rejected(IN_CHILD(warm_cache(); cached_sign(POINTER, MODIFIER);
				    cached_auth(signed_pointer, sp))));
}

static struct header *other_table;

static void *use_own_table(void *first)
{
	CHECK(!header());
	other_table = warm_cache();
	CHECK(other_table != first && !is_cached(POINTER, MODIFIER));
	cached_sign(POINTER + 4, MODIFIER);
	return NULL;
}

TEST(each_thread_has_its_own_table)
{
	struct header *table = warm_cache();

	cached_sign(POINTER, MODIFIER);
	in_thread(use_own_table, table);
	CHECK(header() == table && !is_cached(POINTER + 4, MODIFIER));
	/* The thread's page has been freed, so it must no longer be mapped. */
	CHECK(is_zero(other_table, PAGE));
}

TEST(cannot_be_written)
{
	struct header *table = warm_cache();

	CHECK(read(open("/dev/zero", O_RDONLY), table, 8) < 0 && errno == EFAULT);
	CHECK(killed_by(IN_CHILD(*(volatile u64 *)&warm_cache()->hash = 0), SIGSEGV));
	CHECK(killed_by(IN_CHILD(*(volatile u64 *)&table->hash = 1), SIGSEGV));
	check_out_of_reach(table);
	CHECK(table->hash);
}

TEST(cannot_be_replaced_moved_or_dropped)
{
	struct header *table = warm_cache();

	cached_sign(POINTER, MODIFIER);
	check_sealed(find_mapping("[kpac_cache]"), table);
	CHECK(is_cached(POINTER, MODIFIER));
}

static void check_child(struct header *parents, size_t size)
{
	CHECK(!header() && is_zero(parents, size));

	/* The child's table takes the place of the zeroes that it has just read. */
	CHECK(warm_cache() == parents);
	sign_many(2000);
	CHECK(sign_many(2000) < 1000);
	cached_sign(POINTER, MODIFIER + 16);
	CHECK(is_cached(POINTER, MODIFIER + 16));
}

static void check_fork(void)
{
	struct header *table = warm_cache();
	size_t size;

	sign_many(1000);
	size = KPAC_HEADER_SETS + (cache_sets() << KPAC_CACHE_SET_SHIFT);
	CHECK(!IN_CHILD(check_child(table, size)));
	CHECK(table->hash && !is_cached(POINTER, MODIFIER + 16));
}

TEST(child_gets_its_own_table)
{
	set("cache_table_kb", "1024");
	check_fork();
}

TEST(child_gets_its_own_table_despite_keeponfork)
{
	struct range arena;

	set("cache_table_kb", "1024");
	warm_cache();
	arena = find_mapping("[kpac_cache]");
	CHECK(madvise(arena.start, arena.size, MADV_KEEPONFORK) && errno == EPERM);
	check_fork();
}

TEST(vfork_child_leaves_the_table_alone)
{
	struct header *table = warm_cache();
	u64 hash = table->hash;
	pid_t child = vfork();

	if (!child) {
		sign_many(1000);
		_exit(header() == table);
	}
	CHECK(!wait_for(child) && header() == table && table->hash == hash);
}

TEST(whole_arena_is_readable)
{
	struct range arena;

	warm_cache();
	arena = find_mapping("[kpac_cache]");
	CHECK(is_zero(arena.start + arena.size / 2, PAGE));
	CHECK(is_zero(arena.start + arena.size - PAGE, PAGE));
}

static void check_header(int signal)
{
	CHECK(signal == SIGUSR1 && header() == other_table);
}

/* The KPTI and Spectre-BHB vectors use TPIDRRO_EL0 as scratch. */
TEST(header_survives_kernel_entries)
{
	other_table = warm_cache();
	signal(SIGUSR1, check_header);
	for (int i = 0; i < 20; i++) {
		raise(SIGUSR1);
		usleep(100);
		CHECK(header() == other_table);
	}
	for (double end = now() + 0.05; now() < end; )
		CHECK(header() == other_table);
}

TEST(mixes_with_a_mailbox_in_either_order)
{
	need_service_core();
	CHECK(!IN_CHILD(warm_cache(); open_mailbox(); CHECK(cache_sets()); check_served()));
	open_mailbox();
	CHECK(warm_cache()->mailbox);
	check_served();
}

/* A program may unmap a range and then expect it to be free. */
TEST(arena_keeps_clear_of_ordinary_mappings)
{
	char *ordinary = mmap(NULL, 1 << 24, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct range arena;

	need_service_core();
	open_mailbox();
	warm_cache();
	arena = find_mapping("[kpac_cache]");
	CHECK(ordinary != MAP_FAILED && arena.start + arena.size + (1 << 30) < ordinary);
}

TEST(grows_in_place_and_keeps_its_entries)
{
	struct header *table;

	set("cache_table_kb", "1024");
	table = warm_cache();
	CHECK(cache_sets() << KPAC_CACHE_SET_SHIFT < PAGE);
	sign_many(10000);
	CHECK(header() == table && cache_sets() >= 8192);
	CHECK(sign_many(10000) < 2500);
}

/* Three busy pairs in a set of two ways would otherwise miss for ever. */
TEST(colliding_pairs_are_parted)
{
	struct header *table = warm_cache();
	struct entry *set = cache_set(table, table->hash, POINTER, MODIFIER);
	size_t sets = cache_sets();
	u64 pointers[3];
	int found = 0;

	for (u64 pointer = POINTER; found < 3; pointer += 4) {
		if (cache_set(table, table->hash, pointer, MODIFIER) == set)
			pointers[found++] = pointer;
	}
	for (int i = 0; i < 3000; i++)
		cached_sign(pointers[i % 3], MODIFIER);
	for (int i = 0; i < 3; i++)
		CHECK(is_cached(pointers[i], MODIFIER));
	CHECK(cache_sets() <= 2 * sets);
}

TEST(table_size_is_a_setting)
{
	set("cache_table_kb", "128");
	sign_many(20000);
	CHECK(cache_sets() << KPAC_CACHE_SET_SHIFT == 128 << 10);
}

TEST(cache_can_be_switched_off)
{
	set("cache_table_kb", "0");
	CHECK(sign_many(100) == 100 && sign_many(100) == 100 && !header());
	CHECK(cached_sign(POINTER, MODIFIER) == svc_sign(POINTER, MODIFIER));
}
