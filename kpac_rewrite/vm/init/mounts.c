// SPDX-License-Identifier: MIT
/* The guest's root, and what is mounted in it. */
#include "init.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

int try_mount(const char *source, const char *path, const char *type, const char *options)
{
	char *parent = strdup(path);

	for (char *slash = parent; (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = 0;
		mkdir(parent, 0755);
	}
	free(parent);
	mkdir(path, 0755);
	return mount(source, path, type, 0, options);
}

void mount_at(const char *source, const char *path, const char *type, const char *options)
{
	check(try_mount(source, path, type, options), path);
}

/* A directory of our own, whatever the command or an image's init does to the mounts. */
int open_unseen(const char *type)
{
	int directory;

	mount_at(type, "/kpac-mount", type, NULL);
	directory = check(open("/kpac-mount", O_RDONLY | O_CLOEXEC), type);
	check(umount2("/kpac-mount", MNT_DETACH) || rmdir("/kpac-mount") ? -1 : 0, type);
	return directory;
}

static void enter_new(void)
{
	check(chdir("/new") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".") ? -1 : 0, "/");
	try_mount("devtmpfs", "/dev", "devtmpfs", NULL);
}

/* QEMU serves the root read-only. What the guest writes there stays in its memory. */
void enter_tree(void)
{
	mount_at("root", "/lower", "9p", NINE_P "cache=loose");
	mount_at("tmpfs", "/rw", "tmpfs", "size=90%");
	mkdir("/rw/upper", 0755);
	mkdir("/rw/work", 0755);
	mount_at("overlay", "/new", "overlay",
		 "lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work,redirect_dir=on");
	enter_new();
}

/* The same tree as a board would have it. Nothing that the guest writes there reaches the host. */
void enter_tree_on_disk(void)
{
	mount_at("devtmpfs", "/dev", "devtmpfs", NULL);
	mkdir("/new", 0755);
	check(mount("/dev/vda", "/new", "ext4", MS_NOATIME, NULL), "the root's disk");
	enter_new();
}

/* An absolute symlink, as /sbin/init often is, leads to the right place only in a chroot. */
static int new_has_init(const char *init)
{
	int old = open("/", O_RDONLY | O_CLOEXEC);
	int found = !check(chroot("/new"), "/new") && find_init(init);

	check(fchdir(old) || chroot(".") ? -1 : close(old), "/");
	return found;
}

/* The first file system with an init, of the devices that match a pattern. */
void enter_disk(const char *device, const char *init)
{
	glob_t devices = { 0 };

	mount_at("devtmpfs", "/dev", "devtmpfs", NULL);
	glob(device, 0, NULL, &devices);
	for (size_t i = 0; i < devices.gl_pathc; i++) {
		if (try_mount(devices.gl_pathv[i], "/new", "ext4", NULL) &&
		    mount(devices.gl_pathv[i], "/new", "squashfs", MS_RDONLY, NULL) &&
		    mount(devices.gl_pathv[i], "/new", "erofs", MS_RDONLY, NULL))
			continue;
		if (new_has_init(init)) {
			enter_new();
			return;
		}
		umount("/new");
	}
	errno = ENOENT;
	check(-1, "a file system with an init (name one with --append init=PATH)");
}

/* What a command expects of a root that no init of its own has set up. */
void furnish_root(void)
{
	mount_at("proc", "/proc", "proc", NULL);
	mount_at("sysfs", "/sys", "sysfs", NULL);
	mount_at("devpts", "/dev/pts", "devpts", "ptmxmode=666");
	mount_at("tmpfs", "/dev/shm", "tmpfs", NULL);
	if (rmdir("/tmp") && errno == ENOTEMPTY)	/* do not hide what the user put there */
		check(chmod("/tmp", 01777), "/tmp");
	else
		mount_at("tmpfs", "/tmp", "tmpfs", "size=90%");
	mount("cgroup2", "/sys/fs/cgroup", "cgroup2", 0, NULL);	/* if the kernel has it */
	check(symlink("/proc/self/fd", "/dev/fd"), "/dev/fd");
	check(symlink("fd/0", "/dev/stdin"), "/dev/stdin");
	check(symlink("fd/1", "/dev/stdout"), "/dev/stdout");
	check(symlink("fd/2", "/dev/stderr"), "/dev/stderr");
}
