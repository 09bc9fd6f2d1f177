"""Finds the code that a FIPS module hashes at start-up, of which no word may change.

BoringSSL and AWS-LC compare an HMAC of their module with a stored one. Stripping removes the
symbols for the module's ends, but the function that compares still forms their addresses. So each
pair of its addresses is tried, until one gives the stored value.

Go's own module needs nothing here: it has no site and no system call, and gets no added signing.
"""

from __future__ import annotations

import hmac
from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np

from ..aarch64 import decoder
from ..arrays import Bools, Ints, distinct, ints, joined
from .binary import Binary
from .marks import Mark, references_in, references_to
from .regions import Regions

_DIGESTS = ("sha256", "sha512")
_COMPARED = 32  # Bytes of a digest.
_MOST_BYTES = 1 << 30
"""That are hashed for one file, before all its code is taken for the module."""
_MOST_FUNCTIONS, _MOST_ADDRESSES = 8, 256


def hashed(binary: Binary, regions: Regions) -> Bools:
    """The regions that a module hashes. All of them, if its ends cannot be found."""
    modules: list[range | None] = []
    for address in binary.marks.addresses(Mark.BORINGSSL_FIPS).tolist():
        modules.append(_boringssl(binary, regions, address))
    if Mark.WOLFSSL_FIPS in binary.marks:
        first, last = map(binary.symbols.named, (b"wolfCrypt_FIPS_first", b"wolfCrypt_FIPS_last"))
        modules.append(range(first[0], last[0]) if len(first) == len(last) == 1 else None)
    found = np.full(len(regions), not all(modules))
    for module in filter(None, modules):
        start, end = binary.code.address(regions.start), binary.code.address(regions.end)
        found |= (start < module.stop) & (end > module.start)
    return found


def _boringssl(binary: Binary, regions: Regions, mark: int) -> range | None:
    code, budget = binary.code, _MOST_BYTES
    for region in distinct(regions.at(references_to(code, ints([mark]))))[:_MOST_FUNCTIONS]:
        own = _addresses(binary, regions, region)
        # A shared library gets the stored value from FIPS_module_hash().
        others = (_addresses(binary, regions, each) for each in _callees(binary, regions, region))
        stored = {bytes(_read(binary, at, at + _COMPARED)) for at in joined(own, *others).tolist()}
        for module, pieces in _messages(binary, own, code.base + 4 * int(regions.start[region])):
            if (budget := budget - 1024 - sum(map(len, pieces))) < 0:
                return None
            message = b"".join(pieces)
            if any(hmac.digest(b"", message, name)[:_COMPARED] in stored for name in _DIGESTS):
                return module
    return None


def _messages(
    binary: Binary, addresses: Ints, inside: int
) -> Iterator[tuple[range, list[memoryview | bytes]]]:
    """Each module that these addresses could bound, with what is then hashed; the widest first.

    A static module holds its constants. A shared one has them apart, and hashes each part after
    its length.
    """
    code = binary.code
    is_code = code.holds(code.position(addresses)) | code.holds(code.position(addresses - 1))
    pairs = combinations(addresses[is_code].tolist(), 2)
    modules = sorted((range(*p) for p in pairs if p[0] <= inside < p[1]), key=len, reverse=True)
    for module in modules:
        yield module, [_read(binary, module.start, module.stop)]
    constants = (_read(binary, *pair) for pair in combinations(addresses[~is_code].tolist(), 2))
    tables = list(filter(len, constants))
    for module in modules:
        text = _read(binary, module.start, module.stop)
        for table in tables:
            yield module, [_length(text), text, _length(table), table]


def _addresses(binary: Binary, regions: Regions, region: int) -> Ints:
    """Those that a function forms, or loads from the GOT."""
    formed = references_in(binary.code, regions.start[region], regions.end[region]).address
    formed = distinct(formed)[:_MOST_ADDRESSES]
    return distinct(formed, binary.dynamic.pointers_at(formed))


def _callees(binary: Binary, regions: Regions, region: int) -> Iterator[int]:
    at = np.arange(regions.start[region], regions.end[region])
    at = at[decoder.flow(binary.code.at(at)) == decoder.CALL]
    targets = at + decoder.displacement(binary.code.at(at), decoder.CALL)
    return islice(distinct(regions.at(targets)).tolist(), _MOST_ADDRESSES)


def _read(binary: Binary, start: int, end: int) -> memoryview:
    """Empty unless one segment holds it all."""
    is_held = binary.image.load_at(start, end - start) is not None
    return binary.image.read(start, (end - start) * is_held, "a FIPS module")


def _length(data: memoryview) -> bytes:
    return len(data).to_bytes(8, "little")
