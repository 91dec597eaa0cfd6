"""The memory of single processes, from /proc. An exited process has none.

psutil takes as long to import as the node takes to start, and does not separate file pages from the heap.
"""

import os
import re
from contextlib import suppress

from runtime.system.kernel_files import parse_field, read_file
from runtime.system.records import MemoryCounters, MemoryShares

_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
_KIB = 1024
_OBJECT_PREFIX = b"/memfd:nestune-object"
_SHARED_MEMORY_PREFIXES = (b"/dev/shm/", b"/memfd:", b"/SYSV", b"/dev/zero")
_MAPPING_PATTERN = (
    rb"-\w+ ...([ps]) \w+ \S+ \d+ *(.*)\n(?s:.*?Pss: +(\d+).*?Private_Dirty: +(\d+).*?Anonymous: +(\d+))"
)


def read_memory_counters(pid: int) -> MemoryCounters:
    """Return the process's counters."""
    virtual, resident, mapped = map(int, read_file(f"/proc/{pid}/statm").split()[:3] or (0, 0, 0))
    return MemoryCounters(virtual * _PAGE_SIZE, (resident - mapped) * _PAGE_SIZE, mapped * _PAGE_SIZE)


def measure_memory_shares(pid: int) -> MemoryShares:
    """Return the process's proportional set sizes."""
    rollup = read_file(f"/proc/{pid}/smaps_rollup")
    if b"Pss_Anon:" in rollup and parse_field(rollup, b"Pss_Shmem:") < 1024:
        names = (b"Anonymous:", b"Pss_Anon:", b"Private_Dirty:")
        return MemoryShares(*(parse_field(rollup, name) * _KIB for name in names))
    # Only smaps separates stored objects from other shared memory. Before Linux 5.3 there is no Pss_Anon.
    if mappings := read_file(f"/proc/{pid}/smaps"):
        return _sum_mappings(mappings)
    heap = read_memory_counters(pid).heap  # A process that is not dumpable still has readable counters.
    return MemoryShares(heap, heap, heap)


def _sum_mappings(mappings: bytes) -> MemoryShares:
    heap = heap_share = private = shared_memory_share = object_share = 0
    for sharing, name, pss, private_dirty, anonymous in re.findall(_MAPPING_PATTERN, mappings):
        if name.startswith(_OBJECT_PREFIX):
            object_share += max(0, int(pss) - int(anonymous))
        if sharing == b"p":
            heap += int(anonymous)
            heap_share += min(int(pss), int(anonymous))
            private += min(int(private_dirty), int(anonymous))
        elif name.startswith(_SHARED_MEMORY_PREFIXES) and not name.startswith(_OBJECT_PREFIX):
            shared_memory_share += int(pss)
    return MemoryShares(
        *(size * _KIB for size in (heap, heap_share, private, shared_memory_share, object_share))
    )


class PeakMemoryTracker:
    """Tracks this process's peak heap. The heap at its creation, which a fork inherits, is excluded."""

    def __init__(self) -> None:
        self._inherited_bytes = read_memory_counters(os.getpid()).heap
        self._peak_bytes = 0

    def reset(self) -> None:
        """Discard the peaks of a reused worker's earlier tasks."""
        self._peak_bytes = 0
        with suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")  # Resets VmHWM.

    def read_peak_bytes(self) -> int:
        """Return the peak. Only current mappings can be excluded, so call it before arguments are freed."""
        status = read_file("/proc/self/status")
        mapped_kib = parse_field(status, b"RssFile:") + parse_field(status, b"RssShmem:")
        heap_bytes = (parse_field(status, b"VmHWM:") - mapped_kib) * _KIB
        self._peak_bytes = max(self._peak_bytes, heap_bytes - self._inherited_bytes)
        return self._peak_bytes
