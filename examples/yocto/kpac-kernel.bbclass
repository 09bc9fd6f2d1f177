# Patch whichever kernel the machine builds, and switch KPAC on. The build stops if the patch does
# not fit. kpac-rewrite.bbclass has the settings.

KPAC_REWRITE ?= "kpac-rewrite"

kpac_patch_kernel() {
	"${KPAC_REWRITE}" kernel patch --apply "${S}"
}
do_patch[postfuncs] += "${@'kpac_patch_kernel' if d.getVar('TARGET_ARCH') == 'aarch64' else ''}"

do_configure:append:aarch64() {
	"${S}/scripts/config" --file "${B}/.config" --enable KPAC
	${KERNEL_CONFIG_COMMAND}
	grep -qx CONFIG_KPAC=y "${B}/.config" || bbfatal "this configuration does not take CONFIG_KPAC"
}
