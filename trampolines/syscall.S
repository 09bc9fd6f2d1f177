/* SPDX-License-Identifier: MIT-0 */
/*
 * Bound system calls. These stubs work in x16 and x17, which are proved spare, and never touch the
 * stack: a thread may just have unmapped its own.
 */
#include "common.h"

/* \instruction with the hole \name for its immediate. */
	.macro	with_hole type, name, instruction:vararg
	.reloc	., R_AARCH64_\type, \name
	\instruction
	.endm

/*
 * Runs \then if the kernel has left its proof in x16, and uses the proof up. The header may not
 * show it yet, so the kernel has the last word. One that binds nothing leaves x17 as it was.
 */
	.macro	if_proved then:vararg
	mrs	x17, tpidrro_el0
	.if	ANYWHERE
	cbz	x17, 1f
	.else
	cbz	x17, 3f
	.endif
	ldr	x17, [x17, #KPAC_HEADER_PROOF]
	eon	x16, x16, x17
	cbnz	x16, 2f
1:	\then
	b	back
2:	eon	x16, x16, x17
	mov	x17, #KPAC_CONFIRM
	svc	#KPAC_SVC_SIGN_RCSC
	.if	ANYWHERE
	b	1b
	.else
	cbz	x17, 1b
3:	b	no_binding
	.endif
	.endm

/* The svc stays in place, and the word after it is displaced. */
	template bound_after
	if_proved .long displaced
	end_template

/* The svc is displaced, with its new immediate. */
	template bound_moved
	.long	displaced
	if_proved
	end_template

/* The same if x8 is this number. Else it goes on "skip" bytes after the cbnz. */
	template bound_choice
	with_hole ADD_ABS_LO12_NC, number, sub x17, x8, #0
	with_hole CONDBR19, skip, cbnz x17, .
	.long	displaced
	if_proved
	end_template

/* In place of a call or tail call, which they pass on to "back" as a veneer would. */
	template announce
	with_hole MOVW_UABS_G0, number, movz x17, #0
	movk	x17, #KPAC_ANNOUNCEMENT_TAG, lsl #48
	b	back
	end_template

	template announce_nothing
	mov	x17, #0
	b	back
	end_template

/*
 * The PLT changes x17, glibc's lazy binding x15, and musl's syscall() x9. This holds only for as
 * long as x30 is this call's, so it cannot go stale.
 */
	template announce_to_syscall
	mvn	x15, x30
	with_hole MOVW_UABS_G0, number, movk x15, #0, lsl #48
	mov	x9, x15
	b	back
	end_template

/* The entry point of a strict program. It stands in for the one in check.S. */
	template strict_entry
	.cfi_undefined x30
	mrs	x17, tpidrro_el0
	cbz	x17, 1f
	mov	x17, #KPAC_STRICT
	svc	#KPAC_SVC_SIGN_RCSC
	cbnz	x17, 1f
	address_of_start
	br	x17
1:	b	no_binding
	end_template

	refusal	no_binding, CONFIG_KPAC_SYSCALLS
