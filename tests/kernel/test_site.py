"""The site in the kernel's log, held against binutils for each linker's layouts."""

import re

import pytest

from kpac_rewrite import harden_file
from kpac_rewrite.vm.host import CROSS_COMPILE
from tests.kernel.boot import PROGRAMS
from tests.kernel.selftests import ABI_HEADER
from tests.support.guest import SIGILL_STATUS, run_batch
from tests.support.tools import cross_compile, run_tool

pytestmark = pytest.mark.guest

LLD = "-fuse-ld=lld"
# No more than the ten that are logged in five seconds.
LAYOUTS = {
    "pie": ["-pie"],
    "fixed": ["-no-pie"],
    "static": ["-static", f"-Wl,--build-id=0x{'c3' * 32}"],
    "library": ["-shared", "-Wl,-z,separate-code"],
    "no-build-id": ["-Wl,--build-id=none"],
    "lld-pie": [LLD, "-pie"],
    "lld-fixed": [LLD, "-no-pie"],
    "lld-library": [LLD, "-shared"],
    "hardened": [LLD, "-pie"],
}


@pytest.fixture(scope="module")
def logged(tmp_path_factory, shell_root):
    directory = tmp_path_factory.mktemp("sites")
    for name, flags in LAYOUTS.items():
        flags = ["-fPIC", f"-I{ABI_HEADER.parents[1]}", "-Wl,--build-id", *flags]
        compiler = "clang" if LLD in flags else "gcc"
        cross_compile(PROGRAMS / "site.c", directory / name, *flags, compiler=compiler)
    harden_file(directory / "hardened", directory / "hardened")

    commands = {
        name: ["env", f"LD_PRELOAD=./{name}", "true"] if "-shared" in flags else [f"./{name}"]
        for name, flags in LAYOUTS.items()
    }
    results = run_batch(commands, root=shell_root, cwd=directory)
    assert {result.status for result in results.values()} == {SIGILL_STATUS}
    sites = re.findall(r"authentication failed .*, site (.*?)\r?$", results["pie"].log, re.M)
    return directory, dict(zip(LAYOUTS, sites, strict=True))


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_site_is_as_binutils_has_it(name, logged):
    directory, sites = logged
    path = directory / name
    address = re.search(r"^(\w+) t victim$", run_tool(f"{CROSS_COMPILE}nm", path), re.M)[1]
    build_id = re.search(r"Build ID: (\w+)", run_tool(f"{CROSS_COMPILE}readelf", "-n", path))
    assert bool(build_id) == (name != "no-build-id")
    wanted = f"{path}+{int(address, 16):#x}" + (f" build-id {build_id[1]}" if build_id else "")
    assert sites[name] == wanted
