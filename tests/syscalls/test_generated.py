"""Random ways for a number to reach an svc. A binding that is too narrow stops the program."""

import random

import pytest

from kpac_rewrite import inspect
from kpac_rewrite.syscalls import SyscallCounts
from kpac_rewrite.verify import verify
from tests.kernel.boot import boot
from tests.support.tools import cross_compile
from tests.syscalls.helpers import PROGRAMS, bound

FUNCTIONS, BLOCKS = 300, 5
NUMBERS = (172, 173, 174, 176)  # getpid, getppid, getuid and getgid
HOLDERS = ("x0", "x8", "x9")


def instruction(choose):
    to, one, other = (choose(HOLDERS) for _ in range(3))
    return choose(
        [
            *[f"mov {to}, #{choose(NUMBERS)}"] * 3,
            *(f"mov {to}, {one}", f"mov w{to[1:]}, w{one[1:]}", f"sxtw {to}, w{one[1:]}"),
            f"tst x1, #{choose((1, 2, 4, 8))}; csel {to}, {one}, {other}, ne",
            f"stp {one}, {other}, [sp, #-16]!; ldr {to}, [sp], #16",
            "mov x12, x0; svc #0; mov x0, x12",
            "nop",
        ]
    )


def function(index, choose, with_fde):
    """x0, x8 and x9 always hold one of NUMBERS, and x1 chooses the path."""
    lines = [f"f{index}:", *[".cfi_startproc"] * with_fde]
    lines += [
        choose((f"mov {each}, x0", f"mov {each}, #{choose(NUMBERS)}")) for each in HOLDERS[1:]
    ]
    for block in range(BLOCKS):
        later = f".L{index}_{choose(range(block + 1, BLOCKS + 2))}"
        lines += [f".L{index}_{block}:", instruction(choose)]
        lines.append(choose((f"tbz x1, #{choose(range(4))}, {later}", f"b {later}", "", "")))
    lines += [f".L{index}_{BLOCKS}:", "svc #0", f".L{index}_{BLOCKS + 1}:", "ret"]
    if with_fde:
        lines.append(".cfi_endproc")
    callers = [f"g{index}:", *[".cfi_startproc"] * with_fde]
    callers += [choose((f"mov x0, #{choose(NUMBERS)}", "")), f"b f{index}"]
    return "\n".join([*lines, *callers, *[".cfi_endproc"] * with_fde])


@pytest.mark.guest
def test_bound_functions_make_the_calls_that_they_made(tmp_path):
    choose = random.Random(18).choice
    parts = [function(index, choose, index % 4 > 0) for index in range(FUNCTIONS)]
    table = [f".quad {name}{index}" for index in range(FUNCTIONS) for name in "fg"]
    parts += [".data", ".globl functions", "functions:", *table, ".quad 0"]
    (tmp_path / "all.S").write_text("\n".join([*parts, '.section .note.GNU-stack, ""\n']))
    sources = [PROGRAMS / "generated.c", tmp_path / "all.S"]
    original = cross_compile(sources, tmp_path / "all", "-static", "-s").read_bytes()

    files = {"original": original, "bound": bound(original)}
    counts = SyscallCounts.of(inspect(files["bound"]).syscalls)
    assert min(counts.one, counts.few, counts.callers, counts.open) > 10, counts
    assert not verify(files["bound"], original).problems
    results, _ = boot(files, {name: [f"/{name}"] for name in files})
    before, after = results.values()
    assert (after.status, after.text) == (0, before.text) and len(set(before.text.split())) > 30
