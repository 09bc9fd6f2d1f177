// SPDX-License-Identifier: GPL-2.0-only
/* What follows a failed authentication: a report, and a signal. */
#include <linux/printk.h>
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

static void report(const struct pt_regs *regs, u16 imm, u64 pointer, u64 modifier)
{
	static DEFINE_RATELIMIT_STATE(rate, DEFAULT_RATELIMIT_INTERVAL, DEFAULT_RATELIMIT_BURST);
	char comm[TASK_COMM_LEN], bare[sizeof("0xffffffffffffffff")];
	bool logged = ___ratelimit(&rate, "kpac");
	unsigned long site = site_of(regs, imm);
	char *described;

	if (!logged && !trace_kpac_auth_failure_enabled())
		return;

	described = kpac_describe_site(site);
	snprintf(bare, sizeof(bare), "0x%lx", site);
	trace_kpac_auth_failure(regs->pc, pointer, modifier, described ?: bare);

	get_task_comm(comm, current);
	if (logged)
		pr_warn("%*pE[%d]: authentication failed at pc %llx: pointer %016llx, modifier %llx, site %s\n",
			(int)strlen(comm), comm, task_pid_nr(current),
			regs->pc, pointer, modifier, described ?: bare);
	kfree(described);
}

/* As with FEAT_FPAC the PC stays put, so a handler that returns fails again. */
void kpac_reject(struct pt_regs *regs, u16 imm, u64 pointer, u64 modifier)
{
	regs->pc -= AARCH64_INSN_SIZE;
	this_cpu_inc(kpac_stats[KPAC_AUTH_FAILURES]);

	/* This reads a file, which a task cannot do once it has been killed. */
	report(regs, imm, pointer, modifier);

	if (READ_ONCE(kpac_failure_signal) == SIGKILL) {
		force_sig(SIGKILL);
		return;
	}

	/* Keep an earlier fault's syndrome out of the signal frame. */
	current->thread.fault_address = 0;
	current->thread.fault_code = 0;
	force_sig_fault(SIGILL, ILL_ILLOPN, (void __user *)regs->pc);
}
