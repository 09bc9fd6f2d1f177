/* SPDX-License-Identifier: MIT */
#ifndef PROOF_H
#define PROOF_H

#include "events.h"
#include "frames.h"

#define MAX_WORDS	(1 << 18)	/* Of a function that can be proved. */
#define STATE_PADDING	16

/* What the proofs of one object's functions share. */
struct survey {
	struct frames frames;
	struct marks marks;
	struct site *next_site;
	uint8_t *functions;	/* Their flags. One more stands for all code outside them. */
	uint32_t *states;	/* One for each word of a function, */
	size_t most_words;	/* up to so many. */
	bool has_new_strips;
	bool shares_frames;	/* Some autiasp may check what another function signed. */
};

static inline void skip_function_at(struct survey *survey, uintptr_t address)
{
	survey->functions[function_inside(&survey->frames, address)] |= SKIPPED;
}

/* Adds a function's sites to the survey, and marks what must be skipped: itself, or others. */
void prove(struct survey *survey, const struct function *function, uint32_t index);

/* The same for code that is skipped in any case. */
void pass_over(struct survey *survey, const uint32_t *start, const uint32_t *end, uint32_t index);

#endif
