"""A directory that holds a trial's saved state."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runtime import files
from tuner.core.trial import HasPath, TrialCheckpoint
from tuner.storage.files import replace_file

METADATA_FILE = ".metadata.json"


class Checkpoint(HasPath):
    """A reference to a directory. `report(..., checkpoint=)` copies the directory into the trial's own."""

    _is_driver_path = False  # Whether `path` refers to the driver's machine, whatever this one has there.
    _creator: tuple[str, int, int] | None = (
        None  # A remote machine's name, and the directory's inode and mtime.
    )

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """Return a checkpoint that refers to the directory `path`, without copying it."""
        return Checkpoint(path)

    @contextmanager
    def as_directory(self) -> Iterator[str]:
        """Yield the path of the directory itself, for reading."""
        yield self._require_directory()

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the contents into `path`, or into a new temporary directory, and return that."""
        import shutil
        import tempfile

        source = self._require_directory()
        target = tempfile.mkdtemp(prefix="checkpoint_") if path is None else os.path.expanduser(path)
        return shutil.copytree(source, target, dirs_exist_ok=True)

    def get_metadata(self) -> dict[str, Any]:
        """Return the dict that `set_metadata` stored, or an empty one."""
        directory = self._fetch_directory(only=METADATA_FILE)
        try:
            with open(os.path.join(directory, METADATA_FILE), "rb") as file:
                return dict(json.load(file))
        except FileNotFoundError:
            return {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Store `metadata` as JSON in the directory, replacing any earlier metadata."""
        target = os.path.join(self._require_directory(), METADATA_FILE)
        replace_file(target, json.dumps(metadata).encode())
        files.push(target)

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        """Merge `metadata` into the stored metadata."""
        self.set_metadata({**self.get_metadata(), **metadata})

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._is_driver_path or self._creator:
            return state
        if files.is_copy(self.path):
            files.push(self.path)
        elif files.is_away() and os.path.isdir(self.path):
            status = os.stat(self.path)
            return state | {"_creator": (os.uname().nodename, status.st_ino, status.st_mtime_ns)}
        return state | {"_is_driver_path": True}

    def _fetch_directory(self, only: str = "") -> str:
        """Return a path at which this process can read the directory, or its files that match `only`."""
        path = self.path
        if self._creator:
            machine, inode, mtime_ns = self._creator
            status = os.stat(path) if os.path.isdir(path) else None
            if not (status and (status.st_ino == inode or status.st_mtime_ns == mtime_ns)):
                raise FileNotFoundError(
                    f"The checkpoint {path} was created on the machine {machine}, and is not on this one. Keep "
                    "it in a directory that the machines share, or in one from runtime.files.local()."
                )
        elif files.is_away() and (self._is_driver_path or not os.path.isdir(path)):
            if not files.is_copy(path):
                # files.local creates a probe file, which other readers of the checkpoint must not see.
                parent, name = os.path.split(path)
                path = os.path.join(files.local(parent), name)
            files.pull(path, only=only)
            self._is_driver_path |= os.path.isdir(path)
        return path

    def _require_directory(self) -> str:
        if os.path.isdir(path := self._fetch_directory()):
            self.path = path
        else:
            raise FileNotFoundError(
                f"The checkpoint {self.path} is not a directory. A checkpoint is the directory that holds the "
                "saved files, and it must still exist: report it inside the `with TemporaryDirectory()` "
                "block, and see CheckpointConfig for which ones an experiment keeps."
            )
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(path={self.path!r})"

    def __fspath__(self) -> str:
        raise TypeError(
            "A Checkpoint is not a path. Use `with checkpoint.as_directory() as directory:` or checkpoint.path."
        )


def get_stored_checkpoint(path: str) -> Checkpoint:
    """Return a checkpoint in an experiment directory, which any machine can fetch from the driver's."""
    checkpoint = Checkpoint(path)
    checkpoint._is_driver_path = True
    return checkpoint


class SavedCheckpoint(TrialCheckpoint, Checkpoint):
    """A checkpoint that an experiment has recorded, with the report that it belongs to."""

    _is_driver_path = True
