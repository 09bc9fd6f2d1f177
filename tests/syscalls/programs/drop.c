/* Gives up root through the function DROP, and says who it then is. */
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((noipa)) static long any_call(long number, long argument)
{
	register long x0 asm("x0") = argument, x8 asm("x8") = number;

	asm volatile("svc #0" : "+r"(x0) : "r"(x8) : "memory");
	return x0;
}

#define by_caller(uid)	any_call(SYS_setuid, uid)
#define by_syscall(uid)	syscall(number, uid)

volatile long number = SYS_setuid;

int main(void)
{
	int ignored = DROP(65534);

	(void)ignored;
	printf("went on as %d\n", getuid());
	return 0;
}
