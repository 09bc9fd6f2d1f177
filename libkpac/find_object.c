// SPDX-License-Identifier: MIT
/*
 * A signal can stop a thread in a stub, and its handler may unwind: to cancel the thread, or to take
 * a profile. From glibc 2.35 on, unwinders ask _dl_find_object for the tables that cover an address.
 * This definition comes first, and adds the stubs. Only a reference to that version can see it, so
 * nothing finds it in an older glibc or in musl.
 */
#include "libkpac.h"

#include <dlfcn.h>

/* The start of glibc's struct dl_find_object. */
struct found {
	uint64_t flags;
	uintptr_t start, end;
	struct link_map *map;
	uintptr_t eh_frame_hdr;
};

void *dlvsym(void *handle, const char *name, const char *version) __attribute__((weak));
extern const unsigned int __rseq_size __attribute__((weak));

static int (*next_definition)(void *address, struct found *found);

/* dlvsym is not for signal handlers, and allocates if it fails. __rseq_size is as old as 2.35. */
void find_next_definition(void)
{
	if (dlvsym && &__rseq_size)
		next_definition = dlvsym(RTLD_NEXT, "_dl_find_object", "GLIBC_2.35");
}

__attribute__((visibility("default"))) int find_object(void *address, struct found *found)
{
	struct range stubs;

	if (!next_definition)	/* This is called before our constructor. */
		next_definition = dlvsym(RTLD_NEXT, "_dl_find_object", "GLIBC_2.35");
	if (!next_definition(address, found))
		return 0;

	stubs = stubs_around((uintptr_t)address);
	if (!stubs.start || next_definition(find_next_definition, found))	/* For our link map. */
		return -1;
	found->start = found->eh_frame_hdr = stubs.start;
	found->end = stubs.end;
	return 0;
}
asm(".symver find_object, _dl_find_object@GLIBC_2.35");
