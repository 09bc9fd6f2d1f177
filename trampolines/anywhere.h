/* SPDX-License-Identifier: MIT-0 */
/*
 * --on-stock-kernel run. Every file here is assembled a second time with ANYWHERE set, and a stub
 * then leaves the request to the CPU unless the kernel shows that it signs.
 *
 * The CPU's signature can reach below bit 48, where no unwind rule could find its end. So only its
 * part in the top 16 bits is used, and is XORed onto the pointer. That one operation signs and
 * checks: a wrong signature leaves an address that faults. Without PAC it changes nothing.
 */
#define SIGNATURE_MASK	(~KPAC_ADDRESS_MASK)

/* Runs \absent, which must branch away, unless the kernel signs. */
	.macro	unless_present scratch, absent:vararg
	.if	ANYWHERE
	mrs	\scratch, tpidrro_el0
	tbz	\scratch, #KPAC_V2_BIT, .Lno_table\@
	tbz	\scratch, #KPAC_HARDWARE_BIT, .Lpresent\@
	mov	\scratch, #0
.Lno_table\@:
	tbnz	\scratch, #KPAC_SERVICE_BIT, .Lpresent\@
	\absent
.Lpresent\@:
	.endif
	.endm

/* From the pointer in x17, which stays, and the modifier in x15, which does not, to x16. */
	.macro	ask_cpu done
	mov	x16, x15
	mov	x15, x17
	.cfi_remember_state
	cfi_pointer_in 15
	and	x17, x17, #KPAC_ADDRESS_MASK
	pacia1716
	and	x16, x17, #SIGNATURE_MASK
	eor	x16, x16, x15
	mov	x17, x15
	.cfi_restore_state
	b	\done
	.endm

/* For a stub with no frame, which goes on at x16. A save wants the result in x16. */
	.macro	ask_cpu_lean role
	mov	x17, x30
	cfi_signed_address_in 17
	and	x30, x30, #KPAC_ADDRESS_MASK
	paciasp
	and	x30, x30, #SIGNATURE_MASK
	eor	x30, x30, x17
	cfi_signed_address_in 30
	.ifc	\role, save_missed
	mov	x17, x16
	mov	x16, x30
	and	x30, x30, #KPAC_ADDRESS_MASK
	br	x17
	.else
	br	x16
	.endif
	.endm
