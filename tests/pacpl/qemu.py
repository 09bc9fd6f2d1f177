"""QEMU from Debian's source package, with the Verilated design as `-device pacpl`."""

import os
import shutil
import tempfile
from pathlib import Path

from kpac_rewrite.vm.host import cache_dir, digest, make_once
from kpac_rewrite.vm.qemu import QEMU
from pacpl import HERE, SOURCES
from pacpl.simulation import verilator_version
from tests.support import debian
from tests.support.tools import require, run_tool

SUITE = "bookworm"
"""The device is written for its QEMU, 7.2."""
_DEVICES = ("ARM_VIRT", "ARM_V7M", "VIRTIO_SERIAL", "VIRTIO_BLK", "VIRTIO_9P")
_FEATURES = ("tcg", "fdt=system", "virtfs", "attr", "cap-ng")
_MESON = """
design = [meson.current_source_dir() / 'pacpl/design.o', '-lstdc++', '-latomic']
arm_ss.add(files('pacpl/device.c'), declare_dependency(link_args: design))
"""


def accelerated_qemu():
    require("verilator", "ninja", "g++")
    inputs = (*SOURCES, *sorted((HERE / "qemu").iterdir()), Path(__file__))
    key = digest(verilator_version(), *(path.read_bytes() for path in inputs))
    return make_once(cache_dir("pacpl") / f"qemu-{key}", _build)


def _build(target):
    """The tree is kept, so that a change to the design needs only a link."""
    tree = make_once(cache_dir("pacpl") / "qemu-source", _prepare)
    ours, build, jobs = tree / "hw/arm/pacpl", tree / "build", f"-j{os.cpu_count()}"
    shutil.copytree(HERE / "qemu", ours, dirs_exist_ok=True, copy_function=shutil.copyfile)
    with tempfile.TemporaryDirectory() as scratch:
        verilate = ("verilator", "--cc", "-O3", "-CFLAGS", "-fPIC", "--top-module", "pacpl")
        run_tool(*verilate, "--Mdir", scratch, *SOURCES, ours / "design.cpp")
        objects = ("Vpacpl__ALL.o", "design.o", "verilated.o", "verilated_threads.o")
        run_tool("make", jobs, "-C", scratch, "-f", "Vpacpl.mk", "OPT_FAST=-O2", *objects)
        run_tool("ld", "-r", "-o", ours / "design.o", *objects, cwd=scratch)
    if not (build / "build.ninja").exists():
        build.mkdir(exist_ok=True)
        options = ["--target-list=aarch64-softmmu", "--with-devices-aarch64=pacpl"]
        options += ["--without-default-features", "--without-default-devices", "--disable-werror"]
        options += ["--disable-debug-info", "--disable-install-blobs", "--meson=meson"]
        options += ["--with-git-submodules=ignore", *(f"--enable-{name}" for name in _FEATURES)]
        run_tool(tree / "configure", *options, cwd=build)
    run_tool("ninja", jobs, QEMU, cwd=build)
    shutil.copy(build / QEMU, target)


def _prepare(tree):
    debian.unpack_source("qemu", SUITE, tree)
    devices = "".join(f"CONFIG_{name}=y\n" for name in _DEVICES)
    (tree / "configs/devices/aarch64-softmmu/pacpl.mak").write_text(devices)
    with (tree / "hw/arm/meson.build").open("a") as file:
        file.write(_MESON)
