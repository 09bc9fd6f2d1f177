// SPDX-License-Identifier: GPL-2.0-only
/*
 * Nothing shows the key page's contents, or its registers half-way.
 *
 * The tests of registers interrupt a thread that checks one genuine pointer
 * over and over. That check gives no answer only when the kernel has ended it,
 * so each test can tell how often it has caught the thread in the page.
 */
#include <elf.h>
#include <linux/futex.h>
#include <linux/perf_event.h>
#include <sys/procfs.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/user.h>

#include "client.h"

#define ENOUGH		20	/* catches */
#define ROUTINE_WORDS	100	/* at least, and none of them a branch */

static char *key_page;
static u64 pointer, genuine;
static volatile int catches;

static void prepare(void)
{
	cpu_set_t cpus;

	CHECK(!sched_getaffinity(0, sizeof(cpus), &cpus));
	need_key_page();
	CHECK(!sched_setaffinity(0, sizeof(cpus), &cpus));
	key_page = (char *)(routine_for(false) & -PAGE);
	for (pointer = POINTER; !call_routine(routine_for(true), genuine, MODIFIER); )
		genuine = svc_sign(pointer += 4, MODIFIER);	/* a few are left to the kernel */
}

static u64 check_once(void)
{
	return call_routine(routine_for(true), genuine, MODIFIER);
}

/* @x is x0 and up. */
static void inspect(u64 pc, const unsigned long long *x)
{
	CHECK(pc - (u64)key_page >= PAGE);
	if (pc != (u64)routine_return)
		return;

	CHECK(!x[10] && !x[11] && !x[12] && !x[13] && (!x[16] || x[16] == pointer));
	catches += !x[16];
}

TEST(key_page_cannot_be_loaded_from_or_stored_to)
{
	prepare();
	CHECK(killed_by(IN_CHILD(warm_table(); _exit(*(volatile char *)key_page)), SIGSEGV));
	CHECK(killed_by(IN_CHILD(warm_table(); *(volatile char *)key_page = 0), SIGSEGV));
}

static bool faults(long result)
{
	return result < 0 && errno == EFAULT;
}

TEST(no_system_call_reads_the_key_page)
{
	int ends[2], word = 0, file = open("/tmp", O_TMPFILE | O_RDWR, 0600);
	struct iovec vector;

	prepare();
	vector = (struct iovec){ key_page, 64 };
	CHECK(!pipe(ends) && file >= 0);
	CHECK(faults(write(ends[1], key_page, 64)) && faults(write(file, key_page, 64)));
	CHECK(faults(vmsplice(ends[1], &vector, 1, 0)));
	CHECK(faults(access(key_page, F_OK)));

	/* These use privileged loads, which the page-table entry alone would allow. */
	CHECK(faults(syscall(SYS_futex, key_page, FUTEX_CMP_REQUEUE_PRIVATE, 1, 1, &word, 0)));
	CHECK(faults(syscall(SYS_futex, &word, FUTEX_WAKE_OP_PRIVATE, 1, 1, key_page,
			     FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_GT, 0))));
	CHECK(syscall(SYS_futex, key_page, FUTEX_TRYLOCK_PI_PRIVATE, 0, 0, 0, 0) < 0 &&
	      (errno == EFAULT || errno == ENOSYS));

	CHECK(madvise(key_page, PAGE, MADV_POPULATE_READ));
	check_out_of_reach(key_page);
}

TEST(key_page_cannot_be_made_readable_or_moved)
{
	struct range mapping;

	prepare();
	mapping = find_mapping("[kpac_key]");
	CHECK(mapping.start + mapping.size == key_page + PAGE);
	CHECK(mprotect(key_page, PAGE, PROT_READ));
	CHECK(mremap(key_page, 0, PAGE, MREMAP_MAYMOVE) == MAP_FAILED);
	check_sealed(mapping, key_page);
	while (!check_once())
		;
}

/* KVM and VFIO would look up a page with either flag, whatever its permissions. */
TEST(key_page_is_no_pfn_mapping)
{
	const char *text, *flags;
	char line[256];

	prepare();
	text = read_text("/proc/self/smaps");
	if (!text)
		skip("needs /proc/PID/smaps");
	flags = strstr(strstr(text, "[kpac_key]"), "VmFlags:");
	CHECK(sscanf(flags, "%255[^\n]", line) == 1 && strstr(line, " dd "));
	CHECK(!strstr(line, " pf ") && !strstr(line, " io ") && !strstr(line, " mr "));
}

static void inspect_frame(int signal, siginfo_t *info, void *context)
{
	const mcontext_t *frame = &((ucontext_t *)context)->uc_mcontext;

	CHECK(info->si_signo == signal);
	inspect(frame->pc, frame->regs);
}

TEST(signal_frame_shows_no_key)
{
	struct sigaction action = { .sa_sigaction = inspect_frame, .sa_flags = SA_SIGINFO };
	struct itimerval often = { { 0, 1000 }, { 0, 1000 } };

	prepare();
	CHECK(!sigaction(SIGPROF, &action, NULL) && !setitimer(ITIMER_PROF, &often, NULL));
	while (catches < ENOUGH)
		check_once();
}

static volatile long *laps;

/* A child that checks for ever, once it has the page mapped. */
static pid_t start_checker(void)
{
	pid_t child;

	laps = laps ?: mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	*laps = 0;
	child = fork();
	if (!child) {
		pid_t parent = getppid();

		for (warm_table(); ++*laps % 100000 || getppid() == parent; )
			check_once();
		_exit(0);
	}
	while (!*laps)
		usleep(100);
	return child;
}

static void stop_checker(pid_t child)
{
	CHECK(!kill(child, SIGKILL) && killed_by(wait_for(child), SIGKILL));
}

static u64 inspect_stop(pid_t child)
{
	struct user_regs_struct regs;
	struct iovec vector = { &regs, sizeof(regs) };

	CHECK(WIFSTOPPED(wait_for(child)));
	CHECK(!ptrace(PTRACE_GETREGSET, child, NT_PRSTATUS, &vector));
	inspect(regs.pc, regs.regs);
	return regs.pc;
}

static pid_t trace_checker(void)
{
	pid_t child = start_checker();

	CHECK(!ptrace(PTRACE_SEIZE, child, 0, 0) && !ptrace(PTRACE_INTERRUPT, child, 0, 0));
	inspect_stop(child);
	return child;
}

static void let_run(pid_t child, long count)
{
	long until = *laps + count;

	CHECK(!ptrace(PTRACE_CONT, child, 0, 0));
	while (*laps < until) {
		CHECK(!waitpid(child, NULL, WNOHANG));
		usleep(100);
	}
	CHECK(!ptrace(PTRACE_INTERRUPT, child, 0, 0));
	inspect_stop(child);
}

TEST(ptrace_stop_shows_no_key)
{
	pid_t child;

	prepare();
	child = trace_checker();
	errno = 0;
	CHECK(ptrace(PTRACE_PEEKTEXT, child, key_page, 0) == -1 && errno);
	while (catches < ENOUGH)
		let_run(child, 1);
	stop_checker(child);
}

TEST(single_step_skips_the_key_page)
{
	pid_t child;

	prepare();
	child = trace_checker();
	while (catches < ENOUGH) {
		CHECK(!ptrace(PTRACE_SINGLESTEP, child, 0, 0));
		inspect_stop(child);
	}
	stop_checker(child);
}

static bool set_breakpoint(pid_t child, u64 address)
{
	struct {
		uint32_t info, pad;
		u64 address;
		uint32_t control, pad2;
	} state = { .address = address, .control = 0xf << 5 | 2 << 1 | 1 };
	struct iovec vector = { &state, sizeof(state) };

	return !ptrace(PTRACE_SETREGSET, child, NT_ARM_HW_BREAK, &vector);
}

/* A breakpoint in the page ends the routine, and is not reported. */
TEST(hardware_breakpoint_shows_no_key)
{
	pid_t child;

	prepare();
	child = trace_checker();
	if (!set_breakpoint(child, (u64)routine_return)) {
		stop_checker(child);
		skip("needs hardware breakpoints");
	}
	CHECK(!ptrace(PTRACE_CONT, child, 0, 0) && inspect_stop(child) == (u64)routine_return);

	for (int word = 0; word < ROUTINE_WORDS; word += 9) {
		CHECK(set_breakpoint(child, routine_for(true) + 4 * word));
		let_run(child, 3);
	}
	stop_checker(child);
}

static void inspect_core(const char *core)
{
	const Elf64_Ehdr *file = (void *)core;
	const Elf64_Phdr *segments = (void *)(core + file->e_phoff);
	const Elf64_Nhdr *note = (void *)(core + segments[0].p_offset);
	const struct elf_prstatus *status = (void *)((char *)(note + 1) + 8 /* "CORE" */);
	const struct user_regs_struct *regs = (void *)status->pr_reg;
	int found = 0;

	CHECK(segments[0].p_type == PT_NOTE && note->n_type == NT_PRSTATUS);
	inspect(regs->pc, regs->regs);

	for (int i = 1; i < file->e_phnum; i++) {
		if (segments[i].p_vaddr + segments[i].p_memsz == (u64)key_page + PAGE) {
			CHECK(!segments[i].p_filesz);
			found++;
		}
	}
	CHECK(found == 1);
}

TEST(core_dump_shows_no_key)
{
	struct rlimit unlimited = { RLIM_INFINITY, RLIM_INFINITY };
	char directory[] = "/tmp/kpac-XXXXXX";

	prepare();
	if (strcmp(read_text("/proc/sys/kernel/core_pattern"), "core\n") ||
	    read_number("/proc/sys/kernel/core_uses_pid") || setrlimit(RLIMIT_CORE, &unlimited))
		skip("needs core dumps named \"core\"");
	CHECK(mkdtemp(directory) && !chdir(directory));
	CHECK(write_text("/proc/self/coredump_filter", "0x1ff"));

	while (catches < 3) {
		pid_t child = start_checker();
		struct stat file;
		char *core;
		int fd;

		CHECK(!kill(child, SIGABRT) && WCOREDUMP(wait_for(child)));
		fd = open("core", O_RDONLY);
		CHECK(!fstat(fd, &file) && !unlink("core"));
		core = mmap(NULL, file.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
		inspect_core(core);
		CHECK(!munmap(core, file.st_size) && !close(fd));
	}
	CHECK(!rmdir(directory));
}

static void check_samples_of(uint32_t type, u64 event)
{
	struct perf_event_attr attributes = {
		.size			= sizeof(attributes),
		.type			= type,
		.config			= event,
		.sample_period		= 2000000,
		.sample_type		= PERF_SAMPLE_IP | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_REGS_INTR,
		.sample_regs_user	= (1UL << 33) - 1,
		.sample_regs_intr	= (1UL << 33) - 1,
		.exclude_kernel		= 1,
	};
	const struct sample {
		struct perf_event_header header;
		u64 ip;
		struct {
			unsigned long long abi, x[32], pc;
		} sets[2];
	} *sample;

	prepare();
	while (catches < 2 * ENOUGH) {
		int fd = syscall(SYS_perf_event_open, &attributes, 0, -1, -1, 0);
		volatile struct perf_event_mmap_page *ring;

		if (fd < 0)
			skip(type == PERF_TYPE_HARDWARE ? "needs a PMU" : "needs perf events");
		ring = mmap(NULL, 5 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
		CHECK(ring != MAP_FAILED);
		while (ring->data_head < 16 * sizeof(*sample))
			check_once();
		__atomic_thread_fence(__ATOMIC_ACQUIRE);

		sample = (void *)((char *)ring + PAGE);
		for (int i = 0; i < 16 && sample->header.type == PERF_RECORD_SAMPLE; i++, sample++) {
			CHECK(sample->header.size == sizeof(*sample) && sample->ip == sample->sets[1].pc);
			inspect(sample->sets[0].pc, sample->sets[0].x);
			inspect(sample->sets[1].pc, sample->sets[1].x);
		}
		CHECK(!munmap((void *)ring, 5 * PAGE) && !close(fd));
	}
}

TEST(perf_sample_shows_no_key)
{
	check_samples_of(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_CPU_CLOCK);
}

TEST(sample_by_the_pmu_shows_no_key)
{
	check_samples_of(PERF_TYPE_HARDWARE, PERF_COUNT_HW_CPU_CYCLES);
}
