/* Gives up root, and says who it then is. */
#include <stdio.h>
#include <unistd.h>

int main(void)
{
	int ignored = setuid(65534);

	(void)ignored;
	printf("went on as %d\n", getuid());
	return 0;
}
