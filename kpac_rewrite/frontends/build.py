"""Compiles libkpac, the GCC plugin and board-check with the user's own compilers."""

from __future__ import annotations

import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..api import harden
from ..elf.image import Image
from ..errors import KpacError
from ..options import Mode, Options
from ..vm.host import require_tools, shipped
from .stub_header import templates_header

_LIBKPAC_FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden", "-ffreestanding"),
    # It runs before the C library is ready, and must call nothing of it unasked.
    *("-fno-stack-protector", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"),
    # What it takes from hook.S and libgcc has no mark for BTI, and is only ever called directly.
    *("-mbranch-protection=bti", "-Wl,-z,force-bti", "-shared", "-nostdlib"),
    "-Wl,-z,initfirst,-z,now,-z,relro,-z,nodelete,-z,max-page-size=65536,-soname,libkpac.so",
)
_PLUGIN_FLAGS = ("-O2", "-Wall", "-fPIC", "-fno-rtti", "-shared")


def build_libkpac(compiler: str) -> bytes:
    """`compiler` is a command line, as in $CC."""
    top, command = shipped("libkpac"), _command(compiler)
    _require_aarch64(command)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "templates.h").write_text(templates_header())
        includes = ("-I", scratch, "-I", shipped("trampolines"))
        exports = ("-Xlinker", f"--version-script={top / 'exports.map'}")
        sources = sorted(top.glob("*.[cS]"))
        library = _compile(
            [*command, *_LIBKPAC_FLAGS, *includes, *exports, *sources, "-lgcc"],
            "libkpac",
            "it needs GCC or Clang, and a C library's headers, as in libc6-dev-arm64-cross",
        )
    Image(library)  # Which refuses a big-endian or 32-bit one.
    return library


def build_plugin(compiler: str, host_compiler: str) -> bytes:
    """The plugin runs inside `compiler`, and so fits no other build of GCC."""
    command, host = _command(compiler), _command(host_compiler)
    machine = _require_aarch64(command)
    if "__clang__" in _ask(command, "-dM", "-E", "-x", "c", "/dev/null"):
        raise KpacError(f"{compiler} is Clang", "name a GCC, or use `kpac-rewrite build header`")
    headers = Path(_ask(command, "-print-file-name=plugin"), "include")
    if not (headers / "gcc-plugin.h").is_file():
        major = _ask(command, "-dumpversion").split(".")[0]
        raise KpacError(
            f"{compiler} has no headers for plugins",
            f"run `apt install gcc-{major}-plugin-dev-{machine}`, which for a native compiler is "
            f"gcc-{major}-plugin-dev",
        )
    sources = sorted(shipped("gcc-plugin").glob("*.cc"))
    return _compile(
        [*host, *_PLUGIN_FLAGS, "-isystem", headers, *sources],
        "the plugin",
        "it needs GCC 12 or later, and GMP's headers; run `apt install libgmp-dev`",
    )


def build_board_check(compiler: str) -> bytes:
    """The self-tests, with a hardened program for each mode inside."""
    top, command = shipped("kernel"), _command(compiler)
    _require_aarch64(command)
    own, remedy = top / "board-check", "it needs a static C library, as in libc6-dev-arm64-cross"
    command += ["-O2", "-static", "-s", "-pthread", f"-ffile-prefix-map={top}/="]
    signed = ("-mbranch-protection=pac-ret", "-Wl,--wrap=main")
    program = _compile(
        [*command, *signed, own / "hardened.c", own / "stress.c"], "board-check", remedy
    )
    with tempfile.TemporaryDirectory() as scratch:
        for mode in (Mode.SVC, Mode.RCSC, Mode.CACHED):
            Path(scratch, mode.value).write_bytes(harden(program, Options(mode)).data)
        flags = ("-D_GNU_SOURCE", "-mbranch-protection=none", f'-DCARRIED="{scratch}"')
        includes = ("-I", top / "selftests", "-I", top / "src/arch/arm64/include/uapi")
        sources = [*sorted((top / "selftests").glob("*.[cS]")), own / "check.c"]
        return _compile([*command, *flags, *includes, *sources], "board-check", remedy)


def scope_header() -> bytes:
    return (shipped("gcc-plugin") / "kpac_scope.h").read_bytes()


def _command(compiler: str) -> list[str]:
    try:
        command = shlex.split(compiler)
    except ValueError:
        command = []
    if not command:
        raise KpacError(f"{compiler!r} is no command", "name a compiler, as in $CC")
    require_tools(command[0])
    return command


def _ask(command: Sequence[str], *question: str) -> str:
    return _run([*command, *question]).stdout.strip()


def _require_aarch64(command: Sequence[str]) -> str:
    machine = _ask(command, "-dumpmachine")
    if not machine.startswith("aarch64-"):
        raise KpacError(
            f"{shlex.join(command)} does not compile for little-endian AArch64",
            "name one that does with --compiler",
        )
    return machine


def _compile(command: Sequence[str | Path], what: str, remedy: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output.so")
        done = _run([*command, "-o", output])
        if done.returncode:
            raise KpacError(f"cannot compile {what}:\n{done.stderr.rstrip()[-4000:]}", remedy)
        return output.read_bytes()


def _run(command: Sequence[str | Path]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
