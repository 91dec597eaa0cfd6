"""Process trees, from psutil. There is no subreaper, so an exited worker's orphans are searched for."""

import math
import os
from collections.abc import Collection
from contextlib import suppress
from time import monotonic

import psutil

from runtime.system.records import WorkerTree

CAN_FORK = False  # macOS's system libraries start threads, and crash after a fork.

_TABLE_MAX_AGE = 0.05


class _ProcessTable:
    """Listing one process's children scans all processes, so one scan is cached for a whole tree."""

    children_by_pid: dict[int, list[int]]
    scanned_at = -math.inf


def list_children(pid: int) -> list[int]:
    """Return the process's children."""
    if pid == os.getpid() or monotonic() - _ProcessTable.scanned_at > _TABLE_MAX_AGE:
        children_by_pid: dict[int, list[int]] = {}
        for child_pid in psutil.pids():
            with suppress(psutil.Error):
                children_by_pid.setdefault(psutil.Process(child_pid).ppid(), []).append(child_pid)
        _ProcessTable.children_by_pid, _ProcessTable.scanned_at = children_by_pid, monotonic()
    return _ProcessTable.children_by_pid.get(pid, [])


def read_process_table_version() -> int:
    """Return a number that changes when the set of processes does."""
    return hash(tuple(psutil.pids()))


def get_parent_pid(pid: int) -> int | None:
    """Return the pid of the process's parent, or None unless the process is alive and visible."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.ppid()
    except psutil.Error:
        return None


def is_stopped(pid: int) -> bool:
    """Return whether a signal, such as that of Ctrl-Z, has suspended the process."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error, OSError:
        return False


def adopt_orphans() -> None:
    """Do nothing: `find_orphans` searches instead."""


def set_parent_death_signal(parent_pid: int, signal_number: int) -> None:
    """Do nothing: a fork server exits when its socket closes, and the node kills the workers of one that died."""


def get_worker_marker(fork_server_pid: int, worker_id: int) -> str:
    """Return the name of a variable that a worker is started with, and that its descendants inherit."""
    return f"NESTUNE_WORKER_{fork_server_pid}_{worker_id}"


def find_orphans(trees: Collection[WorkerTree]) -> dict[int, int] | None:
    """Return the processes in a worker's group or with its marker, and their descendants, children first."""
    if not trees:
        return None
    markers = {get_worker_marker(fork_server_pid, worker_id) for fork_server_pid, worker_id, _ in trees}
    group_ids = {worker_pid for _, _, worker_pid in trees}
    parent_pids = _list_younger_processes()
    orphans = []
    for pid, parent_pid in parent_pids.items():
        with suppress(psutil.Error, OSError):
            # A group id can be reused, but the node's session contains only the node's descendants.
            is_in_group = os.getpgid(pid) in group_ids and os.getsid(pid) == os.getsid(0)
            is_root = parent_pid not in parent_pids
            if is_in_group or (is_root and not markers.isdisjoint(psutil.Process(pid).environ())):
                orphans.append(pid)
    for pid in orphans:
        orphans += [
            child for child, parent_pid in parent_pids.items() if parent_pid == pid and child not in orphans
        ]
    return {pid: parent_pids[pid] for pid in reversed(orphans)} or None


def _list_younger_processes() -> dict[int, int]:
    """Return the parent of each live process that could descend from this one."""
    own_create_time, parent_pids = psutil.Process().create_time(), {}
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.create_time() >= own_create_time and process.status() != psutil.STATUS_ZOMBIE:
                parent_pids[pid] = process.ppid()
    return parent_pids
