/* Signed code that runs before any entry point: an IFUNC resolver or a constructor; or NEITHER. */
__attribute__((noinline)) static int one(void)
{
	static volatile int value = 1;

	return value;
}

#ifdef RESOLVER
static int (*resolve(void))(void)
{
	return one() ? one : 0;
}

static int chosen(void) __attribute__((ifunc("resolve")));
int (*volatile pointer)(void) = chosen;
#elif !defined(NEITHER)
static volatile int constructed;

__attribute__((constructor)) static void construct(void)
{
	constructed = one() + 1;
}
#endif

int main(void)
{
	return one() + 41;
}
