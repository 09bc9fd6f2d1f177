/* SPDX-License-Identifier: MIT-0 */
/*
 * PAC-PL mode: ask this CPU's accelerator, through its user page.
 *
 * It answers 0 to a failed check, and to a request that was interrupted between any two steps.
 * Both end in svc. The kernel may hear of a failure earlier, by an interrupt, so the registers and
 * the unwind rules are already those of the svc.
 *
 * The two halves of an stp may reach a device in either order.
 */
#include "common.h"

/* From the pointer in x16 and the modifier in x17 to x16. Uses x0 and x8. */
	.macro	ask first, first_at, second, second_at, answered
	mrs	x8, tpidrro_el0
	cbz	x8, 3f
	ldr	x8, [x8, #KPAC_HEADER_PL]
	cbz	x8, 3f
	str	\first, [x8, #\first_at]
	str	\second, [x8, #\second_at]
	ldr	x0, [x8, #KPAC_PL_CIPHER]
	cbz	x0, 3f
	mov	x16, x0
	b	\answered
3:
	.endm

	.macro	ask_to_sign answered
	ask	x16, KPAC_PL_PLAIN, x17, KPAC_PL_TWEAK, \answered
	.endm

	.macro	ask_to_auth answered
	ask	x17, KPAC_PL_TWEAK, x16, KPAC_PL_CIPHER, \answered
	.endm

	register_routine sign, pacpl, trap KPAC_SVC_SIGN_RCSC, KPAC_REQUEST_PL, ask_to_sign
	register_routine auth, pacpl, trap KPAC_SVC_AUTH_RCSC, KPAC_REQUEST_PL, ask_to_auth
