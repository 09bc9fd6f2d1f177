/*
 * A seccomp filter allows getppid only from the section "gate", as a sandbox allows only the C
 * library's code. Each function there has another kind of word after its svc.
 */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FUNCTION(name, where, before, after)						\
	__attribute__((noipa, section(where))) static long name(long one)		\
	{										\
		register long x0 asm("x0") = one;					\
											\
		asm volatile("mov x8, %1;" before "; svc #0;" after			\
			     : "+r"(x0) : "i"(SYS_getppid) : "x8", "x9", "x30", "cc");	\
		return x0;								\
	}

__attribute__((used, noipa)) void nothing(void) {}

FUNCTION(plain, "gate", "", "cmn x0, #4095")
FUNCTION(tested, "gate", "", "tbz x0, #63, 1f; nop; 1:")
FUNCTION(jumping, "gate", "", "b 1f; nop; 1:")
FUNCTION(calling, "gate", "", "bl nothing")
FUNCTION(paged, "gate", "", "adrp x9, nothing")
FUNCTION(relative, "gate", "", "adr x9, nothing")
FUNCTION(joined, "gate", "cbz x0, 1f", "1: cmn x0, #4095")
FUNCTION(chosen, "gate", "cbnz x0, 1f; mov x8, #172; 1:", "cmn x0, #4095")
FUNCTION(outside, ".text", "", "cmn x0, #4095")

#define SHOW(name) printf(#name " %s\n", name(1) == parent ? "allowed" : "refused")

extern char __start_gate[], __stop_gate[];

int main(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 4),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, instruction_pointer)),
		BPF_STMT(BPF_ALU | BPF_SUB | BPF_K, (unsigned long)__start_gate),
		BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, __stop_gate - __start_gate, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { sizeof(rules) / sizeof(*rules), rules };
	long parent = getppid();

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		return 1;
	SHOW(plain);
	SHOW(tested);
	SHOW(jumping);
	SHOW(calling);
	SHOW(paged);
	SHOW(relative);
	SHOW(joined);
	SHOW(chosen);
	SHOW(outside);
	return 0;
}
