"""Maps a directory of the driver's machine to its replica on another machine of a cluster."""

import os

from runtime import files


def fetch_directory(directory: str, only: str = "") -> str:
    """Update the local replica of `directory`, or of its files that match the glob `only`, and return its path."""
    path = directory if files.is_copy(directory) else files.local(directory)
    files.pull(path, only=only)
    return path


def may_exist(directory: str) -> bool:
    """Return whether `directory` exists. A remote machine assumes so, since it may not have fetched it yet."""
    return os.path.isdir(directory) or files.is_away()
