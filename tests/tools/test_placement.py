"""Where the new pieces go: debug files still line up, and stubs lie near a huge .bss."""

import lzma
import struct
import subprocess

import pytest

from kpac_rewrite import Form, Notice, Options, Reason, harden, harden_file, inspect
from kpac_rewrite.verify import verify
from tests.cli.helpers import put
from tests.rewriter.helpers import outcomes, parse, symbols
from tests.rewriter.kinds import LIBDIR, PROGRAM_KINDS, WORK
from tests.support import debian
from tests.support.guest import run_batch
from tests.support.release import SECOND, harden_with_release
from tests.support.tools import CROSS_COMPILE, cross_compile, require, run_tool

OBJCOPY, STRIP = CROSS_COMPILE + "objcopy", CROSS_COMPILE + "strip"
HUGE_BSS = "-DBSS=900000000"
LINKS = {
    "ld": ("gcc",),
    "ld-library": ("gcc", "-shared", "-fPIC"),
    "ld-static": ("gcc", "-static"),
    "ld-separate-code": ("gcc", "-Wl,-z,separate-code"),
    "ld-huge-bss": ("gcc", HUGE_BSS, "-static"),
    "gold": ("gcc", "-fuse-ld=gold"),
    "lld": ("clang", "-fuse-ld=lld"),
    "lld-huge-bss": ("clang", "-fuse-ld=lld", HUGE_BSS),
}


def places(path, addresses, *flags):
    return run_tool("eu-addr2line", *flags, "-e", path, *map(hex, addresses))


@pytest.fixture(scope="module", params=LINKS)
def split(request, tmp_path_factory):
    """A stripped program, its debug file, and the address of a few functions."""
    program = tmp_path_factory.mktemp("split") / "work"
    compiler, *flags = LINKS[request.param]
    cross_compile(WORK, program, "-g", *flags, compiler=compiler)
    where = symbols(program.read_bytes())
    debug = program.with_suffix(".debug")
    run_tool(OBJCOPY, "--only-keep-debug", program, debug)
    run_tool(STRIP, program)
    return program, debug, [where[name].start for name in ("fibonacci", "compare", "main")]


def test_elfutils_reads_a_separate_debug_file(split):
    program, debug, addresses = split
    linked, hardened = program.with_name("linked"), program.with_name("hardened")
    run_tool(OBJCOPY, f"--add-gnu-debuglink={debug}", program, linked)
    expected = places(linked, addresses, "--functions")
    assert expected.split()[::2] == ["fibonacci", "compare", "main"]
    coverage = harden_file(linked, hardened)
    assert places(hardened, addresses, "--functions") == expected
    if Notice.STRIP_FIRST not in coverage.notices:
        run_tool(STRIP, hardened)
        assert places(hardened, addresses, "--functions") == expected


def test_elfutils_reads_minidebuginfo(split):
    program, debug, addresses = split
    mini, packed = program.with_name("mini"), program.with_name("mini.xz")
    packed.write_bytes(lzma.compress(debug.read_bytes()))
    run_tool(OBJCOPY, f"--add-section=.gnu_debugdata={packed}", program, mini)
    original = mini.read_bytes()
    harden_file(mini, mini)
    assert not verify(mini.read_bytes(), original).problems
    assert places(mini, addresses, "--symbols").split()[::2] == ["fibonacci", "compare", "main"]


@pytest.mark.guest
def test_a_program_with_minidebuginfo_still_checks_the_kernel_first(tmp_path):
    program = cross_compile(WORK, tmp_path / "work", "-static")
    (tmp_path / "mini.xz").write_bytes(lzma.compress(b""))
    run_tool(OBJCOPY, f"--add-section=.gnu_debugdata={tmp_path}/mini.xz", program)
    harden_file(program, program, Options("svc"))
    result = run_batch({"work": [program]}, cwd=tmp_path, service_cores=0)["work"]
    assert (result.status, result.text[-5:]) == (0, "done\n")
    require("qemu-aarch64")  # It knows nothing of KPAC, as a stock kernel.
    refused = subprocess.run(["qemu-aarch64", program], capture_output=True)
    assert (refused.returncode, refused.stdout) == (126, b"")


def test_elfutils_reads_the_debug_file_of_debians_libc(system_root, tmp_path):
    libc = system_root / LIBDIR / "libc.so.6"
    harden_file(libc, tmp_path / "libc.so.6")
    table = parse(libc.read_bytes()).get_section_by_name(".dynsym")
    addresses = [table.get_symbol_by_name(name)[0]["st_value"] for name in ("qsort_r", "getenv")]
    flags = ("-f", f"--debuginfo-path={debian.package_files('libc6-dbg')}/usr/lib/debug")
    expected = places(libc, addresses, *flags)
    assert "getenv.c" in expected
    assert places(tmp_path / "libc.so.6", addresses, *flags) == expected


def test_verify_rejects_a_first_segment_that_has_grown(tmp_path):
    original = cross_compile(WORK, tmp_path / "work", "-Wl,-z,separate-code").read_bytes()
    data = bytearray(harden(original).data)
    types = [segment["p_type"] for segment in parse(data).iter_segments()]
    sizes = parse(data)["e_phoff"] + 56 * types.index("PT_LOAD") + 32
    struct.pack_into("<2Q", data, sizes, *(n + 8 for n in struct.unpack_from("<2Q", data, sizes)))
    problem = verify(bytes(data), original).problems[0]
    assert (problem.address, problem.text) == (0, "this program header is lost or has changed")


def test_strip_keeps_the_zeroed_table_that_start_up_code_reads(tmp_path):
    libc = debian.package_files("libc6-dev") / LIBDIR
    flags = ("-static", "-fuse-ld=lld", f"-B{libc}", f"-L{libc}")
    program = cross_compile(WORK, tmp_path / "work", *flags, compiler="clang")
    old = parse(program.read_bytes()).get_section_by_name(".eh_frame")
    harden_file(program, program)
    run_tool(STRIP, program)
    stripped = program.read_bytes()
    (offset,) = parse(stripped).address_offsets(old["sh_addr"], old["sh_size"])
    assert not any(stripped[offset : offset + old["sh_size"]])


def test_verify_rejects_the_second_releases_segment_over_a_read_only_one(tmp_path):
    program = PROGRAM_KINDS["rosegment"](tmp_path / "throw")
    old = harden_with_release(program, tmp_path / "old", commit=SECOND)
    problem = verify(old.read_bytes()).problems[0]
    assert problem.address == 0x10000
    assert problem.text == "this segment overlaps the one before it, or is out of order"


def test_a_program_that_copies_itself_as_bun_does_gets_no_segment(tmp_path):
    marked = put(tmp_path / "bun.c", b'__attribute__((section(".bun"))) long compiled = 1;\n')
    program = cross_compile([WORK, marked], tmp_path / "bun")
    original = program.read_bytes()
    result = harden(original, Options(add_signing=True, bind_syscalls=True))
    assert bytes(result.data) == original
    assert (result.coverage.protected, result.coverage.missed > 3) == (0, True)
    assert Reason.COPIES_ITSELF in result.coverage.sites["reason"]
    assert not verify(original, original).problems
    old = harden_with_release(program, tmp_path / "old", commit=SECOND).read_bytes()
    assert "Bun overwrites this segment" in verify(old).problems[0].text


def test_no_program_header_leads_a_tracer_to_the_stale_sframe_table(tmp_path):
    def types(data):
        return [segment["p_type"] for segment in parse(data).iter_segments()]

    flags = ("-mbranch-protection=none", "-Wa,--gsframe")
    original = cross_compile(WORK, tmp_path / "work", *flags).read_bytes()
    hardened = bytes(harden(original, Options(add_signing=True)).data)
    sframe = {"PT_GNU_SFRAME", 0x6474E554}
    assert sframe & {*types(original)} and not sframe & {*types(hardened)}
    assert not verify(hardened, original).problems


def many_frames(path, *flags):
    """Eight functions with one frame size, and 600 that each need stubs of their own."""
    sizes = {f"common{n}": 16 for n in range(8)}
    sizes |= {f"rare{n}": 32 + 16 * (n % 240) for n in range(600)}
    lines = []
    for number, (name, size) in enumerate(sizes.items()):
        slot = 8 if size == 16 else 8 * (number // 240)
        lines += [
            f".type {name}, %function; {name}: .cfi_startproc; paciasp; .cfi_negate_ra_state",
            f"sub sp, sp, #{size}; .cfi_def_cfa_offset {size}",
            f"str x30, [sp, #{slot}]; .cfi_offset x30, {slot - size}",
            "add x0, x0, #1",
            f"ldr x30, [sp, #{slot}]; .cfi_restore x30",
            f"add sp, sp, #{size}; .cfi_def_cfa_offset 0",
            f"autiasp; .cfi_negate_ra_state; ret; .cfi_endproc; .size {name}, . - {name}",
        ]
    lines += [".global _start; _start: mov x0, #0", *(f"bl {name}" for name in sizes)]
    lines += ["sub x0, x0, #600; mov x8, #93; svc #0", ".bss; .skip 900000000", ""]
    path.with_suffix(".s").write_text("\n".join(lines))
    flags = ("-nostdlib", "-static", "-fuse-ld=lld", *flags)
    return cross_compile(path.with_suffix(".s"), path, *flags, compiler="clang")


def test_the_most_used_stubs_go_near_and_the_rest_get_a_warning(tmp_path):
    original = many_frames(tmp_path / "many").read_bytes()
    result = harden(original, Options("rcsc"))
    where = symbols(original)
    for number in range(8):
        assert outcomes(result.coverage, where[f"common{number}"]) == ["sign call", "auth call"]
    assert min(result.coverage.count(Form.CALL), result.coverage.count(Form.SVC)) > 50
    assert Notice.FAR_FROM_STUBS in result.coverage.notices
    assert not verify(bytes(result.data), original).problems
    assert inspect(result.data).notices == result.coverage.notices


@pytest.mark.guest
def test_a_program_with_only_some_stubs_runs(tmp_path):
    program = many_frames(tmp_path / "many")
    coverage = harden_file(program, program)
    result = run_batch({"many": [program]}, cwd=tmp_path, memory=2048, service_cores=0)["many"]
    assert result.status == 8
    assert result.stats["svc_ops"] - result.stats["cache_misses"] == coverage.count(Form.SVC) + 1


@pytest.mark.parametrize("race_free", [False, True])
def test_verify_finds_a_changed_byte_after_inserted_padding(tmp_path, race_free):
    flags = ("-fuse-ld=lld", HUGE_BSS)
    original = cross_compile(WORK, tmp_path / "work", *flags, compiler="clang").read_bytes()
    result = harden(original, Options(race_free=race_free))
    assert (result.coverage.count(Form.SVC), result.coverage.notices) == (0, ())
    data = bytearray(result.data)
    before, after = (parse(file).get_section_by_name(".data") for file in (original, data))
    assert after["sh_offset"] - before["sh_offset"] == 65536
    assert not verify(bytes(data), original).problems
    data[after["sh_offset"]] ^= 1
    assert [p.address for p in verify(bytes(data), original).problems] == [after["sh_addr"]]
