/* SPDX-License-Identifier: MIT-0 */
/*
 * Cached mode where x16 and x17 are spare, as at nearly every site. A hit needs no other register
 * and no stack, so these stubs have no unwind rules but those of a function's entry.
 */
#include "cached.h"

	.macro	lean role, op, leave:vararg
	template \role, cached
	hit	\op, 2f
1:	\leave
2:	adr	x16, 1b
	b	\op\()_missed
	.endm

	lean	sign_lean, sign, b back
	end_template

	lean	auth_lean, auth, b back
	trace_word
	end_template

/* These two are as auth_return and auth_shared_return. */
	lean	auth_lean_return, auth, ret
	trace_word
	end_template

	lean	auth_lean_shared_return, auth, ret
	trace_word 1b
	end_template

	missed	sign_missed, sign, mov x30, x16
	missed	auth_missed, auth, mov x30, x16
