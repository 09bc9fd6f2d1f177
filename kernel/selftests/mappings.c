// SPDX-License-Identifier: GPL-2.0-only
/* What must hold for all of KPAC's mappings. */
#include <sys/ptrace.h>
#include <sys/shm.h>
#include <sys/uio.h>

#include "harness.h"

#define ANONYMOUS	(MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED	24
#endif
#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL	102
#endif

struct range find_mapping(const char *name)
{
	const char *maps = read_text("/proc/self/maps");
	const char *line = strstr(maps, name);
	unsigned long start, end;

	if (!line)
		return (struct range){ 0 };
	while (line > maps && line[-1] != '\n')
		line--;
	CHECK(sscanf(line, "%lx-%lx", &start, &end) == 2);
	return (struct range){ (char *)start, end - start };
}

static void check_range_sealed(char *start, size_t size)
{
	static const int advice[] = {
		MADV_DONTNEED, MADV_FREE, MADV_REMOVE, MADV_DONTFORK, MADV_WIPEONFORK,
		MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL, MADV_PAGEOUT, MADV_DODUMP, MADV_KEEPONFORK,
	};
	/* With five levels the mailbox's slot is so large that it fits only above 48 bits. */
	char *elsewhere = mmap((void *)(1UL << 51), size, PROT_NONE, ANONYMOUS, -1, 0);
	int move = MREMAP_MAYMOVE | MREMAP_FIXED;

	CHECK(elsewhere != MAP_FAILED);
	CHECK(munmap(start, size));
	CHECK(mmap(start, size, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED);
	CHECK(mremap(elsewhere, size, size, move, start) == MAP_FAILED);
	CHECK(mremap(start, size, size, move, elsewhere) == MAP_FAILED);
	CHECK(mremap(start, size, size + PAGE, MREMAP_MAYMOVE) == MAP_FAILED);
	CHECK(mprotect(start, size, PROT_READ | PROT_WRITE));
	CHECK(mprotect(start, size, PROT_READ | PROT_EXEC));
	CHECK(mprotect(start, size, PROT_NONE));
	for (size_t i = 0; i < ARRAY_SIZE(advice); i++)
		CHECK(madvise(start, size, advice[i]));
	munmap(elsewhere, size);
}

/* Neither the page at @inside, nor the whole, nor a range around it can be changed. */
void check_sealed(struct range mapping, void *inside)
{
	char *page = (char *)((uintptr_t)inside & -PAGE);
	int segment = shmget(IPC_PRIVATE, PAGE, 0600);

	CHECK(page >= mapping.start && page < mapping.start + mapping.size);
	check_range_sealed(page, PAGE);
	check_range_sealed(mapping.start, mapping.size);
	CHECK(mremap(mapping.start, mapping.size, PAGE, 0) == MAP_FAILED);
	CHECK(munmap(mapping.start - PAGE, mapping.size + 2 * PAGE));

	if (segment >= 0) {
		void *attached = shmat(segment, page, SHM_REMAP);

		shmctl(segment, IPC_RMID, NULL);
		CHECK(attached == (void *)-1);
	}
}

/* No call that works on another process's memory reads or writes @address. */
void check_out_of_reach(void *address)
{
	u64 word = 0;
	struct iovec local = { &word, sizeof(word) }, remote = { address, sizeof(word) };
	int mem = open("/proc/self/mem", O_RDWR);
	pid_t child;

	CHECK(pread(mem, &word, sizeof(word), (off_t)&local) == sizeof(word));
	CHECK(pread(mem, &word, sizeof(word), (off_t)address) < 0);
	CHECK(pwrite(mem, &word, sizeof(word), (off_t)address) < 0);
	CHECK(process_vm_readv(getpid(), &local, 1, &remote, 1, 0) < 0);
	CHECK(process_vm_writev(getpid(), &local, 1, &remote, 1, 0) < 0);

	child = fork();
	if (!child) {
		ptrace(PTRACE_TRACEME, 0, 0, 0);
		raise(SIGSTOP);
		_exit(0);
	}
	CHECK(WIFSTOPPED(wait_for(child)));
	CHECK(!ptrace(PTRACE_POKEDATA, child, &word, 1));
	CHECK(ptrace(PTRACE_POKEDATA, child, address, 1));
	kill(child, SIGKILL);
	wait_for(child);
}
