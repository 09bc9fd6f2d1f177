"""Installs and removes the hook for apt. `apt-hook` is the script, and tells how it works."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .. import outputs
from ..errors import KpacError
from ..names import printable

CONFIGURATION = "/etc/apt/apt.conf.d/99kpac-rewrite"
SCRIPT = "/usr/local/libexec/kpac-rewrite-apt"
POLICY = "/etc/kpac-rewrite/policy.toml"
"""Where a policy from outside the root is copied to."""
STAGED = "/var/cache/kpac-rewrite/apt"

_SEARCHED = ("usr/local/sbin", "usr/local/bin", "usr/sbin", "usr/bin", "sbin", "bin")
_OTHER_DPKG = re.compile(r"^\s*Dir::Bin::dpkg\b", re.IGNORECASE | re.MULTILINE)
_COMMAND = re.compile(rf" stage-apt {STAGED}(.*) \|\| status=", re.DOTALL)
_SETTINGS = f"""\
// `kpac-rewrite hook apt` wrote this. Without this file, the hook is off.
DPkg::Pre-Install-Pkgs:: "{SCRIPT} stage";
Dir::Bin::dpkg "{SCRIPT}";
DPkg::Post-Invoke:: "{SCRIPT} clean";
"""


def install(root: Path, flags: Sequence[str], policy: Path | None) -> Iterator[str]:
    """Yields warnings. In another root than /, the hook runs the `kpac-rewrite` that it has."""
    configuration, script = _inside(root, CONFIGURATION), _inside(root, SCRIPT)
    if not configuration.parent.is_dir():
        raise KpacError("apt is not installed here", "name a Debian root with --root", str(root))
    for other in sorted({*configuration.parent.iterdir(), root / "etc/apt/apt.conf"}):
        is_read = other.name != configuration.name and other.is_file()
        if is_read and _OTHER_DPKG.search(other.read_text(errors="replace")):
            remedy = "take that out, since the hook must stand in for dpkg"
            raise KpacError("sets Dir::Bin::dpkg", remedy, str(other))

    command = [sys.executable, "-P", "-m", "kpac_rewrite"]
    if not root.samefile("/"):
        command = ["kpac-rewrite"]
        if not any(os.path.lexists(root / each / command[0]) for each in _SEARCHED):
            yield f"{printable(str(root))} has no kpac-rewrite yet, and apt will fail without it"
    words = {
        "STAGED": [STAGED],
        "CONFIGURATION": [CONFIGURATION],
        "COMMAND": [*command, "hook", "stage-apt", STAGED, *flags],
    }
    if policy is not None:
        _inside(root, POLICY).parent.mkdir(exist_ok=True)
        _write(_inside(root, POLICY), os.fsdecode(policy.read_bytes()), 0o644)
    template = Path(__file__).with_name("apt-hook").read_text()
    script.parent.mkdir(parents=True, exist_ok=True)
    _write(script, re.sub(r"@([A-Z]+)@", lambda name: shlex.join(words[name[1]]), template), 0o755)
    _write(configuration, _SETTINGS, 0o644)


def flags(root: Path) -> list[str] | None:
    """The options of the hook that is installed, if one is."""
    if not _inside(root, CONFIGURATION).exists() or not _inside(root, SCRIPT).exists():
        return None
    found = _COMMAND.search(os.fsdecode(_inside(root, SCRIPT).read_bytes()))
    with suppress(ValueError):  # Someone has edited it.
        return shlex.split(found[1] if found else "")
    return []


def remove(root: Path) -> bool:
    """Return whether there was a hook. The configuration goes first, so apt works at each step."""
    found = False
    for name in (CONFIGURATION, SCRIPT):
        with suppress(FileNotFoundError):
            _inside(root, name).unlink()
            found = True
    return found


def is_installed() -> bool:
    return os.path.exists(CONFIGURATION)


def _inside(root: Path, name: str) -> Path:
    """An absolute symlink in an image would lead to this machine's files."""
    path = root / name.lstrip("/")
    if not path.parent.resolve().is_relative_to(root.resolve()):
        raise KpacError("a symlink leads out of the root", "make it relative", str(path.parent))
    return path


def _write(path: Path, text: str, mode: int) -> None:
    with outputs.replacing(path, follow=False) as file:
        file.write(os.fsencode(text))
        os.fchmod(file.fileno(), mode)
