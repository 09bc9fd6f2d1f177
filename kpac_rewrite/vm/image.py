"""What `run --boot` takes: a tree, an initramfs, or a disk image and the initramfs in it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kpac_rewrite.errors import KpacError
from kpac_rewrite.names import printable

if TYPE_CHECKING:
    from kpac_rewrite.containers.container import Container
    from kpac_rewrite.containers.views import View

TREE, INITRAMFS, DISK, DISK_WITH_INITRAMFS, NOT_BOOTED, NOT_BOOTED_ON_DISK = *"tidb", "", "r"
"""The kinds of root, as the guest's init knows them."""

_REMEDY = "name a directory, a cpio initramfs, or a disk image with ext, SquashFS or EROFS in it"
_INITS = ("sbin/init", "usr/sbin/init", "etc/init", "bin/init", "usr/bin/init")


class Image(NamedTuple):
    kind: str
    path: Path
    initramfs: Path | None = None
    root: str = ""
    """The device that a disk's initramfs is told to mount."""


def open_image(path: Path, scratch: Path, initrd: str | None = "") -> Image:
    """What is compressed or inside is written to `scratch`.

    `initrd` is the name of a disk's initramfs, empty for the first, or None for none.
    """
    if path.is_dir():
        return Image(TREE, path.resolve())
    # These load NumPy, which a plain `run` should not wait for.
    from kpac_rewrite.containers import registry
    from kpac_rewrite.containers.files import naming
    from kpac_rewrite.containers.views import OpenFile

    try:
        with ExitStack() as stack:
            opener, file = _Opener(stack, scratch), OpenFile(stack.enter_context(path.open("rb")))
            if initramfs := opener.initramfs(file):
                return Image(INITRAMFS, path, path if initramfs is file else opener.save(initramfs))
            view = registry.unwrapped(file, opener.budget, stack)
            if opener.kind(view) not in registry.IMAGES:
                raise KpacError("cannot be booted", _REMEDY)
            disk = path.resolve() if view is file else opener.save(view, "disk")
            if initrd is None or not (initramfs := opener.find_initramfs(view, initrd)):
                return Image(DISK, disk)
            return Image(DISK_WITH_INITRAMFS, disk, opener.save(initramfs), opener.find_root(view))
    except (OSError, KpacError) as error:
        raise naming(error, str(path)) from error


class _Opener:
    def __init__(self, stack: ExitStack, scratch: Path) -> None:
        from kpac_rewrite.containers import budget, registry

        self._stack, self._scratch, self._registry = stack, scratch, registry
        self.budget = budget.Budget(0, 1 << 62)  # The user is about to run what is in it.

    def kind(self, view: View) -> str:
        found = self._registry.recognise(self._registry.probe(view))
        return found.kind if isinstance(found, type) else ""

    def save(self, view: View, name: str = "initramfs") -> Path:
        from kpac_rewrite.containers.views import FileSink, copy

        with (self._scratch / name).open("wb") as file:
            copy(view, FileSink(file, can_have_holes=True))
        return self._scratch / name

    def initramfs(self, view: View) -> View | None:
        """It, or the one that it holds if it is an image for U-Boot."""
        from kpac_rewrite.containers.formats import cpio

        if self.kind(view) == "u-boot" and (image := self._open(view)):
            return next(filter(None, (self.initramfs(m.contents) for m in image.members)), None)
        return view if cpio.dialect_of(self._registry.probe(view).plain.lstrip(b"\0")) else None

    def find_initramfs(self, disk: View, wanted: str) -> View | None:
        """Where a boot loader would look: on FAT, or at the top of ext or in its /boot."""
        for _, system in self._file_systems(disk, ("fat", "ext")):
            for member in system.members:
                names = {*member.names, *(name.rpartition("/")[2] for name in member.names)}
                is_near = any("/" not in name.removeprefix("boot/") for name in member.names)
                is_wanted = wanted in names if wanted else is_near or system.is_for_booting
                if is_wanted and (found := self.initramfs(member.contents)):
                    archive = self._open(found)
                    if wanted or not archive or "init" in archive.names:
                        return found
        if wanted:
            raise KpacError(
                f"holds no initramfs named {printable(wanted)}", "mend --append initrd="
            )
        return None

    def find_root(self, disk: View) -> str:
        systems = self._file_systems(disk, ("ext", "squashfs", "erofs"))
        devices = (name for name, each in systems if any(init in each.names for init in _INITS))
        return next(devices, "")

    def _file_systems(self, disk: View, kinds: tuple[str, ...]) -> Iterator[tuple[str, Container]]:
        """Each with its device in the guest."""
        parts = {"": disk}
        if self.kind(disk) == "disk" and (table := self._open(disk)) and table.kind == "disk":
            parts = {m.names[0].removeprefix("partition"): m.contents for m in table.members}
        for number, view in parts.items():
            if self.kind(view) in kinds and (system := self._open(view)):
                yield f"/dev/vda{number}", system

    def _open(self, view: View) -> Container | None:
        """The guest's kernel may well mount what is not sound enough to be hardened."""
        found = self._registry.recognise(self._registry.probe(view))
        with suppress(KpacError):
            if isinstance(found, type):
                return self._registry.open_container(found, view, self.budget, self._stack)
        return None
