"""Packages of apk 3, as Alpine and OpenWrt make them. apk-v3(5) has the format.

    description | signatures | each file's data

The description is a tree of values. A value is a word with a type, and a number or an offset. Equal
values are stored once, so none is edited: a new one is appended, and so is each that leads to it.
"""

from __future__ import annotations

import hashlib
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

from ...errors import MalformedError, UnsupportedError
from ...outputs.metadata import SIGNED_ATTRIBUTES
from ..budget import Budget, Expansion
from ..container import Format, Member, Names, Probe, Writing, mismatch, read_small
from ..views import Bytes, Readable, Sink, Slice, View, chunks, digest, read_exactly
from .compression import DEFLATE, ZSTD
from .entry import normal_name

_START = b"ADB.pckg"
_CODECS = {0: None, 1: DEFLATE, 2: ZSTD}
_DESCRIPTION, _SIGNATURE, _DATA, _LONG = range(4)
_INT, _INT_32, _INT_64, _BLOB_8, _BLOB_16, _BLOB_32, _ARRAY, _OBJECT = 1, 2, 3, 8, 9, 10, 13, 14
_VALUE_BITS = 28
_ROOT = 4
_INFO, _PATHS = 1, 2
_NAME, _IDENTITY, _ARCHITECTURE, _INSTALLED_SIZE = 1, 3, 5, 12
_FILES = 3
_RIGHTS, _SIZE, _HASH, _TARGET = 2, 3, 5, 6
_XATTRS = 4
_HASHES = {20: "sha1", 32: "sha256", 64: "sha512"}

_Path = tuple[int, ...]
"""The slots that lead from the root to a value."""


def _damaged() -> MalformedError:
    return MalformedError("the package's description is damaged")


class _Values:
    def __init__(self, data: bytes) -> None:
        self.data = bytearray(data)

    def length(self, path: _Path) -> int:
        word = self._word(path)
        return self._number(word % (1 << _VALUE_BITS), 4) if word >> _VALUE_BITS >= _ARRAY else 0

    def number(self, path: _Path) -> int:
        kind, value = divmod(self._word(path), 1 << _VALUE_BITS)
        return self._number(value, 1 << kind) if kind in (_INT_32, _INT_64) else value

    def blob(self, path: _Path) -> bytes:
        kind, at = divmod(self._word(path), 1 << _VALUE_BITS)
        if not _BLOB_8 <= kind <= _BLOB_32:
            return b""
        start = at + (1 << kind - _BLOB_8)
        return bytes(self.data[start : start + self._number(at, start - at)])

    def text(self, path: _Path) -> str:
        return self.blob(path).decode("utf-8", "surrogateescape")

    def change(self, changes: dict[_Path, int | bytes | None]) -> None:
        """None takes an item out of its array."""
        struct.pack_into("<I", self.data, _ROOT, self._changed((), changes))

    def _changed(self, path: _Path, changes: dict[_Path, int | bytes | None]) -> int:
        """The word for a new value. `changes` are those at `path` and below."""
        if isinstance(new := changes.get(path), bytes):
            return self._append(_BLOB_8, bytes([len(new)]) + new)
        if isinstance(new, int):
            is_small = new < 1 << _VALUE_BITS
            return (
                _INT << _VALUE_BITS | new
                if is_small
                else self._append(_INT_64, struct.pack("<Q", new))
            )
        below: dict[int, dict[_Path, int | bytes | None]] = {}
        for each, value in changes.items():
            below.setdefault(each[len(path)], {})[each] = value
        words = [
            self._changed((*path, slot), below[slot])
            if slot in below
            else self._word((*path, slot))
            for slot in range(1, self.length(path))
            if changes.get((*path, slot), 0) is not None
        ]
        kind = self._word(path) >> _VALUE_BITS
        return self._append(kind, struct.pack(f"<{len(words) + 1}I", len(words) + 1, *words))

    def _append(self, kind: int, data: bytes) -> int:
        self.data += bytes(-len(self.data) % 8) + data
        return kind << _VALUE_BITS | len(self.data) - len(data)

    def _word(self, path: _Path) -> int:
        word = self._number(_ROOT, 4)
        for slot in path:
            kind, at = divmod(word, 1 << _VALUE_BITS)
            is_there = kind in (_ARRAY, _OBJECT) and slot < self._number(at, 4)
            word = self._number(at + 4 * slot, 4) if is_there else 0
        return word

    def _number(self, offset: int, size: int) -> int:
        if offset + size > len(self.data):
            raise _damaged()
        return int.from_bytes(self.data[offset : offset + size], "little")


class Adb(Format):
    kind = "apk"
    is_package = True

    @staticmethod
    def recognises(probe: Probe) -> bool:
        """A compressed index starts alike, so its first bytes are expanded."""
        head = probe.head
        if not head.startswith((b"ADBd", b"ADBc")) or len(head) < len(_START):
            return head.startswith(_START)
        size, kind = (4, 1) if head[3:4] == b"d" else (6, head[4])
        codec = _CODECS.get(kind)
        plain = codec.peek(Bytes(head), len(_START), size) if codec else None
        return not plain or plain == _START

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        head, self._budget = read_exactly(view, 0, 6), budget
        size, kind = {b".": (0, 0), b"d": (4, 1)}.get(head[3:4], (6, head[4]))
        if kind not in _CODECS:
            raise UnsupportedError("an apk package with an unknown compression", "make it anew")
        self._head, self._codec = head[:size], _CODECS[kind]
        plain: Readable = Slice(view, size, view.size - size)
        if self._codec:
            expanded = self._codec.expand(view, size, one=True)
            plain = stack.enter_context(closing(Expansion(expanded, budget)))
        blocks = list(self._blocks(plain))
        if plain.read(0, len(_START)) != _START or [kind for kind, _ in blocks[:1]] != [
            _DESCRIPTION
        ]:
            raise _damaged()
        self._values = values = _Values(read_small(blocks[0][1], "description", 64 << 20))
        self.package = f"{values.text((_INFO, _NAME))}:{values.text((_INFO, _ARCHITECTURE))}"
        if any(kind == _SIGNATURE for kind, _ in blocks):
            self.signature = "the package's signature"
        self._list([block for kind, block in blocks if kind == _DATA])

    def check(self, member: Member) -> None:
        stated = self._values.blob((*self._paths[member][0], _HASH))
        if (
            len(stated) not in _HASHES
            or digest(_HASHES[len(stated)], member.contents) != stated.hex()
        ):
            raise mismatch(member.names[0], "its hash in the package")

    def write(self, sink: Sink, writing: Writing) -> None:
        plain = self._plain(self._renewed())
        if self._codec:
            level = writing.level or self._head[5:].rjust(1, b"\0")[0] or None
            plain = self._codec.compress(plain, b"", replace(writing, level=level))
        sink.write(self._head)
        for piece in plain:
            sink.write(piece)

    def _blocks(self, plain: Readable) -> Iterator[tuple[int, View]]:
        offset = len(_START)
        while plain.read(offset, 1):
            self._budget.spend_on_member(0)
            kind, size = divmod(int.from_bytes(read_exactly(plain, offset, 4), "little"), 1 << 30)
            header = 4
            if kind == _LONG:
                kind, header, size = (
                    size,
                    16,
                    struct.unpack("<Q", read_exactly(plain, offset + 8, 8))[0],
                )
            if size < header or kind > _DATA:
                raise _damaged()
            read_exactly(plain, offset + size - 1, 1)
            yield kind, Slice(plain, offset + header, size - header)
            offset += size + -size % 8

    def _list(self, blocks: list[View]) -> None:
        values, symlinks = self._values, {}
        files: dict[_Path, str] = {}
        links: dict[str, list[_Path]] = {}
        for directory in ((_PATHS, each) for each in range(1, values.length((_PATHS,)))):
            self._budget.spend_on_member(len(parent := values.text((*directory, _NAME))))
            for number in range(1, values.length((*directory, _FILES))):
                path = (*directory, _FILES, number)
                files[path] = name = normal_name(f"{parent}/{values.text((*path, _NAME))}")
                target = values.blob((*path, _TARGET))
                self._budget.spend_on_member(len(name) + len(target))
                mode, text = (
                    int.from_bytes(target[:2], "little"),
                    target[2:].decode("utf-8", "surrogateescape"),
                )
                if stat.S_ISLNK(mode):
                    symlinks[name] = text
                elif stat.S_ISREG(mode):
                    links.setdefault(normal_name(text), []).append(path)
        self._paths: dict[Member, list[_Path]] = {}
        for block in blocks:
            parent_number, number = struct.unpack("<II", read_exactly(block, 0, 8))
            if (path := (_PATHS, parent_number, _FILES, number)) not in files:
                raise _damaged()
            paths = [path, *links.get(files[path], ())]
            names, attributes = tuple(sorted(files[each] for each in paths)), self._xattrs(path)
            member = Member(names, Slice(block, 8, block.size - 8), xattrs=attributes.copy)
            self._paths[member] = paths
        self.members, self.names = list(self._paths), Names(files.values(), symlinks.copy)

    def _xattrs(self, file: _Path) -> dict[str, _Path]:
        array = (*file, _RIGHTS, _XATTRS)
        self._budget.spend_on_member(count := self._values.length(array))
        paths = ((*array, slot) for slot in range(1, count))
        return {self._values.text(path).partition("\0")[0]: path for path in paths}

    def _renewed(self) -> bytes:
        values, size = self._values, self._values.number((_INFO, _INSTALLED_SIZE))
        changes: dict[_Path, int | bytes | None] = {}
        for member, paths in self._paths.items():
            if member.new is None:
                continue
            size += member.new.size - member.contents.size
            renewed = digest(_HASHES[len(values.blob((*paths[0], _HASH)))], member.new)
            for path in paths:
                changes |= {(*path, _SIZE): member.new.size, (*path, _HASH): bytes.fromhex(renewed)}
                stale = (at for name, at in self._xattrs(path).items() if name in SIGNED_ATTRIBUTES)
                changes |= dict.fromkeys(stale)
        values.change(changes | {(_INFO, _INSTALLED_SIZE): max(1, size)})
        if length := len(values.blob((_INFO, _IDENTITY))[:32]):
            # It is the start of the description's hash, which is taken while it is zeros.
            start = len(values.data) + -len(values.data) % 8 + 1
            values.change({(_INFO, _IDENTITY): bytes(length)})
            values.data[start : start + length] = hashlib.sha256(values.data).digest()[:length]
        return bytes(values.data)

    def _plain(self, description: bytes) -> Iterator[bytes]:
        yield _START
        yield from _block(_DESCRIPTION, description, Bytes(b""))
        for member, (path, *_) in self._paths.items():
            yield from _block(
                _DATA, struct.pack("<II", path[1], path[3]), member.new or member.contents
            )


def _block(kind: int, start: bytes, rest: View) -> Iterator[bytes]:
    size = len(start) + rest.size
    header = struct.pack("<I", kind << 30 | 4 + size) if 4 + size < 1 << 30 else b""
    header = header or struct.pack("<I4xQ", _LONG << 30 | kind, 16 + size)
    yield header + start
    yield from chunks(rest, 0, rest.size)
    yield bytes(-(len(header) + size) % 8)
