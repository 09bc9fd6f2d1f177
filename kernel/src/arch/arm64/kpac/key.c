// SPDX-License-Identifier: GPL-2.0-only
/*
 * When a key is drawn, and who has it.
 *
 * An address space has no key until its first request. From then on, fork hands
 * the key down. So a process that never asks shares nothing with its children,
 * and their failures cannot touch it. Threads and a vfork child run on the same
 * signed pointers, and find the key through the mm that they share.
 */
#include <linux/random.h>
#include <linux/slab.h>

#include "kpac.h"

static KPAC_HANDLES_KEY void draw(struct kpac_key *key)
{
	u64 seed[2];

	get_random_bytes(seed, sizeof(seed));
	kpac_key_expand(key, seed[0], seed[1]);
	memzero_explicit(seed, sizeof(seed));
}

/*
 * Give the current process a key, unless another thread is quicker. Returns NULL
 * if a signal came while the random generator was not seeded.
 *
 * That wait ends by itself. Linux gathers timing jitter meanwhile. Where the
 * counter is too coarse, the wait's own timer interrupts seed it in minutes.
 */
struct kpac_family *kpac_family_create(void)
{
	struct kpac_family *family, *rival;

	if (!rng_is_initialized()) {
		pr_notice_once("process %d waits for the random generator to be seeded\n",
			       task_tgid_nr(current));
		if (wait_for_random_bytes())
			return NULL;
	}

	/* A request has no way to report an error. */
	family = kzalloc(sizeof(*family), GFP_KERNEL_ACCOUNT | __GFP_NOFAIL);
	refcount_set(&family->users, 1);
	spin_lock_init(&family->lock);

	if (IS_ENABLED(CONFIG_PREEMPT_RT))
		draw(&family->key);	/* the generator's locks may sleep */
	else
		kpac_unobserved(draw(&family->key));

	/* Other threads look without a lock, and depend on the address. */
	rival = cmpxchg(&current->mm->context.kpac_family, NULL, family);
	if (!rival)
		return family;

	kpac_family_put(family);
	return rival;
}

/*
 * @mm is a finished copy of the current one. Until the copy was finished,
 * another thread could still draw the key and leave signed pointers in it.
 */
void kpac_family_fork(struct mm_struct *mm)
{
	struct kpac_family *family = kpac_family_of(current->mm);

	if (family)
		refcount_inc(&family->users);
	mm->context.kpac_family = family;
}

void kpac_family_put(struct kpac_family *family)
{
	if (family && refcount_dec_and_test(&family->users))
		kfree_sensitive(family);
}
