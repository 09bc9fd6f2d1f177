/* SPDX-License-Identifier: MIT */
/*
 * Stands for the ret of the loader's empty function. A compiler that saw that function may keep
 * values in any register across the call, so all that C code may change is saved.
 */
#define GENERAL	16
#define VECTORS	(GENERAL + 20 * 8)
#define FRAME	(VECTORS + 32 * 16)

	.file	"hook.S"	/* Or the linker names a temporary file, and no two builds are alike. */

	.macro	pairs op, kind, offset, size, first, second, rest:vararg
	\op	\kind\first, \kind\second, [sp, #\offset]
	.ifnb	\rest
	pairs	\op, \kind, \offset+2*\size, \size, \rest
	.endif
	.endm

	.macro	all op
	pairs	\op, x, GENERAL, 8, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19
	pairs	\op, q, VECTORS, 16, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
	pairs	\op, q, VECTORS+256, 16, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
	.endm

	.text
	.globl	loader_hook
	.hidden	loader_hook
	.type	loader_hook, %function
loader_hook:
	.cfi_startproc
	sub	sp, sp, #FRAME
	.cfi_def_cfa_offset FRAME
	stp	x29, x30, [sp]
	.cfi_rel_offset x29, 0
	.cfi_rel_offset x30, 8
	mov	x29, sp
	all	stp
	.cfi_rel_offset x19, GENERAL + 19 * 8
	mrs	x19, nzcv
	bl	objects_changed
	msr	nzcv, x19
	all	ldp
	ldp	x29, x30, [sp]
	add	sp, sp, #FRAME
	.cfi_def_cfa_offset 0
	.cfi_restore x19
	.cfi_restore x29
	.cfi_restore x30
	ret
	.cfi_endproc
	.size	loader_hook, . - loader_hook

	.section .note.GNU-stack, "", %progbits
