"""Measures the memory of the run and of each worker, cheaply enough to do so many times a second."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runtime import system
from runtime.machine import cgroups
from runtime.machine.batch import is_rss_summed
from runtime.machine.process_tree import ProcessTree
from runtime.system.kernel_files import parse_field, read_file

MACHINE_SOURCE = "the machine's RAM and swap"

_MIN_INTERVAL, _MAX_INTERVAL = 0.01, 0.25
_MAX_GROWTH_RATE = 1e10  # Bytes per second that a few processes can fill together.
_NEAR_LIMIT_RATIO = 0.85  # Above this part of the run's limit, an estimate may not be accurate enough.
_SURGE_SECONDS = 2.0  # Growth that would reach the limit within this time is a surge.
_COUNTER_CPU_BUDGET, _MEASUREMENT_CPU_BUDGET = 0.006, 0.004  # Fractions of one core.
_MAX_MEASUREMENT_CREDIT = 0.05  # Seconds of unused measurement budget that can accumulate.
_FULL_SCAN_INTERVAL = 2.0
# Seconds until a tree is measured again, near a limit and far from any.
_URGENT_MAX_AGE, _ROUTINE_MAX_AGE = 0.2, 5.0


class MemoryReading(NamedTuple):
    """The run's memory at one time, in bytes."""

    total_bytes: int  # The limit, less what is still available under it, under a cgroup or on the machine.
    bytes_by_pid: dict[int, int]  # Each worker's process tree.
    own_bytes: int = 0  # The run's processes and objects. External processes use the rest of `total_bytes`.
    tightest_source: str = ""  # The cgroup or machine with the least available memory.
    growth_rate: float = 0.0  # Of `total_bytes`, per second.


class MemoryMeter:
    """`limit` is the run's memory limit. Above `hard_limit`, the scheduler stops tasks."""

    def __init__(self, limit: int, driver_pid: int, hard_limit: int | None = None) -> None:
        self.interval = _MIN_INTERVAL  # Seconds until the next reading is due.
        self._limit, self._hard_limit = limit, hard_limit or limit
        self._cgroups = cgroups.list_memory_cgroups()
        self._explained_oom_kills = self._recent_oom_kills = cgroups.read_oom_kill_count(self._cgroups)
        self._sums_rss = is_rss_summed(os.environ)
        self._driver = ProcessTree(driver_pid, None)
        self._workers: dict[int, ProcessTree] = {}
        self._previous = MemoryReading(0, {})
        self._read_at = self._scanned_at = -math.inf
        self._process_table_version = 0
        self._credit_seconds = _MAX_MEASUREMENT_CREDIT

    def read_memory(
        self, limits_by_pid: Mapping[int, int | None], fork_server_pids: Sequence[int], store_bytes: int
    ) -> MemoryReading:
        """Read the workers in `limits_by_pid`. A value above a limit is measured, not estimated."""
        now, cpu_start = time.monotonic(), time.thread_time()
        earned_seconds = (now - self._read_at) * _MEASUREMENT_CPU_BUDGET
        self._credit_seconds = min(_MAX_MEASUREMENT_CREDIT, self._credit_seconds + earned_seconds)
        service_pids = {*fork_server_pids, os.getpid()} - {self._driver.pid}
        services = {pid: system.read_memory_counters(pid) for pid in service_pids}
        self._read_counters(limits_by_pid, {pid: counters.heap for pid, counters in services.items()}, now)
        available_bytes, tightest_source = self._read_available_bytes()
        cpu_seconds = time.thread_time() - cpu_start

        trees = [self._driver, *self._workers.values()]
        service_bytes = sum(counters.heap for counters in services.values())
        self._measure_trees(trees, limits_by_pid, service_bytes, store_bytes, now)
        own_bytes = service_bytes + _sum_charges(trees, store_bytes)
        if self._sums_rss:
            mapped_bytes = sum(counters.mapped for counters in services.values())
            own_bytes = max(own_bytes, service_bytes + mapped_bytes + sum(tree.rss_bytes for tree in trees))
        total_bytes = max(own_bytes, self._limit - available_bytes)
        elapsed = max(now - self._read_at, _MIN_INTERVAL)
        reading = MemoryReading(
            total_bytes,
            {pid: tree.charged_bytes for pid, tree in self._workers.items()},
            own_bytes,
            tightest_source,
            max(0, total_bytes - self._previous.total_bytes) / elapsed,
        )
        self.interval = self._choose_interval(reading, limits_by_pid, elapsed, cpu_seconds)
        self._previous, self._read_at = reading, now
        return reading

    def pop_oom_kill(self) -> bool:
        """Return whether the kernel has made an OOM kill that no earlier call has returned."""
        has_new_kill = cgroups.read_oom_kill_count(self._cgroups) > self._explained_oom_kills
        self._explained_oom_kills += has_new_kill
        return has_new_kill

    def _read_counters(
        self, workers: Mapping[int, object], service_heaps: dict[int, int], now: float
    ) -> None:
        # Scanning for children costs a read for each thread, and finds nothing new unless a process was created.
        version = system.read_process_table_version()
        scans_children, self._process_table_version = version != self._process_table_version, version
        if now - self._scanned_at >= _FULL_SCAN_INTERVAL:
            scans_children, self._scanned_at = True, now
            # A kill that no worker's exit has claimed since the last scan hit an external process.
            self._explained_oom_kills = max(self._explained_oom_kills, self._recent_oom_kills)
            self._recent_oom_kills = cgroups.read_oom_kill_count(self._cgroups)
        previous_trees, self._workers = self._workers, {}
        for pid in workers:
            if (tree := previous_trees.get(pid)) is None:
                parent_pid = system.get_parent_pid(pid)
                is_forked = parent_pid in service_heaps and parent_pid != os.getpid()
                tree = ProcessTree(pid, parent_pid if is_forked else None)
            self._workers[pid] = tree
            fork_server_heap = service_heaps.get(tree.fork_server_pid or 0, 0)
            tree.read_counters(fork_server_heap, (), scans_children or pid not in previous_trees)
        self._driver.read_counters(0, service_heaps.keys() | workers.keys(), scans_children)

    def _measure_trees(
        self,
        trees: list[ProcessTree],
        limits_by_pid: Mapping[int, int | None],
        service_bytes: int,
        store_bytes: int,
        now: float,
    ) -> None:
        """Measure each tree that could be stopped; then, within the budget, those measured longest ago."""

        def exceeds_limit(tree: ProcessTree) -> bool:
            limit = limits_by_pid.get(tree.pid)
            return limit is not None and tree.charged_bytes > limit

        exceeds_hard_limit = service_bytes + _sum_charges(trees, store_bytes) > self._hard_limit
        rss_bytes = service_bytes + store_bytes + sum(tree.rss_bytes for tree in trees)
        is_near_limit = rss_bytes > _NEAR_LIMIT_RATIO * self._limit
        # Reading the page tables of a process that is filling memory blocks, and delays the next reading.
        headroom = max(self._hard_limit - self._previous.total_bytes, self._limit / 20)
        is_surging = self._previous.growth_rate * _SURGE_SECONDS > headroom
        deadline = time.monotonic() + _MIN_INTERVAL
        for tree in sorted(trees, key=lambda tree: tree.measured_at):
            age = now - tree.measured_at
            if exceeds_hard_limit and self._previous.own_bytes <= self._hard_limit:
                # A heap's estimate is too low, if anything. Only shared memory can be overestimated.
                is_due = bool(tree.shared_memory_bytes or tree.object_bytes)
            elif is_near_limit and (is_surging or time.monotonic() > deadline):
                is_due = False
            elif is_near_limit or tree.rss_bytes > (limits_by_pid.get(tree.pid) or self._limit):
                is_due = self._credit_seconds > 0 and age > _URGENT_MAX_AGE
            else:
                is_due = self._credit_seconds > _MAX_MEASUREMENT_CREDIT / 2 and age > _ROUTINE_MAX_AGE
            if is_due or exceeds_limit(tree):
                cpu_start = time.thread_time()
                tree.measure_pages(now)
                if exceeds_limit(tree):
                    tree.measure_pages(now)  # The pages of a child that exits meanwhile are counted twice.
                self._credit_seconds = max(-1.0, self._credit_seconds - (time.thread_time() - cpu_start))

    def _read_available_bytes(self) -> tuple[int, str]:
        """Return the memory that is left before the kernel kills a process, and the source of that limit."""
        available = [
            (group.limit_bytes - group.read_used_bytes(), group.source)
            for group in self._cgroups
            if group.limit_bytes
        ]
        meminfo = read_file("/proc/meminfo")
        if available_kib := parse_field(meminfo, b"MemAvailable:"):
            available.append(((available_kib + parse_field(meminfo, b"SwapFree:")) * 1024, MACHINE_SOURCE))
        return min(available, default=(self._limit, ""))

    def _choose_interval(
        self,
        reading: MemoryReading,
        limits_by_pid: Mapping[int, int | None],
        elapsed: float,
        cpu_seconds: float,
    ) -> float:
        run_headroom = self._hard_limit - reading.total_bytes
        trends = [(run_headroom, reading.total_bytes - self._previous.total_bytes)]  # (headroom, growth)
        for pid, used_bytes in reading.bytes_by_pid.items():
            if (limit := limits_by_pid[pid]) is not None:
                trends.append(
                    (limit - used_bytes, used_bytes - self._previous.bytes_by_pid.get(pid, used_bytes))
                )
        min_headroom = min(headroom for headroom, _ in trends)
        interval = min(_MAX_INTERVAL, max(min_headroom / _MAX_GROWTH_RATE, cpu_seconds / _COUNTER_CPU_BUDGET))
        if reading.growth_rate * _MAX_INTERVAL > abs(run_headroom) / 20:  # A surge may be starting.
            interval = min(interval, run_headroom / _MAX_GROWTH_RATE)
        for headroom, growth in trends:
            if growth > 0 and headroom > 0:  # Read again after a third of the time to the limit.
                interval = min(interval, headroom / growth * elapsed / 3)
        return max(_MIN_INTERVAL, interval)


def _sum_charges(trees: list[ProcessTree], store_bytes: int) -> int:
    # A spilled object stays in memory for as long as a process has it mapped.
    object_bytes = max(store_bytes, sum(tree.object_bytes for tree in trees))
    return sum(tree.charged_bytes for tree in trees) + object_bytes
