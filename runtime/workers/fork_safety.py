"""Detects what an import leaves in a fork server that its workers would lose, share or deadlock on."""

import ctypes
import os
import re
import stat
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

from runtime import system
from runtime.machine.gpus.environment import is_cuda_initialized
from runtime.system.kernel_files import read_file

_OPENMP_LIBRARY = re.compile(rb"/\S*/lib(?:gomp|omp|iomp5)\b[^/\n]*\.so\S*")
_SHARED_WRITABLE_MAPPING = re.compile(rb" rw.s ")
_OMP_PAUSE_HARD = 2
_FORK_SAFE_THREAD_NAMES = frozenset([b"jemalloc_bg_thd"])
# Arrow's readers start unnamed threads, which it replaces in a forked child.
_ARROW_READERS = ("pyarrow._parquet", "pyarrow._dataset", "pyarrow._csv", "pyarrow._feather")


class ForkSafetyCheck:
    """Create one before an import, and call `find_hazard` after it."""

    def __init__(self) -> None:
        self._descriptors = list_descriptors()
        self._child_pids = set(system.list_children(os.getpid()))

    def get_new_descriptors(self) -> dict[int, os.stat_result]:
        """Return the descriptors that have been opened since this check was created."""
        return {fd: status for fd, status in list_descriptors().items() if fd not in self._descriptors}

    def find_hazard(self) -> str | None:
        """Return what the import has done that makes forking unsafe, as a verb phrase, or None."""
        if hazard := find_runtime_hazard():
            return hazard
        if _SHARED_WRITABLE_MAPPING.search(read_file("/proc/self/maps")):
            return "creates shared memory or a process lock"
        tracker: Any = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)
        new_child_pids = set(system.list_children(os.getpid())) - self._child_pids
        if tracker and new_child_pids == {tracker._pid}:
            tracker._stop()  # It was started for a lock that has been freed since, such as tqdm's.
        elif new_child_pids:
            return "starts a process"
        modes = [status.st_mode for status in self.get_new_descriptors().values()]
        if any(stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) for mode in modes):
            return "opens a connection or a pipe"
        return None


def find_runtime_hazard() -> str | None:
    """Return which thread or accelerator runtime a fork would lose, or None. Stops those that restart on demand."""
    _stop_tqdm_monitor()
    if threading.active_count() > 1:
        return "starts a thread"
    if is_cuda_initialized():
        return "initializes CUDA"
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return "starts the JAX runtime"
    if getattr(
        getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None), "_initialized", False
    ):
        return "starts the TensorFlow runtime"
    if _list_native_threads():
        _stop_native_thread_pools()
        thread_names = _list_native_threads()
        if any(name in sys.modules for name in _ARROW_READERS):
            thread_names.discard(read_file("/proc/self/comm").strip())
        if thread_names:
            return "starts a native thread pool"
    return None


def list_descriptors() -> dict[int, os.stat_result]:
    """Return the status of each open descriptor of this process."""
    descriptors = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The listing's own descriptor is closed.
            descriptors[fd] = os.fstat(fd)
    return descriptors


def _stop_tqdm_monitor() -> None:
    """A progress bar leaves a thread, and a lock that a killed worker would never release for the others."""
    if not (module := sys.modules.get("tqdm.std")):
        return
    classes = [module.tqdm]
    for bar_class in classes:
        classes += bar_class.__subclasses__()
        if monitor := vars(bar_class).get("monitor"):
            monitor.exit()
            bar_class.monitor = None
        if isinstance(vars(bar_class).get("_lock"), module.TqdmDefaultWriteLock):
            del bar_class._lock
    if "mp_lock" in vars(module.TqdmDefaultWriteLock):
        del module.TqdmDefaultWriteLock.mp_lock


def _list_native_threads() -> set[bytes]:
    """Return the names of the threads that may not survive a fork. An unnamed one has the name of the process."""
    thread_ids = [thread_id for thread_id in os.listdir("/proc/self/task") if int(thread_id) != os.getpid()]
    # A thread that has been joined is listed until the kernel has released it, by when it has no memory.
    live_ids = [thread_id for thread_id in thread_ids if read_file(f"/proc/self/task/{thread_id}/cmdline")]
    names = {read_file(f"/proc/self/task/{thread_id}/comm").strip() for thread_id in live_ids}
    return names - _FORK_SAFE_THREAD_NAMES - {b""}


def _stop_native_thread_pools() -> None:
    # After a parallel operation of torch or scikit-learn, the next one in a fork would wait for a lost thread.
    for path in set(_OPENMP_LIBRARY.findall(read_file("/proc/self/maps"))):
        with suppress(OSError, AttributeError):  # The function is new in OpenMP 5.0.
            ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)
    # OpenBLAS stops its threads before every fork.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (pid := os.fork()):
            os._exit(0)
    os.waitpid(pid, 0)
