"""UBIFS images, as mkfs.ubifs makes them.

    nodes.py         the superblock, the master node and what all nodes have in common
    compression.py   a file's blocks
    image.py         listing the files, and replacing some
    layout.py        laying nodes out in erase blocks, and the index over them
    space.py         the table of each erase block's free space

mtd-utils has nothing that reads an image. And mkfs.ubifs takes a real directory, whose inode
numbers and change times it cannot be told, and draws a new UUID. So the nodes are copied here, and
laid out again as mkfs.ubifs would. If no file changes, the same bytes come out.
"""

from .image import Ubifs
from .nodes import is_one

__all__ = ["Ubifs", "is_one"]
