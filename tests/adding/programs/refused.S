/*
 * Functions that work as they are, and would break if their slot were signed. Each returns 1 in w0.
 * A name begins with the reason for which it must be skipped, or with "protected".
 */
#include "macros.h"

/* \load puts the slot, or its upper part, into x1. All is well if the top 16 bits are clear. */
	.macro	reader name, shift, load:vararg
	begin	slot_reader_\name
	push
	bl	one
	\load
	tst	x1, #0xffff << \shift
	cset	w0, eq
	pop
	ret
	finish	slot_reader_\name
	.endm

	.macro	by_vector
	ldr	q0, [sp]
	mov	x1, v0.d[1]
	.endm

	.macro	by_pointer
	mov	x2, x29
	mov	x3, #0
	ldr	x1, [x2, #8]
	.endm

	.text
	begin	one
	mov	w0, #1
	ret
	finish	one

	reader	by_sp, 48, ldr x1, [sp, #8]
	reader	by_x29, 48, ldp x2, x1, [x29]
	reader	of_a_part, 0, ldrh w1, [sp, #14]
	reader	by_vector, 48, by_vector
	reader	by_pointer, 48, by_pointer

	begin	slot_reader_returns_through_x9
	push
	bl	one
	ldp	x29, x9, [sp], #16
	ret	x9
	finish	slot_reader_returns_through_x9

	begin	slot_reader_reloads_by_x29
	push
	bl	one
	ldp	x29, x30, [x29]
	add	sp, sp, #16
	ret
	finish	slot_reader_reloads_by_x29

/* It returns past a word that its caller keeps after the call. */
	begin	slot_reader_moves_the_address
	push
	add	x30, x30, #4
	str	x30, [sp, #8]
	bl	one
	pop
	ret
	finish	slot_reader_moves_the_address

	begin	protected_calls_that
	push
	bl	slot_reader_moves_the_address
	mov	w0, #0
	pop
	ret
	finish	protected_calls_that

	begin	slot_reader_reloads_far_from_its_pointer
	push
	bl	one
	mov	x2, sp
	b	1f
1:	ldp	x29, x30, [x2]
	add	sp, sp, #16
	ret
	finish	slot_reader_reloads_far_from_its_pointer

	begin	no_reload_reloads_through_a_computed_pointer
	push
	bl	one
	mov	x2, sp
	eor	x2, x2, xzr
	ldp	x29, x30, [x2]
	add	sp, sp, #16
	ret
	finish	no_reload_reloads_through_a_computed_pointer

	begin	unknown_frame_restores_sp_from_memory
	push
	mov	x1, sp
	adrp	x2, parked
	str	x1, [x2, #:lo12:parked]
	bl	one
	adrp	x2, parked
	ldr	x1, [x2, #:lo12:parked]
	mov	sp, x1
	pop
	ret
	finish	unknown_frame_restores_sp_from_memory

/* Only a return address that is set by hand leads to the second epilogue. */
	begin	unknown_frame_has_a_hidden_epilogue
	push
	adr	x30, 1f
	cbz	x30, 2f
	b	one
2:	CFI(.cfi_remember_state)
	pop
	ret
	CFI(.cfi_restore_state)
1:	pop
	ret
	finish	unknown_frame_has_a_hidden_epilogue

/* As LLVM's homogeneous epilogues do, a callee takes the frame down. */
	begin	shared_frame_lets_a_callee_reload
	push
	bl	one
	bl	reload_for_the_caller
	ret
	finish	shared_frame_lets_a_callee_reload

	begin	reload_for_the_caller
	mov	x16, x30
	ldp	x29, x30, [sp], #16
	ret	x16
	finish	reload_for_the_caller

/* A stack switch in two parts: one puts SP away, and the other returns from that frame. */
	begin	shared_frame_is_resumed_by_another
	push
	mov	x1, sp
	adrp	x2, parked
	str	x1, [x2, #:lo12:parked]
	bl	resume
	mov	w0, #0
	pop
	ret
	finish	shared_frame_is_resumed_by_another

	begin	resume
	adrp	x2, parked
	ldr	x1, [x2, #:lo12:parked]
	mov	sp, x1
	mov	w0, #1
	ldp	x29, x30, [sp], #16
	ret
	finish	resume

/* The call returns, into what a symbol or a stray bl makes another function. */
	begin	shared_frame_runs_on
	push
	bl	one
	finish	shared_frame_runs_on

	begin	tail
	ldp	x29, x30, [sp], #16
	ret
	finish	tail

/* LLVM's outliner shares the end of an epilogue. \first is its first instruction. */
	.macro	with_a_tail name, size, first:vararg
	begin	\name
	sub	sp, sp, #32
	stp	x29, x30, [sp, #16]
	CFI(.cfi_def_cfa_offset 32; .cfi_offset x29, -16; .cfi_offset x30, -8)
	str	xzr, [sp]
	bl	one
	ldp	x29, x30, [sp, #16]
	b	tail_of_\name
	finish	\name

	begin	tail_of_\name
	\first
	add	sp, sp, #\size
	tst	x1, #0xffff << 48
	cset	w0, eq
	ret
	finish	tail_of_\name
	.endm

	with_a_tail	protected_jumps_to_a_tail, 32, ldr x1, [sp]
	with_a_tail	protected_pops_in_a_tail, 16, ldr x1, [sp], #16
	with_a_tail	shared_frame_is_read_by_a_tail, 32, ldr x1, [sp, #24]

/* Over a call of its own making, it keeps x30 in any register that the callee leaves alone. */
	begin	protected_keeps_x30_in_x1
	sub	sp, sp, #16
	str	x30, [sp]
	CFI(.cfi_def_cfa_offset 16; .cfi_offset x30, -16)
	ldr	x30, [sp]
	mov	x1, x30
	bl	one
	mov	x30, x1
	b	tail_with_a_tail_call
	finish	protected_keeps_x30_in_x1

	begin	tail_with_a_tail_call
	add	sp, sp, #16
	b	one
	finish	tail_with_a_tail_call

/* Its jump leads to a cold part with an epilogue. */
	.macro	with_cold_part name, alloca
	begin	shared_frame_\name
	push
	.if	\alloca
	and	x2, x2, #0x30
	sub	sp, sp, x2
	.endif
	adr	x1, cold_\name
	eor	x1, x1, xzr
	br	x1
	mov	sp, x29
	pop
	ret
	finish	shared_frame_\name

	begin	cold_\name
	bl	one
	.if	\alloca
	mov	sp, x29
	.endif
	ldp	x29, x30, [sp], #16
	ret
	finish	cold_\name
	.endm

	with_cold_part	jumps_to_a_cold_part, 0
	with_cold_part	jumps_after_an_alloca, 1

/* Only the jump leads to the second prologue. */
	begin	unknown_frame_has_a_hidden_prologue
	adr	x1, 2f
	cbz	x1, 1f
	br	x1
1:	str	x30, [sp, #-16]!
	CFI(.cfi_def_cfa_offset 16; .cfi_offset x30, -16)
	bl	one
	b	3f
2:	str	x30, [sp, #-16]!
	bl	one
3:	ldr	x30, [sp], #16
	ret
	finish	unknown_frame_has_a_hidden_prologue

	begin	slot_reader_before_a_loop
	push
	mov	x2, #2
	ldr	x1, [sp, #8]
1:	sub	sp, sp, #16
	subs	x2, x2, #1
	b.ne	1b
	tst	x1, #0xffff << 48
	cset	w0, eq
	mov	sp, x29
	pop
	ret
	finish	slot_reader_before_a_loop

/* Two functions end in one epilogue, and one of them reads its slot. Neither can be protected. */
	begin	slot_reader_shares_an_epilogue
	push
	bl	one
	ldr	x1, [sp, #8]
	b	epilogue
	finish	slot_reader_shares_an_epilogue

	begin	slot_reader_is_beside_that
	push
	bl	one
	b	epilogue
	finish	slot_reader_is_beside_that

epilogue:
	ldp	x29, x30, [sp], #16
	ret

/* The rules say nothing of the store. */
	begin	unwind_mismatch_is_undescribed
	stp	x29, x30, [sp, #-16]!
	bl	one
	ldp	x29, x30, [sp], #16
	ret
	finish	unwind_mismatch_is_undescribed

/* A second store is a copy for someone else to read, and stays plain. */
	begin	protected_keeps_a_copy
	push
	str	x30, [sp, #-16]!
	mov	x0, sp
	bl	is_plain
	mov	sp, x29
	pop
	ret
	finish	protected_keeps_a_copy

	begin	is_plain
	ldr	x0, [x0]
	tst	x0, #0xffff << 48
	cset	w0, eq
	ret
	finish	is_plain

	.bss
	.balign	8
parked:	.skip	8

	.section .note.GNU-stack, "", %progbits
