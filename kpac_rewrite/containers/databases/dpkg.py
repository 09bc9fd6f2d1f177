"""dpkg's lists of checksums, in a package or installed."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..container import read_small
from ..formats.entry import normal_name
from ..views import Bytes, View
from .lines import Line, Manager

_LINE = re.compile(
    rb"(?<![^\r\n])(\\?)([0-9a-fA-F]{32,})( [ *]?)(.+?)(?=\r{0,2}(?:\n|\Z)|\r\\?[0-9a-fA-F]{32})"
)
"""As md5sum and sha256sum print it: an escape's mark, the checksum, a gap and the name. It may end
in LF, CR or both, and a name may have a CR in it."""


def lines(listing: str, text: View) -> list[Line]:
    return list(map(_line, _LINE.finditer(read_small(text, listing))))


def renewed(listing: str, text: View, contents: Mapping[Line, View]) -> View:
    def renew(match: re.Match[bytes]) -> bytes:
        if (line := _line(match)) not in contents:
            return match[0]
        return match[1] + line.checksum_of(contents[line]).encode() + match[3] + match[4]

    return Bytes(_LINE.sub(renew, read_small(text, listing)))


def _line(match: re.Match[bytes]) -> Line:
    name = match[4]
    if match[1]:  # md5sum starts a line with a backslash when it has escaped the name.
        name = re.sub(rb"\\(.)", lambda m: {b"n": b"\n", b"r": b"\r"}.get(m[1], m[1]), name)
    path = normal_name(name.decode("utf-8", "surrogateescape"))
    return Line(match[2].decode().lower(), path, "md5" if len(match[2]) == 32 else "sha256")


DPKG = Manager(
    re.compile(r"(.*/|)var/lib/dpkg/(?:info|status\.d)/[^/]+\.md5sums", re.DOTALL), lines, renewed
)
