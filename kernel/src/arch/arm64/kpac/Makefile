# SPDX-License-Identifier: GPL-2.0-only

# One object, so that boot parameters begin with "kpac.".
obj-y				+= kpac.o

kpac-y				:= arena.o backend.o budget.o cache_v1.o cache_v2.o failure.o \
				   header.o keypage.o process.o request.o routines.o site.o \
				   sysfs.o table.o
kpac-$(CONFIG_KPAC_QARMA)	+= qarma.o
kpac-$(CONFIG_KPAC_RCSC)	+= kpacd.o mailbox.o shadow.o
