"""The guest's initramfs: the program in init/, compiled once, and the description of one job."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from pathlib import Path

from kpac_rewrite.errors import KpacError
from kpac_rewrite.vm.host import CROSS_GCC, cache_dir, digest, make_once, require_tools


def init_program() -> Path:
    files = sorted(Path(__file__).with_name("init").glob("*.[ch]"))
    sources = [str(path) for path in files if path.suffix == ".c"]

    def compile_to(target: Path) -> None:
        require_tools(CROSS_GCC)
        command = [CROSS_GCC, "-O2", "-Wall", "-static", "-s", "-o", str(target), *sources]
        done = subprocess.run(command, capture_output=True, errors="replace")
        if done.returncode:
            raise KpacError(
                f"cannot compile the guest's init:\n{done.stderr.rstrip()}",
                "run `apt install libc6-dev-arm64-cross`",
            )

    return make_once(cache_dir("init") / digest(*(path.read_bytes() for path in files)), compile_to)


def pack(files: Mapping[str, bytes]) -> bytes:
    """A cpio archive ("newc") of executable files in the top directory."""
    archive = bytearray()
    for inode, (name, data) in enumerate([*files.items(), ("TRAILER!!!", b"")], 1):
        fields = (inode, 0o100755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (header.encode("ascii"), data):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)
