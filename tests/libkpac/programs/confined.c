/*
 * `confined HOW LIBRARY` confines itself, loads a library that host.c has made, and starts a thread.
 * It prints what went wrong, if anything, and then has the library attack itself.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field)	BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define RETURN(action)	BPF_STMT(BPF_RET | BPF_K, action)
#define ALLOW_IF(value)	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1), RETURN(SECCOMP_RET_ALLOW)
#define ONLY_IF(value)	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 1, 0), RETURN(SECCOMP_RET_ALLOW)
#define LOADERS_FLAGS	(MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_DENYWRITE)

/* What dlopen needs in glibc or musl, and what this program does to end. */
static struct sock_filter only_dlopen[] = {
	LOAD(nr),
	ALLOW_IF(SYS_openat), ALLOW_IF(SYS_read), ALLOW_IF(SYS_close), ALLOW_IF(SYS_fcntl),
	ALLOW_IF(SYS_fstat), ALLOW_IF(SYS_newfstatat), ALLOW_IF(SYS_getcwd), ALLOW_IF(SYS_brk),
	ALLOW_IF(SYS_mprotect), ALLOW_IF(SYS_munmap), ALLOW_IF(SYS_rt_sigprocmask),
	ALLOW_IF(SYS_getrandom), ALLOW_IF(SYS_exit_group),
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mmap, 0, 3),
	LOAD(args[3]),
	BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, ~LOADERS_FLAGS, 1, 0),
	RETURN(SECCOMP_RET_ALLOW),
	RETURN(SECCOMP_RET_KILL_PROCESS),
};

/* Only single pages may become executable. To libkpac, the policy changes after its trial. */
static struct sock_filter fickle[] = {
	LOAD(nr), ONLY_IF(SYS_mprotect),
	LOAD(args[2]), ONLY_IF(PROT_READ | PROT_EXEC),
	LOAD(args[1]), ALLOW_IF(4096),
	RETURN(SECCOMP_RET_ERRNO | EPERM),
};

static void check(int failed, const char *what)
{
	if (failed) {
		printf("%s failed\n", what);
		exit(1);
	}
}

static void install(struct sock_filter *rules, size_t size)
{
	struct sock_fprog filter = { size / sizeof(*rules), rules };

	check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs");
	check(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "seccomp");
}

static long mapped_kib(void)
{
	char text[4096] = "";
	int file = open("/proc/self/status", O_RDONLY);

	check(read(file, text, sizeof(text) - 1) < 0 || close(file), "read");
	return atol(strstr(text, "VmSize:") + strlen("VmSize:"));
}

static void limit(int resource, long kib)
{
	check(setrlimit(resource, &(struct rlimit){ kib << 10, kib << 10 }), "setrlimit");
}

static void *nothing(void *unused)
{
	return unused;
}

int main(int argc, char **argv)
{
	int (*in_plugin)(int attacks);
	void *library;

#define IS(name) !strcmp(argv[1], name)
	setvbuf(stdout, NULL, _IONBF, 0);
	if (IS("size"))
		return printf("%ld\n", mapped_kib()) < 0;
	if (IS("filtered"))
		install(only_dlopen, sizeof(only_dlopen));
	if (IS("fickle"))
		install(fickle, sizeof(fickle));
	if (IS("addresses"))
		limit(RLIMIT_AS, mapped_kib() + 3072);
	if (IS("locked")) {
		limit(RLIMIT_MEMLOCK, 4096);
		check(setuid(65534), "setuid");
		check(mlockall(MCL_CURRENT | MCL_FUTURE), "mlockall");
	}
	check(!(library = dlopen(argv[2], RTLD_NOW)), "dlopen");
	if (IS("locked")) {
		pthread_attr_t attributes;
		pthread_t thread;

		pthread_attr_init(&attributes);
		pthread_attr_setstacksize(&attributes, 512 << 10);
		check(pthread_create(&thread, &attributes, nothing, NULL), "pthread_create");
		pthread_join(thread, NULL);
	}
	in_plugin = dlsym(library, "in_plugin");
	return in_plugin(0) + in_plugin(1);
}
