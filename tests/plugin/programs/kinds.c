/* Each function's name begins with the narrowest scope that takes it in. Also valid as C++. */
#ifdef __cplusplus
extern "C" {
#endif

struct big {
	long a, b, c;
};

void use(void *);
int next(void);
struct big make(void);

static inline __attribute__((always_inline)) void with_a_buffer(void)
{
	char text[64];

	use(text);
}

void char_array(void) { char text[8]; use(text); }
void char_matrix(void) { unsigned char text[4][4]; use(text); }
void char_in_a_struct(void) { struct { int n; union { char text[16]; } u; } s; use(&s); }
void char_variable(int n) { int numbers[n]; use(numbers); }
void char_alloca(int n) { use(__builtin_alloca(n)); }
void char_inlined(void) { with_a_buffer(); }
void array_short(void) { char text[7]; use(text); }
void array_numbers(void) { int numbers[8]; use(numbers); }
void strong_local(void) { int n; use(&n); }
void strong_parameter(int n) { use(&n); }
void strong_result(void) { make(); next(); }
int all_plain(void) { return next() + 1; }
int all_static(void) { static char text[64]; use(text); return next() + 1; }

#ifdef __cplusplus
}
#endif
