"""EROFS images, through erofs-utils.

    metadata.py   the superblock and the inodes, which no tool of erofs-utils lists in full
    image.py      listing the files, and making the image anew
    staging.py    the program that lays the tree out for mkfs.erofs

fsck.erofs gives the files' contents. mkfs.erofs takes a real directory before version 1.7, so that
is made under fakeroot. The metadata of the result is then held against that of the original.
"""

from .image import Erofs
from .metadata import size_of

__all__ = ["Erofs", "size_of"]
