"""Reaps the orphans that a long-lived worker has adopted, without taking a status that user code awaits."""

import gc
import os
from contextlib import suppress
from time import monotonic

from runtime.system import CAN_FORK, list_children

_MIN_INTERVAL = 0.25
_MAX_TIME_FRACTION = 0.05  # Of the worker's time, since finding the Popen objects visits every object.


class ZombieReaper:
    """An adopted orphan is a child that this process neither forked nor has a Popen object for."""

    def __init__(self) -> None:
        self._next_time = 0.0
        self._zombie_pids: set[int] = set()  # At the last check. C code waits for its children sooner.
        self._forked_pids: set[int] = set()
        self._pids_before_fork: set[int] = set()

    def watch_forks(self) -> None:
        """Call once in the worker, before any user code."""
        self._next_time = monotonic() + _MIN_INTERVAL
        if CAN_FORK:  # Elsewhere a worker adopts nothing.
            os.register_at_fork(before=self._record_children, after_in_parent=self._record_fork)

    def reap_orphans(self) -> None:
        """Call between tasks. Nearly always this only reads the clock."""
        if (start_time := monotonic()) < self._next_time or not CAN_FORK:
            return
        child_pids = set(list_children(os.getpid())) if _has_zombie(os.P_ALL, 0) else set()
        zombie_pids = {pid for pid in child_pids - self._forked_pids if _has_zombie(os.P_PID, pid)}
        if old_pids := zombie_pids & self._zombie_pids:
            for pid in old_pids - _find_popen_pids():
                with suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
        self._zombie_pids = zombie_pids
        self._next_time = start_time + max(_MIN_INTERVAL, (monotonic() - start_time) / _MAX_TIME_FRACTION)

    def _record_children(self) -> None:
        self._pids_before_fork = set(list_children(os.getpid()))

    def _record_fork(self) -> None:
        child_pids = set(list_children(os.getpid()))
        self._forked_pids = (self._forked_pids & child_pids) | (child_pids - self._pids_before_fork)


zombie_reaper = ZombieReaper()


def _has_zombie(id_type: int, pid: int) -> bool:
    try:
        return os.waitid(id_type, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


def _find_popen_pids() -> set[int]:
    """subprocess, multiprocessing and loky each call their class Popen."""
    objects = gc.get_objects()
    popen_types = {
        cls for cls in set(map(type, objects)) if any(base.__name__ == "Popen" for base in cls.__mro__)
    }
    return {getattr(candidate, "pid", 0) for candidate in objects if type(candidate) in popen_types}
