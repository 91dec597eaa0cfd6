"""The memory of single processes. Page tables are not read: macOS may refuse that, or hang."""

import ctypes
import os
import resource
import sys

import psutil

from runtime.system.records import MemoryCounters, MemoryShares

_proc_pid_rusage = getattr(ctypes.CDLL(None), "proc_pid_rusage", None)
_RUSAGE_INFO_V0 = 0
_RusageInfo = ctypes.c_uint64 * 12  # struct rusage_info_v0
_PHYS_FOOTPRINT_INDEX = 9


def read_memory_counters(pid: int) -> MemoryCounters:
    """Return the process's counters, with its physical footprint as the heap."""
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return MemoryCounters(0, 0, 0)
    # The resident set would charge every worker for the libraries and objects that they all map.
    if _proc_pid_rusage and _proc_pid_rusage(pid, _RUSAGE_INFO_V0, usage := _RusageInfo()) == 0:
        heap = usage[_PHYS_FOOTPRINT_INDEX]
    else:
        heap = info.rss - getattr(info, "shared", 0)
    return MemoryCounters(info.vms, heap, max(0, info.rss - heap))


def measure_memory_shares(pid: int) -> MemoryShares:
    """Return the process's heap as private: without fork, no heap page is shared."""
    heap = read_memory_counters(pid).heap
    return MemoryShares(heap, heap, heap)


class PeakMemoryTracker:
    """Tracks this process's peak heap. ru_maxrss cannot be reset, so it counts only once it has risen."""

    def __init__(self) -> None:
        self._peak_bytes = self._earlier_max_rss = 0
        self._interpreter_bytes = read_memory_counters(os.getpid()).heap

    def reset(self) -> None:
        """Discard the peaks of a reused worker's earlier tasks."""
        self._peak_bytes, self._earlier_max_rss = 0, _read_max_rss()

    def read_peak_bytes(self) -> int:
        """Return the peak since the last `reset`."""
        counters, max_rss = read_memory_counters(os.getpid()), _read_max_rss()
        heap = max(counters.heap, max_rss - counters.mapped if max_rss > self._earlier_max_rss else 0)
        self._peak_bytes = max(self._peak_bytes, heap - self._interpreter_bytes)
        return self._peak_bytes


def _read_max_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
