# SPDX-License-Identifier: GPL-2.0-only
#
# On a board:  make check
# Elsewhere:   make CROSS_COMPILE=aarch64-linux-gnu- O=out, and copy out/ to the board.
#
# The programs are static and unsigned, so every request is one that a test makes on purpose.

O ?= build
CC := $(CROSS_COMPILE)gcc
CFLAGS ?= -O2 -Wall -Wextra
override CFLAGS += -D_GNU_SOURCE -mbranch-protection=none -I../src/arch/arm64/include/uapi

TESTS := signing report limit transparency mailbox table older keypage secrecy sampling budget \
	 service suspend presence syscalls features
SHARED := $(addprefix $(O)/,harness.o client.o mappings.o registers.o)
HEADERS := harness.h client.h ../src/arch/arm64/include/uapi/asm/kpac_abi.h

.PHONY: all check clean
.SECONDARY:

all: $(addprefix $(O)/,$(TESTS))

check: all
	@status=0; for test in $(TESTS); do $(O)/$$test || status=1; done; exit $$status

clean:
	rm -f $(addprefix $(O)/,$(TESTS) $(TESTS:=.o)) $(SHARED)

$(addprefix $(O)/,$(TESTS)): %: %.o $(SHARED)
	$(CC) $(LDFLAGS) -static -pthread -o $@ $^

$(O)/%.o: %.c $(HEADERS) | $(O)
	$(CC) $(CFLAGS) -c -o $@ $<

$(O)/%.o: %.S $(HEADERS) | $(O)
	$(CC) $(CFLAGS) -c -o $@ $<

$(O):
	mkdir -p $@
