/*
 * Walks the stack by its frame pointers, in several ways that do not strip. Each must find the
 * return addresses that the open functions noted. The other loops only look like that.
 */
#include <stdint.h>
#include <stdio.h>

#ifdef __clang__
#define APART __attribute__((noinline))
#else
#define APART __attribute__((noipa))
#endif
#define DEPTH 4

struct record {
	struct record *next;
	uintptr_t address;
};

static uintptr_t noted[DEPTH];

APART int walker_own(uintptr_t *found, int most)
{
	int count = 0;

	for (struct record *at = __builtin_frame_address(0); at && count < most; at = at->next)
		found[count++] = at->address;
	return count;
}

APART int walker_called(struct record *at, uintptr_t *found, int most)
{
	int count = 0;

	for (; at && count < most; at = at->next)
		found[count++] = at->address;
	return count;
}

APART struct record *step(struct record *at)
{
	return at->next > at ? at->next : NULL;
}

APART int walker_stepping(uintptr_t *found, int most)
{
	int count = 0;

	for (struct record *at = __builtin_frame_address(0); at && count < most; at = step(at))
		found[count++] = at->address;
	return count;
}

#ifdef __OPTIMIZE__
/* Nothing shows where its pointer comes from, but it checks each link. */
APART int walker_checking(struct record *at, uintptr_t *found, int most)
{
	int count = 0;

	while (count < most) {
		struct record *next = at->next;

		found[count++] = at->address;
		if (next <= at || (uintptr_t)next & 7)
			break;
		at = next;
	}
	return count;
}

int (*volatile checking)(struct record *, uintptr_t *, int) = walker_checking;
#else
#define checking walker_called
#endif

/* This one needs no help. */
APART int plain_stripping(uintptr_t *found, int most)
{
	int count = 0;

	for (struct record *at = __builtin_frame_address(0); at && count < most; at = at->next) {
		uintptr_t address = at->address;

		asm("mov x30, %0; hint #7; mov %0, x30" : "+r"(address) : : "x30");
		found[count++] = address;
	}
	return count;
}

APART int plain_list(struct record *at, uintptr_t *found, int most)
{
	int count = 0;

	for (; at && count < most; at = at->next)
		found[count++] = at->address;
	return count;
}

/* A free list in address order, whose second word is a size. */
APART int plain_heap_check(struct record *at, uintptr_t *sizes)
{
	for (struct record *next; (next = at->next); at = next) {
		*sizes++ = at->address;
		if (next <= at || (uintptr_t)next & 7 || (char *)at + at->address == (char *)next)
			return 0;
	}
	return 1;
}

/* A collector takes every word of the stack for a pointer to a list. */
APART uintptr_t plain_scan(struct record **end)
{
	uintptr_t sum = 0;

	for (struct record **word = __builtin_frame_address(0); word < end; word++)
		for (struct record *at = *word; at; at = at->next)
			sum += at->address;
	return sum;
}

/* With -fomit-frame-pointer, x29 may point to a variable: here to the head of a list. */
asm(".text\n"
    ".type plain_caller, %function\n"
    "plain_caller:\n"
    "	stp x29, x30, [sp, #-32]!\n"
    "	add x29, sp, #16\n"
    "	stp x0, xzr, [x29]\n"
    "	mov x0, x29\n"
    "	bl plain_list\n"
    "	ldp x29, x30, [sp], #32\n"
    "	ret\n"
    ".size plain_caller, . - plain_caller");

#ifdef DOUBTFUL
APART uintptr_t plain_two_up(void)
{
	return ((struct record *)__builtin_frame_address(0))->next->address;
}
#endif

/* How many of the noted addresses it has found. */
APART static int matches(const uintptr_t *found, int count)
{
	int total = 0;

	for (int i = 0; i < count; i++)
		for (int j = 0; j < DEPTH; j++)
			total += found[i] == noted[j] && (j == 0 || noted[j] != noted[j - 1]);
	return total;
}

APART static void walk(void)
{
	uintptr_t found[DEPTH + 2];
	struct record wide = {NULL, UINTPTR_MAX}, head = {&wide, UINTPTR_MAX};

	printf("%d", matches(found, walker_own(found, DEPTH + 2)));
	printf(" %d", matches(found, walker_stepping(found, DEPTH + 2)));
	printf(" %d", matches(found, walker_called(__builtin_frame_address(0), found, DEPTH + 1)));
	printf(" %d", matches(found, checking(__builtin_frame_address(0), found, DEPTH + 1)));
	plain_list(&head, found, 2);
	printf(" %lx\n", found[1]);
}

APART static void descend(int level)
{
	noted[level] = (uintptr_t)__builtin_return_address(0);
	if (level + 1 < DEPTH)
		descend(level + 1);
	else
		walk();
	asm volatile("");
}

int main(void)
{
	descend(0);
	return 0;
}
