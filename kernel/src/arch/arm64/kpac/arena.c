// SPDX-License-Identifier: GPL-2.0-only
/*
 * The arena: one reservation in a process, cut into slots for the largest
 * tables. A thread keeps a slot until it ends, and its table grows in place.
 *
 *   | common | narrow slots ... | wide slots ... |
 *
 * Only a wide slot has room for a version 1 table. A narrow one is two fifths of
 * the size, and so is its share of a page table, which is never taken back.
 *
 * KPAC_HARDWARE_BIT is part of a header's address, as the tag has no bit left.
 * So slots are multiples of twice its value, and the arena's start decides it.
 *
 * A table's pages are mapped by PFN, with no reference, so they must be
 * unmapped before they are freed. The page tables stay as long as the arena
 * does, so neither needs mmap_lock.
 */
#include <linux/kpac.h>
#include <linux/mm.h>
#include <linux/mman.h>
#include <linux/mmu_notifier.h>

#include <asm/tlbflush.h>

#include "cache.h"
#include "compat.h"

#define MAX_SLOTS	SZ_16K
#define SLOT_ALIGN	BIT(KPAC_HARDWARE_BIT + 1)

static_assert(PAGE_SHIFT <= KPAC_HARDWARE_BIT);

/* Slots count from 1. Number 0 among the narrow ones is the common slot. */
#define NARROW_SIZE	ALIGN(KPAC_LOG_DISTANCE + PAGE_SIZE, SLOT_ALIGN)
#define NR_NARROW	min_t(unsigned long, MAX_SLOTS, DEFAULT_MAP_WINDOW_64 / 128 / NARROW_SIZE)

static unsigned long wide_size(const struct kpac_mm *kmm)
{
	return ALIGN(KPAC_LOG_DISTANCE + kpac_order_to_pages(kmm->max_order) * PAGE_SIZE,
		     SLOT_ALIGN);
}

static unsigned long wide_offset(const struct kpac_mm *kmm, unsigned int slot)
{
	return (NR_NARROW + 1) * NARROW_SIZE + (slot - 1) * wide_size(kmm);
}

unsigned long kpac_arena_size(const struct kpac_mm *kmm)
{
	return wide_offset(kmm, kmm->nr_wide + 1);
}

/* The address of the header in the common slot. */
unsigned long kpac_arena_common(const struct kpac_mm *kmm)
{
	return kmm->arena + KPAC_LOG_DISTANCE;
}

/* Whatever no table covers reads as zeroes: always a miss, and no mailbox. */
static vm_fault_t arena_fault(const struct vm_special_mapping *sm,
			      struct vm_area_struct *vma, struct vm_fault *vmf)
{
	return vmf_insert_pfn(vma, vmf->address, my_zero_pfn(vmf->address));
}

const struct vm_special_mapping kpac_arena_mapping = {
	.name	= "[kpac_cache]",
	.fault	= arena_fault,
};

/* The first address from @start on that gives the headers their KPAC_HARDWARE_BIT. */
static unsigned long arena_start(unsigned long start)
{
	unsigned long bit = system_supports_address_auth() ? BIT(KPAC_HARDWARE_BIT) : 0;

	return start + ((bit - KPAC_LOG_DISTANCE - start) & (SLOT_ALIGN - 1));
}

static void arena_create(struct mm_struct *mm, unsigned long table_bytes)
{
	unsigned long size, room, address, top = kpac_quiet_address(mm);
	struct kpac_mm *kmm = kpac_mm_get(mm);

	if (!kmm || kmm->arena)
		return;

	kmm->max_order = max_t(int, ilog2(table_bytes) - KPAC_CACHE_SET_SHIFT, KPAC_MIN_ORDER);
	kmm->max_pages = READ_ONCE(kpac_cache_process_kb) / (PAGE_SIZE / SZ_1K);
	kmm->nr_wide = min_t(unsigned long, MAX_SLOTS, DEFAULT_MAP_WINDOW_64 / 64 / wide_size(kmm));
	if (!kmm->max_pages)
		return;

	size = kpac_arena_size(kmm);
	room = size + SLOT_ALIGN;
	if (kpac_owns_range(mm, top - room, top))
		top = kmm->window;
	address = get_unmapped_area(NULL, top - room, room, 0, 0);
	if (IS_ERR_VALUE(address))
		return;

	address = arena_start(address);
	if (!kpac_reserve(mm, address, size, VM_READ | VM_MAYREAD | VM_IO | VM_PFNMAP,
			  &kpac_arena_mapping))
		smp_store_release(&kmm->arena, address);	/* see arena_of() */
}

static struct kpac_mm *arena_of(struct mm_struct *mm)
{
	struct kpac_mm *kmm = READ_ONCE(mm->context.kpac);

	/* Pairs with arena_create(), which sets the geometry first. */
	return kmm && smp_load_acquire(&kmm->arena) ? kmm : NULL;
}

/* The current process's state, with an arena if one can be had now; or NULL. */
struct kpac_mm *kpac_arena_open(void)
{
	unsigned long table_bytes = READ_ONCE(kpac_cache_table_kb) * (unsigned long)SZ_1K;
	struct mm_struct *mm = current->mm;

	if (!arena_of(mm) && table_bytes && kpac_mmap_write_trylock(mm)) {
		arena_create(mm, table_bytes);
		mmap_write_unlock(mm);
	}
	return arena_of(mm);
}

/* Only a hole in the sealing could make this NULL. */
static struct vm_area_struct *arena_vma(struct mm_struct *mm, unsigned long arena)
{
	struct vm_area_struct *vma = vma_lookup(mm, arena);

	return WARN_ON_ONCE(!vma || !vma_is_special_mapping(vma, &kpac_arena_mapping)) ? NULL : vma;
}

/* The forking thread keeps its slots, since it may go on with a stale header. */
int kpac_arena_fork(const struct kpac_mm *parent, struct kpac_mm *kmm)
{
	kmm->arena = parent->arena;
	kmm->nr_wide = parent->nr_wide;
	kmm->max_order = parent->max_order;
	kmm->max_pages = parent->max_pages;

	for (int wide = 0; wide < ARRAY_SIZE(kmm->slots); wide++) {
		unsigned int slot = current->thread.kpac.slots[wide];

		if (slot && ida_alloc_range(&kmm->slots[wide], slot, slot, GFP_KERNEL) < 0)
			return -ENOMEM;
	}
	return 0;
}

/* The address of the header in the current thread's slot of that kind, or 0. */
unsigned long kpac_arena_claim(struct kpac_mm *kmm, bool wide)
{
	u16 *slots = current->thread.kpac.slots;
	int slot = slots[wide];

	if (!slot)
		slot = ida_alloc_range(&kmm->slots[wide], 1, wide ? kmm->nr_wide : NR_NARROW,
				       GFP_KERNEL | __GFP_NORETRY | __GFP_NOWARN);
	if (slot < 0)
		return 0;

	slots[wide] = slot;
	return kpac_arena_common(kmm) + (wide ? wide_offset(kmm, slot) : slot * NARROW_SIZE);
}

void kpac_arena_leave(struct kpac_mm *kmm, const struct kpac_thread *thread)
{
	for (int wide = 0; wide < ARRAY_SIZE(kmm->slots); wide++) {
		if (thread->slots[wide])
			ida_free(&kmm->slots[wide], thread->slots[wide]);
	}
}

static pte_t special_pte(unsigned long pfn, pgprot_t prot)
{
	/* With LPA2 these bits belong to the address, which PAGE_READONLY and its like ignore. */
	if (!(pgprot_val(vm_get_page_prot(VM_READ)) & PTE_SHARED))
		pgprot_val(prot) &= ~PTE_SHARED;
	return pte_mkspecial(pfn_pte(pfn, prot));
}

struct mapping {
	struct mm_struct *mm;
	pte_t pte;
};

/*
 * What is replaced is the zero page or the common header. A secondary MMU may
 * go on showing either, and needs no notice.
 */
static int replace(pte_t *pte, unsigned long address, void *data)
{
	const struct mapping *new = data;
	struct vm_area_struct vma = TLB_FLUSH_VMA(new->mm, 0);

	if (!pte_none(ptep_get(pte))) {
		ptep_get_and_clear(new->mm, address, pte);
		flush_tlb_page(&vma, address);
	}
	set_pte_at(new->mm, address, pte, new->pte);
	return 0;
}

/* Map @page, or zeroes if it is NULL. */
bool kpac_map_page(struct mm_struct *mm, unsigned long address, void *page, pgprot_t prot)
{
	unsigned long pfn = page ? virt_to_pfn(page) : my_zero_pfn(address);
	struct mapping new = { mm, special_pte(pfn, prot) };

	if (pte_write(new.pte))
		new.pte = pte_mkdirty(new.pte);
	/* No other thread may see what the page held before. */
	smp_wmb();
	return !apply_to_page_range(mm, address, PAGE_SIZE, replace, &new);
}

/* To mm/ the arena is read-only, so a store to a log that has gone is not served. */
bool kpac_arena_map_log(struct kpac_mm *kmm, unsigned long header, void *page)
{
	return kpac_map_page(kmm->mm, header - KPAC_LOG_DISTANCE, page, PAGE_SHARED);
}

/* Map @page as the next one of a part. */
bool kpac_arena_map(struct kpac_table *table, enum kpac_part_id id, void *page)
{
	long offset = table->parts[id].nr_pages * PAGE_SIZE;

	if (id == KPAC_LOG)
		return kpac_arena_map_log(table->kmm, table->address, page);
	if (id == KPAC_V2)
		offset = -offset - PAGE_SIZE;
	return kpac_map_page(table->kmm->mm, table->address + offset, page, PAGE_READONLY);
}

/* All that is mapped of a table: the log, and the rest. Either may be empty. */
#define NR_EXTENTS	2

struct extent {
	unsigned long start, size;
};

static struct extent extent_of(const struct kpac_table *table, int which)
{
	unsigned long below = table->parts[KPAC_V2].nr_pages * PAGE_SIZE;
	unsigned long above = (table->parts[KPAC_V1].nr_pages ?: table->has_header) * PAGE_SIZE;

	if (which)
		return (struct extent){ table->address - below, below + above };
	return (struct extent){ table->address - KPAC_LOG_DISTANCE,
				table->parts[KPAC_LOG].nr_pages * PAGE_SIZE };
}

/*
 * A secondary MMU, such as KVM's, registers its notifier before it reads an
 * entry, and reads under the page-table lock that is held here.
 */
static int clear_unless_mirrored(pte_t *pte, unsigned long address, void *mm)
{
	if (mm_has_notifiers(mm))
		return -EBUSY;

	ptep_get_and_clear(mm, address, pte);
	return 0;
}

/* Returns false if there are notifiers to be called. */
static bool clear(struct kpac_table *table)
{
	struct mm_struct *mm = table->kmm->mm;
	struct vm_area_struct vma = TLB_FLUSH_VMA(mm, 0);
	int mirrored = 0;

	for (int i = 0; i < NR_EXTENTS; i++) {
		struct extent extent = extent_of(table, i);

		if (!extent.size)
			continue;
		mirrored |= apply_to_existing_page_range(mm, extent.start, extent.size,
							 clear_unless_mirrored, mm);
		flush_tlb_range(&vma, extent.start, extent.start + extent.size);
	}
	return !mirrored;
}

static void zap_and_unlock(struct kpac_table *table)
{
	struct kpac_mm *kmm = table->kmm;
	struct vm_area_struct *vma = arena_vma(kmm->mm, kmm->arena);

	for (int i = 0; vma && i < NR_EXTENTS; i++) {
		struct extent extent = extent_of(table, i);

		if (extent.size)
			zap_vma_ptes(vma, extent.start, extent.size);
	}
	mmap_read_unlock(kmm->mm);
}

/* The owner is leaving. This is no request, and may wait. */
void kpac_arena_unmap(struct kpac_table *table)
{
	if (!clear(table)) {
		mmap_read_lock(table->kmm->mm);
		zap_and_unlock(table);
	}
}

static int map_zeroes(pte_t *pte, unsigned long address, void *mm)
{
	if (pte_none(ptep_get(pte)))
		set_pte_at(mm, address, pte, special_pte(my_zero_pfn(address), PAGE_READONLY));
	return 0;
}

/*
 * Unmap a table from under its owner. Reclaim must be able to do so while
 * mmap_lock is held for writing, since mmap() and fork() allocate under it.
 */
bool kpac_arena_try_unmap(struct kpac_table *table)
{
	struct extent probed = extent_of(table, 1);
	struct mm_struct *mm = table->kmm->mm;

	if (!clear(table)) {
		if (!mmap_read_trylock(mm))
			return false;
		zap_and_unlock(table);
	}

	/* Stubs still probe there, and a fault could wait for mmap_lock. */
	if (probed.size)
		apply_to_page_range(mm, probed.start, probed.size, map_zeroes, mm);
	return true;
}
