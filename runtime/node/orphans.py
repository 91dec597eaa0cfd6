"""Kills the processes that dead workers leave behind. On Linux the node adopts them all."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from runtime import system
from runtime.node.loop import EventLoop
from runtime.system.records import WorkerTree
from runtime.workers import signaling

_GRACE_PERIOD = 0.5  # After SIGTERM, for joblib's and multiprocessing's trackers to remove shared memory.
_KILL_TIMEOUT = 30.0  # A process that is blocked in the kernel can't be killed.
_POLL_INTERVAL = 0.005


class Child:
    """A process that the node starts itself. `exit_code` is None until it has been reaped.

    Its parent is a thread of its own, so that the main thread's children are only the orphans, and one
    system call shows that there are none. Listing children can mean reading every process of the machine.
    """

    def __init__(
        self, orphans: Orphans, command: list[str], env: dict[str, str], file_actions: list[Any]
    ) -> None:
        self.exit_code: int | None = None
        pid_or_error: list[int | Exception] = []
        spawned = threading.Event()

        def spawn_and_wait() -> None:
            try:
                pid_or_error.append(os.posix_spawn(command[0], command, env, file_actions=file_actions))
            except OSError as error:
                pid_or_error.append(error)
            except Exception as error:  # An environment that the system can't represent.
                pid_or_error.append(OSError(str(error)))
            spawned.set()
            if isinstance(pid_or_error[0], int):
                self.exit_code = os.waitstatus_to_exitcode(os.waitpid(pid_or_error[0], 0)[1])

        self._thread = threading.Thread(target=spawn_and_wait, daemon=True)
        self._thread.start()
        spawned.wait()
        if isinstance(pid_or_error[0], Exception):
            raise pid_or_error[0]
        self.pid = pid_or_error[0]
        orphans.own_children = [child for child in orphans.own_children if child.exit_code is None] + [self]

    def send_signal(self, number: int) -> None:
        """Signal the process, unless it has been reaped."""
        if self.exit_code is None:
            signaling.signal_child(self.pid, os.getpid(), number)

    def wait(self, timeout: float) -> None:
        """Wait for the process to exit, and kill it after `timeout` seconds."""
        self._thread.join(timeout)
        self.send_signal(signal.SIGKILL)
        self._thread.join(_KILL_TIMEOUT)


class Orphans:
    """Terminates, then kills, every descendant of the node that is not in `own_children` or below one."""

    def __init__(self, loop: EventLoop, notice: Callable[[str], None]) -> None:
        self.own_children: list[Child] = []
        self._loop = loop
        self._notice = notice
        self._callbacks: list[Callable[[], None]] = []
        self._trees: list[WorkerTree] = []
        self._start_time = 0.0
        self._terminated_pids: set[int] = set()
        system.adopt_orphans()

    def kill_all(self, callback: Callable[[], None], *trees: WorkerTree) -> None:
        """Call `callback` once every orphan is dead and reaped, which is nearly always at once."""
        self._callbacks.append(callback)
        self._trees += trees
        if len(self._callbacks) == 1:
            self._start_time = self._loop.now
            self._signal_orphans()

    def _signal_orphans(self) -> None:
        elapsed = self._loop.now - self._start_time
        if (parent_by_pid := system.find_orphans(self._trees)) is not None:
            own_pids = {child.pid for child in self.own_children if child.exit_code is None}
            orphan_pids = parent_by_pid.keys() - own_pids
            must_kill = elapsed > _GRACE_PERIOD
            for pid, parent_pid in parent_by_pid.items():
                if pid in orphan_pids and (must_kill or pid not in self._terminated_pids):
                    signaling.signal_child(pid, parent_pid, signal.SIGKILL if must_kill else signal.SIGTERM)
            self._terminated_pids = orphan_pids
            if elapsed < _KILL_TIMEOUT:
                self._loop.call_later(max(_POLL_INTERVAL, elapsed / 10), self._signal_orphans)
                return
            self._notice(f"The processes {sorted(orphan_pids)}, left by a worker, could not be killed.")
        self._terminated_pids, self._trees = set(), []
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()
