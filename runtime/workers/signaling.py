"""Sends signals to descendants of this process, and to no other process."""

import os
import signal
from contextlib import suppress

from runtime import system


def signal_child(pid: int, parent_pid: int, signal_number: int) -> None:
    """Signal `pid` if it is still a child of `parent_pid`. Otherwise another process may have reused the pid."""
    actual_parent_pid = system.get_parent_pid(pid)
    with suppress(ProcessLookupError, PermissionError):
        # With no free descriptor the parent cannot be read. Only the run's processes are in the run's session.
        if actual_parent_pid == parent_pid or (actual_parent_pid is None and os.getsid(pid) == os.getsid(0)):
            os.kill(pid, signal_number)


def kill_descendants() -> None:
    """Kill and reap every descendant of this process."""
    system.adopt_orphans()
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child_pid in system.list_children(os.getpid()):
                    os.kill(child_pid, signal.SIGKILL)
                os.waitpid(-1, 0)
