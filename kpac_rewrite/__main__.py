"""The program's entry, also as ``python -m kpac_rewrite``. It takes Ctrl-C from the start."""

import signal
import sys
from types import FrameType


def main() -> None:
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # It may be ignored.
            signal.signal(signal.SIGINT, _interrupt)
        from .cli import main as command

        command(prog_name="kpac-rewrite")
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        from .cli import interrupted

        interrupted()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # All is done, and the status is decided.


def _interrupt(_: int, frame: FrameType | None) -> None:
    """An import would drop the exception, or turn it into an ImportError, so wait for its end."""
    importer = None
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            importer = frame.f_back
        frame = frame.f_back
    if importer is None:
        raise KeyboardInterrupt
    importer.f_trace = _raise_interrupt  # At its next line. No other frame is traced.
    sys.settrace(lambda *_: None)


def _raise_interrupt(*_: object) -> None:
    raise KeyboardInterrupt


if __name__ == "__main__":
    main()
