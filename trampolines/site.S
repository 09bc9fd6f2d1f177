/* SPDX-License-Identifier: MIT-0 */
/*
 * What stands at a site or is reached from it by one b, in any mode.
 *
 * A detour keeps the return address in registers throughout, so no other thread can swap it.
 * "back" is the word after the site.
 */
#include "common.h"

	template sign_detour
	request	sign
	b	back
	end_template

	template auth_detour
	request	auth
	b	back
	trace_word
	end_template

/* Stands for each "autiasp; ret" of one function. */
	template auth_return
	request	auth
	ret
	trace_word
	end_template

/* And of many functions, where there is no room for more. It can only name itself. */
	template auth_shared_return
	request	auth
1:	ret
	trace_word 1b
	end_template

/* For an address that the CPU may have signed: its signature can reach below bit 48. */
	template strip_detour
	xpaclri
	and	x30, x30, #KPAC_ADDRESS_MASK
	b	back
	end_template

/* Where the CPU has PAC, autia1716 does what it did. Where it changes nothing, x17 is stripped. */
	template strip_x17_detour
	str	x15, [sp, #-SAVED]!
	.cfi_remember_state
	.cfi_def_cfa_offset SAVED
	mov	x15, x17
	autia1716
	eor	x15, x15, x17
	cbnz	x15, 1f
	and	x17, x17, #KPAC_ADDRESS_MASK
1:	ldr	x15, [sp], #SAVED
	.cfi_restore_state
	b	back
	end_template

/* A stack walker's load of a return address, and then an `and` on the register that it loads. */
	template walk_detour
	.long	displaced
	.long	masking
	b	back
	end_template

/* These replace the site itself. */
	template sign_svc
	svc	#KPAC_SVC_SIGN
	end_template

	template auth_svc
	svc	#KPAC_SVC_AUTH
	end_template

	template strip_mask
	and	x30, x30, #KPAC_ADDRESS_MASK
	end_template

	template strip_x17_mask
	and	x17, x17, #KPAC_ADDRESS_MASK
	end_template
