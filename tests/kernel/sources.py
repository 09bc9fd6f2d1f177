"""Debian's sources of Linux. One that the host's release lacks comes from the suite that has it."""

import tempfile
from pathlib import Path

from kpac_rewrite import KpacError
from kpac_rewrite.vm import tree
from kpac_rewrite.vm.build import build_kernel
from kpac_rewrite.vm.host import cache_dir, make_once
from tests.support import debian
from tests.support.tools import run_tool

SUITES = {"7.3": "trixie-backports", "6.12": "trixie", "6.1": "bookworm"}


def linux_archive(linux):
    try:
        return tree.debian_source(linux)
    except KpacError:
        package, suite = f"linux-source-{linux}", SUITES[linux]

    def extract(target):
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            run_tool("dpkg-deb", "--extract", debian.download_deb(package, suite), scratch)
            Path(scratch, f"usr/src/{package}.tar.xz").rename(target)

    return make_once(cache_dir(suite) / f"{package}.tar.xz", extract)


def kernel_without_kpac():
    """With 39-bit addresses, where Debian's own has more."""
    return build_kernel(configs=["lean", "bare", "pi4", "off"], source=linux_archive("6.12"))


def linux_tree(linux):
    """Read-only."""
    return tree.unpacked(linux_archive(linux))
