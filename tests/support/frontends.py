"""libkpac and the GCC plugin, built by the real command line and cached until they change."""

import functools
import re
from typing import NamedTuple

from kpac_rewrite.vm.host import CROSS_GCC, cache_dir, digest, make_once
from tests.support.tools import REPOSITORY, require, run_tool
from tests.support.trees import KPAC_REWRITE, source_version

LOADER = "/lib/ld-linux-aarch64.so.1"


class Row(NamedTuple):
    """Of the table that KPAC_STATISTICS=1 prints."""

    code_kib: int
    sites: int
    lean: int
    saving: int
    svc: int
    skipped: int
    strips: int
    microseconds: int


@functools.cache
def _built(command, folder, name):
    require(CROSS_GCC, "g++")
    sources = (path.read_bytes() for path in sorted((REPOSITORY / folder).iterdir()))
    versions = (source_version(part) for part in ("frontends", "stubs", "unwind"))
    directory = cache_dir(folder, digest(*sources, *versions, run_tool(CROSS_GCC, "--version")))
    return make_once(
        directory / name,
        lambda to: run_tool(*KPAC_REWRITE, "build", command, "-o", to, cwd=REPOSITORY),
    )


def libkpac():
    return _built("libkpac", "libkpac", "libkpac.so")


def plugin():
    return _built("gcc-plugin", "gcc-plugin", "kpac.so")


def with_plugin(**options):
    """GCC's flags. An option that is True gets no value."""
    given = (key if value is True else f"{key}={value}" for key, value in options.items())
    return [f"-fplugin={plugin()}", *(f"-fplugin-arg-kpac-{each}" for each in given)]


def under_libkpac(*shares, **settings):
    """Keywords for `run_batch`, with which every command has it. KPAC_ goes before each setting."""
    env = {f"KPAC_{name.upper()}": value for name, value in settings.items()}
    return {"env": {"LD_PRELOAD": str(libkpac()), **env}, "shares": [libkpac().parent, *shares]}


def statistics(result):
    """{what follows the figures, without its directory: Row}"""
    rows = re.findall(r"(?m)^libkpac:((?: +\d+){8})  (?:.*/)?(.*)$", result.stderr.decode())
    return {name: Row(*map(int, figures.split())) for figures, name in rows}
