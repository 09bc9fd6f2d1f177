// SPDX-License-Identifier: MIT
/*
 * The loader's list gives only an object's bias and its dynamic table. dl_iterate_phdr would give
 * the program headers, but inside musl's dlopen it waits for a lock that the caller holds.
 */
#include "system.h"

#include <sys/auxv.h>

#define RECORD_MAGIC 0x000a0d4341504b7f		/* "\x7fKPAC\r\n\0"; see docs/format.md. */

const Elf64_Dyn *find_tag(const Elf64_Dyn *dynamic, Elf64_Sxword tag)
{
	for (; dynamic->d_tag != DT_NULL; dynamic++)
		if (dynamic->d_tag == tag)
			return dynamic;
	return NULL;
}

/* They are the object's own if they agree with the loader about its dynamic table. */
static bool try_headers(struct object *object, const struct link_map *map, uintptr_t at,
			size_t count)
{
	object->headers = (const Elf64_Phdr *)at;
	object->header_count = count;
	if (!is_readable(at, count * sizeof(Elf64_Phdr)))
		return false;
	for (size_t i = 0; i < count; i++)
		if (object->headers[i].p_type == PT_DYNAMIC)
			return map->l_addr + object->headers[i].p_vaddr == (uintptr_t)map->l_ld;
	return false;
}

static bool try_elf_header(struct object *object, const struct link_map *map, uintptr_t at)
{
	const Elf64_Ehdr *header = (const Elf64_Ehdr *)at;

	return at && is_readable(at, sizeof(*header)) &&
	       *(const uint32_t *)header == *(const uint32_t *)ELFMAG &&
	       try_headers(object, map, at + header->e_phoff, header->e_phnum);
}

/* A file that is linked for another address than 0 has its symbols near its ELF header. */
static bool find_headers(struct object *object, const struct link_map *map)
{
	const Elf64_Dyn *symbols = find_tag(map->l_ld, DT_SYMTAB);

	if (!map->l_prev && try_headers(object, map, getauxval(AT_PHDR), getauxval(AT_PHNUM)))
		return true;
	if (try_elf_header(object, map, map->l_addr))
		return true;
	if (!symbols)
		return false;
	/* glibc relocates that entry, and musl does not. */
	for (uintptr_t bias = 0;; bias = map->l_addr) {
		for (uintptr_t page = page_start(bias + symbols->d_un.d_ptr); is_readable(page, 1);
		     page -= settings.page_size)
			if (*(const uint32_t *)page == *(const uint32_t *)ELFMAG)
				return try_elf_header(object, map, page);
		if (bias == map->l_addr)
			return false;
	}
}

static struct range loaded(const struct object *object, const Elf64_Phdr *header)
{
	uintptr_t start = object->bias + header->p_vaddr;
	bool is_there = header->p_type == PT_LOAD && header->p_flags & PF_R;

	return (struct range){ start, start + (is_there ? header->p_filesz : 0) };
}

/* The readable segment that holds an address, or an empty range. */
struct range loaded_around(const struct object *object, uintptr_t address)
{
	for (size_t i = 0; i < object->header_count; i++)
		if (contains(loaded(object, &object->headers[i]), address))
			return loaded(object, &object->headers[i]);
	return (struct range){ 0, 0 };
}

static bool has_text_relocations(const struct link_map *map)
{
	const Elf64_Dyn *flags = find_tag(map->l_ld, DT_FLAGS);

	return find_tag(map->l_ld, DT_TEXTREL) || (flags && flags->d_un.d_val & DF_TEXTREL);
}

const char *read_object(struct object *object, const struct link_map *map)
{
	const char *cause = NULL;

	object->name = map->l_name && *map->l_name ? map->l_name : settings.program;
	object->bias = map->l_addr;
	if (!find_headers(object, map))
		return "its program headers are not in memory; harden it with kpac-rewrite";

	for (size_t i = 0; i < object->header_count; i++) {
		const Elf64_Phdr *header = &object->headers[i];
		struct range range = loaded(object, header);

		if (header->p_type == PT_GNU_EH_FRAME)
			object->eh_frame_hdr = range.start;
		if (header->p_type != PT_LOAD || !(header->p_flags & PF_X) || !header->p_filesz)
			continue;
		if (size_of(range) >= 8 && *(const uint64_t *)range.start == RECORD_MAGIC)
			object->is_hardened = true;
		if (header->p_flags != (PF_R | PF_X) || object->segment_count == MAX_SEGMENTS)
			cause = "its code is writable, unreadable or scattered; harden it with kpac-rewrite";
		else
			object->segments[object->segment_count++].code =
				(struct range){ page_start(range.start), page_end(range.end) };
	}
	/* Should a patch fail, the code falls back to what the file has, without those relocations. */
	if (has_text_relocations(map))
		cause = "it has text relocations; compile it with -fPIC, or harden it with kpac-rewrite";
	return object->is_hardened ? NULL : cause;
}
