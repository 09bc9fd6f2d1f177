"""The build-system examples, run as their hosts would, with what can be had of those."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from kpac_rewrite import Options, harden
from kpac_rewrite.vm import fit
from kpac_rewrite.vm.patch import LINUX_VERSIONS
from tests.cli.helpers import NO_PAC, contents, make_tree, program, put, spawn
from tests.containers import rootfs
from tests.containers.helpers import load, shell
from tests.containers.images import MIB, make_ext, read_ext
from tests.kernel.sources import linux_tree
from tests.support.tools import REPOSITORY, require, run_tool
from tests.vm.test_boot import firmware
from tests.vm.test_patch import excerpt, write

EXAMPLES = REPOSITORY / "examples"


POLICY = b"""
fail-under = 99
[[rule]]
paths = ["app"]
mode = "svc"
reason = "It seldom runs"
[[rule]]
paths = ["vendor"]
exclude = true
reason = "It is not ours to change"
"""


def hardened():
    return bytes(harden(program(), Options(add_signing=True)).data)


def test_one_policy_serves_all_three(tmp_path):
    files = {"app": program(), "vendor": program()}
    expected = files | {"app": bytes(harden(program(), Options("svc")).data)}
    policy = put(tmp_path / "kpac-policy.toml", POLICY)

    script = shutil.copy(EXAMPLES / "buildroot/post-fakeroot.sh", tmp_path)
    env = {"BINARIES_DIR": str(tmp_path), "BR2_CONFIG": str(policy), "BUILD_DIR": str(tmp_path)}
    spawn(make_tree(tmp_path / "target", files), command=[script], env=env)
    assert contents(tmp_path / "target") == expected

    make_tree(tmp_path / "rootfs", files)
    assert "KPAC_POLICY" in bitbake(tmp_path, f"KPAC_POLICY={policy}").split()
    assert contents(tmp_path / "rootfs") == expected

    make_ext(tmp_path / "build/rootfs.ext4", make_tree(tmp_path / "build/in", files), 8 * MIB)
    start_repository(tmp_path)
    run_step("harden", tmp_path)
    assert {name: read_ext(tmp_path / "out/rootfs.ext4", name) for name in files} == expected


def start_repository(directory):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    run_tool("git", "init", directory)
    run_tool("git", *identity, "commit", "--allow-empty", "--no-gpg-sign", "-m.", cwd=directory)


def test_buildroot_script(tmp_path):
    script = shutil.copy(EXAMPLES / "buildroot/post-fakeroot.sh", tmp_path)
    images = make_tree(tmp_path / "images", {})
    config = put(tmp_path / "config", b"BR2_LINUX_KERNEL=y\n")
    env = {"BINARIES_DIR": str(images), "BR2_CONFIG": str(config), "BUILD_DIR": str(tmp_path)}
    assert "without CONFIG_KPAC" in spawn(images, command=[script], env=env, status=1).stderr
    put(tmp_path / "linux-custom/.config", b"CONFIG_KPAC=y\n")
    steps = f"""
        rootfs build target program; rootfs snapshot target >before
        {script} target arguments-for-other-scripts; rootfs snapshot target >after
    """
    shell(steps, tmp_path, env=env)
    assert load(tmp_path / "after") == rootfs.with_programs(load(tmp_path / "before"), hardened())
    assert sorted(contents(images)) == ["kpac-report.html", "kpac-report.json"]

    shutil.copy(images / "kpac-report.json", tmp_path / "kpac-baseline.json")
    worse = make_tree(tmp_path / "worse", {"bin/setuid": program(NO_PAC), "bin/linked": program()})
    said = spawn(worse, command=[script], env=env | {"KPAC_FLAGS": ""}, status=1).stderr
    assert "bin/setuid: had " in said and "which is under 95%" in said


def bitbake(directory, *settings, status=0, name="kpac-rewrite"):
    """Run the class's part of do_rootfs, and give what that task's hash would be made of."""
    require("fakeroot-pseudo")
    driver, example = (
        Path(__file__).with_name("bitbake.py"),
        EXAMPLES / f"yocto/{name}.bbclass",
    )
    command = ["fakeroot-pseudo", "--", sys.executable, "-P", driver, example, directory]
    return spawn(*settings, command=command, cwd=directory, status=status).stdout


def test_yocto_class(tmp_path):
    root = make_tree(tmp_path / "rootfs", {"usr/bin/app": program()})
    inputs = bitbake(tmp_path).split()
    assert {"KPAC_MODE", "KPAC_FAIL_UNDER", "KPAC_EXTRA_ARGS"} <= set(inputs)
    assert contents(root) == {"usr/bin/app": hardened()}
    put(root / "usr/bin/unsigned", program(NO_PAC))
    bitbake(tmp_path, "KPAC_EXTRA_ARGS=", status=1)
    assert load(tmp_path / "image.kpac.json")["gate_failures"]


def run_step(name, directory, status=0):
    steps = yaml.safe_load((EXAMPLES / "ci/harden.yml").read_text())["jobs"]["harden"]["steps"]
    [step] = [each for each in steps if each.get("id") == name]
    return spawn(command=["sh", "-ec", step["run"]], cwd=directory, status=status)


def test_ci_job(tmp_path):
    def build(data):
        make_ext(tmp_path / "build/rootfs.ext4", make_tree(tmp_path / "build/in", data), 8 * MIB)

    start_repository(tmp_path)
    build({"app": program(), "other": program()})
    run_step("harden", tmp_path)
    assert read_ext(tmp_path / "out/rootfs.ext4", "app") == hardened()

    shutil.copy(tmp_path / "out/report.json", tmp_path / "kpac-baseline.json")
    build({"app": program("-DMISSED"), "other": program("-DMISSED")})
    run_step("harden", tmp_path, status=1)
    gates = {each["gate"] for each in load(tmp_path / "out/report.json")["gate_failures"]}
    assert gates == {"fail-under-functions", "baseline"}
    assert load(tmp_path / "out/report.sarif")["runs"][0]["results"][0]["ruleId"] == "gate"


@pytest.mark.guest
@pytest.mark.full
def test_ci_job_boots_the_image(tmp_path):
    make_ext(make_tree(tmp_path / "out", {}) / "rootfs.ext4", firmware(tmp_path / "in"), 16 * MIB)
    assert "the image came up" in run_step("boot", tmp_path).stderr


def test_yocto_s_class_patches_the_machine_s_own_kernel(tmp_path):
    source = write(tmp_path / "linux", excerpt("6.12"))
    put(source / "scripts/config", (linux_tree("6.12") / "scripts/config").read_bytes())
    put(tmp_path / ".config", b"CONFIG_BOARD=y\n")
    settings = (f"S={source}", "TARGET_ARCH=aarch64", "KERNEL_CONFIG_COMMAND=true")
    bitbake(tmp_path, *settings, name="kpac-kernel")
    assert "has this patch already" in fit.check(source).text
    assert (tmp_path / ".config").read_text() == "CONFIG_BOARD=y\nCONFIG_KPAC=y\n"


def test_the_ci_job_names_a_series_of_linux_that_the_patch_has():
    [series] = re.findall(r"--linux (\S+)\)", (EXAMPLES / "ci/harden.yml").read_text())
    assert series in LINUX_VERSIONS
