"""Tell whether a file system is under dm-verity, whose hash tree any change would break."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Collection

from ..views import CHUNK, Slice, View, chunks, skip_zeros

DESCRIPTION = "the dm-verity hash tree"

_MAGIC = b"verity\0\0"
# veritysetup's superblock: hash_type, algorithm, data_block_size, salt_size and salt.
_SUPERBLOCK = struct.Struct("<12xI16x32sI12xH6x256s")
_AVB_FOOTER, _AVB_MAGIC = 64, b"AVBf"
_BLOCK = 4096
_SLOTS = (32, 64)  # SHA-1 and SHA-256 take the first, and SHA-512 the second.


def is_hash_tree(view: View) -> bool:
    return view.read(0, len(_MAGIC)) == _MAGIC


def is_root_hash_signature(view: View) -> bool:
    """The JSON that systemd keeps in a partition of its own."""
    return view.read(0, 11) == b'{"rootHash"'


def follows(view: View, end: int) -> bool:
    """Whether a hash tree, or Android's footer for one, is appended to what ends at `end`."""
    if view.size - end >= _AVB_FOOTER and view.read(view.size - _AVB_FOOTER, 4) == _AVB_MAGIC:
        return True
    start = skip_zeros(view, end)
    if view.read(start, len(_MAGIC)) == _MAGIC:
        return True
    start -= start % _BLOCK
    return start >= end and is_bare_tree(Slice(view, start, view.size - start), (end, start))


def is_bare_tree(tree: View, data_sizes: Collection[int]) -> bool:
    """Whether this is a hash tree with no superblock, for data of one of these sizes.

    The salt is unknown, so only its shape tells. It starts with its top block, in which the size of
    the data decides how many hashes come before the zeros.
    """
    head = tree.read(0, 2 * _BLOCK)
    for slot in _SLOTS:
        for blocks in {-(-size // _BLOCK) for size in data_sizes}:
            count = blocks
            while count * slot > _BLOCK:
                count = -(-count * slot // _BLOCK)
            starts = [*range(0, count * slot, slot), *([_BLOCK] if count < blocks else [])]
            if count < 2 or not all(_is_hash(head[at : at + slot]) for at in starts):
                continue
            if count * slot < _BLOCK and not any(head[count * slot : _BLOCK]):
                return True
            # A full block looks like any compressed data, but equal blocks have equal hashes.
            below = tree.read(0, CHUNK) if count * slot == _BLOCK else b""
            hashes = [
                *filter(_is_hash, (below[at : at + slot] for at in range(0, len(below), slot)))
            ]
            if len(set(hashes)) < len(hashes):
                return True
    return False


def _is_hash(slot: bytes) -> bool:
    """Of twenty random bytes nearly all differ, and of text or code far fewer."""
    return len(set(slot[:20])) >= 14


def covers(tree: View, data: View) -> bool:
    """Whether a hash tree was made for this data: it holds the hash of the first block."""
    superblock = tree.read(0, _SUPERBLOCK.size).ljust(_SUPERBLOCK.size, b"\0")
    version, algorithm, block_size, salt_size, salt = _SUPERBLOCK.unpack(superblock)
    block, salt = data.read(0, min(block_size, 1 << 20)), salt[:salt_size]
    try:
        name = algorithm.rstrip(b"\0").decode()
        first = hashlib.new(name, salt + block if version else block + salt).digest()
    except (ValueError, TypeError):
        return True  # It cannot be ruled out.
    return any(first in chunk for chunk in chunks(tree, 0, tree.size))
