// SPDX-License-Identifier: GPL-2.0-only
/* The key page's routines, and their log. See secrecy.c for the key itself. */
#include "client_v2.h"

#define NZCV		31
#define LOG_PAIRS	256

void probe_routine(u64 state[33]);
extern const char probe_routine_return[];

/* No part of the ABI, but an attacker knows it: pairs[room] is written next. */
union log {
	volatile uint8_t room;
	volatile struct pair pairs[LOG_PAIRS];
};

static union log *own_log(void)
{
	return (void *)(untagged(header()) - (512 << 10) - 2 * PAGE);
}

static void append(union log *log, u64 pointer, u64 modifier)
{
	log->pairs[log->room].pointer = pointer;
	log->pairs[log->room].modifier = modifier;
	log->room--;
}

static u64 random64(void)
{
	return (u64)random() << 43 ^ (u64)random() << 21 ^ random();
}

/* An interrupt or a full log may leave any one call without an answer. */
static u64 insist(u64 routine, u64 pointer, u64 modifier)
{
	for (int i = 0; i < 100; i++) {
		u64 result = call_routine(routine, pointer, modifier);

		if (result)
			return result;
		empty_log();
	}
	return 0;
}

TEST(key_page_is_mapped_only_if_the_setting_shows_so)
{
	bool on = read_number(SYSFS "key_page");

	CHECK(!!warm_v2()->sign == on && !!find_mapping("[kpac_key]").start == on);
}

TEST(routines_agree_with_the_kernel)
{
	need_key_page();
	for (int i = 0; i < 2000; i++) {
		u64 pointer = random64(), modifier = random64() & (i % 2 ? -16 : -1);
		u64 expected = request(KPAC_SVC_SIGN_RCSC, pointer, modifier);

		CHECK(insist(header()->sign, pointer, modifier) == expected);
		CHECK(insist(header()->auth, expected, modifier) == (pointer & KPAC_ADDRESS_MASK));
		CHECK(!call_routine(header()->auth, expected ^ 1UL << (48 + i % 16), modifier));
	}
}

/* What is left in x10 to x13 is zero, or tells of the log. */
static u64 check_registers(u64 routine, u64 pointer)
{
	u64 before[33], log = (u64)own_log();
	_Alignas(16) u64 after[33];

	for (int i = 0; i < NZCV; i++)
		before[i] = random64();
	before[NZCV] = (random() & 15) << 28;
	before[14] = (u64)probe_routine_return;
	before[15] = MODIFIER;
	before[16] = routine;
	before[17] = pointer;
	memcpy(after, before, sizeof(after));
	probe_routine(after);

	for (int i = 0; i <= NZCV; i++) {
		if (i >= 10 && i <= 13)
			CHECK(after[i] < LOG_PAIRS ||
			      (after[i] & KPAC_ADDRESS_MASK) - log < sizeof(union log));
		else
			CHECK(i == 16 || after[i] == before[i]);
	}
	return after[16];
}

TEST(routines_leave_only_their_result)
{
	u64 genuine = svc_sign(POINTER, MODIFIER), forged = forge(POINTER, MODIFIER), result;
	int signs = 0, checks = 0;

	need_key_page();
	/* The log fills up on the way. */
	for (int i = 0; i < 2 * LOG_PAIRS; i++) {
		result = check_registers(header()->sign, POINTER);
		CHECK(!result || result == genuine);
		signs += !!result;

		result = check_registers(header()->auth, genuine);
		CHECK(!result || result == POINTER);
		checks += !!result;

		CHECK(!check_registers(header()->auth, forged));
	}
	CHECK(signs > 0 && signs < LOG_PAIRS && checks > 0);
}

TEST(log_holds_only_what_was_signed)
{
	u64 forged = forge(POINTER + 4, MODIFIER), drained;
	union log *log, before;

	need_key_page();
	log = own_log();
	empty_log();
	memcpy(&before, log, sizeof(before));
	CHECK(!call_routine(header()->auth, forged, MODIFIER));
	CHECK(!memcmp(&before, log, sizeof(before)));

	drained = counter("log_entries");
	CHECK(insist(header()->sign, POINTER, MODIFIER));
	CHECK(log->pairs[log->room + 1].pointer == svc_sign(POINTER, MODIFIER));
	CHECK(!probes_for(POINTER, MODIFIER));
	empty_log();
	CHECK(probes_for(POINTER, MODIFIER) == 1 && counter("log_entries") > drained);
}

TEST(misses_seldom_trap)
{
	struct tally counts;

	need_key_page();
	counts = call_many(5000);
	CHECK(counts.key_page > 9000 && counts.traps < 500);
}

/* It has the address from before the fork, and neither page nor log. */
TEST(routine_gives_no_answer_in_a_new_child)
{
	u64 sign;

	need_key_page();
	sign = header()->sign;
	CHECK(!IN_CHILD(CHECK(!call_routine(sign, POINTER, MODIFIER));
			CHECK(insist(sign, POINTER, MODIFIER) == svc_sign(POINTER, MODIFIER))));
}

static void sign_with_log_taken(void)
{
	u64 sign = warm_v2()->sign;

	for (int i = 0; header()->sign; i++)
		CHECK(i < 1000 && write_text("/proc/sys/vm/drop_caches", "2"));
	CHECK(!call_routine(sign, POINTER, MODIFIER));
	CHECK(insist(sign, POINTER, MODIFIER) == svc_sign(POINTER, MODIFIER));
}

TEST(routine_gives_no_answer_when_its_log_is_taken)
{
	need_disruption();
	need_key_page();
	sign_with_log_taken();
}

static volatile int failures;

static void count_failure(int signal)
{
	failures += signal == SIGILL;
}

static void survive_failures(void)
{
	need_sigill();
	need_key_page();
	signal(SIGILL, count_failure);
	empty_log();
}

TEST(forged_entry_is_a_failure)
{
	u64 before = counter("auth_failures");

	need_key_page();
	CHECK(was_rejected(IN_CHILD(warm_v2();
				    append(own_log(), forge(POINTER, MODIFIER), MODIFIER);
				    empty_log())));
	CHECK(counter("auth_failures") > before);
}

/* Else one failure would pay for a whole log of guesses. */
TEST(nothing_after_a_forged_entry_is_tried)
{
	survive_failures();
	append(own_log(), forge(POINTER, MODIFIER), MODIFIER);
	append(own_log(), svc_sign(POINTER, MODIFIER), MODIFIER);
	empty_log();
	empty_log();
	CHECK(failures == 1 && !probes_for(POINTER, MODIFIER));
}

static void check_table_is_genuine(void)
{
	const struct pair *top = (struct pair *)untagged(header());

	for (const struct pair *at = top - table_size() / sizeof(*at); at < top; at++) {
		if (at->pointer || at->modifier)
			CHECK(request(KPAC_SVC_SIGN_RCSC, at->pointer, at->modifier) == at->pointer);
	}
}

TEST(garbage_in_the_log_forges_nothing)
{
	set("failure_limit", "0");
	survive_failures();
	for (int round = 0; round < 300; round++) {
		union log *log = own_log();

		for (int i = 0; i < LOG_PAIRS; i++) {
			log->pairs[i].pointer = random64();
			log->pairs[i].modifier = random64() & (round % 2 ? -16 : -1);
		}
		log->room = round;
		CHECK(v2_sign(POINTER + 4 * round, MODIFIER) == svc_sign(POINTER + 4 * round, MODIFIER));
		empty_log();
	}
	CHECK(failures > 0);
	check_table_is_genuine();
}

static volatile u64 contested;

/* Swap the signature in the first entry between true and false. */
static void *race(void *first_entry)
{
	volatile struct pair *entry = first_entry;

	pin_to(1);
	for (u64 flip = 0; contested; flip ^= 1UL << 55)
		entry->pointer = contested ^ flip;
	return NULL;
}

TEST(racing_thread_cannot_win)
{
	int entered = 0;
	pthread_t thread;
	union log *log;

	need_cpus(2);
	set("failure_limit", "0");
	survive_failures();
	log = own_log();
	contested = svc_sign(POINTER, MODIFIER);
	CHECK(!pthread_create(&thread, NULL, race, (void *)&log->pairs[1]));
	pin_to(0);

	for (u64 round = 0; round < 2000 || entered < 20 || failures < 20; round++) {
		u64 pointer = POINTER + 4 * (round % 50000), genuine = svc_sign(pointer, MODIFIER);
		const struct pair *first;

		contested = genuine;
		while (log->room > 1)
			append(log, 0, 0);
		append(log, genuine, MODIFIER);
		empty_log();

		first = place_of(header(), 1, pointer, MODIFIER);
		CHECK(first->pointer != (genuine ^ 1UL << 55) || first->modifier != MODIFIER);
		entered += first->pointer == genuine;
	}
	contested = 0;
	CHECK(!pthread_join(thread, NULL));
	check_table_is_genuine();
}

static void *scribble_on_common_log(void *unused)
{
	u64 forged = forge(POINTER, MODIFIER);
	union log *log = own_log();

	empty_log();
	CHECK(log == own_log());
	while (log->room)
		append(log, forged, MODIFIER);
	warm_v2();
	CHECK(!probes_for(POINTER, MODIFIER));
	return unused;
}

TEST(common_log_is_never_believed)
{
	survive_failures();
	in_thread(scribble_on_common_log, NULL);
	CHECK(!failures);
}
