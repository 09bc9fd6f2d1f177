/* A function, and its frame record. With NO_RULES it has no unwind rules. */
#ifdef NO_RULES
#define CFI(...)
#else
#define CFI(...) __VA_ARGS__
#endif

	.macro	begin name
	.global	\name
	.type	\name, %function
\name:	CFI(.cfi_startproc)
	.endm

	.macro	finish name
	CFI(.cfi_endproc)
	.size	\name, . - \name
	.endm

	.macro	push
	stp	x29, x30, [sp, #-16]!
	CFI(.cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8)
	mov	x29, sp
	.endm

	.macro	pop
	ldp	x29, x30, [sp], #16
	CFI(.cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30)
	.endm
