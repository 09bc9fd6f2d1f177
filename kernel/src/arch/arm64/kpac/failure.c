// SPDX-License-Identifier: GPL-2.0-only
/*
 * What follows a failed authentication or system call: the limit, a signal, and a
 * report. They come in that order, so that a slow report buys no time to guess.
 */
#include <linux/printk.h>
#include <linux/random.h>
#include <linux/ratelimit.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include <asm/insn.h>
#include <asm/ptrace.h>

#include "kpac.h"

#define CREATE_TRACE_POINTS
#include <trace/events/kpac.h>

/* Stubs are shared, so their own address says little. They name the site in x14. */
static unsigned long site_of(const struct pt_regs *regs, u16 imm)
{
	u64 hint = regs->regs[14];

	if (imm > KPAC_SVC_AUTH && hint >> 48 == KPAC_SITE_TAG)
		return hint & KPAC_ADDRESS_MASK;
	return regs->pc;
}

/* How a report names the task and the place. */
struct culprit {
	bool logged;
	char comm[TASK_COMM_LEN];
	char *described;	/* for kfree() */
	const char *site;
	char bare[sizeof("0xffffffffffffffff")];
};

/* Returns false if nobody would read the report. */
static bool identify(struct culprit *culprit, unsigned long site, bool traced)
{
	static DEFINE_RATELIMIT_STATE(rate, DEFAULT_RATELIMIT_INTERVAL, DEFAULT_RATELIMIT_BURST);

	culprit->logged = ___ratelimit(&rate, "kpac");
	if (!culprit->logged && !traced)
		return false;

	get_task_comm(culprit->comm, current);
	snprintf(culprit->bare, sizeof(culprit->bare), "0x%lx", site);
	culprit->described = kpac_describe_site(site);
	culprit->site = culprit->described ?: culprit->bare;
	return true;
}

#define log_failure(culprit, regs, what, details, ...)					\
do {											\
	if ((culprit).logged)								\
		pr_warn("%*pE[%d]: " what " at pc %llx: " details ", site %s\n",	\
			(int)strlen((culprit).comm), (culprit).comm, task_pid_nr(current), \
			(regs)->pc, __VA_ARGS__, (culprit).site);			\
} while (0)

/* As with FEAT_FPAC the PC stays put, so a handler that returns fails again. */
static void fail(struct pt_regs *regs)
{
	struct kpac_family *family = kpac_family_of(current->mm);

	regs->pc -= AARCH64_INSN_SIZE;
	this_cpu_inc(kpac_stats[KPAC_AUTH_FAILURES]);

	/* A system call can fail before any request. That is no reason to wait for a seed. */
	if (!family && rng_is_initialized())
		family = kpac_family_create();
	if (family)
		kpac_limit_failure(family);

	/* The system's init would never get SIGKILL, and so would fail for ever. */
	if (READ_ONCE(kpac_failure_signal) == SIGKILL && !is_global_init(current)) {
		force_sig(SIGKILL);
		return;
	}

	/* Keep an earlier fault's syndrome out of the signal frame. */
	current->thread.fault_address = 0;
	current->thread.fault_code = 0;
	force_sig_fault(SIGILL, ILL_ILLOPN, (void __user *)regs->pc);
}

void kpac_reject(struct pt_regs *regs, u16 imm, u64 pointer, u64 modifier)
{
	struct culprit culprit;

	kpac_pl_forget_failure();
	fail(regs);
	if (identify(&culprit, site_of(regs, imm), trace_kpac_auth_failure_enabled())) {
		trace_kpac_auth_failure(regs->pc, pointer, modifier, culprit.site);
		log_failure(culprit, regs, "authentication failed",
			    "pointer %016llx, modifier %llx", pointer, modifier);
		kfree(culprit.described);
	}
}

#ifdef CONFIG_KPAC_SYSCALLS
void kpac_reject_call(struct pt_regs *regs, const char *cause)
{
	struct culprit culprit;

	this_cpu_inc(kpac_stats[KPAC_SYSCALL_VIOLATIONS]);
	fail(regs);
	if (identify(&culprit, regs->pc, trace_kpac_syscall_violation_enabled())) {
		trace_kpac_syscall_violation(regs->pc, regs->regs[8], cause, culprit.site);
		log_failure(culprit, regs, "system call violation",
			    "%s, x8 %llx", cause, regs->regs[8]);
		kfree(culprit.described);
	}
}
#endif
