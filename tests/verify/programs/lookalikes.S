/* Sound code, as compilers and linkers leave it, that looks like a way into or out of a function. */
#include "cfi.h"

	.macro	enter name
	function \name
	site	.Lsign\@, paciasp
	push
	mov	x29, sp
	.endm

	.macro	leave
	.cfi_remember_state
	pop
	site	.Lauth\@, autiasp
	ret
	.cfi_restore_state
	.endm

	.macro	leaf name
	function \name
	ret
	end	\name
	.endm

	/* Clang leaves a case that cannot happen empty. */
	.macro	switch name, default:vararg
	enter	\name
	cmp	w0, #1
	b.hi	2f
	adrp	x9, \name\()_table
	add	x9, x9, :lo12:\name\()_table
	adr	x10, 1f
	ldrb	w11, [x9, x0]
	add	x10, x10, x11, lsl #2
	br	x10
1:	blr	x1
	leave
2:	\default
	end	\name
	leaf	after_\name
	.pushsection .rodata
\name\()_table:
	.byte	0, (2b - 1b) / 4
	.popsection
	.endm

	.text
	.globl	_start
	function _start
	bl	bare_switch
	bl	padded_switch
	bl	with_veneer
	mov	x15, x0
	bl	collects
	mov	x0, x15
	b	.
	end	_start

	switch	bare_switch
	switch	padded_switch, bti j

	enter	with_veneer
	cbz	x0, 2f
	add	x0, x0, #1
	blr	x1
	b	e843419
.Lback:	add	x0, x0, #1
2:	leave
	end	with_veneer

	/* As OCaml's runtime has it: x15 is kept off the stack, and what is called may change it. */
	function collects
	str	x15, [x28]
	push
	bl	between
	pop
	ldr	x15, [x28]
	ret
	end	collects

	function between
	push
	bl	below_collects
	pop
	ret
	end	between

	enter	below_collects
	bl	in_another_file
	leave
	end	below_collects

	.type	e843419, %function
e843419:
	ldr	x1, [x1]
	b	.Lback
	.size	e843419, . - e843419
