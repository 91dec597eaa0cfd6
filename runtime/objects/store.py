"""The node's large objects, which stay in memory up to a limit and are then spilled to disk."""

import os
import weakref
from contextlib import suppress
from itertools import count

from runtime.objects.segments import Segment
from runtime.units import format_size


class Store:
    """Accounts for each segment until the node drops its last reference to it. Sizes are in bytes."""

    def __init__(self, limit: int, max_open_files: int, spill_directory: str) -> None:
        self.limit = limit
        self.in_memory = 0
        self.on_disk = 0
        self._max_open_files = max_open_files  # Each segment in memory takes a descriptor.
        self._spill_directory = spill_directory
        self._indices = count()
        self._resident_segments: dict[int, weakref.ref[Segment]] = {}  # Oldest first.
        self._spilled_segments: dict[int, weakref.ref[Segment]] = {}

    def admit(self, segment: Segment) -> None:
        """Add a new segment, spilling older ones as needed. If that fails, set `segment.lost`."""
        index, size = next(self._indices), segment.size
        self._resident_segments[index] = weakref.ref(segment, lambda _: self._remove_segment(index, size))
        self.in_memory += size
        try:
            if size > self.limit:
                self._spill_segment(index)
            self.shrink_to(self.limit)
        except OSError as error:
            segment.lost = (
                f"An object of {format_size(size)} fits neither in the object store ({format_size(self.limit)}) "
                f"nor in {self._spill_directory} ({error.strerror}). Drop references that are no longer needed, "
                "raise init(object_store_memory=...), or point TMPDIR at a larger disk."
            )
            segment.close()
            self._remove_segment(index, size)

    def shrink_to(self, limit: int) -> None:
        """Spill the oldest segments until at most `limit` bytes are in memory. Raises OSError if that fails."""
        segments = self._resident_segments
        while segments and (self.in_memory > limit or len(segments) > self._max_open_files):
            self._spill_segment(next(iter(segments)))

    def _spill_segment(self, index: int) -> None:
        segment = self._resident_segments[index]()
        assert segment is not None
        segment.spill(self._get_spill_path(index))
        self._spilled_segments[index] = self._resident_segments.pop(index)
        self.in_memory -= segment.size
        self.on_disk += segment.size

    def _remove_segment(self, index: int, size: int) -> None:
        if self._resident_segments.pop(index, None):
            self.in_memory -= size
        elif self._spilled_segments.pop(index, None):
            self.on_disk -= size
            with suppress(OSError):
                os.unlink(self._get_spill_path(index))

    def _get_spill_path(self, index: int) -> str:
        return os.path.join(self._spill_directory, f"object-{index}")
