"""Runtimes that read their own frames are known by their content, and count as unprotected."""

from pathlib import Path

import pytest

from kpac_rewrite import Form, Notice, Options, Reason, harden, inspect
from kpac_rewrite.coverage import EXPECTED
from kpac_rewrite.results import Counts, function_symbol
from kpac_rewrite.verify import verify
from tests.rewriter.kinds import LIBDIR, WORK
from tests.support import debian
from tests.support.guest import run_batch
from tests.support.tools import cross_compile, run_tool

PROGRAMS = Path(__file__).with_name("programs")
UNSIGNED = "-mbranch-protection=none"
ADDING = Options(add_signing=True)


def library(directory, source, *flags):
    (directory / "more.c").write_text(source)
    sources = [WORK, directory / "more.c"]
    return cross_compile(sources, directory / "lib.so", "-shared", "-fPIC", "-s", *flags)


def check_left_alone(path, reason, options=ADDING):
    data = path.read_bytes()
    hardened, coverage = harden(data, options)
    counts = Counts.of(coverage)
    assert counts.missed_functions > counts.protected_functions == 0
    assert reason in coverage.sites["reason"]
    assert reason.remedy != EXPECTED
    assert verify(bytes(hardened), data).problems == ()
    return hardened


@pytest.mark.parametrize("flags", [[], [UNSIGNED]])
@pytest.mark.parametrize(
    "symbol", ["coreclr_initialize", "jitStartup", "g_dacTable", "DotNetRuntimeInfo"]
)
def test_coreclr_is_known_by_what_it_exports(tmp_path, symbol, flags):
    check_left_alone(library(tmp_path, f"int {symbol} = 1;", *flags), Reason.MANAGED_STACK)


def test_a_compiled_image_of_mono_is_left_alone(tmp_path):
    image = library(tmp_path, "int mono_aot_file_info = 1;", UNSIGNED)
    check_left_alone(image, Reason.MANAGED_STACK)


@pytest.mark.parametrize("symbol", ["coreclr_initialize", "mono_aot_file_info", "oatlastword"])
def test_a_file_that_only_looks_such_a_symbol_up_is_protected(tmp_path, symbol):
    host = library(tmp_path, f'const char wanted[] = "{symbol}";', UNSIGNED)
    counts = Counts.of(inspect(host.read_bytes(), ADDING))
    assert counts.protected_functions > 2 * counts.missed_functions


@pytest.mark.parametrize("flags", [[], ["-fno-plt"]])
def test_only_the_functions_that_call_mcount_are_left_alone(tmp_path, flags):
    source = PROGRAMS / "depth.c"
    traced = cross_compile(WORK, tmp_path / "work.o", "-c", "-pg", "-Dmain=traced", *flags)
    flags = ["-Dunw_backtrace=backtrace"]
    program = cross_compile([source, traced], tmp_path / "program", *flags).read_bytes()
    hardened, coverage = harden(program, detail=True)
    fates = {
        function_symbol(coverage, site["function"]): site["form"] == Form.SKIPPED and site["reason"]
        for site in coverage.sites
    }
    assert fates["traced"] == fates["fibonacci"] == Reason.CALLS_MCOUNT
    assert not fates["main"]
    assert verify(bytes(hardened), program).problems == ()


@pytest.fixture(scope="module")
def unwinding(tmp_path_factory):
    """Programs that count their frames with the nongnu libunwind, and the renamed library."""
    directory = tmp_path_factory.mktemp("libunwind")
    renamed = directory / "libunwind-0123abcd.so.8"
    shared = debian.package_files("libunwind8", "bookworm") / LIBDIR / "libunwind.so.8"
    run_tool("patchelf", "--set-soname", renamed.name, "--output", renamed, shared)
    archives = [
        debian.package_files(f"lib{name}-dev", "bookworm") / LIBDIR / f"lib{name}.a"
        for name in ("unwind", "lzma")
    ]
    linked = [renamed, f"-Wl,-rpath,{directory},--allow-shlib-undefined"]
    builds = {
        "signed": archives,
        "static": [*archives, UNSIGNED],
        "renamed": [*linked, UNSIGNED],
        "backtrace": [*linked, UNSIGNED, "-Dunw_backtrace=backtrace"],
    }
    programs = {
        name: cross_compile(PROGRAMS / "depth.c", directory / name, "-s", *flags)
        for name, flags in builds.items()
    }
    return programs, renamed


def test_the_nongnu_libunwind_is_found_by_its_content(unwinding):
    programs, renamed = unwinding
    for path in (*programs.values(), renamed):
        hardened = check_left_alone(path, Reason.NONGNU_UNWINDER)
        assert Notice.NONGNU_LIBUNWIND in inspect(hardened).notices


def test_the_user_may_prefer_protection(unwinding):
    data = unwinding[0]["signed"].read_bytes()
    coverage = inspect(data, Options(protect=("*",)))
    assert coverage.protected > coverage.missed == 0
    assert Notice.NONGNU_LIBUNWIND in coverage.notices


def test_a_file_that_unwinds_other_processes_is_protected(tmp_path):
    tracer = library(tmp_path, "void _Uaarch64_step(void); void *step = _Uaarch64_step;")
    coverage = inspect(tracer.read_bytes())
    assert coverage.protected > coverage.missed == 0
    assert Notice.NONGNU_LIBUNWIND in coverage.notices


def test_verify_wants_a_sign_of_the_runtime(unwinding):
    hardened = bytes(harden(unwinding[0]["renamed"].read_bytes(), ADDING).data)
    problems = verify(hardened.replace(b"unw_backtrace", b"another_thing")).problems
    assert "nongnu_unwinder, does not hold" in problems[0].text


@pytest.mark.guest
def test_the_nongnu_libunwind_finds_as_many_frames(unwinding, tmp_path):
    programs, renamed = unwinding
    lzma = debian.package_files("liblzma5", "bookworm") / "lib/aarch64-linux-gnu/liblzma.so.5"
    (tmp_path / lzma.name).write_bytes(lzma.read_bytes())
    for path in (*programs.values(), renamed):
        (tmp_path / path.name).write_bytes(harden(path.read_bytes(), ADDING).data)
        (tmp_path / path.name).chmod(0o755)
    # This release of the library stops at the compiler's signing too.
    commands = {name: [tmp_path / name] for name in programs if name != "signed"}
    commands["original"] = [programs["static"]]
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    results = run_batch(commands, cwd=tmp_path, shares=[renamed.parent], env=env, timeout=120)
    (count,) = {each.text for each in results.values()}
    assert int(count) >= 7


@pytest.mark.full
@pytest.mark.guest
def test_monos_runtime_is_protected_and_works(tmp_path):
    root = debian.debian_root("mono-mcs", "dash", suite="bookworm")
    hardened, coverage = harden((root / "usr/bin/mono-sgen").read_bytes(), ADDING)
    counts = Counts.of(coverage)
    assert counts.protected_functions > 0.97 * counts.all_functions
    (tmp_path / "mono").write_bytes(hardened)
    (tmp_path / "mono").chmod(0o755)
    compiler = f"./mono $MONO_PATH/mcs.exe {PROGRAMS}/Managed.cs -out:/tmp/Managed.exe >&2"
    commands = {"": f"export MONO_PATH=/usr/lib/mono/4.5; {compiler} && ./mono /tmp/Managed.exe"}
    result = run_batch(commands, root=root, cwd=tmp_path, shares=[PROGRAMS], timeout=900)[""]
    assert (result.status, result.text) == (0, "caught 400, kept 19900\n"), result
    assert result.site_requests()
