"""The stored record: both formats as docs/format.md gives them, and how format 2 can grow."""

import struct

import pytest

from kpac_rewrite import Form, Kind, KpacError, MalformedError, Notice, Reason
from kpac_rewrite.rewriter import record

PLACES = "0010000000000000 4006000000000000 0020000000000000 8000000000000000"
GUARDS = "0006000000000000 1f2003d5"
FORMAT_1 = bytes.fromhex(
    f"7f4b5041430d0a00 0100 01 01 01000000 02000000 03000000 {PLACES} 01000000 09000000"
    f"{GUARDS} 8004 08  03 cb08  01 e701"
)
CHUNKS = {
    "HEAD": f"01 01 0100 02000000 {PLACES}",
    "TYPE": "08000000 7f2303d5 03040300  bf2303d5 01011100  3f2303d5 00000002",
    "SITE": "8004 02  03 01  01 00",
    "GUAR": GUARDS,
}


def format_2(version=2, **changes):
    chunks = {tag: bytes.fromhex(text) for tag, text in (CHUNKS | changes).items() if text}
    body = b"".join(struct.pack("<4sI", t.encode(), len(data)) + data for t, data in chunks.items())
    return memoryview(b"\x7fKPAC\r\n\0" + struct.pack("<HHI", version, 0, 16 + len(body)) + body)


WIDER_ROWS = "09000000 7f2303d5 03040300 ff  bf2303d5 01011100 ff  3f2303d5 00000002 ff"
READABLE = {
    "format 1": memoryview(FORMAT_1),
    "format 2": format_2(),
    "an optional chunk": format_2(note="0123"),
    "a longer head": format_2(HEAD=CHUNKS["HEAD"] + "ffff"),
    "an unknown warning": format_2(HEAD=f"01 01 0100 02000080 {PLACES}"),
    "wider rows": format_2(TYPE=WIDER_ROWS),
}


@pytest.mark.parametrize("name", READABLE)
def test_a_record_is_read_as_documented(name):
    stored = record.unpack(READABLE[name])
    assert stored.hardening.phrases == ["mode rcsc", "race-free", "scope strong"]
    assert (stored.notices, stored.stubs) == ((Notice.BTI_CLEARED,), range(0x2000, 0x2080))
    assert (stored.original_size, stored.original_entry) == (0x1000, 0x640)
    assert stored.guards.tolist() == [(0x600, 0xD503201F)]
    assert stored.words.tolist()[:2] == [0xD503233F, 0xD50323BF]
    assert stored.sites[["address", "kind", "form", "reason", "window"]].tolist() == [
        (0x800, Kind.SIGN, Form.CALL, Reason.NONE, 2),
        (0x80C, Kind.AUTH, Form.DETOUR, Reason.WINDOW_ENTERED, 0),
        (0x810, Kind.OTHER, Form.SKIPPED, Reason.KEY_B, 0),
    ]


def test_a_record_is_written_as_documented():
    with_front = format_2(HEAD=f"01 01 0600 02000000 {PLACES} 0030000000000000 0001000000000000")
    stored = record.unpack(with_front)
    assert (stored.hardening.add_signing, stored.front, stored.pack()) == (
        True,
        range(0x3000, 0x3100),
        with_front,
    )
    assert record.unpack(format_2()).pack() == format_2()


@pytest.mark.parametrize(
    "changes",
    [
        {"version": 3},
        {"NEXT": "00"},
        {"HEAD": f"09 01 0100 02000000 {PLACES}"},
        {"HEAD": f"01 01 0080 02000000 {PLACES}"},
        {"TYPE": CHUNKS["TYPE"].replace("01011100", "01091100")},
        {"TYPE": CHUNKS["TYPE"].replace("01011100", "0101f000")},
    ],
)
def test_a_newer_record_is_called_newer(changes):
    with pytest.raises(KpacError, match="by a later release; upgrade kpac-rewrite") as caught:
        record.unpack(format_2(**changes))
    assert not isinstance(caught.value, MalformedError)


@pytest.mark.parametrize(
    "data",
    [
        format_2(version=0),
        format_2()[:-1],
        format_2(SITE=None),
        format_2(SITE="8004 03"),
        format_2(SITE="8004 02 00 01"),
        format_2(GUAR="00"),
        format_2(TYPE="00000000"),
        format_2(**{"\1\2\3\4": "00"}),
        memoryview(FORMAT_1[:-1]),
    ],
)
def test_a_damaged_record_is_called_damaged(data):
    with pytest.raises(MalformedError, match="damaged"):
        record.unpack(data)
