"""tar archives: ustar, pax, GNU and V7.

`tarfile` reads them. Writing copies each header and changes only its size and times, because
encoding a header anew would change its dialect and the spelling of binary attributes.
"""

from __future__ import annotations

import math
import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import IO, cast

from ...errors import MalformedError
from ...outputs.metadata import SIGNED_ATTRIBUTES
from ..views import Bytes, Readable, View, digest
from . import sparse
from .entry import MAX_HEADER, Entry, normal_name
from .sparse import Extents

_BLOCK = tarfile.BLOCKSIZE
_SIZE, _MTIME, _CHECKSUM = slice(124, 136), slice(136, 148), slice(148, 156)
_TYPE, _GNU_SPARSE_MAP = slice(156, 157), slice(386, 495)
_NAME_FIELDS = slice(0, 100), slice(157, 257), slice(345, 500)
_PAX = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_LONG_NAMES = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_PAX_TIMES = ("mtime", "atime", "ctime", "LIBARCHIVE.creationtime")
_APK_CHECKSUM = "APK-TOOLS.checksum.SHA1"
_DIGEST = "[0-9a-f]{64,128}"
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def recognises(head: bytes) -> bool:
    try:
        _parse(head[:_BLOCK])
    except tarfile.HeaderError:
        return False
    return True


def first_names(head: bytes) -> Iterator[str]:
    """The names of the members that start in the first bytes of a tar file, if it is one."""
    if recognises(head):
        with suppress(MalformedError):
            yield from (entry.name for entry in Tar().entries(Bytes(head), 0))


class Tar:
    alignment = _BLOCK
    record = tarfile.RECORDSIZE

    def entries(self, view: Readable, start: int) -> Iterator[Entry]:
        stream = _Headers(view, start)
        try:
            with tarfile.TarFile(fileobj=cast(IO[bytes], stream), encoding="utf-8") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    entry = _entry(member, start, archive.offset)
                    if min(entry.size, entry.end - entry.data) < 0:
                        raise MalformedError("a tar member has a negative size")
                    if entry.extents is not None:
                        sparse.check(entry.extents, entry.size, entry.end - entry.data)
                    if _ends_unpadded(view, entry):
                        yield replace(entry, end=entry.data + entry.size)
                        return
                    yield entry
                    start, stream.allowance = archive.offset, MAX_HEADER
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
            raise MalformedError(f"the tar archive is damaged or truncated ({error})") from None

    def checksum(self, contents: View) -> str:
        return digest("sha1", contents)

    def edit(
        self, header: bytes, contents: View | None, epoch: int | None, modified: int | None = None
    ) -> bytes:
        return edit(header, contents, epoch, modified)


def edit(
    header: bytes,
    contents: View | None,
    epoch: int | None,
    modified: int | None = None,
    extents: Extents | None = None,
) -> bytes:
    """As `Dialect.edit`. A sparse member needs the `extents` of its new contents too."""
    edited = bytearray()
    while True:
        block, header = bytearray(header[:_BLOCK]), header[_BLOCK:]
        info = _parse(bytes(block))
        if epoch is not None and info.mtime > epoch:
            block[_MTIME] = _number(epoch)
        if info.type not in _PAX + _LONG_NAMES:
            break
        payload, header = header[: info.size], header[info.size + -info.size % _BLOCK :]
        if info.type in _PAX:
            own = None if info.type == tarfile.XGLTYPE else contents
            payload = _edit_records(
                payload, own, epoch, modified if own else None, is_sparse=extents is not None
            )
            if len(payload) != info.size:
                block[_SIZE] = _number(len(payload))
        edited += _sealed(block) + payload + bytes(-len(payload) % _BLOCK)
    if modified is not None:
        block[_MTIME] = _number(modified)
    if contents is None:
        return bytes(edited + _sealed(block) + header)
    size, holes = contents.size, b""
    if extents is not None:
        size = sum(length for _, length in extents)
        extents += ((contents.size, 0),)  # GNU tar takes the file's size from the last.
        if info.type == tarfile.GNUTYPE_SPARSE:
            holes = _gnu_map(block, extents)
        else:  # In pax, the map is the start of the data.
            holes = b"%d\n" % len(extents) + b"".join(b"%d\n%d\n" % each for each in extents)
            holes += bytes(-len(holes) % _BLOCK)
            size += len(holes)
    block[_SIZE] = _number(size)
    return bytes(edited + _sealed(block) + holes)


def program(name: str, contents: bytes, mtime: int) -> bytes:
    """A whole new member, which root owns and all may run."""
    member = tarfile.TarInfo(name)
    member.size, member.mtime, member.mode = len(contents), mtime, 0o755
    member.uname = member.gname = "root"
    return member.tobuf(tarfile.GNU_FORMAT) + contents + bytes(-len(contents) % _BLOCK)


def _gnu_map(block: bytearray, extents: Extents) -> bytes:
    """Put the first extents and the file's size in the header. Return the blocks of the rest."""

    def row(start: int, count: int) -> bytes:
        numbers = b"".join(
            _number(each) for pair in extents[start : start + count] for each in pair
        )
        return numbers.ljust(24 * count, b"\0") + bytes([start + count < len(extents)])

    block[_GNU_SPARSE_MAP] = row(0, 4) + _number(extents[-1][0])
    return b"".join(row(start, 21).ljust(_BLOCK, b"\0") for start in range(4, len(extents), 21))


def names_any(entry: Entry, digests: Mapping[str, str]) -> bool:
    """Whether an entry's name or link target holds one of these hexadecimal digests."""
    text = f"{entry.name} {entry.link_to} {entry.symlink_to}"
    return any(each in digests for each in re.findall(_DIGEST, text))


def renamed(header: bytes, digests: Mapping[str, str]) -> bytes:
    """The header with other digests, of the same length, in its name and link target."""

    def renew(text: bytes) -> bytes:
        return re.sub(_DIGEST, lambda m: digests.get(m[0], m[0]), text.decode("latin-1")).encode(
            "latin-1"
        )

    edited = bytearray()
    while True:
        block, header = bytearray(header[:_BLOCK]), header[_BLOCK:]
        info = _parse(bytes(block))
        for field in _NAME_FIELDS:
            block[field] = renew(bytes(block[field]))
        edited += _sealed(block)
        if info.type not in _PAX + _LONG_NAMES:
            return bytes(edited + header)
        length = info.size + -info.size % _BLOCK
        edited, header = edited + renew(header[:length]), header[length:]


class _Headers:
    """Bytes as the file that `tarfile` reads. It reads only headers, so it needs little."""

    def __init__(self, view: Readable, offset: int) -> None:
        self._view, self._offset = view, offset
        self.allowance = MAX_HEADER

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int) -> None:
        self._offset = offset

    def read(self, size: int) -> bytes:
        self.allowance -= size
        if size < 0 or self.allowance < 0:
            raise MalformedError(f"a tar header is longer than {MAX_HEADER:,} bytes")
        data = self._view.read(self._offset, size)
        # Before Python 3.11.10, a long run of digits takes tarfile quadratic time.
        if size > 8 * _BLOCK and b"0" * 256 in data.translate(_DIGITS_TO_ZERO):
            raise MalformedError("a tar header holds a number of more than 255 digits")
        self._offset += len(data)
        return data


def _parse(block: bytes) -> tarfile.TarInfo:
    return tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")


def _entry(member: tarfile.TarInfo, start: int, end: int) -> Entry:
    records = member.pax_headers
    extents = cast(list[tuple[int, int]] | None, member.sparse)
    return Entry(
        normal_name(records.get("GNU.sparse.name", member.name)),
        start,
        member.offset_data,
        end,
        member.size,
        regular=member.isreg(),
        modified=int(member.mtime) if math.isfinite(member.mtime) else 0,
        latest=max([member.mtime, *(float(records.get(key) or 0) for key in _PAX_TIMES)]),
        link_to=normal_name(member.linkname) if member.islnk() else None,
        symlink_to=member.linkname if member.issym() else None,
        checksum=records.get(_APK_CHECKSUM, "").lower() or None,
        xattrs=tuple(key.partition(".xattr.")[2] for key in records if ".xattr." in key),
        extents=None if extents is None else tuple(each for each in extents if each[1]),
    )


def _ends_unpadded(view: Readable, entry: Entry) -> bool:
    """`umoci insert` stops right after the last file's data, and container engines accept that."""
    end = entry.data + entry.size
    return entry.extents is None and end < entry.end and len(view.read(end - 1, 2)) == 1


def _number(value: int) -> bytes:
    """A 12-byte field: octal, or GNU's base 256 where that is too short."""
    return b"%011o\0" % value if value < 8**11 else b"\x80" + value.to_bytes(11)


def _sealed(block: bytearray) -> bytearray:
    """The block with its checksum. One that still fits keeps its spelling."""
    total = sum(block) - sum(block[_CHECKSUM]) + 8 * ord(" ")
    if block[_CHECKSUM].strip(b" \0").lstrip(b"0") != b"%o" % total:
        block[_CHECKSUM] = b"%06o\0 " % total
    return block


def _edit_records(
    payload: bytes, contents: View | None, epoch: int | None, modified: int | None, is_sparse: bool
) -> bytes:
    try:
        records = list(_records(payload))
        if epoch is not None:
            records = [
                (key, str(epoch) if key in _PAX_TIMES and float(value or 0) > epoch else value)
                for key, value in records
            ]
    except ValueError:
        raise MalformedError("a pax header is damaged") from None
    if modified is not None:
        records = [(key, str(modified) if key == "mtime" else value) for key, value in records]
    if contents is not None:
        records = list(_renewed(records, contents, is_sparse))
    lines = (f" {key}={value}\n".encode("latin-1") for key, value in records)
    return b"".join(
        b"%d%s" % (len(line) + len(str(len(line) + len(str(len(line))))), line) for line in lines
    )


def _records(payload: bytes) -> Iterator[tuple[str, str]]:
    """Each pax record is a line ``LENGTH KEY=VALUE`` whose length counts itself."""
    offset = 0
    while payload[offset : offset + 1].isdigit():
        space = payload.index(b" ", offset)
        offset = max(offset + int(payload[offset:space]), space + 1)
        key, _, value = payload[space + 1 : offset - 1].decode("latin-1").partition("=")
        yield key, value


def _renewed(
    records: list[tuple[str, str]], contents: View, is_sparse: bool
) -> Iterator[tuple[str, str]]:
    """The records for new contents. A map of holes in any version becomes one of version 1.0."""
    of_map = {key for key, _ in records if key.startswith("GNU.sparse.")} - {"GNU.sparse.name"}
    if of_map and is_sparse:
        yield from (("GNU.sparse.major", "1"), ("GNU.sparse.minor", "0"))
        yield "GNU.sparse.realsize", str(contents.size)
    for key, value in records:
        if key == "size":
            if not is_sparse:  # Readers disagree on which size that would be.
                yield key, str(contents.size)
        elif key == _APK_CHECKSUM:
            yield key, digest("sha1", contents)
        elif key not in of_map and key.partition(".xattr.")[2] not in SIGNED_ATTRIBUTES:
            yield key, value
