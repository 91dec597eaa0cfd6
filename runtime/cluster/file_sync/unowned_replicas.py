"""Replicas that no process has requested: a path into one was passed as a string, and created where it arrived."""

import os
import shutil
import stat
from collections.abc import Container
from contextlib import suppress

from runtime.protocol.replica_paths import REPLICAS_DIRECTORY


class UnownedReplicas:
    """Finds them in this machine's run directory, and under the names of other machines' run directories."""

    def __init__(self, run_directory: str) -> None:
        self._run_directory = run_directory
        self._watched_directories: list[str] = []
        self._has_own_replicas = False

    def watch_own_directory(self) -> None:
        """Add this machine's run directory, once a path into it is given out."""
        self._has_own_replicas = True

    def watch(self, run_directories: list[str]) -> None:
        """Add other machines' run directories. One that exists here belongs to another node on this host."""
        self._watched_directories += (
            directory for directory in run_directories if not os.path.lexists(directory)
        )

    def find_roots(self, owned_roots: Container[str]) -> list[str]:
        """Return the replica roots that exist, except `owned_roots`."""
        run_directories = [self._run_directory] if self._has_own_replicas else []
        run_directories += filter(_claim_directory, self._watched_directories)
        roots = []
        for run_directory in run_directories:
            with suppress(OSError):
                parent = f"{run_directory}/{REPLICAS_DIRECTORY}"
                roots += [f"{parent}/{name}" for name in os.listdir(parent)]
        return [root for root in roots if root not in owned_roots]

    def remove_all(self) -> None:
        """Delete the watched directories that tasks have created on this machine."""
        for directory in filter(_claim_directory, self._watched_directories):
            shutil.rmtree(directory, ignore_errors=True)


def _claim_directory(directory: str) -> bool:
    """Return whether this user owns `directory`, and then make it private.

    Another user who learned its name could otherwise have files written on the driver's machine.
    """
    try:
        status = os.lstat(directory)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            return False
        if status.st_mode & 0o077:
            os.chmod(directory, 0o700)
    except OSError:
        return False
    return True
