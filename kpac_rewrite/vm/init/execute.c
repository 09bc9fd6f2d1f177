// SPDX-License-Identifier: MIT
/* Start a program, or say what is missing: Linux gives ENOENT for its loader too. */
#include "init.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int open_program(const char *name)
{
	char *directories = strdup(getenv("PATH") ?: "/bin:/usr/bin"), path[PATH_MAX];
	int fd = strchr(name, '/') ? open(name, O_RDONLY) : -1;

	while (fd < 0 && directories && !strchr(name, '/')) {
		snprintf(path, sizeof(path), "%s/%s", strsep(&directories, ":"), name);
		fd = open(path, O_RDONLY);
	}
	return fd;
}

/* Of a script or an ELF file, or NULL. */
static const char *interpreter_of(int fd)
{
	static char text[PATH_MAX];
	Elf64_Ehdr header;
	Elf64_Phdr segment;

	if (pread(fd, text, sizeof(text) - 1, 0) > 2 && !memcmp(text, "#!", 2))
		return strtok(text + 2, " \t\n");
	memcpy(&header, text, sizeof(header));
	for (int i = 0; i < header.e_phnum; i++)
		if (pread(fd, &segment, sizeof(segment), header.e_phoff + i * sizeof(segment)) > 0 &&
		    segment.p_type == PT_INTERP)
			return pread(fd, text, sizeof(text) - 1, segment.p_offset) > 0 ? text : NULL;
	return NULL;
}

void execute(char **argv)
{
	const char *interpreter;

	execvp(argv[0], argv);
	if (errno != ENOENT) {
		fprintf(stderr, "kpac-rewrite: %s: %m\n", argv[0]);
		_exit(126);
	}
	interpreter = interpreter_of(open_program(argv[0]));
	errno = ENOENT;
	if (!interpreter)
		fprintf(stderr, "kpac-rewrite: %s: %m; %s\n", argv[0],
			"the guest sees only its root, --share and the current directory");
	else
		fprintf(stderr, "kpac-rewrite: %s%s: %m; %s needs it, so give a root that has it\n",
			access(interpreter, F_OK) ? "" : "the loader of ", interpreter, argv[0]);
	_exit(127);
}
