"""Separates a fork from the open files and exit handlers that imports have left in its fork server."""

import _io
import atexit
import fcntl
import gc
import os
import stat
import sys
import weakref
from contextlib import suppress
from typing import Any


class InheritedResources:
    """Filled in by the fork server after its imports, and used by each of its forks."""

    def __init__(self) -> None:
        self._files: dict[int, os.stat_result] = {}  # The regular files that imports have opened.
        self._writers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._finalizers: list[Any] = []

    def add_descriptors(self, descriptors: dict[int, os.stat_result]) -> None:
        """Record descriptors that an import has opened."""
        self._files |= {fd: status for fd, status in descriptors.items() if stat.S_ISREG(status.st_mode)}

    def prepare_to_fork(self) -> None:
        """Call after a batch of imports, before `gc.freeze` hides their objects."""
        self._files = {fd: status for fd, status in self._files.items() if _is_same_file(fd, status)}
        if any(_get_access_mode(fd) != os.O_RDONLY for fd in self._files):
            for value in gc.get_objects():
                if issubclass(type(value), (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)):
                    self._writers.add(value)
        self._flush_writers()  # Otherwise every fork would write the buffered data again.
        # Otherwise the first worker to exit would delete a module's temporary directory for all the others.
        registry = weakref.finalize._registry  # type: ignore[attr-defined]
        self._finalizers += [finalizer for finalizer in list(registry) if finalizer.atexit]
        for finalizer in self._finalizers:
            finalizer.atexit = False

    def detach_from_parent(self) -> None:
        """Call in a new fork. It gets file offsets of its own, and none of its parent's exit handlers."""
        for fd in self._files:
            with suppress(OSError):
                _reopen_descriptor(fd)
        self._finalizers = []
        atexit._clear()
        # These handlers are registered once for each process, and serve the objects that the fork creates too.
        weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
        if self._writers:
            atexit.register(self._flush_writers)
        if logging := sys.modules.get("logging"):
            atexit.register(logging.shutdown)
        if multiprocessing_util := sys.modules.get("multiprocessing.util"):
            atexit.register(multiprocessing_util._exit_function)

    def run_exit_handlers(self) -> None:
        """Call when the fork server exits."""
        for finalizer in self._finalizers:
            finalizer.atexit = True
        atexit._run_exitfuncs()

    def _flush_writers(self) -> None:
        for writer in list(self._writers):
            with suppress(OSError, ValueError):  # The file has been closed.
                writer.flush()


def _is_same_file(fd: int, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), status)
    except OSError:
        return False


def _get_access_mode(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE


def _reopen_descriptor(fd: int) -> None:
    """A write-only file keeps its shared offset, or the workers would overwrite each other's output."""
    if _get_access_mode(fd) != os.O_WRONLY:
        new_fd = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
        try:
            os.lseek(new_fd, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(new_fd, fd, os.get_inheritable(fd))
        finally:
            os.close(new_fd)
