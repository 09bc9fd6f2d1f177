// SPDX-License-Identifier: GPL-2.0-only
/*
 * Requests that enter the kernel.
 *
 * To the program these are instructions, not system calls: one register
 * changes and nothing else does. So there is no seccomp, ptrace stop, audit
 * or restart here, and SVE and SME state stays live. A single step ends after
 * the SVC by itself, since the CPU has cleared SPSR.SS.
 */
#include <asm/daifflags.h>
#include <asm/ptrace.h>

#include "kpac.h"

DEFINE_PER_CPU(u64, kpac_stats[KPAC_NR_STATS]);

static __always_inline bool is_auth(u16 imm)
{
	return imm & 1;
}

/* Answer in *@reg. Returns false if the pointer was not genuine. */
static __always_inline bool answer(u16 imm, u64 *reg, u64 modifier, u64 *signed_pointer)
{
	*signed_pointer = kpac_sign(&current->thread.kpac.key, *reg, modifier);

	if (!is_auth(imm))
		*reg = *signed_pointer;
	else if (likely(*reg == *signed_pointer))
		*reg &= KPAC_ADDRESS_MASK;
	else
		return false;
	return true;
}

static noinline void v2_request(struct pt_regs *regs, u16 imm)
{
	struct kpac_pair pair = { .modifier = regs->regs[17] };
	u64 result = regs->regs[16];

	if (!answer(imm, &result, pair.modifier, &pair.pointer))
		kpac_reject(regs, imm, result, pair.modifier);
	else if (!kpac_v2_fill(&pair))
		kpac_reject(regs, imm, pair.pointer, pair.modifier);
	else
		regs->regs[16] = result;
}

static noinline void stub_request(struct pt_regs *regs, u16 imm)
{
	bool cached = imm >= KPAC_SVC_SIGN_CACHED;
	u64 modifier = regs->regs[17];
	u64 signed_pointer;

	if (cached)
		__this_cpu_inc(kpac_stats[KPAC_CACHE_MISSES]);
	local_daif_restore(DAIF_PROCCTX);

	if (!cached) {
		if (imm == KPAC_SVC_SIGN_RCSC && kpac_calls_request(regs))
			return;
		if (regs->regs[8] == KPAC_REQUEST_PL)
			kpac_pl_fallback();
		else if (regs->regs[8] != KPAC_REQUEST_PLAIN)
			kpac_mailbox_fallback();
	} else if (regs->regs[8] == KPAC_REQUEST_V2) {
		v2_request(regs, imm);
		return;
	}

	if (!answer(imm, &regs->regs[16], modifier, &signed_pointer))
		kpac_reject(regs, imm, regs->regs[16], modifier);
	else if (cached)
		kpac_v1_fill(signed_pointer, modifier);
}

/* Entered with exceptions masked, which makes counting cheap. */
void do_el0_kpac(struct pt_regs *regs, unsigned long esr)
{
	u64 signed_pointer;
	u16 imm = esr;

	__this_cpu_inc(kpac_stats[KPAC_SVC_OPS]);
	current->thread.kpac.has_asked = true;

	if (imm > KPAC_SVC_AUTH) {
		stub_request(regs, imm);
		return;
	}

	local_daif_restore(DAIF_PROCCTX);
	if (!answer(imm, &regs->regs[30], regs->sp, &signed_pointer))
		kpac_reject(regs, imm, regs->regs[30], regs->sp);
}
