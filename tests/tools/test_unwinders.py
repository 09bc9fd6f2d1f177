"""Unwinders other than libgcc's, and gdb on the core dump of a failed check."""

import re
from pathlib import Path

import pytest

from kpac_rewrite import Options, harden_file
from tests.support import debian
from tests.support.guest import run_batch
from tests.support.tools import REPOSITORY, cross_compile

pytestmark = pytest.mark.guest

PROGRAMS = Path(__file__).with_name("programs")
LIBDIR = "usr/lib/aarch64-linux-gnu"
WAYS = {
    "cached": Options("cached"),
    "rcsc": Options("rcsc"),
    "pacpl": Options("pacpl"),
    "rcsc-race-free": Options("rcsc", race_free=True),
    **{f"{mode}-added": Options(mode, add_signing=True) for mode in ("cached", "rcsc", "svc")},
}
STEPPED = [(each, way) for each in ("llvm", "libgcc") for way in WAYS if way != "svc-added"]
CRASHES = {"returns": "", "calls_on": "tail"}


def documented_stand_in():
    """What the manual offers in place of the nongnu libunwind's unw_backtrace."""
    blocks = re.findall(r"```c\n(.*?)```", (REPOSITORY / "docs/rewriter.md").read_text(), re.DOTALL)
    return next(block for block in blocks if "unw_backtrace" in block)


@pytest.fixture(scope="module")
def results(tmp_path_factory, system_root):
    directory = tmp_path_factory.mktemp("unwinders")

    def hardened(program, way):
        harden_file(program, f"{program}-{way}", WAYS[way])
        return f"{program}-{way}"

    def linked_with(library):
        copy = directory / library.name
        copy.write_bytes(library.read_bytes())
        return [copy, f"-Wl,-rpath,{directory}", "-Wl,--allow-shlib-undefined"]

    def built_for(way, sources, name, *flags):
        unsigned = ["-mbranch-protection=none", "-DUNSIGNED"] * WAYS[way].add_signing
        return hardened(cross_compile(sources, directory / name, *flags, *unsigned), way)

    sources = [PROGRAMS / "steps.c", PROGRAMS / "rules.S"]
    # The linker gives PLT entries no unwind tables. GNU ld 2.40 cannot parse set_ra_state.
    flags = ("-DSET_RA_STATE", "-fno-plt", "-fuse-ld=lld", "-B/usr/bin")
    llvm = linked_with(debian.package_files("libunwind-19") / LIBDIR / "libunwind.so.1")
    libraries = {"libgcc": [], "llvm": llvm}
    commands = {
        (unwinder, way): [
            built_for(way, sources, unwinder, *flags, *libraries[unwinder]),
            *["stubs"] * (unwinder == "llvm"),
        ]
        for unwinder, way in STEPPED
    }

    smash = directory / "smash"
    script = "cd /tmp; ulimit -c unlimited"
    for way in WAYS:
        program = built_for(way, PROGRAMS / "smash.c", "smash")
        for function, argument in CRASHES.items():
            script += f"; {program} {argument}; mv core core-{way}-{function}"
    loads = (
        f"-ex 'echo <{way} {function}\\n' -ex 'file {smash}-{way}' "
        f"-ex 'core core-{way}-{function}' -ex bt"
        for way in WAYS
        for function in CRASHES
    )
    commands["cores"] = f"{script}; gdb -nx -batch {' '.join(loads)}"

    nongnu = linked_with(debian.package_files("libunwind8") / LIBDIR / "libunwind.so.8")
    depth = cross_compile(PROGRAMS / "depth.c", directory / "depth", *nongnu)
    (directory / "shim.c").write_text(documented_stand_in())
    shim = cross_compile(directory / "shim.c", directory / "shim.so", "-shared", "-fPIC")
    commands["nongnu"] = [depth]
    commands["nongnu hardened"] = [hardened(depth, "cached")]
    harden_file(depth, f"{depth}-forced", Options(protect=("*",)))
    commands["nongnu forced"] = [f"{depth}-forced"]
    commands["nongnu replaced"] = f"LD_PRELOAD={shim} {depth}-forced"
    return run_batch(commands, root=system_root, cwd=directory, timeout=600, service_cores=0)


@pytest.mark.parametrize(("unwinder", "way"), STEPPED)
def test_a_walk_from_a_signal_reaches_main(results, unwinder, way):
    result = results[unwinder, way]
    assert result.status == 0, result.stderr
    assert re.fullmatch(r"\d+ walks\n", result.text), result
    assert int(result.text.split()[0]) > 500


@pytest.mark.parametrize("function", CRASHES)
@pytest.mark.parametrize("way", WAYS)
def test_the_core_of_a_failed_check_names_the_function(results, way, function):
    shown = results["cores"].text.partition(f"<{way} {function}\n")[2]
    frames = dict(reversed(re.findall(r"^#(\d) +(.*)", shown, re.MULTILINE)))
    assert f" in {function} (" in frames["1"], results["cores"]
    assert frames["2"].startswith("0x0000414141414140 ")


def test_the_nongnu_libunwind_stops_only_where_protection_is_forced(results):
    """On AArch64 it takes the value of any DW_CFA_val_expression for "undefined"."""
    whole, kept, cut, replaced = (
        int(results[f"nongnu{how}"].text) for how in ("", " hardened", " forced", " replaced")
    )
    assert kept == whole
    assert cut == 1
    assert replaced >= whole >= 7
