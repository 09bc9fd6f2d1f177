"""Run commands in a guest that has only an initramfs.

Unlike `kpac-rewrite run`, this needs no virtio device or network stack. So it survives suspend,
and its kernels build in half the time.
"""

import re
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kpac_rewrite.vm import initramfs, qemu
from kpac_rewrite.vm.build import default_kernel
from kpac_rewrite.vm.host import cache_dir, digest, make_once
from tests.support.tools import cross_compile, require

PROGRAMS = Path(__file__).with_name("programs")

_KERNEL_FAULT = re.compile(r"^\[[\s\d.]+\] (\[ )?(WARNING|BUG|rcu: INFO|INFO: task)\b", re.M)


@dataclass(frozen=True)
class Outcome:
    status: int
    text: str
    """Standard output and error."""
    stats: dict[str, int]
    """The kernel's counters after the command."""


def static_program(name):
    """programs/NAME.c, unsigned."""
    source = PROGRAMS / f"{name}.c"
    path = make_once(
        cache_dir("programs") / f"kernel-{name}-{digest(source.read_bytes())}",
        lambda to: cross_compile(source, to, "-static", "-s", "-mbranch-protection=none"),
    )
    return path.read_bytes()


def boot(files, commands, *, timeout=900, append="", qemu_arguments=(), **machine):
    """Run {key: argv} among {name: bytes}. Gives {key: Outcome} and the kernel's log.

    A word such as NAME=VALUE in `append` becomes an environment variable. A kernel warning or a
    hang fails the test.
    """
    require(qemu.QEMU)
    script = "".join("\t".join(map(str, argv)) + "\n" for argv in commands.values())
    files = files | {"init": static_program("init"), "commands": script.encode()}
    # With the default size, a long test can push the boot's lines out of the log.
    machine = qemu.Machine(append=f"panic_on_warn=1 log_buf_len=1M {append}", **machine)
    kernel = machine.kernel or default_kernel()

    with tempfile.TemporaryDirectory() as scratch:
        archive, console, messages = (Path(scratch, name) for name in ("cpio", "console", "qemu"))
        archive.write_bytes(initramfs.pack(files))
        console.touch()
        arguments = [*qemu.boot_arguments(machine, kernel, archive, console), *qemu_arguments]
        with qemu.running(arguments, messages) as process, suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        text = console.read_text(errors="replace") + messages.read_text()

    assert "\n@@ end\n" in text, f"the guest crashed or hangs:\n{text}"
    assert not _KERNEL_FAULT.search(text), text
    log, *reports = text.partition("\n@@ log\n")[2].partition("\n@@ end\n")[0].split("\n@@ status ")
    return dict(zip(commands, map(_outcome, reports), strict=True)), log


def _outcome(report):
    head, _, text = report.partition("@@ output\n")
    status, *counters = head.splitlines()
    return Outcome(int(status), text, {name: int(n) for name, n in map(str.split, counters)})
