"""RPM packages of formats 4 and 6: a lead, a signature header, the main header and a cpio payload.

The main header describes each file and the payload. The signature header describes the main header
and the payload. So they are renewed from the back to the front. Tags are named as in rpmtag.h.
"""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import replace

from ...errors import UnsupportedError
from ..budget import Budget
from ..container import Format, Member, Probe, Writing, mismatch
from ..views import Bytes, Sink, Slice, Spool, View, copy, digest, read_exactly
from .archive import Archive
from .compression import plain_digest
from .rpm_files import BUILD_ROOT, HEADER_DIGESTS, STRIPPED, Files, algorithm
from .rpm_header import Header

_LEAD = 96
_NAME, _ARCH, _ARCHIVESIZE, _PAYLOADFORMAT = 1000, 1022, 1046, 1124
_PAYLOADSIZE, _PAYLOADSIZEALT, _RPMFORMAT, _NEWEST = 5112, 5113, 5114, 6
_PAYLOADDIGEST, _PAYLOADDIGESTALGO, _PAYLOADDIGESTALT = 5092, 5093, 5097
_FILE_SIGNATURES = (5090, 5091)

_SIG_LONGSIZE, _SIG_LONGARCHIVESIZE = 270, 271
_SIG_SIZE, _SIG_MD5, _SIG_PAYLOADSIZE = 1000, 1004, 1007
# DSA, RSA, IMA's two, fs-verity's two, OPENPGP, PGP, GPG and PGP5.
_SIGNATURES = (267, 268, 274, 275, 276, 277, 278, 1002, 1005, 1006)


class Rpm(Format):
    kind = "rpm"
    is_package = True

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return probe.head.startswith(b"\xed\xab\xee\xdb")

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._lead = read_exactly(view, 0, _LEAD)
        self._seals = seals = Header(view, _LEAD)
        start = _LEAD + len(seals.original) + -len(seals.original) % 8
        self._header = header = Header(view, start)
        budget.spend_on_member(len(seals.original) + len(header.original))
        start += len(header.original)
        payload = Slice(view, start, view.size - start)
        self._check_digests(payload)
        if max(header.numbers(_RPMFORMAT), default=0) > _NEWEST:
            raise UnsupportedError("an RPM package of a newer format", BUILD_ROOT)
        if header.strings(_PAYLOADFORMAT) not in ([], ["cpio"]):
            raise UnsupportedError("an RPM package that holds only a difference", BUILD_ROOT)
        self._files = files = Files(header, budget)
        self._payload = Archive(
            payload, budget, stack, lambda head: files if head.startswith(STRIPPED) else None
        )
        self.members, self.names = self._payload.members, self._payload.names
        self._index = {name: index for index, name in enumerate(files.names)}
        self.package = ":".join(header.strings(_NAME) + header.strings(_ARCH))
        if any(tag in seals for tag in _SIGNATURES) or _FILE_SIGNATURES[0] in header:
            self.signature = "the package's signature"

    def check(self, member: Member) -> None:
        self._payload.check(member)
        actual = digest(self._files.algorithm, member.contents)
        for name in member.names:
            if name not in self._index or self._files.digests[self._index[name]] != actual:
                raise mismatch(name, "its digest in the package's header")

    def write(self, sink: Sink, writing: Writing) -> None:
        header, seals = self._header, self._seals
        self._files.renew({self._index[n]: m.new for m in self.members if m.new for n in m.names})
        with closing(Spool()) as payload:
            # The header has every file's time too, and `rpm -V` goes by that.
            self._payload.write(payload, replace(writing, epoch=None))
            for tag, (plain_tag, name) in self._payload_digests().items():
                if tag == _PAYLOADDIGEST or tag in header:
                    plain, plain_size = plain_digest(name, payload)
                    header.set_strings(tag, [digest(name, payload)])
                    header.set_strings(plain_tag, [plain])
            header.set_numbers(_PAYLOADSIZE, [payload.size])
            for tag in (_ARCHIVESIZE, _PAYLOADSIZEALT):
                header.set_numbers(tag, [plain_size])
            header.remove(_FILE_SIGNATURES)
            main = Bytes(header.pack())

            for tag, name in HEADER_DIGESTS.items():
                seals.set_strings(tag, [digest(name, main)])
            seals.set_numbers(_SIG_MD5, bytes.fromhex(digest("md5", main, payload)))
            for tag in (_SIG_SIZE, _SIG_LONGSIZE):
                seals.set_numbers(tag, [main.size + payload.size])
            for tag in (_SIG_PAYLOADSIZE, _SIG_LONGARCHIVESIZE):
                seals.set_numbers(tag, [plain_size])
            seals.remove(_SIGNATURES)
            packed = seals.pack()
            sink.write(self._lead + packed + bytes(-len(packed) % 8))
            copy(main, sink)
            copy(payload, sink)

    def _payload_digests(self) -> dict[int, tuple[int, str]]:
        """Each tag, with that for the payload before compression, and their algorithm."""
        first = algorithm(self._header, _PAYLOADDIGESTALGO, "sha256")
        return {
            _PAYLOADDIGEST: (_PAYLOADDIGESTALT, first),
            5121: (5122, "sha512"),
            5123: (5124, "sha3_256"),
        }

    def _check_digests(self, payload: View) -> None:
        header, seals, main = self._header, self._seals, Bytes(self._header.original)
        for tag, name in HEADER_DIGESTS.items():
            if tag in seals and seals.strings(tag) != [digest(name, main)]:
                raise mismatch("the header", f"its {name} digest")
        for tag, (_, name) in self._payload_digests().items():
            if tag in header and header.strings(tag) != [digest(name, payload)]:
                raise mismatch("the payload", "its digest")
        if _SIG_MD5 in seals:
            actual = digest("md5", main, payload)
            if seals.numbers(_SIG_MD5) != list(bytes.fromhex(actual)):
                raise mismatch("the package", "its md5 digest")
