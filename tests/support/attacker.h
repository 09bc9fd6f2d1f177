/*
 * The function's frame record, as an attacker knows it: by no means that the code shows.
 * A function that is seen to hand its frame on gets no added signing.
 */
#define attacked_record() ({ \
	long *record_; \
	__asm__("eor %0, %0, xzr" : "=r"(record_) : "0"(__builtin_frame_address(0))); \
	record_; \
})
