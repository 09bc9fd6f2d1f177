// SPDX-License-Identifier: GPL-2.0-only
/*
 * The limit on failures under one key. Reaching it kills those that have the key,
 * so a test has this program run again, with a new key, to play a role. Or it keeps
 * the key itself, and its workers may not signal it.
 */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <sys/prctl.h>
#include <sys/time.h>

#include "client.h"

#define LIMIT		5
#define TEXT(number)	#number
#define SET_LIMIT(n)	set("failure_limit", TEXT(n))

#define DELAY		0.2	/* seconds */
#define SHORT_DELAY_MS	"210"	/* a tick more */
#define LONG_DELAY_MS	"60000"

static void take_key(void)
{
	svc_sign(POINTER, MODIFIER);
}

static void guess(void)
{
	request(KPAC_SVC_AUTH_CACHED, forge(POINTER, MODIFIER), MODIFIER);
}

/* A server that starts a new worker for each one that dies. */
static void forking(int count)
{
	while (count--)
		CHECK(WIFSIGNALED(IN_CHILD(guess())));
}

static void *forking_thread(void *count)
{
	forking((long)count);
	return NULL;
}

/* No process or thread lives through more than one failure. */
static void moving(int count)
{
	while (count--) {
		pid_t heir;

		in_thread(forking_thread, (void *)1);
		heir = fork();
		CHECK(heir >= 0);
		if (heir)
			_exit(0);
	}
}

static sigjmp_buf recovery;

static void recover(int signal)
{
	siglongjmp(recovery, signal);
}

/* After @confine it makes no system call but those of strict seccomp. */
static void recovering_after(void (*confine)(void), int count)
{
	struct sigaction action = { .sa_handler = recover, .sa_flags = SA_NODEFER };

	CHECK(!sigaction(SIGILL, &action, NULL));
	confine();
	for (volatile int i = 0; i < count; i++) {
		if (!sigsetjmp(recovery, false))
			guess();
	}
}

static void recovering(int count)
{
	recovering_after(take_key, count);
}

/* Each process becomes a user of its own. */
static void drop_rights(void)
{
	CHECK(!setuid(50000 + getpid()));
}

/* Start them all, and only then let each guess. */
static void forking_ahead(int count)
{
	int start[2], status;
	char byte;

	CHECK(!pipe(start));
	for (int i = 0; i < count; i++) {
		if (fork())
			continue;
		drop_rights();
		CHECK(!close(start[1]) && !read(start[0], &byte, 1));
		guess();
	}
	CHECK(!close(start[1]));
	while (count--)
		CHECK(wait(&status) > 0 && WIFSIGNALED(status));
}

static void crashing(int count)
{
	for (int i = 0; i < count; i++) {
		CHECK(killed_by(IN_CHILD(asm volatile("udf 0")), SIGILL));
		CHECK(killed_by(IN_CHILD(raise(SIGSEGV)), SIGSEGV));
	}
	forking(LIMIT - 1);
}

static void become(const char *role, int count)
{
	char variable[64];

	sprintf(variable, "KPAC_ROLE=%s:%d", role, count);
	execle("/proc/self/exe", "limit", NULL, (char *[]){ variable, NULL });
	CHECK(!"executed");
}

static void executing(int count)
{
	forking(LIMIT - 1);
	if (count)
		become("executing", count - 1);
}

/* Says that it is ready, and exits once its input ends. */
static void waiting(int count)
{
	char byte = count;

	CHECK(write(STDERR_FILENO, &byte, 1) == 1 && !read(STDIN_FILENO, &byte, 1));
	_exit(42);
}

/* Of its two idle children, the second has a key of its own. */
static void family(int count)
{
	if (!fork())
		waiting(0);
	if (!fork())
		become("waiting", 0);
	raise(SIGSTOP);
	forking(count);
}

/* For a guest that boots with this program as its first process. */
static void first_process(int count)
{
	forking_ahead(count);
	forking(1);
	execl("/init", "init", NULL);
	CHECK(!"executed");
}

__attribute__((constructor)) static void play_role(void)
{
	static const struct {
		const char *name;
		void (*play)(int count);
	} roles[] = {
		{ "forking:", forking }, { "moving:", moving }, { "recovering:", recovering },
		{ "crashing:", crashing }, { "executing:", executing }, { "waiting:", waiting },
		{ "family:", family }, { "first_process:", first_process },
	};
	const char *role = getenv("KPAC_ROLE");

	for (size_t i = 0; role && i < ARRAY_SIZE(roles); i++) {
		if (strncmp(role, roles[i].name, strlen(roles[i].name)))
			continue;
		unsetenv("KPAC_ROLE");
		take_key();
		roles[i].play(atoi(role + strlen(roles[i].name)));
		_exit(0);
	}
}

#define PLAY(role, count)	IN_CHILD(become(#role, count))

TEST(forking_guesser_is_stopped)
{
	u64 limit = read_number(SYSFS "failure_limit"), before = counter("auth_failures");

	if (!limit)
		skip("the limit is switched off");
	CHECK(killed_by(PLAY(forking, 65536), SIGKILL));
	CHECK(counter("auth_failures") == before + limit);
}

TEST(guesser_that_changes_process_is_stopped)
{
	u64 before = counter("auth_failures");

	SET_LIMIT(LIMIT);
	CHECK(!prctl(PR_SET_CHILD_SUBREAPER, 1));
	PLAY(moving, 100);
	while (wait(NULL) > 0)
		;
	CHECK(counter("auth_failures") == before + LIMIT);
}

TEST(handler_that_recovers_is_stopped)
{
	need_sigill();
	SET_LIMIT(LIMIT);
	CHECK(!PLAY(recovering, LIMIT - 1));
	CHECK(killed_by(PLAY(recovering, LIMIT), SIGKILL));
}

TEST(limit_kills_those_with_the_key_and_no_other)
{
	u64 before = counter("limit_kills");
	int input[2], output[2], status, survivors = 0;
	char byte;
	pid_t server;

	SET_LIMIT(LIMIT);
	CHECK(!prctl(PR_SET_CHILD_SUBREAPER, 1));
	CHECK(!pipe2(input, O_CLOEXEC) && !pipe2(output, O_CLOEXEC));
	server = fork();
	if (!server) {
		dup2(input[0], STDIN_FILENO);
		dup2(output[1], STDERR_FILENO);
		become("family", LIMIT);
	}
	CHECK(read(output[0], &byte, 1) == 1 && read(output[0], &byte, 1) == 1);
	CHECK(waitpid(server, &status, WUNTRACED) == server && !kill(server, SIGCONT));
	CHECK(killed_by(wait_for(server), SIGKILL));

	/* The kernel has been through them all once it has counted them. */
	while (counter("limit_kills") == before)
		usleep(1000);
	close(input[1]);
	while (wait(&status) > 0)
		survivors += WIFEXITED(status) && WEXITSTATUS(status) == 42;
	/* The server, its last worker and its first idle child. */
	CHECK(survivors == 1 && counter("limit_kills") == before + 3);
}

TEST(other_crashes_do_not_count)
{
	SET_LIMIT(LIMIT);
	CHECK(!PLAY(crashing, 2 * LIMIT));
}

TEST(each_key_has_its_own_count)
{
	SET_LIMIT(LIMIT);
	for (int i = 0; i < 3; i++)
		CHECK(!PLAY(forking, LIMIT - 1));
	CHECK(!PLAY(executing, 2));
}

TEST(limit_can_be_switched_off)
{
	SET_LIMIT(0);
	CHECK(!write_text(SYSFS "failure_limit", "-1"));
	CHECK(!PLAY(forking, 40));
}

/* Any wait to fork would outlast the alarm. */
static void check_forks_at_once(void)
{
	alarm(30);
	CHECK(!IN_CHILD());
}

TEST(parent_that_never_asked_is_untouched)
{
	need_sigill();
	SET_LIMIT(LIMIT);
	set("failure_delay_ms", LONG_DELAY_MS);
	CHECK(killed_by(IN_CHILD(recovering(LIMIT)), SIGKILL));
	check_forks_at_once();
}

/* The worker has our key. It dies at the limit, and we must not. */
static void check_spared_by(void (*confine)(void))
{
	u64 before = counter("limit_kills");

	need_sigill();
	SET_LIMIT(LIMIT);
	take_key();
	CHECK(killed_by(IN_CHILD(recovering_after(confine, 100)), SIGKILL));
	CHECK(counter("limit_kills") == before + 1);
}

TEST(worker_without_rights_cannot_kill_its_parent)
{
	check_spared_by(drop_rights);
}

static void need_seccomp(void)
{
	if (prctl(PR_GET_SECCOMP) < 0)
		skip("needs seccomp");
}

static void enter_strict_seccomp(void)
{
	CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT));
}

TEST(worker_in_strict_seccomp_cannot_kill_its_parent)
{
	need_seccomp();
	check_spared_by(enter_strict_seccomp);
}

static void refuse_all_calls(void)
{
	struct sock_filter refuse = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM);

	CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 1, &refuse }));
}

TEST(worker_with_a_filter_cannot_kill_its_parent)
{
	/* Only a kernel that has filters looks at this one. */
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, NULL) && errno != EFAULT)
		skip("needs seccomp filters");
	check_spared_by(refuse_all_calls);
}

/* Nor can it kill the namespace's init, as kill(2) could not. */
TEST(worker_in_a_pid_namespace_cannot_kill_its_parent)
{
	need_sigill();
	SET_LIMIT(LIMIT);
	take_key();
	if (unshare(CLONE_NEWPID))
		skip("needs PID namespaces");
	CHECK(!IN_CHILD(CHECK(killed_by(IN_CHILD(recovering(100)), SIGKILL))));
}

static void prepare_to_survive(const char *delay_ms)
{
	SET_LIMIT(LIMIT);
	set("failure_delay_ms", delay_ms);
	take_key();
}

TEST(guesser_that_survives_is_slowed)
{
	double start = now();

	prepare_to_survive(SHORT_DELAY_MS);
	for (int i = 0; i < LIMIT + 3; i++)
		CHECK(WIFSIGNALED(IN_CHILD(drop_rights(); guess())));
	CHECK(now() - start >= 3 * DELAY);
}

TEST(workers_forked_ahead_are_paid_for_afterwards)
{
	double start = now();

	prepare_to_survive(SHORT_DELAY_MS);
	forking_ahead(LIMIT + 4);
	CHECK(!IN_CHILD());
	CHECK(now() - start >= 5 * DELAY);
}

static void *guess_in_thread(void *unused)
{
	guess();
	return unused;
}

static void leave_thread(int signal)
{
	pthread_exit((void *)(long)signal);
}

static void guess_with_threads(void)
{
	drop_rights();
	signal(SIGILL, leave_thread);
	for (int i = 0; i < 100; i++)
		in_thread(guess_in_thread, NULL);
}

TEST(guesser_that_changes_thread_is_stopped)
{
	u64 before = counter("auth_failures");

	need_sigill();
	prepare_to_survive(SHORT_DELAY_MS);
	CHECK(killed_by(IN_CHILD(guess_with_threads()), SIGKILL));
	CHECK(counter("auth_failures") == before + LIMIT);
}

static volatile int ticks;

/* The third ends the wait, as an administrator can. */
static void tick(int signal)
{
	if (signal == SIGALRM && ++ticks == 3)
		CHECK(write_text(SYSFS "failure_delay_ms", "0"));
}

static void *do_nothing(void *unused)
{
	return unused;
}

TEST(survivor_starts_threads_and_handles_signals_while_it_waits)
{
	struct itimerval often = { { 0, 50000 }, { 0, 50000 } };
	pid_t child;

	prepare_to_survive(LONG_DELAY_MS);
	forking_ahead(LIMIT);
	alarm(30);
	in_thread(do_nothing, NULL);

	signal(SIGALRM, tick);
	CHECK(!setitimer(ITIMER_REAL, &often, NULL));
	child = vfork();
	if (!child)
		_exit(0);
	CHECK(ticks >= 3 && !wait_for(child));
}

TEST(survivor_can_be_killed_while_it_waits)
{
	pid_t survivor;
	int status;

	need_root();
	survivor = fork();
	if (!survivor) {
		prepare_to_survive(LONG_DELAY_MS);
		forking_ahead(LIMIT);
		raise(SIGSTOP);
		_exit(IN_CHILD());
	}
	CHECK(waitpid(survivor, &status, WUNTRACED) == survivor && WIFSTOPPED(status));
	CHECK(!kill(survivor, SIGCONT));
	usleep(200000);
	alarm(30);
	CHECK(!kill(survivor, SIGKILL) && killed_by(wait_for(survivor), SIGKILL));
}
