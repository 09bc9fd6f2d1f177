// SPDX-License-Identifier: GPL-2.0-only
/* How a stub tells, without asking, whether KPAC signs for files that could do without. */
#include <sys/auxv.h>

#include "client_v2.h"

static bool is_present(void)
{
	u64 value = header_register();

	return value >> KPAC_V2_BIT ? !(value >> KPAC_HARDWARE_BIT & 1) :
				      value >> KPAC_SERVICE_BIT & 1;
}

static void *check_answer(void *unused)
{
	CHECK(is_present() == !(getauxval(AT_HWCAP) & HWCAP_PACA));
	return unused;
}

static void check_in_handler(int signal)
{
	CHECK(signal == SIGUSR1);
	check_answer(NULL);
}

static void check_everywhere(void)
{
	check_answer(NULL);
	in_thread(check_answer, NULL);
	CHECK(!IN_CHILD(check_answer(NULL)));
	CHECK(signal(SIGUSR1, check_in_handler) != SIG_ERR && !raise(SIGUSR1));
}

TEST(presence_needs_no_request_and_no_mapping)
{
	check_everywhere();
	CHECK(!find_mapping("[kpac").start);
}

TEST(first_header_is_blank_and_read_only)
{
	static const char zeroes[KPAC_HEADER_SETS + (1 << KPAC_CACHE_SET_SHIFT)];
	char *blank = untagged((struct header *)header_register());
	struct range vdso = find_mapping("[vdso]");

	if (!blank) {
		CHECK(!is_present() && !read_text(SYSFS "bound_syscalls"));
		return;
	}
	CHECK(blank + sizeof(zeroes) == vdso.start + vdso.size);
	CHECK(!memcmp(blank, zeroes, sizeof(zeroes)));
	CHECK(killed_by(IN_CHILD(*(volatile char *)blank = 1), SIGSEGV));
}

/* Each thread has its own slot, so this meets several of each kind. */
static void *use_both_tables(void *threads_left)
{
	long left = (long)threads_left;

	for (int step = 0; step < 600; step++) {
		if ((step / 300 + left) % 2)
			cached_sign(POINTER + 4 * step, MODIFIER);
		else
			v2_sign(POINTER + 4 * step, MODIFIER);
		check_answer(NULL);
	}
	check_everywhere();
	if (left)
		in_thread(use_both_tables, (void *)(left - 1));
	return NULL;
}

TEST(presence_is_the_same_with_any_table)
{
	use_both_tables((void *)7);
	CHECK(is_tagged(warm_v2()));
	check_everywhere();
}

TEST(presence_is_the_same_with_a_mailbox)
{
	need_service_core();
	open_mailbox();
	check_everywhere();
	use_both_tables((void *)1);
}

TEST(presence_is_the_same_without_a_cache)
{
	set("cache_table_kb", "0");
	use_both_tables((void *)1);
}
