/* Links Go's build of BoringCrypto, whose constructor aborts if the module has changed. */
#include <stdio.h>

int _goboringcrypto_FIPS_mode(void);

int main(void)
{
	return printf("%d\n", _goboringcrypto_FIPS_mode()) < 0;
}
