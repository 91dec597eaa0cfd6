"""How external processes' memory counts against the run's limit."""

import pytest

from runtime.machine.memory import MACHINE_SOURCE, MemoryReading
from runtime.node.pressure import MemoryPressure
from runtime.scheduler.memory import get_hard_limit, get_soft_limit

GB = 1 << 30
LIMIT = 16 * GB


@pytest.mark.parametrize(
    ("source", "before", "after", "expected_level"),
    [
        pytest.param(MACHINE_SOURCE, (0.2, 0.7), (0.2, 0.7), "normal", id="small run on a busy laptop"),
        pytest.param("a cgroup", (0.2, 0.7), (0.2, 0.7), "normal", id="small run in a busy container"),
        pytest.param(MACHINE_SOURCE, (0.2, 0.1), (0.2, 0.1), "soft", id="little memory from the start"),
        pytest.param(MACHINE_SOURCE, (6, 5), (6.2, 0.05), "soft", id="another user's spike"),
        pytest.param(MACHINE_SOURCE, (2, 4), (5.9, 0.1), "hard", id="the run's own growth"),
        pytest.param("a cgroup", (6, 5), (6, 0.05), "hard", id="external growth in the job's cgroup"),
    ],
)
def test_external_memory_stops_tasks_only_if_the_run_is_at_risk(source, before, after, expected_level):
    """`before` and `after` are the run's own memory and the available memory, in GB."""
    pressure = MemoryPressure(LIMIT)
    for own, available in (before, after):
        reading = MemoryReading(int(LIMIT - available * GB), {}, int(own * GB), source)
        total_bytes, _ = pressure.get_effective_usage(reading)
    exceeded_count = (total_bytes > get_soft_limit(LIMIT)) + (total_bytes > get_hard_limit(LIMIT))
    assert ["normal", "soft", "hard"][exceeded_count] == expected_level


@pytest.mark.parametrize("own_bytes", [0, 300 << 20, 14 * GB, 16 * GB, 20 * GB])
def test_usage_is_unchanged_without_external_processes(own_bytes):
    reading = MemoryReading(own_bytes, {}, own_bytes, MACHINE_SOURCE, 5.0)
    assert MemoryPressure(LIMIT).get_effective_usage(reading) == (own_bytes, 5.0)
