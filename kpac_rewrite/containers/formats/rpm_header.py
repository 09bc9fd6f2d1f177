"""An RPM header: a table of tags, and the store of their values. A package has two.

    magic, number of tags, size of store
    tag, type, offset, count      the first is the region, whose value ends the store
    ...
    store

rpm has no command that edits one, and its Python module is not on PyPI.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...errors import KpacError, MalformedError
from ..views import Bytes, View, read_exactly

_MAGIC = b"\x8e\xad\xe8\x01\0\0\0\0"
_INTRO, _ENTRY = struct.Struct(">8sII"), struct.Struct(">IIiI")
_MAX_TAGS, _MAX_STORE = 0xFFFF, 256 << 20  # rpm's own limits.
_REGIONS = (61, 62, 63)
_BIN = 7
_INTEGERS = {1: "B", 2: "B", 3: "H", 4: "I", 5: "Q", _BIN: "B"}
_STRINGS = (6, 8, 9)


class _Value(NamedTuple):
    type: int
    length: int
    """How many numbers or strings."""
    raw: bytes


def _damaged() -> MalformedError:
    return MalformedError("the package's header is damaged")


class Header:
    def __init__(self, view: View, start: int) -> None:
        magic, tags, size = _INTRO.unpack(read_exactly(view, start, _INTRO.size))
        if magic != _MAGIC or tags > _MAX_TAGS or size > _MAX_STORE:
            raise _damaged()
        self.original = read_exactly(view, start, _INTRO.size + tags * _ENTRY.size + size)
        table_end = len(self.original) - size
        store = self.original[table_end:]
        self._region_tag: int | None = None
        self._values: dict[int, _Value] = {}
        for tag, kind, offset, count in _ENTRY.iter_unpack(self.original[_INTRO.size : table_end]):
            if tag in _REGIONS:
                self._region_tag = tag
                continue
            self._values[tag] = _Value(kind, count, _raw(store, kind, offset, count))
            size -= len(self._values[tag].raw)
            if size < 0:  # Values overlap, and could add up to any size.
                raise _damaged()

    def __contains__(self, tag: int) -> bool:
        return tag in self._values

    def numbers(self, tag: int) -> list[int]:
        """Its values, or none if it is absent. A binary value is its bytes."""
        value = self._values.get(tag, _Value(_BIN, 0, b""))
        if value.type not in _INTEGERS:
            raise _damaged()
        return list(struct.unpack(f">{value.length}{_INTEGERS[value.type]}", value.raw))

    def strings(self, tag: int) -> list[str]:
        value = self._values.get(tag, _Value(_STRINGS[0], 0, b""))
        if value.type not in _STRINGS:
            raise _damaged()
        return value.raw.decode("utf-8", "surrogateescape").split("\0")[:-1]

    def set_numbers(self, tag: int, numbers: Iterable[int]) -> None:
        """Give new values to a tag, if it is there."""
        if old := self.numbers(tag):
            value = self._values[tag]
            try:
                raw = struct.pack(f">{len(old)}{_INTEGERS[value.type]}", *numbers)
            except struct.error:
                raise KpacError("a size does not fit the package's header", "split it") from None
            self._values[tag] = value._replace(raw=raw)

    def set_strings(self, tag: int, strings: list[str]) -> None:
        if self.strings(tag):
            raw = "".join(f"{each}\0" for each in strings).encode("utf-8", "surrogateescape")
            self._values[tag] = _Value(self._values[tag].type, len(strings), raw)

    def add_string(self, tag: int, string: str) -> None:
        self._values[tag] = _Value(_STRINGS[0], 1, string.encode() + b"\0")

    def move(self, tags: Mapping[int, int]) -> None:
        """Give other tags to those of these that are there."""
        self._values = {tags.get(tag, tag): value for tag, value in self._values.items()}

    def remove(self, tags: Iterable[int]) -> None:
        for tag in tags:
            self._values.pop(tag, None)

    def pack(self, before: bytes = b"") -> bytes:
        """As rpm lays it out: by tag, with each number aligned to its size, after these bytes."""
        table, store = bytearray(), bytearray(before)
        for tag, value in sorted(self._values.items()):
            store += bytes(-len(store) % struct.calcsize(_INTEGERS.get(value.type, "B")))
            table += _ENTRY.pack(tag, value.type, len(store), value.length)
            store += value.raw
        if self._region_tag is not None:
            table[:0] = _ENTRY.pack(self._region_tag, _BIN, len(store), _ENTRY.size)
            store += _ENTRY.pack(self._region_tag, _BIN, -len(table), _ENTRY.size)
        return _with_intro(table, store)


def parted(blob: bytes) -> tuple[Header, Header] | None:
    """An installed package's own header, which is the region, and the tags that follow that."""
    whole = Header(Bytes(_MAGIC + blob), 0).original
    _, tags, _ = _INTRO.unpack_from(whole)
    table, store = (
        whole[_INTRO.size :][: tags * _ENTRY.size],
        whole[_INTRO.size + tags * _ENTRY.size :],
    )
    tag, _, end, _ = _ENTRY.unpack_from(table.ljust(_ENTRY.size))
    if tag not in _REGIONS:
        return None
    own = -_ENTRY.unpack(read_exactly(Bytes(store), max(0, end), _ENTRY.size))[2]
    if not 0 < own <= len(table) or own % _ENTRY.size:
        raise _damaged()
    parts = (table[:own], store[: end + _ENTRY.size]), (table[own:], store)
    first, second = (Header(Bytes(_with_intro(*part)), 0) for part in parts)
    return first, second


def joined(header: Header, more: Header) -> bytes:
    """The reverse."""
    own = header.pack()
    table_end = _INTRO.size + _INTRO.unpack_from(own)[1] * _ENTRY.size
    rest = more.pack(own[table_end:])
    rest_end = _INTRO.size + _INTRO.unpack_from(rest)[1] * _ENTRY.size
    table = own[_INTRO.size : table_end] + rest[_INTRO.size : rest_end]
    return _with_intro(table, rest[rest_end:])[len(_MAGIC) :]


def _with_intro(table: bytes | bytearray, store: bytes | bytearray) -> bytes:
    return _INTRO.pack(_MAGIC, len(table) // _ENTRY.size, len(store)) + table + store


def _raw(store: bytes, kind: int, offset: int, count: int) -> bytes:
    if offset < 0 or count > len(store) or (kind not in _INTEGERS and kind not in _STRINGS):
        raise _damaged()
    end = offset
    if kind in _INTEGERS:
        end += count * struct.calcsize(_INTEGERS[kind])
    else:
        for _ in range(count):
            if not (end := store.find(b"\0", end) + 1):
                raise _damaged()
    if end > len(store):
        raise _damaged()
    return store[offset:end]
