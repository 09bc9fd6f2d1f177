/*
 * A function as Clang's -fsplit-machine-functions -mllvm -mfs-split-ehcode leaves it: its landing
 * pads lie in a cold part with an FDE of its own. Each part has an LSDA, and the size of the first
 * call-site table takes in the second LSDA.
 *
 * SIGNED: with the compiler's signing. BARE: the cold part has no rules, as from Clang 19.
 */
#ifdef SIGNED
#define SIGN paciasp; .cfi_negate_ra_state
#define CHECK autiasp; .cfi_negate_ra_state
#define IS_SIGNED .cfi_negate_ra_state
#else
#define SIGN
#define CHECK
#define IS_SIGNED
#endif
#define RULES .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8
#define LEAVE ldp x29, x30, [sp], #16; .cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30

	.text
	.global	hot
	.type	hot, %function
hot:	.cfi_startproc
	.cfi_personality 0x1b, personality
	.cfi_lsda 0x1b, hot_table
	SIGN
	stp	x29, x30, [sp, #-16]!
	RULES
1:	blr	x1
2:	blr	x2
3:	LEAVE
	CHECK
	ret
	.cfi_endproc
	.size	hot, . - hot

	.type	cold, %function
cold:	.cfi_startproc
	.cfi_personality 0x1b, personality
	.cfi_lsda 0x1b, cold_table
#ifndef BARE
	RULES
	IS_SIGNED
#endif
	nop
4:	blr	x3
	b	3b
5:	blr	x4
	LEAVE
	CHECK
	ret
6:	.cfi_endproc
	.size	cold, . - cold

personality:
	.cfi_startproc
	ret
	.cfi_endproc

	.section .gcc_except_table, "a"
	.macro	header
	.byte	0x10
	.quad	cold - .
	.byte	0xff, 1
	.uleb128 end - 7f
7:
	.endm
	.balign	4
hot_table:
	header
	.uleb128 1b - hot, 2b - 1b, 4b - cold, 0
	.uleb128 2b - hot, 3b - 2b, 5b - cold, 0
	.balign	4
cold_table:
	header
	.uleb128 0, 6b - cold, 0, 0
end:

	.section .note.GNU-stack, "", %progbits
