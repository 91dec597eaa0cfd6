"""The memory that is charged to one process and its descendants."""

import math
from collections.abc import Container

from runtime import system
from runtime.system.records import MemoryCounters


class ProcessTree:
    """Charges a tree for its heap and shared memory, except the pages that it shares with its fork server.

    Mapped files and stored objects are excluded. `measure_pages` is slow, so between measurements the
    charge follows each process's heap counter. That misses copy-on-write faults and new shared memory, so
    the true value is between `charged_bytes` and `rss_bytes`.
    """

    def __init__(self, pid: int, fork_server_pid: int | None) -> None:
        self.pid = pid
        self.fork_server_pid = fork_server_pid
        self.measured_at = -math.inf
        self.charged_bytes = 0  # The estimate of the tree's own memory.
        self.rss_bytes = 0  # The sum of the processes' resident sets.
        self.shared_memory_bytes = self.object_bytes = 0  # Proportional sizes, at the last measurement.
        self._parent_pids: dict[int, int] = {}
        self._counters: dict[int, MemoryCounters] = {}  # Parents precede their children.
        self._uncharged_bytes: dict[int, int] = {}  # The part of each heap counter that is shared.

    def read_counters(
        self, fork_server_heap: int, excluded_pids: Container[int], scans_children: bool
    ) -> None:
        """Update the tree's members and their counters. `excluded_pids` are charged elsewhere.

        Unless `scans_children` is set, only the known members are read.
        """
        known_children: dict[int, list[int]] = {}
        for pid, parent_pid in () if scans_children else self._parent_pids.items():
            known_children.setdefault(parent_pid, []).append(pid)
        parent_pids: dict[int, int] = {}
        counters_by_pid: dict[int, MemoryCounters] = {}
        uncharged_bytes: dict[int, int] = {}
        pending = [(self.pid, 0, MemoryCounters(0, fork_server_heap, 0))]
        for pid, parent_pid, parent_counters in pending:
            counters = system.read_memory_counters(pid)
            if pid in known_children and not counters.virtual:  # Its children have a new parent.
                self.read_counters(fork_server_heap, excluded_pids, scans_children=True)
                return
            if pid in parent_pids or not counters.virtual:
                continue
            parent_pids[pid] = parent_pid
            if (counters.virtual, counters.mapped) == (parent_counters.virtual, parent_counters.mapped):
                continue  # Between vfork and exec, a child's counters are its parent's.
            counters_by_pid[pid] = counters
            # Until it is measured, a new process is assumed to share as much as possible with its parent.
            uncharged_bytes[pid] = min(counters.heap, self._uncharged_bytes.get(pid, parent_counters.heap))
            child_pids = system.list_children(pid) if scans_children else known_children.get(pid, ())
            pending += [(child, pid, counters) for child in child_pids if child not in excluded_pids]
        if counters_by_pid.keys() != self._counters.keys() and (self._counters or len(counters_by_pid) > 1):
            self.measured_at = -math.inf
        if self.object_bytes:
            mapped_bytes = sum(counters.mapped for counters in counters_by_pid.values())
            self.object_bytes = min(self.object_bytes, mapped_bytes)
        self._parent_pids, self._counters = parent_pids, counters_by_pid
        self._uncharged_bytes = uncharged_bytes
        self._update_totals()

    def measure_pages(self, now: float) -> None:
        """Correct the charge from the processes' page tables."""
        inherited_bytes = 0
        if self.fork_server_pid is not None:
            # A process that shares the fork server's pages has the same proportion of them as it has.
            fork_server = system.measure_memory_shares(self.fork_server_pid)
            inherited_bytes = max(0, fork_server.heap_share - fork_server.private)
        self.shared_memory_bytes = self.object_bytes = 0
        for pid in self._counters:
            shares = system.measure_memory_shares(pid)
            self.shared_memory_bytes += shares.shared_memory_share
            self.object_bytes += shares.object_share
            # A process's share of a shared page never exceeds the others' shares, which bounds the inheritance.
            own_heap = shares.heap_share - min(inherited_bytes, shares.heap - shares.heap_share)
            self._counters[pid] = system.read_memory_counters(pid)
            self._uncharged_bytes[pid] = self._counters[pid].heap - own_heap - shares.shared_memory_share
        self.measured_at = now
        self._update_totals()

    def _update_totals(self) -> None:
        self.charged_bytes = self.rss_bytes = 0
        for pid, counters in self._counters.items():
            self.charged_bytes += counters.heap - self._uncharged_bytes[pid]
            self.rss_bytes += counters.heap + counters.mapped
