"""What the user can choose about a rewrite."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class Mode(StrEnum):
    """How a request reaches the kernel's key."""

    SVC = "svc"
    RCSC = "rcsc"
    CACHED = "cached"
    PACPL = "pacpl"


class Scope(StrEnum):
    """Which functions are protected, from the widest choice to the narrowest."""

    ALL = "all"
    STRONG = "strong"
    ARRAY = "array"
    CHAR = "char"


class OnStockKernel(StrEnum):
    """What a hardened program does where the kernel has no KPAC."""

    EXIT = "exit"
    RUN = "run"


@dataclass(frozen=True)
class Options:
    """The settings of one rewrite."""

    mode: Mode = Mode.CACHED
    race_free: bool = False
    """Keep the unsigned address out of the stack: use no call form. Cached mode seldom does."""
    scope: Scope = Scope.ALL
    protect: tuple[str, ...] = ()
    """Globs of function names to protect whatever the scope."""
    unprotect: tuple[str, ...] = ()
    """Globs of function names to leave out. ``protect`` wins where both match."""
    debug_dirs: tuple[str, ...] = ()
    """Separate debug files, or directories that hold them."""
    add_signing: bool = False
    """Also protect the functions that save their return address and never sign it."""
    on_stock_kernel: OnStockKernel = OnStockKernel.EXIT
    """RUN leaves signing to the CPU on such a kernel, and on any CPU that has PAC."""
    bind_syscalls: bool = False
    """Bind each system call to its number, and check that it was made."""
    strict_syscalls: bool = False
    """A program then refuses every system call that is not bound. Needs ``bind_syscalls``."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "mode", Mode(self.mode))
        object.__setattr__(self, "scope", Scope(self.scope))
        object.__setattr__(self, "on_stock_kernel", OnStockKernel(self.on_stock_kernel))
        if self.strict_syscalls and (self.runs_anywhere or not self.bind_syscalls):
            raise ValueError("--strict-syscalls needs --bind-syscalls and --on-stock-kernel exit")

    @property
    def runs_anywhere(self) -> bool:
        return self.on_stock_kernel is OnStockKernel.RUN

    @property
    def kernel_option(self) -> str | None:
        """The one without which the hardened programs do not start, if any."""
        if self.runs_anywhere:
            return None
        return "CONFIG_KPAC_SYSCALLS" if self.bind_syscalls else "CONFIG_KPAC"
