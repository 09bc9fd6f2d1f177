// Prints whether Abseil's stack trace has the return address of an open function.
#include <absl/debugging/stacktrace.h>

#include <algorithm>
#include <cstdio>

__attribute__((noipa)) static bool finds(void *wanted)
{
	void *found[8];
	int count = absl::GetStackTrace(found, 8, 0);

	return std::count(found, found + count, wanted);
}

__attribute__((noipa)) static void outer()
{
	std::puts(finds(__builtin_return_address(0)) ? "found" : "lost");
	asm volatile("");
}

int main()
{
	outer();
}
