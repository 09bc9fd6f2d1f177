// SPDX-License-Identifier: GPL-2.0-only
/* A request is an instruction, not a system call. */
#include <elf.h>
#include <linux/seccomp.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>

#include "client.h"

/* registers.S */
typedef void probe_t(u64 state[33]);
probe_t probe_0x9ac, probe_0x9ad, probe_0x9ae, probe_0x9af, probe_0x9b0, probe_0x9b1;
void make_every_request(void);
size_t sve_round_trip(const void *in, void *out);

static void check_pair(probe_t *sign, probe_t *auth, int reg, u64 seed)
{
	struct {
		char stack[1 << 16];
		_Alignas(16) u64 state[33];
	} frame;
	u64 expected[32], *state = frame.state;

	for (int i = 0; i < 31; i++)
		state[i] = (seed + i) * 0x9e3779b97f4a7c15;
	state[0] = -512;	/* -ERESTARTSYS */
	state[17] &= -16UL;
	state[31] = (seed % 16) << 28;
	memcpy(expected, state, sizeof(expected));

	expected[reg] = svc_sign(state[reg], reg == 30 ? (u64)state : state[17]);
	sign(state);
	CHECK(!memcmp(state, expected, sizeof(expected)));

	expected[reg] &= KPAC_ADDRESS_MASK;
	auth(state);
	CHECK(!memcmp(state, expected, sizeof(expected)));
}

/* Often enough to pass through setting up the cache and the mailbox. */
TEST(only_one_register_changes)
{
	for (u64 seed = 0; seed < 1000; seed++) {
		check_pair(probe_0x9ac, probe_0x9ad, 30, seed);
		check_pair(probe_0x9ae, probe_0x9af, 16, seed);
		check_pair(probe_0x9b0, probe_0x9b1, 16, seed);
	}
}

TEST(invisible_to_strict_seccomp)
{
	if (IN_CHILD(syscall(SYS_exit, !!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT))))
		skip("needs seccomp");

	CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT));
	for (int i = 0; i < 100; i++)
		make_every_request();
	syscall(SYS_exit, 0);
}

static pid_t start_tracee(void)
{
	pid_t child = fork();

	if (!child) {
		ptrace(PTRACE_TRACEME, 0, 0, 0);
		kill(getpid(), SIGSTOP);
		make_every_request();
		syscall(SYS_exit, 0);
	}
	CHECK(WIFSTOPPED(wait_for(child)));
	return child;
}

static struct user_regs_struct resume(pid_t child, int how)
{
	struct user_regs_struct regs;
	struct iovec vector = { &regs, sizeof(regs) };
	int status;

	CHECK(!ptrace(how, child, 0, 0));
	status = wait_for(child);
	CHECK(WIFSTOPPED(status) && WSTOPSIG(status) == SIGTRAP);
	CHECK(!ptrace(PTRACE_GETREGSET, child, NT_PRSTATUS, &vector));
	return regs;
}

TEST(invisible_to_strace)
{
	pid_t child = start_tracee();

	CHECK(resume(child, PTRACE_SYSCALL).regs[8] == SYS_exit);
	CHECK(!ptrace(PTRACE_CONT, child, 0, 0) && !wait_for(child));
}

/* The tracee has our key only if we have one before it is forked. */
static void step_through_requests(bool has_our_key)
{
	u64 start = (u64)make_every_request;
	pid_t child = start_tracee();
	struct user_regs_struct before, after;

	do {
		before = resume(child, PTRACE_SINGLESTEP);
	} while (before.pc != start);

	for (int step = 1; step <= 6; step++) {
		after = resume(child, PTRACE_SINGLESTEP);
		CHECK(after.pc == start + 4 * step);
		if (step > 1)
			CHECK(after.regs[30] == before.regs[30]);
		else if (has_our_key)
			CHECK(after.regs[30] == svc_sign(before.regs[30], before.sp));
	}
	CHECK(!ptrace(PTRACE_CONT, child, 0, 0) && !wait_for(child));
}

TEST(one_step_is_one_request)
{
	step_through_requests(false);
	svc_sign(POINTER, MODIFIER);
	step_through_requests(true);
}

/* A system call would zero p0, and z0 above 128 bits. */
TEST(sve_state_is_kept)
{
	unsigned char in[256 + 32], out[sizeof(in)];

	if (!(getauxval(AT_HWCAP) & HWCAP_SVE))
		skip("needs SVE");

	for (int round = 0; round < 100; round++) {
		for (size_t i = 0; i < sizeof(in); i++)
			in[i] = (i + round) | 0x80;
		CHECK(!memcmp(in, out, sve_round_trip(in, out)));
	}
}
