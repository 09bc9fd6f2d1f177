/* SPDX-License-Identifier: MIT-0 */
/*
 * What every stub answers for:
 *
 * - No register and no flag changes, because with shrink-wrapping or -fipa-ra any can be live.
 *   What a stub uses it saves, and no instruction here sets the flags. Only the stubs in lean.S
 *   and syscall.S leave x16 and x17 changed, at sites where those are proved spare.
 * - Nothing lies below SP, where a signal would overwrite it.
 * - The unwind rules are right at every instruction. They start from "x30, masked", and end as
 *   they start, so that one FDE can repeat them over a row of stubs.
 * - They tell where each borrowed register is saved, since the caller's rules may start from any
 *   register. Only a detour's x16 and x17 go without, because a detour shares its site's rules.
 * - The rules of the word before are right too, except just after SP has changed. For a signal,
 *   LLVM's libunwind 19 looks there. So a rule changes one instruction early where it can, and a
 *   word that never runs stands between a ret or b and code that has other rules.
 *
 * Each stub is a template in its own section, with a role and the mode that it serves, or none for
 * all modes. The rewriter fills in its relocations: the roles of other templates, and the holes
 * slot, frame, pages, back, not_taken, trace, displaced, start, number, and first to fourth.
 */
#include "abi.h"
#include "anywhere.h"

#define SAVED	32		/* The frame: x16, x17, x14, x15. */

#define NR_write	64
#define NR_exit_group	94
#define NR_getpid	172

	.macro	template role, mode
	.section .text.\role\().\mode, "ax"
	.cfi_startproc
	.set	owner, 0
	.set	column, 30
	.set	trace_word_at, 0
	.endm

	.macro	end_template
	.cfi_endproc
	.endm

	.macro	open_frame
	stp	x16, x17, [sp, #-SAVED]!
	.cfi_remember_state
	.cfi_def_cfa_offset SAVED
	.endm

	.macro	close_frame
	ldp	x16, x17, [sp], #SAVED
	.cfi_restore_state
	.endm

	.macro	cfi_saved first, second, offset
	.cfi_rel_offset \first, \offset
	.cfi_rel_offset \second, \offset + 8
	.endm

	.macro	cfi_whole_frame
	cfi_saved x16, x17, 0
	cfi_saved x14, x15, 16
	.endm

/* For a stub that has a frame of its own: one that is called, or that returns for its function. */
	.macro	open_whole_frame
	open_frame
	stp	x14, x15, [sp, #16]
	cfi_whole_frame
	.endm

	.macro	never_runs
	udf	#0
	.endm

/* Return from the middle of such a stub: the code that follows still has the frame. */
	.macro	return_early
	ldp	x14, x15, [sp, #16]
	close_frame
	ret
	.cfi_remember_state
	.cfi_def_cfa_offset SAVED
	cfi_whole_frame
	never_runs
	.endm

/* Leave such a stub with the frame open. The next stub in the row starts without one. */
	.macro	continue_in target
	b	\target
	.cfi_restore_state
	never_runs
	.endm

/*
 * A detour is no frame of its own, so neither the kernel's log nor a core dump would name the
 * function of a failed check. So a check's stub ends with a word that locates "trace", a place in
 * the function whose unwind rules hold at the site too. The trap names that place to the kernel,
 * and unwinds as if called from there. That address takes the PC's column, since x30 must still
 * give the function's return address. gdb heeds no other.
 */
#define DWARF_PC	32
#define TRACE_BIAS	0x80000000	/* DW_OP_deref_size does not extend a sign. */
#define CALLED_FROM_SITE	-1	/* For trace_word_at: the call form needs no word. */

	.macro	trace_word place=trace
	.long	\place + 4 + TRACE_BIAS - .
	.endm

/* Starts a routine for a check. The stub has pushed \pushed bytes, and its word is at x30 + \at. */
	.macro	traced op, at, pushed=0
	.ifc	\op, auth
	.cfi_return_column DWARF_PC
	.set	column, DWARF_PC
	.set	trace_word_at, \at
	.set	stub_frame, \pushed
	cfi_signed_address_in 30
	.endif
	.endm

/*
 * With the pointer in x15. DW_CFA_val_expression PC: DW_OP_breg30 trace_word_at; DW_OP_dup;
 * DW_OP_deref_size 4; DW_OP_plus; DW_OP_const4u TRACE_BIAS; DW_OP_minus
 */
	.macro	name_the_function
	.cfi_adjust_cfa_offset stub_frame
	.cfi_escape 0x16, DWARF_PC, 12, 0x8e, trace_word_at, 0x12, 0x94, 4, 0x22, 0x0c, 0, 0, 0, 0x80, 0x1c
	cfi_masked 30, 15
	cfi_trap_frame stub_frame
	ldr	w0, [x30, #trace_word_at]
	add	x14, x30, x0
	mov	x0, #-TRACE_BIAS
	add	x14, x14, x0
	add	x14, x14, #trace_word_at - 4
	movk	x14, #KPAC_SITE_TAG, lsl #48
	.endm

/* Saved registers are found from the CFA, so their rules must follow it when it moves. */
	.macro	cfi_trap_frame moved
	.if	\moved
	cfi_saved x0, x8, 0
	cfi_saved x14, x15, 32
	.endif
	.endm

/* "owner" is the register of the next frame whose value x17 holds; or this, for x30 with a mask. */
#define MASKED	-1

/*
 * The routine that a detour calls. It works in the detour's frame, from the pointer in x17, which
 * stays, to x16. The modifier is x16 + SAVED.
 */
	.macro	register_template op, mode
	template \op\()_register, \mode
	traced	\op, 12, SAVED
	.set	owner, 17
	stp	x14, x15, [sp, #16]
	cfi_saved x14, x15, 16
	add	x15, x16, #SAVED
	.endm

/* One that gets its answer from \ask, with x0 and x8 to spare. */
	.macro	register_routine op, mode, ask:vararg
	register_template \op, \mode
	unless_present x16, ask_cpu 9f
	with_x0_x8 \ask
9:	ldp	x14, x15, [sp, #16]
	ret
	end_template
	.endm

/* DW_CFA_val_expression \to: DW_OP_bregN 0; DW_OP_constu KPAC_ADDRESS_MASK; DW_OP_and */
	.macro	cfi_masked to, n
	.cfi_escape 0x16, \to, 11, 0x70 + \n, 0, 0x10, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x3f, 0x1a
	.endm

	.macro	cfi_signed_address_in n
	cfi_masked column, \n
	.endm

/*
 * A stock kernel takes any svc for the system call in x8, so name a harmless one. It returns a
 * process id in x0, which the patched kernel leaves alone. The caller has saved x0 and x8, whose
 * upper half names no system call.
 */
	.macro	checked_svc immediate, x8=NR_getpid
	mov	x0, #0
	mov	x8, #NR_getpid
	.if	\x8 >> 32
	movk	x8, #\x8 >> 32, lsl #32
	.endif
	svc	#\immediate
	cbz	x0, .Lpatched\@
	b	no_kernel
.Lpatched\@:
	.endm

/* To x17. A program's old entry point, "start", may lie at any distance. */
	.macro	address_of_start
	adr	x16, .
	movz	x17, #:prel_g3:start + 4
	movk	x17, #:prel_g2_nc:start + 8
	movk	x17, #:prel_g1_nc:start + 12
	movk	x17, #:prel_g0_nc:start + 16
	add	x17, x16, x17
	.endm

/* Says that the kernel lacks \option, and exits. */
	.macro	refusal role, option
	template \role
	.cfi_undefined x30
	mov	x0, #2
	adr	x1, 1f
	mov	x2, #2f - 1f
	mov	x8, #NR_write
	svc	#0
0:	mov	x0, #126
	mov	x8, #NR_exit_group
	svc	#0
	b	0b
1:	.ascii	"kpac: this program was hardened by kpac-rewrite and needs a kernel with \option\n"
2:	.balign	4
	end_template
	.endm

/*
 * Ask the kernel about the pointer in x17 and the modifier in x15. The result is in x16. The call
 * form keeps x14 and loses x17, and any other stub the other way round. In such a stub, the macro
 * \shortcut runs just before the svc, and is given a label to branch to if it has the answer.
 */
	.macro	trap immediate, x8=NR_getpid, shortcut
	mov	x16, x17
	.cfi_remember_state
	cfi_pointer_in 16
	mov	x17, x15
	.if	trace_word_at == CALLED_FROM_SITE
	mov	x15, x14
	sub	x14, x30, #4
	movk	x14, #KPAC_SITE_TAG, lsl #48
	checked_svc \immediate, \x8
	mov	x14, x15
	.else
	mov	x15, x16
	.if	trace_word_at
	name_the_function
	.else
	cfi_pointer_in 15
	.endif
	.ifnb	\shortcut
	\shortcut .Lanswered\@
	.endif
	checked_svc \immediate, \x8
.Lanswered\@:
	mov	x17, x15
	.endif
	.cfi_restore_state
	.endm

	.macro	cfi_pointer_in n
	.if	owner == MASKED
	cfi_signed_address_in \n
	.elseif	owner == 17
	.cfi_register x17, \n
	.endif
	.endm

/*
 * The end of a call-form trampoline, shared by all slots. It is entered with the frame open, the
 * slot's address in x14, its contents in x17 and the modifier in x15.
 */
	.macro	slot_request role, mode, ask:vararg
	template \role, \mode
	.set	trace_word_at, CALLED_FROM_SITE
	.cfi_def_cfa_offset SAVED
	cfi_whole_frame
	unless_present x16, ask_cpu 9f
	with_x0_x8 \ask
9:	str	x16, [x14]
	ldp	x14, x15, [sp, #16]
	ldp	x16, x17, [sp], #SAVED
	.cfi_def_cfa_offset 0
	.irp	register, x14, x15, x16, x17
	.cfi_same_value \register
	.endr
	ret
	end_template
	.endm

/* The body of a detour. With \framed, the modifier is SP + frame + 4096 * pages. */
	.macro	request op, framed=0
	open_frame
	mov	x17, x30
	cfi_in_x17 \op
	.if	\framed
	add_frame x16, sp, 2
	.else
	mov	x16, sp
	.endif
	bl	\op\()_register
	mov	x30, x16
	close_frame
	.endm

	.macro	cfi_in_x17 op
	.ifc	\op, sign
	.cfi_register x30, x17
	.else
	cfi_signed_address_in 17
	.endif
	.endm

/* In so many instructions: one adds frame, and the second 4096 * pages. */
	.macro	add_frame to, from, instructions
	.if	\instructions
	add	\to, \from, #:lo12:frame
	.endif
	.if	\instructions == 2
	.reloc	., R_AARCH64_ADD_ABS_LO12_NC, pages
	add	\to, \to, #0, lsl #12
	.endif
	.endm

	.macro	with_x0_x8 body:vararg
	stp	x0, x8, [sp, #-16]!
	.cfi_remember_state
	.cfi_adjust_cfa_offset 16
	cfi_saved x0, x8, 0
	\body
	ldp	x0, x8, [sp], #16
	.cfi_restore_state
	.endm
