"""Content hashes of files and directories, at a bounded cost whatever their size."""

import contextlib
import math
import os
import zlib
from collections import deque
from typing import NamedTuple

from tuner.storage.fingerprints import hash_text
from tuner.storage.journal import JOURNAL_FILE

CODE_SUFFIXES = (".py", ".sh", ".R", ".jl", ".js", ".ipynb")
OUTPUT_FINGERPRINT = "output"  # Of a directory whose content is not compared.

_BLOCK_COUNT, _BLOCK_BYTES = 64, 2**18  # A file larger than their product is sampled.
_MAX_LISTED_DIRECTORIES = 200
_MAX_LISTED_FILES = 50_000
_MAX_READ_FILES = 256
_VIRTUAL_PREFIXES = ("/proc/", "/sys/")


class DirectoryScan(NamedTuple):
    """A directory's fingerprint, and the modification times of the entries that were examined."""

    fingerprint: str
    modification_times: list[float]


def fingerprint_file(path: str, block_count: int = _BLOCK_COUNT) -> str | None:
    """Hash a regular file's name, size and content. Returns None for anything else."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and not path.startswith(_VIRTUAL_PREFIXES):
            with open(path, "rb", buffering=0) as file:
                size, checksum = os.fstat(file.fileno()).st_size, 0
                for offset in range(0, size, max(_BLOCK_BYTES, size // block_count)):
                    checksum = zlib.crc32(os.pread(file.fileno(), _BLOCK_BYTES, offset), checksum)
            return hash_text(f"{os.path.basename(path)}:{size}:{checksum}")
    return None


def scan_directory(root: str) -> DirectoryScan | None:
    """Hash the names of the data files below `root`, and the content of evenly spaced ones.

    A directory that has no data file, or that holds experiments, gets OUTPUT_FINGERPRINT. Returns None unless
    `root` is a directory.
    """
    if not os.path.isdir(root) or f"{root}/".startswith(_VIRTUAL_PREFIXES):
        return None
    queue = deque([root])
    directories: list[str] = []
    file_paths: list[str] = []
    while queue and len(directories) < _MAX_LISTED_DIRECTORIES and len(file_paths) < _MAX_LISTED_FILES:
        directories.append(directory := queue.popleft())
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name == JOURNAL_FILE:
                    return DirectoryScan(OUTPUT_FINGERPRINT, [])
                if not entry.name.startswith((".", "__pycache__")) and not entry.name.endswith(CODE_SUFFIXES):
                    (queue if entry.is_dir() else file_paths).append(entry.path)
    if not file_paths:
        return DirectoryScan(OUTPUT_FINGERPRINT, [])
    sampled_paths = file_paths[:: math.ceil(len(file_paths) / _MAX_READ_FILES)]
    block_count = max(_BLOCK_COUNT // len(sampled_paths), 1)
    parts = [path.removeprefix(root) for path in (*file_paths, *queue)]
    parts += [str(fingerprint_file(path, block_count)) for path in sampled_paths]
    modification_times = []
    for path in (*directories, *sampled_paths):
        with contextlib.suppress(OSError):
            modification_times.append(os.path.getmtime(path))
    return DirectoryScan(hash_text("\0".join(parts)), modification_times)
