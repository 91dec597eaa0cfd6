"""File descriptors: polling, in-memory files and Unix sockets."""

import os
import select
import socket
from array import array

from runtime.system.linux.c_library import load_libc
from runtime.system.ownership import check_owner

MAX_OPEN_FILES = 65_536  # The soft RLIMIT_NOFILE that the node requests.
Poller = select.epoll
_MFD_CLOEXEC = 1


def create_anonymous_file(name: str) -> int:
    """Return the descriptor of a file that has no path, and so is freed with its last reference."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    # Python builds that target an old glibc, such as conda's, lack the wrapper.
    import ctypes

    if (fd := int(load_libc().memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def append_file_range(source_fd: int, offset: int, max_bytes: int, target_fd: int) -> int:
    """Append up to `max_bytes` from `offset` of the source to the target, and return the number copied."""
    return os.sendfile(target_fd, source_fd, offset, max_bytes)


def connect_socket(sock: socket.socket, path: str) -> None:
    """Connect to a Unix socket of this user. `path` may exceed the 107 bytes that an address can hold."""
    directory_fd = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        check_owner(directory_fd, path)
        sock.connect(f"/proc/self/fd/{directory_fd}/{os.path.basename(path)}")
    finally:
        os.close(directory_fd)


def send_fds(sock: socket.socket, data: bytes | memoryview, fds: array[int]) -> int:
    """Send `data` with the descriptors `fds`, and return the number of bytes sent."""
    return sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)])


def make_send_atomic[Transmit](transmit: Transmit) -> Transmit:
    """Make `transmit` send a packet of up to 30 kB on a blocking socket entirely or not at all.

    Linux does that by itself.
    """
    return transmit
