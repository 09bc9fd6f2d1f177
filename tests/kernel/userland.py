"""Hardened programs for the guest: the stress test, and Debian's bash, libc and loader."""

import functools
import json
import tempfile
from pathlib import Path

from kpac_rewrite import Mode, Options, harden
from tests.kernel.boot import boot
from tests.support import debian
from tests.support.release import FIRST, SECOND, harden_with_release
from tests.support.tools import REPOSITORY, cross_compile

_SOURCE = REPOSITORY / "kernel/board-check"
_WORK = {
    "plain": None,
    "svc": Options(Mode.SVC),
    "rcsc": Options(Mode.RCSC),
    "rcsc_race_free": Options(Mode.RCSC, race_free=True),
    "cached": Options(Mode.CACHED),
    "pacpl": Options(Mode.PACPL),
}
_OLDER = {"cached_v1": FIRST, "cached_v2": SECOND}
"""By the releases that were for those versions of the kernel's ABI."""
_WORK |= dict.fromkeys(_OLDER)


def _hardened(data, options):
    return bytes(harden(data, options).data) if options else data


@functools.cache
def shell(mode=None):
    """bash and what it needs, hardened in `mode` if there is one."""
    root = debian.shell_root()
    libraries = ("ld-linux-aarch64.so.1", "libc.so.6", "libtinfo.so.6")
    paths = [root / "usr/bin/bash", *(root / "usr/lib/aarch64-linux-gnu" / n for n in libraries)]
    options = mode and Options(mode)
    return {path.name: _hardened(path.read_bytes(), options) for path in paths}


@functools.cache
def _stress_program():
    """The program, and its work as one library for each way of hardening it."""
    libraries = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in _WORK.items():
            path = Path(scratch, f"libwork_{name}.so")
            cross_compile(_SOURCE / "work.c", path, "-shared", "-fPIC", f"-DWORK=work_{name}")
            if commit := _OLDER.get(name):
                harden_with_release(path, f"{path}.old", "--mode=cached", commit=commit).replace(
                    path
                )
            libraries[path.name] = _hardened(path.read_bytes(), options)
        flags = ["-pthread", f"-L{scratch}", *(f"-lwork_{name}" for name in _WORK)]
        program = cross_compile(_SOURCE / "stress.c", Path(scratch, "stress"), *flags)
        return program.read_bytes(), libraries


def run_stress(mode, requests, rounds, **machine):
    """Run stress.c with a hardened libc, and check that all went well."""
    base = Mode.CACHED if mode == "mixed" else Mode(mode)
    program, libraries = _stress_program()
    files = shell(base) | libraries | {"stress": _hardened(program, Options(base))}
    results, _ = boot(files, {mode: ["/stress", mode, requests, rounds]}, **machine)
    assert results[mode].status == 0, results[mode].text
    counts = json.loads(results[mode].text) | results[mode].stats
    print(counts)

    assert counts["auth_failures"] == 0
    assert counts["cache_bytes"] == 0
    # The work really was hardened in the way that was meant.
    if mode in ("svc", "rcsc"):
        assert counts["svc_ops"] + counts["rcsc_ops"] >= requests
    elif mode != "pacpl":
        assert counts["cache_evictions"] > 0 and counts["cache_reclaims"] > 0
        assert (counts["log_entries"] > 0) == ("key_page=0" not in machine.get("append", ""))
    if mode in ("rcsc", "mixed") and "hotplugs" in counts:
        assert counts["rcsc_ops"] + counts["rcsc_timeouts"] > 0
    return counts
