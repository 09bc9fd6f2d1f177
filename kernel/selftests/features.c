// SPDX-License-Identifier: GPL-2.0-only
/* Where other parts of Linux, which reach a process's pages in ways of their own, meet KPAC's. */
#include <elf.h>
#include <linux/io_uring.h>
#include <linux/kvm.h>
#include <linux/userfaultfd.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "client.h"

#define PAIRS		200
#define MARK		0x6b706163
#define HUGE		(PAGE * PAGE / 8)
#define READ_WRITE	(PROT_READ | PROT_WRITE)
#define FOR_EACH_PAGE(page)	for (char **page = pages; *page; page++)

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE	25
#endif

/* One of each kind that this process can have, and then NULL. */
static char *pages[6];

static char *page_of(const volatile void *address)
{
	return (char *)((uintptr_t)address & -PAGE);
}

static void find_pages(void)
{
	char **next = pages;
	struct range key;

	pin_to(0);
	if (sysconf(_SC_NPROCESSORS_ONLN) > 1 && !geteuid() && !access(SYSFS "service_cores", F_OK))
		need_service_core();
	warm_table();
	learn(PAIRS);
	request(KPAC_SVC_SIGN_RCSC, POINTER, MODIFIER);

	*next++ = page_of(untagged((u64)place_of(header_register(), 1, POINTER, MODIFIER)));
	*next++ = page_of(untagged((u64)place_of(header_register(), 1, POINTER, MODIFIER - (1 << 30))));
	key = find_mapping("[kpac_key]");
	if (key.size) {
		*next++ = key.start + PAGE;		/* the first logs */
		*next++ = key.start + key.size - PAGE;	/* the code */
	}
	if (header()->mailbox)
		*next++ = page_of(header()->mailbox);
}

static void check_unharmed(void)
{
	learn(PAIRS);
	CHECK(check_entries(header_register(), MODIFIER) >= PAIRS / 2);
	if (header()->mailbox)
		check_served();
}

static char *ordinary(size_t size)
{
	char *memory = mmap(NULL, size, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	*(uint32_t *)memory = MARK;
	return memory;
}

/* Have a new guest load the first word of @page. Returns false if KVM cannot. Its VM stays. */
static bool guest_reads(char *page, u64 *word)
{
	static const uint32_t code[] = {
		0xd2a00201,	/* mov x1, #1 << 20 */
		0xb9400020,	/* ldr w0, [x1] */
		0xd2a00401,	/* mov x1, #2 << 20, where there is no memory */
		0xb9000020,	/* str w0, [x1] */
	};
	struct kvm_userspace_memory_region slots[] = {
		{ 0, 0, 0, PAGE, (u64)memcpy(ordinary(PAGE), code, sizeof(code)) },
		{ 1, KVM_MEM_READONLY, 1 << 20, PAGE, (u64)page },
	};
	int kvm = open("/dev/kvm", O_RDWR), vm, cpu;
	struct kvm_vcpu_init init;
	struct kvm_run *run;

	if (kvm < 0)
		skip("needs KVM");
	vm = ioctl(kvm, KVM_CREATE_VM, ioctl(kvm, KVM_CHECK_EXTENSION, KVM_CAP_ARM_VM_IPA_SIZE));
	cpu = ioctl(vm, KVM_CREATE_VCPU, 0);
	CHECK(!ioctl(vm, KVM_ARM_PREFERRED_TARGET, &init) && !ioctl(cpu, KVM_ARM_VCPU_INIT, &init));
	run = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, cpu, 0);
	CHECK(run != MAP_FAILED && !ioctl(vm, KVM_SET_USER_MEMORY_REGION, &slots[0]));
	if (ioctl(vm, KVM_SET_USER_MEMORY_REGION, &slots[1]) || ioctl(cpu, KVM_RUN, 0))
		return false;

	CHECK(run->exit_reason == KVM_EXIT_MMIO);
	*word = *(uint32_t *)run->mmio.data;
	return true;
}

TEST(kvm_guest_is_given_none_of_the_pages)
{
	u64 word, before;

	find_pages();
	before = header_register();
	CHECK(guest_reads(ordinary(PAGE), &word) && word == MARK);
	CHECK(header_register() == before);	/* a guest has that register too */
	FOR_EACH_PAGE(page)
		CHECK(!guest_reads(*page, &word));
	check_unharmed();
}

TEST(table_goes_and_comes_under_an_mmu_notifier)
{
	u64 word;

	need_disruption();
	find_pages();
	CHECK(guest_reads(ordinary(PAGE), &word));
	lose_table();
	check_unharmed();
}

/* Have one of io_uring's threads, which share our page tables, carry out @request. */
static int by_worker(struct io_uring_sqe request)
{
	struct io_uring_params ring = { 0 };
	int fd = syscall(SYS_io_uring_setup, 1, &ring);
	char *queues = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, IORING_OFF_SQ_RING);
	struct io_uring_sqe *slot = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, IORING_OFF_SQES);

	CHECK(queues != MAP_FAILED && slot != MAP_FAILED);
	*slot = request;
	slot->flags = IOSQE_ASYNC;
	*(volatile uint32_t *)(queues + ring.sq_off.tail) = 1;
	CHECK(syscall(SYS_io_uring_enter, fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
	return ((volatile struct io_uring_cqe *)(queues + ring.cq_off.cqes))->res;
}

#define BY_WORKER(op, file, page, ...)							\
	by_worker((struct io_uring_sqe){ .opcode = IORING_OP_##op, .fd = file, .addr = (u64)(page), \
					 .len = 8, __VA_ARGS__ })

static bool is_pinned(char *page)
{
	int fd = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){ 0 });

	if (fd < 0)
		skip("needs io_uring");
	return !syscall(SYS_io_uring_register, fd, IORING_REGISTER_BUFFERS,
			&(struct iovec){ page, PAGE }, 1);
}

TEST(io_uring_pins_and_drops_none_of_the_pages)
{
	find_pages();
	CHECK(is_pinned(ordinary(PAGE)));
	CHECK(!BY_WORKER(MADVISE, -1, ordinary(PAGE), .fadvise_advice = MADV_DONTNEED));
	FOR_EACH_PAGE(page) {
		CHECK(!is_pinned(*page));
		CHECK(BY_WORKER(MADVISE, -1, *page, .fadvise_advice = MADV_DONTNEED) < 0);
	}
	check_unharmed();
}

TEST(io_uring_worker_neither_reads_the_key_nor_writes_the_table)
{
	int file = memfd_create("file", 0);

	need_key_page();
	find_pages();
	CHECK(is_pinned(ordinary(PAGE)));
	CHECK(BY_WORKER(WRITE, file, ordinary(PAGE)) == 8 && BY_WORKER(READ, file, ordinary(PAGE)) == 8);
	CHECK(BY_WORKER(WRITE, file, page_of((void *)routine_for(true))) == -EFAULT);
	CHECK(BY_WORKER(READ, file, pages[0]) == -EFAULT && BY_WORKER(READ, file, pages[1]) == -EFAULT);
	check_unharmed();
}

static bool is_filled_by_userfaultfd(char *page)
{
	struct uffdio_register range = { { (u64)page, PAGE }, UFFDIO_REGISTER_MODE_MISSING, 0 };
	struct uffdio_copy copy = { (u64)page, (u64)ordinary(PAGE), PAGE, 0, 0 };
	int fd = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
	bool registered;

	if (fd < 0)
		skip("needs userfaultfd");
	CHECK(!ioctl(fd, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }));
	registered = !ioctl(fd, UFFDIO_REGISTER, &range);
	return !ioctl(fd, UFFDIO_COPY, &copy) || registered;
}

TEST(userfaultfd_fills_none_of_the_pages)
{
	char *absent = ordinary(2 * PAGE) + PAGE;

	find_pages();
	CHECK(is_filled_by_userfaultfd(absent) && *(uint32_t *)absent == MARK);
	FOR_EACH_PAGE(page)
		CHECK(!is_filled_by_userfaultfd(*page));
	check_unharmed();
}

/* Collapsing frees a page table, and the kernel keeps pointers to the table's. */
static bool collapses(char *page)
{
	char *start = (char *)((uintptr_t)page & -HUGE);

	return !madvise(start, HUGE, MADV_HUGEPAGE) && !madvise(start, HUGE, MADV_COLLAPSE);
}

TEST(no_page_becomes_part_of_a_huge_one)
{
	find_pages();
	if (!collapses(memset(ordinary(3 * HUGE), 1, 3 * HUGE) + HUGE))
		skip("needs transparent huge pages");
	FOR_EACH_PAGE(page)
		CHECK(!collapses(*page));
	check_unharmed();
}

TEST(compaction_leaves_the_pages_in_place)
{
	size_t size = 64 << 20;
	char *scattered;
	u64 moved;

	need_disruption();
	if (access("/proc/sys/vm/compact_memory", W_OK))
		skip("needs compaction");
	find_pages();
	CHECK(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	scattered = memset(ordinary(size), 1, size);
	for (size_t at = 0; at < size; at += 2 * PAGE)
		CHECK(!madvise(scattered + at, PAGE, MADV_DONTNEED));

	moved = proc_kb("/proc/vmstat", "pgmigrate_success");
	CHECK(write_text("/proc/sys/vm/compact_memory", "1"));
	CHECK(proc_kb("/proc/vmstat", "pgmigrate_success") > moved);
	CHECK(hits(call_many(PAIRS)) > PAIRS);
	check_unharmed();
}

TEST(swapping_takes_the_stack_and_leaves_its_entries_true)
{
	struct range stack = find_mapping("[stack]");
	u64 swapped;

	need_swap();
	find_pages();
	swapped = proc_kb("/proc/vmstat", "pswpout");
	CHECK(!madvise(stack.start, stack.size, MADV_PAGEOUT));
	FOR_EACH_PAGE(page)
		CHECK(madvise(*page, PAGE, MADV_PAGEOUT));
	CHECK(proc_kb("/proc/vmstat", "pswpout") > swapped);
	check_unharmed();
}

/* To it TPIDRRO_EL0 is the thread pointer, and a request is a system call like any other. */
static void exec_32_bits(void)
{
	const struct image {
		Elf32_Ehdr file;
		Elf32_Phdr segment;
		uint32_t code[14];
	} image = {
		{ .e_ident = { 0x7f, 'E', 'L', 'F', ELFCLASS32, ELFDATA2LSB, EV_CURRENT },
		  .e_type = ET_EXEC, .e_machine = EM_ARM, .e_flags = EF_ARM_EABI_VER5,
		  .e_entry = (1 << 20) + offsetof(struct image, code), .e_phnum = 1,
		  .e_phoff = sizeof(Elf32_Ehdr), .e_phentsize = sizeof(Elf32_Phdr) },
		{ .p_type = PT_LOAD, .p_vaddr = 1 << 20, .p_flags = PF_R | PF_X,
		  .p_filesz = sizeof(image), .p_memsz = sizeof(image) },
		{ 0xee1d4f70,			/* r4 = the thread pointer */
		  0xe3a0002a,			/* set_tls(42) */
		  0xe3a0780f, 0xe2877005, 0xef000000 | KPAC_SVC_SIGN,
		  0xe3a0709e, 0xef000000 | KPAC_SVC_SIGN_CACHED,	/* sched_yield() */
		  0xee1d0f70,			/* r0 = the thread pointer */
		  0xe59f500c, 0xe1540005, 0x03a00001,	/* if (r4 == our header) r0 = 1 */
		  0xe3a07001, 0xef000000,	/* exit(r0) */
		  (uint32_t)header_register() },
	};
	int file = memfd_create("arm", MFD_CLOEXEC);

	CHECK(write(file, &image, sizeof(image)) == sizeof(image));
	fexecve(file, (char *[]){ "arm", NULL }, environ);
	_exit(ENOEXEC);
}

TEST(a_32_bit_program_meets_none_of_it)
{
	int status;

	warm_table();
	status = IN_CHILD(find_pages(); exec_32_bits());
	if (WEXITSTATUS(status) == ENOEXEC)
		skip("needs 32-bit programs");
	CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 42);
}
