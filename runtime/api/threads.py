"""Which threads of a waiting process could still make progress, for deadlock detection."""

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

# The background threads of these packages never call the runtime.
_PASSIVE_PACKAGES = frozenset(
    ["ipykernel", "IPython", "tqdm", "rich", "debugpy", "pydevd", "_pydevd_bundle", "tensorboardX", "distributed"]
)  # fmt: skip


class InternalThread(threading.Thread):
    """One of the runtime's own daemon threads. It counts as progress only while `runs_user_code` is set."""

    runs_user_code = False

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        super().__init__(name=f"nestune-{name}", target=target, daemon=True)


class AsyncWait(NamedTuple):
    """An `await` of an object in an asyncio event loop."""

    thread: threading.Thread
    loop: Any
    object_id: int

    def is_loop_idle(self) -> bool:
        """Return whether the loop has no timer, callback or socket. asyncio has no public query for this."""
        loop, frame = self.loop, sys._current_frames().get(self.thread.ident or 0)
        if not (frame and frame.f_globals["__name__"] == "selectors" and hasattr(loop, "_selector")):
            return False
        # Every loop watches one socket of its own.
        return not loop._ready and not loop._scheduled and len(loop._selector.get_map()) == 1


def has_child_processes() -> bool:
    """Return whether a child could join the run. Daemons, such as a DataLoader's, only serve their parent."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and any(not child.daemon for child in multiprocessing.active_children()))


def is_user_thread(thread: threading.Thread) -> bool:
    """Return whether `thread` may be running code that calls the runtime."""
    if isinstance(thread, InternalThread):
        return thread.runs_user_code
    modules = type(thread).__module__, getattr(getattr(thread, "_target", None), "__module__", None) or ""
    is_passive = any(module.partition(".")[0] in _PASSIVE_PACKAGES for module in modules)
    return not (is_passive or thread.name.startswith(("nestune-", "Dask-", "QueueFeederThread")))
