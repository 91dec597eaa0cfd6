"""Process trees, from /proc, and the prctl calls that keep a process from outliving its parent."""

import os
import time
from collections.abc import Collection

from runtime.system.kernel_files import read_file
from runtime.system.linux.c_library import load_libc
from runtime.system.records import WorkerTree

CAN_FORK = True  # Whether a process that has imported libraries can be forked.

_HAS_CHILDREN_FILES = os.path.exists("/proc/thread-self/children")  # CONFIG_PROC_CHILDREN
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_WNOTHREAD = 0x20000000


def list_children(pid: int) -> list[int]:
    """Return the process's children."""
    if not _HAS_CHILDREN_FILES:
        from runtime.system.portable import processes

        return processes.list_children(pid)
    try:
        # Linux lists a child under the thread that started it.
        thread_ids = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [
        int(child)
        for thread_id in thread_ids
        for child in read_file(f"/proc/{pid}/task/{thread_id}/children").split()
    ]


def read_process_table_version() -> int:
    """Return a number that changes when a process or thread is created, where that can be detected."""
    last_pid = read_file("/proc/loadavg").rpartition(b" ")[2]
    return int(last_pid or 0) or time.monotonic_ns()  # gVisor always reports 0.


def get_parent_pid(pid: int) -> int | None:
    """Return the pid of the process's parent, or None unless the process is alive and visible."""
    fields = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields and fields[0] not in b"ZX" else None


def is_stopped(pid: int) -> bool:
    """Return whether a signal, such as that of Ctrl-Z, has suspended the process."""
    return read_file(f"/proc/{pid}/stat").rpartition(b")")[2].startswith(b" T")


def adopt_orphans() -> None:
    """Become the parent of descendants whose parents exit, even of those that called setsid."""
    load_libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_parent_death_signal(parent_pid: int, signal_number: int) -> None:
    """Receive `signal_number` when the parent exits. Exit now if the parent is no longer `parent_pid`."""
    load_libc().prctl(_PR_SET_PDEATHSIG, signal_number, 0, 0, 0)
    if os.getppid() != parent_pid:
        os._exit(1)


def find_orphans(trees: Collection[WorkerTree]) -> dict[int, int] | None:
    """Return the parent of each surviving process of exited workers' `trees`, or None if there is none.

    Here the main thread has adopted them all. The result also includes the children of other threads.
    """
    try:
        while os.waitpid(-1, os.WNOHANG | _WNOTHREAD)[0]:
            pass
    except ChildProcessError:
        return None
    return dict.fromkeys(list_children(os.getpid()), os.getpid())
