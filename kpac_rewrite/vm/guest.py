"""Boot a guest, run one command in it and tell how that ended."""

from __future__ import annotations

import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kpac_rewrite.errors import KpacError
from kpac_rewrite.names import inert
from kpac_rewrite.vm import deaths, image, initramfs, qemu
from kpac_rewrite.vm.build import default_kernel
from kpac_rewrite.vm.disk import ext4_copy
from kpac_rewrite.vm.host import SYSROOT, require_tools
from kpac_rewrite.vm.qemu import Machine
from kpac_rewrite.vm.relay import Relay, Streams

BOOT_FAILED = 1
TIMED_OUT = 124
LOST = 125
MAX_SHARES = 24  # The virt machine has 32 virtio slots.

_BOOT_SECONDS, _IMAGE_BOOT_SECONDS = 120.0, 900.0
_INIT = "/kpac-init"
_ON_DISK = (image.DISK, image.DISK_WITH_INITRAMFS)
_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
}
_TAINT_FAULTS = 1 << 5 | 1 << 7 | 1 << 9 | 1 << 14  # Bad page, oops, warning, soft lockup.
_UNTAINTED_FAULT = re.compile(r"^\[[\s\d.]+\] (\[ )?(WARNING|BUG): ", re.MULTILINE)  # lockdep

# A host directory mounted at or over one of these would hide what the guest runs on.
_SYSTEM_TREES = ("/bin", "/sbin", "/lib", "/etc", "/proc", "/sys")
_SYSTEM_TREES_IN_USR = ("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/share")
_SYSTEM_PARENTS = ("/", "/usr", "/var", "/dev", "/dev/pts")


@dataclass(frozen=True)
class Job:
    """What to run, and the files it sees."""

    command: Sequence[str]
    root: Path | None = None
    """The guest's /, which it cannot change. The default is the cross compiler's sysroot."""
    cwd: Path = Path()
    shares: Sequence[Path] = ()
    """More host directories, writable like `cwd` and at the same paths."""
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    """Seconds from the start of the command. An image has as long again to boot."""
    boot: Path | None = None
    """In place of `root`, an image that runs its own init. The command may then be empty."""
    on_disk: bool = False
    """Copy `root` to an ext4 disk first. That takes a while, and spares the guest 9p's work."""
    may_fail: Sequence[str] = ()
    """Globs for the programs of an image whose failure does not count."""


@dataclass(frozen=True)
class Outcome:
    status: int
    """The command's, 128 + N for signal N, BOOT_FAILED, TIMED_OUT or LOST."""
    problem: str | None
    """Set when the status is not the command's own, or an image has shown a failure."""
    counters: dict[str, int] | None
    """None when the guest did not live to report them."""
    log: str
    """The kernel's messages, and QEMU's."""
    console: str = ""
    """With what an image's init has printed."""


def run(job: Job, machine: Machine, streams: Streams, *, forward_signals: bool = False) -> Outcome:
    """Run `job`. Only the main thread can forward signals."""
    require_tools(qemu.QEMU)
    with tempfile.TemporaryDirectory(prefix="kpac-run-") as scratch:
        said = dict(re.findall(r"(?<!\S)(\w+)=?(\S*)", machine.append))
        initrd = None if "noinitrd" in said else said.get("initrd", "").lstrip("/")
        booted = image.open_image(job.boot, Path(scratch), initrd) if job.boot else None
        root = _root(job) if booted is None else booted.path if booted.kind == image.TREE else None
        disk = booted.path if booted and booted.kind in _ON_DISK else None
        shares, mounts = _lay_out(job, root)
        kind = booted.kind if booted else image.NOT_BOOTED
        if root and job.on_disk and not booted:
            kind, disk, root = (
                image.NOT_BOOTED_ON_DISK,
                ext4_copy(root, Path(scratch, "disk")),
                None,
            )
        kernel = machine.kernel or default_kernel()
        qemu.check_image(kernel)

        archive, console, messages = (Path(scratch, n) for n in ("initrd", "console", "messages"))
        items = [*_system(kind, said), *mounts, *_command(job, streams)]
        _write_initramfs(archive, items, booted)
        console.touch()
        if booted:  # The user's rdinit= names the image's init, which ours starts.
            words = [f"root={booted.root} rw"] * bool(booted.root and "root" not in said)
            # The kernel would take these two for orders about our own initramfs.
            words += (w for w in machine.append.split(" ") if not re.match("(no)?initrd(=|$)", w))
            machine = replace(machine, append=" ".join([*words, f"rdinit={_INIT}"]))
        boot_seconds = (job.timeout or _IMAGE_BOOT_SECONDS) if booted else _BOOT_SECONDS
        ours, theirs = socket.socketpair()
        with ours, theirs:
            arguments = qemu.boot_arguments(machine, kernel, archive, console, _INIT)
            arguments += qemu.device_arguments(theirs.fileno(), root, disk, shares)
            relay = Relay(ours, streams, boot_seconds, job.timeout)
            with qemu.running(arguments, messages, [theirs.fileno()]):
                theirs.close()
                relay.run(streams.interactive and bool(job.command), forward_signals)
        shown, told = (path.read_text(errors="replace") for path in (console, messages))
    outcome = replace(_judge(relay, shown, told), console=shown + told)
    return _judge_boot(outcome, relay, job.may_fail) if booted else outcome


def _system(kind: str, said: dict[str, str]) -> list[str]:
    """A job's first items. The kernel leaves init= and root= to an initramfs."""
    init = said.get("rdinit", "" if kind == image.DISK_WITH_INITRAMFS else said.get("init", ""))
    return [kind, init, said.get("root", "/dev/vda*")]


def _command(job: Job, streams: Streams) -> Iterator[str]:
    yield from (f"E{name}={value}" for name, value in {**_ENVIRONMENT, **job.env}.items())
    yield from (f"A{argument}" for argument in job.command)
    if streams.merged:
        yield "M"
    if streams.interactive:
        columns, rows = os.get_terminal_size(streams.stdout)
        yield f"T{rows} {columns}"


def _write_initramfs(path: Path, items: list[str], booted: image.Image | None) -> None:
    """The image's own goes last, where the kernel looks for a boot configuration."""
    files = {
        _INIT[1:]: initramfs.init_program().read_bytes(),
        "kpac-job": b"".join(os.fsencode(item) + b"\0" for item in items),
    }
    with path.open("wb") as file:
        file.write(initramfs.pack(files))
        if booted and booted.initramfs:
            with booted.initramfs.open("rb") as theirs:
                shutil.copyfileobj(theirs, file)


def _judge(relay: Relay, console: str, messages: str) -> Outcome:
    counters = None if relay.status is None else dict(sorted(relay.counters.items()))
    log = (re.sub(r"(?m)^<\d+>", "", relay.log) or console) + messages
    if relay.taint & _TAINT_FAULTS or _UNTAINTED_FAULT.search(console):
        return Outcome(LOST, "the kernel warned", counters, console + messages)
    if relay.interrupted:
        return Outcome(128 + relay.interrupted, "interrupted", counters, log)
    if not relay.started:
        why = "took too long to boot" if relay.timed_out else "failed to boot"
        return Outcome(LOST, f"the VM {why}", None, log)
    if relay.timed_out:
        return Outcome(TIMED_OUT, "the command ran out of time", counters, log)
    if relay.status is None:
        return Outcome(LOST, "the VM stopped before the command ended", None, log)
    return Outcome(relay.status, None, counters, log)


def _judge_boot(outcome: Outcome, relay: Relay, may_fail: Sequence[str]) -> Outcome:
    """A failed check counts wherever it was, since a service that is restarted hides one."""
    if relay.timed_out and not relay.started and not relay.interrupted:
        return replace(outcome, status=TIMED_OUT)
    problems = [*relay.problem.splitlines(), *deaths.of_services(relay.deaths, may_fail)]
    if failures := relay.counters.get("auth_failures"):
        problems.append(f"failed checks: {failures}")
        problems += re.findall(r"kpac: .* at pc .*, site .*", outcome.log)
    if not problems:
        return outcome
    text = "\n".join(map(inert, filter(None, (outcome.problem, *problems))))
    return replace(outcome, status=outcome.status or BOOT_FAILED, problem=text)


def _root(job: Job) -> Path:
    if job.root is None and not (SYSROOT / "lib").is_dir():
        raise KpacError(
            "the default root is not installed",
            "run `apt install libc6-arm64-cross`, or give a --root",
            str(SYSROOT),
        )
    return _directory(job.root or SYSROOT)


def _directory(path: Path) -> Path:
    if not path.is_dir():
        raise KpacError("not a directory", "name one that exists", str(path))
    return path.resolve()


def _lay_out(job: Job, root: Path | None) -> tuple[list[Path], list[str]]:
    """The directories to export, and the instructions for mounting them."""
    if len(job.shares) > MAX_SHARES:
        raise KpacError(f"more than {MAX_SHARES} shared directories", "share a common parent")
    cwd, named = _directory(job.cwd), set(map(_directory, job.shares))
    wanted = (path for path in {cwd, *named} if not (root and path.is_relative_to(root)))
    shares, items = sorted(wanted), []  # Parents first.
    for share in shares:
        # An image's root may be read-only, and the kernel that goes with it may lack 9p.
        items.append(f"{'S' if root or share in named else 's'}{_guest_path(share, root)}")
        if root and root.is_relative_to(share):  # It must not be writable by this way either.
            items.append(f"R{_guest_path(share, root) / root.relative_to(share)}")
    return shares, [*items, f"D{_guest_path(cwd, root)}", f"EPWD={_guest_path(cwd, root)}"]


def _guest_path(path: Path, root: Path | None) -> Path:
    if root and path.is_relative_to(root):
        return "/" / path.relative_to(root)
    trees = _SYSTEM_TREES + _SYSTEM_TREES_IN_USR
    if str(path) in _SYSTEM_PARENTS or any(path.is_relative_to(tree) for tree in trees):
        return "/host" / path.relative_to("/")
    return path
