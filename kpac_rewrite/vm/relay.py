"""The host's end of the guest's port: streams and signals in, streams and the result out.

A frame is its kind and its size, each a little-endian 32-bit number, and then its body. Nothing
here blocks, so the time limit holds even when nobody reads the output.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import socket
import stat
import struct
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum

from kpac_rewrite.errors import KpacError
from kpac_rewrite.vm.deaths import Death

_GRACE_SECONDS = 5.0  # For a guest to report after its command was killed.
_CHUNK = 32768  # As in init/main.c.
_HEADER = struct.Struct("<II")
_DEATH = struct.Struct("<I16s16s")  # As in init/init.h.
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Frame(IntEnum):
    INPUT = 0
    OUTPUT = 1
    ERROR = 2
    READY = 3  # The command has started, or has taken the last input.
    SIGNAL = 4
    CLOSE = 5
    RESIZE = 6
    COUNTER = 7
    LOG = 8
    EXIT = 9
    PROBLEM = 10  # With the boot of an image.
    DEATH = 11  # Of one of its processes.


@dataclass(frozen=True)
class Streams:
    """The file descriptors that stand for the command's."""

    stdin: int = 0
    stdout: int = 1
    stderr: int = 2

    @property
    def interactive(self) -> bool:
        """Whether a user sits at a terminal, with this process in its foreground."""
        try:
            return os.isatty(self.stdout) and os.tcgetpgrp(self.stdin) == os.getpgrp()
        except OSError:
            return False

    @property
    def merged(self) -> bool:
        return os.path.sameopenfile(self.stdout, self.stderr)


class Relay:
    def __init__(
        self, port: socket.socket, streams: Streams, boot_seconds: float, timeout: float | None
    ) -> None:
        self.started = False
        self.timed_out = False
        self.interrupted: int | None = None
        """The signal that made the host give up on the guest."""
        self.status: int | None = None
        self.taint = 0
        self.log = ""
        self.counters: dict[str, int] = {}
        self.problem = ""
        self.deaths: list[Death] = []

        self._port = port
        self._connected = True
        self._streams = streams
        self._timeout = timeout
        self._deadline: float | None = time.monotonic() + boot_seconds
        self._received = bytearray()
        self._outputs = {Frame.OUTPUT: streams.stdout, Frame.ERROR: streams.stderr}
        self._unwritten: deque[tuple[Frame, bytes]] = deque()
        self._wants_input = False
        self._signals: deque[int] = deque()
        self._last_signal = (0, 0.0)

    def run(self, interactive: bool, forward_signals: bool) -> None:
        """Relay until the guest has reported, is lost or is given up."""
        with ExitStack() as stack:
            wakeup = stack.enter_context(self._catching_signals()) if forward_signals else None
            if interactive:
                stack.enter_context(_raw_mode(self._streams.stdin))
            while (self.status is None or self._unwritten) and self._step(wakeup):
                pass

    def _step(self, wakeup: int | None) -> bool:
        handlers: dict[int, Callable[[], object]] = {}
        poller = select.poll()

        def watch(fd: int, event: int, handler: Callable[[], object]) -> None:
            poller.register(fd, event)
            handlers[fd] = handler

        if self._unwritten:  # Not reading the port meanwhile holds the guest back.
            watch(self._outputs[self._unwritten[0][0]], select.POLLOUT, self._write_output)
        else:
            watch(self._port.fileno(), select.POLLIN, self._receive)
        if self._wants_input:
            watch(self._streams.stdin, select.POLLIN, self._read_input)
        if wakeup is not None:
            watch(wakeup, select.POLLIN, lambda: os.read(wakeup, 64))

        wait = 3600.0 if self._deadline is None else self._deadline - time.monotonic()
        for fd, _ in poller.poll(1000 * min(max(wait, 0), 3600)):
            handlers[fd]()
        while self._signals:
            self._forward(self._signals.popleft())
        if self._deadline is not None and time.monotonic() >= self._deadline:
            gives_up, self.timed_out = self.timed_out or not self.started, True
            if gives_up:
                return False
            self._deadline = time.monotonic() + _GRACE_SECONDS
            self._send(Frame.SIGNAL, struct.pack("<I", signal.SIGKILL))
        return self._connected and self.interrupted is None

    def _send(self, kind: Frame, body: bytes) -> None:
        with suppress(ConnectionError):  # The next read notices.
            self._port.sendall(_HEADER.pack(kind, len(body)) + body, socket.MSG_NOSIGNAL)

    def _read_input(self) -> None:
        try:
            data = os.read(self._streams.stdin, _CHUNK)
        except BlockingIOError:
            return
        except OSError:  # Such as a terminal that this background job may not read.
            data = b""
        self._wants_input = False
        if data:
            self._send(Frame.INPUT, data)
        else:
            self._send(Frame.CLOSE, struct.pack("<I", Frame.INPUT))

    def _write_output(self) -> None:
        kind, data = self._unwritten.popleft()
        fd = self._outputs[kind]
        # A pipe that polls as writable promises room for PIPE_BUF bytes only.
        size = len(data) if stat.S_ISREG(os.fstat(fd).st_mode) else select.PIPE_BUF
        try:
            data = data[os.write(fd, data[:size]) :]
        except BlockingIOError:
            pass
        except ConnectionError:  # The reader has left: let the command have its SIGPIPE.
            self._send(Frame.CLOSE, struct.pack("<I", kind))
            return
        except OSError as error:
            raise KpacError(
                f"cannot write the command's output ({error.strerror})", "send it elsewhere"
            ) from error
        if data:
            self._unwritten.appendleft((kind, data))

    def _receive(self) -> None:
        try:
            data = self._port.recv(1 << 18)
        except ConnectionError:
            data = b""
        self._connected = bool(data)
        self._received += data
        while len(self._received) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(self._received)
            end = _HEADER.size + size
            if len(self._received) < end:
                break
            self._handle(kind, bytes(self._received[_HEADER.size : end]))
            del self._received[:end]

    def _handle(self, kind: int, body: bytes) -> None:
        match kind:
            case Frame.OUTPUT | Frame.ERROR:
                self._unwritten.append((Frame(kind), body))
            case Frame.READY:
                if not self.started:
                    self._deadline = time.monotonic() + self._timeout if self._timeout else None
                self.started = self._wants_input = True
            case Frame.COUNTER:
                name, value = body.decode().split()
                self.counters[name] = int(value)
            case Frame.LOG:
                self.log = body.decode(errors="replace")
            case Frame.PROBLEM:
                self.problem = body.decode(errors="replace").strip()
            case Frame.DEATH:
                status, *names = _DEATH.unpack(body)
                texts = (name.partition(b"\0")[0].decode(errors="replace") for name in names)
                self.deaths.append(Death(status, *texts))
            case Frame.EXIT:
                self.status, self.taint = struct.unpack("<II", body)
                self._wants_input = False
                self._deadline = self._deadline if self.timed_out else None

    def _forward(self, number: int) -> None:
        if number == signal.SIGWINCH:
            with suppress(OSError):
                window = fcntl.ioctl(self._streams.stdout, termios.TIOCGWINSZ, bytes(8))
                if self.started:
                    self._send(Frame.RESIZE, window)
            return
        # A signal that is sent again ends even a guest that hangs. timeout(1) sends each of
        # its signals twice in a row, which does not count.
        previous, when = self._last_signal
        if not self.started or (number == previous and time.monotonic() - when > 0.1):
            self.interrupted = number
        elif number != previous:
            self._last_signal = (number, time.monotonic())
            self._send(Frame.SIGNAL, struct.pack("<I", number))

    @contextmanager
    def _catching_signals(self) -> Iterator[int]:
        with ExitStack() as stack:
            reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            stack.callback(os.close, reader)
            stack.callback(os.close, writer)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            for number in (*_FORWARDED, signal.SIGWINCH):
                if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    old = signal.signal(number, lambda caught, _: self._signals.append(caught))
                    stack.callback(signal.signal, number, old)
            # In the background, get an error from the terminal rather than be stopped by it.
            stack.callback(
                signal.signal, signal.SIGTTIN, signal.signal(signal.SIGTTIN, signal.SIG_IGN)
            )
            yield reader


@contextmanager
def _raw_mode(fd: int) -> Iterator[None]:
    """Leave echo, line editing and ^C to the guest's terminal."""
    saved = termios.tcgetattr(fd)
    tty.setraw(fd, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It may have hung up.
            termios.tcsetattr(fd, termios.TCSADRAIN, saved)
