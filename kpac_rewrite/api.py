"""The Python API: harden one ELF file, or report on it."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from . import outputs
from .analysis.binary import Binary
from .analysis.facts import outline
from .arrays import Buffer
from .coverage import Coverage
from .elf.image import Image, read_whole
from .errors import KpacError
from .options import Mode, Options, Scope
from .rewriter.edits import Edits
from .rewriter.record import Record, read_record
from .rewriter.rewrite import rewrite
from .rewriter.summary import summarise
from .rewriter.undo import original_code
from .timing import timed

_DEFAULTS = Options()
_TAIL_SIZE = 16384


class Hardened(NamedTuple):
    data: Buffer
    """The input itself, if it has no sites or is hardened already."""
    coverage: Coverage


def harden(
    data: Buffer, options: Options = _DEFAULTS, *, path: str | None = None, detail: bool = False
) -> Hardened:
    """Harden an ELF image in memory, or raise KpacError.

    ``path`` names the file in errors and helps to find its debug file. ``detail`` adds function
    names, source lines and code excerpts to the coverage.
    """
    with _naming(path):
        coverage, edits = _examine(data, options, path, detail, must_match=True)
        with timed("write"):
            return Hardened(edits.write() if edits else data, coverage)


def inspect(
    data: Buffer, options: Options = _DEFAULTS, *, path: str | None = None, detail: bool = False
) -> Coverage:
    """What ``harden`` would do to an original, or what was done to a hardened file."""
    with _naming(path):
        return _examine(data, options, path, detail, must_match=False)[0]


def harden_file(
    source: str | os.PathLike[str], target: str | os.PathLike[str], options: Options = _DEFAULTS
) -> Coverage:
    """Harden a file. The target, which may be the source, appears whole and with its mode."""
    source, target = os.fspath(source), os.fspath(target)
    with _naming(target), outputs.file_lock(target):
        plan = outputs.Plan()
        for each in debug_files(source, [target], options):
            plan.reads("debug file", each)
        plan.rewrites(source, os.path.abspath(target))
        data, status = read_file(source)
        result, read = harden(data, options, path=source), outputs.Stamp.of(status)
        with outputs.rewriting(source, target, read, size=len(result.data)) as output:
            output.write(result.data)
            output.flush()  # A write would drop the setuid bit again.
            if not outputs.is_special(target):
                os.fchmod(output.fileno(), stat.S_IMODE(status.st_mode))
    return result.coverage


def debug_files(source: str, targets: Iterable[str], options: Options) -> Iterator[str]:
    """The debug files that are named, and the one that is found if a target could be that."""
    yield from filter(os.path.isfile, options.debug_dirs)
    if any(map(_has_dwarf, targets)) and os.path.isfile(source) and not _has_dwarf(source):
        from .scope.debugfile import find

        with suppress(KpacError):  # Reading it again will say what is wrong.
            if found := find(Image(read_file(source)[0]), source, options.debug_dirs):
                yield str(found.path)


def _has_dwarf(path: str) -> bool:
    """Going by the names of the sections, which linkers put near the end."""
    if outputs.is_special(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(4)
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_SIZE))
        return head == b"\x7fELF" and b"debug_info\0" in file.read()
    return False


def read_file(path: str) -> tuple[Buffer, os.stat_result]:
    """The contents, and the status from before they were read."""
    with _naming(path), open(path, "rb") as stream:
        status = os.fstat(stream.fileno())
        return read_whole(stream), status


def _examine(
    data: Buffer, options: Options, path: str | None, detail: bool, must_match: bool
) -> tuple[Coverage, Edits | None]:
    """The analysis is let go on return, before an output as large as the input is written."""
    image, edits = Image(data), None
    size = len(image.data)
    if stored := read_record(image):
        record, segment = stored
        code, words = original_code(image, record, segment)
        binary = Binary(image, code)
        if must_match:
            _check_as_strong(record, options, binary.is_program)
        known = outline(binary)
    else:
        binary, known, record, edits = rewrite(image, options, path)
        size, words = (edits.size, edits.words) if edits else (size, [])
    with timed("summarise"):
        coverage = summarise(record, binary, known, size, bool(stored), words if detail else None)
    if detail:
        from .symbolise import symbolise

        coverage = symbolise(coverage, binary, options, path)
    if options.protect or options.unprotect:
        from .scope.named import matched_globs

        coverage = replace(coverage, matched_globs=matched_globs(image, options, path))
    return coverage, edits


def _check_as_strong(record: Record, options: Options, is_program: bool) -> None:
    """A hardened file is never rewritten, so refuse it if it is not what was asked for."""
    scopes = list(Scope)
    if record.mode != options.mode:
        how = f"in {record.mode} mode, not {options.mode}"
    elif record.on_stock_kernel != options.on_stock_kernel:
        how = f"with --on-stock-kernel {record.on_stock_kernel}, not {options.on_stock_kernel}"
    elif options.race_free and not record.race_free and record.mode != Mode.SVC:
        how = "without --race-free"
    elif options.add_signing and not record.add_signing:
        how = "without --add-signing"
    elif options.bind_syscalls and record.syscalls is None:
        how = "without --bind-syscalls"
    elif options.strict_syscalls and is_program and not record.strict_syscalls:
        how = "without --strict-syscalls"
    elif scopes.index(record.scope) > scopes.index(options.scope):
        how = f"with scope {record.scope}, not {options.scope}"
    else:
        return
    raise KpacError(f"already hardened {how}", "harden the original file instead")


@contextmanager
def _naming(path: str | None) -> Iterator[None]:
    try:
        yield
    except KpacError as error:
        error.path = error.path or path
        raise
    except OSError as error:
        cause = error.strerror or str(error)
        raise KpacError(
            cause, "check the path, its permissions and the free space", path
        ) from error
