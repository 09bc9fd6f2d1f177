// Throws from a signal handler, through a bound system call.
#include <csignal>
#include <cstdio>
#include <sys/syscall.h>
#include <unistd.h>

struct Guard {
	~Guard() { std::puts("unwound"); }
};

static void on_alarm(int)
{
	throw 7;
}

[[gnu::noinline]] static void wait_in_a_frame()
{
	volatile char room[300];
	register long x0 asm("x0") = 0, x1 asm("x1") = 0, x2 asm("x2") = 0, x3 asm("x3") = 0;

	room[0] = 0;
	asm volatile("mov x8, %4; svc #0; adrp x8, ."
		     : "+r"(x0) : "r"(x1), "r"(x2), "r"(x3), "i"(SYS_ppoll) : "x8", "x19", "memory");
	room[1] = room[0];
}

int main()
{
	void (*volatile wait)() = wait_in_a_frame;

	std::signal(SIGALRM, on_alarm);
	alarm(1);
	try {
		Guard guard;
		wait();
	} catch (int thrown) {
		std::printf("caught %d\n", thrown);
	}
}
