// SPDX-License-Identifier: GPL-2.0-only
#include "client.h"

u64 forge(u64 pointer, u64 modifier)
{
	return svc_sign(pointer, modifier) ^ 1UL << 55;
}

static bool failure_kills(void)
{
	return !strcmp(read_text(SYSFS "failure_signal"), "SIGKILL\n");
}

bool was_rejected(int status)
{
	return killed_by(status, failure_kills() ? SIGKILL : SIGILL);
}

void need_sigill(void)
{
	if (failure_kills())
		set("failure_signal", "SIGILL");
}

struct entry *cache_set(const struct header *header, u64 hash, u64 pointer, u64 modifier)
{
	u64 key = modifier ^ (pointer << KPAC_CACHE_KEY_SHIFT);
	u64 set = (key * hash) >> (hash & 63);

	return (void *)((char *)header + KPAC_HEADER_SETS + (set << KPAC_CACHE_SET_SHIFT));
}

bool cache_holds(u64 pointer, u64 modifier, u64 *signed_pointer)
{
	const struct header *table = header();
	const struct entry *set;

	if (!table)
		return false;

	set = cache_set(table, table->hash, pointer, modifier);
	for (int way = 0; way < 2; way++) {
		struct entry entry = set[way];

		*signed_pointer = entry.pointer;
		if ((entry.pointer ^ entry.check) == modifier &&
		    !((entry.pointer ^ pointer) & KPAC_ADDRESS_MASK))
			return true;
	}
	return false;
}

u64 cached_sign(u64 pointer, u64 modifier)
{
	u64 found;

	if (cache_holds(pointer, modifier, &found))
		return found;
	return request(KPAC_SVC_SIGN_CACHED, pointer, modifier);
}

u64 cached_auth(u64 pointer, u64 modifier)
{
	u64 found;

	if (cache_holds(pointer, modifier, &found) && found == pointer)
		return pointer & KPAC_ADDRESS_MASK;
	return request(KPAC_SVC_AUTH_CACHED, pointer, modifier);
}

size_t cache_sets(void)
{
	return header() && header()->hash ? 1UL << (64 - (header()->hash & 63)) : 0;
}

/* Miss until this thread has a table. */
struct header *warm_cache(void)
{
	if (!read_number(SYSFS "cache_table_kb"))
		skip("the cache is switched off");

	for (int i = 1; !cache_sets(); i++) {
		CHECK(i < 1000);
		cached_sign(4 * i, 16);
	}
	return header();
}

/* Sign the same @count pairs on each call, spread like a program's. Returns the misses. */
int sign_many(int count)
{
	int misses = 0;
	u64 found;

	for (u64 i = 0; i < (u64)count; i++) {
		u64 pointer = POINTER + 4 * (i * i % 100003), modifier = MODIFIER - 16 * (i % 499);

		if (!cache_holds(pointer, modifier, &found)) {
			request(KPAC_SVC_SIGN_CACHED, pointer, modifier);
			misses++;
		}
	}
	return misses;
}

static bool ask(struct mailbox *mailbox, uint32_t spins, u64 op, u64 pointer, u64 modifier,
		u64 *result)
{
	if (!spins)
		return false;

	/* In this order, a wipe between the two takes the tweak. */
	mailbox->tweak = modifier;
	mailbox->plain = pointer;
	__atomic_store_n(&mailbox->status, op, __ATOMIC_RELEASE);
	while (__atomic_load_n(&mailbox->status, __ATOMIC_ACQUIRE)) {
		if (!--spins)
			return false;
	}
	*result = mailbox->cipher;
	return mailbox->tweak == modifier;
}

bool mailbox_ask(u64 op, u64 pointer, u64 modifier, u64 *result)
{
	struct mailbox *mailbox = header() ? header()->mailbox : NULL;

	return mailbox && ask(mailbox, mailbox->spins, op, pointer, modifier, result);
}

/* Waits whatever the kernel advises, and long enough for a busy host to run the service core. */
bool mailbox_insist(u64 op, u64 pointer, u64 modifier, u64 *result)
{
	struct mailbox *mailbox = header() ? header()->mailbox : NULL;

	return mailbox && ask(mailbox, 1 << 21, op, pointer, modifier, result);
}

u64 rcsc_sign(u64 pointer, u64 modifier)
{
	u64 result;

	if (mailbox_ask(KPAC_OP_SIGN, pointer, modifier, &result))
		return result;
	return request(KPAC_SVC_SIGN_RCSC, pointer, modifier);
}

u64 rcsc_auth(u64 pointer, u64 modifier)
{
	u64 result;

	if (mailbox_ask(KPAC_OP_AUTH, pointer, modifier, &result))
		return result;
	return request(KPAC_SVC_AUTH_RCSC, pointer, modifier);
}

/* The last CPU serves the others, and we are on the first. */
void need_service_core(void)
{
	need_cpus(2);
	set("service_cores", "1");
	pin_to(0);
}

struct mailbox *open_mailbox(void)
{
	request(KPAC_SVC_SIGN_RCSC, POINTER, MODIFIER);
	if (!header() || !header()->mailbox) {
		CHECK(kernel_logged("no free top-level slot"));
		skip("no top-level slot is free with this address size");
	}
	return header()->mailbox;
}

/* Does a service core answer, rightly, within @seconds? */
bool is_served(double seconds)
{
	u64 result, expected = svc_sign(POINTER, MODIFIER);
	double deadline = now() + seconds;

	while (!mailbox_insist(KPAC_OP_SIGN, POINTER, MODIFIER, &result)) {
		CHECK(request(KPAC_SVC_SIGN_RCSC, POINTER, MODIFIER) == expected);
		if (now() > deadline)
			return false;
	}
	CHECK(result == expected);
	return true;
}

void check_served(void)
{
	CHECK(is_served(120));
}
