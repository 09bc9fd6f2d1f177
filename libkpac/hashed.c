// SPDX-License-Identifier: MIT
/*
 * A FIPS module hashes its own code in a constructor, and aborts if a word has changed. These are
 * the marks by which kpac_rewrite/analysis/marks.py knows one. Each is compared in two parts, so
 * that this library does not hold it.
 */
#include "system.h"

#include <arm_neon.h>

#define WOLFSSL_MARK	0x1a2b3c4d	/* Before a word of ones. */
#define BLOCK		64		/* Bytes that are sifted at once. */

static bool has_text(struct range range, uintptr_t at, const char *text, size_t size)
{
	for (size_t i = 0; i < size; i++)
		if (!contains(range, at + i) || ((const char *)at)[i] != text[i])
			return false;
	return true;
}

static __attribute__((noinline)) bool has_mark_near(struct range range, uintptr_t block)
{
	static const char rest[] = " integrity test";	/* Of BoringSSL's and AWS-LC's. */

	for (uintptr_t at = block - 2; at < block + BLOCK; at++) {
		if (has_text(range, at, "FIPS", 4) && has_text(range, at + 4, rest, sizeof(rest)))
			return true;
		if (at % 4 == 0 && has_text(range, at + 4, "\xff\xff\xff\xff", 4) &&
		    *(const uint32_t *)at == WOLFSSL_MARK)
			return true;
	}
	return false;
}

/* Wherever "FIPS" lies, "IP" or "PS" is aligned. */
static inline uint16x8_t sift(uintptr_t at)
{
	uint16x8_t halves = vld1q_u16((const uint16_t *)at);

	return vceqq_u16(halves, vdupq_n_u16('I' | 'P' << 8)) |
	       vceqq_u16(halves, vdupq_n_u16('P' | 'S' << 8)) |
	       vceqq_u16(halves, vdupq_n_u16(WOLFSSL_MARK >> 16));
}

bool hashes_itself(const struct object *object)
{
	for (size_t i = 0; i < object->header_count; i++) {
		struct range range = loaded(object, &object->headers[i]);

		if (object->headers[i].p_flags & PF_W || !size_of(range))
			continue;
		for (uintptr_t at = range.start & -BLOCK; at < range.end; at += BLOCK)
			if (vmaxvq_u16(sift(at) | sift(at + 16) | sift(at + 32) | sift(at + 48)) &&
			    has_mark_near(range, at))
				return true;
	}
	return false;
}
