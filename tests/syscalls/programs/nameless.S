/* Code without FDEs, as Go's is. Only the first of its two system calls must keep x16. */
	.text
1:	mov	x16, #1
	bl	helper
	add	x0, x0, x16
	udf	#0

	.type	helper, %function
helper:	mov	x8, #172
	svc	#0
	ret
	.size	helper, . - helper

	/* Nothing calls this. Only the ELF header, or helper's size, tells it from helper. */
	.globl	_start
#ifdef AT_ENTRY
_start:
#endif
	bl	2f
	bl	1b
	udf	#0

2:	mov	x8, #173
	svc	#0
	ret

#ifndef AT_ENTRY
_start:	bl	2b
	bl	1b
	udf	#0
#endif
