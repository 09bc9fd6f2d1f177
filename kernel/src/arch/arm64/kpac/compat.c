// SPDX-License-Identifier: GPL-2.0-only
/* What KPAC needs of Linux, and some versions lack. */
#include <linux/kpac.h>
#include <linux/mman.h>
#include <linux/uaccess.h>

#include "compat.h"
#include "kpac.h"

/*
 * A request must not wait, and Linux dropped its own helper for want of callers.
 * This must do all that mmap_write_lock() does, which hooks.txt spells out.
 */
bool kpac_mmap_write_trylock(struct mm_struct *mm)
{
	bool locked;

	__mmap_lock_trace_start_locking(mm, true);
	locked = down_write_trylock(&mm->mmap_lock);

#ifdef CONFIG_PER_VMA_LOCK
	/*
	 * From the middle of the 6.12 series, locking is counted as well as
	 * unlocking, and a VMA is held to be locked only while the count is odd.
	 */
	if (locked && __same_type(mm->mm_lock_seq, seqcount_t)) {
		seqcount_t *count = (seqcount_t *)&mm->mm_lock_seq;

		WARN_ON_ONCE(count->sequence & 1);
		do_raw_write_seqcount_begin(count);
	}
#endif
	__mmap_lock_trace_acquire_returned(mm, true, locked);
	return locked;
}

#if LINUX_BEFORE(6, 7)
/*
 * Give a segment of an ELF interpreter its zeroes, as later versions do. These
 * versions do so only after the last segment. The caller has checked the range.
 */
int kpac_fill_bss(unsigned long start, unsigned long file_size, unsigned long size, int prot)
{
	unsigned long zeroes = start + file_size, end = PAGE_ALIGN(start + size);
	unsigned long next_page = PAGE_ALIGN(zeroes);

	if (size == file_size)
		return 0;

	if (!file_size)
		next_page = start & PAGE_MASK;
	else if (clear_user((void __user *)zeroes, next_page - zeroes) && (prot & PROT_WRITE))
		return -EFAULT;

	if (end == next_page)
		return 0;
	return vm_brk_flags(next_page, end - next_page, prot & PROT_EXEC ? VM_EXEC : 0);
}
#endif
