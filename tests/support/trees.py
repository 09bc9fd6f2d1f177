"""Hardened copies of Debian trees, made by the real command line and cached until it changes."""

import functools
import shutil
import sys
import time

from kpac_rewrite.vm.host import cache_dir, digest, make_once
from tests.support.tools import REPOSITORY, run_tool

KPAC_REWRITE = (sys.executable, "-m", "kpac_rewrite")
_KEPT_SECONDS = 3600  # Another run may still be using a tree that is out of date for this one.


def hardened_tree(root, *flags):
    """`kpac-rewrite ROOT -o RESULT FLAGS...`, for a `root` that never changes. Read-only."""
    trees = cache_dir("hardened")
    for old in trees.iterdir():
        is_stale = old.name != tool_version() and old.stat().st_mtime < time.time() - _KEPT_SECONDS
        if is_stale:
            shutil.rmtree(old, ignore_errors=True)
    current = cache_dir("hardened", tool_version())
    current.touch()
    return make_once(
        current / digest(str(root), *flags),
        lambda to: run_tool(*KPAC_REWRITE, root, "-o", to, *flags, cwd=REPOSITORY),
    )


def tool_version():
    """Changes with the code that decides what hardening writes."""
    return source_version(without=("vm", "verify", "frontends"))


@functools.cache
def source_version(part="", without=()):
    top = REPOSITORY / "kpac_rewrite" / part
    files = (path for path in sorted(top.rglob("*")) if path.is_file())
    ignored = {"__pycache__", *without}
    return digest(*(f.read_bytes() for f in files if not ignored & {*f.relative_to(top).parts}))
