"""The task that this worker is running."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from runtime.api.session import session
from runtime.protocol.records import Assignment

if TYPE_CHECKING:
    from runtime.system import PeakMemoryTracker


class RunningTask:
    """A task, an actor or an actor call in the worker that runs it. It keeps none of its arguments alive."""

    __slots__ = ("attempt_number", "consumed_bytes", "depth", "id", "is_cancelled", "options", "priority")

    def __init__(self, assignment: Assignment) -> None:
        self.id = assignment.task_id
        self.options = assignment.options
        self.attempt_number = assignment.attempt_number
        self.depth = assignment.depth
        self.priority = assignment.priority
        self.consumed_bytes = assignment.consumed_bytes
        self.is_cancelled = False


class _WorkerState:
    task: RunningTask | None = None  # The task that this process runs, or the actor that it is.
    actor_call: ContextVar[RunningTask | None] = ContextVar("actor_call", default=None)
    directory: str = ""  # The working directory in which each task starts.
    gpu_ids: tuple[str, ...] = ()
    peak_memory: PeakMemoryTracker | None = None


worker_state = _WorkerState()


def get_running_task() -> RunningTask | None:
    """Return the actor call that this code belongs to, or else the worker's task or actor."""
    return (worker_state.actor_call.get() or worker_state.task) if session.in_worker else None


def get_running_actor() -> RunningTask | None:
    """Return the actor that this process is, if any."""
    task = worker_state.task
    return task if session.in_worker and task and task.options.actor else None
