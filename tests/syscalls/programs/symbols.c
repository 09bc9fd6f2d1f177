/* Prints the address of each of these kernel functions. */
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
	for (int index = 1; index < argc; index++) {
		FILE *file = fopen("/proc/kallsyms", "r");
		char address[32], name[512];

		while (fscanf(file, "%31s %*s %511s", address, name) == 2)
			if (!strcmp(name, argv[index]))
				puts(address);
		fclose(file);
	}
	return 0;
}
