/* SPDX-License-Identifier: MIT */
/* The Verilated design, for C. Each transfer returns once the design is at rest again. */
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct design *design_new(void);
void design_reset(struct design *design);
void design_write(struct design *design, uint16_t address, uint64_t data, uint8_t strobes);
uint64_t design_read(struct design *design, uint16_t address);
bool design_interrupts(struct design *design);

#ifdef __cplusplus
}
#endif
