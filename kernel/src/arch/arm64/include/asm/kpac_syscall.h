/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Bound system calls, as kernel/syscall.c sees them. The usual cases are all here:
 * a call that goes as it should, from a site with one number or as its caller has
 * announced. kpac/syscall.c has the rest.
 */
#ifndef __ASM_KPAC_SYSCALL_H
#define __ASM_KPAC_SYSCALL_H

#include <linux/ptrace.h>
#include <linux/sched/task_stack.h>

#include <asm/kpac.h>

#ifdef CONFIG_KPAC_SYSCALLS

/*
 * Far above the flags of any version or vendor. It mirrors one of
 * _TIF_SYSCALL_WORK, so that one instruction tests them all.
 */
#define TIF_KPAC_STRICT		(32 + TIF_SYSCALL_TRACE)
#define kpac_has_syscall_work(flags)						\
	unlikely((flags) & (_TIF_SYSCALL_WORK | (unsigned long)_TIF_SYSCALL_WORK << 32))

/* By the number in the immediate. x8 and sys_call_table play no part in finding an entry. */
extern struct kpac_call {
	unsigned long key;	/* the syndrome, XORed with x8 */
	unsigned long handler;
} kpac_calls[KPAC_CALL_NUMBERS];

/* In the keys of the two entries that name no call. Else an x8 of 400 or 401 would match them. */
#define KPAC_CALL_NO_NUMBER	BIT(32)

unsigned long kpac_svc_examine(struct pt_regs *regs);
void kpac_svc_doubt(struct pt_regs *regs, unsigned long handler);
int kpac_syscall_trace_enter(struct pt_regs *regs);

/* By the low bits of @number. The table is aligned to its size, which saves two instructions. */
static __always_inline struct kpac_call kpac_call_of(unsigned long number)
{
	struct kpac_call call;

	asm("adrp %0, kpac_calls; bfi %0, %2, #4, #9; ldp %0, %1, [%0]"
	    : "=&r"(call.key), "=r"(call.handler) : "r"(number));
	return call;
}

/* @key is that of the immediate's entry. The C library's cancellable calls all come this way. */
static __always_inline bool kpac_is_as_announced(const struct pt_regs *regs, unsigned long esr,
						 unsigned long key)
{
	return (esr ^ key) == (KPAC_CALL_ANNOUNCED | KPAC_CALL_NO_NUMBER) &&
	       (regs->regs[17] ^ regs->regs[8]) == (u64)KPAC_ANNOUNCEMENT_TAG << 48 &&
	       regs->regs[8] < KPAC_CALL_NUMBERS;
}

/* Across a call, a variable costs less there than in a register that must first be saved. */
#define kpac_on_stack(variable)	asm("" : "+m"(variable))

#define kpac_dispatch_to(regs, wanted, dispatch)				\
do {										\
	struct { struct pt_regs *of; unsigned long handler; } __call = { regs, wanted }; \
										\
	kpac_on_stack(__call);							\
	dispatch;								\
	kpac_on_stack(__call);							\
	if (unlikely(kpac_svc_trail(__call.of) != __call.handler))		\
		kpac_svc_doubt(__call.of, __call.handler);			\
} while (0)

/* The slow path finds @regs anew, so that the others need not keep it in a second register. */
#define kpac_watch_svc(regs, dispatch)						\
do {										\
	unsigned long __esr = kpac_svc_trail(regs);				\
	struct kpac_call __entry;						\
										\
	if (!(__esr & KPAC_CALL_BIT)) {						\
		dispatch;							\
		break;								\
	}									\
	__entry = kpac_call_of(__esr);						\
	if (likely((__esr ^ regs->regs[8]) == __entry.key)) {			\
		/* Before the call, so that a cloned child has it too. */	\
		regs->regs[16] = current->thread.kpac.proof;			\
		kpac_dispatch_to(regs, __entry.handler, dispatch);		\
		break;								\
	}									\
	if (kpac_is_as_announced(regs, __esr, __entry.key)) {			\
		regs->regs[16] = current->thread.kpac.proof;			\
		__entry = kpac_call_of(regs->regs[17]);				\
		kpac_dispatch_to(regs, __entry.handler, dispatch);		\
		break;								\
	}									\
	__entry.handler = kpac_svc_examine(current_pt_regs());			\
	if (__entry.handler) {							\
		regs = current_pt_regs();					\
		kpac_dispatch_to(regs, __entry.handler, dispatch);		\
	}									\
} while (0)

#else /* CONFIG_KPAC_SYSCALLS */

#define kpac_has_syscall_work			has_syscall_work
#define kpac_syscall_trace_enter		syscall_trace_enter
#define kpac_watch_svc(regs, dispatch)		dispatch

#endif /* CONFIG_KPAC_SYSCALLS */
#endif /* __ASM_KPAC_SYSCALL_H */
