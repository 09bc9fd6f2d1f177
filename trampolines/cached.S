/* SPDX-License-Identifier: MIT-0 */
/*
 * Cached mode where a stub must save every register that it uses. lean.S has the common case.
 */
#include "cached.h"

	.macro	operation op

	/* The call form: the address lies at SP + slot, and the modifier is SP + frame. */
	template \op\()_slot, cached
	open_whole_frame
	ldr	x17, [sp, #:lo12:slot + SAVED]
	add	x15, sp, #:lo12:frame + SAVED
	look_up	\op, first, 1f
	str	x16, [sp, #:lo12:slot + SAVED]
	return_early
1:	add	x14, sp, #:lo12:slot + SAVED
	continue_in \op\()_request
	end_template

	slot_request \op\()_request, cached, ask_keeping_x14 \op

	register_cached \op
	.endm

	.macro	ask_keeping_x14 op
	mov	x8, x14
	look_up	\op, second, 1f
	b	3f
1:	ask_key_page \op, 2f
	cbnz	x16, 3f
2:	mov	x14, x8
	trap_cached \op
	mov	x8, x14
3:	mov	x14, x8
	.endm

	.macro	register_cached op
	register_template \op, cached
	look_up	\op, first, 2f
1:	ldp	x14, x15, [sp, #16]
	ret
2:	unless_present x16, ask_cpu 1b
	look_up	\op, second, 3f
	b	1b
3:	slow_path \op, 1b
	end_template
	.endm

	operation sign
	operation auth
