"""U-Boot's images: the legacy kind with a header of 64 bytes, and FIT, which is a device tree.

The members are their ramdisks and file systems. Kernels, device trees and firmware are not looked
into. mkimage cannot replace a part, so sizes and checksums are edited where they stand. OpenWrt
appends its root file system to an image of the kernel, and that is a member too.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate

from ...errors import MalformedError, UnsupportedError
from ...names import printable
from ..budget import Budget
from ..builtin import unopened
from ..container import Format, Member, Probe, Role, Writing, mismatch
from ..room import too_full
from ..views import CHUNK, Bytes, Edit, Sink, Slice, View, chunks, copy, digest, edited
from . import device_tree
from .crc import usual_crc32
from .device_tree import Node
from .padding import PAGE, Padding

_LEGACY_MAGIC = b"\x27\x05\x19\x56"
_HEADER, _HEADER_CRC, _SIZE, _DATA_CRC, _TYPE = 64, 4, 12, 24, 30
_RAMDISK, _MULTI, _SCRIPT, _FILE_SYSTEM, _DEVICE_TREE = 3, 4, 6, 7, 8
_MAX_PARTS = 64
_APPENDED = (b"hsqs", b"UBI#")
_HASHES = ("md5", "sha1", "sha256", "sha384", "sha512")
_MADE_BY_SIGNING = (
    "value",
    "hashed-nodes",
    "hashed-strings",
    "timestamp",
    "signer-name",
    "signer-version",
)
_BEFORE = "harden its contents before running mkimage"


class _UBoot(Format):
    """What both kinds do with all that follows them."""

    kind = "u-boot"

    def open_rest(self, view: View, end: int) -> None:
        """Call this once the image's own members are listed."""
        self._view, self._end, self._padding = view, end, Padding(view, end)
        self._appended: Member | None = None
        self.is_tight = self._padding.is_slot or bool(self.members)
        if not self._padding.is_data:
            return
        for member in self.members:
            member.held = unopened("a U-Boot image with other data after it", _BEFORE)
        while not (rest := view.read(end, CHUNK).lstrip(b"\0\xff")):
            end += CHUNK
        start = min(end + CHUNK, view.size) - len(rest)
        if view.read(start, 4) in _APPENDED:
            self._appended = Member(("appended",), Slice(view, start, view.size - start), Role.PART)
            self.members.append(self._appended)

    def write(self, sink: Sink, writing: Writing) -> None:
        if self._appended and self._appended.new:
            copy(self._view, sink, 0, self._view.size - self._appended.contents.size)
            return copy(self._appended.new, sink)
        new = self.renewed(Slice(self._view, 0, self._end))
        copy(new, sink)
        if self._end < self._view.size:
            self._padding.write(sink, new.size, "the U-Boot image", writing)

    def renewed(self, image: View) -> View:
        raise NotImplementedError


class Legacy(_UBoot):
    @staticmethod
    def recognises(probe: Probe) -> bool:
        head = probe.head
        is_image = head.startswith(_LEGACY_MAGIC) and len(head) >= _HEADER
        return is_image and head[_TYPE] not in (_SCRIPT, _DEVICE_TREE)

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        header = view.read(0, _HEADER)
        (size,) = struct.unpack_from(">I", header, _SIZE)
        if _HEADER + size > view.size:
            raise MalformedError(f"truncated: the image takes {_HEADER + size:,} bytes")
        self._data = Slice(view, _HEADER, size)
        self._starts: dict[Member, tuple[int, int]] = {}
        """Of each part of a multi-file image: where its size stands, and where it does."""
        self.members = []
        if header[_TYPE] in (_RAMDISK, _FILE_SYSTEM):
            name = "ramdisk" if header[_TYPE] == _RAMDISK else "filesystem"
            self.members.append(Member((name,), self._data, Role.PART))
        elif header[_TYPE] == _MULTI:
            self._open_parts()
        self.open_rest(view, _HEADER + size)

    def check(self, member: Member) -> None:
        header = self._view.read(0, _HEADER)
        if member is not self._appended and _sealed(header, self._data) != header:
            raise mismatch("the U-Boot image", "its checksums")

    def renewed(self, image: View) -> View:
        (member,) = self.members
        data = member.new or member.contents
        if member in self._starts:
            (size_at, start), size = self._starts[member], member.contents.size
            is_last = start + size + -size % 4 >= self._data.size
            padding = b"" if is_last else bytes(-data.size % 4)
            end = self._data.size if is_last else start + size + -size % 4
            edits = [
                _number(size_at, data.size),
                Edit(start, end, data),
                Edit(end, end, Bytes(padding)),
            ]
            data = edited(self._data, edits)
        header = _sealed(image.read(0, _HEADER), data)
        return edited(image, [Edit(0, _HEADER, Bytes(header)), Edit(_HEADER, image.size, data)])

    def _open_parts(self) -> None:
        """A list of sizes comes first. The second part is the ramdisk."""
        head = self._data.read(0, 4 * _MAX_PARTS).ljust(4 * _MAX_PARTS, b"\xff")
        sizes = struct.unpack(f">{_MAX_PARTS}I", head)
        sizes = sizes[: sizes.index(0)] if 0 in sizes else ()
        starts = list(accumulate((each + -each % 4 for each in sizes), initial=4 * len(sizes) + 4))
        if not sizes or starts[-2] + sizes[-1] > self._data.size:
            raise MalformedError("the U-Boot image's list of parts is damaged")
        if len(sizes) > 1:
            contents = Slice(self._data, starts[1], sizes[1])
            self.members.append(Member(("ramdisk",), contents, Role.PART))
            self._starts[self.members[0]] = 4, starts[1]


class Fit(_UBoot):
    @staticmethod
    def recognises(probe: Probe) -> bool:
        return probe.head.startswith(device_tree.MAGIC) and b"\0\0\0\1images\0" in probe.head[:PAGE]

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._tree = tree = device_tree.DeviceTree(view, budget)
        images = tree.root.children.get("images", Node()).children
        self._places = {node: self._place(node, view) for node in images.values()}
        self._nodes: dict[Member, Node] = {}
        for name, node in images.items():
            place = self._places[node]
            if tree.text(node, "type") in ("ramdisk", "filesystem") and place:
                member = Member((name,), Slice(view, place.start, len(place)), Role.PART)
                if "cipher" in node.children:
                    member.left_alone = unopened("encrypted", _BEFORE)
                self._nodes[member] = node
        self.members = list(self._nodes)
        configurations = tree.root.children.get("configurations", Node()).children.values()
        self._signed = [*configurations, *self._nodes.values()]
        self.open_rest(view, max([tree.size, *(place.stop for place in self._places.values())]))
        if self._nodes and any(self._signatures()):
            self.signature = "the image's signature"

    def check(self, member: Member) -> None:
        for node in _below(self._nodes.get(member, Node()), "hash"):
            if self._tree.value(node, "value") != self._hash(node, member.contents):
                raise mismatch(member.names[0], "its hash in the U-Boot image")

    def renewed(self, image: View) -> View:
        tree, inner, outer = self._tree, list(self._signatures()), list[Edit]()
        for member, node in self._nodes.items():
            if member.new is None:
                continue
            self._check_load_address(member.names[0], node, member.new.size)
            for each in _below(node, "hash"):
                inner += tree.replacing(each, "value", Bytes(self._hash(each, member.new)))
            if "data" in node.properties:
                inner += tree.replacing(node, "data", member.new)
            else:
                inner.append(_number(node.properties["data-size"].start, member.new.size))
                outer += self._replacing_outside(self._places[node], member.new)
        growth = sum(each.growth for each in inner)
        for node, place in self._places.items():
            shift = sum(each.growth for each in outer if each.end <= place.start)
            for name, more in (("data-offset", 0), ("data-position", growth)):
                if name in node.properties:
                    value = tree.number(node, name) + shift + more
                    inner.append(_number(node.properties[name].start, value))
        return edited(image, [*inner, *tree.grown_by(growth), *outer])

    def _place(self, node: Node, view: View) -> range:
        """Where an image's data lies: in the tree, after it, or at a place in the file."""
        tree = self._tree
        if "data" in node.properties or "data-size" not in node.properties:
            return node.properties.get("data", range(0))
        start = tree.number(node, "data-position")
        if "data-position" not in node.properties:
            start = tree.size + -tree.size % 4 + tree.number(node, "data-offset")
        place = range(start, start + tree.number(node, "data-size"))
        if not tree.size <= start <= place.stop <= view.size:
            raise MalformedError("truncated: a part of the U-Boot image lies beyond its end")
        return place

    def _replacing_outside(self, place: range, new: View) -> Iterator[Edit]:
        """Later parts stay as well aligned as they were, up to a page."""
        later = [each for each in self._places.values() if each.start >= place.stop]
        if any(
            each is not place and each.start < place.stop and place.start < each.stop
            for each in self._places.values()
        ):
            raise UnsupportedError("a U-Boot image whose parts share their data", _BEFORE)
        grain = min((each.start & -each.start for each in later), default=1)
        grain = min(grain, PAGE)
        end = place.stop + -place.stop % grain
        yield Edit(place.start, end, new)
        yield Edit(end, end, Bytes(bytes(-(place.start + new.size) % grain)))

    def _check_load_address(self, name: str, node: Node, size: int) -> None:
        start, old_size = self._tree.number(node, "load"), len(self._places[node])
        for other in (self._tree.number(each, "load") for each in self._places if start):
            if start + old_size <= other < start + size:
                remedy = "move the next part's load address up"
                raise too_full(f"the memory for {printable(name)}", start + size - other, remedy)

    def _signatures(self) -> Iterator[Edit]:
        """These leave what `mkimage -F` needs to sign again."""
        for node in (each for parent in self._signed for each in _below(parent, "signature")):
            for name in _MADE_BY_SIGNING if "value" in node.properties else ():
                if name in node.properties:
                    yield device_tree.removing(node, name)

    def _hash(self, node: Node, data: View) -> bytes:
        algorithm = self._tree.text(node, "algo")
        if algorithm == "crc32":
            return struct.pack(">I", usual_crc32(chunks(data, 0, data.size)))
        if algorithm not in _HASHES:
            raise UnsupportedError(f"a U-Boot image with the hash {printable(algorithm)}", _BEFORE)
        return bytes.fromhex(digest(algorithm, data))


def _below(node: Node, prefix: str) -> list[Node]:
    return [child for name, child in node.children.items() if name.startswith(prefix)]


def _number(offset: int, value: int) -> Edit:
    return Edit(offset, offset + 4, Bytes(struct.pack(">I", value)))


def _sealed(header: bytes, data: View) -> bytes:
    new = bytearray(header)
    struct.pack_into(">I", new, _SIZE, data.size)
    struct.pack_into(">I", new, _DATA_CRC, usual_crc32(chunks(data, 0, data.size)))
    struct.pack_into(">I", new, _HEADER_CRC, 0)
    struct.pack_into(">I", new, _HEADER_CRC, usual_crc32([new]))
    return bytes(new)
