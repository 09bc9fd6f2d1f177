// SPDX-License-Identifier: GPL-2.0-only
/*
 * What follows a failed authentication or system call: a report, a signal, and in
 * the end the death of all that share the key.
 *
 * A server that forks a new worker for each one that dies lets an attacker try
 * every signature in turn. So failures are counted for each key. The count is
 * in every task that has the key, and a failure visits them all, as kill(-1)
 * does. Then fork and exit, which are far more common, have nothing to do.
 */
#include <linux/printk.h>
#include <linux/ratelimit.h>
#include <linux/sched/signal.h>
#include <linux/sched/task.h>
#include <linux/slab.h>

#include <asm/insn.h>
#include <asm/ptrace.h>

#include "kpac.h"

#define CREATE_TRACE_POINTS
#include <trace/events/kpac.h>

/* The current task has a new key. */
void kpac_failures_reset(void)
{
	static atomic64_t last_id;

	task_lock(current);
	current->thread.kpac.key_id = atomic64_inc_return(&last_id);
	current->thread.kpac.failures = 0;
	task_unlock(current);
}

/* If @task has the current task's key, lock it, so that exec cannot change that. */
static bool lock_if_same_key(struct task_struct *task)
{
	u64 id = current->thread.kpac.key_id;

	if (READ_ONCE(task->thread.kpac.key_id) != id)
		return false;

	task_lock(task);
	if (task->thread.kpac.key_id == id)
		return true;
	task_unlock(task);
	return false;
}

/*
 * Returns the failures under the current task's key, with this one. A task that
 * is being cloned misses it, but the task that clones it does not.
 */
static unsigned int count_failure(void)
{
	struct task_struct *process, *task;
	unsigned int most = 0;

	read_lock(&tasklist_lock);
	for_each_process_thread(process, task) {
		if (!lock_if_same_key(task))
			continue;
		if (task->thread.kpac.failures < UINT_MAX)
			task->thread.kpac.failures++;
		most = max(most, task->thread.kpac.failures);
		task_unlock(task);
	}
	read_unlock(&tasklist_lock);
	return most;
}

/*
 * No child escapes: clone looks for SIGKILL with tasklist_lock held for writing.
 * A leader that has exited keeps its key, and stands for its threads. Init is
 * spared, since its death is a panic.
 */
static void kill_all_with_key(unsigned int failures)
{
	struct task_struct *process;
	unsigned int killed = 0;

	read_lock(&tasklist_lock);
	for_each_process(process) {
		if (is_global_init(process) || !lock_if_same_key(process))
			continue;
		if (!(READ_ONCE(process->signal->flags) & SIGNAL_GROUP_EXIT))
			killed++;
		do_send_sig_info(SIGKILL, SEND_SIG_PRIV, process, PIDTYPE_TGID);
		task_unlock(process);
	}
	read_unlock(&tasklist_lock);

	this_cpu_add(kpac_stats[KPAC_LIMIT_KILLS], killed);
	pr_warn_ratelimited("%u failures under the key of process %d: killed the %u that had it\n",
			    failures, task_tgid_nr(current), killed);
}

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

/*
 * As with FEAT_FPAC the PC stays put, so a handler that returns fails again.
 * Returns the failures under this key if they have reached the limit; else 0.
 */
static unsigned int begin_failure(struct pt_regs *regs)
{
	unsigned int limit = READ_ONCE(kpac_failure_limit);
	unsigned int failures = limit ? count_failure() : 0;

	regs->pc -= AARCH64_INSN_SIZE;
	this_cpu_inc(kpac_stats[KPAC_AUTH_FAILURES]);
	return failures >= limit ? failures : 0;
}

/* The report comes first. It reads a file, which a task cannot do once it has been killed. */
static void end_failure(struct pt_regs *regs, unsigned int too_many)
{
	if (too_many)
		kill_all_with_key(too_many);

	if (READ_ONCE(kpac_failure_signal) == SIGKILL) {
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
	unsigned int too_many = begin_failure(regs);
	struct culprit culprit;

	kpac_pl_forget_failure();
	if (identify(&culprit, site_of(regs, imm), trace_kpac_auth_failure_enabled())) {
		trace_kpac_auth_failure(regs->pc, pointer, modifier, culprit.site);
		log_failure(culprit, regs, "authentication failed",
			    "pointer %016llx, modifier %llx", pointer, modifier);
		kfree(culprit.described);
	}
	end_failure(regs, too_many);
}

#ifdef CONFIG_KPAC_SYSCALLS
void kpac_reject_call(struct pt_regs *regs, const char *cause)
{
	unsigned int too_many = begin_failure(regs);
	struct culprit culprit;

	this_cpu_inc(kpac_stats[KPAC_SYSCALL_VIOLATIONS]);
	if (identify(&culprit, regs->pc, trace_kpac_syscall_violation_enabled())) {
		trace_kpac_syscall_violation(regs->pc, regs->regs[8], cause, culprit.site);
		log_failure(culprit, regs, "system call violation",
			    "%s, x8 %llx", cause, regs->regs[8]);
		kfree(culprit.described);
	}
	end_failure(regs, too_many);
}
#endif
