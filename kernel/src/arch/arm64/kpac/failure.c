// SPDX-License-Identifier: GPL-2.0-only
/*
 * What follows a failed authentication: a report, a signal, and in the end the
 * death of all that share the key.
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
	unsigned int limit = READ_ONCE(kpac_failure_limit);
	unsigned int failures = limit ? count_failure() : 0;

	regs->pc -= AARCH64_INSN_SIZE;
	this_cpu_inc(kpac_stats[KPAC_AUTH_FAILURES]);

	/* This reads a file, which a task cannot do once it has been killed. */
	report(regs, imm, pointer, modifier);

	if (limit && failures >= limit)
		kill_all_with_key(failures);

	if (READ_ONCE(kpac_failure_signal) == SIGKILL) {
		force_sig(SIGKILL);
		return;
	}

	/* Keep an earlier fault's syndrome out of the signal frame. */
	current->thread.fault_address = 0;
	current->thread.fault_code = 0;
	force_sig_fault(SIGILL, ILL_ILLOPN, (void __user *)regs->pc);
}
