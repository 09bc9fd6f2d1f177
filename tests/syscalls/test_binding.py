"""What each shape of system call is bound to, and how the tools tell of it."""

import itertools
import json
import re

import jsonschema
import pytest

from kpac_rewrite import KpacError, Options, harden, inspect
from kpac_rewrite.explain import explain
from kpac_rewrite.rewriter.forms.syscall import immediate
from kpac_rewrite.syscalls import Binding, SyscallCounts, listed
from kpac_rewrite.verify import verify
from kpac_rewrite.verify.bindings import SVC, number_in
from kpac_rewrite.verify.disassembly import decode
from tests.cli.helpers import kpac, make_tree, program, put, report
from tests.kernel.selftests import ABI_HEADER
from tests.reports.samples import SCHEMA, closed
from tests.rewriter.kinds import musl_loader
from tests.support import debian
from tests.support.tools import cross_compile
from tests.syscalls.helpers import BOUND, FLAG, bound, built, word_at

GETPID, GETTID = 172, 178
SHAPES = {
    "plain": ("number", (GETPID,), "after", "none"),
    "copied": ("number", (GETPID,), "after", "none"),
    "looped": ("number", (GETPID,), "after", "none"),
    "two_paths": ("number", (GETPID, GETTID), "after", "none"),
    "selected": ("number", (GETPID, GETTID), "after", "none"),
    "jumped_over": ("number", (GETPID,), "after", "none"),
    "before_adrp": ("number", (GETPID,), "after", "none"),
    "before_test": ("number", (GETPID,), "after", "none"),
    "before_untaken_branch": ("number", (GETPID,), "after", "none"),
    "before_call": ("number", (GETPID,), "after", "none"),
    "two_that_join": ("number", (GETPID,), "after", "none"),
    "rejoined": ("number", (GETPID,), "after", "none"),
    "joins_at_call": ("number", (GETPID,), "none", "next_is_entered"),
    "before_adr": ("number", (GETPID,), "none", "next_cannot_move"),
    "before_epilogue": ("number", (GETPID,), "none", "next_cannot_move"),
    "loaded": ("open", (), "after", "none"),
    "computed": ("open", (), "after", "none"),
    "set_by_callee": ("open", (), "none", "next_cannot_move"),
    "keeps_x16": ("number", (GETPID,), "none", "no_spare_registers"),
    "next_is_taken": ("number", (GETPID,), "none", "address_taken"),
    "jumps_anywhere": ("number", (GETPID, GETTID), "after", "none"),
    "beside_wild_jump": ("number", (GETPID,), "none", "next_is_entered"),
    "restorer": ("none", (), "none", "sigreturn"),
    "takes_number": ("callers", (), "after", "none"),
    "gives_number": ("announces", (GETPID,), "none", "none"),
    "gives_unknown": ("announces", (), "none", "none"),
}
NUMBERS = [n for n in range(512) if not (245 <= n < 260 or 295 <= n < 424) or n in (400, 401)]


def by_function(data, options=BOUND):
    coverage = inspect(data, options, detail=True)
    return {
        coverage.names[each.function].decode(): (
            *(each.binding.name.lower(), each.numbers),
            *(each.check.name.lower(), each.why.name.lower()),
        )
        for each in listed(coverage.syscalls)
        if each.binding != Binding.BYPASSES
    }


def test_each_shape_gets_its_binding_and_a_constant_gets_none():
    assert by_function(built("shapes.S")) == SHAPES
    assert by_function(bound(built("shapes.S"))) == SHAPES


def test_a_function_that_is_left_out_keeps_its_words():
    options = Options(bind_syscalls=True, unprotect=("plain", "gives_number"))
    found = by_function(built("shapes.S"), options)
    assert found["plain"] == ("none", (), "none", "excluded")
    assert found["takes_number"][0] == "open" and "gives_unknown" not in found


def test_immediates_are_far_from_each_other_and_from_those_of_requests():
    codes = [immediate(number, proved) for number in NUMBERS for proved in (True, False)]
    assert min((a ^ b).bit_count() for a, b in itertools.combinations(codes, 2)) == 4
    assert min((a ^ b).bit_count() for a in codes for b in (0, *range(0x9AC, 0x9B2))) == 3


def test_the_kernel_the_rewriter_and_verify_know_the_same_immediates():
    header = ABI_HEADER.read_text().replace("\\\n", "")
    defines = dict(re.findall(r"#define KPAC_CALL_(\w+)\s+(.*)", header))
    base = int(defines["BASE"], 0)
    rows = [int(row, 0) for row in defines["ROWS"].strip("{}").split(",")]
    assert [immediate(1 << bit, True) ^ base for bit in range(9)] == rows
    assert immediate(0, False) ^ base == int(defines["UNPROVED"], 0)
    for proved in (True, False):
        known = {code: number_in(SVC | code << 5, proved) for code in range(1 << 16)}
        expected = {immediate(number, proved): number for number in range(512)}
        assert {code: n for code, n in known.items() if n is not None} == expected


@pytest.mark.parametrize("name", ["libc.so.6", "ld-linux-aarch64.so.1", "musl"])
def test_a_c_librarys_sites_stay_in_place_and_nearly_all_have_one_number_and_a_check(name):
    glibc = debian.package_files("libc6") / "usr/lib/aarch64-linux-gnu" / name
    original = (musl_loader() if name == "musl" else glibc).read_bytes()
    result = harden(original, BOUND)
    counts = SyscallCounts.of(result.coverage.syscalls)
    assert counts.one >= 0.97 * counts.total > 50
    assert (counts.callers, counts.announcers > 40) == ((0, False) if "ld-" in name else (2, True))
    assert not verify(bytes(result.data), original).problems
    assert counts.unchecked <= 0.04 * counts.total
    svcs = [each.address for each in listed(result.coverage.syscalls) if each.is_svc]
    assert {decode(word_at(result.data, at)).mnemonic for at in svcs} == {"svc"}


def test_too_many_sites_are_refused(tmp_path):
    (tmp_path / "a.S").write_text(".rept 50001; svc #0; .endr")
    library = cross_compile(tmp_path / "a.S", tmp_path / "a.so", "-shared", "-nostdlib")
    with pytest.raises(KpacError, match="more than the limit of 50,000 places"):
        harden(library.read_bytes(), BOUND)


def test_a_site_out_of_reach_of_the_stubs_keeps_its_number(tmp_path):
    (tmp_path / "gap.S").write_text('.section .far, "ax"; .space 1 << 20; .bss; .space 1 << 28')
    flags = ("-mbranch-protection=none", "-Wl,-z,separate-code", "-Wl,-z,max-page-size=4096")
    original = built("shapes.S", str(tmp_path / "gap.S"), *flags)
    data = bound(original)
    assert by_function(data)["plain"] == ("number", (GETPID,), "none", "out_of_reach")
    assert by_function(data)["takes_number"][0] == "open" and not verify(data, original).problems


def test_reports_count_and_list_them(tmp_path):
    path = put(tmp_path / "shapes", built("shapes.S"))
    document = report(path, FLAG)
    jsonschema.validate(document, closed(SCHEMA))
    expected = SyscallCounts(17, 3, 1, 3, 1, unchecked=7, announcers=1)._asdict()
    assert document["totals"]["syscalls"] == expected
    assert len(document["files"][0]["syscall_sites"]) == len(SHAPES) + 3  # An svc, two bypasses.
    text = kpac("report", path, FLAG, "--functions").stdout
    assert "17 of 25 bound to one number, 3 to a few, 1 by callers, 3 open, 1 left alone" in text
    assert "bound to 172 or 178, in selected\n" in text
    assert "syscalls" not in json.dumps(report(path)["totals"])


STRICT = [FLAG, "--strict-syscalls"]
LOSSES = {
    "nothing": (STRICT, []),
    "strict": ([FLAG], ["no longer refuses unbound system calls; add --strict-syscalls"]),
    "binding": ([], ["--strict-syscalls", "had 24 bound system calls and now has none"]),
    "a function": (
        [*STRICT, "--unprotect=selected"],
        ["may make any call rose from 4 to 5", "may be skipped rose from 8 to 9"],
    ),
    "the file": ([*STRICT, "--exclude=shapes"], ["was protected and is now left alone"]),
}


@pytest.mark.parametrize("lost", LOSSES)
def test_a_baseline_notices_what_is_lost(tmp_path, lost):
    flags, complaints = LOSSES[lost]
    tree = make_tree(tmp_path / "tree", {"shapes": built("shapes.S"), "app": program()})
    kpac("report", tree, *STRICT, "-o", tmp_path / "old.json")
    done = kpac(
        "report", tree, *flags, "--baseline", tmp_path / "old.json", status=lost != "nothing"
    )
    said = [line for line in done.stderr.splitlines() if "shapes: " in line]
    assert len(said) == len(complaints) and all(map(str.__contains__, said, complaints)), said


def test_a_baseline_misses_a_file_that_had_only_its_system_calls_protected(tmp_path):
    tree = make_tree(tmp_path / "tree", {"bare": built("nameless.S", "-static", "-nostdlib")})
    kpac("report", tree, FLAG, "-o", tmp_path / "old.json")
    flags = (FLAG, "--exclude=bare", "--baseline", tmp_path / "old.json")
    assert "bare: was protected and is now" in kpac("report", tree, *flags, status=1).stderr


def test_binding_for_the_first_time_is_no_regression(tmp_path):
    path = put(tmp_path / "shapes", built("shapes.S"))
    kpac("report", path, "-o", tmp_path / "old.json")
    assert "gate" not in kpac("report", path, *STRICT, "--baseline", tmp_path / "old.json").stderr


def test_explain_tells_the_binding():
    lines = list(explain(bound(built("shapes.S")), "keeps_x16", Options(), None))
    assert "system calls bound" in lines[0]
    assert any(line.endswith("a skip is not noticed: x16 or x17 may be in use") for line in lines)


def test_a_file_that_was_hardened_with_less_is_refused():
    with pytest.raises(KpacError, match="already hardened without --bind-syscalls"):
        harden(bytes(harden(built("shapes.S")).data), BOUND)
    with pytest.raises(KpacError, match="already hardened without --strict-syscalls"):
        bound(bound(built("shapes.S")), strict_syscalls=True)


@pytest.mark.parametrize("flags", [(), (FLAG, "--on-stock-kernel=run")])
def test_strict_mode_needs_binding_and_the_kernel(tmp_path, flags):
    path = put(tmp_path / "shapes", built("shapes.S"))
    said = kpac(path, "--in-place", "--strict-syscalls", *flags, status=2).stderr
    assert "--strict-syscalls needs" in said
