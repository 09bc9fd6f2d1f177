// SPDX-License-Identifier: GPL-2.0-only
/*
 * KPAC's state across exec, clone and exit, and its mappings.
 *
 * A signal handler can fork in the middle of a stub, and the child then goes
 * on with the addresses that the parent's stub had read. So a child inherits
 * the mappings in working order, but none of their contents.
 */
#include <linux/kpac.h>
#include <linux/mm.h>
#include <linux/mman.h>
#include <linux/slab.h>

#include "compat.h"
#include "kpac.h"

void kpac_thread_exec(void)
{
	kpac_mailbox_close();
	write_sysreg(0, tpidrro_el0);
	kpac_pl_forget_failure();
	kpac_calls_exec();
}

static void forget_table(struct kpac_thread *thread)
{
	thread->header = 0;
	thread->table = NULL;
	thread->misses = 0;
}

static void forget_slots(struct kpac_thread *thread)
{
	memset(thread->slots, 0, sizeof(thread->slots));
}

void kpac_thread_clone(struct task_struct *child)
{
	struct kpac_thread *thread = &child->thread.kpac;

	forget_table(thread);
	thread->overruled = false;
	kpac_pl_clone(thread);
	if (child->mm && child->mm != current->mm) {
		kpac_family_fork(child->mm);
		return;
	}

	forget_slots(thread);
	if (child->mm)
		thread->header = kpac_common_header(READ_ONCE(child->mm->context.kpac));
}

/* The current task gives up @mm, to exit or exec. */
void kpac_mm_leave(struct task_struct *tsk, struct mm_struct *mm)
{
	struct kpac_mm *kmm = mm ? READ_ONCE(mm->context.kpac) : NULL;
	struct kpac_thread *thread = &tsk->thread.kpac;

	if (thread->table)
		kpac_table_leave(thread->table);
	if (kmm)
		kpac_arena_leave(kmm, thread);
	forget_table(thread);
	forget_slots(thread);
}

struct kpac_mm *kpac_mm_get(struct mm_struct *mm)
{
	struct kpac_mm *kmm = mm->context.kpac;

	mmap_assert_write_locked(mm);
	if (kmm)
		return kmm;

	kmm = kzalloc(sizeof(*kmm), GFP_KERNEL_ACCOUNT);
	if (!kmm)
		return NULL;

	kmm->mm = mm;
	kpac_pool_init(&kmm->pool);
	ida_init(&kmm->slots[0]);
	ida_init(&kmm->slots[1]);
	/* Other threads look without a lock, and depend on the address. */
	smp_store_release(&mm->context.kpac, kmm);
	return kmm;
}

/* Both mmap locks are held for writing, and @mm has not run yet. */
int kpac_mm_fork(struct mm_struct *parent, struct mm_struct *mm)
{
	const struct kpac_mm *old = parent->context.kpac;
	struct kpac_mm *kmm;

	if (!old)
		return 0;

	kmm = kpac_mm_get(mm);
	if (!kmm)
		return -ENOMEM;

	kmm->parent = kpac_table_get(current->thread.kpac.table ?: old->parent);
	kpac_key_page_fork(old, kmm);
	if (old->window)
		kpac_shadow_attach(kmm, old->window);
	return old->arena ? kpac_arena_fork(old, kmm) : 0;
}

static void free_state(struct kpac_mm *kmm)
{
	if (kmm->window)
		kpac_shadow_detach(kmm);
	WARN_ON_ONCE(atomic_long_read(&kmm->pool.pages));
	kpac_common_free(kmm);
	kpac_key_page_put(kmm->key_page);
	kpac_table_put(kmm->parent);
	ida_destroy(&kmm->slots[0]);
	ida_destroy(&kmm->slots[1]);
	kfree_rcu(kmm, rcu);
}

/* No CPU uses @mm any more, not even lazily. May be called in any context. */
void kpac_mm_free(struct mm_struct *mm)
{
	if (mm->context.kpac)
		free_state(mm->context.kpac);
	kpac_family_put(mm->context.kpac_family);	/* now that no mailbox has the key */
}

/*
 * Our mappings appear at a function call that the program knows nothing of,
 * perhaps between its munmap() and a MAP_FIXED of the same range. They go
 * below this address: clear of where mmap() is at work, yet within what the
 * sanitizers count as application memory.
 */
unsigned long kpac_quiet_address(struct mm_struct *mm)
{
	return mm->mmap_base - DEFAULT_MAP_WINDOW_64 / 128;
}

/* For a mapping that is PROT_NONE to mm/, whatever the page tables say. */
vm_fault_t kpac_refuse_fault(const struct vm_special_mapping *sm, struct vm_area_struct *vma,
			     struct vm_fault *vmf)
{
	return VM_FAULT_SIGSEGV;
}

const struct vm_special_mapping kpac_window_mapping = {
	.name	= "[kpac_mailbox]",
	.fault	= kpac_refuse_fault,
};

/*
 * Add a mapping that user space cannot unmap, move, replace or make writable.
 * @flags must keep get_user_pages(), and so ptrace and /proc/pid/mem, out of
 * it: by VM_PFNMAP, or by the lack of VM_MAYREAD.
 *
 * Fork must never copy its entries, so MADV_KEEPONFORK is refused. They hold no
 * reference, and the parent may free those pages at any time.
 */
int kpac_reserve(struct mm_struct *mm, unsigned long start, unsigned long size,
		 unsigned long flags, const struct vm_special_mapping *mapping)
{
	struct vm_area_struct *vma;

	flags |= VM_SEALED | VM_DONTDUMP | VM_WIPEONFORK;
	vma = _install_special_mapping(mm, start, size, flags, mapping);
	if (IS_ERR(vma))
		return PTR_ERR(vma);

	/* The program did not ask for this, so it is not held against RLIMIT_AS. */
	vm_stat_account(mm, vma->vm_flags, -(long)vma_pages(vma));
	return 0;
}

/* Is @address, which is 0 for none, within the range? */
static bool lies_in(unsigned long address, unsigned long start, unsigned long end)
{
	return address && start <= address && address < end;
}

bool kpac_owns_vma(struct vm_area_struct *vma)
{
	return lies_in(vma->vm_mm->context.kpac_blank, vma->vm_start, vma->vm_end) ||
	       vma_is_special_mapping(vma, &kpac_arena_mapping) ||
	       vma_is_special_mapping(vma, &kpac_key_mapping) ||
	       vma_is_special_mapping(vma, &kpac_window_mapping);
}

/* Sealing refuses less in each version of Linux, and new advice comes. So list the harmless. */
bool kpac_refuses_advice(struct vm_area_struct *vma, int advice)
{
	switch (advice) {
	case MADV_NORMAL:
	case MADV_RANDOM:
	case MADV_SEQUENTIAL:
	case MADV_WILLNEED:
	case MADV_DONTDUMP:
	case MADV_MERGEABLE:
	case MADV_UNMERGEABLE:
	case MADV_HUGEPAGE:
	case MADV_NOHUGEPAGE:
		return false;
	default:
		return kpac_owns_vma(vma);
	}
}

bool kpac_owns_range(struct mm_struct *mm, unsigned long start, unsigned long end)
{
	const struct kpac_mm *kmm = mm->context.kpac;

	if (lies_in(mm->context.kpac_blank, start, end) ||
	    lies_in(mm->context.kpac_key_page, start, end))
		return true;
	if (!kmm)
		return false;
	if (kmm->arena && start < kmm->arena + kpac_arena_size(kmm) && end > kmm->arena)
		return true;
	return kmm->window && start < kmm->window + kpac_window_size() && end > kmm->window;
}
