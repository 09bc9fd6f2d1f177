"""Whether the patch fits a tree: its hooks apply, and the result keeps the rules of hooks.txt."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kpac_rewrite import outputs
from kpac_rewrite.errors import KpacError
from kpac_rewrite.vm import hunks, patch, tree
from kpac_rewrite.vm.host import require_tools

_DIRECTORY = "src/arch/arm64/kpac"


@dataclass(frozen=True)
class Fit:
    fits: bool
    text: str


def check(source: Path) -> Fit:
    """Judge a tree or its archive, and change nothing."""
    top = tree.unpacked(source)
    release = tree.release_of(source)
    linux, name = release.series, f"Linux {release}"
    if linux not in patch.SERIES:
        return Fit(False, f"There is no patch for {name}. Use Linux {patch.series_in_words()}.")

    files = tree.read_files(top, ["Makefile", *ruled_files()])
    hooks = hunks.parse(patch.hooks(linux))
    files |= tree.read_files(top, [hunk.path for hunk in hooks])
    if tree.is_patched(top):
        stale = tree.read_files(top, list(patch.new_files())) != patch.new_files()
        problems = broken_rules(files) + ["its own files differ from this release's"] * stale
        if not problems:
            return Fit(True, f"{name} has this patch already, with every hook in place.")
        remedy = "Start again from an unpatched tree."
        return Fit(False, _listing(f"{name} has a KPAC patch already, but:", problems, remedy))

    patched, misfits = hunks.apply(hooks, files)
    if misfits:
        title = f"{len(hooks) - len(misfits)} of {len(hooks)} hooks fit {name}. These do not:"
        return Fit(False, _listing(title, [str(hunk) for hunk in misfits], _remedy(linux)))
    if problems := broken_rules(patched):
        title = f"The hooks apply to {name}, but it would not be safe, and will not compile:"
        return Fit(False, _listing(title, problems, _remedy(linux)))
    command = f"kpac-rewrite kernel patch --linux {linux}"
    return Fit(True, f"All {len(hooks)} hooks fit {name}. `{command}` prints the patch.")


def apply(top: Path) -> Fit:
    """Patch a tree, unless it has the patch already or the patch does not fit."""
    verdict = check(top)
    if not verdict.fits or tree.is_patched(top):
        return verdict
    release = tree.release_of(top)
    files = tree.patched_files(top, patch.hooks(release.series)) | patch.new_files()
    try:
        for name, data in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            with outputs.replacing(top / name) as file:
                file.write(data)
    except OSError as error:
        remedy = "mend that, and start again from an unpatched tree"
        raise KpacError(f"cannot write: {error.strerror}", remedy, str(top / name)) from None
    return Fit(True, f"Linux {release} now has the patch. Set CONFIG_KPAC=y.")


def ruled_files() -> list[str]:
    """The files of Linux that hooks.txt has rules for."""
    rules = (patch.kernel_dir() / _DIRECTORY / "hooks.txt").read_text()
    return re.findall(r"^\w+/\S+$", rules, re.MULTILINE)


def broken_rules(files: dict[str, bytes]) -> list[str]:
    """What the kernel's build would say of a tree with these files, the Makefile among them."""
    require_tools("awk")
    directory = patch.kernel_dir() / _DIRECTORY
    with tempfile.TemporaryDirectory(prefix="kpac-fit-") as scratch:
        for name, data in files.items():
            tree.write_if_changed(Path(scratch, name), data)
        command = ["awk", "-f", str(directory / "check-hooks.awk"), str(directory / "hooks.txt")]
        done = subprocess.run(command, cwd=scratch, capture_output=True, errors="replace")
    if not done.returncode:
        return []
    lines = [line.removeprefix("kpac: error: ") for line in done.stderr.splitlines()]
    return lines[:-1] or lines or [f"awk exited {done.returncode}"]  # The last only sums up.


def _remedy(linux: str) -> str:
    return (
        f"The patch is known to fit {patch.SERIES[linux]}. Use such a tree, or port the hooks: "
        "the patch's arch/arm64/kpac/hooks.txt says what each is for."
    )


def _listing(title: str, items: list[str], remedy: str) -> str:
    return "\n".join([title, *(f"  {item}" for item in items), remedy])
