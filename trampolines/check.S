/* SPDX-License-Identifier: MIT-0 */
/*
 * Refusing to run on a stock kernel, which would take an svc in place for whatever system call
 * x8 happens to name.
 */
#include "common.h"

	.macro	check_kernel
	open_frame
	mov	x16, x30
	with_x0_x8 checked_svc KPAC_SVC_SIGN
	mov	x30, x16
	close_frame
	.endm

/* A program's new entry point. */
	template entry
	.cfi_undefined x30
	address_of_start
	check_kernel
	br	x17
	end_template

/* In front of a function that can run before the entry point. */
	template guard
	check_kernel
	.long	displaced		// The function's first instruction.
	b	back
	end_template

	refusal	no_kernel, CONFIG_KPAC
