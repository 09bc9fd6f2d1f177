# Harden an image's root file system, and fail do_rootfs when protection drops.
#
# Copy this and kpac-kernel.bbclass into a layer's classes/ directory, and add to the distribution's
# or local configuration:
#   IMAGE_CLASSES += "kpac-rewrite"
#   KERNEL_CLASSES:append = " kpac-kernel"
#   KPAC_REWRITE = "/opt/kpac-rewrite/bin/kpac-rewrite"
#
# The packages themselves stay as they are. Their post-install steps run target programs under
# qemu-user, where a hardened program exits 126, so hardening has to wait until those are done.

# BitBake hides the host's PATH: give an absolute path, or add kpac-rewrite to HOSTTOOLS.
KPAC_REWRITE ?= "kpac-rewrite"
KPAC_MODE ?= "cached"
# The least share of functions to accept, in percent.
KPAC_FAIL_UNDER ?= "95"
# Add such as --on-stock-kernel run, --exclude GLOB or --baseline REPORT.json.
KPAC_EXTRA_ARGS ?= "--add-signing"
# The absolute path of a policy file, which then takes the place of the three settings above.
KPAC_POLICY ?= ""
KPAC_REPORT ?= "${IMGDEPLOYDIR}/${IMAGE_LINK_NAME}.kpac"

kpac_rewrite_rootfs() {
	if [ -n "${KPAC_POLICY}" ]; then
		set -- --policy "${KPAC_POLICY}"
	else
		set -- --mode "${KPAC_MODE}" --fail-under-functions "${KPAC_FAIL_UNDER}" ${KPAC_EXTRA_ARGS}
	fi
	"${KPAC_REWRITE}" "${IMAGE_ROOTFS}" --in-place "$@" \
		--report "${KPAC_REPORT}.json" --report "${KPAC_REPORT}.html"
}

# An edit to the policy makes the image anew.
do_rootfs[file-checksums] += "${@d.getVar('KPAC_POLICY') and d.getVar('KPAC_POLICY') + ':True'}"

# Kirkstone needs the semicolon. Later releases take each word for a dependency of do_rootfs, so
# without the space they would not run it again when a KPAC_ variable changes.
ROOTFS_POSTPROCESS_COMMAND:append:aarch64 = " kpac_rewrite_rootfs ; "
