"""A changed file that keeps its size does not keep its time, or `rsync -a` would pass it over."""

import os

import pytest

from tests.cli.helpers import contents, kpac, make_tree, program
from tests.containers.images import MIB, make_ext
from tests.containers.test_dpkg_database import installed
from tests.support.tools import run_tool

TIME = 1_600_000_000


@pytest.fixture
def tree(tmp_path):
    """Hardening changes an image and dpkg's listing, and the size of neither."""
    tree = installed(tmp_path / "in", {"app": program()})
    make_ext(tree / "sd.img", make_tree(tmp_path / "root", {"app": program()}), MIB, kind="ext2")
    for path in tree.rglob("*"):
        os.utime(path, (TIME, TIME))
    return tree


def deploys(tree, board):
    run_tool("rsync", "-a", f"{tree}/", board)
    return contents(board) == contents(tree)


@pytest.mark.parametrize(
    ("epoch", "expected"),
    [(None, TIME + 2), (TIME + 9, TIME + 2), (TIME, TIME - 2), (TIME - 9, TIME - 9)],
)
def test_rsync_deploys_a_hardened_tree(tmp_path, tree, epoch, expected):
    env, board = {"SOURCE_DATE_EPOCH": epoch and str(epoch)}, tmp_path / "board"
    assert deploys(tree, board)
    for _ in range(2):
        kpac(tree / "sd.img", "-o", tmp_path / "one.img", env=env)
        assert (tmp_path / "one.img").stat().st_mtime == expected
    kpac(tree, "--in-place", env=env)
    assert deploys(tree, board)
    assert (tree / "sd.img").stat().st_mtime == expected
    assert (tree / "app").stat().st_mtime == min(TIME, epoch or TIME)


def test_rsync_deploys_an_image_that_is_made_again_with_other_options(tmp_path, tree):
    out = make_tree(tmp_path / "out", {})
    for mode in ("cached", "svc", "rcsc"):
        kpac(tree / "sd.img", "-o", out / "sd.img", "--mode", mode)
        assert deploys(out, tmp_path / "board")


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        ("tar -cf ../packed .", "tar -xf ../packed"),
        ("tar --format=pax --sparse -cf ../packed .", "tar -xf ../packed"),
        ("find . | cpio -o -H newc >../packed", "cpio -idm <../packed"),
        ("zip -qr ../a.zip . && mv ../a.zip ../packed", "unzip -q ../packed"),
        ("zip -qrX ../a.zip . && mv ../a.zip ../packed", "unzip -q ../packed"),
        ("mksquashfs . ../packed -processors 1", "unsquashfs -f -d . ../packed"),
        ("mke2fs -t ext4 -d . ../packed 4M", "debugfs -R 'rdump app var sd.img .' ../packed"),
    ],
    ids=["tar", "pax", "cpio", "zip", "plain zip", "squashfs", "ext"],
)
def test_rsync_deploys_what_is_unpacked_from_a_hardened_container(tmp_path, tree, pack, unpack):
    out, board = make_tree(tmp_path / "out", {}), tmp_path / "board"
    assert deploys(tree, board)
    run_tool("sh", "-ec", pack, cwd=tree)
    kpac(tmp_path / "packed", "--in-place")
    run_tool("sh", "-ec", unpack, cwd=out)
    assert deploys(out, board)
    assert abs((out / "sd.img").stat().st_mtime - TIME) == 2
    assert (out / "app").stat().st_mtime == TIME
