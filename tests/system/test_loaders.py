"""A hardened dynamic loader starts under Debian 12's kernel, which maps one as Linux 6.6 does."""

import re

import pytest

from kpac_rewrite import Options, harden
from kpac_rewrite.verify import verify
from tests.cli.helpers import put
from tests.kernel.boot import boot
from tests.rewriter.helpers import parse, sectionless_copy
from tests.rewriter.kinds import WORK, with_musl
from tests.support import debian
from tests.support.release import SECOND, harden_with_release
from tests.support.tools import CROSS_COMPILE, cross_compile, run_tool
from tests.system.builds import PROGRAMS

LIBC = {"glibc": "lib/aarch64-linux-gnu", "musl": "lib/aarch64-linux-musl"}
GLIBC = ("glibc", "sectionless")
LOADERS = (*GLIBC, "musl", "static-pie")
STRIPS = (CROSS_COMPILE + "strip", "llvm-strip", "eu-strip")
# With 4 KiB pages the file has no padding that could hold the new segment.
STATIC_PIE = ("-static-pie", "-nostdlib", "-Wl,-z,max-page-size=4096")


def debian_12(package, path):
    return debian.package_files(package, debian.UNSIGNED_SUITE) / path


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    directory = tmp_path_factory.mktemp("loaders")
    glibc = debian_12("libc6", f"{LIBC['glibc']}/ld-linux-aarch64.so.1")
    glibc = put(directory / "glibc", glibc.read_bytes())
    return {
        "glibc": glibc,
        "musl": debian_12("musl", f"{LIBC['musl']}/libc.so"),
        "sectionless": sectionless_copy(glibc),
        "static-pie": cross_compile(PROGRAMS / "loader.c", directory / "pie", *STATIC_PIE),
    }


@pytest.fixture(scope="module")
def loaders(originals):
    """{(loader, variant): bytes}"""
    found = {}
    for name, path in originals.items():
        for stock in ("run", "exit"):
            options = Options(add_signing=True, on_stock_kernel=stock)
            found[name, stock] = bytes(harden(path.read_bytes(), options).data)
        for strip in STRIPS * (name != "sectionless"):
            copy = put(originals["glibc"].with_name("stripped"), found[name, "run"])
            run_tool(strip, copy)
            found[name, strip] = copy.read_bytes()
    return found


def run_programs(loaders, directory, **machine):
    """Each loader starts an unhardened program: {(loader, variant): Outcome}."""
    files = {"libc.so.6": debian_12("libc6", f"{LIBC['glibc']}/libc.so.6").read_bytes()}
    flags = ("-mbranch-protection=none", "-Wl,--dynamic-linker=/loader-NN,-rpath,/")
    glibc = cross_compile(WORK, directory / "glibc", *flags).read_bytes()
    musl = with_musl(WORK, directory / "musl", "-fuse-ld=lld", "-pie", *flags).read_bytes()
    commands = {}
    for number, ((name, variant), loader) in enumerate(loaders.items(), 10):
        program = musl if name == "musl" else glibc
        files[f"loader-{number}"] = loader
        files[f"work-{number}"] = program.replace(b"/loader-NN", b"/loader-%d" % number)
        commands[name, variant] = [f"/work-{number}"]
    return boot(files, commands, smp=1, service_cores=0, **machine)[0]


@pytest.mark.guest
def test_under_debian_12s_kernel_they_run_or_say_why_not(loaders, tmp_path):
    kernel = debian.stock_kernel(debian.UNSIGNED_SUITE)
    for (name, variant), result in run_programs(loaders, tmp_path, kernel=kernel).items():
        if variant == "exit":
            assert result.status == 126, name
            assert re.fullmatch(r"kpac: .*kernel.*\n", result.text), name
        else:
            assert (result.status, result.text[-5:]) == (0, "done\n"), (name, variant)


@pytest.mark.guest
def test_under_the_patched_kernel_they_make_requests(loaders, tmp_path):
    requests = 0
    for key, result in run_programs(loaders, tmp_path).items():
        assert (result.status, result.text[-5:]) == (0, "done\n"), key
        assert result.stats["cache_misses"] > requests, key
        requests = result.stats["cache_misses"]


@pytest.mark.parametrize("name", LOADERS)
def test_verify_passes_them_and_rejects_the_second_releases(originals, loaders, name, tmp_path):
    original = originals[name].read_bytes()
    assert not verify(loaders[name, "run"], original).problems
    for strip in STRIPS * (name != "sectionless"):
        assert not verify(loaders[name, strip]).problems, strip
    old = harden_with_release(originals[name], tmp_path / "old", "--add-signing", commit=SECOND)
    assert [problem.text for problem in verify(old.read_bytes(), original).problems] == [
        "Linux before 6.7 would not map this .bss of a loader",
        "Linux before 6.7 would write after a loader's last segment, which is read-only",
        # That release also added signing to a routine of glibc's that must do without.
        *["this hands on a frame whose return address is signed"] * (name in GLIBC),
    ]


def test_verify_finds_a_byte_in_the_bss(originals, loaders):
    data = bytearray(loaders["glibc", "run"])
    bss = parse(data).get_section_by_name(".bss")
    for address in (bss["sh_addr"], bss["sh_addr"] + bss["sh_size"] | 0xFFFF):
        (offset,) = parse(data).address_offsets(address)
        data[offset] = 1
        problems = verify(bytes(data), originals["glibc"].read_bytes()).problems
        assert [problem.address for problem in problems] == [address]
        data[offset] = 0


def test_a_static_pie_program_does_not_grow_by_a_large_bss(tmp_path):
    original = cross_compile(WORK, tmp_path / "work", "-static-pie", "-DBSS=2000000").read_bytes()
    hardened = bytes(harden(original, Options(add_signing=True)).data)
    assert len(hardened) < len(original) + 1000000
    assert not verify(hardened, original).problems
