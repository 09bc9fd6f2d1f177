"""Code that hashes itself keeps every byte, and the code around it is protected."""

import hmac
from pathlib import Path

import pytest

from kpac_rewrite import Form, Options, Reason, harden
from kpac_rewrite.elf.image import Image
from kpac_rewrite.results import Counts
from kpac_rewrite.verify import verify
from tests.rewriter.helpers import symbols
from tests.support import debian
from tests.support.guest import run_batch
from tests.support.tools import CROSS_COMPILE, cross_compile, run_tool

PROGRAMS = Path(__file__).with_name("programs")
BLANK = b"the value that the test fills in"
WAYS = {
    "signed": ([], Options()),
    "guarded": ([], Options("svc")),
    "added": (["-mbranch-protection=none"], Options(add_signing=True)),
    "bound": ([], Options(bind_syscalls=True)),
}


def stripped(path):
    run_tool(CROSS_COMPILE + "strip", path)
    return path.read_bytes()


def module(directory, *flags, visibility="hidden"):
    """The stripped library, and the addresses of its symbols."""
    flags += ("-shared", "-fPIC", "-fno-toplevel-reorder", f'-DVISIBILITY="{visibility}"')
    path = cross_compile(PROGRAMS / "module.c", directory / "module.so", *flags)
    listing = map(str.split, run_tool(CROSS_COMPILE + "nm", "--defined-only", path).splitlines())
    at = {name: int(address, 16) for address, _, name in listing}
    return stripped(path), at


def digest(data, at, name="sha256", with_constants=False):
    def part(name):
        start = at[f"{name}_start"]
        return bytes(Image(data).read(start, at[f"{name}_end"] - start, name))

    message = part("module")
    if with_constants:
        message = b"".join(len(p).to_bytes(8, "little") + p for p in (message, part("constants")))
    return hmac.digest(bytes(64), message, name)[: len(BLANK)]


def reasons(coverage, start, end=1 << 48):
    sites = coverage.sites[(coverage.sites["address"] >= start) & (coverage.sites["address"] < end)]
    return {Reason(s["reason"]) if s["form"] == Form.SKIPPED else None for s in sites}


def check_module(data, at, options, **how):
    stored = digest(data, at, **how)
    data = data.replace(BLANK, stored)
    hardened, coverage = harden(data, options)
    assert digest(hardened, at, **how) == stored
    assert reasons(coverage, at["module_start"], at["module_end"]) == {Reason.HASHED}
    assert reasons(coverage, at["outside_before"], at["outside_before"] + 16) == {None}
    assert reasons(coverage, at["outside_after"], at["outside_after"] + 16) == {None}
    assert Counts.of(coverage).missed_functions == 2
    assert verify(bytes(hardened), data).problems == ()


@pytest.mark.parametrize("way", WAYS)
def test_only_the_hashed_range_is_left_alone(tmp_path, way):
    flags, options = WAYS[way]
    check_module(*module(tmp_path, *flags), options)


@pytest.mark.parametrize(
    ("visibility", "how"),
    [
        ("hidden", {"name": "sha512"}),
        ("hidden", {"with_constants": True}),
        ("default", {"with_constants": True}),  # Its ends then come from the GOT.
    ],
)
def test_each_kind_of_module_is_found(tmp_path, visibility, how):
    check_module(*module(tmp_path, visibility=visibility), Options(), **how)


def test_a_module_whose_ends_are_not_found_may_be_anywhere(tmp_path):
    data, _ = module(tmp_path)
    hardened, coverage = harden(data)
    assert reasons(coverage, 0) == {Reason.HASHED}
    assert verify(bytes(hardened), data).problems == ()


def test_wolfssls_module_is_bounded_by_its_symbols(tmp_path):
    (tmp_path / "wolf.c").write_text("""
        int puts(const char *);
        const unsigned wolfCrypt_FIPS_ro_end[] = {0x1a2b3c4d, 0xffffffff};
        __attribute__((visibility("hidden"))) int wolfCrypt_FIPS_first(void) { return 0; }
        int inside(void) { return 1 + puts("in"); }
        __attribute__((visibility("hidden"))) int wolfCrypt_FIPS_last(void) { return 1; }
        int outside(void) { return 1 + puts("out"); }
    """)
    flags = ("-shared", "-fPIC", "-fno-toplevel-reorder")
    path = cross_compile(tmp_path / "wolf.c", tmp_path / "wolf.so", *flags)
    at = symbols(path.read_bytes())
    for data, outside in ((path.read_bytes(), None), (stripped(path), Reason.HASHED)):
        coverage = harden(data).coverage
        assert reasons(coverage, at["inside"].start, at["inside"].stop) == {Reason.HASHED}
        assert reasons(coverage, at["outside"].start, at["outside"].stop) == {outside}


@pytest.mark.guest
def test_boringcrypto_passes_its_integrity_test(tmp_path):
    (syso,) = debian.package_files("golang-1.24-src").rglob("goboringcrypto_linux_arm64.syso")
    data = stripped(cross_compile([PROGRAMS / "boring.c", syso], tmp_path / "boring"))
    hardened, coverage = harden(data, Options(add_signing=True, bind_syscalls=True))
    assert verify(bytes(hardened), data).problems == ()
    counts = Counts.of(coverage)
    assert counts.protected_functions > counts.missed_functions > 500
    (tmp_path / "boring").write_bytes(hardened)
    result = run_batch({"": ["./boring"]}, cwd=tmp_path, timeout=300, service_cores=0)[""]
    assert (result.status, result.text) == (0, "1\n")
    assert result.site_requests()
