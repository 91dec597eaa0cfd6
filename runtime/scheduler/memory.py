"""Which attempts are killed when one exceeds its own memory limit, or the run exceeds a machine's."""

from collections import deque

from runtime.protocol.records import MEMORY, make_failure
from runtime.scheduler.attempts import AttemptTable
from runtime.scheduler.events import MemoryMeasured
from runtime.scheduler.instructions import Outbox
from runtime.scheduler.machines import Machine
from runtime.scheduler.records import Attempt, Task, TaskState
from runtime.units import format_size

_PEAK_HISTORY_LENGTH = 8
_REACTION_SECONDS = 0.04  # Until the next reading has arrived, and a killed process has freed its memory.


def get_soft_limit(limit: int) -> int:
    """Return the usage above which no new attempt starts."""
    return limit - 3 * _get_margin(limit)


def get_hard_limit(limit: int) -> int:
    """Return the usage above which attempts are killed, before the kernel or batch system kills them all."""
    return limit - _get_margin(limit)


def _get_margin(limit: int) -> int:
    return min(limit // 20, 2 << 30)


class MemoryPolicy:
    """Admits and kills attempts according to the machines' memory readings."""

    def __init__(self, attempts: AttemptTable, outbox: Outbox) -> None:
        self._attempts = attempts
        self._outbox = outbox
        self._readings: dict[int, MemoryMeasured] = {}
        self._preempted_tasks: list[Task] = []  # Killed for the run's memory, and not yet ended.
        # By function. Once an instance has been preempted, later ones wait until their expected peak fits;
        # otherwise each would be killed in turn.
        self._recent_peaks: dict[str, deque[int]] = {}
        self._running_peaks: dict[Attempt, int] = {}  # Of the running instances of those functions.

    def can_start_task(self, task: Task, machine: Machine, is_extra_instance: bool) -> bool:
        """Return whether `machine` has the memory to start `task` now."""
        is_above_soft_limit = machine.is_above_soft_memory_limit
        if not (is_above_soft_limit or self._preempted_tasks or task.program.code in self._recent_peaks):
            return True
        running_count = sum(attempt.will_end for attempt in machine.attempts.values())
        if not running_count:  # Waiting would free no memory.
            return not (is_extra_instance and is_above_soft_limit)
        self._preempted_tasks = [
            other for other in self._preempted_tasks if other.state is not TaskState.ENDED
        ]
        has_too_many_attempts = any(
            running_count > (other.max_other_attempts or 0)
            for other in self._preempted_tasks
            if not other.attempt or other.attempt.allocation.machine_id == machine.id
        )
        return not (is_above_soft_limit or has_too_many_attempts) and self._is_expected_to_fit(task, machine)

    def apply_reading(self, machine: Machine, reading: MemoryMeasured) -> None:
        """Update `machine.is_above_soft_memory_limit`, and kill attempts that exceed a limit."""
        self._readings[machine.id] = reading
        usage = {
            machine.attempts[attempt_id]: used_bytes
            for attempt_id, used_bytes in reading.bytes_by_attempt.items()
            if attempt_id in machine.attempts
        }
        self._update_peaks(usage)
        for attempt, used_bytes in usage.items():
            if (own_limit := attempt.request.memory) and used_bytes > own_limit and not attempt.is_exiting:
                remedy = "Raise memory=, or use less."
                self._fail_attempt(attempt, used_bytes, own_limit, "its memory= option", remedy)
        machine.is_above_soft_memory_limit = reading.total_bytes > get_soft_limit(
            machine.total.others[MEMORY]
        )
        if machine.is_above_soft_memory_limit:
            exiting_bytes = sum(usage.pop(attempt) for attempt in list(usage) if attempt.is_exiting)
            self._free_memory(machine, usage, reading.total_bytes - exiting_bytes, reading.growth_rate)

    def handle_oom_kill(self, attempt: Attempt, peak_memory: int) -> None:
        """Treat an attempt that the kernel killed between two readings as if this policy had chosen it."""
        attempts = self._attempts.get_machine(attempt).attempts.values()
        running = [other for other in attempts if other.will_end and not other.is_exiting]
        if attempt in running and len(running) > 1:
            self._preempt_attempt(attempt, len(running) - 2, peak_memory)
        else:
            self._fail_for_run_limit(attempt, peak_memory, "killed by the kernel")

    def get_reading(self, machine: Machine) -> MemoryMeasured:
        """Return the machine's latest reading."""
        return self._readings.get(machine.id) or MemoryMeasured(machine.id, 0, {})

    def remove_machine(self, machine_id: int) -> None:
        """Drop the reading of a lost machine."""
        self._readings.pop(machine_id, None)

    def _free_memory(
        self, machine: Machine, usage: dict[Attempt, int], total_bytes: int, growth_rate: float
    ) -> None:
        limit = machine.total.others[MEMORY]
        running = sorted(
            (attempt for attempt in usage if attempt.will_end),
            key=lambda attempt: (-attempt.task.priority, attempt.id),
        )
        # Fast growth would cross the margin before the next reading, so preemption starts earlier.
        threshold = min(get_hard_limit(limit), limit - growth_rate * _REACTION_SECONDS)
        while total_bytes > threshold and len(running) > 1:
            code = running[-1].task.program.code
            expected_peak = max(usage[other] for other in running if other.task.program.code == code)
            victim = running.pop()
            self._preempt_attempt(victim, len(running) - 1, expected_peak)
            total_bytes -= usage.pop(victim)
        # A dying process reports no memory some time before its cgroup stops counting it.
        is_release_pending = total_bytes < limit and any(
            attempt.is_exiting for attempt in machine.attempts.values()
        )
        if total_bytes > get_hard_limit(limit) and usage and not is_release_pending:
            # The remaining attempts cannot be deferred, so one fails only if that frees enough.
            largest = max(usage, key=usage.__getitem__)
            if usage[largest] > _get_margin(limit) // (4 if total_bytes > limit else 1):
                self._fail_for_run_limit(largest, usage[largest], "stopped")
                return
        if total_bytes > limit:
            self._outbox.notify_once(
                "past the memory limit",
                f"The run is past its memory limit of {format_size(limit)}, and stopping tasks would not help. "
                "They now run one at a time. Free memory in the script itself, or give the run more.",
            )

    def _preempt_attempt(self, attempt: Attempt, max_other_attempts: int, expected_peak: int) -> None:
        task, machine = attempt.task, self._attempts.get_machine(attempt)
        reading = self.get_reading(machine)
        task.max_other_attempts = max_other_attempts
        self._preempted_tasks.append(task)
        self._recent_peaks[task.program.code] = deque([expected_peak], _PEAK_HISTORY_LENGTH)
        self._outbox.notify_once(
            ("memory", task.program.code),
            f"The run reached its memory limit of {format_size(machine.total.others[MEMORY])} "
            f"(from {reading.limit_source}), so the {task.label} was stopped, and will run again with fewer "
            f"concurrent tasks. {reading.remark}".rstrip(),
        )
        reason = make_failure("OutOfMemoryError", f"The {task.label} was stopped for the run's memory limit.")
        self._attempts.kill(attempt, reason, is_preempted=True)

    def _fail_for_run_limit(self, attempt: Attempt, peak_memory: int, action: str) -> None:
        machine = self._attempts.get_machine(attempt)
        reading = self.get_reading(machine)
        context = (
            reading.remark or f"The whole run used {format_size(reading.total_bytes)} when last measured."
        )
        remedy = f"{context} Use less memory, or give the run more."
        self._fail_attempt(
            attempt, peak_memory, machine.total.others[MEMORY], reading.limit_source, remedy, action
        )

    def _fail_attempt(
        self,
        attempt: Attempt,
        peak_memory: int,
        limit: int,
        source: str,
        remedy: str,
        action: str = "stopped",
    ) -> None:
        message = (
            f"The {attempt.task.label} was {action}: it reached {format_size(peak_memory)}, with a limit of "
            f"{format_size(limit)} (from {source}). {remedy}"
        )
        self._attempts.kill(attempt, make_failure("OutOfMemoryError", message))

    def _update_peaks(self, usage: dict[Attempt, int]) -> None:
        for attempt in [attempt for attempt in self._running_peaks if attempt.has_outcome]:
            peak = self._running_peaks.pop(attempt)
            if attempt.kill_reason is None:
                self._recent_peaks[attempt.task.program.code].append(peak)
        for attempt, used_bytes in usage.items():
            if attempt.task.program.code in self._recent_peaks and not attempt.has_outcome:
                self._running_peaks[attempt] = max(used_bytes, self._running_peaks.get(attempt, 0))

    def _get_expected_peak(self, task: Task) -> int:
        peaks = self._recent_peaks.get(task.program.code)
        return sum(peaks) // len(peaks) if peaks else 0

    def _is_expected_to_fit(self, task: Task, machine: Machine) -> bool:
        expected_peak = self._get_expected_peak(task)
        if not expected_peak:
            return True
        reading = self.get_reading(machine)
        attempt_bytes = sum(
            max(reading.bytes_by_attempt.get(attempt.id, 0), self._get_expected_peak(attempt.task))
            for attempt in machine.attempts.values()
        )
        other_bytes = reading.total_bytes - sum(reading.bytes_by_attempt.values())
        return other_bytes + attempt_bytes + expected_peak <= get_soft_limit(machine.total.others[MEMORY])
