// SPDX-License-Identifier: GPL-2.0-only
/*
 * The limit on failures under one key.
 *
 * A server that forks a new worker for each one that dies lets an attacker try
 * every signature in turn. So from the limit on, a failure kills its own process
 * and every other with the key that it could have killed by itself.
 *
 * Those that it may not signal live on, and could fork more workers. Each such
 * failure therefore also adds failure_delay_ms to a debt of time, and no process
 * with the key forks until that has passed. Workers that were forked ahead of
 * time can fail all at once, but then the debt is as many times longer. A new
 * thread need not wait, since its failure ends its whole process.
 */
#include <linux/delay.h>
#include <linux/jiffies.h>
#include <linux/oom.h>
#include <linux/sched/signal.h>
#include <linux/sched/task.h>
#include <linux/seccomp.h>

#include "kpac.h"

static unsigned long delay_jiffies(void)
{
	return msecs_to_jiffies(READ_ONCE(kpac_failure_delay_ms));
}

/* Returns the failures under this key, with this one, if they have reached the limit; else 0. */
static unsigned int count_failure(struct kpac_family *family, unsigned int limit)
{
	unsigned int failures;

	spin_lock(&family->lock);
	if (family->failures < UINT_MAX)
		family->failures++;
	failures = family->failures >= limit ? family->failures : 0;
	if (failures)
		WRITE_ONCE(family->paid_at,
			   max(family->paid_at, get_jiffies_64()) + delay_jiffies());
	spin_unlock(&family->lock);
	return failures;
}

static bool is_dying(const struct task_struct *process)
{
	return READ_ONCE(process->signal->flags) & SIGNAL_GROUP_EXIT;
}

static bool is_member(struct task_struct *process, const struct kpac_family *family)
{
	struct task_struct *thread;
	bool found;

	thread = process->flags & PF_KTHREAD ? NULL : find_lock_task_mm(process);
	if (!thread)
		return false;

	found = kpac_family_of(thread->mm) == family;
	task_unlock(thread);
	return found;
}

/*
 * As kill(2) from the current task would, with its checks of users, capabilities
 * and security modules, and its mercy for an init. There is no asking a seccomp
 * filter whether it would allow the call, so any filter counts as a refusal.
 */
static void try_to_kill(struct task_struct *process)
{
	if (same_thread_group(process, current))
		do_send_sig_info(SIGKILL, SEND_SIG_PRIV, process, PIDTYPE_TGID);
	else if (!seccomp_mode(&current->seccomp) && task_pid_vnr(process))
		group_send_sig_info(SIGKILL, SEND_SIG_NOINFO, process, PIDTYPE_TGID);
}

/* No new child escapes: clone looks for SIGKILL with tasklist_lock held for writing. */
static void kill_family(const struct kpac_family *family, unsigned int failures)
{
	unsigned int members = 0, killed = 0;
	struct task_struct *process;

	read_lock(&tasklist_lock);
	rcu_read_lock();
	for_each_process(process) {
		if (is_dying(process) || !is_member(process, family))
			continue;
		try_to_kill(process);
		members++;
		killed += is_dying(process);
	}
	rcu_read_unlock();
	read_unlock(&tasklist_lock);

	this_cpu_add(kpac_stats[KPAC_LIMIT_KILLS], killed);
	pr_warn_ratelimited("%u failures under the key of process %d: killed %u of the %u that had it\n",
			    failures, task_tgid_nr(current), killed, members);
}

/* The current task has failed under the key of @family. */
void kpac_limit_failure(struct kpac_family *family)
{
	unsigned int limit = READ_ONCE(kpac_failure_limit);
	unsigned int failures = limit ? count_failure(family, limit) : 0;

	if (!failures)
		return;

	kill_family(family, failures);

	/* Linux ignores SIGKILL for the system's init, whose handler could then guess again. */
	if (is_global_init(current))
		msleep(READ_ONCE(kpac_failure_delay_ms));
}

/* The system cannot do without its init, so that may fork once in each delay, whatever the debt. */
static bool take_turn_of_init(struct kpac_family *family)
{
	u64 now = get_jiffies_64();
	bool is_due;

	spin_lock(&family->lock);
	is_due = time_after_eq64(now, family->turn_of_init);
	if (is_due)
		family->turn_of_init = now + delay_jiffies();
	spin_unlock(&family->lock);
	return is_due;
}

static bool must_wait(struct kpac_family *family)
{
	if (likely(time_after_eq64(get_jiffies_64(), READ_ONCE(family->paid_at))))
		return false;

	/* Either setting lets the administrator end the wait. */
	if (!READ_ONCE(kpac_failure_limit) || !READ_ONCE(kpac_failure_delay_ms))
		return false;
	return !is_global_init(current) || !take_turn_of_init(family);
}

/*
 * Wait until the current task may create @child. Returns false if a signal is
 * pending. The clone then starts again, once the signal has been handled.
 */
bool kpac_may_clone(struct task_struct *child)
{
	struct kpac_family *family = current->mm ? kpac_family_of(current->mm) : NULL;

	if (!family || same_thread_group(child, current))
		return true;

	while (must_wait(family)) {
		if (signal_pending(current))
			return false;
		schedule_timeout_interruptible(HZ / 10);
	}
	return true;
}
