/* The kernel's own QARMA, for the host. */
#include <stdbool.h>
#include <stdint.h>

#define __ARM64_KPAC_BACKEND_H	/* Its header needs a kernel tree. These are all that it gives. */
typedef uint64_t u64;
#define rol64(x, n)	((x) << (n) | (x) >> (64 - (n)))
#define ror64(x, n)	rol64(x, 64 - (n))

#include "qarma.c"
