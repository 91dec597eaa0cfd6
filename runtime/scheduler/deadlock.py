"""No silent hang: detects a stall, has every client confirm it, and raises in the deepest waiter."""

from collections.abc import Callable
from math import inf

from runtime.protocol.messages import Probe, ProbeResponse, RaiseDeadlock
from runtime.protocol.records import GPU
from runtime.scheduler.attempts import AttemptTable
from runtime.scheduler.explain import Explainer
from runtime.scheduler.instructions import Outbox
from runtime.scheduler.machine_index import MachineIndex
from runtime.scheduler.nesting import InstanceLimiter
from runtime.scheduler.queue import TaskQueue
from runtime.scheduler.records import Attempt, Task
from runtime.scheduler.timers import Timers

_STALL_SECONDS = 1.0
_LONG_WAIT_SECONDS = 10.0


class DeadlockDetector:
    """Probes the clients after a stall, and prints the reasons for long waits that are not deadlocks.

    `change_count` is a counter of the scheduler's that increases with every event that is progress.
    """

    def __init__(
        self,
        queue: TaskQueue,
        attempts: AttemptTable,
        machines: MachineIndex,
        limiter: InstanceLimiter,
        explainer: Explainer,
        timers: Timers,
        outbox: Outbox,
    ) -> None:
        self._queue = queue
        self._attempts = attempts
        self._machines = machines
        self._limiter = limiter
        self._explainer = explainer
        self._timers = timers
        self._outbox = outbox
        self._change_count = -1
        self._stalled_since = timers.now
        self._async_only_since = timers.now  # Since when only async actor calls have been in flight.
        self._round = 0
        self._probed_ids: set[int] = set()
        self._unanswered_ids: set[int] = set()  # A busy driver reads its probe late, and is sent no second.
        self._responses: dict[int, ProbeResponse] = {}

    def check_progress(self, change_count: int, get_client_ids: Callable[[], set[int]]) -> None:
        """Probe the clients if the run has stalled for long enough. Called periodically."""
        now, has_changed = self._timers.now, change_count != self._change_count
        self._change_count = change_count
        if has_changed or self._is_progress_expected():
            self._stalled_since = now
            self._round += 1
        elif now - self._stalled_since >= _STALL_SECONDS and not self._unanswered_ids:
            self._stalled_since = now - _STALL_SECONDS / 2  # The interval until the next round.
            self._round += 1
            self._probed_ids, self._responses = get_client_ids(), {}
            self._unanswered_ids = set(self._probed_ids)
            for client_id in sorted(self._probed_ids):
                self._outbox.send(client_id, Probe(self._round))
        self._report_long_waits()
        self._report_long_async_calls(has_changed)

    def record_response(self, client_id: int, response: ProbeResponse, change_count: int) -> bool:
        """Return True, after acting on the stall, if this is the last confirmation that was missing."""
        self._unanswered_ids.discard(client_id)
        if response.round != self._round or not response.is_stalled or change_count != self._change_count:
            return False
        self._responses[client_id] = response
        if not self._responses.keys() >= self._probed_ids:
            return False
        self._resolve_stall()
        return True

    def remove_client(self, client_id: int) -> None:
        """Stop waiting for the response of a disconnected client."""
        self._unanswered_ids.discard(client_id)

    def _is_progress_expected(self) -> bool:
        return (
            any(map(_can_progress, self._attempts.by_id.values()))
            or self._timers.has_pending_change()
            or any(map(self._is_waiting_for_external_change, self._queue.get_first_tasks()))
        )

    def _is_waiting_for_external_change(self, task: Task) -> bool:
        """Return whether a task of its class waits for a machine, or only for external users of a GPU."""
        if self._machines.is_waiting_for_machine(task.request):
            return True
        request = self._queue.classes[task.scheduling_class_key].min_request
        if not request.uses_gpu or task.is_dormant:
            return False
        return any(
            machine.get_missing_resources(request, machine.available) == [GPU]
            and any(
                machine.available.gpu_fractions[gpu.id] for gpu in machine.get_externally_held_gpus(request)
            )
            for machine in self._machines.get_feasible_machines(request)
        )

    def _is_held_by_instance_limit(self, task: Task) -> bool:
        request = self._queue.classes[task.scheduling_class_key].min_request
        return self._limiter.get_start_time(task, self._machines.total_cpus) == inf and any(
            machine.find_allocation(request, machine.available) for machine in self._machines.by_id.values()
        )

    def _resolve_stall(self) -> None:
        awaited_ids_by_client = {
            client_id: response.awaited_ids
            for client_id, response in self._responses.items()
            if response.awaited_ids is not None
        }
        first_tasks = self._queue.get_first_tasks()
        limited_tasks = filter(self._is_held_by_instance_limit, first_tasks)
        if not awaited_ids_by_client or any(map(self._limiter.allow_stall_instances, limited_tasks)):
            return
        queued_tasks = [task for task in first_tasks if not task.is_dormant]
        message = self._explainer.describe_deadlock(awaited_ids_by_client, queued_tasks)
        if queued_tasks and self._machines.can_scale_up:
            self._outbox.notify_once(
                ("scale up", queued_tasks[0].options.name),
                f"Waiting for another machine. Until one joins: {message}",
            )
        else:
            self._outbox.send(max(awaited_ids_by_client, key=self._get_depth), RaiseDeadlock(message))

    def _get_depth(self, client_id: int) -> tuple[int, int]:
        attempt = self._attempts.by_client.get(client_id)
        return (attempt.task.depth, attempt.id) if attempt else (-1, client_id)

    def _report_long_waits(self) -> None:
        for task in self._queue.get_first_tasks():
            # Waiting behind instances of the same function is normal.
            if task.is_dormant or self._limiter.get_group(task):
                continue
            is_external = self._is_waiting_for_external_change(task)
            is_resuming_machine = self._machines.is_waiting_for_machine(task.request) and bool(
                self._machines.get_feasible_machines(task.request)
            )
            delay = _STALL_SECONDS if is_external and not is_resuming_machine else _LONG_WAIT_SECONDS
            if self._timers.now - task.queued_at >= delay:
                text = f"The {task.label} {self._explainer.describe_task(task)}."
                self._outbox.notify_once(("wait", task.program.code, is_external), text)

    def _report_long_async_calls(self, has_changed: bool) -> None:
        """An async call, such as `Queue.get`, may be waiting for anything, so it is never a deadlock."""
        attempts = () if has_changed else self._attempts.by_id.values()
        actors = [attempt.task.actor for attempt in attempts if _can_progress(attempt)]
        if has_changed or not all(actor and actor.options.is_async for actor in actors):
            self._async_only_since = self._timers.now
        elif self._timers.now - self._async_only_since >= _LONG_WAIT_SECONDS:
            for call in (
                next(iter(actor.sent_calls.values())) for actor in actors if actor and actor.sent_calls
            ):
                self._outbox.notify_once(
                    ("call", call.options.name),
                    f"The {call.label} has waited {_LONG_WAIT_SECONDS:g} s, and no task or other actor is running.",
                )


def _can_progress(attempt: Attempt) -> bool:
    if attempt.client_id is None or attempt.is_exiting:
        return True
    actor = attempt.task.actor
    if actor and actor.is_ready and (not actor.sent_calls or actor.options.is_async):
        return bool(actor.sent_calls)
    return not (attempt.is_waiting or attempt.open_question_count)
