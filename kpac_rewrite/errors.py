"""The errors that reach a user. Each names a file, a cause and a remedy."""

from __future__ import annotations


class KpacError(Exception):
    """An input was refused, or reading or writing failed. The command line exits 3."""

    def __init__(self, cause: str, remedy: str, path: str | None = None) -> None:
        super().__init__(cause, remedy, path)
        self.cause = cause
        self.remedy = remedy
        self.path = path  # Layers that work on bytes leave this to their caller.

    def __str__(self) -> str:
        where = f"{self.path}: " if self.path is not None else ""
        return f"{where}{self.cause}; {self.remedy}"


class ClashError(KpacError):
    """An output cannot go where the user said, as over an input. The command line exits 2."""


class UnsupportedError(KpacError):
    """A sound file of a kind that is not rewritten. A batch leaves it alone and carries on."""


class DebugFileError(UnsupportedError):
    """A file that holds debug information and no code."""


class MalformedError(KpacError):
    """A truncated or inconsistent file."""

    def __init__(
        self, cause: str, remedy: str = "rebuild it or fetch it again", path: str | None = None
    ) -> None:
        super().__init__(cause, remedy, path)
