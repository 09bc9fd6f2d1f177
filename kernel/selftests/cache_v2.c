// SPDX-License-Identifier: GPL-2.0-only
/* Version 2 tables: who gets one, what it holds, and how it mixes with the rest. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include "client_v2.h"

#define PAIRS	2000

static long hits(struct tally counts)
{
	return counts.first + counts.second;
}

/* Repeat the same calls until nearly all hit. Chance parts the last few, in 10 to 30 rounds. */
static void learn(int count)
{
	for (int round = 0; hits(call_many(count)) < 2 * count * 99 / 100; round++)
		CHECK(round < 300);
}

static bool is_empty(const char *start, size_t size)
{
	return !*start && !memcmp(start, start + 1, size - 1);
}

static void *check_untagged(void *unused)
{
	CHECK(!header());
	CHECK(!is_tagged(warm_cache()) && !header()->sign && !header()->auth);
	return unused;
}

TEST(only_the_exact_request_opts_in)
{
	static const u64 others[] = { 0xac, KPAC_REQUEST_V2 + 1, KPAC_REQUEST_V2 | 1UL << 63 };

	CHECK(read_number(SYSFS "abi") == 2);
	for (size_t i = 0; i < 100; i++) {
		register u64 x8 asm("x8") = others[i % ARRAY_SIZE(others)];

		asm volatile("svc %1" : : "r"(x8), "i"(KPAC_SVC_SIGN_CACHED) : "x16");
		request_v2(KPAC_SVC_SIGN_RCSC, POINTER, MODIFIER);
	}
	in_thread(check_untagged, NULL);
	CHECK(!is_tagged(header()) && !find_mapping("[kpac_key]").start);
	CHECK(is_tagged(warm_v2()));
}

TEST(v2_failure_is_raised)
{
	u64 forged = forge(POINTER, MODIFIER);

	CHECK(was_rejected(IN_CHILD(v2_auth(forged, MODIFIER))));
	CHECK(was_rejected(IN_CHILD(warm_v2(); v2_sign(POINTER, MODIFIER); empty_log();
				    v2_auth(forged, MODIFIER))));
}

TEST(every_v2_entry_is_genuine_or_zero)
{
	const struct pair *top;
	size_t live = 0;

	warm_v2();
	learn(PAIRS);
	for (int i = 0; i < 100; i++) {
		v2_sign(POINTER, MODIFIER + 8);
		request_v2(KPAC_SVC_SIGN_CACHED, POINTER, i % 2 ? 0 : MODIFIER + 1);
	}

	top = (struct pair *)untagged(header());
	for (const struct pair *at = top - table_size() / sizeof(*at); at < top; at++) {
		if (!at->pointer && !at->modifier)
			continue;
		CHECK(at->modifier && at->modifier % 16 == 0);
		CHECK(svc_sign(at->pointer, at->modifier) == at->pointer);
		live++;
	}
	CHECK(live >= PAIRS * 95 / 100);	/* later requests may push out a few */
	CHECK(is_empty((char *)top - table_size() - 16, 16));
}

TEST(most_hits_are_first_probes)
{
	char *address;

	set("cache_table_kb", "1024");
	address = untagged(warm_v2());
	learn(PAIRS);
	CHECK(call_many(PAIRS).first > 2 * PAIRS * 4 / 5 && untagged(header()) == address);
}

TEST(pairs_with_one_first_place_all_come_to_hit)
{
	warm_v2();
	for (int round = 0; round < 20; round++) {
		tally = (struct tally){ 0 };
		for (u64 i = 0; i < 3000; i++)
			v2_sign(POINTER + 4 * (i % 3), MODIFIER - 64 * (i % 3));
	}
	CHECK(tally.first == 1000 && tally.second == 2000);
}

TEST(v2_table_stops_growing)
{
	set("cache_table_kb", "1024");
	CHECK(!IN_CHILD(call_many(30000); CHECK(table_size() == 512 << 10)));
	set("cache_table_kb", "128");
	call_many(30000);
	CHECK(table_size() == 128 << 10);
}

TEST(v2_table_and_header_cannot_be_written)
{
	char *address = untagged(warm_v2());

	CHECK(killed_by(IN_CHILD(untagged(warm_v2())[-1] = 1), SIGSEGV));
	CHECK(killed_by(IN_CHILD(untagged(warm_v2())[KPAC_HEADER_SIGN] = 1), SIGSEGV));
	check_out_of_reach(address - 16);
	check_sealed(find_mapping("[kpac_cache]"), address - 16);
	CHECK(probes_for(4, 16));
}

static void *make_a_few_requests(void *common)
{
	*(struct header **)common = header();
	CHECK(call_many(1).traps <= 2 && header() == *(struct header **)common);
	return NULL;
}

static void *become_busy(void *common)
{
	CHECK(header() == common && !probes_for(4, 16));
	CHECK(warm_v2() != common);
	v2_sign(POINTER + 4, MODIFIER);
	empty_log();
	CHECK(probes_for(POINTER + 4, MODIFIER));
	return NULL;
}

TEST(new_thread_has_no_table_until_it_is_busy)
{
	struct header *common, *again, *own;
	u64 bytes;

	need_key_page();
	own = header();
	bytes = counter("cache_bytes");
	empty_log();
	in_thread(make_a_few_requests, &common);
	in_thread(make_a_few_requests, &again);
	CHECK(is_tagged(common) && common == again && common != own);
	CHECK(common->sign == own->sign && counter("cache_bytes") <= bytes);

	in_thread(become_busy, common);
	CHECK(is_empty(untagged(common) - 4096, 4096) && !probes_for(POINTER + 4, MODIFIER));
}

static void use_v1(void)
{
	for (int round = 0; sign_many(500) > 25; round++)
		CHECK(round < 30);
}

static void use_v2(void)
{
	learn(500);
}

static void use_rcsc(void)
{
	open_mailbox();
	check_served();
}

static void mix(void (*const uses[])(void), int a, int b, int c)
{
	uses[a]();
	uses[b]();
	uses[c]();
	/* Version 2 starts again if it came before version 1. */
	use_v2();

	CHECK(sign_many(500) < 50 && hits(call_many(500)) > 950 && header()->mailbox);
	CHECK(!header()->sign == !read_number(SYSFS "key_page"));
	check_served();
}

TEST(both_versions_and_rcsc_mix_in_any_order)
{
	static void (*const uses[])(void) = { use_v1, use_v2, use_rcsc };

	need_service_core();
	set("cache_table_kb", "1024");
	for (int first = 0; first < 3; first++) {
		CHECK(!IN_CHILD(mix(uses, first, (first + 1) % 3, (first + 2) % 3)));
		CHECK(!IN_CHILD(mix(uses, first, (first + 2) % 3, (first + 1) % 3)));
	}
}

static volatile bool is_spinning;

static void *wait_for_mailbox(void *unused)
{
	pin_to(0);
	is_spinning = true;
	while (!*(void *volatile *)&header()->mailbox)
		;
	CHECK(!header()->mailbox->status);
	return unused;
}

/* It shares its header with the thread that asks for one. */
TEST(running_thread_can_use_a_mailbox_that_appears)
{
	pthread_t thread;

	need_service_core();
	/* On the service core, kpacd would interrupt the other thread. */
	pin_to(sysconf(_SC_NPROCESSORS_ONLN) - 1);
	warm_v2();
	CHECK(!pthread_create(&thread, NULL, wait_for_mailbox, NULL));
	while (!is_spinning)
		;
	open_mailbox();
	CHECK(!pthread_join(thread, NULL));
}

static void *check_not_at(void *address)
{
	CHECK(untagged(warm_v2()) != address);
	return NULL;
}

/* A stub may be about to read there, and no other thread may write meanwhile. */
static void go_on_with_stale_header(const struct header *stale, size_t size)
{
	CHECK(is_empty(untagged(stale) - size - 16, size + 16 + KPAC_HEADER_SETS));
	in_thread(check_not_at, untagged(stale));
	warm_v2();
	v2_sign(POINTER + 4, MODIFIER);
	empty_log();
}

TEST(child_can_go_on_with_a_stale_header)
{
	struct header *stale;
	size_t size;

	warm_v2();
	learn(PAIRS);
	stale = header();
	size = table_size();
	CHECK(!IN_CHILD(go_on_with_stale_header(stale, size)));
	CHECK(!probes_for(POINTER + 4, MODIFIER));
}

TEST(child_inherits_what_its_parent_has_learnt)
{
	set("cache_table_kb", "1024");
	warm_v2();
	learn(3 * PAIRS);
	CHECK(!IN_CHILD(CHECK(hits(call_many(3 * PAIRS)) > 2 * 3 * PAIRS * 3 / 4)));
}

static void do_other_work(void)
{
	for (u64 i = 0; i < 3000; i++)
		v2_sign(POINTER + 4 * (i % 10), MODIFIER + 4096);
	CHECK(probes_for(POINTER, MODIFIER + 4096) && table_size() <= 4 * PAGE);
}

TEST(child_with_other_work_copies_nothing)
{
	set("cache_table_kb", "1024");
	warm_v2();
	learn(3 * PAIRS);
	CHECK(!IN_CHILD(do_other_work()));
}

static bool child_inherits(void)
{
	return hits(call_many(PAIRS)) > PAIRS * 5 / 4;
}

static void become_a_warm_parent(void)
{
	set("cache_table_kb", "1024");
	warm_v2();
	learn(PAIRS);
	CHECK(!IN_CHILD(CHECK(child_inherits())));
}

/* It would learn what its parent has run since the fork. */
TEST(child_of_another_user_inherits_nothing)
{
	become_a_warm_parent();
	CHECK(!IN_CHILD(CHECK(!setuid(1) && !child_inherits())));
}

static bool add_filter(void)
{
	struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
	struct sock_fprog program = { 1, &allow };

	return !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

TEST(child_with_its_own_seccomp_filter_inherits_nothing)
{
	need_root();
	if (!add_filter())
		skip("needs seccomp filters");
	become_a_warm_parent();
	CHECK(!IN_CHILD(CHECK(add_filter() && !child_inherits())));
}

static void outlive_parent(int done)
{
	pid_t parent = getpid();

	warm_v2();
	learn(PAIRS);
	if (fork())
		return;
	while (getppid() == parent)
		usleep(1000);
	learn(PAIRS);
	CHECK(write(done, "", 1) == 1);
}

TEST(child_outlives_the_table_that_it_could_inherit)
{
	int done[2];
	char byte;

	CHECK(!pipe(done) && !IN_CHILD(outlive_parent(done[1])) && !close(done[1]));
	CHECK(read(done[0], &byte, 1) == 1);
}

TEST(v2_works_without_the_key_page)
{
	set("key_page", "0");
	CHECK(!warm_v2()->sign && !header()->auth && !find_mapping("[kpac_key]").start);
	learn(PAIRS);
	CHECK(v2_sign(POINTER, MODIFIER) == svc_sign(POINTER, MODIFIER));
	CHECK(was_rejected(IN_CHILD(warm_v2(); v2_auth(forge(POINTER, MODIFIER), MODIFIER))));
	in_thread(check_not_at, untagged(header()));
}

TEST(v2_works_with_the_cache_off)
{
	set("cache_table_kb", "0");
	CHECK(call_many(100).traps == 200 && !header() && !find_mapping("[kpac").start);
}
