/* Each function makes a system call in another way. main calls them all, and returns 0. */
#define GETPID	172
#define GETPPID	173
#define GETTID	178

	.macro	function name
	.globl	\name
	.type	\name, %function
\name:	.cfi_startproc
	.endm

	.macro	end name
	.cfi_endproc
	.size	\name, . - \name
	.endm

	.macro	open
	stp	x29, x30, [sp, #-16]!
	.cfi_def_cfa_offset 16
	.cfi_offset x29, -16
	.cfi_offset x30, -8
	.endm

	.macro	close
	ldp	x29, x30, [sp], #16
	.cfi_restore x29
	.cfi_restore x30
	.cfi_def_cfa_offset 0
	.endm

	.text
function plain
	mov	x8, #GETPID
	svc	#0
	cmn	x0, #4095
	ret
end plain

function copied
	mov	w9, #GETPID
	sxtw	x10, w9
	mov	x8, x10
	svc	#0
	ret
end copied

function looped
	mov	x8, #GETPID
	mov	x9, #3
1:	svc	#0
	subs	x9, x9, #1
	b.ne	1b
	ret
end looped

function two_paths
	mov	x8, #GETPID
	cbz	x0, 1f
	mov	x8, #GETTID
1:	svc	#0
	ret
end two_paths

function selected
	mov	x9, #GETPID
	mov	x10, #GETTID
	cmp	x0, #0
	csel	x8, x9, x10, eq
	svc	#0
	ret
end selected

function jumped_over
	mov	x8, #GETPID
	cbz	x0, 1f
	svc	#0
1:	ret
end jumped_over

function before_adrp
	mov	x8, #GETPID
	svc	#0
	adrp	x1, number
	ldr	x1, [x1, :lo12:number]
	ret
end before_adrp

function before_test
	mov	x8, #GETPID
	svc	#0
	tbz	x0, #63, 1f
	mov	x0, #0
1:	cbz	x0, 2f
	ret
2:	ret
end before_test

function before_untaken_branch
	mov	x8, #GETPID
	svc	#0
	cbz	x0, 1f
	ret
1:	mov	x0, #-1
	ret
end before_untaken_branch

function before_call
	open
	mov	x8, #GETPID
	svc	#0
	bl	sets_x8
	close
	ret
end before_call

/* The first svc's next word is a branch to the second's. */
function two_that_join
	mov	x8, #GETPID
	cbz	x0, 1f
	svc	#0
	b	2f
1:	svc	#0
2:	add	x0, x0, #0
	ret
end two_that_join

function rejoined
	mov	x9, #2
	mov	x8, #GETPID
	svc	#0
1:	subs	x9, x9, #1
	b.eq	2f
	b	1b
2:	ret
end rejoined

function joins_at_call
	open
	mov	x8, #GETPID
	cbz	x0, 1f
	svc	#0
1:	bl	sets_x8
	close
	ret
end joins_at_call

function beside_wild_jump
	mov	x8, #GETPID
	cbz	x0, 1f
	svc	#0
	ret
1:	br	x1
end beside_wild_jump

function before_adr
	mov	x8, #GETPID
	svc	#0
	adr	x1, plain
	ret
end before_adr

function before_epilogue
	open
	mov	x8, #GETPID
	svc	#0
	close
	ret
end before_epilogue

function loaded
	adrp	x8, number
	ldr	x8, [x8, :lo12:number]
	svc	#0
	ret
end loaded

function computed
	mov	x8, #GETPID
	add	x8, x8, #GETTID - GETPID
	svc	#0
	ret
end computed

function sets_x8
	mov	x8, #GETTID
	ret
end sets_x8

function set_by_callee
	open
	mov	x8, #GETPPID
	bl	sets_x8
	svc	#0
	close
	ret
end set_by_callee

function keeps_x16
	mov	x16, #0
	mov	x8, #GETPID
	svc	#0
	add	x0, x0, x16
	ret
end keeps_x16

function next_is_taken
	adr	x9, 1f
	mov	x8, #GETPID
	svc	#0
1:	add	x0, x0, #0
	ret
end next_is_taken

function jumps_anywhere
	adrp	x9, 1f
	add	x9, x9, :lo12:1f
	mov	x8, #GETTID
	cbz	x0, 2f
	br	x9
2:	mov	x8, #GETPID
1:	svc	#0
	ret
end jumps_anywhere

function restorer
	mov	x8, #139
	svc	#0
end restorer

function has_a_constant
	ldr	w0, 1f
	ret
	.inst	0xd2801588	// mov x8, #GETPID
1:	.inst	0xd4000001	// svc #0
end has_a_constant

function takes_number
	mov	x8, x1
	svc	#0
	ret
end takes_number

function passes_number
	paciasp
	.cfi_negate_ra_state
	open
	mov	x1, x0
	bl	takes_number
	close
	autiasp
	.cfi_negate_ra_state
	ret
end passes_number

function gives_number
	mov	x0, #GETPID
	b	passes_number
end gives_number

function gives_unknown
	adrp	x1, number
	ldr	x1, [x1, :lo12:number]
	b	takes_number
end gives_unknown

	.macro	expect_pid name, argument=0
	mov	x0, #\argument
	bl	\name
	cmp	x0, x19
	cinc	x20, x20, ne
	.endm

function main
	open
	bl	plain
	mov	x19, x0
	mov	x20, #0
	.irp	name, copied, looped, before_adrp, before_epilogue, loaded, computed, set_by_callee
	expect_pid \name
	.endr
	.irp	name, before_test, before_untaken_branch, before_call, before_adr, rejoined
	expect_pid \name
	.endr
	.irp	name, keeps_x16, next_is_taken, gives_number, gives_unknown
	expect_pid \name
	.endr
	.irp	name, two_paths, selected, jumps_anywhere, two_that_join
	expect_pid \name, 0
	expect_pid \name, 1
	.endr
	expect_pid joins_at_call, 1
	expect_pid beside_wild_jump, 1
	expect_pid jumped_over, 1
	mov	x0, #0
	bl	jumped_over
	bl	has_a_constant
	mov	w1, #1
	movk	w1, #0xd400, lsl #16
	cmp	w0, w1
	cinc	x0, x20, ne
	bl	exit
end main

	.data
	.balign	8
number:	.quad	GETTID

	.section .note.GNU-stack, "", %progbits
