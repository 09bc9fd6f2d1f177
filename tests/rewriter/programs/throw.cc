// An exception through signed frames that have destructors to run.
// With an argument, it overwrites a return address.
#include <cstdio>
#include <stdexcept>

#include "../../support/attacker.h"

#ifdef BSS
char big[BSS];
#endif

struct Announce {
	int depth;
	~Announce() { std::printf("%d ", depth); }
};

__attribute__((noinline)) static void descend(int depth)
{
	Announce announce{depth};

	if (depth == 0)
		throw std::runtime_error("done");
	if (depth > 0)
		descend(depth - 1);
}

static void (*volatile stray_write)(long *) = [](long *frame) { frame[1] += 4; };

__attribute__((noinline)) static void corrupt()
{
	stray_write(attacked_record());
	Announce announce{-1};
	std::fflush(stdout);
}

int main(int argc, char **)
{
	if (argc > 1)
		corrupt();
	try {
		descend(3);
	} catch (const std::exception &error) {
		std::puts(error.what());
	}
}
