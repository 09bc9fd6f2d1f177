"""The time of a file that changes and keeps its size, as an image does.

`rsync -a` and its like go by size and time, and would not deploy it. The present time would not be
reproducible, so it gets the nearest that they can tell from its other versions.
"""

from __future__ import annotations

from collections.abc import Collection

SECOND = 10**9
TICK = 2 * SECOND  # rsync compares whole seconds, and FAT and zip store even ones.


def telling_time(time: int, taken: Collection[int], epoch: int | None) -> int:
    """`time` or a later one, or an earlier one if `epoch` forbids that. Only that is in seconds."""
    steps = range(2 * len(taken) + 1)
    times = [time + sign * step * TICK for sign in (1, -1) for step in steps]
    allowed = (each for each in times if each >= 0 and (epoch is None or each <= epoch * SECOND))
    return next((each for each in allowed if all(abs(each - t) >= TICK for t in taken)), time)


def member_time(old: int, epoch: int | None) -> int:
    """The same for a member of a container, in seconds."""
    clamped = old if epoch is None else min(old, epoch)
    return telling_time(clamped * SECOND, [old * SECOND], epoch) // SECOND
