// SPDX-License-Identifier: GPL-2.0-only
/*
 * The limit on failures under one key. Reaching it kills all that have the key,
 * so each test has this program run again, with a new key, to play a role.
 */
#include <setjmp.h>
#include <sys/prctl.h>

#include "client.h"

#define LIMIT		5
#define TEXT(number)	#number
#define SET_LIMIT(n)	set("failure_limit", TEXT(n))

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

static void recovering(int count)
{
	signal(SIGILL, recover);
	for (volatile int i = 0; i < count; i++) {
		if (!sigsetjmp(recovery, true))
			guess();
	}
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
	forking(count);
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
