"""One process's replica of the driver's directories, and the operations that synchronize the two."""

import os
import shutil
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from runtime.cluster.connector import Callback
from runtime.cluster.file_sync import tree
from runtime.cluster.file_sync.receiver import TreeReceiver, raise_copy_errors
from runtime.cluster.file_sync.stream import Pull, Push, PushResult, Remove, Reserve, Stamp, Stream

_MTIME_RESOLUTION = 0.012  # Seconds. A file that changes again within this time may keep its mtime.

type Operation = Callable[[Stream], Any]


class _SyncedStamps(NamedTuple):
    local: Stamp
    driver: Stamp


class Replica:
    """Private to one process, so that the files of a failed attempt cannot mix with the next one's."""

    def __init__(self, root: str, pushes_deletions: bool = True) -> None:
        self.root = root
        self.operations: deque[tuple[Operation, Callback]] = deque()  # Run one at a time, in a thread.
        self.backup_paths: dict[str, str] = {}  # Of driver files that a push has renamed, until reported.
        self._pushes_deletions = pushes_deletions
        self._synced: dict[str, _SyncedStamps] = {}  # By driver path, as of the entry's last transfer.

    def push(self, top: str, is_appended: bool, stream: Stream) -> None:
        """Apply the changes at and below `top` on the driver's machine."""
        if not (stamps := tree.scan_tree(self.root, top)):
            return  # Whatever has deleted the whole replica must not delete the original too.
        synced = self._synced if top == "/" else self._get_synced_below(top, is_file=stamps[top] is not None)
        changed = {
            path: stamp for path, stamp in stamps.items() if path not in synced or synced[path].local != stamp
        }
        if not is_appended:
            newest_mtime = max((stamp.mtime_ns for stamp in changed.values() if stamp), default=0) / 1e9
            time.sleep(min(_MTIME_RESOLUTION, max(0, newest_mtime + _MTIME_RESOLUTION - time.time())))
        # A file that has become a directory, or the reverse, is deleted first.
        deleted_paths = [
            path
            for path, old in synced.items()
            if path not in stamps or (old.local is None) != (stamps[path] is None)
        ]
        stream.send(
            Push(
                top,
                deleted_paths if self._pushes_deletions else [],
                [path for path in synced if path in stamps and stamps[path] is None],
                {path: synced[path].driver for path in changed if path in synced},
            )
        )
        old_stamp = synced[top].local if is_appended and top in synced else None
        tree.send_entries(stream, self.root, changed, old_stamp.size if old_stamp else 0)
        result: PushResult = stream.receive()
        self.backup_paths |= result.backup_paths
        for path in deleted_paths:
            del self._synced[path]
        self._synced |= {
            path: _SyncedStamps(pair.sender, pair.receiver) for path, pair in result.written.items()
        }
        for directory in result.removed_directories:  # Otherwise old checkpoints would fill the disk.
            self._delete_local_tree(directory)
        raise_copy_errors(result.errors, "to")

    def pull(self, top: str, only: str, skip: str, stream: Stream) -> None:
        """Apply the driver's changes at and below `top` here. `only` and `skip` are as in `files.pull`."""
        known_stamps = {path: stamps.driver for path, stamps in self._get_synced_below(top).items()}
        stream.send(Pull(top, only, skip, known_stamps))
        receiver = TreeReceiver(self.root, top)
        receiver.receive_entries(stream)
        self._synced |= {
            path: _SyncedStamps(pair.receiver, pair.sender) for path, pair in receiver.written.items()
        }
        removed_paths = stream.receive()
        tree.delete_paths(self.root, removed_paths)
        for path in removed_paths:
            del self._synced[path]
        raise_copy_errors(receiver.errors, "from")

    def reserve(self, path: str, stream: Stream) -> None:
        """Create `path` on the driver's machine. Raises FileExistsError if it exists there."""
        stream.send(Reserve(path))
        stream.receive()

    def remove(self, directory: str, stream: Stream) -> None:
        """Delete `directory` on both machines."""
        stream.send(Remove(directory))
        stream.receive()
        self._delete_local_tree(directory)

    def push_and_delete(self, stream: Stream) -> None:
        """Push everything, and then delete the replica."""
        try:
            self.push("/", False, stream)
        finally:
            shutil.rmtree(self.root, ignore_errors=True)

    def has_changed_files(self) -> bool:
        """Return whether a file has been created, changed or deleted since its last transfer."""
        try:
            file_stamps = {path: stamp for path, stamp in tree.scan_tree(self.root, "/").items() if stamp}
        except OSError:  # This runs in the node's event loop. The push reports the error.
            return True
        return file_stamps != {
            path: stamps.local for path, stamps in self._synced.copy().items() if stamps.local
        }

    def _delete_local_tree(self, directory: str) -> None:
        shutil.rmtree(self.root + directory, ignore_errors=True)
        for path in self._get_synced_below(directory):
            del self._synced[path]

    def _get_synced_below(self, top: str, is_file: bool = False) -> dict[str, _SyncedStamps]:
        if is_file:
            return {top: self._synced[top]} if top in self._synced else {}
        prefix = os.path.join(top, "")
        return {
            path: stamps for path, stamps in self._synced.items() if path == top or path.startswith(prefix)
        }
