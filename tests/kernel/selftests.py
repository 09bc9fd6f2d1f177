"""Building and running kernel/selftests."""

import re

from kpac_rewrite.vm.host import CROSS_COMPILE, CROSS_GCC, cache_dir, digest, make_once
from tests.kernel.boot import boot
from tests.support.tools import REPOSITORY, require, run_tool

KERNEL = REPOSITORY / "kernel"
ABI_HEADER = KERNEL / "src/arch/arm64/include/uapi/asm/kpac_abi.h"
SUITES = (
    *("signing", "report", "limit", "transparency", "mailbox", "table", "older", "keypage"),
    *("secrecy", "sampling", "budget", "service", "suspend", "presence", "syscalls", "features"),
)

_SOURCE = KERNEL / "selftests"
_TAP_LINE = re.compile(r"^(ok|not ok) \d+ (\w+)(?: # SKIP (.*))?$", re.MULTILINE)


def cases_of(suite):
    return re.findall(r"^TEST\((\w+)\)", (_SOURCE / f"{suite}.c").read_text(), re.MULTILINE)


def for_a_distribution():
    """The cases that need distro.config."""
    others = ("requests_survive_hibernation", "sample_by_the_pmu_shows_no_key")
    return [*cases_of("features"), *others]


def run_selftests(*chosen, append="", **machine):
    """Run "SUITE [CASE]..." for each of `chosen`, or else all suites.

    Gives {case: "passed", "failed" or the reason for a skip}, all output, and the kernel's log.
    """
    commands = {line: f"/{line}".split() for line in chosen or SUITES}
    results, log = boot(programs(), commands, append=f"KPAC_TEST_DISRUPTIVE=1 {append}", **machine)
    verdicts = {}
    for result in results.values():
        verdicts |= _parse_tap(result.text)
    return verdicts, "".join(result.text for result in results.values()), log


def programs():
    require("make", CROSS_GCC)
    sources = sorted(path for path in _SOURCE.iterdir() if path.is_file())
    key = digest(*(path.read_bytes() for path in [*sources, ABI_HEADER]))
    flags = [f"CROSS_COMPILE={CROSS_COMPILE}", "CFLAGS=-O2 -Wall -Wextra -Werror"]
    built = make_once(
        cache_dir("programs") / f"selftests-{key}",
        lambda to: run_tool("make", "-C", _SOURCE, "-j2", f"O={to}", *flags),
    )
    return {suite: (built / suite).read_bytes() for suite in SUITES}


def _parse_tap(text):
    verdicts = {
        name: reason or ("passed" if verdict == "ok" else "failed")
        for verdict, name, reason in _TAP_LINE.findall(text)
    }
    assert text.endswith(f"\n1..{len(verdicts)}\n"), text
    return verdicts
