"""Scans, sends and deletes directory trees. Paths are the driver's, and `root` is prefixed to reach them."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

from runtime.cluster.file_sync.stream import (
    Entry,
    FileEntry,
    FileStamp,
    LinkEntry,
    Stamp,
    Stream,
    UnreadableEntry,
)
from runtime.protocol.replica_paths import get_driver_path

_CHUNK_BYTES = 1 << 20
_TEMPORARY_PREFIX = ".nestune-"


def scan_tree(root: str, top: str, skip: str = "") -> dict[str, Stamp]:
    """Return the stamps of `top` and all below it. A directory whose name matches `skip` appears empty."""
    stamps: dict[str, Stamp] = {}
    paths = [top]
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(root + path, follow_symlinks=path is top)
            if stat.S_ISDIR(status.st_mode):
                stamps[path] = None
                if not (skip and fnmatchcase(os.path.basename(path), skip)):
                    names = os.listdir(root + path)
                    paths += (
                        os.path.join(path, name) for name in names if not name.startswith(_TEMPORARY_PREFIX)
                    )
            elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                stamps[path] = get_stamp(status)
    return stamps


def send_entries(stream: Stream, root: str, stamps: dict[str, Stamp], offset: int = 0) -> None:
    """Send an entry list, deepest first, so that a file that lists others never arrives before them."""
    for path in sorted(stamps, key=lambda path: -path.count("/")):
        stamp = stamps[path]
        if stamp is None:
            stream.send(Entry(path))
            continue
        try:
            if os.path.islink(root + path):
                stream.send(LinkEntry(path, stamp, target=get_driver_path(os.readlink(root + path))))
                continue
            file = open(root + path, "rb")  # noqa: SIM115
        except FileNotFoundError:  # Its writer has removed it since the scan.
            continue
        except PermissionError as error:
            stream.send(UnreadableEntry(path, stamp, error=error))
            continue
        with file:
            stream.send(FileEntry(path, stamp, mode=os.fstat(file.fileno()).st_mode & 0o777, offset=offset))
            file.seek(offset)
            while chunk := file.read(_CHUNK_BYTES):
                stream.send(chunk)
            stream.send(b"")
    stream.send(None)


def delete_paths(root: str, paths: Iterable[str]) -> None:
    """Delete `paths`, except directories that contain something else."""
    for path in sorted(paths, reverse=True):
        with suppress(OSError):
            try:
                os.unlink(root + path)
            except IsADirectoryError:
                os.rmdir(root + path)


def get_stamp(status: os.stat_result) -> FileStamp:
    """Return the stamp of a file or link."""
    return FileStamp(status.st_size, status.st_mtime_ns, status.st_ino)


def make_temporary_path(directory: str) -> str:
    """Return a new path in `directory` that `scan_tree` ignores."""
    return os.path.join(directory, _TEMPORARY_PREFIX + os.urandom(8).hex())
