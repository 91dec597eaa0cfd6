"""File descriptors: polling, unlinked files, and Unix sockets with buffers of only 8 kB."""

import _signal  # type: ignore[import-not-found]
import errno
import os
import select
import selectors
import signal
import socket
import tempfile
from array import array
from collections.abc import Callable
from typing import Any

from runtime.system.ownership import check_owner

_Transmit = Callable[[socket.socket, Any], int]

MAX_OPEN_FILES = 10_240  # macOS reports an unlimited hard limit, but may refuse more than its OPEN_MAX.
_MAX_SOCKET_PATH_LENGTH = 103
_COPY_SIZE = 1 << 20
_SIGNALS = tuple(map(int, signal.valid_signals()))


class Poller:
    """The interface of `select.epoll`, on the default selector, which is kqueue on macOS."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.unregister = self._selector.unregister

    def register(self, fd: int, mask: int) -> None:
        """Start polling `fd`."""
        self._selector.register(fd, _to_selector_events(mask))

    def modify(self, fd: int, mask: int) -> None:
        """Change the events for which `fd` is polled."""
        self._selector.modify(fd, _to_selector_events(mask))

    def poll(self, timeout: float, max_events: int) -> list[tuple[int, int]]:
        """Wait up to `timeout` seconds, and return each ready descriptor with its event mask."""
        return [(key.fd, _to_poll_mask(events)) for key, events in self._selector.select(timeout)]


def _to_selector_events(mask: int) -> int:
    return selectors.EVENT_READ | (selectors.EVENT_WRITE if mask & select.POLLOUT else 0)


def _to_poll_mask(events: int) -> int:
    readable, writable = events & selectors.EVENT_READ, events & selectors.EVENT_WRITE
    return (select.POLLIN if readable else 0) | (select.POLLOUT if writable else 0)


def create_anonymous_file(name: str) -> int:
    """Return the descriptor of an unlinked file in TMPDIR."""
    with tempfile.TemporaryFile(buffering=0, prefix=name) as file:
        return os.dup(file.fileno())


def append_file_range(source_fd: int, offset: int, max_bytes: int, target_fd: int) -> int:
    """Copy through a buffer, because macOS's sendfile writes only to sockets."""
    return os.write(target_fd, os.pread(source_fd, min(max_bytes, _COPY_SIZE), offset))


def connect_socket(sock: socket.socket, path: str) -> None:
    """Connect to a Unix socket of this user, through a symbolic link if `path` is too long."""
    check_owner(os.path.dirname(path), path)
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_LENGTH:
        sock.connect(path)
        return
    with tempfile.TemporaryDirectory(prefix="nestune-", dir="/tmp") as directory:
        os.symlink(path, f"{directory}/link")
        sock.connect(f"{directory}/link")


def send_fds(sock: socket.socket, data: bytes | memoryview, fds: array[int]) -> int:
    """Send `data` with `fds`. If they do not fit in the buffer, macOS fails even on a blocking socket."""
    while True:
        try:
            return sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)])
        except OSError as error:
            if error.errno != errno.EMSGSIZE:
                raise
        if not sock.getblocking():
            raise BlockingIOError
        poller = select.poll()
        poller.register(sock, select.POLLOUT)
        poller.poll()


def make_send_atomic(transmit: _Transmit) -> _Transmit:
    """Block signals during `transmit`: one would interrupt the send, and its handler might raise."""

    def transmit_atomically(sock: socket.socket, packet: Any) -> int:
        # Not signal.pthread_sigmask: it is Python code, in which a handler could raise before the mask is restored.
        previous_mask = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
        set_mask = signal.SIG_SETMASK
        try:
            _signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            if (sent_bytes := transmit(sock, packet)) < len(packet.data):
                sock.sendall(packet.data[sent_bytes:])
            return len(packet.data)
        except OSError as error:
            if error.errno == errno.ENOTCONN:  # The peer is closing the connection.
                raise BrokenPipeError(*error.args) from None
            raise
        finally:
            _signal.pthread_sigmask(set_mask, previous_mask)

    return transmit_atomically
