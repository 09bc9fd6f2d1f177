/*
 * Functions that give other code a pointer into their frames. Each returns 1 in w0.
 * A name begins with the reason for which it must be skipped, or with "protected".
 */
#include "macros.h"

/* Is the word at x0 + \offset a plain address? No analysis sees the load, as in another library. */
	.macro	ask offset
	mov	x9, #\offset
	adr	x10, is_plain_at_x9
	blr	x10
	.endm

/* \size bytes, with the frame record at \record. \fill runs in the prologue, and \body after it. */
	.macro	frame name, size, record, fill, body
	begin	\name
	sub	sp, sp, #\size
	CFI(.cfi_def_cfa_offset \size)
	\fill
	stp	x29, x30, [sp, #\record]
	CFI(.cfi_offset x29, \record - \size; .cfi_offset x30, \record - \size + 8)
	add	x29, sp, #\record
	\body
	ldp	x29, x30, [sp, #\record]
	add	sp, sp, #\size
	ret
	finish	\name
	.endm

#define FRAME(name, size, record, fill, ...) \
	.macro fill_##name; fill; .endm; .macro body_##name; __VA_ARGS__; .endm; \
	frame name, size, record, fill_##name, body_##name
#define ALL(...) __VA_ARGS__
#define ARGUMENTS stp x0, x1, [sp]; stp x2, x3, [sp, #16]; stp x4, x5, [sp, #32]; stp x6, x7, [sp, #48]
#define PARK(register) adrp x2, parked; str register, [x2, #:lo12:parked]

	.text
	begin	one
	mov	w0, #1
	ret
	finish	one

	begin	is_plain_at_x9
	ldr	x0, [x0, x9]
	tst	x0, #0xffff << 48
	cset	w0, eq
	ret
	finish	is_plain_at_x9

	begin	is_plain_at_24
	cbz	x0, 1f
	ldr	x0, [x0, #24]
	tst	x0, #0xffff << 48
	cset	w0, eq
1:	ret
	finish	is_plain_at_24

	begin	is_plain_below
	ldur	x0, [x0, #-8]
	tst	x0, #0xffff << 48
	cset	w0, eq
	ret
	finish	is_plain_below

	begin	is_parked_record_plain
	adrp	x0, parked
	ldr	x0, [x0, #:lo12:parked]
	mov	x9, #8
	b	is_plain_at_x9
	finish	is_parked_record_plain

	begin	is_next_record_plain
	ldr	x0, [x0]
	mov	x9, #8
	b	is_plain_at_x9
	finish	is_next_record_plain

FRAME(shared_frame_passes_sp, 16, 0, , mov x0, sp; ask 8)
FRAME(shared_frame_passes_x29, 48, 32, , mov x0, x29; ask 8)
FRAME(shared_frame_passes_the_slot, 16, 0, , add x0, x29, #8; ask 0)
/* As a transition block of CoreCLR's, which has the vector arguments below it. */
FRAME(shared_frame_passes_a_block, 128, 32, ALL(stp d0, d1, [sp]), add x0, sp, #32; ask 8)
FRAME(shared_frame_passes_saved_registers, 32, 16, ALL(stp x19, x20, [sp]), mov x0, sp; ask 24)
FRAME(shared_frame_passes_saved_vectors, 32, 16, ALL(stp d8, d9, [sp]), mov x0, sp; ask 24)
FRAME(shared_frame_stores_x29, 16, 0, , PARK(x29); bl is_parked_record_plain)
FRAME(shared_frame_stores_sp, 16, 0, , mov x1, sp; PARK(x1); bl is_parked_record_plain)

FRAME(shared_frame_passes_all_arguments, 80, 64, ARGUMENTS, mov x0, sp; ask 72)
FRAME(shared_frame_passes_it_in_a_variable, 32, 16, , str x29, [sp]; mov x0, sp; bl is_next_record_plain)
FRAME(shared_frame_passes_it_later, 32, 0, ALL(str x19, [sp, #16]), mov x19, sp; bl one;
	cbnz w0, 1f; brk #0; 1: csel x0, x19, x19, eq; ask 8; ldr x19, [sp, #16])
FRAME(shared_frame_passes_it_in_a_vector, 16, 0, , fmov d0, x29; fmov x0, d0; ask 8)
FRAME(shared_frame_passes_it_in_a_lane, 16, 0, , mov x1, sp; mov v0.d[1], x1; mov x1, #0;
	mov x0, v0.d[1]; ask 8)
FRAME(shared_frame_selects_it, 16, 0, , csel x0, x29, x29, eq; ask 8)
FRAME(shared_frame_points_before_it_saves, 16, 0, ALL(mov x0, sp), ask 8)
FRAME(slot_reader_has_a_callee_read_past_a_variable, 32, 16, ALL(stp x0, x1, [sp]), mov x0, sp; bl is_plain_at_24)
FRAME(slot_reader_has_a_callee_read_from_the_top, 16, 0, , add x0, sp, #16; bl is_plain_below)

	begin	shared_frame_passes_it_from_afar
	push
	CFI(.cfi_def_cfa_register x29)
	sub	sp, sp, #4096
	sub	sp, sp, #16
	add	x0, sp, #4096
	add	x0, x0, #16
	ask	8
	mov	sp, x29
	pop
	ret
	finish	shared_frame_passes_it_from_afar

/* It leaves its frame to a function that takes it down in a way of its own. */
	begin	no_reload_jumps_away_with_its_frame
	push
	b	returns_for_another
	finish	no_reload_jumps_away_with_its_frame

	begin	no_reload_jumps_away_on_one_path
	push
	cbnz	x29, 1f
	CFI(.cfi_remember_state)
	pop
	ret
	CFI(.cfi_restore_state)
1:	b	returns_for_another
	finish	no_reload_jumps_away_on_one_path

/* What compilers write. */
FRAME(protected_passes_a_variable_at_sp, 32, 16, ALL(str xzr, [sp]), mov x0, sp; ask 0)
FRAME(protected_passes_two_arguments, 32, 16, ALL(stp x0, x1, [sp]), mov x0, sp; bl one)
FRAME(protected_passes_a_variable_above, 32, 0, ALL(str xzr, [sp, #16]), add x0, sp, #16; ask 0)
FRAME(protected_passes_the_end_of_an_array, 32, 16, , mov x0, sp; add x1, x0, #16; bl one)
FRAME(protected_passes_a_gap_in_its_saves, 32, 16, ALL(str d8, [sp]), add x0, sp, #8; bl one)
FRAME(protected_passes_a_value_of_its_own, 48, 16, ALL(str x19, [sp, #32]), mov x19, #0;
	str x19, [sp]; mov x0, sp; ask 0; ldr x19, [sp, #32])
FRAME(protected_compares_its_frame, 16, 0, , mov x1, x29; cmp x1, #0; cset w1, ne; bl one)
FRAME(protected_keeps_sp_for_later, 32, 0, , mov x9, sp; str x9, [x29, #16]; sub sp, sp, #16;
	mov sp, x9; bl one)

	begin	returns_for_another
	mov	x1, sp
	cbz	x1, 1f
	ldp	x29, x9, [x1]
	add	x1, x1, #16
	mov	w0, #1
	b	2f
1:	ret
	finish	returns_for_another

	begin	leaves
2:	mov	sp, x1
	br	x9
	finish	leaves

	.bss
	.balign	8
parked:	.skip	8

	.section .note.GNU-stack, "", %progbits
