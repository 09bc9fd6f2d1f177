"""The kernel patch: new files from kernel/src joined with the hooks for one Linux version."""

from __future__ import annotations

import re
from pathlib import Path

from kpac_rewrite.errors import KpacError
from kpac_rewrite.vm.host import shipped

# The oldest and newest release that each series' hooks have been applied to, with no fuzz.
SERIES = {
    "7.3": "7.3.11",
    "7.2": "7.2.12",
    "6.18": "6.18 to 6.18.35",
    "6.12": "6.12 to 6.12.122",
    "6.6": "6.6 to 6.6.150",
    "6.1": "6.1 to 6.1.195",
}
LINUX_VERSIONS = tuple(SERIES)
DEFAULT_LINUX = "6.12"

_FILE = re.compile(r"^--- a/(\S+)\n\+\+\+ b/\S+\n", re.MULTILINE)
_HUNK = re.compile(r"^(@@ .* @@) \[(.+)\]\n((?:[-+ ].*\n)+)", re.MULTILINE)

# The first line is git's mark of a patch. Yocto asks for Upstream-Status, Buildroot for Upstream.
_MAIL = """\
From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001
From: kpac-rewrite <kpac-rewrite@localhost>
Subject: [PATCH] arm64: Add KPAC, pointer authentication by the kernel

Sign and check return addresses for programs that kpac-rewrite has
hardened, on CPUs that lack the Armv8.3 instructions. Set CONFIG_KPAC=y.

This is the patch for Linux {linux}.
It is known to fit {releases}.

Upstream-Status: Inappropriate [maintained with kpac-rewrite]
Upstream: N/A, maintained with kpac-rewrite
---
"""


def series_in_words() -> str:
    return f"{', '.join(LINUX_VERSIONS[:-1])} or {LINUX_VERSIONS[-1]}"


def kernel_dir() -> Path:
    return shipped("kernel")


def new_files() -> dict[str, bytes]:
    """The files that the patch adds, by their path in the Linux tree."""
    top = kernel_dir() / "src"
    return {
        path.relative_to(top).as_posix(): path.read_bytes()
        for path in sorted(top.rglob("*"))
        if path.is_file() and not path.name.startswith(".") and not path.name.endswith("~")
    }


def hooks(linux: str) -> bytes:
    """The changes to existing files."""
    if linux not in LINUX_VERSIONS:
        raise KpacError(f"there is no patch for Linux {linux}", f"use Linux {series_in_words()}")
    diff = ""
    parts = _FILE.split((kernel_dir() / "hooks.patch").read_text())
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        hunks = (f"{at}\n{body}" for at, series, body in _HUNK.findall(text) if _is(linux, series))
        if chosen := "".join(hunks):
            diff += f"diff --git a/{name} b/{name}\n--- a/{name}\n+++ b/{name}\n{chosen}"
    return diff.encode()


def _is(linux: str, series: str) -> bool:
    """Whether it is among "all", "<6.12", ">=6.12" or "6.6,6.12"."""
    if series.startswith("<"):
        return not _is(linux, series.replace("<", ">="))
    if series.startswith(">="):
        return LINUX_VERSIONS.index(linux) <= LINUX_VERSIONS.index(series.removeprefix(">="))
    return series == "all" or linux in series.split(",")


def full_patch(linux: str = DEFAULT_LINUX) -> bytes:
    """One commit, for `git am`, `git apply` or `patch -p1`."""
    diff = hooks(linux) + b"".join(_creation(name, data) for name, data in new_files().items())
    return _MAIL.format(linux=linux, releases=SERIES[linux]).encode() + diff


def _creation(name: str, data: bytes) -> bytes:
    lines = data.removesuffix(b"\n").split(b"\n")
    header = (
        f"diff --git a/{name} b/{name}\nnew file mode 100644\n"
        f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1,{len(lines)} @@\n"
    )
    ending = b"" if data.endswith(b"\n") else b"\\ No newline at end of file\n"
    return header.encode() + b"".join(b"+" + line + b"\n" for line in lines) + ending
