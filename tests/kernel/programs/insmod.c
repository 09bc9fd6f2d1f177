/* Load the module argv[1]. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc == 2 && !syscall(SYS_finit_module, open(argv[1], O_RDONLY), "", 0))
		return 0;
	perror("insmod");
	return 1;
}
