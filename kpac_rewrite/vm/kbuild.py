"""Drive the kernel's own build system.

A work directory holds the patched tree in `src`, its objects in `obj`, and `build.log`.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from kpac_rewrite.errors import KpacError
from kpac_rewrite.vm import patch, tree
from kpac_rewrite.vm.host import CROSS_COMPILE, CROSS_GCC

TOOLS = (CROSS_GCC, "gcc", "make", "flex", "bison", "bc", "awk", "perl")
_SETTING = re.compile(r"^(?:(CONFIG_\w+)=(.*)|# (CONFIG_\w+) is not set)$", re.MULTILINE)


def prepare(work: Path, source: Path, linux: str) -> None:
    """Bring the patched tree up to date, and start a new log."""
    pristine = tree.unpacked(source)
    changed = tree.patched_files(pristine, patch.hooks(linux)) | patch.new_files()
    tree.mirror(pristine, work / "src", changed)
    (work / "build.log").write_bytes(b"")


def parse_config(text: str) -> dict[str, str]:
    """The settings of a .config or fragment. The last mention of a name wins."""
    settings: dict[str, str] = {}
    for name, value, unset in _SETTING.findall(text):
        settings.pop(name or unset, None)  # Order matters too: a choice takes its last "y".
        settings[name or unset] = value or "n"
    return settings


def configure(work: Path, settings: Mapping[str, str]) -> dict[str, str]:
    """What Kconfig makes of `settings`. It silently drops one whose dependencies are not met."""
    lines = (f"# {k} is not set\n" if v == "n" else f"{k}={v}\n" for k, v in settings.items())
    (work / "obj").mkdir(exist_ok=True)
    (work / "obj/.config").write_text("".join(lines))
    make(work, "olddefconfig")
    return parse_config((work / "obj/.config").read_text())


def make(
    work: Path,
    *args: str,
    variables: Mapping[str, str] | None = None,
    on_object: Callable[[], None] = lambda: None,
) -> None:
    # An outer make's flags and a cross-build's variables must not reach a cached build.
    env = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    env |= {"ARCH": "arm64", "CROSS_COMPILE": CROSS_COMPILE, **(variables or {})}
    log = work / "build.log"
    with (
        log.open("ab", buffering=0) as file,
        subprocess.Popen(
            ["make", "-C", "src", "O=../obj", *args],
            cwd=work,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        assert process.stdout is not None
        messages = []
        for line in process.stdout:
            file.write(line)
            if line.startswith((b"  CC ", b"  AS ")):
                on_object()
            elif not re.match(rb"  [A-Z]+ ", line):
                messages.append(line.decode(errors="replace"))
    if process.returncode:
        raise KpacError(
            f"the kernel build failed:\n{''.join(messages[-40:]).rstrip()}", f"see {log}"
        )


def jobs_flag(jobs: int | None) -> str:
    return f"-j{jobs or len(os.sched_getaffinity(0))}"
