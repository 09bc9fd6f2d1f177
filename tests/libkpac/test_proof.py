"""libkpac patches only what the rewriter's stronger proof allows, and nearly all of that."""

import random
import shutil
from collections import Counter

import pytest

from kpac_rewrite import inspect
from kpac_rewrite.coverage import Form, Kind, Reason
from tests.libkpac.helpers import PROGRAMS, build_changes, changes
from tests.rewriter.helpers import symbols
from tests.support import debian
from tests.support.frontends import under_libkpac
from tests.support.guest import run_batch
from tests.support.tools import REPOSITORY, cross_compile, run_tool
from tests.verify import specimen, test_random_signing

pytestmark = pytest.mark.guest

LIBDIR = "usr/lib/aarch64-linux-gnu"
SOME = ("libc.so.6", "libffi.so.8", "libgcc_s.so.1", "libstdc++.so.6", "libcrypto.so.3")
SPECIMENS = {
    **{name: specimen.PROGRAMS / f"{name}.S" for name in ("faulty", "unproved", "sound")},
    "hints": REPOSITORY / "tests/analysis/programs/hints.S",
    "shapes": PROGRAMS / "shapes.S",
}
RANDOM = test_random_signing.NAMES


def random_source():
    rng, lines = random.Random(1), ['#include "macros.h"', ".text"]
    for name, body in [
        ("leaf", ["ret"]),
        *((n, test_random_signing.function(rng)) for n in RANDOM),
    ]:
        lines += [f"function {name}", *body, f"end {name}"]
    return "\n".join([*lines, ""])


@pytest.fixture(scope="module")
def specimens(tmp_path_factory):
    """{name: (the library, {function: the forms of its changed words})}"""
    directory = tmp_path_factory.mktemp("proof")
    shutil.copy(PROGRAMS / "macros.h", directory)
    texts = {name: path.read_text() for name, path in SPECIMENS.items()}
    program, commands = build_changes(directory), {}
    for name, text in (texts | {"random": random_source()}).items():
        (directory / f"{name}.S").write_text(text.replace("#:lo12:at_adrp_and_load", "#0"))
        flags = ("-shared", "-nostdlib", "-Wl,--eh-frame-hdr")
        library = cross_compile(directory / f"{name}.S", directory / f"{name}.so", *flags)
        commands[name] = [program, library, *(RANDOM if name == "random" else ())]
    # Debuggers and packagers leave such files, and they run.
    broken = shutil.copy(directory / "shapes.so", directory / "no-frames.so")
    run_tool("aarch64-linux-gnu-objcopy", "--remove-section=.eh_frame", broken)
    commands["no-frames"] = [program, broken]
    results = run_batch(commands, root=debian.shell_root(), cwd=directory, **under_libkpac())

    found = {}
    for name, result in results.items():
        data, changed = (directory / f"{name}.so").read_bytes(), changes(result)
        forms = {
            function: [form for address, form in changed.items() if address in code]
            for function, code in symbols(data).items()
            if code
        }
        assert sum(map(len, forms.values())) == len(changed), "a word outside functions changed"
        found[name] = data, forms
    return found


def signing(forms):
    return {function for function, each in forms.items() if set(each) - {"mask"}}


def test_latent_faults_and_copies_are_left_alone(specimens):
    assert signing(specimens["faulty"][1]) == {"at_tail_call"}
    assert signing(specimens["unproved"][1]) <= {"check_that_nothing_reaches"}
    assert signing(specimens["no-frames"][1]) == set()


def test_both_ends_of_a_stack_switch_are_left_alone(specimens):
    _, forms = specimens["hints"]
    assert signing(forms) == {
        *("forges_an_address", "protects_a_pointer", "unwinds"),
        *("reads_its_own_address", "reads_its_callers_address"),
    }
    assert forms["unwinds"] == ["saving", "mask", "saving"]


def test_each_shape_gets_what_its_name_says(specimens):
    _, forms = specimens["shapes"]
    wanted = {"lean": ["lean"] * 2, "saving": ["saving"] * 2, "skipped": [], "leaf": []}
    assert len(forms) > 15
    assert forms == {name: wanted[name.partition("_")[0]] for name in forms}


@pytest.mark.parametrize("name", ["random", "sound"])
def test_what_it_patches_the_rewriter_proves(specimens, name):
    """The random functions have also been called, along each of their paths."""
    data, forms = specimens[name]
    sites, ranges = inspect(data).sites, symbols(data)
    skipped = sites["address"][sites["form"] == Form.SKIPPED].tolist()
    assert [f for f in signing(forms) if any(at in ranges[f] for at in skipped)] == []
    assert len(signing(forms)) >= (30 if name == "random" else 4)


def all_libraries(root):
    found = (path for path in sorted((root / LIBDIR).glob("lib*.so.*")) if not path.is_symlink())
    return [path.name for path in found if "thread_db" not in path.name]


@pytest.mark.parametrize("chosen", ["some", pytest.param("all", marks=pytest.mark.full)])
def test_debians_libraries_get_what_the_rewriter_gives_them(tmp_path, system_root, chosen):
    names = SOME if chosen == "some" else all_libraries(system_root)
    program = build_changes(tmp_path)
    commands = {name: [program, f"/{LIBDIR}/{name}"] for name in names}
    results = run_batch(commands, root=system_root, cwd=tmp_path, **under_libkpac())

    total = Counter()
    for name, result in results.items():
        changed, sites = changes(result), inspect((system_root / LIBDIR / name).read_bytes()).sites
        strips = sites["kind"] == Kind.STRIP
        patched = ~strips & (sites["form"] != Form.SKIPPED)
        masks = {address for address, form in changed.items() if form == "mask"}
        lean = {address for address, form in changed.items() if form == "lean"}
        assert masks == set(sites["address"][strips & (sites["reason"] != Reason.DATA)].tolist())
        assert changed.keys() - masks <= set(sites["address"][patched].tolist()), name
        doubted = lean & set(sites["address"][sites["reason"] != Reason.NONE].tolist())
        total.update(changed.values(), rewriter=int(patched.sum()), doubted=len(doubted))
    assert total["lean"] + total["saving"] > 0.99 * total["rewriter"] and not total["svc"]
    assert total["lean"] > 0.85 * total["rewriter"]
    # The rewriter also follows x16 and x17 into callees, where it cannot always tell.
    assert total["doubted"] < total["lean"] / 1000
