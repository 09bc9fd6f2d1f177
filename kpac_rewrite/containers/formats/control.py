"""What a .deb and an .ipk both hold: a data archive, and a control archive that describes it.

The package's version stays, since a suffix would break ``=`` dependencies and could sort above a
security update. A control field records the hardening. For dpkg, Installed-Size stays too, or apt
would take the package for another than the repository's of that version, and put that one back.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields as fields_of

from ...errors import KpacError, MalformedError
from ...options import Hardening, kernel_option
from ...version import __version__
from ..budget import Budget
from ..container import Container, Member, Writing, mismatch, read_small
from ..databases import dpkg
from ..databases.lines import Line
from ..views import Bytes, Spool, View, digest
from . import preinst, tar
from .archive import Archive

FIELD = b"Kpac-Hardening"

_LISTINGS = {"md5sums": "md5", "sha256sums": "sha256"}
_DPKG_ARCHITECTURES = re.compile(rb"all|(.*-)?arm64")


class ControlledPackage(Container):
    """The members are those of the data archive. A subclass provides the wrapping."""

    def open_archives(self, control: View, data: View, budget: Budget, stack: ExitStack) -> None:
        self._control, self._data = Archive(control, budget, stack), Archive(data, budget, stack)
        self._packed_size = data.size
        self._files = self._control.by_name()
        if "control" not in self._files:
            raise MalformedError("the package has no control file")
        self._fields = self._read("control")
        self.members, self.names = self._data.members, self._data.names
        self._listed: dict[str, dict[str, list[Line]]] = {}
        for listing in filter(self._files.__contains__, _LISTINGS):
            by_name = self._listed[listing] = {}
            for line in dpkg.lines(listing, self._files[listing].contents):
                name = line.path if line.path in self.names else line.path.rstrip()
                by_name.setdefault(name, []).append(line)
        values = filter(None, map(self._value, (b"Package", b"Architecture")))
        self.package = b":".join(values).decode("utf-8", "replace")

    def check(self, member: Member) -> None:
        self._data.check(member)
        for listing in self._listed:
            listed = {line.checksum for line in self._lines(listing, member)}
            if listed and listed != {digest(_LISTINGS[listing], member.contents)}:
                raise mismatch(member.names[0], f"the package's {listing}")

    @contextmanager
    def written_archives(self, writing: Writing) -> Iterator[tuple[View, View]]:
        """The new control archive, and the new data archive."""
        with closing(Spool()) as control, closing(Spool()) as data:
            self._data.write(data, writing)
            for listing in self._listed:
                self._files[listing].new = self._renewed_listing(listing)
            architecture = self._value(b"Architecture")
            is_for_dpkg = self.kind == "deb" and _DPKG_ARCHITECTURES.fullmatch(architecture)
            fields = self._fields if is_for_dpkg else self._with_size(data.size)
            self._files["control"].new = Bytes(_with_record(fields, writing.hardenings))
            if is_for_dpkg:
                self._set_check(writing, kernel_option(writing.hardenings))
            self._control.write(control, writing)
            yield control, data

    def _set_check(self, writing: Writing, option: str | None) -> None:
        """Any earlier check goes, and with an `option` a new one comes."""
        entries, old = list(self._control.entries), self._files.get("preinst")
        is_odd = any(each.name == "preinst" and not each.regular for each in entries)
        if option and (is_odd or (old and len(old.names) > 1)):
            raise KpacError(
                "its preinst is a link, and cannot take the check of the kernel",
                "make it a plain file, or use --on-stock-kernel run",
            )
        time = max(0, int(entries[0].latest))
        time = time if writing.epoch is None else min(time, writing.epoch)
        before = {name: self._read(name) for name in preinst.NAMES if name in self._files}
        after = preinst.with_check(preinst.original(before), option)
        self._control.dropped |= before.keys() - after.keys()
        for name, script in after.items():
            if name in self._files:
                self._files[name].new = Bytes(script)
            else:
                self._control.dropped.add(name)  # It may be there, and empty.
                self._control.prefix += tar.program(f"./{name}", script, time)

    def _read(self, name: str) -> bytes:
        return read_small(self._files[name].contents, name)

    def _value(self, name: bytes) -> bytes:
        field = _field(self._fields, name)
        return field[1].strip() if field else b""

    def _with_size(self, packed_size: int) -> bytes:
        """The control file with a new Installed-Size, which opkg holds against the free space."""
        field = _field(self._fields, b"Installed-Size")
        if not field or not field[1].strip().isdigit() or len(field[1]) >= 20:
            return self._fields
        size = int(field[1])
        sizes = [(each.contents.size, each.new.size) for each in self.members if each.new]
        if size == self._packed_size:  # As older releases of OpenWrt count.
            size = packed_size
        # opkg reads it as bytes, but some makers of .ipk files write KiB, such as nFPM.
        elif 32 * size < sum(each.contents.size for each in self.members):
            # As dpkg-gencontrol counts: each file rounded up to KiB, and hard links once.
            size += sum((new + 1023) // 1024 - (old + 1023) // 1024 for old, new in sizes)
        else:
            size += sum(new - old for old, new in sizes)
        return b"%s%d%s" % (self._fields[: field.start(1)], size, self._fields[field.end(1) :])

    def _lines(self, listing: str, member: Member) -> list[Line]:
        return [line for name in member.names for line in self._listed[listing].get(name, ())]

    def _renewed_listing(self, listing: str) -> View:
        changed = ((member, member.new) for member in self.members if member.new is not None)
        contents = {line: new for member, new in changed for line in self._lines(listing, member)}
        return dpkg.renewed(listing, self._files[listing].contents, contents)


def _field(fields: bytes, name: bytes) -> re.Match[bytes] | None:
    return re.search(rb"^%s:[ \t]*(.*)$" % name, fields, re.MULTILINE | re.IGNORECASE)


def _described(hardenings: Collection[Hardening]) -> str:
    """A package is race-free if all its files are, and has any other flag if one file has."""
    words = []
    for name in (each.name for each in fields_of(Hardening)):
        values = {getattr(each, name) for each in hardenings}
        if name == "race_free":
            words.append(f"race-free={'yes' if all(values) else 'no'}")
        elif shown := sorted("yes" if v is True else v for v in values - {False, "exit"}):
            words.append(f"{name.replace('_', '-')}={','.join(shown)}")
    return " ".join((*words, f"version={__version__}"))


def _with_record(fields: bytes, hardenings: Collection[Hardening]) -> bytes:
    if earlier := _field(fields, FIELD):
        fields = fields[: earlier.start()] + fields[earlier.end() + 1 :]
    if not hardenings:
        return fields
    record = FIELD + b": " + _described(hardenings).encode("ascii")
    if description := _field(fields, b"Description"):
        return fields[: description.start()] + record + b"\n" + fields[description.start() :]
    return fields.rstrip() + b"\n" + record + b"\n"
