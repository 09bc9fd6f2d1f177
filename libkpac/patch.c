// SPDX-License-Identifier: MIT
/*
 * Code that is made writable may not be allowed to become executable again, and half a patch is a
 * crash. So the code in place is never written. MREMAP_DONTUNMAP gives a second private mapping of
 * the same file. That one is made writable, patched and made executable, and only then does one
 * mremap put it in the first one's place. It is still the file's mapping, to the kernel's log and
 * to debuggers, and its unchanged pages are still shared.
 */
#include "aarch64.h"
#include "system.h"

#define CANNOT_MOVE "its code cannot be mapped anew; it is sealed, or memory is short"

static struct range copy_of(const struct segment *segment)
{
	return (struct range){ segment->copy, segment->copy + size_of(segment->code) };
}

static const char *copy_segment(struct segment *segment)
{
	size_t size = size_of(segment->code);
	/* The address is only a hint, but Linux refuses one that overlaps, as 0 may. */
	long copy = system_call(SYS_mremap, segment->code.start, size, size,
				MREMAP_MAYMOVE | KERNEL_MREMAP_DONTUNMAP, segment->code.end);

	if (copy < 0)
		return CANNOT_MOVE;
	segment->copy = copy;
	return protect(copy_of(segment), PROT_READ | PROT_WRITE) ? NULL : CANNOT_MOVE;
}

static const char *write_copies(struct object *object, const struct plan *plan, const uint32_t *hook)
{
	struct segment *segment, *end = object->segments + object->segment_count;
	const char *cause = NULL;

	for (segment = object->segments; segment < end && !cause; segment++) {
		bool has_hook = contains(segment->code, (uintptr_t)hook);

		if (has_hook || (plan->sites < plan->end && size_of(segment->functions)))
			cause = copy_segment(segment);
		if (has_hook && !cause)
			*in_copy(segment, hook) = B | branch_field(hook, loader_hook);
	}
	if (!cause && plan->sites < plan->end)
		cause = write_sites(object, plan);
	for (segment = object->segments; segment < end && !cause; segment++)
		if (segment->copy && !protect(copy_of(segment), PROT_READ | PROT_EXEC))
			cause = MAY_NOT_EXECUTE;
	return cause;
}

/* If `hook` lies in this object, that word becomes a branch to loader_hook. */
const char *prepare_patch(struct object *object, struct range stack, const uint32_t *hook)
{
	struct plan plan;
	const char *cause = make_plan(&plan, object, stack);

	if (!cause)
		cause = write_copies(object, &plan, hook);
	unmap(plan.memory);
	return cause;
}

/* No function lies in two segments, so each can go in by itself. */
const char *commit_patch(struct object *object)
{
	for (size_t i = 0; i < object->segment_count; i++) {
		struct segment *segment = &object->segments[i];
		size_t size = size_of(segment->code);

		if (!segment->copy)
			continue;
		if (system_call(SYS_mremap, segment->copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
				segment->code.start) < 0)
			return CANNOT_MOVE;
		segment->copy = 0;
		__builtin___clear_cache((char *)segment->functions.start, (char *)segment->functions.end);
	}
	return NULL;
}

void discard_patch(struct object *object)
{
	for (size_t i = 0; i < object->segment_count; i++)
		unmap(copy_of(&object->segments[i]));
	unmap(object->stubs);
	object->stubs = (struct range){ 0, 0 };
}
