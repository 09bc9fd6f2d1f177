/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * KPAC: pointer authentication by the kernel.
 *
 * A program can have a pointer signed or authenticated in five ways, which
 * all give the same answer:
 *
 *   request.c	by SVC, which always works;
 *   cache.h	from a table of earlier answers that only the kernel writes;
 *   keypage.c	by code that it can run but not read;
 *   mailbox.c	from another CPU (kpacd.c), through a page that each CPU has to
 *		itself (shadow.c);
 *   pacpl.c	from an accelerator, through another such page.
 *
 * syscall.c holds system calls to the numbers that their sites are bound to.
 *
 * Lock order: mmap_lock, kpac_shadow.lock, kpac_client.lock.
 * The last two, and an accelerator's, are taken under the scheduler's and the page-table locks.
 */
#ifndef __ARM64_KPAC_H
#define __ARM64_KPAC_H

#undef pr_fmt
#define pr_fmt(fmt) "kpac: " fmt

#include <linux/bitmap.h>
#include <linux/cpumask.h>
#include <linux/idr.h>
#include <linux/mm_types.h>
#include <linux/percpu.h>
#include <linux/refcount.h>
#include <linux/sched.h>
#include <linux/spinlock.h>

#include <asm/kpac.h>

#include "backend.h"

/* A key, and what the address spaces that share it have in common. */
struct kpac_family {
	struct kpac_key key;
	refcount_t users;

	/* limit.c. The times are in jiffies. */
	spinlock_t lock;
	unsigned int failures;
	u64 paid_at;		/* no fork before this */
	u64 turn_of_init;
};

/* What TPIDRRO_EL0 points at. */
struct kpac_header {
	u64 hash;
	u64 mailbox;
	u64 sign;
	u64 auth;
	u64 not_proof;
	u64 pl;
};

static_assert(offsetof(struct kpac_header, hash) == KPAC_HEADER_HASH);
static_assert(offsetof(struct kpac_header, mailbox) == KPAC_HEADER_MAILBOX);
static_assert(offsetof(struct kpac_header, sign) == KPAC_HEADER_SIGN);
static_assert(offsetof(struct kpac_header, auth) == KPAC_HEADER_AUTH);
static_assert(offsetof(struct kpac_header, not_proof) == KPAC_HEADER_PROOF);
static_assert(offsetof(struct kpac_header, pl) == KPAC_HEADER_PL);

/* An entry of a version 2 table, or of a log. */
struct kpac_pair {
	u64 pointer;	/* signed */
	u64 modifier;
};

/* The most entries in a top-level table that has two more levels below it. */
#define KPAC_TOP_ENTRIES	2048

/* Tables that share a cap. */
struct kpac_pool {
	spinlock_t lock;
	struct list_head tables;
	atomic_long_t pages;
};

/* A process has one of these once it needs a cache or a mailbox. */
struct kpac_mm {
	struct mm_struct *mm;

	/* The cache. Its geometry is set once, under the mmap write lock. */
	unsigned long arena;		/* address of the first slot, or 0 */
	unsigned int nr_wide;		/* slots */
	unsigned int max_order;		/* of the number of sets in a table */
	unsigned long max_pages;
	struct ida slots[2];		/* narrow and wide */
	struct kpac_pool pool;

	/* Version 2. Each is set once, under the mmap write lock. */
	struct kpac_header *common;
	union kpac_log *common_log;
	struct kpac_key_page *key_page;
	struct kpac_table *parent;	/* of the thread that forked us */

	/* shadow.c */
	unsigned long window;		/* the top-level slot taken, or 0 */
	bool no_window;			/* none was free */
	u64 *master;			/* mm->pgd, for look-ups under RCU */
	struct hlist_node node;
	struct cpumask cpus;		/* whose shadow table follows ours */
	DECLARE_BITMAP(entries, KPAC_TOP_ENTRIES);	/* ever in use */

	struct rcu_head rcu;
};

enum kpac_stat {
	KPAC_SVC_OPS,
	KPAC_RCSC_OPS,
	KPAC_RCSC_TIMEOUTS,
	KPAC_AUTH_FAILURES,
	KPAC_SYSCALL_VIOLATIONS,
	KPAC_LIMIT_KILLS,
	KPAC_CACHE_MISSES,
	KPAC_CACHE_EVICTIONS,
	KPAC_CACHE_RECLAIMS,
	KPAC_CACHE_BYTES,
	KPAC_LOG_ENTRIES,
	KPAC_NR_STATS
};

DECLARE_PER_CPU(u64, kpac_stats[KPAC_NR_STATS]);

/* sysfs.c. Each may change at any time. */
extern unsigned int kpac_failure_signal;
extern unsigned int kpac_failure_limit;
extern unsigned int kpac_failure_delay_ms;
extern unsigned int kpac_cache_table_kb;
extern unsigned int kpac_cache_process_kb;
extern unsigned int kpac_cache_total_kb;
extern unsigned int kpac_key_page;
extern unsigned int kpac_spins;
extern unsigned int kpac_idle_ms;

/* A cap that no boot parameter has set, until budget.c knows the size of RAM. */
#define KPAC_BY_RAM	UINT_MAX

/* key_page, until the administrator sets it. */
#define KPAC_BY_CPU	UINT_MAX

/* key.c */
struct kpac_family *kpac_family_create(void);
void kpac_family_fork(struct mm_struct *mm);
void kpac_family_put(struct kpac_family *family);

/* NULL until the first request. After that it stays for the life of @mm. */
static __always_inline struct kpac_family *kpac_family_of(const struct mm_struct *mm)
{
	return READ_ONCE(mm->context.kpac_family);
}

/* Only for a task whose process has made a request. */
static __always_inline const struct kpac_key *kpac_key_of(const struct task_struct *tsk)
{
	return &kpac_family_of(tsk->mm)->key;
}

/* process.c */
struct kpac_mm *kpac_mm_get(struct mm_struct *mm);
unsigned long kpac_quiet_address(struct mm_struct *mm);
vm_fault_t kpac_refuse_fault(const struct vm_special_mapping *sm, struct vm_area_struct *vma,
			     struct vm_fault *vmf);
int kpac_reserve(struct mm_struct *mm, unsigned long start, unsigned long size,
		 unsigned long flags, const struct vm_special_mapping *mapping);

/* compat.c */
bool kpac_mmap_write_trylock(struct mm_struct *mm);

/* arena.c */
extern const struct vm_special_mapping kpac_arena_mapping;

unsigned long kpac_arena_size(const struct kpac_mm *kmm);
int kpac_arena_fork(const struct kpac_mm *parent, struct kpac_mm *kmm);
void kpac_arena_leave(struct kpac_mm *kmm, const struct kpac_thread *thread);

/* budget.c */
void kpac_pool_init(struct kpac_pool *pool);
void kpac_table_leave(struct kpac_table *table);
struct kpac_table *kpac_table_get(struct kpac_table *table);
void kpac_table_put(struct kpac_table *table);

/* cache_v1.c and cache_v2.c */
void kpac_v1_fill(u64 signed_pointer, u64 modifier);
bool kpac_v2_fill(struct kpac_pair *pair);

/* failure.c */
void kpac_reject(struct pt_regs *regs, u16 imm, u64 pointer, u64 modifier);
void kpac_reject_call(struct pt_regs *regs, const char *cause);

/* limit.c */
void kpac_limit_failure(struct kpac_family *family);

/* site.c */
bool kpac_is_plain_file(const struct file *file);
char *kpac_describe_site(unsigned long site);

/* header.c */
void kpac_seal_blank_header(void);
unsigned long kpac_common_header(const struct kpac_mm *kmm);
void kpac_common_free(struct kpac_mm *kmm);
void kpac_header_name_window(struct kpac_header *header, unsigned long window);
void kpac_header_add_window(unsigned long window);
void kpac_header_add_proof(void);

/* keypage.c */
extern const struct vm_special_mapping kpac_key_mapping;

bool kpac_key_page_is_on(void);
void kpac_key_page_fork(const struct kpac_mm *parent, struct kpac_mm *kmm);
void kpac_key_page_put(struct kpac_key_page *page);

/* The pages of a window. Its header is for threads without a cache. */
enum { KPAC_WINDOW_HEADER, KPAC_WINDOW_MAILBOX, KPAC_WINDOW_PL };

extern const struct vm_special_mapping kpac_window_mapping;

/* syscall.c */
#ifdef CONFIG_KPAC_SYSCALLS
void kpac_calls_exec(void);
bool kpac_calls_request(struct pt_regs *regs);
#else
static inline void kpac_calls_exec(void) { }
static inline bool kpac_calls_request(struct pt_regs *regs) { return false; }
#endif

/* pacpl.c */
#ifdef CONFIG_KPAC_PACPL
extern bool kpac_pl_ready;

void kpac_pl_hand_over(struct task_struct *next);
void kpac_pl_fallback(void);
void kpac_pl_forget_failure(void);

static inline void kpac_pl_clone(struct kpac_thread *child)
{
	child->pl_state = 0;
}
#else
#define kpac_pl_ready	false

static inline void kpac_pl_hand_over(struct task_struct *next) { }
static inline void kpac_pl_fallback(void) { }
static inline void kpac_pl_forget_failure(void) { }
static inline void kpac_pl_clone(struct kpac_thread *child) { }
#endif

#ifdef CONFIG_KPAC_RCSC

/* shadow.c */
int kpac_shadow_alloc(unsigned int cpu, void *header, void *mailbox);
void kpac_shadow_map_device(unsigned int cpu, phys_addr_t page);
unsigned long kpac_window_size(void);
unsigned long kpac_window_open(struct mm_struct *mm, bool create);
void kpac_shadow_attach(struct kpac_mm *kmm, unsigned long window);
void kpac_shadow_detach(struct kpac_mm *kmm);
void kpac_shadow_install(struct task_struct *tsk);

/* mailbox.c */
int kpac_mailbox_alloc(unsigned int cpu);
void kpac_mailbox_scrub(unsigned long window);
void kpac_mailbox_drop_key(unsigned int cpu);
void kpac_mailbox_close(void);
void kpac_mailbox_fallback(void);
void kpac_mailbox_assign(unsigned int cpu, int server);
int kpac_mailbox_server(unsigned int cpu);
void kpac_mailbox_set_polled(unsigned int cpu, int server, bool polled);
bool kpac_mailbox_answer(unsigned int cpu);

/* kpacd.c */
bool kpacd_configured(void);
bool kpacd_wake(unsigned int cpu);
void kpacd_claim_core(void);
int kpacd_configure(const char *text);
ssize_t kpacd_show(char *buf);

#else /* CONFIG_KPAC_RCSC */

static inline unsigned long kpac_window_size(void) { return 0; }
static inline void kpac_shadow_attach(struct kpac_mm *kmm, unsigned long window) { }
static inline void kpac_shadow_detach(struct kpac_mm *kmm) { }
static inline void kpac_mailbox_close(void) { }
static inline int kpacd_configure(const char *text) { return -EOPNOTSUPP; }
static inline ssize_t kpacd_show(char *buf) { return 0; }

static inline void kpac_mailbox_fallback(void)
{
	pr_notice_once("no mailboxes in this kernel; rcsc requests use svc\n");
}

#endif /* CONFIG_KPAC_RCSC */
#endif /* __ARM64_KPAC_H */
