"""A flattened device tree, as a FIT image is one. A value may be large, so only its place is kept.

libfdt's Python module needs SWIG and a compiler to install, and holds the whole tree in memory.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

from ...errors import MalformedError
from ..budget import Budget
from ..views import Bytes, Edit, View, read_exactly

MAGIC = b"\xd0\x0d\xfe\xed"
_HEADER = struct.Struct(">4sIIIIIIIII")
_BEGIN, _END, _PROPERTY, _NOP = 1, 2, 3, 4
_PROPERTY_HEADER = 12
_MAX_NAME = 256


@dataclass(eq=False)
class Node:
    properties: dict[str, range] = field(default_factory=dict)
    """Where each value lies in the file."""
    children: dict[str, Node] = field(default_factory=dict)


class DeviceTree:
    def __init__(self, view: View, budget: Budget) -> None:
        self._view, self._header = view, _HEADER.unpack(read_exactly(view, 0, _HEADER.size))
        _, self.size, at, strings, *_, length = self._header
        end, top = at + length, Node()
        if not _HEADER.size <= at <= end <= self.size <= view.size:
            raise MalformedError("the device tree is truncated or damaged")
        path = [top]
        while len(path) > 1 or not top.children:
            token, size, name_at = struct.unpack(">III", view.read(at, 12).ljust(12, b"\0"))
            budget.spend(_MAX_NAME)
            if token == _BEGIN:
                name = self._name(at + 4)
                path.append(path[-1].children.setdefault(name, Node()))
                at += len(name) + 1
            elif token == _PROPERTY:
                value = range(at + _PROPERTY_HEADER, at + _PROPERTY_HEADER + size)
                path[-1].properties[self._name(strings + name_at)] = value
                at = value.stop - 4
            elif token == _END and len(path) > 1:
                path.pop()
            elif token != _NOP:
                at = end
            if (at := at + 4 + -at % 4) > end:
                raise MalformedError("the device tree is damaged")
        (self.root,) = top.children.values()

    def value(self, node: Node, name: str) -> bytes:
        """Of a short property. An absent one is empty."""
        place = node.properties.get(name, range(0))
        return self._view.read(place.start, min(len(place), _MAX_NAME))

    def text(self, node: Node, name: str) -> str:
        return self.value(node, name).partition(b"\0")[0].decode("latin-1")

    def number(self, node: Node, name: str) -> int:
        return int.from_bytes(self.value(node, name))

    def replacing(self, node: Node, name: str, new: View) -> list[Edit]:
        """What follows moves by a multiple of 8, which a device tree among the values needs."""
        place = node.properties[name]
        end, padding = place.stop + -place.stop % 4, bytes(-new.size % 4)
        if (place.start + new.size + len(padding) - end) % 8:
            padding += struct.pack(">I", _NOP)
        return [
            Edit(place.start - 8, place.start - 4, Bytes(struct.pack(">I", new.size))),
            Edit(place.start, end, new),
            Edit(end, end, Bytes(padding)),
        ]

    def grown_by(self, growth: int) -> list[Edit]:
        """The header, once the nodes take so many more bytes."""
        magic, size, nodes, *offsets, version, oldest, cpu, strings_size, length = self._header
        offsets = [each + growth * (each > nodes) for each in offsets]
        rest = version, oldest, cpu, strings_size, length + growth
        header = _HEADER.pack(magic, size + growth, nodes, *offsets, *rest)
        return [Edit(0, _HEADER.size, Bytes(header))]

    def _name(self, offset: int) -> str:
        return self._view.read(offset, _MAX_NAME).partition(b"\0")[0].decode("latin-1")


def removing(node: Node, name: str) -> Edit:
    """Nothing moves."""
    place = node.properties[name]
    start, end = place.start - _PROPERTY_HEADER, place.stop + -place.stop % 4
    return Edit(start, end, Bytes(struct.pack(">I", _NOP) * ((end - start) // 4)))
