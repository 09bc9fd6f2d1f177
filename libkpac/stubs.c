// SPDX-License-Identifier: MIT
/*
 * One mapping near an object's code holds its stubs:
 *
 *   .eh_frame_hdr | a stub for each site ... | the mode's routines, their .eh_frame | the stubs' FDEs ...
 *
 * templates.h has all code and unwind rules. `kpac-rewrite build libkpac` writes it from what
 * trampolines/ assembles to. A site with no stub in reach gets an svc.
 */
#include "aarch64.h"
#include "system.h"

#define STUB_WORDS 16	/* No template has as many, so the last one stands for a hole that is absent. */

struct template {
	uint32_t code[STUB_WORDS];
	uint32_t words;
	uint32_t back;		/* A b to the word after the site. */
	uint32_t trace;		/* Takes the distance to the function's paciasp. */
	uint32_t call;		/* A b or bl to `routine`. */
	uint32_t routine;
	uint32_t rules_size;	/* Zero in a lean stub. */
	const uint8_t *rules;	/* They advance over the whole stub, and end as they start. */
};

struct kit {
	const uint32_t *shared;	/* The offsets here and in the templates count bytes into this. */
	uint32_t size, eh_frame;	/* Which begins with the CIE for the templates. */
	struct template templates[SITE_CHECK_AND_RETURN + 1][2];	/* By kind, and spare. */
};

#include "templates.h"

#define HEADER		0xffff1b01	/* Of .eh_frame_hdr: version 1, a 32-bit pointer, no table. */
#define HEADER_WORDS	2
#define FDE_HEADER	17		/* Bytes before the rules. */
#define ADVANCE_LOC4	4
#define STUBS_PER_FDE	32		/* An unwinder interprets an FDE from its start. */
#define RULES_PER_STUB	(MAX_RULES + 5 + 1)	/* With an advance, and a share of an FDE's header. */
#define SEARCH_STEP	(1L << 20)

struct unwinding {
	const uint8_t *cie;
	uint32_t *fde;
	uint8_t *rules;
	const uint32_t *described;	/* The rules have advanced to here. */
	unsigned int count;		/* Of stubs with rules in this FDE. */
};

/*
 * Most often the kernel's choice will do. Otherwise look outwards, first below the object, where
 * the stubs cannot be in the way of a program's heap. If nothing reaches every site, reach some.
 */
static struct range map_near(const struct plan *plan, size_t size)
{
	uintptr_t first = (uintptr_t)plan->sites->code, last = (uintptr_t)plan->end[-1].code;
	struct range block = map_memory(0, size);

	if (is_within_reach((void *)first, (void *)block.end) &&
	    is_within_reach((void *)last, (void *)block.start))
		return block;
	unmap(block);

	for (long distance = 0; distance < 2 * BRANCH_REACH; distance += SEARCH_STEP) {
		bool is_below = distance < BRANCH_REACH;
		uintptr_t start = is_below ? page_start(first) - distance - size :
					     page_end(last) + distance - BRANCH_REACH;

		if ((long)start < SEARCH_STEP / 4)
			continue;
		block = map_memory(start, size);
		if (block.start == start || !block.start)
			return block;
		unmap(block);
	}
	return (struct range){ 0, 0 };
}

static void open_fde(struct unwinding *unwinding, uint32_t *fde, const uint32_t *code)
{
	fde[1] = (uint8_t *)(fde + 1) - unwinding->cie;
	fde[2] = 4 * (code - (fde + 2));
	*unwinding = (struct unwinding){ unwinding->cie, fde, (uint8_t *)fde + FDE_HEADER, code, 0 };
}

/* A new mapping is all zeroes, which pads an FDE and ends the table. */
static uint32_t *close_fde(struct unwinding *unwinding, const uint32_t *code)
{
	uint32_t *fde = unwinding->fde, *end = (uint32_t *)(((uintptr_t)unwinding->rules + 3) & ~3UL);

	fde[0] = 4 * (end - (fde + 1));
	fde[3] = 4 * (code - (fde + 2)) - fde[2];
	return end;
}

static __attribute__((noinline)) void describe(struct unwinding *unwinding, const uint32_t *stub,
					       const struct template *template)
{
	uint32_t distance;

	if (unwinding->count++ == STUBS_PER_FDE)
		open_fde(unwinding, close_fde(unwinding, stub), stub);
	if ((distance = stub - unwinding->described)) {
		*unwinding->rules = ADVANCE_LOC4;
		__builtin_memcpy(unwinding->rules + 1, &distance, sizeof(distance));
		unwinding->rules += 1 + sizeof(distance);
	}
	__builtin_memcpy(unwinding->rules, template->rules, MAX_RULES);		/* Zeroes follow them. */
	unwinding->rules += template->rules_size;
	unwinding->described = stub + template->words;
}

/* What runs over is written again by the next stub. */
static inline void write_stub(uint32_t *stub, const struct template *template,
			      const uint32_t *shared, const uint32_t *site, const uint32_t *trace)
{
	uint32_t *call = stub + template->call, *back = stub + template->back;
	uint32_t *traced = stub + template->trace;
	uint32_t routine = template->routine;

	__builtin_memcpy(stub, template->code, sizeof(template->code));
	*call |= branch_field(call, (const uint8_t *)shared + routine);
	*back |= branch_field(back, site + 1);
	*traced += (uintptr_t)trace - (uintptr_t)traced;
}

/* Without a block, `shared` is NULL and no site is within reach. Returns where the stubs end. */
static uint32_t *write_stubs(struct object *object, const uint32_t *shared, struct unwinding *unwinding)
{
	const struct kit *kit = &kits[settings.mode];
	const struct plan *plan = &object->plan;
	const uint32_t *trace = NULL, *returning = NULL;
	uint32_t *next = (uint32_t *)object->stubs.start + HEADER_WORDS, function = UINT32_MAX;
	const uint8_t *functions = plan->functions;
	struct range reach = { 0, 0 };
	size_t counts[FORMS] = {};

	if (shared)
		reach = (struct range){ (uintptr_t)shared - BRANCH_REACH + 4,
					object->stubs.start + BRANCH_REACH - 4 };

	for (struct site *site = plan->sites, *end = plan->end; site < end; site++) {
		const uint32_t *code = site->code;
		const struct template *template;
		unsigned int kind = site->kind, own = site->function, flags = functions[own];

		site->word = 0;
		if (flags & SKIPPED && !is_strip(site)) {
			counts[FORM_SKIPPED]++;
			continue;
		}
		if (is_strip(site) || !contains(reach, (uintptr_t)code)) {
			site->word = in_place[kind];
			counts[is_strip(site) ? FORM_STRIP : FORM_SVC]++;
			continue;
		}

		/* A failed check unwinds as if at its function's first site, which is a paciasp. */
		if (own != function) {
			function = own;
			trace = code;
			returning = NULL;
		}
		template = &kit->templates[kind][(flags & site->spare_if) != 0];
		asm("" : "+r"(template));	/* Or GCC works it out anew for each field. */
		counts[template->rules_size ? FORM_SAVING : FORM_LEAN]++;
		if (kind == SITE_CHECK_AND_RETURN) {	/* All of a function's share one stub. */
			if (returning) {
				site->word = B | branch_field(code, returning);
				continue;
			}
			returning = next;
		}
		site->word = B | branch_field(code, next);
		write_stub(next, template, shared, code, trace);
		if (template->rules_size)
			describe(unwinding, next, template);
		next += template->words;
	}
	__builtin_memcpy(object->statistics.sites, counts, sizeof(counts));
	return next;
}

/* The bytes of the stubs and of their rules, if all sites are in reach. */
static void measure(const struct plan *plan, const struct kit *kit, size_t *code, size_t *rules)
{
	size_t words = 0, described = 0;
	uint32_t returning = UINT32_MAX;

	for (const struct site *site = plan->sites; site < plan->end; site++) {
		unsigned int flags = plan->functions[site->function];
		const struct template *template;

		if (is_strip(site) || flags & SKIPPED)
			continue;
		if (site->kind == SITE_CHECK_AND_RETURN) {
			if (site->function == returning)
				continue;
			returning = site->function;
		}
		template = &kit->templates[site->kind][(flags & site->spare_if) != 0];
		words += template->words;
		described += template->rules_size != 0;
	}
	*code = words ? 4 * (HEADER_WORDS + words + STUB_WORDS) : 0;
	*rules = RULES_PER_STUB * (described + 2);
}

const char *make_stubs(struct object *object)
{
	const struct kit *kit = &kits[settings.mode];
	size_t code_size = 0, rules_size = 0;
	struct unwinding unwinding;
	uint32_t *block, *shared, *end;

	if (settings.mode != MODE_SVC)
		measure(&object->plan, kit, &code_size, &rules_size);
	if (code_size)
		object->stubs = map_near(&object->plan, page_end(code_size + kit->size + rules_size));
	block = (uint32_t *)object->stubs.start;
	if (!block) {
		write_stubs(object, NULL, NULL);
		return NULL;
	}

	block[0] = HEADER;
	block[1] = code_size + kit->eh_frame - 4;
	shared = block + code_size / 4;
	for (size_t i = 0; i < kit->size / 4; i++)
		shared[i] = kit->shared[i];
	unwinding.cie = (uint8_t *)shared + kit->eh_frame;
	open_fde(&unwinding, shared + kit->size / 4, block + HEADER_WORDS);
	end = write_stubs(object, shared, &unwinding);
	close_fde(&unwinding, end);

	if (!protect(object->stubs, PROT_READ | PROT_EXEC))
		return MAY_NOT_EXECUTE;
	__builtin___clear_cache((char *)block, (char *)end);
	__builtin___clear_cache((char *)shared, (char *)shared + kit->eh_frame);
	return NULL;
}
