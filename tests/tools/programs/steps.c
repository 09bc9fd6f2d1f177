/*
 * Walks the stack from a signal at each instruction of some calls, stubs included. Prints every
 * place from which the walk does not find main with its own frame, and then how many it tried.
 *
 * With an argument it tries only the stubs, and not just after SP has changed. LLVM's libunwind 19
 * takes the rules of the instruction before, so there it fails in any compiler's code.
 */
#include <elf.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#define FRAME __attribute__((noipa))

typedef void action(void);
typedef void caller(action *);
caller cfa_in_x0, cfa_in_x8, cfa_in_x14, cfa_in_x15, cfa_in_x16, cfa_in_x17, kept_in_x17,
	cfa_by_expression, signs_in_a_frame, sets_state;

extern char __executable_start[], etext[];
static volatile int stepping, only_stubs, walks;
static uintptr_t back_in_main, cfa_below_main;

static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *found)
{
	if (_Unwind_GetIP(context) != back_in_main)
		return _URC_NO_REASON;
	*(int *)found = _Unwind_GetCFA(context) == cfa_below_main;
	return _URC_END_OF_STACK;
}

static int moves_sp(uint32_t word)
{
	return (word & 0xfe8003e0) == 0xa88003e0 ||	/* ldp or stp on SP, with write-back */
	       (word & 0xffa007e0) == 0xf80007e0;	/* ldr or str likewise */
}

static void walk(int signal, siginfo_t *info, void *context)
{
	char *pc = (char *)((ucontext_t *)context)->uc_mcontext.pc;
	int found = 0;

	if (back_in_main && (!only_stubs || (pc >= etext && !moves_sp(((uint32_t *)pc)[-1])))) {
		_Unwind_Backtrace(visit, &found);
		walks++;
		if (!found)
			printf("lost at %#tx\n", pc - __executable_start);
	}
	if (stepping)
		raise(SIGUSR2);	/* Blocked until we are back at the interrupted instruction. */
}

FRAME static void leaf(void)
{
}

FRAME static void ends_in_a_tail_call(void)
{
	leaf();
	leaf();
}

#ifdef UNSIGNED
/* Added signing has other stubs where the frame is there already, or is large. */
#define WITH_BUFFER(name, size) \
	FRAME __attribute__((optimize("stack-protector-all"))) static void name(action *call) \
	{ \
		volatile char buffer[size]; \
		call(); \
		buffer[0] = 0; \
	}

WITH_BUFFER(in_a_frame, 16)
WITH_BUFFER(in_a_large_frame, 5000)

FRAME static void nothing_spare(action *call)
{
	asm volatile("cmp x16, x17");
	call();
	asm volatile("");
}
#endif

FRAME static void calls(void)
{
	static caller *const callers[] = {
		cfa_in_x0, cfa_in_x8, cfa_in_x14, cfa_in_x15, cfa_in_x16, cfa_in_x17, kept_in_x17,
		cfa_by_expression, signs_in_a_frame, sets_state,
#ifdef UNSIGNED
		in_a_frame, in_a_large_frame, nothing_spare,
#endif
	};
	int first = only_stubs;	/* LLVM's libunwind aborts on any CFA in x0. */

	cfa_below_main = (uintptr_t)__builtin_dwarf_cfa();
	back_in_main = (uintptr_t)__builtin_return_address(0);
	stepping = 1;
	asm volatile("brk #0" ::: "memory");
	/* Each request misses the cache once, and then hits. */
	for (unsigned int i = 2 * first; i < 2 * sizeof(callers) / sizeof(*callers); i++)
		callers[i / 2](i / 2 == 1 ? ends_in_a_tail_call : leaf);
	stepping = 0;
	back_in_main = 0;
}

static int step_through(pid_t child)
{
	struct user_regs_struct registers;
	struct iovec set = { &registers, sizeof(registers) };
	int status;

	waitpid(child, &status, 0);
	ptrace(PTRACE_GETREGSET, child, NT_PRSTATUS, &set);
	registers.pc += 4;	/* Over the brk. */
	ptrace(PTRACE_SETREGSET, child, NT_PRSTATUS, &set);
	while (WIFSTOPPED(status)) {
		int signal = WSTOPSIG(status);

		if (signal == SIGUSR2)
			ptrace(PTRACE_SINGLESTEP, child, 0, 0);
		else
			ptrace(PTRACE_CONT, child, 0, signal == SIGTRAP ? SIGUSR1 : signal);
		waitpid(child, &status, 0);
	}
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int main(int argc, char **argv)
{
	struct sigaction action = { .sa_sigaction = walk, .sa_flags = SA_SIGINFO };
	pid_t child = fork();

	if (child)
		return step_through(child);
	setvbuf(stdout, NULL, _IONBF, 0);
	only_stubs = argc > 1;
	sigaddset(&action.sa_mask, SIGUSR2);
	sigaction(SIGUSR1, &action, NULL);
	ptrace(PTRACE_TRACEME, 0, 0, 0);
	calls();
	printf("%d walks\n", walks);
	return 0;
}
