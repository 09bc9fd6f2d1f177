"""The release. Hardened files, packages and reports carry it."""

__version__ = "0.2.0"


def is_older(release: str) -> bool:
    def numbers(version: str) -> list[int]:
        return [
            int(part) if part.isascii() and part.isdigit() else 0 for part in version.split(".")
        ]

    return numbers(release) < numbers(__version__)
