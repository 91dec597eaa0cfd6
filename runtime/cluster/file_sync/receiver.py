"""Writes a received entry list: only inside its directory, atomically, and without destroying unseen data."""

import errno
import filecmp
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from pathlib import PurePath

from runtime.cluster.file_sync.stream import (
    Entry,
    FileEntry,
    LinkEntry,
    Stamp,
    StampPair,
    Stream,
    UnreadableEntry,
)
from runtime.cluster.file_sync.tree import delete_paths, get_stamp, make_temporary_path

_MAX_LISTED_PATHS = 10
_commit_lock = threading.Lock()
_received_links: set[str] = set()  # Every link that this process has created for another machine.


class TreeReceiver:
    """Receives entries below `top`. Each file and each new directory is staged until the list is complete.

    With `expected_stamps`, an existing file that has another stamp contains data that the sender has never
    seen, and is renamed instead of being replaced.
    """

    def __init__(self, root: str, top: str, expected_stamps: dict[str, Stamp] | None = None) -> None:
        self.written: dict[str, StampPair] = {}
        self.errors: dict[str, OSError] = {}
        self.backup_paths: dict[str, str] = {}
        self._root, self._top, self._expected_stamps = root, top, expected_stamps
        self._staging_paths: dict[str, str] = {}  # By commit unit: a file, or an outermost new directory.
        self._staged_links: set[str] = set()

    def receive_entries(self, stream: Stream) -> None:
        """Receive and commit one entry list. A unit with an entry that fails is not committed."""
        stamps_by_unit: dict[str, dict[str, StampPair]] = {}
        failed_units = set()
        try:
            while entry := stream.receive():
                chunks = iter(stream.receive, b"") if isinstance(entry, FileEntry) else iter(())
                unit = self._get_commit_unit(entry.path)
                try:
                    self._check_inside_top(entry.path)
                    stamp = self._write_entry(unit, entry, chunks)
                    stamps_by_unit.setdefault(unit, {})[entry.path] = StampPair(entry.stamp, stamp)
                except ConnectionError:
                    raise
                except OSError as error:
                    self.errors[entry.path] = error
                    failed_units.add(unit)
                    for _ in chunks:
                        pass
            for unit, stamps in stamps_by_unit.items():
                try:
                    if unit not in failed_units:
                        with _commit_lock:
                            self._commit_staged_path(self._staging_paths.get(unit), unit)
                        self.written |= stamps
                except OSError as error:
                    self.errors[unit] = error
        finally:
            for staging_path in self._staging_paths.values():
                delete_paths("", [staging_path])
                shutil.rmtree(staging_path, ignore_errors=True)

    def _check_inside_top(self, path: str) -> None:
        """Only a link that the user has created on this machine may lead an entry out of `top`."""
        parents = set(map(str, PurePath(path).parents))
        is_inside = (
            path == os.path.normpath(path)
            and self._top in (path, *parents)
            and not parents & self._staged_links
        )
        if (
            is_inside
            and path != self._top
            and any(self._root + parent in _received_links for parent in parents)
        ):
            real_parent = PurePath(os.path.realpath(self._root + os.path.dirname(path)))
            is_inside = real_parent.is_relative_to(os.path.realpath(self._root + self._top))
        if not is_inside:
            raise PermissionError(errno.EACCES, f"Not inside {self._top}")

    def _get_commit_unit(self, path: str) -> str:
        """Return the outermost new directory that contains `path`, or else `path`."""
        while len(parent := os.path.dirname(path)) > len(self._top) and not os.path.isdir(
            self._root + parent
        ):
            path = parent
        return path

    def _write_entry(self, unit: str, entry: Entry, chunks: Iterator[bytes]) -> Stamp:
        destination, is_directory = self._root + entry.path, type(entry) is Entry
        if isinstance(entry, UnreadableEntry):
            raise entry.error
        if isinstance(entry, FileEntry) and entry.offset:
            with open(os.open(destination, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
                file.seek(entry.offset)
                file.writelines(chunks)
            return get_stamp(os.lstat(destination))
        if not is_directory or not (entry.path == self._top or os.path.isdir(destination)):
            staging_path = make_temporary_path(self._root + os.path.dirname(unit))
            destination = self._staging_paths.setdefault(unit, staging_path) + entry.path.removeprefix(unit)
        os.makedirs(destination if is_directory else os.path.dirname(destination), exist_ok=True)
        if isinstance(entry, LinkEntry):
            self._staged_links.add(entry.path)
            _received_links.add(self._root + entry.path)
            is_internal = entry.target.startswith(f"{self._top}/")
            os.symlink(self._root + entry.target if is_internal else entry.target, destination)
        elif isinstance(entry, FileEntry):
            try:
                with open(
                    os.open(destination, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry.mode & 0o777), "wb"
                ) as file:
                    file.writelines(chunks)
            except OSError:
                delete_paths("", [destination])  # At once, to leave disk space for the other entries.
                raise
        return None if is_directory else get_stamp(os.lstat(destination))

    def _commit_staged_path(self, staging_path: str | None, path: str) -> None:
        if staging_path is None:
            return
        destination = self._root + path
        # The directory may have been created since its entries were staged.
        if stat.S_ISDIR(os.lstat(staging_path).st_mode) and os.path.lexists(destination):
            os.makedirs(destination, exist_ok=True)
            for name in os.listdir(staging_path):
                self._commit_staged_path(f"{staging_path}/{name}", f"{path}/{name}")
            return
        if self._would_destroy_data(staging_path, path):
            os.rename(destination, backup_path := f"{destination}.replaced-{os.urandom(4).hex()}")
            self.backup_paths[path] = backup_path
        os.replace(staging_path, destination)

    def _would_destroy_data(self, staging_path: str, path: str) -> bool:
        if self._expected_stamps is None or not os.path.lexists(destination := self._root + path):
            return False
        status = os.lstat(destination)
        if not (stat.S_ISREG(status.st_mode) and status.st_size) or get_stamp(
            status
        ) == self._expected_stamps.get(path):
            return False
        return os.path.islink(staging_path) or not filecmp.cmp(staging_path, destination, shallow=False)


def raise_copy_errors(errors: dict[str, OSError], direction: str) -> None:
    """Raise one OSError that names the failed paths, if there are any. `direction` is "to" or "from"."""
    if errors:
        first_error = next(iter(errors.values()))
        paths = ", ".join(list(errors)[:_MAX_LISTED_PATHS])
        if len(errors) > _MAX_LISTED_PATHS:
            paths += f" and {len(errors) - _MAX_LISTED_PATHS} more"
        raise OSError(
            first_error.errno,
            f"{first_error.strerror}: {paths} could not be copied {direction} the driver's machine",
        )
