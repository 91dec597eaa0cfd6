"""The user's source files as they were at submission: reading them, and importing from them."""

import io
import linecache
import os
import sys
import time
from _blake2 import blake2b  # `hashlib` exports the same function, but loads OpenSSL into every process.
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, decode_source, spec_from_file_location
from itertools import islice
from types import CodeType, ModuleType

from runtime.script_state.libraries import is_library_path

# Files that nothing has imported yet are read too, for `importlib.import_module`, within these limits.
_MAX_UNIMPORTED_FILES = 1000
_MAX_FILE_BYTES = 1 << 20
_MAX_DIRECTORY_ENTRIES = 5000
_MAX_NAMESPACE_ENTRIES = 200  # A directory with no `__init__.py` is more often a data set than a package.
_MAX_DIRECTORIES = 300
_MTIME_RESOLUTION_NS = 2_000_000_000  # Two edits within this interval may have the same modification time.

type FileVersion = tuple[int, int] | None

snapshot_module_names: dict[str, None] = {}  # The modules that this process has loaded from a snapshot.


def get_file_version(path: str) -> FileVersion:
    """Return the file's modification time and size, or None if it does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def compute_digest(parts: Iterable[bytes]) -> str:
    """Return a short hash of `parts`."""
    return blake2b(b"\0".join(parts), digest_size=12).hexdigest()


@lru_cache(maxsize=4096)
def _compile_source(path: str, text: bytes) -> CodeType:
    """Use the bytecode cache where it holds this text: an editable library may have thousands of files."""
    source_version, cache_version = get_file_version(path), get_file_version(cache_from_source(path))
    if source_version and cache_version and cache_version[0] > source_version[0]:
        loader = SourceFileLoader(path, path)
        with suppress(OSError):
            if loader.get_data(path) == text and (code := loader.get_code(path)):
                return code
    return compile(text, path, "exec", dont_inherit=True)


class SourceSnapshot:
    """Source texts by path, and the path of each module that may not be found through `sys.path`."""

    def __init__(self, texts: dict[str, bytes], module_paths: dict[str, str]) -> None:
        self.texts = texts
        self.module_paths = module_paths

    def __reduce__(self) -> tuple[object, ...]:
        return SourceSnapshot, (self.texts, self.module_paths)

    def has_same_contents(self, other: SourceSnapshot) -> bool:
        """Return whether `other` would give every import the same source."""
        return (self.texts, self.module_paths) == (other.texts, other.module_paths)

    def prepare_files(self, paths: Iterable[str]) -> None:
        """Cache the lines of these files, and the index of `find_spec`, so that forks need not."""
        for path in paths:
            self.cache_lines(path)
        self._stems  # noqa: B018

    def compile_file(self, path: str) -> CodeType:
        """Return the code of the file `path`. Raises SyntaxError or ValueError for invalid source."""
        return _compile_source(path, self.texts[path])

    def cache_lines(self, path: str) -> None:
        """Make tracebacks and `inspect` show this text. An entry with no time is never read from disk again."""
        text = self.texts[path]
        with suppress(SyntaxError, ValueError):
            linecache.cache[path] = len(text), None, io.StringIO(decode_source(text)).readlines(), path

    def find_file(self, module_name: str, directories: Sequence[str]) -> str | None:
        """Return the file of the snapshot that `import module_name` would load from `directories`."""
        stem = module_name.rpartition(".")[2]
        for index, directory in enumerate(directories):
            for path in (f"{directory}/{stem}/__init__.py", f"{directory}/{stem}.py"):
                if path in self.texts:
                    earlier_spec = PathFinder.find_spec(stem, list(directories[:index])) if index else None
                    return None if earlier_spec and earlier_spec.loader else path
        return None

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Implement the import system's finder protocol."""
        stem = name.rpartition(".")[2]
        if stem not in self._stems:
            return None
        directories = [os.path.abspath(entry) for entry in (sys.path if path is None else path)]
        # A second import of one name, after its removal from `sys.modules`, may be meant to find another file.
        file = None if name in snapshot_module_names else self.module_paths.get(name)
        if file := file or self.find_file(name, directories):
            return spec_from_file_location(name, file, loader=_SnapshotLoader(name, file, self))
        # A namespace package, whose directories may have been renamed, or be on another machine.
        portions = [f"{directory}/{stem}" for directory in directories]
        portions = [portion for portion in portions if portion in self._directories]
        is_parent = any(module_name.startswith(f"{name}.") for module_name in self.module_paths)
        if (portions or is_parent) and not _find_on_disk(name, path):
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = portions
            return spec
        return None

    @cached_property
    def _directories(self) -> set[str]:
        directories: set[str] = set()
        for path in self.texts:
            while (path := os.path.dirname(path)) not in directories:
                directories.add(path)
        return directories

    @cached_property
    def _stems(self) -> set[str]:
        """The last components of all names that `find_spec` can resolve. It rejects the others at once."""
        stems = {os.path.basename(path).removesuffix(".py") for path in (*self.texts, *self._directories)}
        return stems.union(*(module_name.split(".") for module_name in self.module_paths))


def _find_on_disk(name: str, path: Sequence[str] | None) -> bool:
    finders = sys.meta_path[sys.meta_path.index(PathFinder) :]
    return any(finder.find_spec(name, path) for finder in finders)


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, snapshot: SourceSnapshot) -> None:
        super().__init__(name, path)
        self._snapshot = snapshot

    def get_code(self, fullname: str) -> CodeType:
        self._snapshot.cache_lines(self.path)
        return self._snapshot.compile_file(self.path)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        snapshot_module_names[self.name] = None


def install_snapshot(snapshot: SourceSnapshot) -> None:
    """Make this process import the user's modules from `snapshot`, in place of any earlier one."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder) is not SourceSnapshot]
    # Built-in and frozen modules precede the user's files, as in any process.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), snapshot)


class SourceReader:
    """Reads source files into snapshots. A file is read again only if it has changed."""

    def __init__(self) -> None:
        self._cache: dict[str, tuple[FileVersion, bytes]] = {}

    def read_snapshot(self, module_paths: dict[str, str], directories: Iterable[str]) -> SourceSnapshot:
        """Read the files of `module_paths`, the rest of their packages, and the files below `directories`."""
        package_directories = [
            os.path.dirname(path)
            for name, path in module_paths.items()
            if "." not in name and path.endswith("/__init__.py")
        ]
        roots = [root for root in (*directories, *package_directories) if not is_library_path(root)]
        paths = [*module_paths.values(), *islice(_find_source_files(roots), _MAX_UNIMPORTED_FILES)]
        texts = {path: text for path in dict.fromkeys(paths) if (text := self._read_file(path)) is not None}
        return SourceSnapshot(texts, {name: path for name, path in module_paths.items() if path in texts})

    def compile_file(self, path: str) -> CodeType | None:
        """Return the code that the file has now, or None if it is missing or invalid."""
        text = self._read_file(path)
        with suppress(SyntaxError, ValueError):
            return None if text is None else _compile_source(path, text)
        return None

    def _read_file(self, path: str) -> bytes | None:
        version = get_file_version(path)
        cached_version, text = self._cache.get(path, (None, None))
        # A file that has been deleted or renamed since it was read keeps its text.
        if version and version != cached_version:
            with suppress(OSError), open(path, "rb") as file:
                is_stable = version[0] < time.time_ns() - _MTIME_RESOLUTION_NS
                text = file.read()
                self._cache[path] = version if is_stable else None, text
        return text


def _find_source_files(roots: list[str]) -> Iterator[str]:
    """Search breadth first, and regular packages before directories that may only hold data."""
    packages, other_directories = deque(dict.fromkeys(roots)), deque[str]()
    visited_directories = set(roots)
    for _ in range(_MAX_DIRECTORIES):
        if not (packages or other_directories):
            return
        max_entries = _MAX_DIRECTORY_ENTRIES if packages else _MAX_NAMESPACE_ENTRIES
        directory = (packages or other_directories).popleft()
        with suppress(OSError), os.scandir(directory) as scan:
            entries = sorted(islice(scan, max_entries), key=lambda entry: entry.name)
            if any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
                continue
            for entry in entries:
                if entry.name.endswith(".py"):
                    if entry.is_file() and entry.stat().st_size <= _MAX_FILE_BYTES:
                        yield entry.path
                elif _may_be_package(entry) and entry.path not in visited_directories:
                    visited_directories.add(entry.path)
                    is_package = os.path.exists(f"{entry.path}/__init__.py")
                    (packages if is_package else other_directories).append(entry.path)


def _may_be_package(entry: os.DirEntry[str]) -> bool:
    return (
        entry.name.isidentifier()
        and entry.name not in ("__pycache__", "node_modules")
        and entry.is_dir()
        and not is_library_path(entry.path)
    )
