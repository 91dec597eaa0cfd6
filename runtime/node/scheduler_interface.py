"""The boundary between the scheduler and the machines, which is the same for local and remote ones."""

import math
from typing import Any, Protocol

from runtime import debug_log
from runtime.scheduler.core import Scheduler
from runtime.scheduler.events import ClockAdvanced, Event, MachineEvent, MemoryMeasured, PlacementRequested
from runtime.scheduler.instructions import Instruction, Send, StartAttempt, StopAttempt

_PERIODIC_EVENTS = (ClockAdvanced, MemoryMeasured, PlacementRequested)  # Logged only if they have an effect.
_SUMMARY_DELAY_SECONDS = 2.0  # From a logged event to the next list of unfinished tasks.
_MAX_SUMMARY_TASKS = 40


class SchedulerInterface(Protocol):
    """How a machine reaches the scheduler, whether that is in the same process or on another machine."""

    def send_event(self, event: MachineEvent) -> None:
        """Deliver `event`. The resulting instructions are executed later, never during this call."""

    def has_queued_gpu_request(self) -> bool:
        """Return whether a queued task requests a GPU."""

    def is_idle_actor(self, client_id: int) -> bool:
        """Return whether the client is an actor with no call in flight. Valid during shutdown."""


class Executor(Protocol):
    """The machines that run the scheduler's attempts: the local one, or those of a cluster."""

    def start_attempt(self, start: StartAttempt) -> None:
        """Execute a `StartAttempt`."""

    def stop_attempt(self, stop: StopAttempt) -> None:
        """Execute a `StopAttempt`."""

    def forget_object(self, object_id: int) -> None:
        """Execute a `ForgetObject`."""

    def send_to_remote_client(self, send: Send) -> None:
        """Execute a `Send` to a client that has no connection to the scheduler's node."""

    def prepare_placement(self) -> None:
        """Bring the scheduler's data up to date. Called after each batch of events."""

    def set_max_machines(self, max_machines: float) -> None:
        """Record how far the cluster can scale up."""

    def describe(self) -> dict[str, Any]:
        """Return the machines' entries of `runtime.state()`."""

    def describe_machines(self) -> list[dict[str, Any]]:
        """Return the "id", "hostname" and "ip" of every machine, including lost ones."""

    def close(self) -> None:
        """Return once every worker has exited."""


class LocalScheduler:
    """The `SchedulerInterface` of the scheduler's own process. Every event of the run passes through it."""

    def __init__(self, now: float) -> None:
        self.state = Scheduler(now)
        self.pending_instructions: list[Instruction] = []
        self.has_queued_gpu_request = self.state.has_queued_gpu_request
        self.is_idle_actor = self.state.is_idle_actor
        self._logger = debug_log.get_logger("scheduler") if debug_log.is_logging_enabled() else None
        self._now, self._summary_deadline = now, math.inf

    def send_event(self, event: Event) -> None:
        """Apply `event`, and keep its instructions until the node executes them."""
        if self._logger is None:
            self.pending_instructions += self.state.handle_event(event)
            return
        is_periodic = isinstance(event, _PERIODIC_EVENTS)
        if not is_periodic:  # First, so that the log shows an event whose handler raises.
            self._logger.debug("%s", debug_log.format_for_log(event))
        instructions = self.state.handle_event(event)
        if instructions and is_periodic:
            self._logger.debug("%s", debug_log.format_for_log(event))
        for instruction in instructions:
            self._logger.debug("  -> %s", debug_log.format_for_log(instruction))
        self.pending_instructions += instructions
        if type(event) is ClockAdvanced:
            self._now = event.now
        if instructions or not is_periodic:
            self._summary_deadline = min(self._summary_deadline, self._now + _SUMMARY_DELAY_SECONDS)
        elif self._now >= self._summary_deadline:
            self._summary_deadline = math.inf
            self._logger.debug("%s", _summarize_tasks(self.state.describe_state()))


def _summarize_tasks(state: dict[str, Any]) -> str:
    """List the unfinished tasks by name, since the events that explain a hang may be far back in the log."""
    tasks = sorted(state["tasks"] + state["actors"], key=lambda task: task["pid"] is None)
    lines = [f"Unfinished tasks and actors: {len(tasks)}"]
    for task in tasks[:_MAX_SUMMARY_TASKS]:
        process = f"pid {task['pid']}, " if task["pid"] else ""
        lines.append(f"  {task['name']} ({process}submitted at {task['created_at']}) {task['why']}.")
    return "\n".join(lines)
