"""In the driver's node: which machines know each large value, and when they may drop it."""

import weakref
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from itertools import count

from runtime.cluster.connector import Callback, Connector, Transfer
from runtime.cluster.messages import ConnectionPurpose, Endpoint, ObjectKey
from runtime.cluster.object_transfer import RemoteSegment, SegmentCache
from runtime.node.loop import EventLoop
from runtime.objects.segments import Segment

_DRIVER_MACHINE_ID = 0


class ObjectDirectory:
    """As in the object store, a value lives while anything in this process refers to its segment."""

    def __init__(self, loop: EventLoop, connector: Connector) -> None:
        self.endpoints: dict[int, Endpoint] = {}  # Of the connected machines, by id.
        self.object_counts: Counter[int] = Counter()  # Live values, by the machine that created them.
        self.cache = RemoteSegment.cache = SegmentCache(loop, self._start_transfer)
        self._connector = connector
        self._numbers = count()
        self._local_segments: weakref.WeakValueDictionary[ObjectKey, Segment] = weakref.WeakValueDictionary()
        self._machine_ids_by_key: dict[ObjectKey, set[int]] = {}
        self._freed_keys: deque[ObjectKey] = deque()
        RemoteSegment.factory = self._add_remote_segment

    def share_segment(self, segment: Segment, machine_id: int) -> tuple[ObjectKey, Endpoint | None]:
        """Record that the machine is sent `segment`. Return its key, and where the machine can fetch it.

        If the segment's creator is lost, only the driver's node may still have a copy.
        """
        if segment.key is None:
            key = segment.key = ObjectKey(_DRIVER_MACHINE_ID, next(self._numbers))
            self._local_segments[key], self._machine_ids_by_key[key] = segment, set()
            weakref.finalize(segment, self._freed_keys.append, key)
        key = ObjectKey(*segment.key)
        self._machine_ids_by_key[key].add(machine_id)
        return key, self.endpoints.get(key.machine_id)

    def get_segment(self, key: ObjectKey) -> Segment | None:
        """Return the segment, if it is on the driver's machine."""
        return self._local_segments.get(key) or self.cache.get_segment(key)

    def pop_freed_objects(self) -> Iterator[tuple[int, ObjectKey]]:
        """Yield each value that has been freed, once with each machine that knows it."""
        while self._freed_keys:
            key = self._freed_keys.popleft()
            self.cache.entries.pop(key, None)
            self.object_counts[key.machine_id] -= 1
            for machine_id in self._machine_ids_by_key.pop(key):
                yield machine_id, key

    def _add_remote_segment(self, key: ObjectKey, size: int, _: Endpoint | None) -> RemoteSegment:
        self._machine_ids_by_key[key] = {key.machine_id}
        self.object_counts[key.machine_id] += 1
        return RemoteSegment(key, size, self.endpoints[key.machine_id], self._freed_keys.append)

    def _start_transfer(
        self, endpoint: Endpoint | None, purpose: ConnectionPurpose, transfer: Transfer, callback: Callback
    ) -> None:
        if endpoint and endpoint in self.endpoints.values():
            run_transfer = partial(
                self._connector.run_transfer, transfer=transfer, callback=callback, endpoint=endpoint
            )
            self._connector.connect(endpoint, purpose, run_transfer)
        else:
            callback(ConnectionError("it has left the run"))
