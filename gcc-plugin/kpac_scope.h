/* SPDX-License-Identifier: MIT-0 */
/*
 * Whether one function signs its return address, whatever the rest of the file does:
 *
 *	KPAC_SCOPE(all) void parse(const char *input);
 *	KPAC_SCOPE(nil) void hot_path(void);
 *
 * With kpac-rewrite's GCC plugin this is its attribute, and char, array and strong work too.
 * Without, as in Clang, those three mean all. For any other target it is nothing.
 */
#ifndef KPAC_SCOPE_H
#define KPAC_SCOPE_H

#ifdef __has_attribute
#if __has_attribute(pac_scope)
#define KPAC_SCOPE(scope) __attribute__((pac_scope(#scope)))
#endif
#endif

#if !defined(KPAC_SCOPE) && !defined(__aarch64__)
#define KPAC_SCOPE(scope)
#endif

#ifndef KPAC_SCOPE
#define KPAC_SCOPE(scope) __attribute__((noinline, target("branch-protection=" KPAC_SCOPE_##scope)))

/* The attribute replaces all of -mbranch-protection, so it must repeat the rest. */
#ifdef __ARM_FEATURE_BTI_DEFAULT
#define KPAC_SCOPE_nil "bti"
#define KPAC_SCOPE_all "pac-ret+bti"
#else
#define KPAC_SCOPE_nil "none"
#define KPAC_SCOPE_all "pac-ret"
#endif
#define KPAC_SCOPE_char KPAC_SCOPE_all
#define KPAC_SCOPE_array KPAC_SCOPE_all
#define KPAC_SCOPE_strong KPAC_SCOPE_all
#endif

#endif
