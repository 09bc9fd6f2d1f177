"""Return-address protection for AArch64 CPUs without pointer authentication."""

from .version import __version__ as __version__

TYPE_CHECKING = False  # Until this module has loaded, Ctrl-C gives a traceback. `typing` is slow.
if TYPE_CHECKING:
    from .api import (
        Hardened,
        Restoration,
        Restored,
        harden,
        harden_file,
        inspect,
        restore,
        restore_file,
    )
    from .coverage import Coverage, Form, Kind, Notice, Reason
    from .errors import KpacError, MalformedError, UnsupportedError
    from .options import Mode, OnStockKernel, Options, Scope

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
    "Restoration",
    "Restored",
    "Scope",
    "UnsupportedError",
    "harden",
    "harden_file",
    "inspect",
    "restore",
    "restore_file",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Most of the API needs NumPy, which commands such as `run` should not wait for."""
        from importlib import import_module

        if name in __all__:
            for each in (".errors", ".options", ".coverage", ".api"):
                if hasattr(module := import_module(each, __name__), name):
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
