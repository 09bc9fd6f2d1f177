"""The kernel's line for a failed check is enough to find the function."""

import re

import pytest

from kpac_rewrite import Options, harden_file
from tests.support.guest import SIGILL_STATUS, run_batch
from tests.support.tools import cross_compile, run_tool
from tests.support.trees import KPAC_REWRITE
from tests.system.builds import PROGRAMS

pytestmark = pytest.mark.guest

SOURCE = PROGRAMS / "victims.c"
VICTIMS = {"first": "program", "second": "program", "in_library": "libvictim.so"}
WAYS = {
    **{mode: Options(mode) for mode in ("svc", "rcsc", "cached", "pacpl")},
    "rcsc race-free": Options("rcsc", race_free=True),
    **{f"{mode} added": Options(mode, add_signing=True) for mode in ("svc", "rcsc", "cached")},
}


@pytest.fixture(scope="module", params=WAYS)
def attacked(request, tmp_path_factory):
    """The directory, whose name may have a space, and each victim's line."""
    options, directory = WAYS[request.param], tmp_path_factory.mktemp("log") / request.param
    directory.mkdir()
    flags = ["-g", "-Wl,--build-id", *["-mbranch-protection=none"] * options.add_signing]
    library = cross_compile(
        SOURCE, directory / "libvictim.so", *flags, "-shared", "-fPIC", "-DLIBRARY"
    )
    linking = ("-pie", f"-L{directory}", "-lvictim", "-Wl,-rpath,$ORIGIN")
    program = cross_compile(SOURCE, directory / "program", *flags, *linking)
    for file in (library, program):
        harden_file(file, file, options)
    results = run_batch({name: [program, name] for name in VICTIMS}, cwd=directory, service_cores=0)
    assert {result.status for result in results.values()} == {SIGILL_STATUS}
    lines = re.findall(r"authentication failed.* site (\S+) build-id (\w+)", results["first"].log)
    return directory, dict(zip(VICTIMS, lines, strict=True))


def test_explain_turns_each_line_into_its_function_and_source_line(attacked):
    directory, lines = attacked
    for victim, (site, build_id) in lines.items():
        assert f"Build ID: {build_id}" in run_tool("readelf", "-n", directory / VICTIMS[victim])
        line = SOURCE.read_text().splitlines().index(f"VICTIM({victim})") + 1
        heading = rf"^{victim} at 0x\w+, \d+ bytes\nSource: .*victims\.c:{line}$"
        assert re.search(heading, run_tool(*KPAC_REWRITE, "explain", site), re.MULTILINE)
