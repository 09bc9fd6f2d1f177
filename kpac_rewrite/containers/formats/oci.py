"""Container images: an OCI layout, as a directory or a tar file, or the tar of `docker save`.

Every blob is named by its digest, so a changed layer renames all that leads to it:

    index.json -> [index ->] manifest -> config, which has the digest of each uncompressed layer
    manifest.json (docker) -^        `-> layers

The members are the layers of the arm64 images, numbered as they first appear, because their
digests do not last.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ...errors import KpacError, MalformedError
from ...names import printable
from ...results import plural
from ..budget import Budget
from ..builtin import LeftAlone, Rule, unopened
from ..container import Container, Listing, Member, Role, Writing, mismatch, read_small
from ..views import Bytes, Sink, View, digest
from .archive import Archive
from .compression import plain_digest
from .entry import normal_name

LAYOUT, INDEX = "oci-layout", "index.json"
DOCKER_MANIFEST, DOCKER_TAGS = "manifest.json", "repositories"

_ARM64 = ("arm64", "aarch64")
_HEX = re.compile(r"[0-9a-f]{128}|[0-9a-f]{64}")
_ALGORITHMS = {64: "sha256", 128: "sha512"}
_IN_LAYOUT = re.compile(r"index\.json|blobs(/[^/]+){0,2}")
_MAX_DOCUMENT = 16 << 20
_SIGNATURE = re.compile(r"\.sig$|cosign/sigs|signature|sigstore|simplesigning")
_COSIGN_TAG = re.compile(r"sha256-([0-9a-f]{64})\.(sig|att|sbom)$")
_HAS_OFFSETS = re.compile(r"stargz/toc|zstd-chunked")


@dataclass
class Changes:
    """What becomes of a layout's files."""

    contents: dict[str, View] = field(default_factory=dict)
    """By their old names, each after all that it refers to."""
    digests: dict[str, str] = field(default_factory=dict)
    """Old and new, in hexadecimal."""
    dropped: set[str] = field(default_factory=set)

    def renamed(self, text: str) -> str:
        return _HEX.sub(lambda match: self.digests.get(match[0], match[0]), text)


@dataclass(frozen=True)
class _Statement:
    """A signature or an attestation, which is about one digest and says nothing of another."""

    subject: str | None
    """None if it may be about any."""
    is_signature: bool
    files: frozenset[str]


class Images(Listing):
    """The images among some files. `links` leads from other names of a file to that in `files`."""

    def __init__(
        self,
        files: Mapping[str, View],
        budget: Budget,
        links: Mapping[str, str] | None = None,
        symlinks: Collection[str] = (),
    ) -> None:
        self._files, self._links, self._budget = files, links or {}, budget
        if link := next(filter(_IN_LAYOUT.fullmatch, sorted(symlinks)), None):
            cause = f"the image's {printable(link)} is a symlink, to what others may share"
            raise KpacError(cause, "copy the image to a layout of its own, as with `cp -rL`")
        self.members = []
        self.used: set[str] = set()
        """The files that are part of any image."""
        self._documents: dict[str, Any] = {}
        """Those that may need renewing, each after all that it refers to."""
        self._layers: dict[str, Member] = {}
        self._plain_digests: dict[Member, set[str]] = {}
        self._statements: dict[str, _Statement] = {}
        self._foreign: set[str] = set()
        self._configs: set[str] = set()
        self._absent: list[str] = []
        with _understood():
            if INDEX in files:
                self._read_index(INDEX, self._load(INDEX))
            if DOCKER_MANIFEST in files:
                self._read_docker_manifest()
        if self._absent and not self._configs and not self._layers:
            self._file(self._absent[0])  # It has none of its images.
        for name in self._foreign & self._layers.keys():
            cause = "a layer that an image for another architecture shares"
            self._layers[name].held = unopened(cause, "copy the arm64 image to a layout of its own")
        if any(each.is_signature for each in self._statements.values()):
            self.signature = "the image's signature"
        self._names = {member: name for name, member in self._layers.items()}

    def check(self, member: Member) -> None:
        self._check_name(self._names[member])
        for stated in self._plain_digests[member]:
            if plain_digest(_ALGORITHMS[len(stated)], member.contents)[0] != stated:
                raise mismatch(member.names[0], "its digest in the image's configuration")

    def needs(self, name: str) -> bool:
        """Whether the index leads to a file."""
        return name in self.used or any(name in each.files for each in self._statements.values())

    def renew(self, writing: Writing) -> Changes:
        changes = Changes()
        sizes: dict[str, int] = {}

        def replace(name: str, new: View) -> None:
            changes.contents[name] = new
            if old := _digest_in(name):
                changes.digests[old] = digest(_ALGORITHMS[len(old)], new)
                sizes[old] = new.size

        for name, layer in self._layers.items():
            if layer.new is not None:
                replace(name, layer.new)
                for old in self._plain_digests[layer]:
                    changes.digests[old] = plain_digest(_ALGORITHMS[len(old)], layer.new)[0]
        for layer in self._layers.values():
            if layer.new is None and self._plain_digests[layer] & changes.digests.keys():
                cause = f"{layer.names[0]} stays as it is, while another copy of it changes"
                raise KpacError(cause, "exclude both or neither")
        with _understood():
            for name, document in self._documents.items():
                renewed = self._renewed(document, changes, sizes)
                if renewed != document:
                    replace(name, Bytes(json.dumps(renewed, separators=(",", ":")).encode()))
        stale = [each for each in self._statements.values() if _is_stale(each, changes)]
        kept = [each for each in self._statements.values() if each not in stale]
        changes.dropped = {name for each in stale for name in each.files} - self.used
        changes.dropped -= {name for each in kept for name in each.files}
        if count := sum(not each.is_signature for each in stale):
            writing.warn(f"removed {plural(count, 'attestation')} about the image as it was")
        return changes

    def _renewed(self, value: Any, changes: Changes, sizes: dict[str, int]) -> Any:
        """A JSON value with every digest and size brought up to date."""
        if isinstance(value, str):
            return changes.renamed(value)
        if isinstance(value, list):
            statements = (self._statements.get(_described(item)) for item in value)
            return [
                self._renewed(item, changes, sizes)
                for item, statement in zip(value, statements, strict=True)
                if statement is None or not _is_stale(statement, changes)
            ]
        if not isinstance(value, dict):
            return value
        renewed = {changes.renamed(k): self._renewed(v, changes, sizes) for k, v in value.items()}
        if _described(value) in sizes:
            renewed["size"] = sizes[_described(value)]
            for elsewhere in ("data", "urls"):  # Other ways to the old bytes.
                renewed.pop(elsewhere, None)
        return renewed

    def _read_index(self, name: str, index: Any) -> None:
        for descriptor in index["manifests"] or ():
            blob = _blob(descriptor)
            # `docker save` lists every platform, and holds only those that were pulled.
            if blob in self.used:
                continue
            document = self._load(blob) if blob in self._files else {}
            if statement := _statement(descriptor, document):
                self._statements[_described(descriptor)] = statement
                continue
            if blob not in self._files:
                self._absent.append(blob)
                continue
            self.used.add(blob)
            if "manifests" in document:
                self._read_index(blob, document)
                continue
            layers = [(_blob(each), each) for each in document["layers"] or ()]
            config = _blob(document["config"])
            platform = (descriptor.get("platform") or {}).get("architecture", _ARM64[0])
            if (
                config not in self._files and platform not in _ARM64
            ):  # Only its manifest was pulled.
                self._absent.append(config)
                self.used.update(dict(layers))
            elif self._read_image(config, layers):
                self._documents[blob] = document
        self._documents[name] = index

    def _read_docker_manifest(self) -> None:
        manifest = self._load(DOCKER_MANIFEST)
        for image in manifest:
            layers = [(self._resolve(name), None) for name in image["Layers"] or ()]
            self._read_image(self._resolve(image["Config"]), layers)
        self._documents[DOCKER_MANIFEST] = manifest
        if DOCKER_TAGS in self._files:
            self._documents[DOCKER_TAGS] = self._load(DOCKER_TAGS)

    def _read_image(self, config_name: str, layers: list[tuple[str, Any]]) -> bool:
        """Take in its layers, each a name and a descriptor. Return whether it is for arm64."""
        self.used |= {config_name, *dict(layers)}
        try:
            config = self._load(config_name)
            architecture = config["architecture"]
        except (KeyError, TypeError, ValueError):
            architecture = None  # Not an image: a layout can hold anything.
        if architecture not in _ARM64:
            self._foreign.update(dict(layers))
            self._leave_alone(config_name, architecture)
            return False
        plain_digests = config["rootfs"]["diff_ids"] or ()
        for (name, descriptor), stated in zip(layers, plain_digests, strict=True):
            if name not in self._layers:
                self._add_layer(name, descriptor or {})
            self._plain_digests[self._layers[name]].add(_hexadecimal(stated))
        self._documents.setdefault(config_name, config)
        return True

    def _add_layer(self, name: str, descriptor: Any) -> None:
        layer = Member((f"layer{len(self._layers) + 1}",), self._file(name), Role.PART)
        if any(map(_HAS_OFFSETS.search, descriptor.get("annotations") or ())):
            cause = "an eStargz or zstd:chunked layer, whose table of contents a change would break"
            layer.held = unopened(cause, "convert the image after hardening it")
        self._layers[name], self._plain_digests[layer] = layer, set()
        self.members.append(layer)

    def _leave_alone(self, config_name: str, architecture: object) -> None:
        if config_name in self._configs:
            return
        self._configs.add(config_name)
        if architecture is None:
            why = unopened("an artifact that is not an image", "harden its files before pushing it")
        else:
            why = LeftAlone(Rule.ARCHITECTURE, f"an image for {printable(str(architecture))}")
        self.members.append(Member((f"other{len(self._configs)}",), Bytes(b""), left_alone=why))

    def _resolve(self, name: str) -> str:
        return self._links.get(normal_name(name), normal_name(name))

    def _file(self, name: str) -> View:
        if name not in self._files:
            raise MalformedError(f"the image lacks {printable(name)}")
        return self._files[name]

    def _load(self, name: str) -> Any:
        file = self._file(name)
        self._budget.spend_on_member(min(file.size, _MAX_DOCUMENT))
        text = read_small(file, name, _MAX_DOCUMENT)
        self._check_name(name)
        return json.loads(text)

    def _check_name(self, name: str) -> None:
        stated = _digest_in(name)
        if stated and digest(_ALGORITHMS[len(stated)], self._files[name]) != stated:
            raise mismatch(name, "the digest that names it")


class ImageArchive(Container):
    kind = "oci"

    @classmethod
    def refine(cls, general: Container, budget: Budget, stack: ExitStack) -> ImageArchive | None:
        if not isinstance(general, Archive) or not general.is_tar:
            return None
        if LAYOUT in general.names and INDEX in general.names:
            return cls(general, budget)
        manifest = general.by_name().get(DOCKER_MANIFEST)
        head = manifest.contents.read(0, 1 << 16) if manifest else b""
        is_docker = head.lstrip().startswith(b"[") and b'"Config"' in head and b'"Layers"' in head
        return cls(general, budget) if is_docker else None

    def __init__(self, archive: Archive, budget: Budget) -> None:
        self._archive = archive
        self._files = {member.names[0]: member for member in archive.members}
        links = {name: member.names[0] for member in archive.members for name in member.names}
        symlinks = archive.symlinks()
        for name, to in symlinks.items():  # `docker save` stores a layer once, and links to it.
            target = normal_name(posixpath.join(posixpath.dirname(name), to))
            links[name] = links.get(target, target)
        contents = {name: member.contents for name, member in self._files.items()}
        self._images = Images(contents, budget, links, symlinks)
        self._others = {
            member: None
            for name, member in self._files.items()
            if name not in self._images.used and not name.startswith("blobs/")
        }
        self.members = [*self._images.members, *self._others]
        self.names, self.signature = archive.names, self._images.signature

    def check(self, member: Member) -> None:
        (self._archive if member in self._others else self._images).check(member)

    def write(self, sink: Sink, writing: Writing) -> None:
        changes = self._images.renew(writing)
        for name, new in changes.contents.items():
            self._files[name].new = new
        self._archive.renamed, self._archive.dropped = changes.digests, changes.dropped
        self._archive.write(sink, writing)


@contextmanager
def _understood() -> Iterator[None]:
    """JSON of another shape than the specification's fails wherever it is first used."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        detail = printable(f"{type(error).__name__}: {error}"[:200])
        raise MalformedError(f"the image's description is damaged ({detail})") from None


def _statement(descriptor: Any, document: Any) -> _Statement | None:
    """A referrer, an attestation of BuildKit's or one of cosign's tags, if it is any of those."""
    notes = descriptor.get("annotations") or {}
    tag, kind = notes.get("org.opencontainers.image.ref.name", ""), notes.get("kind", "")
    subject: str | None
    if document.get("subject"):
        subject = _hexadecimal(document["subject"]["digest"])
    elif "vnd.docker.reference.digest" in notes:
        subject = _hexadecimal(notes["vnd.docker.reference.digest"])
    elif tagged := _COSIGN_TAG.search(tag):
        subject = tagged[1]
    elif kind.endswith(("cosign/sigs", "cosign/atts")):
        subject = None
    else:
        return None
    parts = [each for each in (document.get("config"), *(document.get("layers") or ())) if each]
    labels = [tag, kind, document.get("artifactType", ""), *(p.get("mediaType", "") for p in parts)]
    files = frozenset(map(_blob, (descriptor, *parts)))
    return _Statement(subject, any(map(_SIGNATURE.search, labels)), files)


def _is_stale(statement: _Statement, changes: Changes) -> bool:
    return statement.subject is None or statement.subject in changes.digests


def _hexadecimal(text: str) -> str:
    algorithm, _, value = text.partition(":")
    if not _HEX.fullmatch(value) or _ALGORITHMS[len(value)] != algorithm:
        raise ValueError(f"{text} is no digest")
    return value


def _blob(descriptor: Any) -> str:
    value = _hexadecimal(descriptor["digest"])
    return f"blobs/{_ALGORITHMS[len(value)]}/{value}"


def _described(value: Any) -> str:
    """The digest in a descriptor, in hexadecimal. Empty for any other value."""
    text = value.get("digest") if isinstance(value, dict) else None
    return text.partition(":")[2] if isinstance(text, str) else ""


def _digest_in(name: str) -> str | None:
    match = _HEX.search(posixpath.basename(name))
    return match[0] if match else None
