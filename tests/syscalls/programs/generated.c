/* Runs each generated function down each of its paths, and prints a digit for what it returned. */
#include <stdio.h>
#include <unistd.h>

extern long (*const functions[])(long number, long choices);

int main(void)
{
	if (setgid(3) || setuid(4))
		return 1;
	for (int index = 0; functions[index]; index++) {
		for (long choices = 0; choices < 16; choices++) {
			long result = functions[index](172 + choices % 3, choices);

			putchar(result == getpid() ? 'p' : result == getppid() ? 'q' : '0' + result % 10);
		}
		putchar('\n');
	}
	return 0;
}
