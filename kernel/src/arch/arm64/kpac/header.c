// SPDX-License-Identifier: GPL-2.0-only
/*
 * What TPIDRRO_EL0 points at.
 *
 * On a CPU without pointer authentication it is never zero, so that a stub can
 * tell this kernel from others before it first asks. A thread with nothing
 * better gets the blank header: zeroes at the end of the vDSO's page of clock data.
 * They cost an unhardened process no mapping, and unlike the vDSO's code they can
 * never be made writable.
 *
 * A process that uses version 2 has one common header, which names the key
 * page's routines. Threads with no table all use it in the arena's first slot,
 * above a page of zeroes, and so cost no memory. A thread with only a version 2
 * table has the same page mapped in its own slot. A version 1 table shares its
 * first page with the header, which is then a copy.
 *
 * The first slot has a log too. Threads race on it, so its pairs are never read.
 * It only counts: the thread that finds it full is likely to be a busy one.
 */
#include <linux/compat.h>
#include <linux/mm.h>
#include <linux/smp.h>

#include <asm/vdso.h>

#include <vdso/datapage.h>

#include "cache.h"
#include "compat.h"

/* A header and one version 1 set. */
#define BLANK_SIZE	(KPAC_HEADER_SETS + (1 << KPAC_CACHE_SET_SHIFT))

static_assert(VDSO_CLOCK_DATA_SIZE <= PAGE_SIZE - BLANK_SIZE);

/* The clock data has the first of the pages below the vDSO's code. */
static __always_inline unsigned long blank_header(const struct mm_struct *mm)
{
	return READ_ONCE(mm->context.kpac_blank) ?:
	       (unsigned long)mm->context.vdso - (__VDSO_PAGES - 1) * PAGE_SIZE - BLANK_SIZE;
}

unsigned long noinstr kpac_take_blank_header(void)
{
	if (!is_compat_task())
		current->thread.kpac.header = kpac_tagged(blank_header(current->mm), 0);
	return current->thread.kpac.header;
}

/*
 * A stub that believes headers has shown itself. From now on the blank one cannot
 * be unmapped or replaced, here or in a forked child. A later request tries again
 * if the lock is busy.
 */
void kpac_seal_blank_header(void)
{
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;

	if (!kpac_mmap_write_trylock(mm))
		return;

	vma = vma_lookup(mm, blank_header(mm));
	if (vma && !(vma->vm_flags & VM_MAYWRITE)) {
		vm_flags_set(vma, VM_SEALED);
		WRITE_ONCE(mm->context.kpac_blank, blank_header(mm));
	}
	mmap_write_unlock(mm);
}

void kpac_header_name_window(struct kpac_header *header, unsigned long window)
{
	WRITE_ONCE(header->mailbox, window + KPAC_WINDOW_MAILBOX * PAGE_SIZE);
	if (kpac_pl_ready)
		WRITE_ONCE(header->pl, window + KPAC_WINDOW_PL * PAGE_SIZE);
}

static void install_window(void *mm)
{
	if (current->mm == mm)
		kpac_thread_switch(current);
}

/* Threads that are running now would read the address before their CPUs map it. */
static void show_window(struct kpac_mm *kmm, struct kpac_header *common)
{
	unsigned long window = READ_ONCE(kmm->window);

	if (!window || READ_ONCE(common->mailbox))
		return;

	if (atomic_read(&kmm->mm->mm_users) > 1)
		on_each_cpu(install_window, kmm->mm, true);
	else
		kpac_cancel_request();
	kpac_header_name_window(common, window);
}

static void show_proof(struct kpac_header *header)
{
	if (IS_ENABLED(CONFIG_KPAC_SYSCALLS))
		WRITE_ONCE(header->not_proof, ~current->thread.kpac.proof);
}

static void common_create(struct kpac_mm *kmm)
{
	struct kpac_header *header = (void *)get_zeroed_page(GFP_KPAC);
	unsigned long address = kpac_arena_common(kmm);

	if (!header || !kpac_key_page_open(kmm, header) ||
	    !kpac_map_page(kmm->mm, address - PAGE_SIZE, NULL, PAGE_READONLY) ||
	    !kpac_map_page(kmm->mm, address, header, PAGE_READONLY)) {
		free_page((unsigned long)header);
		return;
	}

	show_window(kmm, header);
	show_proof(header);
	smp_store_release(&kmm->common, header);	/* see common_of() */
}

static struct kpac_header *common_of(const struct kpac_mm *kmm)
{
	/* Pairs with common_create(), which maps and fills it first. */
	return smp_load_acquire(&kmm->common);
}

/* The current process's state, with a common header if one can be had now; or NULL. */
struct kpac_mm *kpac_common_open(void)
{
	struct kpac_mm *kmm = kpac_arena_open();

	if (kmm && !common_of(kmm) && kpac_mmap_write_trylock(kmm->mm)) {
		if (!kmm->common)
			common_create(kmm);
		mmap_write_unlock(kmm->mm);
	}
	return kmm && common_of(kmm) ? kmm : NULL;
}

/* TPIDRRO_EL0 for a thread with no table; 0 unless @kmm has a common header. */
unsigned long kpac_common_header(const struct kpac_mm *kmm)
{
	return kmm && common_of(kmm) ? kpac_tagged(kpac_arena_common(kmm), SZ_4K) : 0;
}

static union kpac_log *common_log_create(struct kpac_mm *kmm)
{
	if (!kpac_mmap_write_trylock(kmm->mm))
		return NULL;

	if (!kmm->common_log) {
		void *log = (void *)get_zeroed_page(GFP_KPAC);

		if (log && kpac_arena_map_log(kmm, kpac_arena_common(kmm), log))
			WRITE_ONCE(kmm->common_log, log);
		else
			free_page((unsigned long)log);
	}
	mmap_write_unlock(kmm->mm);
	return kmm->common_log;
}

/* Give the common log @room if it has none. Returns true if it had been used up. */
bool kpac_common_log_renew(struct kpac_mm *kmm, u8 room)
{
	union kpac_log *old = READ_ONCE(kmm->common_log), *log = old ?: common_log_create(kmm);

	if (!log || READ_ONCE(log->room))
		return false;

	WRITE_ONCE(log->room, room);
	return old;
}

void kpac_common_free(struct kpac_mm *kmm)
{
	free_page((unsigned long)kmm->common);
	free_page((unsigned long)kmm->common_log);
}

/*
 * Bring the header of the current thread's locked table up to date, or map the
 * common one there. Only that can fail.
 */
bool kpac_header_provide(struct kpac_table *table)
{
	struct kpac_mm *kmm = table->kmm;
	struct kpac_header *header, *common = common_of(kmm);
	unsigned long window = READ_ONCE(kmm->window);

	if (!table->parts[KPAC_V1].nr_pages) {
		table->has_header = kpac_map_page(kmm->mm, table->address, common, PAGE_READONLY);
		return table->has_header;
	}

	table->has_header = true;
	header = table->parts[KPAC_V1].pages[0];
	show_proof(header);
	if (common) {
		WRITE_ONCE(header->sign, common->sign);
		WRITE_ONCE(header->auth, common->auth);
	}
	if (window && (current->thread.kpac.header == kpac_tagged(window, 0) ||
		       (common && READ_ONCE(common->mailbox))))
		kpac_header_name_window(header, window);
	return true;
}

/* The header of any table shows the proof, so only a thread with none can lack it. */
void kpac_header_add_proof(void)
{
	struct kpac_mm *kmm = kpac_common_open();

	if (kmm && !current->thread.kpac.table)
		current->thread.kpac.header = kpac_common_header(kmm);
}

/* Give the current thread a header that names the mailbox in @window, and any accelerator. */
void kpac_header_add_window(unsigned long window)
{
	struct kpac_thread *thread = &current->thread.kpac;
	struct kpac_mm *kmm = current->mm->context.kpac;
	struct kpac_table *table = thread->table;
	struct kpac_header *header = common_of(kmm);

	if (header)
		show_window(kmm, header);
	thread->header = header ? kpac_common_header(kmm) : kpac_tagged(window, 0);

	if (!table || !kpac_table_trylock(table))
		return;

	if (table->parts[KPAC_V1].nr_pages)
		kpac_header_name_window(table->parts[KPAC_V1].pages[0], window);
	if (table->has_header)
		thread->header = kpac_tagged(table->address, table->v2.size);
	kpac_table_unlock(table);
}
