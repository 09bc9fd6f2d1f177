"""Under libkpac, an untouched Debian 13 tree does what it does without."""

import functools
import shutil

import pytest

from tests.rewriter import kinds
from tests.support import debian
from tests.support.cases import mostly_full
from tests.support.frontends import libkpac, statistics, under_libkpac
from tests.support.guest import SIGILL_STATUS, run_batch
from tests.support.tools import cross_compile
from tests.system import test_ruby
from tests.system.builds import MODES, PROGRAMS, harden, machine
from tests.system.unwinding import EXPECTED, build_unwind
from tests.system.workloads import LONG, QUICK, assert_same, original_results, run_work

pytestmark = pytest.mark.guest

NO_TABLES = ("no-metadata", "no-metadata-leaf")
KINDS = [
    kind
    for kind in kinds.PROGRAM_KINDS
    if "static" not in kind.removesuffix("static-libgcc") and kind not in NO_TABLES
]


@functools.cache
def work(mode, names):
    return run_work(debian.system_root(), names, **under_libkpac(mode=mode), **machine(mode))


@pytest.mark.parametrize("name", mostly_full((*QUICK, *LONG), *QUICK))
@pytest.mark.parametrize("mode", mostly_full(MODES, "cached"))
def test_the_work_is_the_originals(mode, name):
    names = QUICK if name in QUICK else LONG
    assert_same(work(mode, names)[name], original_results(names)[name], 1)
    assert b"libkpac:" not in work(mode, names)[name].stderr


@pytest.mark.parametrize("mode", mostly_full(MODES, "cached"))
def test_every_way_out_of_a_function(tmp_path, mode):
    """Also in a hardened program, beside libraries that libkpac patches."""
    program = build_unwind(tmp_path / "unwind")
    commands = {(case, "patched"): [program, case] for case in EXPECTED}
    commands |= {(case, "mixed"): [harden(program, "cached"), case] for case in EXPECTED}
    root = debian.debian_root("dash", "libstdc++6")
    options = under_libkpac(mode=mode) | machine(mode)
    for (case, _), result in run_batch(commands, root=root, cwd=tmp_path, **options).items():
        assert (result.status, result.text, result.stderr) == (0, EXPECTED[case], b""), result
        assert result.site_requests() > 0


def test_an_unwinder_that_the_c_library_loads_is_patched(tmp_path):
    (tmp_path / "trace.c").write_text(
        "#include <execinfo.h>\nint main(void) { void *frames[9]; return backtrace(frames, 9); }"
    )
    program = cross_compile(tmp_path / "trace.c", tmp_path / "trace")
    commands = {"with": [program], "without": f"LD_PRELOAD= exec {program}"}
    root = debian.debian_root("dash", "libstdc++6")
    results = run_batch(commands, root=root, cwd=tmp_path, **under_libkpac(statistics="1"))
    assert results["with"].status == results["without"].status == 4
    assert statistics(results["with"])["libgcc_s.so.1"].strips > 0


@pytest.mark.parametrize("mode", mostly_full(MODES, "cached"))
def test_rubys_fibers(mode):
    script, options = test_ruby.SCRIPT, machine(mode)
    options |= under_libkpac(script.parent, mode=mode, statistics="1")
    command = ["ruby3.3", "--disable-gems", script]
    result = run_batch({0: command}, root=test_ruby.tree(None), **options)[0]
    assert_same(result, test_ruby.result(None), 1)
    libruby = statistics(result)["libruby-3.3.so.3.3"]
    assert libruby.skipped < libruby.sites / 20 and libruby.sites > 4000


@pytest.mark.parametrize("strip", ["XPACLRI", "AUTIA1716"])
def test_a_library_that_signs_nothing_strips_what_others_signed(tmp_path, strip):
    flags = ("-shared", "-fPIC", "-DLIBRARY", f"-D{strip}", "-mbranch-protection=none")
    library = cross_compile(PROGRAMS / "walker.c", tmp_path / "walker.so", *flags)
    program = cross_compile([PROGRAMS / "walker.c", library], tmp_path / "walker")
    options = under_libkpac(statistics="1")
    result = run_batch({0: [program]}, root=debian.shell_root(), cwd=tmp_path, **options)[0]
    assert (result.text, statistics(result)["walker.so"].strips) == ("plain\n", 1)


@pytest.fixture(scope="module")
def each_kind(tmp_path_factory, system_root):
    directory, commands = tmp_path_factory.mktemp("kinds"), {}
    shutil.copy(kinds.musl_loader(), directory / "ld-musl")
    for kind in (*KINDS, *NO_TABLES):
        kinds.PROGRAM_KINDS[kind](directory / kind)
        preloaded = ["env", f"LD_PRELOAD={libkpac()}", "KPAC_STATISTICS=1", directory / kind]
        commands[kind, "original"] = [directory / kind]
        commands[kind, "patched"] = preloaded
        commands[kind, "attack"] = [*preloaded, "attack"]
    options = {"shares": [libkpac().parent], "memory": 4096, "service_cores": 0}
    return run_batch(commands, root=system_root, cwd=directory, **options)


@pytest.mark.parametrize("kind", [*KINDS, *NO_TABLES])
def test_each_kind_of_program_runs_as_before(each_kind, kind):
    original, patched = each_kind[kind, "original"], each_kind[kind, "patched"]
    assert original.text.endswith("done\n")
    assert (patched.status, patched.text) == (0, original.text), patched


@pytest.mark.parametrize("kind", KINDS)
def test_and_is_protected_if_it_has_unwind_tables(each_kind, kind):
    assert each_kind[kind, "attack"].status == SIGILL_STATUS, each_kind[kind, "attack"]
    assert statistics(each_kind[kind, "patched"])[kind].svc == 0
