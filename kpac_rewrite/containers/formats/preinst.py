"""Keeps a Debian package whose programs would exit 126 off a running stock kernel."""

from __future__ import annotations

import re
from collections.abc import Mapping

WRAPPED = "kpac-preinst"
"""What a preinst that is no shell script is renamed to. dpkg passes over names with a dot."""
NAMES = ("preinst", WRAPPED)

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
_ANY_CHECK = re.compile(re.escape(_CHECK.partition(b"\n")[0]) + rb"\n.*?\nesac\n", re.DOTALL)
_SIGNS = {"CONFIG_KPAC": b"kpac", "CONFIG_KPAC_SYSCALLS": b"kpac/bound_syscalls"}

_SHEBANG = b"#!/bin/sh\n"
_SHELL_SCRIPT = re.compile(rb"#![ \t]*\S*/(?:env[ \t]+)?(?:ba|da)?sh(?:[ \t][^\n]*)?\n")
_RUN_WRAPPED = b'exec "${0%%preinst}%s" "$@"\n' % WRAPPED.encode()


def check(option: str) -> bytes:
    return _CHECK % (_SIGNS[option], option.encode())


def original(files: Mapping[str, bytes]) -> bytes:
    """The preinst that these control files were made from. It is empty if there was none."""
    script, found = _ANY_CHECK.subn(b"", files.get("preinst", b""), 1)
    if found and script == _SHEBANG + _RUN_WRAPPED:
        return files.get(WRAPPED, b"")
    return b"" if found and script == _SHEBANG else script


def with_check(old: bytes, option: str | None) -> dict[str, bytes]:
    """The control files that stand for this preinst, with the check for an `option`, if any.

    A shell script gets the check inside, since debconf finds its templates by the script's name.
    """
    if option is None:
        return {"preinst": old} if old else {}
    if first := _SHELL_SCRIPT.match(old or _SHEBANG):
        return {"preinst": first[0] + check(option) + old[first.end() :]}
    return {"preinst": _SHEBANG + check(option) + _RUN_WRAPPED, WRAPPED: old}
