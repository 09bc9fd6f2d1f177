"""Which files of a tree or container are left alone, and why."""

from __future__ import annotations

import fnmatch
import functools
import posixpath
import re
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

from ..errors import KpacError
from ..names import inert, printable
from ..options import Options
from ..outputs.metadata import SIGNED_ATTRIBUTES
from .files import ELF_MAGIC
from .views import CHUNK, View

HEADER_SIZE = 64
_TAIL_SIZE = 16384
"""Enough to hold the section names, which linkers put just before the final section headers."""

_EM_AARCH64, _ET_EXEC, _ET_DYN, _SHT_NOBITS, _SHF_EXECINSTR = 183, 2, 3, 8, 4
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


def is_candidate(name: str, head: bytes) -> bool:
    """Whether a file belongs in a report: any ELF file, and kernel code in another wrapping."""
    return head.startswith(ELF_MAGIC) or _is_kernel(name, head)


def matches(name: str, pattern: str, or_above: bool = True) -> bool:
    """Match a name, or a directory above it, against a glob.

    A pattern with a slash starts at the root. One without matches a name at any depth.
    """
    expression = _compiled(pattern, or_above)
    if "/" in pattern.rstrip("/"):
        return expression.match(name) is not None
    return any(map(expression.match, name.split("/")[0 if or_above else -1 :]))


@functools.lru_cache(4096)
def _compiled(pattern: str, or_above: bool) -> re.Pattern[str]:
    if "/" not in pattern.rstrip("/"):
        return re.compile(fnmatch.translate(pattern.rstrip("/")))
    pattern = posixpath.normpath(pattern).lstrip("/")
    patterns = dict.fromkeys((pattern, pattern.removeprefix("**/")))
    ends = ("", "/*") if or_above else ("",)
    return re.compile("|".join(fnmatch.translate(each + end) for each in patterns for end in ends))


@dataclass(frozen=True, kw_only=True)
class PathRule:
    """What the user wants for some files, and for all that lies in them."""

    paths: tuple[str, ...]
    changes: tuple[tuple[str, Any], ...]
    """Fields of Options, with their values. Names of functions are added to those before."""
    where: str
    """Its line in the policy, or the flag that it stands for. This and the reason are printable."""
    reason: str = ""
    excludes: bool | None = None
    """Whether the files are left alone, if it says."""
    includes: bool = False

    def applied(self, values: dict[str, Any]) -> dict[str, Any]:
        changes = dict(self.changes)
        # In Options `protect` wins, so a later rule's `unprotect` must take its names out of that.
        kept = [name for name in values["protect"] if name not in changes.get("unprotect", ())]
        names = {
            "protect": (*kept, *changes.get("protect", ())),
            "unprotect": (*values["unprotect"], *changes.get("unprotect", ())),
        }
        return values | changes | names


@dataclass(frozen=True)
class Rules:
    """The built-in rules with the user's changes."""

    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    """Globs of files to harden whatever `exclude` and the optional rules say."""
    ignore: frozenset[str] = frozenset()
    """Optional rules to switch off."""
    by_path: tuple[PathRule, ...] = ()
    """The later ones win, and all win over the above."""
    around: frozenset[PathRule] = frozenset()
    """Those that match a container around this level."""
    meanings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The patterns that a glob stands for at one level. globs.py sets this and the next two."""
    near: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For an --exclude that matches nothing, the patterns of the files that it nearly names."""
    matched: frozenset[str] = frozenset()
    """The globs that match something at this level, or at one around it."""

    @property
    def globs(self) -> tuple[str, ...]:
        paths = (glob for rule in self.by_path for glob in rule.paths)
        return tuple(dict.fromkeys((*self.exclude, *self.include, *paths)))

    @property
    def excluding(self) -> set[str]:
        """The globs that leave files alone."""
        return {*self.exclude, *(glob for r in self.by_path if r.excludes for glob in r.paths)}

    def inside(self, names: Sequence[str]) -> Rules:
        """The rules for what a container of these names holds."""
        return replace(self, around=self.around | set(self._matching(names)))

    def options_for(self, names: Sequence[str], options: Options) -> tuple[Options, list[PathRule]]:
        """A file's own options, and the rules that have made them so."""
        matching = self.inside(names).around
        rules, values = [rule for rule in self.by_path if rule in matching], asdict(options)
        for rule in rules:
            values = rule.applied(values)
        try:
            return Options(**values), rules
        except ValueError as error:
            places = " and ".join(rule.where for rule in rules)
            raise KpacError(f"under {places}, {error}", "mend the policy") from None

    def _matching(self, names: Sequence[str]) -> list[PathRule]:
        return [r for r in self.by_path if any(self._matches(names, glob) for glob in r.paths)]

    def _last_word(self, names: Sequence[str]) -> PathRule | None:
        """The last rule that says whether the file is left alone."""
        return next((r for r in self._matching(names)[::-1] if r.excludes is not None), None)

    def judge_by_name(self, file: Candidate) -> LeftAlone | None:
        """The first rule that leaves an ELF file alone, of those that read only its head."""
        return (
            _other_machine(file.head)
            or self.excluded(file.names)
            or self._first(file.names, _by_name(file))
            or _unsupported(file.head)
            or self._doubt(file.names)
        )

    def judge_by_contents(self, file: Candidate) -> LeftAlone | None:
        """The first of the remaining rules. They read its ends, and seldom all of it."""
        found = [*_by_exports(file.contents)]
        tail = file.contents.read(max(0, file.contents.size - _TAIL_SIZE), _TAIL_SIZE)
        return self._first(file.names, [*found, *_by_tail(tail)]) or _without_code(file, tail)

    def judge_container(self, file: Candidate) -> LeftAlone | None:
        """Why a container is not even opened. The user's wish and its place excuse it at a gate."""
        found = [why for name in file.names for why in _by_place(name, file.exists)]
        if any(_is_source(name, file.exists) for name in file.names):
            found.append(LeftAlone(Rule.SOURCE, "part of a source package"))
        return (
            self.excluded(file.names) or self._first(file.names, found) or self._doubt(file.names)
        )

    def hold(self, file: Candidate) -> LeftAlone | None:
        """Why a container must not change, going by what lies around it."""
        found = [*_signatures(file)]
        if any(_DIGEST.search(name) or _OSTREE_OBJECT.search(name) for name in file.names):
            text = "named by a checksum, as in a store of blobs, which a change would break"
            found.append(LeftAlone(Rule.SELF_CHECKING, text))
        why = self._first(file.names, found)
        if why is None:
            return None
        text = f"{why.text}; --ignore-rule {why.rule} hardens it all the same"
        return LeftAlone(why.rule, text, unopened=True)

    def excluded(self, names: Sequence[str]) -> LeftAlone | None:
        if rule := self._last_word(names):
            text = f"excluded by the policy: {rule.reason}"
            return LeftAlone(Rule.EXCLUDED, text) if rule.excludes else None
        for glob in self.exclude:
            if self._matches(names, glob) and not self._includes(names):
                return LeftAlone(Rule.EXCLUDED, f"matches --exclude {printable(glob)}")
        return None

    def applies(self, names: Sequence[str], why: LeftAlone) -> bool:
        """Whether the user has left an optional rule in force for this file."""
        return why.rule not in self.ignore and not self._includes(names)

    def _includes(self, names: Sequence[str]) -> bool:
        if (rule := self._last_word(names)) and (rule.includes or rule.excludes):
            return rule.includes
        return any(self._matches(names, glob) for glob in self.include)

    def _matches(self, names: Sequence[str], glob: str) -> bool:
        return any(
            matches(name, each) for name in names for each in self.meanings.get(glob, [glob])
        )

    def _doubt(self, names: Sequence[str]) -> LeftAlone | None:
        for glob, patterns in self.near.items():
            for name in () if self._includes(names) else names:
                if any(matches(name, each, or_above=False) for each in patterns):
                    text = (
                        f"--exclude {printable(glob)} matches nothing, and may mean this file; "
                        f"name it as /{printable(name)} in --exclude or --include"
                    )
                    return LeftAlone(Rule.EXCLUDED, text, unopened=True)
        return None

    def _first(self, names: Sequence[str], found: Iterable[LeftAlone]) -> LeftAlone | None:
        return next((each for each in found if self.applies(names, each)), None)


def consequences(file: Candidate) -> tuple[str, ...]:
    """The warnings that are due if a file changes: what describes it, and is not renewed."""
    said = [
        f"removed the stale {attribute} from {printable(file.names[0])}; sign it anew"
        for attribute in _signed_attributes(file)
    ]
    for name in file.names:
        said += (
            f"{printable(other)} no longer matches {printable(name)}; make it anew"
            for other in filter(file.exists, _beside(name, _SIGNATURES + _CHECKSUMS))
        )
        lists = (posixpath.join(posixpath.dirname(name), each) for each in _CHECKSUM_LISTS)
        said += (
            f"{printable(other)} may list files that have changed; make it anew"
            for other in filter(file.exists, lists)
        )
    return tuple(said)


def _signed_attributes(file: Candidate) -> list[str]:
    return sorted(set(file.xattrs()).intersection(SIGNED_ATTRIBUTES))


def _is_source(name: str, exists: Callable[[str], bool]) -> bool:
    stem, tar, _ = name.rpartition(".tar.")
    return bool(_SOURCE.search(name) or (tar and exists(f"{stem}.dsc")))


def _beside(name: str, suffixes: Sequence[str]) -> Iterator[str]:
    for suffix in suffixes:
        # systemd's companions of image.raw are image.verity and image.roothash.
        yield (name.removesuffix(".raw") if suffix in _VERITY else name) + suffix
        if suffix == ".bmap" and _COMPRESSED.search(name):  # It is of the image in there.
            yield _COMPRESSED.sub(suffix, name)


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


def _other_machine(head: bytes) -> LeftAlone | None:
    if head.startswith(ELF_MAGIC) and len(head) >= 20 and head[5] in (1, 2):
        machine = int.from_bytes(head[18:20], "little" if head[5] == 1 else "big")
        if machine != _EM_AARCH64:
            text = f"not for AArch64 (ELF machine {machine})"
            return LeftAlone(Rule.ARCHITECTURE, text, by_header=True)
    return None


def _unsupported(head: bytes) -> LeftAlone | None:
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


def _by_name(file: Candidate) -> Iterator[LeftAlone]:
    # The top half of the address space is the kernel's, so that entry point gives vmlinux away.
    if file.head[30:32] == b"\xff\xff" or any(_is_kernel(name, file.head) for name in file.names):
        yield LeftAlone(Rule.KERNEL, "a kernel image or module")
    for name in file.names:
        yield from _by_place(name, file.exists)
        yield from _by_checksum(name, file.exists)
    yield from _signatures(file)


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
