"""Attempts, from the allocation of their resources to the release."""

from itertools import count

from runtime.protocol.records import UNIT, Value
from runtime.scheduler.events import ResourcesReleased
from runtime.scheduler.instructions import Outbox, StopAttempt
from runtime.scheduler.machine_index import MachineIndex
from runtime.scheduler.machines import Machine
from runtime.scheduler.nesting import UNBLOCK_DELAY, InstanceLimiter
from runtime.scheduler.records import Allocation, Attempt, Task
from runtime.scheduler.timers import TimerKind, Timers

# This much of each wait for an answer counts against the timeout, or a task that does little but ask
# would outlive its timeout many times over.
_NORMAL_ANSWER_SECONDS = 0.1


class AttemptTable:
    """The attempts that hold resources. Only this class changes a machine's available resources."""

    def __init__(
        self, machines: MachineIndex, limiter: InstanceLimiter, timers: Timers, outbox: Outbox
    ) -> None:
        self.by_id: dict[int, Attempt] = {}  # Until their resources are released.
        self.by_client: dict[int, Attempt] = {}  # Until their outcome.
        self._machines = machines
        self._limiter = limiter
        self._timers = timers
        self._outbox = outbox
        self._ids = count(1)

    def get_machine(self, attempt: Attempt) -> Machine:
        """Return the machine whose resources the attempt holds."""
        return self._machines.by_id[attempt.allocation.machine_id]

    def allocate(self, task: Task, allocation: Allocation) -> Attempt:
        """Create the task's next attempt, and subtract its resources from the machine's."""
        attempt = task.attempt = Attempt(next(self._ids), task, task.request, allocation)
        machine = self._machines.by_id[allocation.machine_id]
        attempt.has_shared_gpu = 0 < allocation.gpu_fraction < UNIT
        self.by_id[attempt.id] = machine.attempts[attempt.id] = attempt
        machine.available.add_attempt(attempt, -1)
        self._machines.record_allocation(machine, attempt.request)
        self._limiter.add_attempt(attempt, self._timers.now)
        return attempt

    def attach_client(self, attempt: Attempt, client_id: int) -> None:
        """Record the attempt's process, and start the task's timeout."""
        attempt.client_id = client_id
        self.by_client[client_id] = attempt
        task = attempt.task
        if task.options.timeout is not None and not task.actor:
            self._timers.set_deadline(
                self._timers.now + task.options.timeout, TimerKind.TASK_TIMEOUT, task.id
            )

    def set_waiting(self, attempt: Attempt, is_waiting: bool) -> None:
        """Block the attempt at once, or unblock it after `UNBLOCK_DELAY`."""
        attempt.is_waiting = is_waiting
        if is_waiting:
            attempt.last_wait_time = self._timers.now
            self._timers.cancel(TimerKind.UNBLOCK, attempt.id)
            self.set_blocked(attempt, True)
        else:
            self._timers.set_deadline(self._timers.now + UNBLOCK_DELAY, TimerKind.UNBLOCK, attempt.id)

    def set_blocked(self, attempt: Attempt, is_blocked: bool) -> None:
        """Release or reacquire the attempt's CPUs. It keeps its other resources."""
        if attempt.is_blocked != is_blocked:
            attempt.is_blocked = is_blocked
            machine = self.get_machine(attempt)
            machine.available.cpus += attempt.request.cpus if is_blocked else -attempt.request.cpus
            self._machines.record_release(machine)
            self._limiter.record_blocked_change(attempt)

    def open_question(self, attempt: Attempt) -> None:
        """Count a question to the submitter, and pause the task's timeout."""
        attempt.open_question_count += 1
        if attempt.open_question_count == 1:
            attempt.asked_at = self._timers.now
            attempt.paused_deadline = self._timers.cancel(TimerKind.TASK_TIMEOUT, attempt.task.id)

    def close_question(self, attempt: Attempt) -> None:
        """Count an answer, and resume the task's timeout without the time for which the answer was late."""
        attempt.open_question_count = max(0, attempt.open_question_count - 1)
        if not attempt.open_question_count and attempt.paused_deadline is not None:
            late_seconds = max(0.0, self._timers.now - attempt.asked_at - _NORMAL_ANSWER_SECONDS)
            deadline, attempt.paused_deadline = attempt.paused_deadline + late_seconds, None
            self._timers.set_deadline(deadline, TimerKind.TASK_TIMEOUT, attempt.task.id)

    def kill(self, attempt: Attempt, reason: Value, is_preempted: bool = False) -> None:
        """Kill the attempt's process. `reason` becomes the task's error, unless `is_preempted`."""
        if attempt.kill_reason is None:
            self._outbox.instructions.append(StopAttempt(attempt.id, attempt.allocation.machine_id, True))
            attempt.kill_reason, attempt.is_preempted = reason, is_preempted

    def record_outcome(self, attempt: Attempt) -> None:
        """Detach an attempt that has its outcome from its task and its client."""
        task = attempt.task
        if attempt.is_blocked:
            self._timers.cancel(TimerKind.UNBLOCK, attempt.id)
        if task.options.timeout is not None:
            self._timers.cancel(TimerKind.TASK_TIMEOUT, task.id)
        self._limiter.remove_attempt(attempt, self._timers.now)
        if attempt.client_id is not None:
            del self.by_client[attempt.client_id]
        attempt.has_outcome = True
        task.attempt = None

    def release_resources(self, event: ResourcesReleased) -> None:
        """Return the attempt's resources to its machine."""
        attempt = self.by_id.pop(event.attempt_id)
        machine = self._machines.by_id[attempt.allocation.machine_id]
        del machine.attempts[attempt.id]
        machine.available.add_attempt(attempt, +1)
        self._machines.record_release(machine)
        if attempt.allocation.gpu_ids:
            machine.barrier_seconds = event.barrier_seconds

    def check_invariants(self) -> None:
        """Assert that the indexes by id, client, machine and task agree."""
        machines = self._machines.by_id.values()
        assert self.by_id == {id: attempt for machine in machines for id, attempt in machine.attempts.items()}
        live_attempts = [attempt for attempt in self.by_id.values() if not attempt.has_outcome]
        assert self.by_client == {
            attempt.client_id: attempt for attempt in live_attempts if attempt.client_id
        }
        for attempt in live_attempts:
            assert attempt.task.attempt is attempt, attempt
            assert attempt.is_blocked or not attempt.is_waiting, attempt
        resumed_ids = {
            attempt.id for attempt in live_attempts if attempt.is_blocked and not attempt.is_waiting
        }
        assert set(self._timers.get_keys(TimerKind.UNBLOCK)) == resumed_ids
