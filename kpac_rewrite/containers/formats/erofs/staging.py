"""Run under fakeroot: lay out the tree that standard input describes, and run a command on it.

    python -I staging.py COMMAND...

It imports nothing of the package, so that it starts at once.
"""

from __future__ import annotations

import os
import pickle
import stat
import sys
from typing import Any


def _make(path: bytes, inode: Any, source: bytes) -> None:
    """`source` is the file with its contents."""
    if stat.S_ISDIR(inode["mode"]):
        os.mkdir(path)
    elif stat.S_ISLNK(inode["mode"]):
        os.symlink(inode["target"], path)
    elif stat.S_ISREG(inode["mode"]):
        os.link(source, path)
    else:
        device = inode["device"]  # As Linux packs it into 32 bits.
        major, minor = device >> 8 & 0xFFF, device & 0xFF | device >> 12 & 0xFFF00
        os.mknod(path, inode["mode"], os.makedev(major, minor))
    os.chown(path, inode["uid"], inode["gid"], follow_symlinks=False)
    if not stat.S_ISLNK(inode["mode"]):
        os.chmod(path, stat.S_IMODE(inode["mode"]))
    for name, value in inode["xattrs"]:
        os.setxattr(path, name, value, follow_symlinks=False)


def main() -> None:
    files = pickle.load(sys.stdin.buffer)
    try:
        for path, first, inode, source in files:
            if path == first:
                _make(path, inode, source)
            else:
                os.link(first, path, follow_symlinks=False)
        for path, _, inode, _ in files:
            os.utime(path, ns=(inode["time"], inode["time"]), follow_symlinks=False)
    except (OSError, OverflowError, ValueError) as error:
        sys.exit(str(error))
    os.execv(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
