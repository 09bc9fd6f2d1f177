/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A test is a function that returns if all is well. Each runs in a new process
 * with a new key, and the harness puts back any setting that it changes. Output
 * is TAP.
 */
#ifndef HARNESS_H
#define HARNESS_H

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SYSFS		"/sys/kernel/kpac/"
#define TRACING		"/sys/kernel/tracing/"
#define ARRAY_SIZE(a)	(sizeof(a) / sizeof((a)[0]))
#define PAGE		((size_t)getpagesize())

typedef uint64_t u64;

void register_test(const char *name, void (*function)(void));

#define TEST(name)							\
	static void name(void);						\
	__attribute__((constructor)) static void register_##name(void)	\
	{								\
		register_test(#name, name);				\
	}								\
	static void name(void)

_Noreturn void fail_at(const char *file, int line, const char *what);
_Noreturn void skip(const char *why);

#define CHECK(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))

/* Run a statement in a child, and give its wait status. */
#define IN_CHILD(...)							\
({									\
	pid_t __child = fork();						\
									\
	if (!__child) {							\
		__VA_ARGS__;						\
		_exit(0);						\
	}								\
	wait_for(__child);						\
})

int wait_for(pid_t child);
bool killed_by(int status, int signal);
void in_thread(void *(*function)(void *), void *argument);
void pin_to(int cpu);
double now(void);

/* The result is valid until the next call; NULL if there is no such file. */
const char *read_text(const char *path);
bool write_text(const char *path, const char *text);
u64 read_number(const char *path);
u64 proc_kb(const char *path, const char *field);
const char *kernel_logged(const char *text);

u64 read_counter(const char *path);
#define counter(name)	read_counter(SYSFS "stats/" name)

/* These skip the test where they cannot be met. */
void need_root(void);
void need_disruption(void);
void need_patience(void);
void need_cpus(int count);
void need_tracing(void);
void need_swap(void);
void set(const char *setting, const char *value);

/* mappings.c */
struct range {
	char *start;
	size_t size;
};

struct range find_mapping(const char *name);
void check_sealed(struct range mapping, void *inside);
void check_out_of_reach(void *address);

#endif
