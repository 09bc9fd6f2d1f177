/* xattrs LABEL FILE: a line for each of its extended attributes. */
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>

int main(int argc, char **argv)
{
	char names[999], value[999];
	long end = llistxattr(argv[2], names, sizeof(names));

	for (char *name = names; name < names + end; name += strlen(name) + 1) {
		long size = lgetxattr(argv[2], name, value, sizeof(value));

		printf("%s %s %s", argv[1], argv[2], name);
		for (long i = 0; i < size; i++)
			printf(" %02x", value[i]);
		puts("");
	}
}
