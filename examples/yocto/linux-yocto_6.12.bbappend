# Goes in a layer's recipes-kernel/linux/. In files/ beside it, put the output of
# `kpac-rewrite kernel patch --linux 6.12` as kpac.patch, and CONFIG_KPAC=y as kpac.cfg. For another
# series that the patch has, change the version there, in this file's name and in the configuration.
# A recipe that does not inherit kernel-yocto needs the line in its defconfig instead.
FILESEXTRAPATHS:prepend := "${THISDIR}/files:"
SRC_URI += "file://kpac.patch file://kpac.cfg"
