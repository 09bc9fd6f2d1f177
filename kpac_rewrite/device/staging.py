"""Hardened copies of the packages that apt is about to install."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from ..containers.formats import preinst
from ..containers.jobs import Settings
from ..containers.runner import Runner
from ..containers.tree import harden_tree
from ..options import kernel_option
from ..results import FileResult, Results, Status


def stage(
    packages: Iterable[str], staged: Path, settings: Settings, runner: Runner, results: Results
) -> None:
    """Each copy is then at `staged`/by-path/ and the real path of its original."""
    shutil.rmtree(staged, ignore_errors=True)
    copies = staged / "packages"
    copies.mkdir(parents=True)
    for number, package in enumerate(dict.fromkeys(map(os.path.realpath, packages))):
        copy = copies / os.path.basename(package)
        if copy.exists():
            copy = copy.with_stem(f"{copy.stem}.{number}")
        try:
            os.link(package, copy)  # Hardening replaces the name, and the original stays.
        except OSError:
            shutil.copyfile(package, copy)
        link = staged / "by-path" / package.lstrip("/")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(copy)
    harden_tree(str(copies), str(copies), settings, runner, results)


def blocks(result: FileResult) -> bool:
    """A file that failed, or a whole package that stayed closed against the user's wish."""
    return result.status == Status.FAILED or (result.unopened and not result.containers)


def kernel_refuses(results: Results) -> bool:
    """Ask now what each package's preinst would, when others had already been unpacked."""
    hardened = (each for each in results.brief() if each.status == Status.HARDENED)
    needs = (each for each in hardened if each.hardening and not each.hardening.runs_anywhere)
    first, option = next(needs, None), kernel_option(results.hardenings)
    if first is None or option is None:
        return False
    environment = os.environ | {"DPKG_MAINTSCRIPT_PACKAGE": first.name.partition("!")[0]}
    command = ["sh", "-c", preinst.check(option).decode(), "preinst", "install"]
    return subprocess.run(command, env=environment).returncode != 0
