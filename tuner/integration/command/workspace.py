"""A private view of the launch directory, so that the programs of two trials share no output file.

Small directories are recreated, and their small files and model files are copied. Everything else is linked,
and checked for modification afterwards. When the program has ended, only what it wrote remains.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path

from tuner.storage.journal import JOURNAL_FILE

OUTPUT_DIRECTORY = "workdir"
_PARENT_OUTPUT_DIRECTORY = "workdir-parents"
_ACTIVE_DIRECTORY = ".workdir"

# These bound the cost of a trial's start, whatever the launch directory holds.
_MAX_DIRECTORY_ENTRIES = 100
_MAX_TOTAL_ENTRIES = 500
_MAX_COPIED_FILES = 1000
_MAX_COPIED_BYTES = 16 * 2**20
_MAX_COPIED_MODEL_BYTES = 2 * 2**30
_MAX_CHECKED_ENTRIES = 5000
_ANCESTOR_LEVELS = 3  # For inputs such as ../data.
_MAX_ANCESTOR_ENTRIES = 1000

_PARENT_PATH = re.compile(r"(?:\.\./)+[\w.-]+")
_MAX_SCANNED_BYTES = 2**20
_SCANNED_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".json", ".toml")
_MODEL_SUFFIXES = (".pt", ".pth", ".ckpt", ".keras", ".h5", ".safetensors")
_LOG_SUFFIXES = (".log", ".out", ".err")  # The driver or the batch system may be appending to these.


class Workspace:
    """The working directory of one trial's program. `shared_paths` are linked, and may be modified."""

    def __init__(self, launch_directory: str, trial_directory: str, shared_paths: Collection[str]) -> None:
        self._source = Path(launch_directory).resolve()
        self._trial_directory = Path(trial_directory).resolve()
        self._shared_paths = {Path(os.path.normpath(self._source / path)) for path in shared_paths}
        self._root = self._trial_directory / _ACTIVE_DIRECTORY
        self.path = self._root.joinpath(*self._source.parts[1:][-_ANCESTOR_LEVELS:])
        self._output_directory = self._trial_directory / OUTPUT_DIRECTORY
        # The signature of each link and copy. It is stored, so that a later attempt can tell them from outputs.
        self._manifest: dict[str, list[int]] = {}
        self._manifest_path = self._root / ".manifest.json"
        self._linked_entries: list[os.DirEntry[str]] = []
        self._start_time_ns = 0

    def create(self, arguments: Sequence[str] = ()) -> None:
        """Populate the working directory. What an earlier attempt of the trial wrote takes precedence."""
        self.collect_outputs()  # Of an attempt that was killed.
        self.path.mkdir(parents=True)
        for shared_path in self._shared_paths:
            if not shared_path.exists():
                shared_path.mkdir(parents=True, exist_ok=True)
        self._link_ancestors(self._find_parent_paths(arguments))
        self._replicate_files(self._replicate_directories())
        self._manifest_path.write_text(json.dumps(self._manifest))
        _move_tree(self._output_directory, self.path)
        self._start_time_ns = time.time_ns()

    def find_modified_shared_file(self) -> str | None:
        """Return the path of a file that was modified through a link since `create`."""
        queue, remaining_entries = deque(self._linked_entries), _MAX_CHECKED_ENTRIES
        while queue:
            entry = queue.popleft()
            with contextlib.suppress(OSError):
                if entry.is_dir():
                    if remaining_entries and not self._is_exempt(Path(entry)):
                        children = _list_entries(entry.path, remaining_entries)
                        remaining_entries -= len(children)
                        queue += children
                elif self._start_time_ns < os.stat(entry).st_mtime_ns <= time.time_ns():  # noqa: SIM102
                    if not self._is_exempt(Path(entry)):
                        return entry.path
        return None

    def collect_outputs(self) -> None:
        """Move what the program wrote to OUTPUT_DIRECTORY, and delete the links and unmodified copies."""
        try:
            manifest = json.loads(self._manifest_path.read_text())
        except FileNotFoundError, ValueError:  # No program has run here.
            shutil.rmtree(self._root, ignore_errors=True)
            return
        for relative_path, signature in manifest.items():
            path = f"{self._root}/{relative_path}"
            with contextlib.suppress(OSError):
                if _get_signature(path) == signature:
                    os.unlink(path)
        _move_tree(self.path, self._output_directory)
        self._manifest_path.unlink()
        # Any other file is an output with a path such as ../out.
        _move_tree(self._root, self._trial_directory / _PARENT_OUTPUT_DIRECTORY)

    def _find_parent_paths(self, arguments: Sequence[str]) -> set[str]:
        """Return the paths such as ../out that `arguments`, and the scripts that they name, contain."""
        texts = list(arguments)
        for argument in arguments:
            if argument.endswith(_SCANNED_SUFFIXES):
                with (
                    contextlib.suppress(OSError, ValueError),
                    open(self._source / argument.rpartition("=")[2], "rb") as file,
                ):
                    texts.append(file.read(_MAX_SCANNED_BYTES).decode(errors="replace"))
        return {
            os.path.normpath(self._source / match[0])
            for text in texts
            for match in _PARENT_PATH.finditer(text)
        }

    def _link_ancestors(self, referenced_paths: Collection[str]) -> None:
        """Only `referenced_paths` are checked for modification, since other projects change by themselves."""
        ancestors = [directory for directory in self.path.parents if directory.is_relative_to(self._root)]
        for target, source in zip(ancestors, self._source.parents, strict=False):
            with contextlib.suppress(PermissionError):
                for entry in _list_entries(source, _MAX_ANCESTOR_ENTRIES):
                    # The entry that leads to the working directory exists already.
                    with contextlib.suppress(FileExistsError):
                        self._create_link(entry, f"{target}/{entry.name}")
                        if entry.path in referenced_paths:
                            self._linked_entries.append(entry)

    def _replicate_directories(self) -> list[tuple[os.DirEntry[str], str]]:
        """Recreate or link each directory, the shallowest first. Return the files with their targets."""
        queue, files = deque([(_list_entries(self._source, None), self.path)]), []
        remaining_entries = _MAX_TOTAL_ENTRIES
        while queue:
            entries, target_directory = queue.popleft()
            for entry in entries:
                source, target = Path(entry), target_directory / entry.name
                if entry.is_file() and source not in self._shared_paths:
                    files.append((entry, str(target)))
                    continue
                max_count = min(_MAX_DIRECTORY_ENTRIES, max(remaining_entries, 0))
                children = None
                with contextlib.suppress(OSError):
                    if (self._output_directory / target.relative_to(self.path)).is_dir():
                        children = _list_entries(source, None)
                    elif (
                        not self._is_exempt(source)
                        and len(listed := _list_entries(source, max_count + 1)) <= max_count
                    ):
                        children = listed
                if children is not None:
                    target.mkdir()
                    remaining_entries -= len(children) + 1
                    queue.append((children, target))
                # A link to the trial's own experiment would be a cycle for tools that follow links.
                elif source.resolve() != self._trial_directory.parent:
                    self._create_link(entry, str(target))
                    self._linked_entries.append(entry)
        return files

    def _replicate_files(self, files: list[tuple[os.DirEntry[str], str]]) -> None:
        remaining_bytes = {False: _MAX_COPIED_BYTES, True: _MAX_COPIED_MODEL_BYTES}
        for index, (entry, target) in enumerate(sorted(files, key=lambda file: _get_size(file[0]))):
            is_model, size = entry.name.endswith(_MODEL_SUFFIXES), _get_size(entry)
            if size <= remaining_bytes[is_model] and (is_model or index < _MAX_COPIED_FILES):
                remaining_bytes[is_model] -= size
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    shutil.copy2(entry, target)
                    self._add_to_manifest(target)
            else:
                self._create_link(entry, target)
                self._linked_entries.append(entry)

    def _create_link(self, entry: os.DirEntry[str], target: str) -> None:
        os.symlink(entry.path, target)
        self._add_to_manifest(target)

    def _add_to_manifest(self, path: str) -> None:
        self._manifest[path.removeprefix(f"{self._root}/")] = _get_signature(path)

    def _is_exempt(self, path: Path) -> bool:
        """Return whether modifications of `path` are expected, and are not a trial's outputs."""
        return (
            path in self._shared_paths
            or path.name.startswith(".")
            or path.name == "__pycache__"
            or path.suffix in _LOG_SUFFIXES
            or any(os.path.exists(path / marker) for marker in (JOURNAL_FILE, "pyvenv.cfg", "conda-meta"))
        )


def _list_entries(directory: str | Path, max_count: int | None) -> list[os.DirEntry[str]]:
    with os.scandir(os.fspath(directory)) as entries:
        return list(itertools.islice(entries, max_count))


def _get_size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except FileNotFoundError:
        return 0


def _get_signature(path: str) -> list[int]:
    status = os.lstat(path)
    return [status.st_size, status.st_mtime_ns]


def _move_tree(source: Path, target: Path) -> None:
    """Move each file below `source` to the same relative path below `target`, and delete `source`."""
    for directory, _, names in source.walk(top_down=False):
        target_directory = target / directory.relative_to(source)
        for name in names:
            target_directory.mkdir(parents=True, exist_ok=True)
            (directory / name).replace(target_directory / name)
        with contextlib.suppress(OSError):  # A process that the program left is still writing.
            directory.rmdir()
