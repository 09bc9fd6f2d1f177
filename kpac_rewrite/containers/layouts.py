"""The OCI layouts in a directory tree. Their files change together, so a scan sets them aside."""

from __future__ import annotations

import os
import stat
from collections import defaultdict

from .budget import Budget
from .formats.oci import DOCKER_MANIFEST, DOCKER_TAGS, INDEX, LAYOUT, Images
from .rules import Rules
from .scan import Node
from .views import NamedFile


class Layouts:
    def __init__(self, root: str, rules: Rules) -> None:
        self._root, self._rules = root, rules
        self.files: dict[str, dict[str, Node]] = {}
        """For each layout's directory, its files by their names below that."""
        self._symlinks: dict[str, list[str]] = defaultdict(list)

    def take(self, node: Node) -> bool:
        """Whether a node belongs to a layout. Each directory must come before its contents."""
        if stat.S_ISDIR(node.mode):
            directory = os.path.join(self._root, node.names[0])
            is_layout = all(os.path.isfile(os.path.join(directory, n)) for n in (LAYOUT, INDEX))
            if is_layout and not (node.names[0] and self._rules.excluded(node.names)):
                self.files[node.names[0]] = {}
            return False
        for name in node.names if self.files and stat.S_ISLNK(node.mode) else ():
            parts = name.split("/")
            for length in (1, 2, 3):
                if (directory := "/".join(parts[:-length])) in self.files:
                    self._symlinks[directory].append("/".join(parts[-length:]))
        taken = False
        for name in node.names if self.files and stat.S_ISREG(node.mode) else ():
            parts = name.split("/")
            length = 1 if parts[-1] in (INDEX, DOCKER_MANIFEST, DOCKER_TAGS) else 3
            directory = "/".join(parts[:-length])
            if directory in self.files and (length == 1 or parts[-3:-2] == ["blobs"]):
                self.files[directory]["/".join(parts[-length:])] = node
                taken = True
        return taken

    def open(self, directory: str, max_expanded: int | None) -> tuple[Images, Budget]:
        files = {
            name: NamedFile(os.path.join(self._root, directory, name), node.size)
            for name, node in self.files[directory].items()
        }
        budget = Budget(sum(file.size for file in files.values()), max_expanded)
        return Images(files, budget, symlinks=self._symlinks[directory]), budget
