"""Give a new file everything that the old one had around its contents.

The order is data, owner, mode, extended attributes, time. A write drops capabilities, chown drops
them and setuid too, and every step but the last can move a time.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from ..errors import KpacError
from ..names import printable
from .times import TICK, telling_time

SIGNED_ATTRIBUTES = ("security.evm", "security.ima")
"""They hold a hash or a signature of the contents, so a file that changes loses them."""
NEEDS_ROOT = "run as root or under fakeroot, on a file system that can hold it"

_CHUNK = 1 << 20
_ACLS = ("system.posix_acl_access", "system.posix_acl_default")
_OF_THE_HOST = ("security.selinux",)  # Kept where allowed; otherwise the host's policy decides.
_REFUSED = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP)


def xattr_names(path: str) -> list[str]:
    if not hasattr(os, "listxattr"):
        return []
    try:
        return os.listxattr(path, follow_symlinks=False)
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return []
        raise


@dataclass(frozen=True)
class Lost:
    """What this user or file system could not restore."""

    owner: bool
    rights: tuple[str, ...]
    """Setuid, setgid and extended attributes, by printable name."""

    def require_none(self, in_place: bool, path: str | None = None) -> None:
        """Or raise KpacError. A copy may belong to whoever made it, but an original may not."""
        if self.rights or (self.owner and in_place):
            raise KpacError(
                f"cannot keep {', '.join(self.rights) or 'the owner'}", NEEDS_ROOT, path
            )


@dataclass(frozen=True)
class Metadata:
    """The owner, mode, extended attributes and times of one file of any type."""

    status: os.stat_result
    xattrs: dict[str, bytes]

    @classmethod
    def read(cls, path: str) -> Metadata:
        names = xattr_names(path)
        values = {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
        return cls(os.lstat(path), values)

    def unsigned(self) -> Metadata:
        """What of it holds for other contents."""
        kept = {name: each for name, each in self.xattrs.items() if name not in SIGNED_ATTRIBUTES}
        return Metadata(self.status, kept)

    def restore(
        self, target: str | BinaryIO, epoch: int | None, changed: str | None = None
    ) -> Lost:
        """Apply it to a finished file, or to a path without following a symlink.

        For a file with other contents than the original, `changed` is the path that it will take.
        """
        if not isinstance(target, str):
            target.flush()
        where = target if isinstance(target, str) else target.fileno()
        follow = isinstance(where, int)  # A descriptor is no symlink, but Python insists.
        status, mode = self.status, stat.S_IMODE(self.status.st_mode)
        rights = []
        # Some file systems refuse even a chown that changes nothing.
        for uid, gid in ((status.st_uid, status.st_gid), (-1, status.st_gid)):
            try:
                os.chown(where, uid, gid, follow_symlinks=follow)
                break
            except OSError as error:
                if error.errno not in _REFUSED:
                    raise
        now = os.stat(where, follow_symlinks=follow)
        same_user, same_group = now.st_uid == status.st_uid, now.st_gid == status.st_gid
        # Setuid to another owner would grant rights that nobody meant to.
        for name, bit, same in (("setuid", 0o4000, same_user), ("setgid", 0o2000, same_group)):
            if mode & bit and not same and not stat.S_ISDIR(status.st_mode):
                mode &= ~bit
                rights.append(name)
        if stat.S_ISLNK(status.st_mode):
            rights += self._restore_xattrs(where, follow)
        else:
            _drop_inherited_acls(where, follow)
            # An unprivileged owner needs write permission to set user.* attributes.
            os.chmod(where, mode | stat.S_IWUSR if self.xattrs else mode)
            if self.xattrs:
                rights += self._restore_xattrs(where, follow)
                os.chmod(where, mode)
        accessed, modified = times(status, epoch)
        if changed is not None and not isinstance(target, str):
            taken = [each.st_mtime_ns for each in _lookalikes(target, status, changed, modified)]
            modified = telling_time(modified, taken, epoch)
        os.utime(where, ns=(accessed, modified), follow_symlinks=follow)
        return Lost(not (same_user and same_group), tuple(rights))

    def _restore_xattrs(self, where: str | int, follow: bool) -> Iterator[str]:
        # An ACL sets the mode as well, and so goes last.
        for name in sorted(self.xattrs, key=lambda name: name in _ACLS):
            try:
                os.setxattr(where, name, self.xattrs[name], follow_symlinks=follow)
            except OSError as error:
                if error.errno not in _REFUSED:
                    raise
                if name not in _OF_THE_HOST:
                    yield printable(name)


def times(status: os.stat_result, epoch: int | None) -> tuple[int, int]:
    """Access and modification time in nanoseconds, no later than `epoch`."""
    if epoch is None:
        return status.st_atime_ns, status.st_mtime_ns
    return min(status.st_atime_ns, epoch * 10**9), min(status.st_mtime_ns, epoch * 10**9)


def _lookalikes(
    new: BinaryIO, original: os.stat_result, path: str, time: int
) -> Iterator[os.stat_result]:
    """Those of the original, and of an earlier output at `path`, that have the new file's size."""
    size = os.fstat(new.fileno()).st_size
    if original.st_size == size:
        yield original
    with suppress(OSError):
        earlier = os.lstat(path)
        is_near = earlier.st_size == size and abs(earlier.st_mtime_ns - time) < 2 * TICK
        if is_near and stat.S_ISREG(earlier.st_mode) and not os.path.samestat(earlier, original):
            with open(path, "rb") as file:
                ours = (os.pread(new.fileno(), _CHUNK, at) for at in range(0, size, _CHUNK))
                if any(chunk != file.read(_CHUNK) for chunk in ours):
                    yield earlier


def _drop_inherited_acls(where: str | int, follow: bool) -> None:
    """A new file takes its directory's default ACL, which the old one need not have had."""
    if hasattr(os, "listxattr"):
        with suppress(OSError):
            for name in os.listxattr(where, follow_symlinks=follow):
                if name in _ACLS:
                    os.removexattr(where, name, follow_symlinks=follow)
