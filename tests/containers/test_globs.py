"""A glob means the file that its user means, and one that matches nothing is never silent."""

import pytest

from tests.cli.helpers import contents, hardened, kpac, make_tree, program, put, report, spawn
from tests.containers.helpers import make_cpio, make_deb, make_tar, names
from tests.containers.images import MIB, make_ext, make_squashfs
from tests.support.tools import run_tool

APP, LIBRARY, OTHER = "usr/bin/app", "usr/lib/libz.so.1.3", "usr/bin/other"
LINKS = {
    "bin": "usr/bin",
    "lib": "usr/lib",
    "usr/lib/libz.so.1": "libz.so.1.3",
    "usr/lib/libz.so": "/lib/" + "./" * 40 + "libz.so.1",  # Too long for an ext inode.
    "etc/alternatives/editor": "../../../bin/app",
    "etc/loop": "loop",
}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = dict.fromkeys((APP, LIBRARY, OTHER), program()) | {"etc/alternatives/plugin.so": b""}
    root = make_tree(tmp_path / "tree", files)
    for name, target in LINKS.items():
        (root / name).symlink_to(target)
    (tmp_path / "current").symlink_to("tree")
    return root


def excluded(document):
    return {name for name, state in names(document).items() if state == "excluded"}


@pytest.mark.parametrize(
    ("glob", "meant"),
    [
        ("tree/usr/bin/app", {APP}),
        ("./current/bin/a*", {APP}),
        ("{tree}/usr/bin/app", {APP}),
        ("{tree}/lib/libz.so", {LIBRARY}),
        ("/bin/app", {APP}),
        ("/bin", {APP, OTHER}),
        ("libz.so.1", {LIBRARY}),
        ("libz.so.?", {LIBRARY}),
        ("/lib/*.so.1", {LIBRARY}),
        ("editor", {APP}),
        ("/etc", set()),
        ("*.so", set()),
    ],
)
def test_spellings_in_a_tree(tree, glob, meant):
    flag = f"--exclude={glob.format(tree=tree)}"
    assert "matches nothing" not in kpac("tree", "--in-place", flag).stderr
    assert {name for name, data in contents(tree).items() if data == program()} == meant
    assert "failed" not in kpac("verify", "tree", flag).stderr


@pytest.mark.parametrize("form", ["tar", "cpio", "ext", "squashfs"])
def test_a_container_s_own_symlinks_are_followed(tree, tmp_path, form):
    source = tmp_path / "in"
    {
        "tar": lambda: run_tool("tar", "-cf", source, "-C", tree, "."),
        "cpio": lambda: put(source, make_cpio(tree)),
        "ext": lambda: make_ext(source, tree, 2 * MIB, kind="ext2"),
        "squashfs": lambda: make_squashfs(source, tree),
    }[form]()
    document = report(source, "--exclude=/lib/libz.so", "--exclude=editor", "--fail-under=100")
    assert excluded(document) == {APP, LIBRARY} and document["warnings"] == []


def test_a_package_is_taken_to_go_on_a_merged_usr(tmp_path):
    files = dict.fromkeys(["usr/bin/a", "bin/b", "bin/c", "usr/lib/x/opt/tool"], program())
    put(tmp_path / "pool/a.deb", make_deb(files))
    put(tmp_path / "pool/b.deb", make_deb({"text": b"text"}))
    flags = ["--exclude=/bin/a", "--exclude=/usr/bin/b", "--exclude=/opt/tool", "-j2"]
    said = spawn(tmp_path / "pool", "--in-place", *flags).stderr
    assert said.count("matches nothing") == 1 and "--exclude /opt/tool matches nothing" in said
    assert excluded(report(tmp_path / "pool/a.deb", *flags)) == {"usr/bin/a", "bin/b"}


@pytest.mark.parametrize(
    ("source", "glob"),
    [
        (APP, "/usr/bin/app"),
        (APP, "/bin/app"),
        (APP, "tree/bin/app"),
        (APP, "usr/bin"),
        (LIBRARY, "libz.so.1"),
        ("lib/libz.so.1", "libz.so.?"),
    ],
)
def test_spellings_of_a_lone_file(tree, source, glob):
    assert "left alone" in kpac(tree / source, "--in-place", f"--exclude={glob}").stderr
    assert (tree / source).read_bytes() == program()


def test_a_path_in_a_package_is_not_taken_for_the_package_s_own(tmp_path):
    deb = put(tmp_path / "opt/a.deb", make_deb({"opt/a": program(), "bin/b": program()}))
    assert names(report(deb, "--exclude=/opt/*")) == {"opt/a": "excluded", "bin/b": "planned"}
    assert names(report(deb, f"--exclude={deb}")) == {"a.deb": "excluded"}


def test_include_takes_the_same_spellings(tree):
    kpac("tree", "--in-place", "--exclude=/usr", "--include=tree/bin/app", "--include=libz.so.1")
    assert {name for name, data in contents(tree).items() if data == hardened()} == {APP, LIBRARY}


@pytest.mark.parametrize(
    ("name", "glob"),
    [
        (f"rootfs/{APP}", "/usr/bin/app"),
        (f"rootfs/{APP}", "/usr/bin"),
        (APP, "/mnt/card/usr/bin/app"),
        (APP, "rootfs/bin/app"),
        (APP, "in.tar!usr/bin/app"),
        (LIBRARY, "libz.so.1"),
    ],
)
def test_a_file_that_is_nearly_named_is_not_hardened_on_a_guess(tmp_path, name, glob):
    archive = put(tmp_path / "in.tar", make_tar({name: program(), "sbin/init": program()}))
    flags = ["--in-place", f"--exclude={glob}"]
    said = kpac(archive, *flags, "--fail-under=1", status=1).stderr
    assert f"may mean this file; name it as /{name} in --exclude or --include" in said
    assert names(report(archive)) == {name: "planned", "sbin/init": "hardened"}
    kpac(archive, *flags, "--fail-under=1", f"--include=/{name}")
    assert set(names(report(archive)).values()) == {"hardened"}


def test_a_shared_list_does_not_stop_a_build_and_is_named_even_when_quiet(tree):
    globs = ["--exclude=/opt/vendor/bin/app", "--exclude=/etc/loop", "--include=absent"]
    said = kpac("tree", "--in-place", "--fail-under=100", "-q", *globs).stderr
    assert said.splitlines() == [
        f"kpac-rewrite: warning: tree: {each.replace('=', ' ')} matches nothing" for each in globs
    ]
    assert (tree / APP).read_bytes() == hardened()
