// SPDX-License-Identifier: MIT
/* Each line goes to standard error in one write. */
#include "system.h"

#define STDERR		2
#define EXIT_UNPROTECTED 126
#define LONGEST_NAME	256

static char line[4 * LONGEST_NAME + 512], *end = line;

static void add(const char *text)
{
	while (*text)
		*end++ = *text++;
}

/* A name may hold anything, so all but plain ASCII is escaped. A long one loses its start. */
static void add_name(const char *name)
{
	size_t size = 0;

	while (name[size])
		size++;
	if (size > LONGEST_NAME) {
		add("...");
		name += size - LONGEST_NAME;
	}
	for (uint8_t byte; (byte = *name); name++) {
		if (byte >= ' ' && byte <= '~' && byte != '\\') {
			*end++ = byte;
			continue;
		}
		add("\\x");
		*end++ = "0123456789abcdef"[byte >> 4];
		*end++ = "0123456789abcdef"[byte & 15];
	}
}

/* In a column of nine. */
static void add_number(uint64_t number)
{
	char text[24], *start = text + sizeof(text) - 1;

	*start = 0;
	do
		*--start = '0' + number % 10;
	while (number /= 10);
	do
		*--start = ' ';
	while (start > text + sizeof(text) - 10);
	add(start);
}

static void finish(void)
{
	add("\n");
	system_call(SYS_write, STDERR, (long)line, end - line, 0, 0, 0);
	end = line;
}

void say_bad_setting(const char *name, const char *value, const char *const *choices, size_t count)
{
	add("libkpac: ");
	add(name);
	add("=");
	add_name(value);
	add(" is not known, so ");
	add(choices[0]);
	add(" is used; choose ");
	for (size_t i = 0; i < count; i++) {
		add(!i ? "" : i + 1 < count ? ", " : " or ");
		add(choices[i]);
	}
	finish();
}

void left_unprotected(const char *name, const char *cause)
{
	bool exits = settings.if_unprotected == REACTION_EXIT;

	if (settings.if_unprotected == REACTION_IGNORE)
		return;
	add("libkpac: ");
	add_name(name);
	add(exits ? " cannot be protected: " : " runs unprotected: ");
	add(cause);
	finish();
	if (exits)
		system_call(SYS_exit_group, EXIT_UNPROTECTED, 0, 0, 0, 0, 0);
}

void show_statistics(const struct object *object)
{
	const struct statistics *counts = &object->statistics;
	static bool has_heading;
	size_t code_size = 0;

	for (size_t i = 0; i < object->segment_count; i++)
		code_size += size_of(object->segments[i].functions);
	if (!has_heading) {
		add("libkpac: code KiB    sites     lean   saving      svc  skipped   strips       us  ");
		add(mode_names[settings.mode]);
		add(" mode");
		finish();
		has_heading = true;
	}
	add("libkpac:");
	add_number((code_size + 1023) / 1024);
	add_number(counts->sites[FORM_LEAN] + counts->sites[FORM_SAVING] + counts->sites[FORM_SVC] +
		   counts->sites[FORM_SKIPPED]);
	for (enum form form = 0; form < FORMS; form++)
		add_number(counts->sites[form]);
	add_number((counts->nanoseconds + 500) / 1000);
	add("  ");
	add_name(object->name);
	add(object->is_hardened ? " (hardened)" : code_size ? "" : " (no unwind tables)");
	finish();
}
