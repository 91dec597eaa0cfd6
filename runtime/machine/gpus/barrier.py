"""Decides when an exited worker's GPU memory has been freed. Pure: samples and times are arguments.

The memory cannot be read directly, because NVML may list no processes. What can be read is the memory
that no other process accounts for, which must return to its baseline from before the worker started.
"""

from collections import deque
from typing import NamedTuple

import msgspec

TOLERANCE_BYTES = 64 << 20  # Well below the smallest CUDA context, and above the counters' noise.
# The device's used memory grows by several megabytes more for each process than NVML lists for it.
_PROCESS_OVERHEAD_BYTES = 16 << 20
BARRIER_TIMEOUT = 10.0
# If other processes obscure the baseline, a drop is the evidence, once it has been stable for this long.
SHORT_SETTLE_SECONDS, LONG_SETTLE_SECONDS = 0.04, 2.0
_HISTORY_SECONDS = 1.0  # The drop may precede the barrier, while the process is being reaped.


class MemorySample(NamedTuple):
    """One reading of a GPU."""

    total_bytes: int
    used_bytes: int
    bytes_by_pid: dict[int, int]
    live_pids: frozenset[int]  # The keys of `bytes_by_pid` that are running processes in this namespace.
    worker_ids_by_pid: dict[int, int]  # For the `live_pids` that belong to the run's allocations.

    def get_worker_bytes(self, worker_id: int) -> int:
        """Return the memory that is listed for the worker and its descendants."""
        return sum(
            self.bytes_by_pid[pid] for pid, owner in self.worker_ids_by_pid.items() if owner == worker_id
        )

    def get_unattributed_bytes(self, earlier_pids: frozenset[int]) -> int:
        """Return the used memory that belongs neither to a live process nor to one of `earlier_pids`."""
        other_pids = self.live_pids | earlier_pids
        return self.used_bytes - sum(size for pid, size in self.bytes_by_pid.items() if pid in other_pids)


class BarrierResult(NamedTuple):
    """An allocation that has passed the barrier."""

    worker_id: int
    timed_out: bool = False
    remaining_bytes: int | None = None  # After a timeout: memory still in use, or None if unreadable.


class _Allocation(msgspec.Struct):
    fraction: float
    earlier_pids: frozenset[int]  # Listed before the worker started, so none of them is the worker.
    baseline_bytes: int
    # (time, bytes that may be the worker's: those listed for it and the unattributed ones)
    history: deque[tuple[float, int]] = msgspec.field(default_factory=deque)
    exited_at: float | None = None
    max_bytes: int = 0  # The maximum of the unattributed memory since the exit,
    min_bytes: int = 0  # and its minimum after that maximum.
    dropped_at: float = 0.0


class Barrier:
    """Tracks one GPU from the run's first allocation on it until the last one has passed."""

    def __init__(self, idle_sample: MemorySample | None) -> None:
        self.allocations: dict[int, _Allocation] = {}
        self.idle_pids = frozenset(idle_sample.bytes_by_pid if idle_sample else ())
        self.idle_bytes = idle_sample.get_unattributed_bytes(self.idle_pids) if idle_sample else 0
        self._was_readable = idle_sample is not None

    def add_allocation(self, worker_id: int, fraction: float, sample: MemorySample | None) -> None:
        """Record the baseline of a worker that is about to start."""
        earlier_pids = self.idle_pids.union(sample.bytes_by_pid if sample else ())
        # While an exited worker's memory is still in use, the current level is not a valid baseline.
        is_valid = sample and not self._list_exited()
        baseline = sample.get_unattributed_bytes(earlier_pids) if sample and is_valid else self.idle_bytes
        self.allocations[worker_id] = _Allocation(fraction, earlier_pids, baseline)

    def add_sample(self, sample: MemorySample | None, now: float) -> None:
        """Update the baselines and the record of drops."""
        if sample is None:
            return
        self._was_readable = True
        self.idle_bytes = min(self.idle_bytes, sample.used_bytes)
        for worker_id, allocation in self.allocations.items():
            allocation.baseline_bytes = min(allocation.baseline_bytes, sample.used_bytes)
            unattributed = sample.get_unattributed_bytes(allocation.earlier_pids)
            if allocation.exited_at is None:
                allocation.history.append((now, unattributed + sample.get_worker_bytes(worker_id)))
                while allocation.history[0][0] < now - _HISTORY_SECONDS:
                    allocation.history.popleft()
            elif unattributed > allocation.max_bytes:
                allocation.max_bytes = allocation.min_bytes = unattributed
            elif unattributed < allocation.min_bytes:
                allocation.min_bytes, allocation.dropped_at = unattributed, now

    def mark_exited(self, worker_id: int, now: float) -> None:
        """Start waiting for the memory of a worker whose processes have been reaped."""
        allocation = self.allocations[worker_id]
        allocation.exited_at = allocation.dropped_at = now
        allocation.max_bytes = allocation.min_bytes = max((size for _, size in allocation.history), default=0)
        for other in self.allocations.values():
            if other is not allocation:
                other.baseline_bytes = self.idle_bytes  # Its baseline may include the memory being freed.

    def pop_passed(self, sample: MemorySample | None, now: float) -> list[BarrierResult]:
        """Remove and return the allocations whose memory is free, or whose wait has timed out."""
        self.add_sample(sample, now)
        results = []
        for exited_at, worker_id in self._list_exited():
            allocation = self.allocations[worker_id]
            if self._is_freed(allocation, sample, now - exited_at, now) if sample else not self._was_readable:
                results.append(BarrierResult(worker_id))
            elif now - exited_at >= BARRIER_TIMEOUT:
                remaining = (
                    sample.get_unattributed_bytes(allocation.earlier_pids) - allocation.baseline_bytes
                    if sample
                    else None
                )
                results.append(BarrierResult(worker_id, True, remaining))
                self._was_readable = sample is not None
            else:
                continue
            del self.allocations[worker_id]
            for other in self.allocations.values():  # One drop is evidence for only one allocation.
                other.history.clear()
                other.max_bytes = sample.get_unattributed_bytes(other.earlier_pids) if sample else 0
                other.min_bytes = other.max_bytes
            self.add_sample(sample, now)
        return results

    def _is_freed(self, allocation: _Allocation, sample: MemorySample, waited: float, now: float) -> bool:
        unattributed = sample.get_unattributed_bytes(allocation.earlier_pids)
        overhead_bytes = _PROCESS_OVERHEAD_BYTES * len(sample.live_pids - self.idle_pids)
        if unattributed <= max(allocation.baseline_bytes, self.idle_bytes + overhead_bytes) + TOLERANCE_BYTES:
            return True
        has_dropped = allocation.max_bytes - allocation.min_bytes > TOLERANCE_BYTES
        stable_seconds = now - allocation.dropped_at
        others = [other for other in self.allocations.values() if other is not allocation]
        have_others_exited = any(other.exited_at is not None for other in others)
        are_others_listed = any(sample.bytes_by_pid[pid] for pid in sample.live_pids - self.idle_pids)
        if not others or (are_others_listed and not have_others_exited):
            # The baseline is known, so only new, unlisted memory of another process can keep the level above it.
            return has_dropped and stable_seconds >= LONG_SETTLE_SECONDS
        others_bytes = sum(other.fraction for other in others) * sample.total_bytes
        is_fraction_free = unattributed - self.idle_bytes <= others_bytes + TOLERANCE_BYTES
        if has_dropped:
            return stable_seconds >= SHORT_SETTLE_SECONDS and (is_fraction_free or not have_others_exited)
        # The worker may have used no memory, or have allocated and freed it between two samples.
        return is_fraction_free and waited >= LONG_SETTLE_SECONDS

    def _list_exited(self) -> list[tuple[float, int]]:
        return sorted(
            (allocation.exited_at, worker_id)
            for worker_id, allocation in self.allocations.items()
            if allocation.exited_at is not None
        )
