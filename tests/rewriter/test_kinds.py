"""Every ordinary kind of ELF file is hardened, runs, and survives the tools that come after."""

import os
import re
import shutil
import subprocess
from itertools import pairwise

import pytest

from kpac_rewrite import Form, Notice, Options, harden_file, restore
from kpac_rewrite.verify import verify
from tests.rewriter import helpers, kinds
from tests.rewriter.helpers import PROGRAMS, VARIANTS, hardened_copy
from tests.rewriter.kinds import LIBRARY_KINDS, PROGRAM_KINDS, command
from tests.support import debian
from tests.support.guest import PAC_CPU, SIGILL_STATUS, run_batch
from tests.support.tools import CROSS_COMPILE, require, run_tool

KINDS = {**PROGRAM_KINDS, **LIBRARY_KINDS}
MODES = ("svc", "rcsc", "cached")
WITH_SECTIONS = [k for k in KINDS if not re.search("sectionless|forgotten|metadata-leaf", k)]
LAYOUTS = [k for k in WITH_SECTIONS if not re.match("gcc-(?!O2)|clang-(?!O2)|no-meta", k)]
LATER_TOOLS = {
    "strip": [CROSS_COMPILE + "strip"],
    "llvm-strip": ["llvm-strip"],
    "eu-strip": ["eu-strip"],
    "patchelf": ["patchelf", "--set-rpath", "/a/longer/path/than/there/is/room/for"],
}
TABLE_MOVES = {"rosegment", "static", "static-bss-300m", "signed-static", "musl-static"}
"""What follows their program headers cannot move."""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kinds")
    for name, build in KINDS.items():
        build(directory / name)
    harden_file(kinds.musl_loader(), directory / "ld-musl")
    kinds.library_user(directory / "library")
    return directory


@pytest.fixture(scope="module")
def hardened(directory):
    return {(k, mode): hardened_copy(directory / k, mode) for k in KINDS for mode in MODES}


@pytest.fixture(scope="module")
def results(directory, hardened, system_root):
    commands = {(kind, None): command(kind, directory / kind) for kind in KINDS}
    for (kind, mode), (path, coverage) in hardened.items():
        commands[kind, mode] = command(kind, path)
        if mode != "cached":
            continue
        commands[kind, "attack"] = [*command(kind, path), "attack"]
        if kind in LAYOUTS and Notice.STRIP_FIRST not in coverage.notices:
            for tool, argv in LATER_TOOLS.items():
                if tool != "patchelf" or "static" not in kind.removesuffix("static-libgcc"):
                    changed = shutil.copy(path, directory / f"{kind}.{tool}")
                    run_tool(*argv, changed)
                    commands[kind, tool] = command(kind, changed)
    libraries = directory / "ldconfig"
    libraries.mkdir()
    for kind in LIBRARY_KINDS:
        shutil.copy(hardened[kind, "cached"][0], libraries / f"lib{kind}.so")
    cache = f"-C /tmp/cache -f /dev/null {libraries}"
    commands["ldconfig"] = f"/usr/sbin/ldconfig -X {cache} && /usr/sbin/ldconfig -p {cache}"
    return run_batch(commands, root=system_root, cwd=directory, memory=4096, service_cores=0)


@pytest.mark.guest
@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_in_every_mode(results, kind):
    original = results[kind, None]
    assert original.status == 0
    assert original.text.endswith("done\n")
    for mode in MODES:
        assert (results[kind, mode].status, results[kind, mode].text) == (0, original.text)
        assert results[kind, mode].site_requests(checks=2) > 0


@pytest.mark.guest
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_protected(results, hardened, kind):
    coverage, attacked = hardened[kind, "cached"][1], results[kind, "attack"]
    assert coverage.protected >= 3
    assert (attacked.status, attacked.stats["auth_failures"]) == (SIGILL_STATUS, 1)
    has_no_room = kind == "bss-3g"  # With 4 KiB pages there is no gap after the code.
    assert (coverage.count(Form.SVC) > 0) == has_no_room
    assert (Notice.FAR_FROM_STUBS in coverage.notices) == has_no_room
    # Among all of libc's constants, one may by chance read as a load of some site's word.
    assert coverage.missed <= (kind == "sectionless-static") * 3 or kind == "no-metadata-leaf"


@pytest.mark.parametrize("kind", KINDS)
def test_verify_accepts_it(directory, hardened, kind):
    for mode in MODES:
        data = hardened[kind, mode][0].read_bytes()
        assert not verify(data, (directory / kind).read_bytes()).problems


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_restored_bit_for_bit(directory, hardened, kind):
    for mode in MODES:
        restored = restore(hardened[kind, mode][0].read_bytes())
        assert bytes(restored.data) == (directory / kind).read_bytes()


@pytest.mark.guest
@pytest.mark.parametrize("kind", LAYOUTS)
def test_it_survives_later_tools_or_warns(results, hardened, kind):
    assert (Notice.STRIP_FIRST in hardened[kind, "cached"][1].notices) == (kind in TABLE_MOVES)
    survivors = {tool: results[kind, tool] for tool in LATER_TOOLS if (kind, tool) in results}
    assert len(survivors) >= 3 or kind in TABLE_MOVES
    for tool, result in survivors.items():
        assert (result.status, result.text) == (0, results[kind, None].text), tool
        assert result.site_requests() > 0, tool


@pytest.mark.guest
def test_ldconfig_accepts_the_libraries(results):
    assert (results["ldconfig"].status, results["ldconfig"].stderr) == (0, b"")
    for kind in LIBRARY_KINDS:
        assert f"lib{kind}.so (libc6,AArch64)" in results["ldconfig"].text


def complaints(path):
    require("eu-elflint")
    done = subprocess.run(["eu-elflint", "--gnu-ld", path], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return set(re.sub(r"0x[0-9a-f]+| *\d+", "N", done.stdout + done.stderr).splitlines())


@pytest.mark.parametrize("kind", WITH_SECTIONS)
def test_elflint_has_no_new_complaint(directory, hardened, kind):
    assert complaints(hardened[kind, "cached"][0]) - {"No errors"} <= complaints(directory / kind)


@pytest.mark.parametrize("name", ["libc.so.6", "ld-linux-aarch64.so.1", "libstdc++.so.6"])
def test_elflint_has_no_new_complaint_about_debians_libraries(system_root, tmp_path, name):
    original = system_root / kinds.LIBDIR / name
    harden_file(original, tmp_path / name)
    assert complaints(tmp_path / name) - {"No errors"} <= complaints(original)


@pytest.mark.parametrize("kind", KINDS)
def test_the_layout_suits_every_page_size_and_stays_small(directory, hardened, kind):
    before = helpers.parse((directory / kind).read_bytes())
    path, coverage = hardened[kind, "cached"]
    after = helpers.parse(path.read_bytes())
    old, new = ([s.header for s in elf.iter_segments("PT_LOAD")] for elf in (before, after))
    assert new[0] == old[0]  # elfutils finds its way in a debug file by this one's end.
    added = [s for s in new if s.p_vaddr not in [s.p_vaddr for s in old]]
    assert len(new) - len(old) == len(added) <= 2
    assert all((s.p_vaddr - s.p_offset) % 65536 == 0 for s in added)
    for low, high in pairwise(new):
        if (
            low in added or high in added
        ) and low.p_vaddr + low.p_memsz - 1 >> 16 == high.p_vaddr >> 16:
            assert low.p_flags == high.p_flags
            assert low.p_vaddr - low.p_offset == high.p_vaddr - high.p_offset
    assert coverage.hardened_size < 1.25 * coverage.original_size + 250_000

    def notes(elf):
        found = (note for s in elf.iter_segments("PT_NOTE") for note in s.iter_notes())
        return [note["n_desc"] for note in found if note["n_type"] == "NT_GNU_BUILD_ID"]

    assert notes(after) == notes(before)
    assert len(list(after.iter_segments("PT_GNU_STACK"))) == 1


@pytest.mark.guest
def test_a_debian_program_keeps_bti_and_runs_on_a_cpu_that_has_it(system_root, tmp_path):
    original = system_root / "usr/bin/sort"
    assert "BTI" in run_tool("readelf", "--notes", original)
    for mode in MODES:
        assert harden_file(original, tmp_path / mode, VARIANTS[mode]).notices == ()
        assert "BTI" in run_tool("readelf", "--notes", tmp_path / mode)
    for tool, argv in LATER_TOOLS.items():  # Here the new segment has taken a PT_NOTE's place.
        run_tool(*argv, shutil.copy(tmp_path / "cached", tmp_path / tool))
    commands = {name: f"printf 'b\\na\\n' | ./{name}" for name in (*MODES, *LATER_TOOLS)}
    for result in run_batch(commands, root=system_root, cwd=tmp_path, cpu=PAC_CPU).values():
        assert (result.status, result.text) == (0, "a\nb\n")


@pytest.mark.guest
def test_stubs_that_fill_the_old_tables_space_survive_later_tools(system_root, tmp_path):
    original = debian.package_files("bash", debian.UNSIGNED_SUITE) / "bin/bash"
    harden_file(original, tmp_path / "bash", Options(add_signing=True))
    before, after = (helpers.parse(path.read_bytes()) for path in (original, tmp_path / "bash"))
    old = sum(before.get_section_by_name(n)["sh_size"] for n in (".eh_frame", ".eh_frame_hdr"))
    new = sum(after.get_section_by_name(n)["sh_size"] for n in (".kpac.front", ".eh_frame_hdr"))
    assert 0.9 * old < new <= old + 8
    assert complaints(tmp_path / "bash") - {"No errors"} <= complaints(original)
    for tool, argv in LATER_TOOLS.items():
        run_tool(*argv, shutil.copy(tmp_path / "bash", tmp_path / tool))
        assert not verify((tmp_path / tool).read_bytes()).problems, tool
    commands = {name: [f"./{name}", "-c", "echo {1..3}"] for name in ("bash", *LATER_TOOLS)}
    for result in run_batch(commands, root=system_root, cwd=tmp_path).values():
        assert (result.status, result.text) == (0, "1 2 3\n")


@pytest.mark.guest
@pytest.mark.full
def test_a_cgo_program_runs(tmp_path):
    require("go")
    settings = {"GOARCH": "arm64", "CGO_ENABLED": "1", "CC": CROSS_COMPILE + "gcc"}
    settings["CGO_CFLAGS"] = "-O2 -mbranch-protection=pac-ret"
    run_tool("go", "build", "-o", tmp_path / "cgo", PROGRAMS / "cgo.go", env=os.environ | settings)
    commands = {mode: [hardened_copy(tmp_path / "cgo", mode)[0]] for mode in VARIANTS}
    for mode, result in run_batch(commands, cwd=tmp_path).items():
        assert (result.status, result.text) == (0, "100 done\n")
        if mode in ("svc", "rcsc"):
            assert result.stats["svc_ops"] + result.stats["rcsc_ops"] >= 100
        else:  # The table and the key page answer most requests, unseen.
            assert result.stats["cache_misses"] > 0
