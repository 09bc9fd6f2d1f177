"""Code that walks frame pointers without a strip still finds plain return addresses."""

from pathlib import Path

import pytest

from kpac_rewrite import Form, Notice, Options, harden, harden_file, inspect
from kpac_rewrite.results import function_symbol
from kpac_rewrite.verify import verify
from tests.rewriter.kinds import LIBDIR
from tests.support import debian
from tests.support.guest import run_batch
from tests.support.tools import cross_compile
from tests.verify.specimen import Specimen

PROGRAMS = Path(__file__).with_name("programs")
UNSIGNED = "-mbranch-protection=none"
ADDING = Options(add_signing=True)
BUILDS = {
    "gcc": ("gcc", [], Options()),
    "gcc-calls": ("gcc", [], Options("rcsc")),
    "gcc-O0": ("gcc", ["-O0"], Options("svc")),
    "gcc-added": ("gcc", [UNSIGNED], ADDING),
    "clang": ("clang", [], Options()),
    "clang-O0": ("clang", ["-O0", UNSIGNED], ADDING),
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("walkers")
    return {
        name: cross_compile(PROGRAMS / "walkers.c", directory / name, *flags, compiler=compiler)
        for name, (compiler, flags, _) in BUILDS.items()
    }


def masked(data, options=ADDING):
    coverage = inspect(data, options, detail=True)
    owners = coverage.sites["function"][coverage.sites["form"] == Form.WALK]
    return {function_symbol(coverage, index) for index in owners.tolist()}


@pytest.mark.parametrize("build", BUILDS)
def test_only_the_walkers_are_masked(programs, build):
    data, options = programs[build].read_bytes(), BUILDS[build][2]
    expected = {"walker_own", "walker_called", "walker_stepping"}
    expected |= set() if "O0" in build else {"walker_checking"}
    hardened = harden(data, options)
    assert masked(data, options) == masked(hardened.data) == expected
    assert Notice.FRAME_WALKER not in hardened.coverage.notices
    assert verify(bytes(hardened.data), data).problems == ()


def test_a_load_outside_a_loop_gets_the_file_named(tmp_path):
    data = cross_compile(PROGRAMS / "walkers.c", tmp_path / "program", "-DDOUBTFUL").read_bytes()
    assert Notice.FRAME_WALKER in inspect(data).notices
    assert "plain_two_up" not in masked(data)


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("libabsl20220623", "libabsl_stacktrace.so.20220623"),
        ("libgoogle-perftools4", "libprofiler.so.0"),
        ("liblsan0", "liblsan.so.0"),
    ],
)
def test_a_walker_is_masked_in_a_file_that_signs_nothing(package, name):
    data = (debian.package_files(package, "bookworm") / LIBDIR / name).read_bytes()
    hardened = harden(data)
    assert hardened.coverage.protected == 0
    assert Form.WALK in hardened.coverage.sites["form"]
    assert verify(bytes(hardened.data), data).problems == ()


@pytest.mark.parametrize(("offset", "flip"), [(0, 1 << 10), (4, 1), (4, 1 << 10), (8, 1)])
def test_verify_finds_a_wrong_stub(programs, offset, flip):
    data = programs["gcc"].read_bytes()
    specimen, sites = Specimen(data), inspect(data).sites
    site = int(sites["address"][sites["form"] == Form.WALK][0])
    word = specimen.target(site) + offset
    specimen.put(word, specimen.word(word) ^ flip)
    assert [problem.address for problem in specimen.problems()] == [site]


@pytest.mark.guest
def test_they_find_every_frame(programs):
    commands = {}
    for build, program in programs.items():
        harden_file(program, f"{program}.hard", BUILDS[build][2])
        commands[build] = [f"{program}.hard"]
    results = run_batch(commands, cwd=programs["gcc"].parent, timeout=120, service_cores=0)
    assert {each.text for each in results.values()} == {"4 4 4 4 ffffffffffffffff\n"}, results
    assert all(each.site_requests() for each in results.values())


@pytest.mark.full
@pytest.mark.guest
def test_debians_walkers(tmp_path):
    """The libraries are hardened without added signing, so only their walkers change."""

    def library(package, name):
        source = debian.package_files(package, "bookworm") / LIBDIR / name
        harden_file(source, tmp_path / name)
        return tmp_path / name

    abseil = [
        library("libabsl20220623", f"libabsl_{name}.so.20220623")
        for name in ("stacktrace", "debugging_internal", "raw_logging_internal")
    ]
    headers = debian.package_files("libabsl-dev", "bookworm") / "usr/include"
    built = {
        "leak": ("leak.c", [library("liblsan0", "liblsan.so.0")]),
        "abseil": ("abseil.cc", [f"-I{headers}", *abseil]),
    }
    for name, (source, flags) in built.items():
        program = cross_compile(PROGRAMS / source, tmp_path / name, UNSIGNED, "-g", *flags)
        harden_file(program, program, ADDING)
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    commands = {name: [tmp_path / name] for name in built}
    results = run_batch(commands, cwd=tmp_path, env=env, timeout=300, service_cores=0)
    assert results["abseil"].text == "found\n"
    assert results["leak"].status == 0, results["leak"]
    assert b"Suppressions used" in results["leak"].stderr
