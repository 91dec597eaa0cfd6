"""The messages of one file operation, and the blocking stream that carries them."""

import pickle
import socket
from typing import Any, NamedTuple

from msgspec import Struct


class FileStamp(NamedTuple):
    """Changes whenever the file or link does."""

    size: int
    mtime_ns: int
    inode: int


type Stamp = FileStamp | None  # None for a directory.


class StampPair(NamedTuple):
    """An entry's stamps at the moment when it was the same on both machines."""

    sender: Stamp
    receiver: Stamp


# An entry list is any number of these headers, and then None.


class Entry(Struct):
    """The header of a directory, and the base of the other headers."""

    path: str  # On the driver's machine.
    stamp: Stamp = None


class FileEntry(Entry, kw_only=True):
    """Followed by the file's content from `offset`, in chunks of which the last is empty."""

    mode: int
    offset: int = 0


class LinkEntry(Entry, kw_only=True):
    """A symbolic link."""

    target: str


class UnreadableEntry(Entry, kw_only=True):
    """A file that the sender cannot open."""

    error: OSError


# Requests to the driver's node. Each is answered by one result, or by an OSError.


class CreateProbe(Struct):
    """Create a hidden file in or above `directory`, send its path, and delete it after the next message."""

    directory: str


class Reserve(Struct):
    """Create `path` as an empty file, unless it exists."""

    path: str


class Remove(Struct):
    """Delete `directory` recursively."""

    directory: str


class Push(Struct):
    """Followed by an entry list, and answered by `PushResult`."""

    path: str
    deleted_paths: list[str]
    known_directories: list[str]
    expected_stamps: dict[str, Stamp]  # What the driver's files were when the replica last saw them.


class PushResult(Struct):
    """What became of a push's entries, by path."""

    written: dict[str, StampPair]
    errors: dict[str, OSError]
    backup_paths: dict[str, str]
    removed_directories: list[str]  # The `known_directories` that the driver's machine no longer has.


class Pull(Struct):
    """Answered by an entry list, and then by the paths of `known_stamps` that no longer exist."""

    path: str
    only: str
    skip: str
    known_stamps: dict[str, Stamp]


class Stream:
    """Pickled messages on a blocking socket."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)  # A disk may be slow. If a machine is lost, its sockets are shut down.
        self._sock = sock
        self._reader = open(sock.fileno(), "rb", closefd=False)  # noqa: SIM115

    def send(self, message: object) -> None:
        """Send one message."""
        self._sock.sendall(pickle.dumps(message, 5))

    def receive(self) -> Any:
        """Return the next message, or raise it if it is an OSError."""
        try:
            message = pickle.load(self._reader)
        except EOFError, pickle.UnpicklingError:
            raise ConnectionError("The connection between this machine and the driver's has ended.") from None
        if isinstance(message, OSError):
            raise message
        return message
