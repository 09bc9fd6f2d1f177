"""A frame that is handed to other code keeps its plain return address. A variable is no frame."""

import re
from pathlib import Path

import pytest

from kpac_rewrite import Options, harden, harden_file
from kpac_rewrite.verify import verify
from tests.adding.test_refusals import ADDING, VERDICTS, reasons
from tests.rewriter.emulator import Machine
from tests.rewriter.helpers import stripped_copy, symbols
from tests.support.guest import run_batch
from tests.support.release import SECOND, harden_with_release
from tests.support.tools import cross_compile

PROGRAMS = Path(__file__).with_name("programs")
ROUTINES = PROGRAMS / "handed.S"
NAMES = re.findall(rf"(?:begin\t|FRAME\()((?:{VERDICTS})_\w+)", ROUTINES.read_text())
UNSEEN = (
    "shared_frame_passes_all_arguments",
    "shared_frame_passes_it_in_a_variable",
    "shared_frame_passes_it_later",
    "shared_frame_passes_it_from_afar",
    "shared_frame_passes_it_in_a_vector",
    "shared_frame_passes_it_in_a_lane",
    "shared_frame_selects_it",
    "shared_frame_points_before_it_saves",
    "slot_reader_has_a_callee_read_past_a_variable",
    "slot_reader_has_a_callee_read_from_the_top",
)
"""`verify` follows a pointer less far than the rewriter, as docs/verify.md says."""

UNSIGNED, SIGNED = ("-mbranch-protection=none",), ("-mbranch-protection=pac-ret", "-DSIGNED")
BUILDS = {
    "gcc": ("gcc", UNSIGNED),
    "gcc-O0": ("gcc", (*UNSIGNED, "-O0")),
    "gcc-tail": ("gcc", (*UNSIGNED, "-DTAIL")),
    "clang": ("clang", UNSIGNED),
    "gcc-signed": ("gcc", SIGNED),
    "clang-signed": ("clang", SIGNED),
}


def build(path, *flags):
    return cross_compile(ROUTINES, path, "-nostdlib", "-static", "-eone", *flags)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("handing")
    build(directory / "routines")
    for name, (compiler, flags) in BUILDS.items():
        cross_compile(PROGRAMS / "frames.c", directory / name, *flags, compiler=compiler)
    return directory


@pytest.fixture(scope="module")
def earlier(directory, tmp_path_factory):
    """From a release that signed all of them."""
    target = tmp_path_factory.mktemp("earlier") / "out"
    return harden_with_release(directory, target, "--add-signing", commit=SECOND)


def test_a_last_call_does_not_run_on_into_the_entry_point(tmp_path):
    """Older toolchains put `main` before a `_start` that has no FDE, and that passes SP on."""
    (tmp_path / "start.s").write_text("""
        main: stp x29, x30, [sp, #-16]!; mov x29, sp; cbz x0, 1f; ldp x29, x30, [sp], #16; ret
        1: bl stop
        .global _start; _start: mov x29, #0; mov x30, #0; add x2, sp, #8; mov x6, sp
        bl main; bl stop
        stop: br x3
    """)
    path = cross_compile(tmp_path / "start.s", tmp_path / "start", "-nostdlib", "-static", "-s")
    hardened = harden(path.read_bytes(), ADDING)
    assert hardened.coverage.protected == 2
    assert not verify(bytes(hardened.data), path.read_bytes()).problems


@pytest.mark.parametrize("flags", [(), ("-DNO_RULES",)])
def test_each_routine_gets_its_reason_and_works_as_before(tmp_path, flags):
    path = build(tmp_path / "routines", *flags)
    addresses, hardened = symbols(path.read_bytes()), harden(path.read_bytes(), ADDING)
    found = {name: reasons(hardened.coverage, addresses[name]) for name in NAMES}
    assert found == {name: {re.match(VERDICTS, name)[0]} for name in NAMES}
    for original in (path.read_bytes(), stripped_copy(path).read_bytes()):
        data = harden(original, ADDING).data
        machine = Machine(data)
        assert [n for n in NAMES if machine.call(addresses[n].start, 1, None)[0][0] != 1] == []
        assert not verify(bytes(data), original).problems


@pytest.mark.parametrize("name", BUILDS)
def test_only_the_functions_that_hand_a_frame_on_are_skipped(directory, name):
    original = (directory / name).read_bytes()
    hardened, addresses = harden(original, ADDING), symbols(original)
    for function in ("shows_its_record", "suspend"):
        assert "protected" not in (found := reasons(hardened.coverage, addresses[function]))
        assert found
    for function in ("main", "coroutine"):
        assert reasons(hardened.coverage, addresses[function]) == {"protected"}
    assert not verify(bytes(hardened.data), original).problems


def test_a_signed_function_may_show_its_record_to_a_callee_that_strips(tmp_path):
    source = tmp_path / "strips.s"
    source.write_text("""
        .global shows; .type shows, %function; .type reads, %function
        shows: paciasp; stp x29, x30, [sp, #-16]!; mov x29, sp; mov x0, x29; bl reads
        ldp x29, x30, [sp], #16; autiasp; ret
        reads: mov x1, x30; ldr x30, [x0, #8]; xpaclri; mov x0, x30; ret x1
    """)
    data = cross_compile(source, tmp_path / "strips", "-nostdlib", "-shared").read_bytes()
    assert harden(data).coverage.protected == 2


def rejected(directory, earlier, name):
    """The functions in which `verify` finds a frame that is handed on."""
    original = (directory / name).read_bytes()
    problems = verify((earlier / name).read_bytes(), original).problems
    places = [each.address for each in problems if "hands on a frame" in each.text]
    return {f for f, where in symbols(original).items() if any(at in where for at in places)}


def test_verify_rejects_the_routines_that_an_earlier_release_signed(directory, earlier):
    expected = {name for name in NAMES if re.match("shared|slot", name)} - set(UNSEEN)
    assert rejected(directory, earlier, "routines") == expected


@pytest.mark.parametrize("name", ["gcc", "gcc-O0", "clang"])
def test_verify_rejects_the_programs_that_it_signed(directory, earlier, name):
    assert rejected(directory, earlier, name) == {"shows_its_record", "suspend"}


def test_verify_rejects_a_routine_that_never_reloads(earlier):
    problems = verify((earlier / "gcc-tail").read_bytes()).problems
    assert any("leaves the function" in each.text for each in problems)


@pytest.mark.guest
def test_the_programs_run_as_before(directory, shell_root, tmp_path):
    for name in BUILDS:
        harden_file(directory / name, tmp_path / name, Options(add_signing="signed" not in name))
    results = run_batch({name: [f"./{name}"] for name in BUILDS}, root=shell_root, cwd=tmp_path)
    for name, result in results.items():
        assert (result.status, result.text) == (0, "found\nping\npong\nping\npong\n"), name
        assert result.site_requests(), name
