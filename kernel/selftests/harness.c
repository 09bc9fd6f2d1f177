// SPDX-License-Identifier: GPL-2.0-only
/* Usage: PROGRAM [TEST]... */
#include <sys/klog.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/swap.h>
#include <time.h>

#include "harness.h"

#define TIMEOUT		600	/* seconds; generous, for emulators */
#define EXIT_SKIP	4
#define ABI		3
#define NUMBER_VARIABLE	"KPAC_TEST_NUMBER"

static struct {
	const char *name;
	void (*function)(void);
} tests[256];
static int nr_tests;

static struct {
	const char *path;
	char *value;
} settings[] = {
	{ .path = SYSFS "failure_signal" },
	{ .path = SYSFS "failure_limit" },
	{ .path = SYSFS "failure_delay_ms" },
	{ .path = SYSFS "cache_table_kb" },
	{ .path = SYSFS "cache_process_kb" },
	{ .path = SYSFS "cache_total_kb" },
	{ .path = SYSFS "key_page" },
	{ .path = SYSFS "service_cores" },
	{ .path = SYSFS "spins" },
	{ .path = SYSFS "idle_ms" },
};

static char *skip_reason;	/* shared with the test's process */

void register_test(const char *name, void (*function)(void))
{
	CHECK(nr_tests < (int)ARRAY_SIZE(tests));
	tests[nr_tests].name = name;
	tests[nr_tests++].function = function;
}

void fail_at(const char *file, int line, const char *what)
{
	printf("# %s:%d: %s (errno %d)\n", file, line, what, errno);
	_exit(1);
}

void skip(const char *why)
{
	snprintf(skip_reason, PAGE, "%s", why);
	_exit(EXIT_SKIP);
}

int wait_for(pid_t child)
{
	int status;

	CHECK(child > 0 && waitpid(child, &status, 0) == child);
	return status;
}

bool killed_by(int status, int signal)
{
	return WIFSIGNALED(status) && WTERMSIG(status) == signal;
}

void in_thread(void *(*function)(void *), void *argument)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, function, argument));
	CHECK(!pthread_join(thread, NULL));
}

void pin_to(int cpu)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	CHECK(!sched_setaffinity(0, sizeof(cpus), &cpus));
}

double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

const char *read_text(const char *path)
{
	static char text[1 << 16];
	int fd = open(path, O_RDONLY);
	ssize_t got, size = 0;

	if (fd < 0)
		return NULL;
	while ((got = read(fd, text + size, sizeof(text) - 1 - size)) > 0)
		size += got;
	close(fd);
	text[size] = 0;
	return text;
}

bool write_text(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY);
	bool done;

	if (fd < 0)
		return false;
	done = dprintf(fd, strchr(text, '\n') ? "%s" : "%s\n", text) > 0;
	close(fd);
	return done;
}

u64 read_number(const char *path)
{
	const char *text = read_text(path);

	CHECK(text);
	return strtoull(text, NULL, 10);
}

u64 read_counter(const char *path)
{
	if (access(path, R_OK) && errno == EACCES)
		skip("needs root");
	return read_number(path);
}

u64 proc_kb(const char *path, const char *field)
{
	const char *text = read_text(path);

	CHECK(text && strstr(text, field));
	return strtoull(strstr(text, field) + strlen(field), NULL, 10);
}

const char *kernel_logged(const char *text)
{
	static char log[1 << 20];
	int size = klogctl(3 /* read all */, log, sizeof(log) - 1);

	CHECK(size >= 0);
	log[size] = 0;
	return strstr(log, text);
}

void need_root(void)
{
	if (geteuid())
		skip("needs root");
}

void need_disruption(void)
{
	need_root();
	if (!getenv("KPAC_TEST_DISRUPTIVE"))
		skip("needs KPAC_TEST_DISRUPTIVE=1");
}

void need_patience(void)
{
	if (!getenv("KPAC_TEST_LONG"))
		skip("needs KPAC_TEST_LONG=1");
}

void need_cpus(int count)
{
	if (sysconf(_SC_NPROCESSORS_ONLN) < count)
		skip("needs more CPUs");
}

void need_tracing(void)
{
	need_disruption();
	if (access(TRACING "events", F_OK) && mount("tracefs", TRACING, "tracefs", 0, NULL))
		skip("needs tracing");
}

/* $KPAC_TEST_SWAP names a device of 256 MiB or more. It is overwritten, and stays in use. */
void need_swap(void)
{
	const char *device = getenv("KPAC_TEST_SWAP");
	uint32_t *first = calloc(1, PAGE);
	int fd;

	if (!device)
		skip("needs KPAC_TEST_SWAP");
	if (strstr(read_text("/proc/swaps") ?: "", device))
		return;

	first[256] = 1;				/* the version */
	first[257] = (256 << 20) / PAGE - 1;	/* the last page */
	memcpy((char *)first + PAGE - 10, "SWAPSPACE2", 10);
	fd = open(device, O_WRONLY | O_EXCL);
	CHECK(write(fd, first, PAGE) == (ssize_t)PAGE && !close(fd) && !swapon(device, 0));
}

void set(const char *setting, const char *value)
{
	char path[128];

	need_root();
	snprintf(path, sizeof(path), SYSFS "%s", setting);
	if (access(path, F_OK))
		skip("needs CONFIG_KPAC_RCSC");
	CHECK(write_text(path, value));
}

enum verdict { PASSED, FAILED, SKIPPED, VERDICTS };

/* Put the settings back, and print the verdict for a wait status. */
static enum verdict conclude(int number, const char *name, int status)
{
	for (size_t i = 0; i < ARRAY_SIZE(settings); i++) {
		if (settings[i].value && strcmp(settings[i].value, read_text(settings[i].path)))
			CHECK(write_text(settings[i].path, settings[i].value));
	}

	if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIP) {
		printf("ok %d %s # SKIP %s\n", number, name, skip_reason);
		return SKIPPED;
	}
	if (WIFSIGNALED(status))
		printf("# %s\n", strsignal(WTERMSIG(status)));
	printf("%s %d %s\n", status ? "not ok" : "ok", number, name);
	return status ? FAILED : PASSED;
}

/* Under one key, the tests' failures would add up to the limit. */
static enum verdict run_with_new_key(int number, const char *program, const char *name)
{
	char text[16];
	int status;

	sprintf(text, "%d", number);
	status = IN_CHILD(setenv(NUMBER_VARIABLE, text, true);
			  execl("/proc/self/exe", program, name, NULL);
			  raise(SIGABRT));
	return WIFSIGNALED(status) ? conclude(number, name, status) : WEXITSTATUS(status);
}

static bool is_chosen(const char *name, char **argv)
{
	if (!argv[1])
		return true;
	while (*++argv) {
		if (!strcmp(*argv, name))
			return true;
	}
	return false;
}

/* On a kernel without KPAC, a request would be taken for a system call. */
static const char *obstacle(void)
{
	if (access("/sys/kernel", F_OK) || access("/proc/self/exe", F_OK))
		return "Mount sysfs on /sys and proc on /proc.";
	if (access(SYSFS "abi", F_OK))
		return "This kernel lacks KPAC: there is no " SYSFS ". "
		       "Boot one that has the patch, and CONFIG_KPAC=y.";
	if (read_number(SYSFS "abi") != ABI)
		return "This kernel has another release of KPAC. Use the same for both.";
	return NULL;
}

int main(int argc, char **argv)
{
	const char *number = getenv(NUMBER_VARIABLE);
	struct rlimit core;
	int count = 0, verdicts[VERDICTS] = { 0 };

	setvbuf(stdout, NULL, _IOLBF, 0);
	if (!number)
		puts("TAP version 13");

	if (obstacle()) {
		printf("Bail out! %s\n", obstacle());
		return 1;
	}

	getrlimit(RLIMIT_CORE, &core);
	core.rlim_cur = 0;
	setrlimit(RLIMIT_CORE, &core);
	skip_reason = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (size_t i = 0; i < ARRAY_SIZE(settings); i++) {
		const char *value = read_text(settings[i].path);

		settings[i].value = value ? strdup(value) : NULL;
	}

	for (int i = 0; i < nr_tests; i++) {
		if (!is_chosen(tests[i].name, argv))
			continue;
		if (number)
			return conclude(atoi(number), tests[i].name,
					IN_CHILD(alarm(TIMEOUT); tests[i].function()));
		verdicts[run_with_new_key(++count, argv[0], tests[i].name)]++;
	}
	if (count < argc - 1) {
		puts("Bail out! No such test.");
		return 1;
	}
	printf("# %d passed, %d failed, %d skipped%s\n1..%d\n", verdicts[PASSED], verdicts[FAILED],
	       verdicts[SKIPPED], geteuid() && verdicts[SKIPPED] ? "; root can run more" : "", count);
	return !!verdicts[FAILED];
}
