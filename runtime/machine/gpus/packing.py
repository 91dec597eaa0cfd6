"""Decides how many tasks with num_gpus="auto" run on one GPU. Pure: times and readings are arguments.

Two limits apply. `count_memory_slots` keeps the expected peaks within the GPU's memory. `choose_target`
climbs towards the concurrency with the highest throughput, by comparing measurements at two concurrencies.
A step is the interval between two progress events of a task, which for a trial are its reports.
"""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

import msgspec

MAX_CONCURRENCY = 32
MIN_GAIN = 1.1  # A higher concurrency is kept only if it multiplies throughput by at least this.
MEMORY_MARGIN = 0.05  # The part of the GPU's memory that is left for growth.
# A task's steps are averaged over this part of the search's duration so far, within these bounds. So the first
# decisions are quick, and later ones are precise.
_SAMPLE_RATIO, _MIN_SAMPLE_SECONDS, _MAX_SAMPLE_SECONDS = 0.05, 0.25, 10.0
# After a comparison has ended the climb, the next one is delayed by a multiple of its duration.
# The multiple is smaller if the lower concurrency won a comparison between different configs.
_HOLD_FACTOR, _UNPAIRED_HOLD_FACTOR, _MIN_HOLD_SECONDS = 10, 2, 10.0
# The gain relative to linear scaling. Above the first, the GPU is mostly idle; below the second, it is saturated.
_IDLE_EFFICIENCY, _SATURATED_EFFICIENCY = 0.85, 0.65
_HISTORY_LENGTH = 16  # The number of ended tasks from which the next one is predicted.


class Measurement(NamedTuple):
    """The speed of the tasks at one concurrency."""

    concurrency: int
    startup_seconds: float | None  # The median time to a task's first progress event.
    step_seconds: Mapping[int, float]  # The mean duration of a step, by task.


def estimate_gain(low: Measurement, high: Measurement, step_count: float) -> float:
    """Return the throughput at `high` divided by that at `low`, for tasks with `step_count` steps.

    Configs differ in speed, so a task is compared with itself wherever it ran at both concurrencies.
    """
    startups = [seconds for seconds in (low.startup_seconds, high.startup_seconds) if seconds is not None]
    # The very first task also fills caches, so a slower start at `low` is not due to the concurrency.
    low_seconds = min(startups, default=0.0)
    high_seconds = low_seconds if high.startup_seconds is None else high.startup_seconds
    if low.step_seconds and high.step_seconds:
        low_step, high_step = median(low.step_seconds.values()), median(high.step_seconds.values())
        if common := low.step_seconds.keys() & high.step_seconds.keys():
            high_step = low_step * median(high.step_seconds[key] / low.step_seconds[key] for key in common)
        low_seconds += step_count * low_step
        high_seconds += step_count * high_step
    slowdown = max(1.0, high_seconds / low_seconds) if low_seconds else 1.0
    return high.concurrency / low.concurrency / slowdown


def choose_target(previous: Measurement, current: Measurement, step_count: float) -> int:
    """Return the concurrency to use after a change from `previous` to `current`."""
    low, high = sorted((previous, current), key=lambda measurement: measurement.concurrency)
    gain = estimate_gain(low, high, step_count)
    if gain < MIN_GAIN:
        return low.concurrency
    efficiency = gain * low.concurrency / high.concurrency
    if high is previous or efficiency < _SATURATED_EFFICIENCY:
        return high.concurrency
    return min(MAX_CONCURRENCY, high.concurrency * (4 if efficiency >= _IDLE_EFFICIENCY else 2))


def predict_peak_bytes(peaks: Collection[int]) -> int:
    """Return the upper quartile. A rare larger task is retried, which costs less than providing for it."""
    return sorted(peaks)[math.ceil(0.75 * (len(peaks) - 1))] if peaks else 0


def count_memory_slots(total_bytes: int, used_bytes: int, peak_bytes: int, starting: Sequence[int]) -> int:
    """Return how many more tasks of `peak_bytes` fit; negative if some must end first.

    `starting` has the current memory of each task that has not finished its first step, and may still grow.
    """
    if not peak_bytes:
        return MAX_CONCURRENCY
    growth_bytes = sum(max(0, peak_bytes - size) for size in starting)
    return int((total_bytes * (1 - MEMORY_MARGIN) - used_bytes - growth_bytes) // peak_bytes)


class _Task(msgspec.Struct):
    slot_count: int
    started_at: float
    progressed_at: float | None = None
    step_count: int = 0
    current_bytes: int = 0
    peak_bytes: int = 0


class _Window:
    """Collects one `Measurement` from the tasks that were running when it opened, and their successors."""

    def __init__(self, tasks: Mapping[int, _Task], sample_seconds: float) -> None:
        self.concurrency = len(tasks)
        self.startups: list[float] = []
        self.steps: dict[int, tuple[float, int]] = {}  # (total seconds, count) by task.
        self.completed: set[int] = set()
        self._sample_seconds = sample_seconds
        self._starting = {key for key, task in tasks.items() if task.progressed_at is None}
        self._max_starting = len(self._starting) // 2
        # A task that is still starting puts no load on the GPU, so steps count only once most have started.
        self._loaded_at: float | None = None

    def end_startup(self, key: int, now: float) -> None:
        self._starting.discard(key)
        self.check_loaded(now)

    def check_loaded(self, now: float) -> None:
        if self._loaded_at is None and len(self._starting) <= self._max_starting:
            self._loaded_at = now

    def add_step(self, key: int, start: float, end: float) -> None:
        if self._loaded_at is not None and start >= self._loaded_at:
            seconds, count = self.steps.get(key, (0.0, 0))
            self.steps[key] = seconds + end - start, count + 1

    def get_measurement(self) -> Measurement | None:
        sampled = {key for key, (seconds, _) in self.steps.items() if seconds >= self._sample_seconds}
        if self._loaded_at is None or 2 * len(sampled | self.completed) <= self.concurrency:
            return None
        return Measurement(
            self.concurrency,
            median(self.startups) if self.startups else None,
            {key: seconds / count for key, (seconds, count) in self.steps.items() if seconds},
        )


class Packer:
    """The state of the decision for one GPU. Tasks are identified by keys that are never reused."""

    def __init__(self) -> None:
        self.concurrency = 1  # The number of slots: the throughput target, limited by memory.
        self._target = 1
        self._tasks: dict[int, _Task] = {}
        self._peaks: deque[int] = deque(maxlen=_HISTORY_LENGTH)
        self._step_counts: deque[int] = deque(maxlen=_HISTORY_LENGTH)
        self._free_bytes = 0
        self._window: _Window | None = None
        self._previous: Measurement | None = None  # Set while the target is being compared with it.
        self._first_start = math.inf
        self._changed_at = 0.0
        self._hold_until = -math.inf
        self._probes_upwards = True

    def start_task(self, key: int, slot_count: int, now: float) -> None:
        """Record that a task has started."""
        self._tasks[key] = _Task(slot_count, now)
        self._first_start = min(self._first_start, now)

    def is_starting(self, key: int) -> bool:
        """Return whether the task has had no progress event yet."""
        return self._tasks[key].progressed_at is None

    def record_progress(self, key: int, now: float) -> None:
        """Record that a task has finished its startup or a step."""
        task = self._tasks[key]
        if task.progressed_at is not None:
            task.step_count += 1
            if self._window:
                self._window.add_step(key, task.progressed_at, now)
        elif self._window:
            self._window.startups.append(now - task.started_at)
            self._window.end_startup(key, now)
        task.progressed_at = now

    def record_memory(self, key: int, size: int) -> None:
        """Record a task's current GPU memory."""
        task = self._tasks[key]
        task.current_bytes, task.peak_bytes = size, max(size, task.peak_bytes)

    def end_task(self, key: int, now: float, *, succeeded: bool, out_of_memory: bool) -> None:
        """Record that a task has returned, raised or been killed."""
        if succeeded and self._tasks[key].progressed_at is None:
            self.record_progress(key, now)
        task = self._tasks.pop(key)
        if self._window:
            self._window.end_startup(key, now)
        if out_of_memory:
            self._peaks.append(task.peak_bytes + self._free_bytes)  # A lower bound of what it needed.
            self._probes_upwards = True
            self._hold_target(max(1, min(self._target, len(self._tasks))), now)
        elif task.progressed_at is not None:
            self._peaks.append(task.peak_bytes)
            self._step_counts.append(task.step_count)
            if self._window:
                self._window.completed.add(key)

    def update(self, total_bytes: int, used_bytes: int, now: float) -> None:
        """Recompute `concurrency` from a reading of the GPU. `total_bytes` is 0 if there is none."""
        self._free_bytes = total_bytes - used_bytes
        self._update_target(now)
        tasks = self._tasks.values()
        peaks = [*self._peaks, *(task.peak_bytes for task in tasks if task.progressed_at is not None)]
        starting = [task.current_bytes for task in tasks if task.progressed_at is None]
        free_slots = count_memory_slots(total_bytes, used_bytes, predict_peak_bytes(peaks), starting)
        self.concurrency = max(1, min(self._target, sum(task.slot_count for task in tasks) + free_slots))

    def _update_target(self, now: float) -> None:
        if not self._window and now >= self._hold_until and self._has_reached_target():
            sample_seconds = _SAMPLE_RATIO * (now - self._first_start)
            self._window = _Window(
                self._tasks, min(max(sample_seconds, _MIN_SAMPLE_SECONDS), _MAX_SAMPLE_SECONDS)
            )
            self._window.check_loaded(now)
        if not (self._window and (current := self._window.get_measurement())):
            return
        previous = self._previous
        if previous is None:
            if self._predict_step_count() > 2 and current.step_seconds.keys().isdisjoint(self._tasks):
                return  # Wait for a measured task that is still running, to compare it with itself.
            goes_up = self._probes_upwards or current.concurrency == 1
            target = min(MAX_CONCURRENCY, 2 * current.concurrency) if goes_up else current.concurrency // 2
        else:
            target = choose_target(previous, current, self._predict_step_count())
        if target != current.concurrency and not (previous and target == previous.concurrency):
            self._target, self._previous, self._window, self._changed_at = target, current, None, now
            return
        hold_seconds = 0.0
        if previous:
            lower_won = target < max(previous.concurrency, current.concurrency)
            is_uncertain = lower_won and previous.step_seconds.keys().isdisjoint(current.step_seconds)
            hold_seconds = (now - self._changed_at) * (
                _UNPAIRED_HOLD_FACTOR if is_uncertain else _HOLD_FACTOR
            )
            # Alternating the direction follows a changing workload, and undoes a decision due to noise.
            self._probes_upwards = is_uncertain or current.concurrency < previous.concurrency
        else:
            self._probes_upwards = False  # The target is MAX_CONCURRENCY.
        self._hold_target(target, now, hold_seconds)

    def _has_reached_target(self) -> bool:
        """CPUs, memory or the length of the queue may keep the task count below a raised target."""
        task_count = len(self._tasks)
        if self._previous and self._target > self._previous.concurrency:
            return task_count > self._previous.concurrency
        return 0 < task_count <= self._target

    def _hold_target(self, target: int, now: float, seconds: float = 0.0) -> None:
        self._hold_until = now + max(_MIN_HOLD_SECONDS, seconds)
        self._target, self._previous, self._window = target, None, None

    def _predict_step_count(self) -> float:
        running_count = max((task.step_count for task in self._tasks.values()), default=0)
        # Before any task has ended, the running ones are assumed to be far from their end.
        return max(fmean(self._step_counts), running_count) if self._step_counts else 10.0 * running_count
