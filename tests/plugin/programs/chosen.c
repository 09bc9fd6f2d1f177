/* Functions with a scope of their own. `chosen FUNCTION` overwrites that one's return address. */
#include <string.h>
#include <unistd.h>

#include "kpac_scope.h"

static void hijacked(void)
{
	_exit(66);
}

__attribute__((noinline)) static void use(void *data)
{
	__asm__ volatile("" : : "r"(data) : "memory");
}

/* A frame record holds the caller's x29, and then the return address. */
__attribute__((noinline)) static void overwrite_callers(void)
{
	void *volatile *volatile *record = __builtin_frame_address(0);

	use(0);
	record[0][1] = (void *)hijacked;
}

#define ATTACKED(data) { use(data); overwrite_callers(); use(0); }

/* These would be inlined, but for their attribute. */
KPAC_SCOPE(all) static void forced_in(void) ATTACKED(0)
KPAC_SCOPE(nil) static void forced_out(void) { char text[64]; ATTACKED(text) }

__attribute__((noinline)) static void plain(void) ATTACKED(0)
__attribute__((noinline)) static void buffer(void) { char text[64]; ATTACKED(text) }

int main(int argc, char **argv)
{
	if (argc < 2)
		return 0;
	if (!strcmp(argv[1], "forced_in"))
		forced_in();
	if (!strcmp(argv[1], "forced_out"))
		forced_out();
	if (!strcmp(argv[1], "plain"))
		plain();
	if (!strcmp(argv[1], "buffer"))
		buffer();
	return 2;
}
