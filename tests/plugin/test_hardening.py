"""`build gcc-plugin`, and what the other commands make of the plugin's output."""

import pytest

from kpac_rewrite.vm.host import CROSS_GCC
from tests.cli.helpers import kpac, make_tree, report
from tests.plugin.helpers import CHOSEN, KINDS, SHARED, gcc
from tests.support import debian
from tests.support.frontends import libkpac, with_plugin
from tests.support.guest import PAC_CPU, SIGILL_STATUS, run_batch
from tests.support.tools import run_tool

HIJACKED = 66
GATES = ("--fail-under", "100", "--fail-under-functions", "100")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    top = tmp_path_factory.mktemp("plugin")
    return {s: gcc(KINDS, top / f"{s}.so", *SHARED, "-s", scope=s) for s in ("nil", "char", "all")}


@pytest.mark.parametrize(
    ("compiler", "said"),
    [
        ("clang --target=aarch64-linux-gnu", "is Clang; name a GCC"),
        ("true", "does not compile for little-endian AArch64"),
        (f"{CROSS_GCC} -B{{}}", "has no headers for plugins; run `apt install gcc-"),
    ],
)
def test_a_wrong_compiler_is_named(tmp_path, compiler, said):
    (tmp_path / "plugin").mkdir()
    flags = ("-o", tmp_path / "kpac.so", "--compiler", compiler.format(f"{tmp_path}/"))
    assert said in kpac("build", "gcc-plugin", *flags, status=3).stderr
    assert not (tmp_path / "kpac.so").exists()


def test_another_gcc_refuses_it():
    if run_tool("g++", "-dumpmachine") == run_tool(CROSS_GCC, "-dumpmachine"):
        pytest.skip("the host's compiler is the board's")
    with pytest.raises(RuntimeError, match=r"built for another GCC|cannot load plugin"):
        run_tool("g++", *with_plugin(), "-fsyntax-only", "-x", "c", "/dev/null")


@pytest.mark.parametrize(("scope", "kept"), [("nil", 0), ("char", 6), ("all", 13)])
def test_what_it_left_out_is_out_of_scope_even_stripped(built, tmp_path, scope, kept):
    done = kpac(built[scope], "-o", tmp_path / "out", *GATES)
    assert done.stderr == ""
    for path in (built[scope], tmp_path / "out"):
        functions = report(path, *GATES)["totals"]["functions"]
        counted = [functions[key] for key in ("protected", "unsigned", "out_of_scope", "left_out")]
        assert counted == [kept, 0, 13 - kept, 13 - kept]
    assert ("by the GCC plugin" in kpac("report", built[scope]).stdout) == (kept < 13)


def test_add_signing_passes_over_it_unless_it_is_named(tmp_path):
    library = gcc(KINDS, tmp_path / "lib.so", *SHARED, scope="char")
    for flags, added in [((), 0), (("--protect", "all_*"), 2)]:
        kpac(library, "-o", tmp_path / "out", "--add-signing", *flags, *GATES)
        kpac("verify", tmp_path / "out", "--original", library)
        functions = report(tmp_path / "out")["totals"]["functions"]
        assert (functions["added"], functions["out_of_scope"]) == (added, 7 - added)
    assert "The GCC plugin left it out" in kpac("explain", library, "all_plain").stdout


@pytest.mark.parametrize(("before", "now"), [("all", "char"), ("char", "nil")])
def test_a_baseline_notices_a_narrower_scope(built, tmp_path, before, now):
    def tree(scope):
        files = {"same.so": built["all"].read_bytes(), "lib.so": built[scope].read_bytes()}
        return make_tree(tmp_path / "tree", files)

    saved = tmp_path / "before.json"
    kpac("report", tree(before), "--format", "json", "-o", saved)
    kpac("report", tree(before), "--baseline", saved)
    assert "the GCC plugin" in kpac("report", tree(now), "--baseline", saved, status=1).stderr


@pytest.mark.guest
@pytest.mark.parametrize("way", ["rewriter", "libkpac", "hardware"])
def test_an_attack_is_stopped_in_just_the_chosen_functions(tmp_path, way):
    """A guess is right once in 65,536 runs, or on a PAC CPU in 128, so each is made thrice."""
    command = [gcc(CHOSEN, tmp_path / "chosen", scope="strong")]
    if way == "rewriter":
        kpac(*command, "--in-place")
    if way == "libkpac":
        command = ["env", f"LD_PRELOAD={libkpac()}", *command]
    names = ("forced_in", "buffer", "forced_out", "plain")
    commands = {(name, run): [*command, name] for name in names for run in range(3)}
    options = {"cpu": PAC_CPU} if way == "hardware" else {"shares": [libkpac().parent]}
    results = run_batch(commands, root=debian.shell_root(), cwd=tmp_path, **options)
    stopped = {SIGILL_STATUS, 139} if way == "hardware" else {SIGILL_STATUS}
    statuses = [{results[name, run].status for run in range(3)} for name in names]
    assert all(each & stopped for each in statuses[:2]), statuses
    assert statuses[2:] == [{HIJACKED}] * 2
