#!/bin/sh
# Harden Buildroot's root file system, and fail the build when protection drops. external.mk has it
# run.
#
# This hook runs after stripping and after owners, setuid bits and capabilities are set, on the
# copy of the target directory that becomes the image. kpac-rewrite keeps all of those.
#
# KPAC_REWRITE     the command, if it is not on PATH
# KPAC_FAIL_UNDER  the least share of functions to accept, in percent
# KPAC_FLAGS       more options. The default also protects what is built without PAC, as a prebuilt
#                  toolchain's libc is.
# kpac-policy.toml beside this script, if there is one, takes the place of those two defaults.
# kpac-baseline.json beside this script, if there is one, is the report that no file may fall below.
set -eu

root=$1
baseline=$(dirname "$0")/kpac-baseline.json
policy=$(dirname "$0")/kpac-policy.toml

if grep -qx BR2_LINUX_KERNEL=y "$BR2_CONFIG" && ! grep -qsx CONFIG_KPAC=y "$BUILD_DIR"/linux-*/.config
then
	echo "$0: the kernel was built without CONFIG_KPAC; see external.mk" >&2
	exit 1
fi

if [ -f "$policy" ]; then
	set -f -- --policy "$policy" ${KPAC_FAIL_UNDER:+--fail-under-functions "$KPAC_FAIL_UNDER"}
else
	set -f -- --fail-under-functions "${KPAC_FAIL_UNDER:-95}"
	KPAC_FLAGS=${KPAC_FLAGS---add-signing}
fi
if [ -f "$baseline" ]; then
	set -- "$@" --baseline "$baseline"
fi

exec "${KPAC_REWRITE:-kpac-rewrite}" harden "$root" --in-place "$@" ${KPAC_FLAGS-} \
	--report "$BINARIES_DIR/kpac-report.json" \
	--report "$BINARIES_DIR/kpac-report.html"
