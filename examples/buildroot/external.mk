# An external tree for Buildroot. It patches whichever kernel the board's defconfig builds, and hardens
# the root file system. The defconfig stays as it is, with its own patches, hashes and scripts:
#
#   make BR2_EXTERNAL=/path/to/this/directory raspberrypi4_64_defconfig
#   make
#
# The build stops if the patch does not fit that kernel. The files grow by about a seventh, which
# BR2_TARGET_ROOTFS_EXT2_SIZE must allow for. post-fakeroot.sh has the options.

KPAC_REWRITE ?= kpac-rewrite
export KPAC_REWRITE

define KPAC_PATCH_LINUX
	$(KPAC_REWRITE) kernel patch --apply $(@D)
endef
LINUX_POST_PATCH_HOOKS += KPAC_PATCH_LINUX
PACKAGES_LINUX_CONFIG_FIXUPS += $(call KCONFIG_ENABLE_OPT,CONFIG_KPAC)$(sep)

BR2_ROOTFS_POST_FAKEROOT_SCRIPT := \
	$(call qstrip,$(BR2_ROOTFS_POST_FAKEROOT_SCRIPT)) $(BR2_EXTERNAL_KPAC_PATH)/post-fakeroot.sh
