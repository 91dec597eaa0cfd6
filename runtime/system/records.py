"""The types that both implementations take and return. Sizes are in bytes."""

from typing import NamedTuple


class MemoryCounters(NamedTuple):
    """The kernel's counters for a process. They take microseconds to read, but count shared pages in full."""

    virtual: int
    heap: int
    mapped: int  # Resident pages of files and shared memory.


class MemoryShares(NamedTuple):
    """Proportional set sizes, which divide each page among its users. Reading takes about 10 ms per GB."""

    heap: int
    heap_share: int
    private: int
    shared_memory_share: int = 0  # Excludes stored objects.
    object_share: int = 0


# A worker and its descendants: its fork server's pid, its worker id, and its own pid if that is known.
type WorkerTree = tuple[int, int, int | None]
