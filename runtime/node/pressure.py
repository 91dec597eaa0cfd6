"""Decides how much of external processes' memory counts against the run's limit. Pure."""

from runtime.machine.memory import MACHINE_SOURCE, MemoryReading
from runtime.scheduler.memory import get_hard_limit, get_soft_limit

# If external processes leave less than this, the margins stay those of a run with this limit.
_MIN_EFFECTIVE_LIMIT = 1280 << 20


class MemoryPressure:
    """Maps readings to the scale of the run's `limit`, to which the scheduler applies its thresholds."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._baseline: MemoryReading | None = None  # The last reading below the soft limit, or the first.

    def get_effective_usage(self, reading: MemoryReading) -> tuple[int, float]:
        """Return the total bytes and the growth rate to report to the scheduler.

        The margins are those of the memory that external processes leave: 2 GB free is enough for a small
        search, however large the machine. The total is as far from each threshold as it is under that limit.
        """
        limit, available = self._limit, self._limit - reading.total_bytes
        effective_limit = min(limit, max(reading.own_bytes + available, _MIN_EFFECTIVE_LIMIT))
        if (headroom := available - (effective_limit - get_soft_limit(effective_limit))) >= 0:
            self._baseline = reading
            return get_soft_limit(limit) - headroom, reading.growth_rate
        baseline = self._baseline = self._baseline or reading
        total_bytes = get_hard_limit(limit) - (
            available - (effective_limit - get_hard_limit(effective_limit))
        )
        own_growth = max(0, reading.own_bytes - baseline.own_bytes)
        total_growth = reading.total_bytes - baseline.total_bytes
        if reading.tightest_source == MACHINE_SOURCE and total_growth > 2 * own_growth:
            # External processes caused most of the growth. Outside a job's cgroup the kernel kills only
            # what it must, so no task starts, but running tasks are not stopped for another user's spike.
            return min(total_bytes, get_hard_limit(limit)), 0.0
        return total_bytes, reading.growth_rate
