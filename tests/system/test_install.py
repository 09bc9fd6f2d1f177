"""The product works away from the checkout, however it was installed."""

import os
import shutil
import subprocess
import sys

import pytest

from kpac_rewrite.vm.host import CROSS_GCC
from kpac_rewrite.vm.patch import full_patch
from tests.support.guest import SIGILL_STATUS
from tests.support.tools import REPOSITORY, cross_compile, run_tool

pytestmark = pytest.mark.guest


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree as it stands, committed or not."""
    top = tmp_path_factory.mktemp("clone")
    ignored = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "build", "dist")
    shutil.copytree(REPOSITORY, top, ignore=ignored, dirs_exist_ok=True)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "snapshot"]):
        run_tool("git", *identity, *command, cwd=top)
    return top


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_installed_copy_hardens_and_runs(clone, tmp_path, origin):
    pip = (sys.executable, "-m", "pip")
    requirement = f"git+{clone.as_uri()}"
    if origin == "wheel":
        run_tool(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        (requirement,) = tmp_path.glob("*.whl")
    run_tool(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run_tool(*pip, "--python", tmp_path / "venv/bin/python", "install", "--no-compile", requirement)

    def installed(*arguments):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [tmp_path / "venv/bin/kpac-rewrite", *arguments]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "timeout": 3600}
        done = subprocess.run(command, cwd=tmp_path, env=env, **options)
        return done.returncode, done.stdout

    cross_compile(REPOSITORY / "examples/demo/victim.c", tmp_path / "victim")
    assert installed("victim", "-o", "hardened")[0] == 0
    assert installed("verify", "hardened", "--original", "victim")[0] == 0
    assert installed("run", "--", "./hardened", "attack") == (SIGILL_STATUS, b"hello\n")
    assert installed("kernel", "patch") == (0, full_patch())

    for part, name in [("libkpac", "libkpac.so"), ("gcc-plugin", "kpac.so"), ("header", "scope.h")]:
        assert installed("build", part, "-o", name) == (0, b"")
    flags = (f"-fplugin={tmp_path}/kpac.so", "-include", tmp_path / "scope.h", "-O2")
    run_tool(CROSS_GCC, *flags, REPOSITORY / "examples/demo/victim.c", "-o", tmp_path / "chosen")
    preloaded = ("--env", "LD_PRELOAD=./libkpac.so", "--", "./chosen", "attack")
    assert installed("run", *preloaded) == (SIGILL_STATUS, b"hello\n")
