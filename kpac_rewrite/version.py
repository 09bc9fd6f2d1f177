"""The release. Hardened files, packages and reports carry it."""

__version__ = "0.2.0"
