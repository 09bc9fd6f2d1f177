/* What libkpac's own proof must tell apart. Each name says what becomes of the function. */
#include "macros.h"

	.macro	plain name, body:vararg
	function \name
	paciasp
	push
	bl	leaf
	\body
	pop
	leave
	end	\name
	.endm

	.text
	function leaf
	ret
	end	leaf

	plain	lean_plain
	plain	lean_zeroing, mov x16, #0
	plain	lean_look_alike, fmov d16, d17
	plain	lean_scratch_x30, add x30, x0, #1
	plain	saving_reads, mov x0, x17
	plain	saving_tests, cbz x16, . + 4
	plain	saving_hands_on, mov x16, #1
	plain	skipped_breakpoint, brk #0

	function lean_label_behind
	cbz	x0, 2f
	paciasp
	push
	bl	leaf
	pop
	leave
1:	mov	x0, #1
	ret
2:	cbz	x2, 1b
	ret
	end	lean_label_behind

	function lean_large_frame
	paciasp
	mov	x12, #0x2340
	movk	x12, #1, lsl #16
	sub	sp, sp, x12
	stp	x29, x30, [sp]
	bl	leaf
	ldp	x29, x30, [sp]
	mov	w13, #0x2340
	add	sp, sp, #0x10, lsl #12
	add	sp, sp, x13
	leave
	end	lean_large_frame

	.macro	allocates name, body:vararg
	function \name
	paciasp
	push
	mov	x29, sp
1:	sub	sp, sp, #64
	bl	leaf
	cbnz	x2, 1b
	\body
	mov	sp, x29
	pop
	leave
	end	\name
	.endm

	allocates lean_alloca, sub sp, sp, x2
	allocates skipped_other_x29, add x29, x29, x2

/* Sound by itself, but the function after it comes in with an address that nobody signed. */
	plain	skipped_entered, shared:
	function skipped_entering
	push
	b	shared
	end	skipped_entering

	plain	skipped_entered_from_no_fde, shared_too:
	push
	b	shared_too

	function skipped_with_cold_part
	paciasp
	push
	adr	x3, cold
	br	x3
	end	skipped_with_cold_part
cold:	.cfi_startproc
	.cfi_def_cfa_offset 16
	.cfi_negate_ra_state
	pop
	leave
	.cfi_endproc

/* An unwinder would not know that it must strip. */
	function skipped_undescribed
	hint	#25
	push
	bl	leaf
	pop
	leave
	end	skipped_undescribed

	function skipped_constants
	paciasp
	push
	ldr	w0, 1f
	bl	leaf
	pop
	leave
1:	.long	0xd50320ff, 0xd503219f, 0xd50323bf, 0xd503233f
	end	skipped_constants

	function lean_strip_as_constant
	paciasp
	push
	ldr	w0, 1f
	bl	leaf
	b	2f
1:	.long	0xd50320ff
2:	pop
	leave
	end	lean_strip_as_constant
