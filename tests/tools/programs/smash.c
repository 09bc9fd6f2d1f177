/* Overwrites a return address in a function that returns or, with an argument, calls on. */
#include "../../support/attacker.h"

#define FRAME __attribute__((noipa))

FRAME static void overwrite(long *frame)
{
	frame[1] = 0x414141414140;
}

FRAME static int next(void)
{
	return 0;
}

FRAME static int returns(void)
{
	overwrite(attacked_record());
	return 0;
}

FRAME static int calls_on(void)
{
	overwrite(attacked_record());
	return next();
}

int main(int argc, char **argv)
{
	return (argc > 1 ? calls_on() : returns()) + 1;
}
