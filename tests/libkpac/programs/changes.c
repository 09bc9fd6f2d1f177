/*
 * `changes LIBRARY [FUNCTION]...` loads a library, and prints each word of its code that differs
 * from the file: its address, its new value, and for a branch the word that it leads to. Then it
 * calls each function with 0 to 15 in x0, an empty function in x1, and 0 in x2.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct link_map *wanted;

static int compare(struct dl_phdr_info *object, size_t size, void *unused)
{
	int descriptor = open(object->dlpi_name, O_RDONLY);
	char *file = mmap(NULL, lseek(descriptor, 0, SEEK_END), PROT_READ, MAP_PRIVATE, descriptor, 0);

	for (int i = 0; object->dlpi_addr == wanted->l_addr && i < object->dlpi_phnum; i++) {
		const Elf64_Phdr *segment = &object->dlpi_phdr[i];
		const int *code = (const int *)(object->dlpi_addr + segment->p_vaddr);
		const int *stored = (const int *)(file + segment->p_offset);

		if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X))
			continue;
		for (size_t at = 0; at < segment->p_filesz / 4; at++)
			if (code[at] != stored[at])
				printf("%lx %x %x\n", segment->p_vaddr + 4 * at, code[at],
				       code[at] >> 26 == 5 ? code[at + (code[at] << 6 >> 6)] : 0);
	}
	return 0;
}

static void nothing(void)
{
}

int main(int argc, char **argv)
{
	static char buffer[1 << 20];
	void *library = dlopen(argv[1], RTLD_LAZY);

	setvbuf(stdout, buffer, _IOFBF, sizeof(buffer));
	if (!library || dlinfo(library, RTLD_DI_LINKMAP, &wanted))
		return fprintf(stderr, "%s\n", dlerror()), 2;
	dl_iterate_phdr(compare, NULL);
	for (int i = 2; i < argc; i++)
		for (long x0 = 0; x0 < 16; x0++)
			((void (*)(long, void (*)(void), long))dlsym(library, argv[i]))(x0, nothing, 0);
	return 0;
}
