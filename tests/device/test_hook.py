"""`hook apt`: what it writes, how it stages packages, and the real apt with it."""

import hashlib
import os
import shlex

import pytest

from kpac_rewrite.device.apt import CONFIGURATION, POLICY, SCRIPT, STAGED
from tests.cli.helpers import contents, hardened, make_tree, program, put, spawn
from tests.containers.helpers import make_deb, read_deb
from tests.device.board import make_repository, run_on_board
from tests.support.tools import run_tool

NO_CHECK = {"KPAC_FORCE_INSTALL": "1"}


@pytest.fixture
def root(tmp_path):
    return make_tree(tmp_path / "root", {"etc/apt/apt.conf.d/01other": b'APT::Other "1";\n'})


def hook(root, *arguments, **options):
    return spawn("hook", "apt", "--root", root, *arguments, **options)


def test_it_is_installed_changed_and_removed(root):
    before = contents(root)
    assert "has no kpac-rewrite yet" in hook(root, "--mode", "svc").stderr
    put(root / "usr/local/bin/kpac-rewrite", b"")
    assert hook(root, "--show").stdout == "--mode=svc\n"
    assert hook(root, "--mode=svc", "--add-signing").stderr == ""
    assert hook(root).stderr.endswith("the hook no longer has --mode=svc --add-signing\n")
    assert hook(root, "--show").stdout == "the default options\n"
    assert b"svc" not in contents(root)[SCRIPT[1:]]
    settings = run_tool("apt-config", "-c", f"{root}{CONFIGURATION}", "dump")
    assert f'DPkg::Pre-Install-Pkgs:: "{SCRIPT} stage";' in settings
    assert hook(root, "--remove").stdout == "removed the hook\n"
    assert hook(root, "--remove").stdout == "there was no hook\n"
    assert hook(root, "--show").stdout == "there is no hook\n"
    assert contents(root) == before | {"usr/local/bin/kpac-rewrite": b""}


def test_the_options_reach_the_command_as_text(root, tmp_path):
    odd = "a b'\"$(touch pwned)\n@STAGED@"
    flags = ["--add-signing", "--on-stock-kernel=run", f"--exclude={odd}", "--exclude=b"]
    hook(root, *flags, "--debug-dir", "root/etc", "-j1", "--max-expanded=2K", cwd=tmp_path)
    script = (
        (root / SCRIPT[1:]).read_text().replace("PATH=/usr/local/sbin:/usr/local/bin:", "PATH=")
    )
    put(tmp_path / "bin/kpac-rewrite", b'#!/bin/sh\nprintf "%s\\0" "$@" "$(cat)"\n')
    command, env = ["sh", "-c", script, "sh"], {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
    said = spawn("stage", command=command, env=env, input=b"/a.deb\n", cwd=tmp_path).stdout
    assert said.split("\0") == [
        *("hook", "stage-apt", STAGED, *flags[:2], "--debug-dir=/etc", *flags[2:]),
        *("--jobs=1", "--max-expanded=2048", "/a.deb", ""),
    ]
    env = {"PATH": "/usr/bin:/bin"}
    said = spawn("stage", command=command, env=env, input=b"/a.deb\n", status=127).stderr
    assert f"install it again, or delete {CONFIGURATION}" in said


def test_no_path_of_this_machine_goes_into_the_device(root, tmp_path):
    assert "copy it there" in hook(root, "--debug-dir", tmp_path, status=2).stderr
    outside = put(tmp_path / "policy.toml", b'exclude = ["/opt"]\nfail-under = 99\n')
    hook(root, "--policy", outside, "--exclude=/srv")
    assert hook(root, "--show").stdout == f"--policy={POLICY} --exclude=/srv\n"
    assert contents(root)[POLICY[1:]] == outside.read_bytes()
    hook(root, "--policy", put(root / "etc/own.toml", b'debug-dir = ["apt"]\n'))
    assert hook(root, "--show").stdout == "--policy=/etc/own.toml\n"
    outside.write_text('debug-dir = ["root"]')
    assert "must lie in" in hook(root, "--policy", outside, status=2).stderr


def test_a_root_that_cannot_take_it_is_refused(root, tmp_path):
    assert "apt is not installed here" in hook(tmp_path, status=3).stderr
    (root / "usr").symlink_to(make_tree(tmp_path / "outside", {}))
    assert "a symlink leads out of the root" in hook(root, status=3).stderr
    (root / "usr").unlink()
    put(root / "etc/apt/apt.conf.d/50fast", b'Dir::Bin::dpkg "/usr/bin/other";\n')
    assert "50fast: sets Dir::Bin::dpkg" in hook(root, status=3).stderr
    assert len(contents(root)) == 2 and not os.listdir(tmp_path / "outside")


def stage(directory, debs, *flags, **options):
    paths = [put(directory / name, data) for name, data in debs.items()]
    arguments = ("hook", "stage-apt", directory / "staged", "-j1", *flags)
    done = spawn(*arguments, input="".join(f"{p}\n" for p in paths).encode(), **options)
    assert [path.read_bytes() for path in paths] == list(debs.values())
    return done, [directory / f"staged/by-path{path}" for path in paths]


def test_copies_are_hardened_even_if_their_names_are_the_same(tmp_path):
    debs = {f"{name}/a.deb": make_deb({name: program()}) for name in ("one", "two")}
    _, copies = stage(tmp_path, debs | {"text.deb": make_deb({"text": b"text"})}, env=NO_CHECK)
    expected = [{"one": hardened()}, {"two": hardened()}, {"text": b"text"}]
    assert list(map(read_deb, copies)) == expected


@pytest.mark.parametrize("kind", ["damaged", "signed"])
def test_one_package_that_stays_unhardened_stops_all_until_it_is_excluded(tmp_path, kind):
    files = {"bin/b": program()[: 5000 if kind == "damaged" else None]}
    bad = make_deb(files, extra={b"_gpgorigin": b"sig"} if kind == "signed" else None)
    debs = {"a_1_arm64.deb": make_deb({"bin/a": program()}), "b_1_arm64.deb": bad}
    done, _ = stage(tmp_path, debs, status=3, env=NO_CHECK)
    assert done.stderr.startswith("kpac-rewrite: error: b_1_arm64.deb")
    assert "--exclude NAME" in done.stderr and not (tmp_path / "staged").exists()
    _, copies = stage(tmp_path, debs, "--exclude=b_*.deb", env=NO_CHECK)
    assert list(map(read_deb, copies)) == [{"bin/a": hardened()}, files]


@pytest.mark.guest
@pytest.mark.full
def test_apt_installs_hardened_packages_and_leaves_them_alone(tmp_path):
    def deb(name, version, data):
        return {f"{name}_{version}_arm64.deb": make_deb({name: data}, version, name=name)}

    old, new = program(), program("-DUNSIGNED")
    repositories = {
        "1": deb("one", "1", old) | deb("two", "1", old),
        "2": deb("one", "2", new),
        "3": deb("one", "3", old) | deb("two", "3", old[:5000]),
    }
    use = {
        name: f"echo {shlex.quote(make_repository(tmp_path / name, debs))} >/etc/apt/sources.list"
        for name, debs in repositories.items()
    }
    show = "dpkg-query -W -f '${Version} ${db:Status-Status} ' one two; md5sum </one; md5sum </two"
    apt = "apt-get -qy -o Dpkg::Install::Recursive::minimum=1"  # Two packages go by a directory.
    steps = {
        "hook": "kpac-rewrite hook apt",
        "install": f"{use['1']}; {apt} update; {apt} install one two",
        "same version": f"{apt} upgrade",
        "newer": f"{use['2']}; {apt} update; {apt} upgrade",
        "again": f"{apt} upgrade",
        "damaged": f"{use['3']}; {apt} update; ! {apt} upgrade; dpkg --audit one two",
        "unhooked": f"kpac-rewrite hook apt --remove; {apt} install one",
    }
    commands = {name: f"set -e; ({step}) >&2; {show}" for name, step in steps.items()}
    commands |= {"hook": steps["hook"], "left": f"ls {STAGED} {SCRIPT}"}
    results = run_on_board(commands, tmp_path)

    def state(versions, *files):
        sums = "".join(f"{hashlib.md5(data).hexdigest()}  -\n" for data in files)
        return "".join(f"{version} installed " for version in versions) + sums

    first, second = (
        state("11", hardened(), hardened()),
        state("21", hardened("-DUNSIGNED"), hardened()),
    )
    expected = [first, first, second, second, second, state("31", old, hardened()), ""]
    assert [result.text for result in results.values()][1:] == expected, results
    for name in ("same version", "again"):
        assert b"\n0 upgraded, 0 newly installed" in results[name].stderr
    assert b"error: two_3_arm64.deb!two: " in results["damaged"].stderr
    for name, debs in repositories.items():
        assert debs.items() <= contents(tmp_path / name).items()
