/* SPDX-License-Identifier: MIT */
#ifndef INIT_H
#define INIT_H

#define _GNU_SOURCE
#include <stddef.h>

#define NINE_P	"trans=virtio,version=9p2000.L,msize=512000,"

/* main.c */
int check(int result, const char *what);

/* mounts.c */
int try_mount(const char *source, const char *path, const char *type, const char *options);
void mount_at(const char *source, const char *path, const char *type, const char *options);
int open_unseen(const char *type);
void enter_tree(void);
void enter_tree_on_disk(void);
void enter_disk(const char *device, const char *init);
void furnish_root(void);

/* boot.c */
const char *find_init(const char *chosen);
void hand_over(const char *init, char **argv);
const char *wait_until_up(int proc, int leaves_initramfs);

/* deaths.c */
struct death {
	unsigned int status;
	char name[16], parent[16];
};

void record_deaths(void);
void freeze_deaths(void);
int next_death(int proc, struct death *death);

/* execute.c */
_Noreturn void execute(char **argv);

#endif
