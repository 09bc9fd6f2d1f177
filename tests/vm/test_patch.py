"""`kernel patch`: the patch on Debian's trees, and the check of a tree."""

import email
import re
import subprocess

import pytest
from click.testing import CliRunner

from kpac_rewrite import KpacError
from kpac_rewrite.cli import main
from kpac_rewrite.vm import fit, hunks, kbuild, patch, tree
from kpac_rewrite.vm.build import build_kernel
from kpac_rewrite.vm.host import CROSS_GCC
from tests.kernel.sources import SUITES, linux_archive, linux_tree
from tests.support.tools import require, run_tool

BUILT = [
    pytest.param(linux, marks=[] if linux == patch.DEFAULT_LINUX else [pytest.mark.kernels])
    for linux in SUITES
]
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
# Without these two there is no CONFIG_KPAC, or nothing to link with.
BUILD_FILES = ("arch/arm64/Kbuild", "arch/arm64/Kconfig")


def excerpt(linux):
    """The files of that tree that the patch changes or checks."""
    names = ["Makefile", *fit.ruled_files(), *BUILD_FILES]
    return tree.read_files(linux_tree(linux), names)


def write(top, files):
    for name, data in files.items():
        tree.write_if_changed(top / name, data)
    return top


def command(*arguments):
    return CliRunner().invoke(main, ["kernel", "patch", *map(str, arguments)])


@pytest.mark.parametrize(
    "apply",
    [["patch", "-p1", "-F0"], ["git", "apply"], [*GIT, "am", "--whitespace=error"]],
    ids=["patch", "git-apply", "git-am"],
)
@pytest.mark.parametrize("linux", BUILT)
def test_the_patch_gives_the_tree_that_is_built(tmp_path, linux, apply):
    require(apply[0])
    write(tmp_path, excerpt(linux))
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Linux"]):
        run_tool(*GIT, *step, cwd=tmp_path)

    diff = command("--linux", linux).stdout_bytes
    subprocess.run(apply, input=diff, cwd=tmp_path, check=True)

    hooked = tree.patched_files(linux_tree(linux), patch.hooks(linux))
    expected = hooked | patch.new_files()
    assert len(expected) > len(hooked) > 0
    assert tree.read_files(tmp_path, expected) == expected
    if "am" in apply:
        message = run_tool("git", "log", "-1", "--format=%B", cwd=tmp_path)
        assert message.startswith("arm64: Add KPAC") and "\nUpstream-Status: " in message


@pytest.mark.parametrize("linux", patch.LINUX_VERSIONS)
def test_the_header_is_what_yocto_asks_for(linux):
    mail = email.message_from_bytes(command("--linux", linux).stdout_bytes)
    description = mail.get_payload().partition("\n---\n")[0]
    assert mail["Subject"].startswith("[PATCH] ") and f"Linux {linux}." in description
    assert re.search(r"^Upstream-Status: Inappropriate \[.+\]$", description, re.MULTILINE)


@pytest.mark.parametrize("linux", BUILT)
def test_no_hunk_could_fit_in_a_second_place(linux):
    files = excerpt(linux)
    for hunk in hunks.parse(patch.hooks(linux)):
        assert files[hunk.path].count(b"\n" + b"\n".join(hunk.old) + b"\n") == 1, hunk


@pytest.mark.parametrize("linux", BUILT)
def test_the_build_misses_each_hook(linux):
    files, hooks = excerpt(linux), hunks.parse(patch.hooks(linux))
    assert fit.broken_rules(hunks.apply(hooks, files)[0]) == []
    for lost in (hunk for hunk in hooks if hunk.path not in BUILD_FILES):
        problems = fit.broken_rules(hunks.apply([h for h in hooks if h != lost], files)[0])
        assert problems and all(problem.startswith(lost.path) for problem in problems), lost


ENTRY = "arch/arm64/kernel/entry-common.c"
LOCK = "include/linux/mmap_lock.h"
CONTEXT = "arch/arm64/mm/context.c"
HOOK = b"\tttbr0 = kpac_ttbr0(mm, ttbr0);\n"
NEW_ENTRY = b"static void el0_new(void *regs)\n{\n\twork();\n\t%sexit_to_user_mode(regs);\n}\n"


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        (CONTEXT, lambda text: text.replace(HOOK, b"/*\n" + HOOK + b"*/\n"), "cpu_do_switch_mm"),
        (CONTEXT, lambda text: text.replace(HOOK, b"") + b"f()\n{\n" + HOOK + b"}\n", "cpu_do"),
        (ENTRY, lambda text: text + NEW_ENTRY % b"", "el0_new.*enter_from_user_mode"),
        (ENTRY, lambda text: text + NEW_ENTRY % b"__", "el0_new.*kpac_exit_to_user"),
        (LOCK, lambda text: text.replace(b"\tdown_write(", b"\tmore();\n\tdown_write("), "lock"),
        ("Makefile", lambda text: text.replace(b"LEVEL = 12", b"LEVEL = 13"), "this is 6.13"),
    ],
    ids=["commented-out", "misplaced", "new-entry", "new-exit", "lock", "series"],
)
def test_the_build_notices_an_unsafe_port(name, change, complaint):
    files = hunks.apply(hunks.parse(patch.hooks("6.12")), excerpt("6.12"))[0]
    (problem,) = fit.broken_rules(files | {name: change(files[name])})
    assert re.search(complaint, problem)


@pytest.mark.kernels
def test_a_port_without_sealing_does_not_compile(tmp_path, monkeypatch):
    """Every file of it is good C."""
    require(CROSS_GCC)
    hooks = re.sub(rb"(?s)diff --git a/mm/mprotect.*?(?=diff --git)", b"", patch.hooks("6.1"))
    (tmp_path / "port.config").write_text("# CONFIG_NET is not set\n")
    monkeypatch.setattr(patch, "hooks", lambda _: hooks)
    real_make = kbuild.make

    def make(work, *arguments, **options):
        targets = ["arch/arm64/kpac/" if word == "Image" else word for word in arguments]
        real_make(work, *targets, **options)

    monkeypatch.setattr(kbuild, "make", make)
    with pytest.raises(KpacError, match=r"mm/mprotect.c: mprotect_fixup\(\) lacks"):
        build_kernel(configs=[tmp_path / "port.config"], source=linux_archive("6.1"))


def test_check_says_that_a_built_tree_fits_and_leaves_it_alone(tmp_path):
    files = excerpt("6.12") | {".config": b""}
    result = command("--check", write(tmp_path, files))
    assert result.exit_code == 0
    assert re.match(r"All \d+ hooks fit Linux 6\.12\.\d+\. .*--linux 6\.12`", result.stdout)
    assert tree.read_files(tmp_path, [*files, *patch.new_files()]) == files


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        (CONTEXT, b"/* SW PAN", b"/* PAN", r"do not:\n  \S+context.c, near line \d+: ttbr0 = kpac"),
        (
            LOCK,
            b"\tdown_write(",
            b"\tmore();\n\tdown_write(",
            "not be safe.*\n  include/linux/mmap",
        ),
        ("Makefile", b"LEVEL = 12", b"LEVEL = 13", r"no patch for Linux 6\.13.* 6\.18, 6\.12"),
    ],
    ids=["hunk", "rule", "series"],
)
def test_check_names_what_does_not_fit(tmp_path, name, old, new, said):
    files = excerpt("6.12")
    result = command("--check", write(tmp_path, files | {name: files[name].replace(old, new)}))
    assert result.exit_code == 1 and re.search(said, result.stdout), result.stdout
    assert name == "Makefile" or patch.SERIES["6.12"] in result.stdout


def test_check_knows_a_patched_tree(tmp_path):
    pristine = excerpt("6.12")
    write(tmp_path, hunks.apply(hunks.parse(patch.hooks("6.12")), pristine)[0] | patch.new_files())
    result = command("--check", tmp_path)
    assert result.exit_code == 0 and "has this patch already" in result.stdout

    write(tmp_path, {CONTEXT: pristine[CONTEXT], "arch/arm64/kpac/site.c": b""})
    result = command("--check", tmp_path)
    assert result.exit_code == 1
    assert "cpu_do_switch_mm" in result.stdout and "its own files differ" in result.stdout


def test_apply_patches_a_tree_once_and_one_that_does_not_fit_never(tmp_path):
    files = excerpt("6.12")
    expected = tree.patched_files(linux_tree("6.12"), patch.hooks("6.12")) | patch.new_files()
    for said in ("now has the patch", "has this patch already"):
        result = command(
            "--apply", write(tmp_path / "a", files) if "now" in said else tmp_path / "a"
        )
        assert result.exit_code == 0 and said in result.stdout
        assert tree.read_files(tmp_path / "a", expected) == expected
    files[CONTEXT] = files[CONTEXT].replace(b"/* SW PAN", b"/* PAN")
    assert command("--apply", write(tmp_path / "b", files)).exit_code == 1
    assert tree.read_files(tmp_path / "b", [*files, *expected]) == files


def test_check_refuses_what_is_no_tree(tmp_path):
    result = command("--check", tmp_path)
    assert result.exit_code == 3 and "not a Linux source tree" in result.stderr
    assert command("--check", tmp_path, "--linux", "6.1").exit_code == 2


def test_a_hunk_may_move_but_not_differ():
    (hunk,) = hunks.parse(b"--- a/f\n+++ b/f\n@@ -5,2 +5,3 @@ f()\n a\n+++ b/new\n b\n")
    assert hunk.applied_to(b"a\nb\n\na\nb\n") == b"a\nb\n\na\n++ b/new\nb\n"
    assert hunk.applied_to(b"a\n b\n") is None
