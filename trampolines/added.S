/* SPDX-License-Identifier: MIT-0 */
/*
 * Signing for a function that has no paciasp. Its store of x30, and each reload, is "displaced"
 * into a stub, so that only the stack slot ever holds a signature.
 *
 * The modifier is the function's entry SP, which lies frame + 4096 * pages above the SP at the
 * request. The unwind rules here count from that SP, and the rewriter adds the function's frame.
 * The next stub's rules begin at this one's last word, which never runs if they can differ.
 */
#include "cached.h"

/* The rewriter makes this the CFA's offset after the displaced store. */
#define STORED	1

/* For any mode, and any site. */
	template save_detour
	request	sign, 1
	.long	displaced
	.cfi_def_cfa_offset STORED
	and	x30, x30, #KPAC_ADDRESS_MASK
	b	back
	.cfi_def_cfa_offset 0
	never_runs
	end_template

	template reload_detour
	.long	displaced
	request	auth, 1
	b	back
	trace_word
	end_template

/*
 * svc mode has stubs only for this and for --on-stock-kernel run. Its usual request takes SP for
 * the modifier, and a stub has moved SP. Without KPAC_REQUEST_PLAIN these would open the mailbox.
 */
	register_routine sign, svc, trap KPAC_SVC_SIGN_RCSC, KPAC_REQUEST_PLAIN
	register_routine auth, svc, trap KPAC_SVC_AUTH_RCSC, KPAC_REQUEST_PLAIN

/* Cached mode where x16 and x17 are spare. The displaced store names x16 in place of x30. */

/* The store makes the frame, or the load takes it down. */
	template save_lean, cached
	hit	sign, 2f, x16
1:	.long	displaced
	.cfi_def_cfa_offset STORED
	b	back
	.cfi_def_cfa_offset 0
	never_runs
2:	adr	x16, 1b
	b	save_missed
	end_template

	missed	save_missed, sign, and x30, x16, #KPAC_ADDRESS_MASK

	.macro	reload role, leave:vararg
	template \role, cached
	.long	displaced
	hit	auth, 2f
1:	\leave
2:	adr	x16, 1b
	b	auth_missed
	trace_word
	end_template
	.endm

	reload	reload_lean, b back
	reload	reload_lean_return, ret

/* The frame is there before and after. A miss is a call, so that it unwinds through the stub. */
	.macro	in_frame size, instructions
	template save_lean_\size, cached
	hit	sign, 2f, x16, \instructions
1:	.long	displaced
	b	back
2:	call_framed sign, \instructions
	mov	x30, x17
	b	1b
	.cfi_restore_state
	never_runs
	end_template

	template reload_lean_\size, cached
	.long	displaced
	hit	auth, 2f, x30, \instructions
	b	back
2:	call_framed auth, \instructions
	mov	x30, x16
	b	back
	.cfi_restore_state
	trace_word
	end_template
	.endm

	.macro	call_framed op, instructions
	mov	x17, x30
	.cfi_remember_state
	cfi_in_x17 \op
	add_frame x16, sp, \instructions
	bl	\op\()_framed
	.endm

	in_frame small, 1
	in_frame large, 2

/* From the pointer in x17, which stays, and the modifier in x16, to x16. */
	.macro	framed op
	template \op\()_framed, cached
	traced	\op, 8
	.set	owner, 17
	stp	x14, x15, [sp, #-16]!
	.cfi_remember_state
	cfi_pair_pushed
	mov	x15, x16
	unless_present x16, ask_cpu 1f
	look_up	\op, second, 2f
1:	ldp	x14, x15, [sp], #16
	.cfi_restore_state
	ret
	cfi_pair_pushed
	never_runs
2:	slow_path \op, 1b
	end_template
	.endm

	framed	sign
	framed	auth
