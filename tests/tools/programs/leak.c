/* LeakSanitizer excuses this leak only if it finds the name two frames above malloc. */
#include <stdlib.h>

static void *volatile last;

const char *__lsan_default_suppressions(void)
{
	return "leak:excused\n";
}

__attribute__((noipa)) static void allocate(void)
{
	last = malloc(40);
}

__attribute__((noipa)) void excused(void)
{
	for (int i = 0; i < 5; i++)
		allocate();
	last = NULL;
}

int main(void)
{
	excused();
	return 0;
}
