/* Fails a check, and names the function `victim` as its site. As a library it does so when loaded. */
#include <stdint.h>

#include <asm/kpac_abi.h>

static void victim(void)
{
}

__attribute__((constructor)) static void fail(void)
{
	asm volatile("mov x14, %0; mov x16, x14; mov x17, sp; svc %1; eor x16, x16, 1 << 55; svc %2"
		     :
		     : "r"((uint64_t)KPAC_SITE_TAG << 48 | (uint64_t)victim),
		       "i"(KPAC_SVC_SIGN_CACHED), "i"(KPAC_SVC_AUTH_CACHED)
		     : "x14", "x16", "x17");
}

int main(void)
{
	return 0;
}
