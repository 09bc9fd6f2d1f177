// SPDX-License-Identifier: GPL-2.0-only
/*
 * The key page: SipHash as code, with the key in its immediates, that a process
 * can run but not read. A stub that misses calls it, and need not trap.
 *
 * Its page-table entry is execute-only, and to mm/ the mapping is PROT_NONE.
 * With VM_EXEC, Linux would take it for readable on a CPU without EPAN.
 *
 *   a load, or copy_from_user()	fails on the entry, which denies EL0
 *   get_user_pages(), even forced	fails for want of VM_MAYREAD
 *   KVM's and VFIO's PFN look-ups	are only for VM_IO and VM_PFNMAP
 *
 * The key is in registers only while the PC is in the page, and every exception
 * from there starts with kpac_key_page_abandon().
 */
#include <linux/mm.h>
#include <linux/refcount.h>
#include <linux/slab.h>

#include <asm/cacheflush.h>
#include <asm/ptrace.h>
#include <asm/spectre.h>

#include "cache.h"

#define MOV_IMMEDIATE_SHIFT	5

/* Shared by all processes that fork has given the same key. */
struct kpac_key_page {
	refcount_t users;
	void *code;
};

extern const char kpac_sign_routine[], kpac_auth_routine[], kpac_routines_end[];

#define AUTH_OFFSET	(kpac_auth_routine - kpac_sign_routine)
#define CODE_SIZE	(kpac_routines_end - kpac_sign_routine)

const struct vm_special_mapping kpac_key_mapping = {
	.name	= "[kpac_key]",
	.fault	= kpac_refuse_fault,
};

/*
 * Meltdown reads what the page table forbids, and KPTI hides only the kernel's pages.
 * Asked each time, since a CPU that comes online late can change the answer.
 */
bool kpac_key_page_is_on(void)
{
	unsigned int setting = READ_ONCE(kpac_key_page);

	if (setting != KPAC_BY_CPU)
		return setting;
	return IS_ENABLED(CONFIG_KPAC_SIPHASH) && arm64_get_meltdown_state() == SPECTRE_UNAFFECTED;
}

/* Make the routine return with no answer, as it may. The stub then traps. */
void noinstr kpac_key_page_abandon(struct pt_regs *regs)
{
	regs->regs[10] = 0;
	regs->regs[11] = 0;
	regs->regs[12] = 0;
	regs->regs[13] = 0;
	regs->regs[16] = 0;
	regs->pc = regs->regs[14];
}

/* A routine starts with four moves for each word of the state. */
static KPAC_HANDLES_KEY void set_key(u32 *moves, const struct kpac_key *key)
{
	u64 sum = key->v[0] + key->v[1];
	u64 state[] = { rol64(sum, 32), rol64(key->v[1], 13) ^ sum, key->v[2], key->v[3] };

	for (int i = 0; i < 16; i++)
		moves[i] |= (u16)(state[i / 4] >> (i % 4 * 16)) << MOV_IMMEDIATE_SHIFT;
	memzero_explicit(state, sizeof(state));
}

static struct kpac_key_page *create(void)
{
	struct kpac_key_page *page = kmalloc(sizeof(*page), GFP_KPAC);
	void *code = page ? (void *)get_zeroed_page(GFP_KPAC) : NULL;

	if (!code) {
		kfree(page);
		return NULL;
	}

	memcpy(code, kpac_sign_routine, CODE_SIZE);
	kpac_unobserved(set_key(code, kpac_key_of(current)));
	kpac_unobserved(set_key(code + AUTH_OFFSET, kpac_key_of(current)));
	/* All of it, or what the page held before could still run. */
	sync_icache_aliases((unsigned long)code, (unsigned long)code + PAGE_SIZE);

	refcount_set(&page->users, 1);
	page->code = code;
	return page;
}

static bool reserve(struct kpac_mm *kmm)
{
	unsigned long address = get_unmapped_area(NULL, kmm->arena - PAGE_SIZE, PAGE_SIZE, 0, 0);

	if (IS_ERR_VALUE(address) ||
	    kpac_reserve(kmm->mm, address, PAGE_SIZE, VM_MIXEDMAP, &kpac_key_mapping))
		return false;

	WRITE_ONCE(kmm->mm->context.kpac_key_page, address);
	return true;
}

/*
 * Map the page and name its routines in @header, unless the process is to do
 * without. The mmap lock is held for writing. Returns false if memory is short.
 */
bool kpac_key_page_open(struct kpac_mm *kmm, struct kpac_header *header)
{
	mm_context_t *context = &kmm->mm->context;

	if (!kmm->key_page) {
		if (!IS_ENABLED(CONFIG_KPAC_SIPHASH) || !kpac_key_page_is_on())
			return true;
		kmm->key_page = create();
	}

	/* Mapping has a barrier, so whoever can run the page is seen to be in it. */
	if (!kmm->key_page || !(context->kpac_key_page || reserve(kmm)) ||
	    !kpac_map_page(kmm->mm, context->kpac_key_page, kmm->key_page->code, PAGE_EXECONLY))
		return false;

	header->sign = context->kpac_key_page;
	header->auth = context->kpac_key_page + AUTH_OFFSET;
	return true;
}

/* Until the child maps it, a stub that goes there faults, and so gets no answer. */
void kpac_key_page_fork(const struct kpac_mm *parent, struct kpac_mm *kmm)
{
	kmm->mm->context.kpac_key_page = parent->mm->context.kpac_key_page;
	kmm->key_page = parent->key_page;
	if (kmm->key_page)
		refcount_inc(&kmm->key_page->users);
}

void kpac_key_page_put(struct kpac_key_page *page)
{
	if (!page || !refcount_dec_and_test(&page->users))
		return;

	memzero_explicit(page->code, CODE_SIZE);
	free_page((unsigned long)page->code);
	kfree(page);
}
