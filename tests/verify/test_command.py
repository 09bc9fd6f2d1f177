"""The command on files, trees and archives, and files that other tools have touched."""

import ast
import lzma
import subprocess
import tarfile
from pathlib import Path

import pytest

import kpac_rewrite
import kpac_rewrite.verify
from kpac_rewrite.options import Options
from kpac_rewrite.verify import verify
from tests.support.tools import CROSS_COMPILE, cross_compile, run_tool
from tests.support.trees import KPAC_REWRITE
from tests.verify.specimen import NOP, Specimen


def command(*arguments):
    done = subprocess.run([*KPAC_REWRITE, "verify", *arguments], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture
def trees(subject, tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    (before / "bin").mkdir(parents=True)
    for name in ("a", "b", "c\x1b"):
        (before / "bin" / name).write_bytes(subject)
    (before / "bin/foreign").write_bytes(subject[:18] + b"\x3e" + subject[19:])
    (before / "notes.txt").write_text("not ELF")
    run_tool(*KPAC_REWRITE, before, "-o", after)
    return before, after


def test_a_file_passes_and_a_damaged_one_exits_1_with_the_address(subject, tmp_path):
    specimen, original, path = Specimen(subject), tmp_path / "original", tmp_path / "hardened"
    original.write_bytes(subject)
    path.write_bytes(specimen.data)
    done = command(path, "--original", original)
    assert (done.returncode, done.stdout) == (0, "")
    assert "1 file with 9 sites verified" in done.stderr

    specimen.put(specimen.detour_sign, NOP)
    path.write_bytes(specimen.data)
    done = command(path)
    assert done.returncode == 1
    assert (
        done.stdout == f"{path}: {specimen.detour_sign:#x}: expected a b to a stub, found `nop`\n"
    )


@pytest.mark.parametrize(("size", "cause"), [(0, "not an ELF file"), (2000, "truncated")])
def test_an_unreadable_file_exits_3(subject, tmp_path, size, cause):
    (tmp_path / "file").write_bytes(subject[:size])
    done = command(tmp_path / "file")
    assert done.returncode == 3
    assert cause in done.stderr


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_tree_names_each_file_that_fails(trees, subject, jobs):
    before, after = trees
    done = command(after, "--original", before, "-j", jobs)
    assert done.returncode == 0
    assert "3 files with 33 sites verified, 1 left alone" in done.stderr

    (after / "bin/a").rename(after / "bin/d")
    (after / "bin/c\x1b").write_bytes(subject)
    (after / "bin/foreign").write_bytes((before / "bin/foreign").read_bytes() + b"x")
    done = command(after, "--original", before, "-j", jobs)
    assert done.returncode == 1
    lines = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    assert set(lines) == {"bin/a", "bin/d", "bin/c\\x1b", "bin/foreign"}
    assert (lines["bin/a"], lines["bin/d"]) == ("it is missing", "it is not in the original")
    assert "not hardened" in lines["bin/c\\x1b"]


def test_excluded_files_need_not_be_hardened(trees, subject):
    _, after = trees
    (after / "bin/b").write_bytes(subject)
    assert command(after).returncode == 1
    assert command(after, "--exclude", "b").returncode == 0


def test_a_broken_file_does_not_stop_a_tree(trees, subject):
    _, after = trees
    (after / "bin/a").write_bytes(subject[:2000])
    done = command(after)
    assert done.returncode == 3
    assert "bin/a: truncated" in done.stderr
    assert "2 files with 22 sites verified" in done.stderr


def test_an_archive(trees, tmp_path):
    before, after = tmp_path / "before.tar.gz", tmp_path / "after.tar.gz"
    with tarfile.open(before, "w:gz") as archive:
        archive.add(trees[0], ".")
    run_tool(*KPAC_REWRITE, before, "-o", after)
    done = command(after, "--original", before)
    assert (done.returncode, "3 files" in done.stderr) == (0, True)
    assert command(before).returncode == 1
    assert command(after, "--original", trees[0]).returncode == 3


def test_a_file_with_nothing_to_protect_passes(tmp_path):
    (tmp_path / "plain.c").write_text("const unsigned word = 0xd503233f; int main() { return 0; }")
    data = cross_compile(tmp_path / "plain.c", tmp_path / "plain", "-mbranch-protection=none")
    verdict = verify(data.read_bytes(), data.read_bytes())
    assert (verdict.passed, verdict.hardened) == (True, False)


@pytest.mark.parametrize(
    "tool",
    [
        f"{CROSS_COMPILE}strip",
        "llvm-strip",
        "llvm-strip --strip-sections",
        "eu-strip",
        "patchelf --set-rpath /a/rather/long/search/path",
    ],
)
def test_a_file_still_verifies_after(tool, subject, shell_root, tmp_path):
    path = tmp_path / "file"
    for original in (subject, (shell_root / "usr/bin/ls").read_bytes()):
        result = kpac_rewrite.harden(original)
        path.write_bytes(result.data)
        run_tool(*tool.split(), path)
        verdict = verify(path.read_bytes())
        assert (verdict.problems, verdict.sites) == ((), result.coverage.protected)


@pytest.mark.parametrize("options", [Options("rcsc", scope="strong"), Options(race_free=True)])
def test_real_libraries(shell_root, options):
    for name in ("libc.so.6", "libgcc_s.so.1", "ld-linux-aarch64.so.1"):
        original = (shell_root / "usr/lib/aarch64-linux-gnu" / name).read_bytes()
        verdict = verify(bytes(kpac_rewrite.harden(original, options).data), original)
        assert (verdict.hardened, verdict.problems) == (True, ())


def test_verify_imports_nothing_of_the_rewriter():
    allowed = {"arrays", "containers", "coverage", "errors", "options", "syscalls"}
    for path in Path(kpac_rewrite.verify.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                assert (node.module or "").partition(".")[0] in allowed, path


def test_an_expanded_image_is_held_against_its_compressed_original(trees, tmp_path):
    before, after = (tmp_path / f"{tree.name}.img" for tree in trees)
    for tree, image in zip(trees, (before, after), strict=True):
        run_tool("mke2fs", "-q", "-t", "ext4", "-d", tree, image, "4M")
    packed = tmp_path / "before.img.xz"
    packed.write_bytes(lzma.compress(before.read_bytes(), preset=0))
    done = command(after, "--original", packed)
    assert done.returncode == 0 and "3 files" in done.stderr
    done = command(trees[1] / "bin/a", "--original", packed)
    assert done.returncode == 3 and "not of the same kind" in done.stderr
