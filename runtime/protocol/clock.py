"""The run's clock, which stops while the run is suspended. The node publishes it in a mapped file."""

import mmap
import os
import struct
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

TICK_INTERVAL = 0.1
# The clock runs at most this far past the node's last tick. So it also stops when a batch system
# suspends every process of the job, and no process reads that interval before the node has removed it.
_MAX_TICK_GAP = 1.0
_FILE_NAME = "clock"
_OFFSET, _LIMIT = 0, 1  # Indexes in the file, of the suspended seconds and of the highest allowed reading.
_INITIAL_FIELDS = struct.pack("dd", 0.0, inf)


class RunClock:
    """Reads `time.monotonic()` minus the time for which the run has been suspended."""

    def __init__(self, run_directory: str) -> None:
        self._path = os.path.join(run_directory, _FILE_NAME)
        self._fields: Any = None  # Mapped at first use, since most workers never set a timeout.

    def get_time(self) -> float:
        """Return the run's time in seconds."""
        fields = self._fields or self._map_file()
        limit: float = fields[_LIMIT]  # Read first, as it is written last.
        offset: float = fields[_OFFSET]
        return min(limit, monotonic() - offset)

    def _map_file(self) -> Any:
        buffer: Any = bytearray(_INITIAL_FIELDS)  # Without the file, suspended time counts.
        with suppress(OSError, ValueError), open(self._path, "r+b", buffering=0) as file:
            buffer = mmap.mmap(file.fileno(), len(buffer), trackfd=False)
        self._fields = memoryview(buffer).cast("d")
        return self._fields


class PublishedClock(RunClock):
    """The node's side of the clock."""

    def __init__(self, run_directory: str) -> None:
        super().__init__(run_directory)
        self.is_suspended = False
        with suppress(OSError), open(self._path, "wb") as file:
            file.write(_INITIAL_FIELDS)

    def tick(self, is_suspended: bool) -> None:
        """Let the clock run until the next tick, or stop it. Call this every `TICK_INTERVAL`."""
        now = self.get_time()
        self.is_suspended = is_suspended
        if now >= self._fields[_LIMIT]:
            self._fields[_OFFSET] = monotonic() - now
        self._fields[_LIMIT] = now if is_suspended else now + _MAX_TICK_GAP

    def close(self) -> None:
        """Let the clock run without ticks."""
        self.tick(False)
        self._fields[_LIMIT] = inf
