/*
 * Hands frames on in two ways: a function shows its frame record to a callee, and two coroutines
 * take turns through a switch whose halves are separate routines. With TAIL, the half that saves
 * never returns by itself. With SIGNED, both halves use the CPU's signing.
 */
#include <stdio.h>

struct record {
	struct record *previous;
	char *return_address;
};

extern char __executable_start[], etext[];

__attribute__((noinline)) int returns_into_the_program(struct record *record)
{
	return record->return_address >= __executable_start && record->return_address < etext;
}

__attribute__((noinline)) void shows_its_record(void)
{
	puts(returns_into_the_program(__builtin_frame_address(0)) ? "found" : "lost");
	fflush(stdout);
}

#ifdef SIGNED
#define SIGN "paciasp\n"
#define CHECK "autiasp\n"
#else
#define SIGN
#define CHECK
#endif
#define PAIRS(op) op " x19, x20, [sp]\n" op " x21, x22, [sp, #16]\n" op " x23, x24, [sp, #32]\n" \
	op " x25, x26, [sp, #48]\n" op " x27, x28, [sp, #64]\n" op " x29, x30, [sp, #80]\n"
#define LEAVE PAIRS("ldp") "add sp, sp, #96\n" CHECK "ret\n"
#ifdef TAIL
#define SCHEDULE "b take_turns\n"
#else
#define SCHEDULE "bl take_turns\n" LEAVE
#endif
#define ROUTINE(name, body) \
	__asm__(".text\n.global " #name "\n.type " #name ", %function\n" #name ":\n" body \
		".size " #name ", . - " #name)

ROUTINE(suspend, SIGN "sub sp, sp, #96\n" PAIRS("stp") "mov x0, sp\n" SCHEDULE);
ROUTINE(resume, "mov sp, x0\n" LEAVE);
void suspend(void), resume(void *frame);

static _Alignas(16) void *stack[8192];
static void *waiting = &stack[8192 - 12];

void take_turns(void *frame)
{
	void *next = waiting;

	waiting = frame;
	if (next)
		resume(next);
}

__attribute__((noinline)) void coroutine(void)
{
	for (;;) {
		puts("ping");
		suspend();
	}
}

int main(void)
{
	shows_its_record();
	stack[8192 - 1] = coroutine;
	for (int turn = 0; turn < 2; turn++) {
		suspend();
		puts("pong");
	}
}
