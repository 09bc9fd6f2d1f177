"""What the running kernel says of KPAC, in sysfs and in its log."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..names import inert

SYSFS = Path("/sys/kernel/kpac")

# A priority below 8 is the kernel's own, which no program can write.
_RECORD = re.compile(rb"[0-7],\d+,(\d+),[^;]*;kpac: (.*)")
_FAILED_CHECK = re.compile(
    r"(.*)\[(\d+)\]: (?:authentication failed|system call violation) at .*?, site (.*)"
)


@dataclass(frozen=True)
class Kernel:
    release: str
    service: bool
    hardware_pac: bool
    settings: dict[str, int | str]
    counters: dict[str, int | str]
    """Empty if they are hidden from this user."""


@dataclass(frozen=True)
class Failure:
    seconds_ago: int
    name: str
    pid: int
    site: str


def read_kernel() -> Kernel:
    features = re.search(r"^Features\s*:.*\bpaca\b", Path("/proc/cpuinfo").read_text(), re.M)
    values = _values(SYSFS), _values(SYSFS / "stats")
    return Kernel(os.uname().release, SYSFS.is_dir(), bool(features), *values)


def _values(directory: Path) -> dict[str, int | str]:
    values: dict[str, int | str] = {}
    for path in sorted(directory.glob("*")):
        with suppress(OSError):
            text = path.read_text().strip()
            values[path.name] = int(text) if text.isdigit() else text
    return values


def logged_failures() -> list[Failure] | None:
    """The oldest first; None if this user may not read the log."""
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        return list(filter(None, map(parse_record, _records(log))))
    finally:
        os.close(log)


def _records(log: int) -> Iterator[bytes]:
    with suppress(BlockingIOError):
        while True:
            with suppress(BrokenPipeError):  # Some were overwritten before they could be read.
                if not (record := os.read(log, 8192)):
                    return
                yield record


def parse_record(record: bytes) -> Failure | None:
    """/dev/kmsg escapes the backslashes of a line that is already escaped."""
    found = _RECORD.match(record)
    line = found and _FAILED_CHECK.match(inert(os.fsdecode(found[2])).replace("\\x5c", "\\"))
    if not found or not line:
        return None
    age = max(0, round(time.monotonic() - int(found[1]) / 1e6))
    return Failure(age, line[1], int(line[2]), line[3])
