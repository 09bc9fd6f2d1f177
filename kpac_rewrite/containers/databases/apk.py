"""apk's list of installed packages. Each is a paragraph, and each of its lines has a letter.

f:S                   its hashes are the first 160 bits of SHA-256, and not SHA-1
F:usr/bin             a directory
R:busybox             a file in it
Z:Q1...               that file's hash, in base 64
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Mapping

from ..container import read_small
from ..formats.entry import normal_name
from ..views import Bytes, View
from .lines import Line, Manager

_FIELD = re.compile(rb"(?m)^(?:([PfFR]):(.*?)|(Z):Q1([A-Za-z0-9+/]{27}=))\r?$")


def lines(listing: str, text: View) -> list[Line]:
    return [line for _, line in _hashes(read_small(text, listing))]


def renewed(listing: str, text: View, contents: Mapping[Line, View]) -> View:
    data = read_small(text, listing)
    new = bytearray(data)
    for place, line in _hashes(data):
        if line in contents:
            new[place] = base64.b64encode(bytes.fromhex(line.checksum_of(contents[line])))
    return Bytes(new)


def _hashes(data: bytes) -> Iterator[tuple[slice, Line]]:
    fields: dict[bytes, bytes] = {}
    for match in _FIELD.finditer(data):
        if not match[3]:
            fields = ({} if match[1] == b"P" else fields) | {match[1]: match[2]}
            continue
        path = b"/".join(fields.get(letter, b"") for letter in (b"F", b"R"))
        name = normal_name(path.decode("utf-8", "surrogateescape"))
        algorithm = "sha256" if b"S" in fields.get(b"f", b"") else "sha1"
        yield slice(*match.span(4)), Line(base64.b64decode(match[4]).hex(), name, algorithm)


APK = Manager(re.compile(r"(|.*?/)(?:usr/)?lib/apk/db/installed", re.DOTALL), lines, renewed)
