/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * KPAC as generic code sees it. A core dump must skip its mappings, and user
 * space must not change them. From Linux 6.10 VM_SEALED sees to that, but for
 * madvise(); before, all of mm/ asks here.
 */
#ifndef _LINUX_KPAC_H
#define _LINUX_KPAC_H

#include <linux/types.h>

struct mm_struct;
struct vm_area_struct;

#ifdef CONFIG_KPAC

bool kpac_owns_vma(struct vm_area_struct *vma);
bool kpac_owns_range(struct mm_struct *mm, unsigned long start, unsigned long end);
bool kpac_refuses_advice(struct vm_area_struct *vma, int advice);
int kpac_fill_bss(unsigned long start, unsigned long file_size, unsigned long size, int prot);

#else

static inline bool kpac_owns_vma(struct vm_area_struct *vma)
{
	return false;
}

static inline bool kpac_owns_range(struct mm_struct *mm, unsigned long start, unsigned long end)
{
	return false;
}

static inline bool kpac_refuses_advice(struct vm_area_struct *vma, int advice)
{
	return false;
}

#endif /* CONFIG_KPAC */
#endif /* _LINUX_KPAC_H */
