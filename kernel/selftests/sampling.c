// SPDX-License-Identifier: GPL-2.0-only
/*
 * What a perf sample of the kernel's registers shows of a request. A hardware event
 * can skid into the kernel for any user. Here root asks for such samples outright.
 *
 * The tests do not know the key. They know the hash's state by its looks: a word
 * that is no address and no small number, which comes back whenever one pointer
 * is hashed and never for another.
 */
#include <linux/perf_event.h>
#include <setjmp.h>
#include <sys/syscall.h>

#include "client.h"

#define REGISTERS	31
#define SAMPLES		300
#define RING_SIZE	(256 << 10)
#define OFTEN		5	/* samples */

struct sample {
	struct perf_event_header header;
	u64 abi, x[REGISTERS];
};

typedef void action(u64 pointer);

/* The first SAMPLES of the kernel, while @act is repeated. */
static const struct sample *take_samples(action *act, u64 pointer)
{
	struct perf_event_attr attributes = {
		.size			= sizeof(attributes),
		.type			= PERF_TYPE_SOFTWARE,
		.config			= PERF_COUNT_SW_CPU_CLOCK,
		.sample_period		= 500000,
		.sample_type		= PERF_SAMPLE_REGS_INTR,
		.sample_regs_intr	= (1UL << REGISTERS) - 1,
		.exclude_user		= 1,
	};
	struct sample *samples = calloc(SAMPLES, sizeof(*samples));
	int count = 0, fd = syscall(SYS_perf_event_open, &attributes, 0, -1, -1, 0);
	volatile struct perf_event_mmap_page *ring;
	const struct perf_event_header *record;

	if (fd < 0)
		skip("needs perf events of the kernel");
	ring = mmap(NULL, PAGE + RING_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	CHECK(ring != MAP_FAILED);

	for (u64 at = 0; count < SAMPLES; at += record->size) {
		while (ring->data_head <= at)
			act(pointer);
		__atomic_thread_fence(__ATOMIC_ACQUIRE);
		CHECK(at + sizeof(*samples) <= RING_SIZE);
		record = (void *)((char *)ring + PAGE + at);
		if (record->type == PERF_RECORD_SAMPLE)
			memcpy(&samples[count++], record, sizeof(*samples));
	}
	CHECK(!munmap((void *)ring, PAGE + RING_SIZE) && !close(fd));
	return samples;
}

/* How many samples have a register that is @word, after an XOR with @mask. */
static int count_showing(const struct sample *samples, u64 word, u64 mask)
{
	int count = 0;

	for (int i = 0; i < SAMPLES; i++) {
		bool shows = false;

		for (int x = 0; x < REGISTERS; x++)
			shows |= (samples[i].x[x] ^ mask) == word;
		count += shows;
	}
	return count;
}

/* KASAN divides each address by 8. */
static bool looks_random(u64 word)
{
	return (uint16_t)((word >> 48) + 1) > 1 && word >> 48 != 0xffff / 8 &&
	       (word & KPAC_ADDRESS_MASK) != POINTER && __builtin_popcountl(word) > 16;
}

static void check_no_state_shows(action *act)
{
	const struct sample *first = take_samples(act, POINTER);
	const struct sample *other = take_samples(act, POINTER + 4);
	const struct sample *again = take_samples(act, POINTER);

	for (int i = 0; i < SAMPLES; i++) {
		for (int x = 0; x < REGISTERS; x++) {
			u64 word = first[i].x[x];
			bool is_state = looks_random(word) && !count_showing(other, word, 0) &&
					count_showing(first, word, 0) >= OFTEN &&
					count_showing(again, word, 0) >= OFTEN;

			if (is_state)
				printf("# x%d is %016lx\n", x, word);
			CHECK(!is_state);
		}
	}
}

static void ask_in_place(u64 pointer)
{
	svc_auth(svc_sign(pointer, MODIFIER), MODIFIER);
}

TEST(no_sample_shows_the_state_of_a_request_in_place)
{
	check_no_state_shows(ask_in_place);
}

static void ask_as_a_stub(u64 pointer)
{
	request(KPAC_SVC_AUTH_RCSC, request(KPAC_SVC_SIGN_RCSC, pointer, MODIFIER), MODIFIER);
}

TEST(no_sample_shows_the_state_of_a_stubs_request)
{
	check_no_state_shows(ask_as_a_stub);
}

static sigjmp_buf recovery;

static void recover(int signal)
{
	siglongjmp(recovery, signal);
}

static void fail_to_check(u64 forged)
{
	if (!sigsetjmp(recovery, false))
		table_request(KPAC_SVC_AUTH_CACHED, forged, MODIFIER);
}

/* A child signs, so that the right signature is never in a register of ours. */
TEST(no_sample_shows_the_signature_that_a_failed_check_wanted)
{
	struct sigaction handler = { .sa_handler = recover, .sa_flags = SA_NODEFER };
	u64 *forged = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	u64 flip = 1UL << 55;

	need_sigill();
	set("failure_limit", "0");
	svc_sign(0, MODIFIER);
	CHECK(!IN_CHILD(*forged = svc_sign(POINTER, MODIFIER) ^ flip));
	CHECK(!sigaction(SIGILL, &handler, NULL));
	CHECK(!count_showing(take_samples(fail_to_check, *forged), *forged, flip));
}
