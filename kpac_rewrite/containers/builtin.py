"""The built-in reasons to leave a file alone. rules.py applies them as the user wishes."""

from __future__ import annotations

import posixpath
import re
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from ..names import inert, printable
from ..outputs.metadata import SIGNED_ATTRIBUTES
from .files import ELF_MAGIC
from .views import CHUNK, View

HEADER_SIZE = 64
_TAIL_SIZE = 16384
"""Enough to hold the section names, which linkers put just before the final section headers."""

_EM_AARCH64, _ET_EXEC, _ET_DYN, _SHT_NOBITS, _SHF_EXECINSTR = 183, 2, 3, 8, 4
_PT_INTERP = b"\3\0\0\0"
_OTHER_TYPES = {1: "a relocatable object file", 4: "a core dump"}
_VERITY = (".verity", ".roothash")
_SIGNATURES = (".sig", ".sign", ".asc", ".p7s", *_VERITY)
_HASHES = ("md5", "sha1", "sha256", "sha512")
_CHECKSUMS = (".sha", ".bmap", *(f".{each}{end}" for each in _HASHES for end in ("", "sum")))
_CHECKSUM_LISTS = (
    *(f"{each.upper()}SUMS" for each in _HASHES),
    *("sha256sums", "md5sum.txt", "sha256sum.txt", "checksums.txt"),
)
"""The usual names of a file that has the checksums of the others in its directory."""
_COMPRESSED = re.compile(r"\.(gz|xz|zst|bz2|lz4)$")
_DIGEST = re.compile(r"(?:^|/)(?:[0-9a-f]{32}){2,4}(?:\.tar(?:\.gz)?|/data|/layer\.tar)?$")
_OSTREE_OBJECT = re.compile(r"(?:^|/)objects/[0-9a-f]{2}/[0-9a-f]{62}\.file$")
# A store's revision is a number. That of a snap which was installed with --dangerous starts with x.
_STORE_SNAP = re.compile(r"(?:^|/)[a-z0-9-]++(?:_[a-z0-9]++)?_\d++\.snap$")
_SOURCE = re.compile(r"\.((orig(-[\w-]++)?|debian)\.tar\.\w++|(no)?src\.rpm)$")
_MODULE = re.compile(r".*\.ko(\.(gz|xz|zst))?", re.DOTALL)
_KERNEL = re.compile(r"vmlinu[xz]([-.].*)?", re.DOTALL)
_FIRMWARE = (
    "/lib/firmware/",
    "/lib/arm-trusted-firmware/",
    "/lib/grub/",
    "/lib/optee_armtz/",
    "/lib/u-boot/",
    "/lib/systemd/boot/",
    "/share/qemu/",
)


class Rule(StrEnum):
    """Why a file is left alone."""

    EXCLUDED = "excluded"
    ARCHITECTURE = "architecture"
    KERNEL = "kernel"
    BOOT = "boot"
    FIRMWARE = "firmware"
    DEBUG = "debug"
    SOURCE = "source"
    SELF_CHECKING = "self-checking"
    SIGNED = "signed"
    UNSUPPORTED = "unsupported"
    PACKED = "packed"
    UNOPENED = "unopened"


OPTIONAL_RULES = (
    Rule.KERNEL,
    Rule.BOOT,
    Rule.FIRMWARE,
    Rule.DEBUG,
    Rule.SOURCE,
    Rule.SELF_CHECKING,
    Rule.SIGNED,
)
"""Those that a user can switch off."""


@dataclass(frozen=True)
class LeftAlone:
    """A rule that applies, and its reason as a phrase that is ready to print."""

    rule: Rule
    text: str
    unopened: bool = False
    """It may hold programs that were not examined, so it fails a gate."""
    by_header: bool = False
    """The ELF header alone shows that it cannot be hardened."""


NO_CODE = LeftAlone(Rule.DEBUG, "a separate debug file, with no code")


def unopened(cause: str, remedy: str) -> LeftAlone:
    return LeftAlone(Rule.UNOPENED, inert(f"{cause}; {remedy}"), unopened=True)


@dataclass(frozen=True)
class Candidate:
    """What the rules look at."""

    names: Sequence[str]
    """All its hard links, relative to the root. A rule that applies to one applies to the file."""
    head: bytes
    contents: View
    xattrs: Callable[[], Collection[str]]
    exists: Callable[[str], bool]
    """Whether another name is in the same tree."""
    is_for_booting: bool = False
    """It lies in a file system that a boot loader reads."""


def is_candidate(name: str, head: bytes) -> bool:
    """Whether a file belongs in a report: any ELF file, and kernel code in another wrapping."""
    return head.startswith(ELF_MAGIC) or _is_kernel(name, head)


def by_contents(file: Candidate) -> tuple[list[LeftAlone], LeftAlone | None]:
    """The optional rules that apply to an ELF file, and why it has no code to harden, if so."""
    found = [*_by_exports(file.contents)]
    tail = file.contents.read(max(0, file.contents.size - _TAIL_SIZE), _TAIL_SIZE)
    return [*found, *_by_tail(tail)], _without_code(file, tail)


def of_container(file: Candidate, may_hold_a_system: bool) -> list[LeftAlone]:
    """Why a container need not be opened."""
    found = [why for name in file.names for why in _by_place(name, file.exists)]
    found = [why for why in found if why.rule != Rule.BOOT or not may_hold_a_system]
    if any(_is_source(name, file.exists) for name in file.names):
        found.append(LeftAlone(Rule.SOURCE, "part of a source package"))
    return found


def holding(file: Candidate) -> list[LeftAlone]:
    """Why a container must not change."""
    found = [*_signatures(file)]
    if any(_DIGEST.search(name) or _OSTREE_OBJECT.search(name) for name in file.names):
        text = "named by a checksum, as in a store of blobs, which a change would break"
        found.append(LeftAlone(Rule.SELF_CHECKING, text))
    return found


def consequences(file: Candidate) -> tuple[str, ...]:
    """The warnings that are due if a file changes: what describes it, and is not renewed."""
    said = [
        f"removed the stale {attribute} from {printable(file.names[0])}; sign it anew"
        for attribute in _signed_attributes(file)
    ]
    for name in file.names:
        said += (
            stale(other, name)
            for other in filter(file.exists, _beside(name, _SIGNATURES + _CHECKSUMS))
        )
        lists = (posixpath.join(posixpath.dirname(name), each) for each in _CHECKSUM_LISTS)
        said += (
            f"{printable(other)} may list files that have changed; make it anew"
            for other in filter(file.exists, lists)
        )
    return tuple(said)


def stale(other: str, name: str) -> str:
    return f"{printable(other)} no longer matches {printable(name)}; make it anew"


def uncompressed_name(name: str) -> str:
    return _COMPRESSED.sub("", name)


def block_maps(name: str) -> list[str]:
    """Where bmaptool looks for an image's: beside it, with ever fewer of its suffixes."""
    plain = uncompressed_name(name)
    return [f"{each}.bmap" for each in dict.fromkeys((name, plain, plain.removesuffix(".img")))]


def _signed_attributes(file: Candidate) -> list[str]:
    return sorted(set(file.xattrs()).intersection(SIGNED_ATTRIBUTES))


def _is_source(name: str, exists: Callable[[str], bool]) -> bool:
    stem, tar, _ = name.rpartition(".tar.")
    return bool(_SOURCE.search(name) or (tar and exists(f"{stem}.dsc")))


def _beside(name: str, suffixes: Sequence[str]) -> Iterator[str]:
    for suffix in suffixes:
        # systemd's companions of image.raw are image.verity and image.roothash.
        yield (name.removesuffix(".raw") if suffix in _VERITY else name) + suffix
        if suffix == ".bmap":
            yield from block_maps(name)[1:]
        elif suffix == ".sig" and posixpath.basename(name) == "boot.img":  # A Raspberry Pi's.
            yield name.removesuffix(".img") + suffix


def _signatures(file: Candidate) -> Iterator[LeftAlone]:
    for name in file.names:
        for other in filter(file.exists, _beside(name, _SIGNATURES)):
            yield LeftAlone(Rule.SIGNED, f"signed by {printable(posixpath.basename(other))}")
        is_asserted = name.endswith(".snap") and file.exists(f"{name[:-5]}.assert")
        if is_asserted or _STORE_SNAP.search(name):
            yield LeftAlone(
                Rule.SIGNED, "a store's snap, whose checksum snapd holds a signature of"
            )
    for attribute in _signed_attributes(file):
        yield LeftAlone(Rule.SIGNED, f"signed or measured in its {attribute} attribute")


def other_machine(head: bytes) -> LeftAlone | None:
    if head.startswith(ELF_MAGIC) and len(head) >= 20 and head[5] in (1, 2):
        machine = int.from_bytes(head[18:20], "little" if head[5] == 1 else "big")
        if machine != _EM_AARCH64:
            text = f"not for AArch64 (ELF machine {machine})"
            return LeftAlone(Rule.ARCHITECTURE, text, by_header=True)
    return None


def unsupported(head: bytes) -> LeftAlone | None:
    """What the rewriter would decline after reading the whole file, which may be a huge one."""
    if not head.startswith(ELF_MAGIC) or len(head) < HEADER_SIZE or not {*head[4:6]} <= {1, 2}:
        return None
    e_type = int.from_bytes(head[16:18], "little")
    if head[5] == 2:
        text = "big-endian AArch64 is not supported"
    elif head[4] == 1:
        text = "32-bit (ILP32) AArch64 is not supported"
    elif e_type not in (_ET_EXEC, _ET_DYN):
        text = _OTHER_TYPES.get(e_type, f"ELF type {e_type:#x}")
    else:
        return None
    return LeftAlone(Rule.UNSUPPORTED, text, by_header=True)


def _without_code(file: Candidate, tail: bytes) -> LeftAlone | None:
    """A debug file, or one whose code is packed."""
    if not file.head.startswith(ELF_MAGIC) or len(file.head) < HEADER_SIZE:
        return None
    e_phoff, e_shoff, e_phnum, e_shnum = struct.unpack_from("<QQ8xH2xH", file.head, 32)
    # UPX puts its mark after the program headers, and again in its last 36 bytes.
    if file.head.startswith(b"UPX!", min(e_phoff, HEADER_SIZE) + 56 * e_phnum + 4) or (
        tail[-36:-32] == b"UPX!"
    ):
        text = "packed with UPX; unpack it with `upx -d`, or harden it before it is packed"
        return LeftAlone(Rule.PACKED, text, unopened=True)
    if b"\0pydata\0" in tail:  # The section that holds its interpreter and libraries.
        text = "a PyInstaller bundle; build it with --onedir, or from hardened files and exclude it"
        return LeftAlone(Rule.PACKED, text, unopened=True)
    if 0 < e_shoff <= file.contents.size - 64 * e_shnum:
        sections = struct.iter_unpack("<4xIQ16xQ24x", file.contents.read(e_shoff, 64 * e_shnum))
        types = {kind for kind, flags, size in sections if flags & _SHF_EXECINSTR and size}
        if types == {_SHT_NOBITS}:
            return NO_CODE
    return None


def _is_kernel(name: str, head: bytes) -> bool:
    base = posixpath.basename(name)
    if _MODULE.fullmatch(base):
        return head.startswith(ELF_MAGIC) or not base.endswith(".ko")
    return head[56:60] == b"ARM\x64" or _KERNEL.fullmatch(base) is not None


def by_name(file: Candidate) -> Iterator[LeftAlone]:
    # The top half of the address space is the kernel's, so that entry point gives vmlinux away.
    if file.head[30:32] == b"\xff\xff" or any(_is_kernel(name, file.head) for name in file.names):
        yield LeftAlone(Rule.KERNEL, "a kernel image or module")
    if file.is_for_booting and not _needs_loader(file):
        yield LeftAlone(Rule.BOOT, "a static program on FAT, where code runs without the kernel")
    for name in file.names:
        yield from _by_place(name, file.exists)
        yield from _by_checksum(name, file.exists)
    yield from _signatures(file)


def _needs_loader(file: Candidate) -> bool:
    e_phoff, e_phnum = struct.unpack_from("<Q16xH", file.head.ljust(HEADER_SIZE), 32)
    types = (file.head[at : at + 4] for at in range(e_phoff, len(file.head), 56)[:e_phnum])
    return _PT_INTERP in types or bool(re.search(r"\.so(\.|$)", file.names[0]))


def _by_exports(contents: View) -> Iterator[LeftAlone]:
    """A provider of OpenSSL's exports little, so the name of its entry comes early."""
    if b"\0OSSL_provider_init\0" in contents.read(0, _TAIL_SIZE):
        self_test = b"Module_Integrity\0"
        pieces = (
            contents.read(at, CHUNK + len(self_test)) for at in range(0, contents.size, CHUNK)
        )
        if any(self_test in piece for piece in pieces):
            yield LeftAlone(Rule.SELF_CHECKING, "OpenSSL's FIPS provider checks its own bytes")


def _by_tail(tail: bytes) -> Iterator[LeftAlone]:
    if b"\0.note.fdo.integrity\0" in tail:
        yield LeftAlone(Rule.SELF_CHECKING, "checks itself against .note.fdo.integrity")
    if tail.endswith(b"~Module signature appended~\n"):
        yield LeftAlone(Rule.SIGNED, "has a signature appended")


def _by_place(name: str, exists: Callable[[str], bool]) -> Iterator[LeftAlone]:
    path = "/" + name
    if "/lib/modules/" in path and "/vdso/" in path:
        yield LeftAlone(Rule.KERNEL, "a copy of the kernel's vDSO")
    # An archive may hold its root in a directory. An application's own boot/ has no etc/ beside it.
    root, boot, _ = path.partition("/boot/")
    if boot and (not root or exists(f"{root[1:]}/etc")):
        yield LeftAlone(Rule.BOOT, "in /boot, where code runs without the kernel")
    if any(directory in path for directory in _FIRMWARE):
        yield LeftAlone(Rule.FIRMWARE, "firmware or a boot loader, which runs without the kernel")
    if "/lib/debug/" in path or "/.debug/" in path:
        yield LeftAlone(Rule.DEBUG, "a separate debug file")


def _by_checksum(name: str, exists: Callable[[str], bool]) -> Iterator[LeftAlone]:
    directory, base = posixpath.split(name)
    if _OSTREE_OBJECT.search(name):
        text = "an OSTree object, named by its checksum; harden the tree before it is committed"
        yield LeftAlone(Rule.SELF_CHECKING, text)
    # A library that checks itself knows itself by its soname: libx.so.3 for libx.so.3.0.7.
    soname = re.sub(r"(\.so\.\d++)[.\d]++$", r"\1", base)
    checksums = [f"{base.removesuffix('.so')}.chk", f"{base}.chk"]
    for each in dict.fromkeys((base, soname)):
        checksums += [f".{each}.hmac", f"{each}.hmac", f"fipscheck/{each}.hmac"]
    for checksum in checksums:
        if exists(posixpath.join(directory, checksum)):
            yield LeftAlone(Rule.SELF_CHECKING, f"checks itself against {printable(checksum)}")
