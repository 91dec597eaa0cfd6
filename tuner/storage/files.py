"""File operations inside an experiment directory, which may be untrusted: no symbolic link is followed out.

Writes use `os.open` instead of `open`, because a forked trial pays for every memory page that it touches.
"""

import errno
import os
from typing import BinaryIO

from tuner.errors import TuneError

CREATE_FLAGS = os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK  # O_NONBLOCK: opening a FIFO must not hang.


def is_inside(directory: str, path: str) -> bool:
    """Return whether `path` is below `directory` after resolving symbolic links."""
    return os.path.realpath(path).startswith(os.path.join(os.path.realpath(directory), ""))


def open_inside(directory: str, path: str) -> BinaryIO:
    """Open `path` for reading. Raises TuneError unless it is a regular file below `directory`."""
    if not is_inside(directory, path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise TuneError(
            f"{path} is not a regular file inside {directory}. If it is a symbolic link that you trust, "
            "copy the directory with `cp -rL`."
        )
    return open(path, "rb")


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data`, continuing after short writes."""
    while data:
        data = data[os.write(descriptor, data) :]


def write_file(path: str, data: bytes, mode: int = os.O_TRUNC, permissions: int = 0o666) -> None:
    """Write `data` to `path`. `mode` is `os.O_TRUNC`, `os.O_APPEND` or `os.O_EXCL`."""
    descriptor = os.open(path, os.O_WRONLY | mode | CREATE_FLAGS, permissions)
    try:
        write_all(descriptor, data)
    finally:
        os.close(descriptor)


def replace_file(path: str, data: bytes, permissions: int = 0o666) -> None:
    """Replace `path` atomically: a failure or a kill leaves the previous file unchanged."""
    partial_path = f"{path}.partial"
    remove_file(partial_path)  # A leftover would keep its own permissions.
    try:
        write_file(partial_path, data, permissions=permissions)
        os.replace(partial_path, path)
    except BaseException:
        remove_file(partial_path)
        raise


def remove_file(path: str) -> None:
    """Delete `path` if it exists."""
    try:  # noqa: SIM105
        os.unlink(path)
    except FileNotFoundError:
        pass


def sync_descriptor(descriptor: int) -> None:
    """Wait until a file's content is on the disk."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems have no fsync.
            raise


def sync_tree(root: str) -> None:
    """Wait until the files below `root`, and its own directory entry, are on the disk."""
    paths = [f"{directory}/{name}" for directory, _, names in os.walk(root) for name in (*names, ".")]
    for path in [*paths, os.path.dirname(root)]:
        if os.path.isfile(path) or os.path.isdir(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                sync_descriptor(descriptor)
            finally:
                os.close(descriptor)


def make_directory(path: str) -> None:
    """Create `path` and its parents, with one system call in the usual case."""
    try:
        os.mkdir(path)
    except FileExistsError:
        pass
    except FileNotFoundError:
        os.makedirs(path, exist_ok=True)
