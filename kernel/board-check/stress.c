// SPDX-License-Identifier: GPL-2.0-only
/*
 * stress MODE REQUESTS ROUNDS [gently], where MODE is svc, rcsc, cached, pacpl or mixed.
 *
 * Hardened code runs while everything that can disturb a request happens to it. A wrong answer
 * ends in SIGILL, a crash or a wrong sum. It stops once it has made REQUESTS requests and each
 * disturbance has happened ROUNDS times, and prints the counts as JSON.
 *
 * Unless it goes gently it needs root, drops caches, changes settings and takes CPUs offline.
 */
#define _GNU_SOURCE
#include <alloca.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "work.h"

#define WORKERS		3
#define SEEDS		64
#define DEEP		8
#define SHALLOW		2
#define PICK(array)	array[random_below(sizeof(array) / sizeof(array[0]))]
#define CHECK(ok)	((ok) ? (void)0 : fail(__LINE__, #ok))

enum { SIGNALS, NESTED, LONGJMPS, HANDLER_FORKS, MIGRATIONS, MAPPINGS, THREADS, EXECS,
       RECLAIMS, CORE_CHANGES, HOTPLUGS, KINDS };
static const char *const kind_names[] = {
	"signals", "nested_signals", "longjmps", "forks_in_handlers", "migrations", "mappings",
	"threads", "execs", "reclaims", "service_core_changes", "hotplugs",
};
static atomic_ulong happened[KINDS], requests, streams;

static struct chain chain;
static uint64_t sums[DEEP + 1][SEEDS];
static char **arguments;
static int cpus;
static unsigned long round_length;	/* in requests */
static atomic_bool stop;
static pthread_t workers[WORKERS];

static __thread sigjmp_buf restart;
static __thread volatile bool working, forked;
static __thread volatile int nesting;
static __thread uint64_t state;

static void fail(int line, const char *what)
{
	dprintf(2, "stress.c:%d: %s (errno %d)\n", line, what, errno);
	_exit(1);
}

static uint64_t random_below(uint64_t limit)
{
	state = (state ?: ++streams << 40) * 6364136223846793005 + 1442695040888963407;
	return (state >> 16) % limit;
}

static uint64_t seed_at(int index)
{
	return (index + 1) * 0x9e3779b97f4a7c15;
}

static void work(int depth)
{
	int index = random_below(SEEDS);
	/* From a new SP every pair is new, so that misses never cease. */
	volatile char *gap = alloca(random_below(8) ? 1 : 1 + random_below(1 << 18));

	*gap = 0;
	CHECK(chain.links[0](seed_at(index), depth, &chain) == sums[depth][index]);
	requests += REQUESTS(depth);
}

/* Disturbances keep step with the work, not the clock, or on a slow host they would crowd it out. */
static void let_work_pass(unsigned long most, useconds_t nap)
{
	unsigned long until = requests + random_below(most + 1);

	do {
		usleep(random_below(nap));
	} while (requests < until && !stop);
}

static void reap(pid_t child)
{
	int status;

	CHECK(child > 0 && waitpid(child, &status, 0) == child);
	CHECK(!status);
}

static void handler(int signal)
{
	uint64_t choice = random_below(64);

	if (!working || forked || nesting > 3)
		return;

	happened[nesting++ ? NESTED : SIGNALS]++;
	work(SHALLOW);

	if (choice < 16) {
		raise(signal);
	} else if (choice < 24) {
		happened[LONGJMPS]++;
		siglongjmp(restart, 1);
	} else if (choice == 24 && !forked) {
		/*
		 * The child returns into whatever was interrupted, most likely a stub. If that
		 * is another handler's, it must not fork too, or it would take itself for the parent.
		 */
		pid_t child;

		forked = true;
		child = _Fork();
		if (child) {
			reap(child);
			forked = false;
			happened[HANDLER_FORKS]++;
		}
	}
	nesting--;
}

static void migrate(void)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	for (int i = random_below(cpus); i >= 0; i--)
		CPU_SET(random_below(cpus), &set);
	if (!sched_setaffinity(0, sizeof(set), &set))	/* They may all be offline. */
		happened[MIGRATIONS]++;
}

/* A random address is nearly always in a top-level slot of its own. */
static void map_somewhere(void)
{
	uint64_t mark = state, hint = random_below((uint64_t)arguments >> 30) << 30;
	volatile uint64_t *page = mmap((void *)hint, 1, PROT_READ | PROT_WRITE,
				       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(page != MAP_FAILED && !*page);
	*page = mark;
	if (!random_below(4))
		migrate();
	work(SHALLOW);
	CHECK(*page == mark && !munmap((void *)page, 1));
	happened[MAPPINGS]++;
}

static void *worker(void *unused)
{
	sigsetjmp(restart, 1);
	working = false;
	nesting = 0;

	while (!stop) {
		working = true;
		work(DEEP);
		working = false;
		if (forked)
			_exit(0);
		if (!random_below(16))
			map_somewhere();
	}
	return unused;
}

static void *storm(void *unused)
{
	while (!stop) {
		for (int i = 0; i < WORKERS; i++)
			pthread_kill(workers[i], random_below(2) ? SIGUSR1 : SIGUSR2);
		let_work_pass(round_length / 100, 8000);
	}
	return unused;
}

static void *short_thread(void *unused)
{
	work(DEEP);
	return unused;
}

static void *churn(void *unused)
{
	char *argv[] = { arguments[0], arguments[1], NULL };

	while (!stop) {
		pthread_t thread;
		pid_t child;

		CHECK(!pthread_create(&thread, NULL, short_thread, NULL));
		if (random_below(2)) {
			CHECK(!posix_spawn(&child, argv[0], NULL, NULL, argv, environ));
		} else if (!(child = fork())) {
			work(DEEP);
			execv(argv[0], argv);
			CHECK(!"executed");
		}
		reap(child);
		pthread_join(thread, NULL);
		happened[EXECS]++;
		happened[THREADS]++;
		let_work_pass(round_length, 100000);
	}
	return unused;
}

static bool write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC);
	bool done = fd >= 0 && write(fd, text, strlen(text)) > 0;

	close(fd);
	return done;
}

/* It takes two looks for the kernel to take a table. */
static void *reclaim(void *unused)
{
	CHECK(write_file("/proc/sys/vm/drop_caches", "4"));	/* Keeps it out of the log. */
	while (!stop) {
		for (int i = 0; i < 2; i++)
			CHECK(write_file("/proc/sys/vm/drop_caches", "2"));
		happened[RECLAIMS]++;
		let_work_pass(round_length, 100000);
	}
	return unused;
}

static void *administer(void *unused)
{
	static const char *const two[] = { "0", "1:0", "1:0", "1:0", "0:1" };
	static const char *const four[] = { "0", "3:0-2", "3:0-2", "2:0 3:1", "0:1-3", "1:0,3" };
	/* Short waits make stubs give up while kpacd is answering. */
	static const char *const spins[] = { "30", "300", "3000", "3000" };
	static const char *const idle[] = { "1", "20" };
	char online[64];

	while (!stop) {
		CHECK(write_file("/sys/kernel/kpac/service_cores", cpus < 4 ? PICK(two) : PICK(four)));
		CHECK(write_file("/sys/kernel/kpac/spins", PICK(spins)));
		CHECK(write_file("/sys/kernel/kpac/idle_ms", PICK(idle)));
		happened[CORE_CHANGES]++;
		let_work_pass(round_length, 100000);
		if (random_below(2))
			continue;

		sprintf(online, "/sys/devices/system/cpu/cpu%d/online", 1 + (int)random_below(cpus - 1));
		CHECK(write_file(online, "0"));
		let_work_pass(round_length / 10, 30000);
		CHECK(write_file(online, "1"));
		happened[HOTPLUGS]++;
	}
	return unused;
}

static void prepare(const char *mode)
{
	const struct chain plain = { 1, { work_plain } };
	bool mixed = !strcmp(mode, "mixed");

	if (mixed || !strcmp(mode, "svc"))
		chain.links[chain.length++] = work_svc;
	if (mixed || !strcmp(mode, "rcsc")) {
		chain.links[chain.length++] = work_rcsc;
		chain.links[chain.length++] = work_rcsc_race_free;
	}
	if (mixed || !strcmp(mode, "cached"))
		chain.links[chain.length++] = work_cached;
	if (mixed || !strcmp(mode, "pacpl"))
		chain.links[chain.length++] = work_pacpl;
	if (mixed) {
		chain.links[chain.length++] = work_cached_v1;
		chain.links[chain.length++] = work_cached_v2;
	}
	CHECK(chain.length);

	for (int i = 0; i < SEEDS; i++) {
		sums[DEEP][i] = work_plain(seed_at(i), DEEP, &plain);
		sums[SHALLOW][i] = work_plain(seed_at(i), SHALLOW, &plain);
	}
}

static bool is_done(unsigned long goal, unsigned long rounds, int kinds)
{
	for (int kind = 0; kind < kinds; kind++) {
		if (happened[kind] < rounds)
			return false;
	}
	return requests >= goal;
}

int main(int argc, char **argv)
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = SA_NODEFER | SA_RESTART };
	void *(*const jobs[])(void *) = { storm, churn, reclaim, administer };
	pthread_t others[4];
	unsigned long goal, rounds;
	int nr_others, kinds;
	char progress[64];

	CHECK(argc == 2 || argc == 4 || argc == 5);
	arguments = argv;
	prepare(argv[1]);
	if (argc == 2) {
		work(DEEP);
		return 0;
	}

	goal = strtoul(argv[2], NULL, 10);
	rounds = strtoul(argv[3], NULL, 10);
	CHECK(rounds);
	round_length = goal / rounds / 2;
	cpus = sysconf(_SC_NPROCESSORS_CONF);
	nr_others = argc == 5 ? 2 : cpus > 1 ? 4 : 3;
	kinds = argc == 5 ? RECLAIMS : cpus > 1 ? KINDS : CORE_CHANGES;

	CHECK(!sigaction(SIGUSR1, &action, NULL) && !sigaction(SIGUSR2, &action, NULL));
	for (int i = 0; i < WORKERS; i++)
		CHECK(!pthread_create(&workers[i], NULL, worker, NULL));
	for (int i = 0; i < nr_others; i++)
		CHECK(!pthread_create(&others[i], NULL, jobs[i], NULL));

	for (int naps = 1; !is_done(goal, rounds, kinds); naps++) {
		usleep(100000);
		/* On the console, this tells a slow run from a hung one. */
		if (argc == 4 && naps % 200 == 0) {
			sprintf(progress, "stress: %lu requests\n", requests);
			write_file("/dev/kmsg", progress);
		}
	}

	stop = true;
	for (int i = 0; i < nr_others; i++)
		pthread_join(others[i], NULL);
	for (int i = 0; i < WORKERS; i++)
		pthread_join(workers[i], NULL);

	printf("{\"requests\": %lu", requests);
	for (int kind = 0; kind < kinds; kind++)
		printf(", \"%s\": %lu", kind_names[kind], happened[kind]);
	puts("}");
	return 0;
}
