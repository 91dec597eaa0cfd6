"""The decisions of automatic packing, as properties and against a model of a GPU."""

import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.machine.gpus.packing import (
    MAX_CONCURRENCY,
    MEMORY_MARGIN,
    Measurement,
    Packer,
    choose_target,
    count_memory_slots,
    estimate_gain,
)

TOTAL_BYTES = 1000
durations = st.floats(1e-3, 1e3)
step_counts = st.floats(0, 1e4)
measurements = st.builds(
    Measurement,
    st.integers(1, MAX_CONCURRENCY),
    st.none() | durations,
    st.dictionaries(st.integers(0, 5), durations, max_size=4),
)


@given(measurements, measurements, step_counts)
def test_target_is_in_range_and_grows_at_most_fourfold(previous, current, step_count):
    low, high = sorted([previous.concurrency, current.concurrency])
    assert low <= choose_target(previous, current, step_count) <= min(MAX_CONCURRENCY, 4 * high)


@given(measurements, measurements, step_counts, st.floats(1, 100))
def test_slower_steps_never_raise_the_gain(low, high, step_count, factor):
    slower = high._replace(step_seconds={key: factor * seconds for key, seconds in high.step_seconds.items()})
    assert estimate_gain(low, slower, step_count) <= estimate_gain(low, high, step_count) * (1 + 1e-9)


@given(st.integers(1, 8), st.integers(2, 4), durations, st.lists(durations, max_size=5))
def test_saturated_gpu_keeps_lower_concurrency_whatever_the_new_configs(concurrency, factor, step, new_steps):
    low = Measurement(concurrency, None, {-1: step})
    high = Measurement(concurrency * factor, None, {-1: step * factor, **dict(enumerate(new_steps))})
    assert choose_target(low, high, 100) == choose_target(high, low, 100) == concurrency


@given(
    st.integers(0, TOTAL_BYTES),
    st.integers(1, TOTAL_BYTES),
    st.lists(st.integers(0, TOTAL_BYTES), max_size=5),
)
def test_memory_slots_are_the_most_that_fit(used_bytes, peak_bytes, starting):
    slot_count = count_memory_slots(TOTAL_BYTES, used_bytes, peak_bytes, starting)
    expected_bytes = (
        used_bytes + sum(max(0, peak_bytes - size) for size in starting) + slot_count * peak_bytes
    )
    assert expected_bytes <= TOTAL_BYTES * (1 - MEMORY_MARGIN) < expected_bytes + peak_bytes


@dataclass
class SimulatedTask:
    size: int
    startup_seconds: float
    step_seconds: float
    remaining_steps: int
    step_progress: float = 0.0


@dataclass
class Simulation:
    """A GPU that runs `capacity` tasks at full speed, and divides that speed among more."""

    capacity: float
    cpu_count: int = MAX_CONCURRENCY
    reports_steps: bool = True
    task_counts: list[int] = field(default_factory=list)
    out_of_memory_count: int = 0
    packer: Packer = field(default_factory=Packer)
    now: float = 0.0

    def run_tasks(self, tasks, tick=0.1):
        """Return the elapsed time. A task that runs out of memory is dropped."""
        queued, running, start = list(tasks), {}, self.now
        while queued or running:
            self.now += tick
            while queued and len(running) < min(self.packer.concurrency, self.cpu_count):
                running[id(queued[0])] = queued[0]
                self.packer.start_task(id(queued.pop(0)), 1, self.now)
            self.task_counts.append(len(running))
            active = {key: task for key, task in running.items() if task.startup_seconds <= 0}
            used_bytes = sum(task.size for task in active.values())
            for key, task in list(running.items()):
                if key in active:
                    task.step_progress += tick * min(1, self.capacity / len(active))
                    if task.step_progress >= task.step_seconds:
                        task.step_progress -= task.step_seconds
                        task.remaining_steps -= 1
                        if self.reports_steps:
                            self.packer.record_progress(key, self.now)
                    if not task.remaining_steps:
                        self.packer.end_task(key, self.now, succeeded=True, out_of_memory=False)
                        used_bytes -= running.pop(key).size
                    continue
                task.startup_seconds -= tick
                if task.startup_seconds <= 0 and used_bytes + task.size > TOTAL_BYTES:
                    self.packer.end_task(key, self.now, succeeded=False, out_of_memory=True)
                    self.out_of_memory_count += 1
                    del running[key]
                elif task.startup_seconds <= 0:
                    used_bytes += task.size
                    self.packer.record_memory(key, task.size)
            self.packer.update(TOTAL_BYTES, used_bytes, self.now)
            assert 1 <= self.packer.concurrency <= MAX_CONCURRENCY
        return self.now - start


def make_tasks(count, size=10, startup_seconds=0.5, step_count=10, seed=None):
    generator = random.Random(seed)
    return [
        SimulatedTask(size, startup_seconds, 1.0 if seed is None else generator.uniform(0.5, 2), step_count)
        for _ in range(count)
    ]


@settings(max_examples=25)
@given(st.integers(1, 12), st.integers(1, 16), st.integers(10, 900), st.booleans(), st.integers(0, 99))
def test_throughput_approaches_the_best_fixed_concurrency_without_running_out_of_memory(
    capacity, cpu_count, size, reports_steps, seed
):
    parallelism = min(capacity, cpu_count, int(TOTAL_BYTES * (1 - MEMORY_MARGIN)) // size)
    tasks = make_tasks(40 * parallelism, size, step_count=4, seed=seed)
    ideal_seconds = sum(0.6 + 4 * task.step_seconds for task in tasks) / parallelism
    simulation = Simulation(capacity, cpu_count, reports_steps)
    assert simulation.run_tasks(tasks) < 1.4 * ideal_seconds
    assert simulation.out_of_memory_count == 0


def test_tasks_that_saturate_the_gpu_mostly_run_alone():
    simulation = Simulation(capacity=1)
    simulation.run_tasks(make_tasks(60, startup_seconds=0.1, step_count=30, seed=0))
    assert max(simulation.task_counts) == 2 and simulation.task_counts.count(1) > 0.7 * len(
        simulation.task_counts
    )


def test_long_startup_is_overlapped_even_on_a_saturated_gpu():
    simulation = Simulation(capacity=1)
    assert simulation.run_tasks(make_tasks(100, startup_seconds=3, step_count=3)) < 0.65 * 100 * 6


def test_long_first_task_gets_neighbours_before_it_ends():
    simulation = Simulation(capacity=8, cpu_count=8)
    assert simulation.run_tasks(make_tasks(8, step_count=100)) < 115


@pytest.mark.parametrize(("sizes", "expected_count"), [((20, 400), 2), ((400, 20), 8)])
def test_concurrency_follows_the_size_of_recent_tasks(sizes, expected_count):
    simulation = Simulation(capacity=8, cpu_count=8)
    first, second = (make_tasks(80, size, step_count=3) for size in sizes)
    simulation.run_tasks(first + second)
    assert max(simulation.task_counts[-150:]) == expected_count and simulation.out_of_memory_count <= 8
