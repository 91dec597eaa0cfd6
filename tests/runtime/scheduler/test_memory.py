"""Which attempts are killed for the run's memory, from readings alone."""

import pytest
from scheduler_simulation import Simulation

from runtime.scheduler.events import MemoryMeasured

GB = 1 << 30


def start_attempts(priorities, limit):
    simulation = Simulation(cpus=64, memory=limit)
    return simulation, [
        simulation.get_attempt(simulation.submit(priority=priority)) for priority in priorities
    ]


@pytest.mark.parametrize(
    ("limit_gb", "other_gb", "tasks", "growth_rate", "expected"),
    [
        (20, 1, [(0, 6), (0, 6), (0, 5)], 0, {}),
        (20, 1.5, [(0, 6), (0, 6), (0, 6)], 0, {2: "preempted"}),
        (20, 1.5, [(0, 6), (-1, 6), (0, 6)], 0, {1: "preempted"}),
        (20, 4, [(0, 14), (0, 2), (0, 2)], 0, {2: "preempted", 1: "preempted"}),
        (20, 1, [(0, 19), (0, 1)], 0, {1: "preempted", 0: "failed"}),
        (20, 19.5, [(0, 0.01)], 0, {}),
        (512, 1, [(0, 250), (0, 250)], 0, {}),
        (1, 0.1, [(0, 0.4), (0, 0.4)], 4, {1: "preempted"}),
        (1, 0.1, [(0, 0.8)], 4, {}),
    ],
)
def test_newest_attempt_of_lowest_priority_is_killed_first(limit_gb, other_gb, tasks, growth_rate, expected):
    """Each task is (priority, used GB)."""
    simulation, attempts = start_attempts([priority for priority, _ in tasks], limit_gb * GB)
    usage = {attempt.id: int(used_gb * GB) for attempt, (_, used_gb) in zip(attempts, tasks, strict=True)}
    total_bytes = int(other_gb * GB) + sum(usage.values())
    for _ in range(2):  # The second reading, taken while the victims exit, must kill no other attempt.
        simulation.send_event(MemoryMeasured(0, total_bytes, usage, growth_rate=growth_rate * GB))
    victims = [simulation.attempts[stop.attempt_id] for stop in simulation.stops]
    outcomes = {
        attempts.index(victim): "preempted" if victim.is_preempted else "failed" for victim in victims
    }
    assert outcomes == expected


def test_no_attempt_fails_for_memory_that_a_killed_one_is_still_freeing():
    simulation, (first, second) = start_attempts([0, 0], 20 * GB)
    for exiting_bytes in (9 * GB, 0):  # A dying process reports nothing, while its cgroup still counts it.
        simulation.send_event(MemoryMeasured(0, int(19.5 * GB), {first.id: 9 * GB, second.id: exiting_bytes}))
    assert [stop.attempt_id for stop in simulation.stops] == [second.id]
