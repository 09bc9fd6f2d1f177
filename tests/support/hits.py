"""Instructions for a request in cached mode that does not trap."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from kpac_rewrite import Form, Options, Reason, harden_file
from tests.support.frontends import LOADER, libkpac
from tests.support.guest import run_batch
from tests.support.tools import cross_compile

_ADDED = Options(add_signing=True, unprotect=("*",), protect=("round_trip",))
_ANYWHERE = Options(on_stock_kernel="run")
_UNSIGNED = "-mbranch-protection=none"
STUBS = {
    "lean": ((), Options(), Reason.NONE),
    "saving": (("-DNOTHING_SPARE",), Options(), Reason.NO_SPARE_REGISTERS),
    "lean, runs anywhere": ((), _ANYWHERE, Reason.NONE),
    "saving, runs anywhere": (("-DNOTHING_SPARE",), _ANYWHERE, Reason.NO_SPARE_REGISTERS),
    "lean, by libkpac": ((), None, Reason.NONE),
    "saving, by libkpac": (("-DNOTHING_SPARE",), None, Reason.NO_SPARE_REGISTERS),
    "added": ((_UNSIGNED,), _ADDED, Reason.NONE),
    "added in a frame": ((_UNSIGNED, "-DFRAME=600"), _ADDED, Reason.NONE),
    "added in a frame over 4 KiB": ((_UNSIGNED, "-DFRAME=6000"), _ADDED, Reason.NONE),
    "added, saving": ((_UNSIGNED, "-DNOTHING_SPARE"), _ADDED, Reason.NO_SPARE_REGISTERS),
}
_NOISE = 2  # The clock is coarse.


class Costs(NamedTuple):
    """Each is the mean of a signing and a check, with the branch to the stub."""

    first_place: float
    second_place: float
    key_page: float


def request_costs(stubs=STUBS, append=""):
    """{kind of stub: Costs}"""
    with tempfile.TemporaryDirectory() as scratch:
        commands = {}
        for stub in stubs:
            flags, options, reason = STUBS[stub]
            original = cross_compile(Path(__file__).with_name("hit.c"), Path(scratch, stub), *flags)
            command = _protected(original, options, reason)
            commands[stub, "original"] = [original]
            commands[stub, "hit"] = command
            commands[stub, "miss"] = [*command, "miss"]
        results = run_batch(commands, cwd=scratch, icount=True, append=append)

    def costs(stub):
        plain, hits, misses = (
            _histogram(results[stub, run]) for run in ("original", "hit", "miss")
        )
        first = _commonest(hits)
        second = _commonest({cost: count for cost, count in hits.items() if cost > first + _NOISE})
        base = _commonest(plain)
        nop = _UNSIGNED not in STUBS[stub][0]  # Which the original runs at a compiler's site.
        return Costs(*((cost - base) / 2 + nop for cost in (first, second, _commonest(misses))))

    return {stub: costs(stub) for stub in stubs}


def _protected(program, options, reason):
    """The command that runs it hardened with `options`, or without any under libkpac."""
    if options is None:
        return [LOADER, "--preload", shutil.copy(libkpac(), program.parent), program]
    coverage = harden_file(program, f"{program}.hardened", options)
    patched = coverage.sites[coverage.sites["form"] != Form.SKIPPED]
    if patched["reason"].tolist() != [reason] * 2:
        raise RuntimeError(f"hit.c did not get two {program.name} stubs")
    return [f"{program}.hardened"]


def _histogram(result):
    return dict(map(int, line.split()) for line in result.text.splitlines())


def _commonest(histogram):
    return max(histogram, key=histogram.get)
