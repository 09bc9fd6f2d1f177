"""Bytes that may not fit in memory: where they are read from, and where they are written to.

A disk image is mostly holes. `copy` keeps them exactly: it fills none, and makes none out of zeros
that were written, since tools such as bmaptool flash only what is not a hole.
"""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import IO, NamedTuple, Protocol

from .. import scratch
from ..errors import MalformedError
from .files import open_quietly

CHUNK = 1 << 20

Data = bytes | bytearray | memoryview


class Readable(Protocol):
    def read(self, offset: int, size: int) -> bytes:
        """The bytes there, and fewer only at the end."""


class View(ABC):
    """Readable bytes of a known size."""

    __slots__ = ("size",)
    size: int

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """The bytes there, and fewer only at the end."""

    def stored(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The start and end of each stretch between these offsets that is not a hole."""
        yield start, end

    def place(self) -> tuple[int, int] | None:
        """The descriptor of an open file that holds these bytes, and their offset in it."""
        return None

    def read_all(self) -> bytes:
        return read_exactly(self, 0, self.size)


class Bytes(View):
    """In memory."""

    def __init__(self, data: Data) -> None:
        self._data = memoryview(data).cast("B")
        self.size = len(self._data)

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self._data[offset : offset + size])


class Slice(View):
    """A stretch of something larger."""

    __slots__ = ("_start", "_whole")

    def __init__(self, whole: Readable, start: int, size: int) -> None:
        self._whole, self._start, self.size = whole, start, size

    def read(self, offset: int, size: int) -> bytes:
        if offset >= self.size:
            return b""
        return self._whole.read(self._start + offset, min(size, self.size - offset))

    def stored(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        if not isinstance(self._whole, View):
            yield start, end
            return
        for low, high in self._whole.stored(self._start + start, self._start + end):
            yield low - self._start, high - self._start

    def place(self) -> tuple[int, int] | None:
        place = self._whole.place() if isinstance(self._whole, View) else None
        return place and (place[0], place[1] + self._start)


class Joined(View):
    """Several, one after another."""

    __slots__ = ("_parts", "_starts")

    def __init__(self, *parts: View) -> None:
        self._parts = parts
        *self._starts, self.size = accumulate((part.size for part in parts), initial=0)

    def read(self, offset: int, size: int) -> bytes:
        shares = self._shares(offset, offset + size)
        return b"".join(read_exactly(part, low, high - low) for part, _, low, high in shares)

    def stored(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for part, base, *span in self._shares(start, end):
            yield from ((base + low, base + high) for low, high in part.stored(*span))

    def _shares(self, start: int, end: int) -> Iterator[tuple[View, int, int, int]]:
        """Each part that has some of a stretch: its offset, and the start and end in it."""
        for index in range(max(0, bisect_right(self._starts, start) - 1), len(self._parts)):
            part, base = self._parts[index], self._starts[index]
            if base >= end:
                return
            if (low := max(0, start - base)) < (high := min(part.size, end - base)):
                yield part, base, low, high


def gathered(view: View, extents: Iterable[tuple[int, int]], size: int) -> View:
    """The first `size` bytes of these stretches, each an offset and a size."""
    return Slice(Joined(*(Slice(view, *extent) for extent in extents)), 0, size)


class Edit(NamedTuple):
    """Something `new` in place of a stretch."""

    start: int
    end: int
    new: View

    @property
    def growth(self) -> int:
        return self.new.size - (self.end - self.start)


def edited(view: View, edits: Iterable[Edit]) -> View:
    parts, done = list[View](), 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        if start < done:
            raise MalformedError("two parts of it overlap")
        parts += Slice(view, done, start - done), new
        done = end
    return Joined(*parts, Slice(view, done, max(0, view.size - done)))


class OpenFile(View):
    """A whole file, which the caller keeps open."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, os.fstat(file.fileno()).st_size

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        if size <= 0:
            return b""
        data = os.pread(self._file.fileno(), size, offset)
        # One system call reads less than 2 GiB.
        if 0 < len(data) < size:
            return data + self.read(offset + len(data), size - len(data))
        return data

    def stored(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        descriptor = self._file.fileno()
        while start < end:
            try:
                start = os.lseek(descriptor, start, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                if os.fstat(descriptor).st_size < end:
                    raise OSError(errno.EIO, "the file shrank while it was being read") from None
                return
            if start < end:
                yield start, (start := min(end, os.lseek(descriptor, start, os.SEEK_HOLE)))

    def place(self) -> tuple[int, int]:
        return self._file.fileno(), 0


class NamedFile(View):
    """A file that is open only while it is read, so that there can be any number of them."""

    __slots__ = ("_path",)

    def __init__(self, path: str, size: int) -> None:
        self._path, self.size = path, size

    def read(self, offset: int, size: int) -> bytes:
        with open_quietly(self._path) as file:
            return OpenFile(file).read(offset, size)


class Sink(ABC):
    """Takes bytes in order."""

    @abstractmethod
    def write(self, data: Data) -> None: ...

    def skip(self, size: int) -> None:
        """Add zeros, as a hole where that is possible."""
        for offset in range(0, size, CHUNK):
            self.write(bytes(min(CHUNK, size - offset)))


class FileSink(Sink):
    """An output file. Only one that starts empty `can_have_holes`."""

    def __init__(self, file: IO[bytes], can_have_holes: bool) -> None:
        self._file, self._can_have_holes = file, can_have_holes

    def write(self, data: Data) -> None:
        self._file.write(data)

    def skip(self, size: int) -> None:
        if not self._can_have_holes:
            super().skip(size)
        elif size:
            self._file.truncate(self._file.seek(size, os.SEEK_CUR))


class Measure(Sink):
    """Counts the bytes, and passes them on if it has anywhere to."""

    def __init__(self, sink: Sink | None = None) -> None:
        self._sink, self.size = sink, 0

    def write(self, data: Data) -> None:
        self.size += memoryview(data).nbytes
        if self._sink:
            self._sink.write(data)

    def skip(self, size: int) -> None:
        self.size += size
        if self._sink:
            self._sink.skip(size)


class Spool(OpenFile, Sink):
    """An unnamed temporary file that is appended to and read back. It is made at its first use."""

    def __init__(self) -> None:
        self.size = 0
        self._made = False

    def place(self) -> tuple[int, int]:
        if not self._made:
            self._file, self._made = scratch.unnamed_file(), True
        return super().place()

    def write(self, data: Data) -> None:
        self.put(self.size, data)

    def put(self, offset: int, data: Data) -> None:
        """Write at any place."""
        rest = memoryview(data).cast("B")
        with scratch.writing():
            while rest:
                done = os.pwrite(self.place()[0], rest, offset)
                rest, offset = rest[done:], offset + done
                self.size = max(self.size, offset)

    def skip(self, size: int) -> None:
        with scratch.writing():
            os.ftruncate(self.place()[0], self.size + size)
        self.size += size

    def stored(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        return super().stored(start, end) if self._made else iter(())

    def since(self, start: int) -> View:
        """What was written since the spool had this size."""
        return Slice(self, start, self.size - start)

    def close(self) -> None:
        if self._made:
            self._file.close()


@contextmanager
def on_disk(view: View) -> Iterator[View]:
    """The same bytes with a `place`, which may take a temporary copy."""
    if view.place() is not None:
        yield view
        return
    with closing(Spool()) as spool:
        copy(view, spool)
        yield spool


@contextmanager
def on_disk_alone(view: View, size: int) -> Iterator[int]:
    """The descriptor of a file that starts with so many of these bytes, as some tools need."""
    if (place := view.place()) and not place[1]:
        yield place[0]
        return
    with closing(Spool()) as spool:
        copy(view, spool, 0, size)
        yield spool.place()[0]


def read_exactly(view: Readable, offset: int, size: int) -> bytes:
    data = view.read(offset, size)
    if len(data) != size:
        raise MalformedError("truncated: a part of it ends beyond the file")
    return data


def tail(view: View, size: int) -> bytes:
    """Its last bytes. On ext4, reading space that is only reserved would fill that hole."""
    start = max(0, view.size - size)
    return view.read(start, size) if any(view.stored(start, view.size)) else bytes(size)


def chunks(view: Readable, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, CHUNK):
        yield read_exactly(view, offset, min(CHUNK, end - offset))


def copy(view: View, sink: Sink, start: int = 0, end: int | None = None) -> None:
    end = view.size if end is None else end
    for low, high in view.stored(start, end):
        sink.skip(low - start)
        for chunk in chunks(view, low, high):
            sink.write(chunk)
        start = high
    sink.skip(end - start)


def digest(algorithm: str, *views: View) -> str:
    """The hexadecimal hash of the views, one after another."""
    import hashlib  # It loads OpenSSL, which one ELF file does not need.

    state = hashlib.new(algorithm, usedforsecurity=False)
    for view in views:
        for chunk in chunks(view, 0, view.size):
            state.update(chunk)
    return state.hexdigest()


def is_zero(data: bytes) -> bool:
    return data == bytes(len(data))


def skip_zeros(view: Readable, offset: int) -> int:
    """The offset of the next byte that is not zero, or of the end."""
    size = 4096
    while chunk := view.read(offset, size):
        if not is_zero(chunk):
            return offset + len(chunk) - len(chunk.lstrip(b"\0"))
        offset += len(chunk)
        size = min(2 * size, CHUNK)
        if isinstance(view, View):
            offset = next(view.stored(offset, view.size), (view.size,))[0]
    return offset
