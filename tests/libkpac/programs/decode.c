/* For each word on standard input, writes what libkpac's decoder makes of it. */
#include "events.h"

#include <stdio.h>

#define WORDS (1 << 16)

int main(void)
{
	static uint32_t code[WORDS];
	static uint8_t maps[WORDS];
	size_t words = fread(code, 4, WORDS, stdin);
	struct marks marks;

	mark_words(&marks, code, words, maps);
	for (size_t at = 0; at < words; at++) {
		struct operands operands = operands_of(code[at]);

		printf("%d %d %d %u %u\n", next_marked(marks.branches, at, words) == at,
		       next_marked(marks.events, at, words) == at,
		       next_marked(marks.events_and_flow, at, words) == at, operands.read,
		       operands.written | operands.writes_sp << SP);
	}
	return 0;
}
