"""Programs and trees with bound system calls."""

import functools
import tempfile
from pathlib import Path

from kpac_rewrite import Options, harden
from kpac_rewrite.elf.image import Image
from kpac_rewrite.vm.build import build_kernel
from tests.kernel.boot import boot
from tests.support import debian
from tests.support.tools import cross_compile
from tests.support.trees import hardened_tree

PROGRAMS = Path(__file__).with_name("programs")
BOUND = Options(bind_syscalls=True)
FLAG = "--bind-syscalls"


@functools.cache
def built(source, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        return cross_compile(PROGRAMS / source, Path(scratch, "program"), *flags).read_bytes()


def bound(data, **options):
    return bytes(harden(data, Options(bind_syscalls=True, **options)).data)


def word_at(data, address):
    at = Image(data).offset_of(address, 4, "code")
    return int.from_bytes(data[at : at + 4], "little")


def roots():
    """A small Debian 13 as it comes, and bound."""
    original = debian.debian_root("dash", "fzf", "libstdc++6", "strace")
    return original, hardened_tree(original, FLAG)


def kernel_without_binding():
    """The guest's, but for that option."""
    return build_kernel(configs=["unbound"])


def getppid_costs(**machine):
    """In instructions, as built and bound."""
    plain = built("cost.c", "-static", "-mbranch-protection=none")
    files = {"plain": plain, "bound": bound(plain)}
    results, _ = boot(files, {name: [f"/{name}"] for name in files}, icount=True, **machine)
    return {name: int(each.text) for name, each in results.items() if not each.status}
