"""Measures the run's memory for the scheduler, and frees what the node can before any task is stopped."""

from contextlib import suppress
from typing import NamedTuple, Protocol

from runtime import system
from runtime.machine.memory import MemoryMeter, MemoryReading
from runtime.machine.resource_limits import Limit
from runtime.node.loop import EventLoop
from runtime.node.pressure import MemoryPressure
from runtime.node.scheduler_interface import SchedulerInterface
from runtime.objects.store import Store
from runtime.scheduler.events import AttemptOomKilled, MemoryMeasured
from runtime.scheduler.memory import get_hard_limit, get_soft_limit
from runtime.units import format_size

_FIRST_READING_DELAY = 0.05


class WorkerProcess(NamedTuple):
    """A forked worker. `attempt_id` is None while it is idle."""

    pid: int
    attempt_id: int | None
    memory_limit: int | None


class ProcessPool(Protocol):
    """What the guard needs from the worker pool."""

    def list_worker_processes(self) -> list[WorkerProcess]:
        """Return the live workers."""

    def list_fork_server_pids(self) -> list[int]:
        """Return the pids of the fork servers that have not been told to exit."""

    def stop_idle_processes(self) -> None:
        """Shut down the idle workers, and the fork servers that are not in use."""


class MemoryGuard:
    """Reads memory periodically from its creation on."""

    def __init__(
        self,
        loop: EventLoop,
        scheduler: SchedulerInterface,
        store: Store,
        pool: ProcessPool,
        machine_id: int,
        limit: Limit,
        driver_pid: int,
    ) -> None:
        self.total_bytes = 0
        self.bytes_by_pid: dict[int, int] = {}
        self._loop, self._scheduler, self._store, self._pool = loop, scheduler, store, pool
        self._machine_id = machine_id
        self._limit, self._limit_source = int(limit.amount), limit.source
        self._meter = MemoryMeter(self._limit, driver_pid, get_hard_limit(self._limit))
        self._pressure = MemoryPressure(self._limit)
        self._peak_bytes_by_attempt: dict[int, int] = {}
        loop.call_later(_FIRST_READING_DELAY, self._measure_memory)

    def pop_peak_bytes(self, attempt_id: int) -> int:
        """Return the highest reading of an attempt that has ended."""
        return self._peak_bytes_by_attempt.pop(attempt_id, 0)

    def report_oom_kill(self, attempt_id: int) -> None:
        """Notify the scheduler if the kernel's OOM killer explains a SIGKILL that the node did not send."""
        if self._meter.pop_oom_kill():
            self._scheduler.send_event(
                AttemptOomKilled(attempt_id, self._peak_bytes_by_attempt.get(attempt_id, 0))
            )

    def _measure_memory(self) -> None:
        workers = self._pool.list_worker_processes()
        reading = self._meter.read_memory(
            {worker.pid: worker.memory_limit for worker in workers},
            self._pool.list_fork_server_pids(),
            self._store.in_memory,
        )
        self.total_bytes, self.bytes_by_pid = reading.own_bytes, reading.bytes_by_pid
        bytes_by_attempt = {
            worker.attempt_id: self.bytes_by_pid[worker.pid]
            for worker in workers
            if worker.attempt_id is not None
        }
        for attempt_id, size in bytes_by_attempt.items():
            self._peak_bytes_by_attempt[attempt_id] = max(
                size, self._peak_bytes_by_attempt.get(attempt_id, 0)
            )
        total_bytes, growth_rate = self._pressure.get_effective_usage(reading)
        if total_bytes > get_soft_limit(self._limit):
            # Memory that is about to be freed must not cause a task to be stopped.
            total_bytes -= sum(
                self.bytes_by_pid[worker.pid] for worker in workers if worker.attempt_id is None
            )
            total_bytes -= self._stop_idle_processes()
            total_bytes -= self._spill_objects(total_bytes - get_soft_limit(self._limit))
        remark = self._describe_external_usage(reading)
        self._scheduler.send_event(
            MemoryMeasured(
                self._machine_id, total_bytes, bytes_by_attempt, self._limit_source, remark, growth_rate
            )
        )
        self._loop.call_later(self._meter.interval, self._measure_memory)

    def _stop_idle_processes(self) -> int:
        """Return the heap size of the fork servers that are stopped."""
        heaps = {pid: system.read_memory_counters(pid).heap for pid in self._pool.list_fork_server_pids()}
        self._pool.stop_idle_processes()
        return sum(heaps[pid] for pid in heaps.keys() - self._pool.list_fork_server_pids())

    def _spill_objects(self, excess_bytes: int) -> int:
        """Return the number of bytes that were moved to disk."""
        initial_bytes = self._store.in_memory
        with suppress(OSError):  # If the disk is full too, the scheduler stops tasks instead.
            self._store.shrink_to(max(0, initial_bytes - excess_bytes))
        return initial_bytes - self._store.in_memory

    def _describe_external_usage(self, reading: MemoryReading) -> str:
        if reading.total_bytes - reading.own_bytes < self._limit // 5:
            return ""
        return (
            f"The run itself used {format_size(reading.own_bytes)}, but other programs or a lower limit left only "
            f"{format_size(max(0, self._limit - reading.total_bytes))} free (in {reading.tightest_source})."
        )
