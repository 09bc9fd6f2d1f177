/* Overwrites the return address of the function that the argument names. */
#include <string.h>

#include "../../support/attacker.h"

#define VICTIM(name) \
	__attribute__((noipa)) int name(void) \
	{ \
		overwrite(attacked_record()); \
		return 0; \
	}

__attribute__((noipa)) static void overwrite(long *frame)
{
	frame[1] = 0x414141414140;
}

#ifdef LIBRARY
VICTIM(in_library)
#else
VICTIM(first)
VICTIM(second)

int in_library(void);

int main(int argc, char **argv)
{
	if (!strcmp(argv[1], "first"))
		return first() + 1;
	return (strcmp(argv[1], "second") ? in_library() : second()) + 1;
}
#endif
