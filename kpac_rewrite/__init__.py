"""Return-address protection for AArch64 CPUs without pointer authentication."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import KpacError, MalformedError, UnsupportedError
from .options import Mode, OnStockKernel, Options, Scope

if TYPE_CHECKING:
    from .api import Hardened, harden, harden_file, inspect
    from .coverage import Coverage, Form, Kind, Notice, Reason

__version__ = "0.1.0"
__all__ = [
    "Coverage",
    "Form",
    "Hardened",
    "Kind",
    "KpacError",
    "MalformedError",
    "Mode",
    "Notice",
    "OnStockKernel",
    "Options",
    "Reason",
    "Scope",
    "UnsupportedError",
    "harden",
    "harden_file",
    "inspect",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The rest of the API needs NumPy, which commands such as `run` should not wait for."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = ".api" if name.lower().startswith(("harden", "inspect")) else ".coverage"
        return getattr(import_module(module, __name__), name)
