/* SPDX-License-Identifier: MIT-0 */
/*
 * RCSC mode: post the request in this CPU's mailbox, where a service core answers it.
 *
 * The thread may be preempted, moved or signalled between any two instructions. The kernel then
 * wipes the mailbox, so an answer counts only if the tweak is still there after the answer has
 * been read. A refused pointer also loses its tweak. Every such case, and a service core that is
 * absent or slow, ends in svc.
 *
 * stlr publishes the operands, and ldar orders the answer after the status. The wait is a counted
 * spin, because a wfe can sleep for 100 us.
 */
#include "common.h"

/* From the pointer in x17 and the modifier in x15 to x16. Uses x0 and x8. */
	.macro	ask code, immediate
	mrs	x8, tpidrro_el0
	cbz	x8, 3f
	ldr	x8, [x8, #KPAC_HEADER_MAILBOX]
	cbz	x8, 3f
	ldr	w0, [x8, #KPAC_MAILBOX_SPINS]
	cbz	w0, 3f
	stp	x17, x15, [x8, #KPAC_MAILBOX_PLAIN]
	mov	x16, #\code
	stlr	x16, [x8, #KPAC_MAILBOX_STATUS]
1:	sub	w0, w0, #1
	cbz	w0, 3f
	ldar	x16, [x8, #KPAC_MAILBOX_STATUS]
	cbnz	x16, 1b
	ldr	x16, [x8, #KPAC_MAILBOX_CIPHER]
	ldr	x0, [x8, #KPAC_MAILBOX_TWEAK]
	eor	x0, x0, x15
	cbz	x0, 4f
3:	trap	\immediate
4:
	.endm

	.macro	operation op, code, immediate

	/* The call form: the address lies at SP + slot, and the modifier is SP + frame. */
	template \op\()_slot, rcsc
	open_whole_frame
	add	x14, sp, #:lo12:slot + SAVED
	add	x15, sp, #:lo12:frame + SAVED
	ldr	x17, [x14]
	continue_in \op\()_request
	end_template

	slot_request \op\()_request, rcsc, ask \code, \immediate

	register_routine \op, rcsc, ask \code, \immediate
	.endm

	operation sign, KPAC_OP_SIGN, KPAC_SVC_SIGN_RCSC
	operation auth, KPAC_OP_AUTH, KPAC_SVC_AUTH_RCSC
