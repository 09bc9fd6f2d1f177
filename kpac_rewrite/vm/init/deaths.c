// SPDX-License-Identifier: MIT
/* run --boot: how the image's processes have ended, from the kernel's accounting if it has that. */
#include "init.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/acct.h>
#include <unistd.h>

static int records = -1;

void record_deaths(void)
{
	int directory = open_unseen("tmpfs");

	records = openat(directory, "records", O_CREAT | O_RDONLY | O_CLOEXEC, 0600);
	check(fchdir(directory), "records");
	acct("records");
	check(chdir("/") || close(directory) ? -1 : 0, "/");
}

/* What the command starts or stops is its own affair, and systemd has been asked about its units. */
void freeze_deaths(void)
{
	acct(NULL);
	if (!access("/run/systemd/system", F_OK))
		records = -1;
}

/* A parent that has ended too has no name. */
int next_death(int proc, struct death *death)
{
	struct acct_v3 record;
	char path[32];
	int comm, size;

	do {
		if (read(records, &record, sizeof(record)) != sizeof(record))
			return 0;
	} while (!record.ac_exitcode || (record.ac_version & 0x7f) != 3);

	*death = (struct death){ record.ac_exitcode, "", "(init)" };
	memcpy(death->name, record.ac_comm, sizeof(death->name));
	if (record.ac_ppid == 1)
		return 1;

	memset(death->parent, 0, sizeof(death->parent));
	sprintf(path, "%u/comm", record.ac_ppid);
	comm = openat(proc, path, O_RDONLY);
	if ((size = read(comm, death->parent, sizeof(death->parent))) > 0)
		death->parent[size - 1] = 0;	/* the end of the line */
	close(comm);
	return 1;
}
