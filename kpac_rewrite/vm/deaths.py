"""Which of the processes that ended badly during a boot were services, under any init."""

from __future__ import annotations

import fnmatch
import os
import re
import signal
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kpac_rewrite.names import printable

INIT = "(init)"
"""The parent's name, if that is the first process."""

_CRASHES = {signal.SIGSEGV, signal.SIGILL, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE}
_CRASHES |= {signal.SIGTRAP, signal.SIGSYS}
_SUPERVISORS = (INIT, "runsv", "s6-supervise", "supervise", "supervise-daemo")
_NAME = 15  # Linux keeps no more of it.
_START_UP_SCRIPT = re.compile(r"S\d\d")
# These fail for the board's hardware, which the guest lacks. So does init's own child, on its tty.
_FOR_HARDWARE = ("*getty", "init", "mount", "swapon", "modprobe", "hwclock", "S??network")


class Death(NamedTuple):
    status: int
    """As wait(2) gives it, and not 0."""
    name: str
    parent: str


def of_services(deaths: Iterable[Death], allowed: Sequence[str]) -> Iterator[str]:
    """A line for each way in which a program has failed, unless one of these globs names it."""
    counts = Counter(f"{printable(d.name)} {how}" for d in deaths if (how := _how(d, allowed)))
    return (text + f", {count} times" * (count > 1) for text, count in counts.items())


def _how(death: Death, allowed: Sequence[str]) -> str | None:
    def is_among(globs: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(death.name, g) or death.name == g[:_NAME] for g in globs)

    if is_among(allowed):
        return None
    if os.WIFSIGNALED(death.status):
        number = os.WTERMSIG(death.status)
        return f"was killed by {signal.Signals(number).name}" if number in _CRASHES else None
    is_service = death.parent in _SUPERVISORS or _START_UP_SCRIPT.match(death.name)
    if is_service and not is_among(_FOR_HARDWARE):
        return f"exited with status {os.WEXITSTATUS(death.status)}"
    return None
