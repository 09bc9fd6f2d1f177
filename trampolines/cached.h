/* SPDX-License-Identifier: MIT-0 */
/*
 * Cached mode's three ways to an answer: the thread's table, the key page, and a trap.
 *
 * Only the kernel writes the table. An entry is {signed pointer, modifier}, and one ldp reads it.
 * A signal may change the table or TPIDRRO_EL0 between any two instructions here; whatever is then
 * read is still a pair that the kernel signed, or zero.
 */
#include "common.h"

#define SIGNATURE_BITS	16

/*
 * Go to \miss unless the table has the pair at its \nth place. Otherwise \entry is left with the
 * bits in which the signed pointer differs from \pointer. Also changes \index. \framed is for
 * add_frame, which then adds to the modifier.
 */
	.macro	probe op, nth, pointer, modifier, entry, index, miss, framed=0
	mrs	\entry, tpidrro_el0
	tbz	\entry, #KPAC_V2_BIT, \miss
	.ifc	\nth, first
	.if	ANYWHERE
	tbnz	\entry, #KPAC_HARDWARE_BIT, \miss
	.endif
	add	\index, \modifier, \pointer, lsl #KPAC_V2_POINTER_SHIFT
	.else
	add	\index, \pointer, \pointer, lsr #KPAC_V2_FOLD_SHIFT
	sub	\index, \modifier, \index, lsl #KPAC_V2_POINTER_SHIFT
	.endif
	add_frame \index, \index, \framed
	bic	\index, \index, \entry, asr #KPAC_V2_MASK_SHIFT
	sub	\entry, \entry, \index
	ldp	\entry, \index, [\entry, #-KPAC_CACHE_ENTRY_SIZE]
	sub	\index, \modifier, \index
	add_frame \index, \index, \framed
	eor	\entry, \entry, \pointer
	.ifc	\op, sign
	orr	\index, \index, \entry, lsl #SIGNATURE_BITS
	.else
	orr	\index, \index, \entry
	.endif
	cbnz	\index, \miss
	.endm

	.macro	answer op, result, pointer, entry
	.ifc	\op, sign
	eor	\result, \pointer, \entry
	.else
	and	\result, \pointer, #KPAC_ADDRESS_MASK
	.endif
	.endm

/* All that a hit takes where x16 and x17 are spare: from x30 to \result. */
	.macro	hit op, miss, result=x30, framed=0
	probe	\op, first, x30, sp, x16, x17, \miss, \framed
	answer	\op, \result, x30, x16
	.endm

/* The macros below go from the pointer in x17 and the modifier in x15 to x16, and change x14. */
	.macro	look_up op, nth, miss
	probe	\op, \nth, x17, x15, x16, x14, \miss
	answer	\op, x16, x17, x16
	.endm

/* Runs on with x16 zero, or goes to \none, if it gives no answer. */
	.macro	ask_key_page op, none
	mrs	x16, tpidrro_el0
	tbz	x16, #KPAC_V2_BIT, \none
	.ifc	\op, sign
	ldr	x16, [x16, #KPAC_HEADER_SIGN]
	.else
	ldr	x16, [x16, #KPAC_HEADER_AUTH]
	.endif
	cbz	x16, \none
	stp	x10, x11, [sp, #-32]!
	.cfi_remember_state
	.cfi_adjust_cfa_offset 32
	stp	x12, x13, [sp, #16]
	cfi_saved x10, x11, 0
	cfi_saved x12, x13, 16
	adr	x14, .Lanswered\@
	br	x16
.Lanswered\@:
	ldp	x12, x13, [sp, #16]
	ldp	x10, x11, [sp], #32
	.cfi_restore_state
	.endm

	.macro	trap_cached op
	.ifc	\op, sign
	trap	KPAC_SVC_SIGN_CACHED, KPAC_REQUEST_V2
	.else
	trap	KPAC_SVC_AUTH_CACHED, KPAC_REQUEST_V2
	.endif
	.endm

/* When the table does not have the pair. */
	.macro	slow_path op, done
	ask_key_page \op, .Ltrap\@
	cbnz	x16, \done
.Ltrap\@:
	with_x0_x8 trap_cached \op
	b	\done
	.endm

	.macro	cfi_pair_pushed
	.cfi_def_cfa_offset 16
	cfi_saved x14, x15, 0
	.endm

/*
 * Where a hit without a frame goes when it misses. It goes on at the address in x16, which stays in
 * registers, where no other thread can change it. The result is in x16, and \to_x30 sets x30.
 */
	.macro	missed role, op, to_x30:vararg
	template \role, cached
	traced	\op, 12
	.set	owner, MASKED
	unless_present x17, ask_cpu_lean \role
	stp	x14, x15, [sp, #-16]!
	.cfi_remember_state
	cfi_pair_pushed
	mov	x17, x30
	cfi_signed_address_in 17
	mov	x30, x16
	add	x15, sp, #16
	look_up	\op, second, 2f
	cfi_signed_address_in 16
1:	mov	x17, x30
	\to_x30
	cfi_signed_address_in 30
	ldp	x14, x15, [sp], #16
	.cfi_restore_state
	br	x17
	cfi_pair_pushed
	cfi_signed_address_in 17
	never_runs
2:	slow_path \op, 1b
	end_template
	.endm
