"""Keeps a Debian package whose programs would exit 126 off a running stock kernel."""

from __future__ import annotations

import re

WRAPPED = "kpac-preinst"
"""What a preinst that is no shell script is renamed to. dpkg passes over names with a dot."""

# Without a sure sign of the running system it lets the package in. A chroot has another root than
# init, and a container, such as an image is built in, does not see the kernel's threads.
_CHECK = b"""\
# kpac-rewrite: refuse a running kernel on which this package's programs cannot start.
case "${1-}" in install | upgrade)
	if [ -z "${KPAC_FORCE_INSTALL-}${DPKG_ROOT-}" ] && [ /proc/1/root -ef / ] &&
		(read -r name </proc/2/comm && [ "$name" = kthreadd ]) 2>/dev/null &&
		[ -d /sys/kernel ] && [ ! -e /sys/kernel/%s ]; then
		echo "kpac: ${DPKG_MAINTSCRIPT_PACKAGE-} is hardened, and cannot run on this" \\
			"kernel; boot one with %s, harden with --on-stock-kernel run," \\
			"or set KPAC_FORCE_INSTALL=1" >&2
		exit 1
	fi
esac
"""
_SIGNS = {"CONFIG_KPAC": b"kpac", "CONFIG_KPAC_SYSCALLS": b"kpac/bound_syscalls"}

_SHEBANG = b"#!/bin/sh\n"
_SHELL_SCRIPT = re.compile(rb"#![ \t]*\S*/(?:env[ \t]+)?(?:ba|da)?sh(?:[ \t][^\n]*)?\n")
_RUN_WRAPPED = b'exec "${0%%preinst}%s" "$@"\n' % WRAPPED.encode()


def check(option: str) -> bytes:
    return _CHECK % (_SIGNS[option], option.encode())


def with_check(old: bytes, option: str) -> dict[str, bytes]:
    """The control files that replace this preinst, which is empty if there is none.

    A shell script gets the check inside, since debconf finds its templates by the script's name.
    """
    if _CHECK.partition(b"\n")[0] in old:
        return {}
    if first := _SHELL_SCRIPT.match(old or _SHEBANG):
        return {"preinst": first[0] + check(option) + old[first.end() :]}
    return {"preinst": _SHEBANG + check(option) + _RUN_WRAPPED, WRAPPED: old}
