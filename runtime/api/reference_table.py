"""The objects that this process refers to, and their cached values."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from runtime.api.connection import Connection
from runtime.exceptions import GetTimeoutError
from runtime.objects.serialization import unpack
from runtime.protocol.messages import (
    ErrorObserved,
    ExplainObjects,
    FetchObjects,
    ObjectReady,
    Subscribe,
    UpdateReferences,
    ValuesReply,
)
from runtime.protocol.records import Value, ValueKind

PENDING: Any = object()
_RETURNED = ValueKind.RETURNED
_FETCH_BATCH_SIZE = 64  # Each large object takes a descriptor until it is mapped.
_MAX_DEFERRED_RELEASES = 64
_MAX_EXPLAINED_IDS = 1000


class ReferenceTable:
    """Counts this process's references to each object, and notifies the node when a count leaves or reaches 0."""

    def __init__(self, connection: Connection) -> None:
        # PENDING, an inline value, or None for a large value that is ready. Absent until subscribed.
        self.cached_values: dict[int, Value | None] = {}
        self.ready_callbacks: list[Callable[[int, Value | None], None]] = []
        self._connection = connection
        self._counts: dict[int, int] = {}
        # Finalizers run at any moment in any thread, so they only append here: id to add, -id to remove.
        self._changes: deque[int] = deque()
        self._deferred_releases: deque[int] = deque()  # Of small plain values, which are sent in batches.
        self._unreferenced_ids: dict[int, None] = {}
        self._unsent_acquisitions: dict[int, None] = {}
        self._unsent_releases: dict[int, None] = {}
        connection.get_reference_update = self._get_update
        connection.confirm_references = self._confirm_update
        connection.handlers[ObjectReady] = self._handle_ready

    def add_new_object(self, object_id: int, value: Value | None = PENDING) -> None:
        """Count the first reference to an object. The message that creates the object notifies the node."""
        self._counts[object_id] = 1
        self.cached_values[object_id] = value

    def add_reference(self, object_id: int) -> None:
        """Count a reference to an existing object."""
        self._changes.append(object_id)

    def remove_reference(self, object_id: int) -> None:
        """Uncount a reference. Safe in a finalizer."""
        self._deferred_releases.append(-object_id)
        value = self.cached_values.get(object_id)
        # Any other value may hold memory or a GPU, or be an error that must be printed.
        is_plain = type(value) is Value and not value.references and value.kind is _RETURNED
        if not is_plain or len(self._deferred_releases) > _MAX_DEFERRED_RELEASES:
            self.flush()

    def flush(self) -> None:
        """Send all changes of reference counts."""
        if self._deferred_releases:
            with suppress(IndexError):  # Raised when the deque is empty, whichever thread empties it.
                self._changes.extend(iter(self._deferred_releases.popleft, None))
        if self._changes:
            self._connection.send_soon(None)

    def subscribe(self, object_ids: list[int]) -> None:
        """Add every id to `cached_values`. Finished objects are ready on return, so no task blocks for them."""
        connection = self._connection
        with connection.send_lock:
            self._apply_changes()
            new_ids = [object_id for object_id in object_ids if object_id not in self.cached_values]
            if not new_ids:
                return
            request_id = connection.new_request_id()
            try:
                self.cached_values.update(dict.fromkeys(new_ids, PENDING))
                connection.send(Subscribe(request_id, new_ids))
            except KeyboardInterrupt:  # Otherwise the next wait for these objects would never end.
                connection.send_soon(Subscribe(connection.new_request_id(), new_ids))
                raise
        connection.wait_for_reply(request_id)

    def wait_for_objects(
        self, object_ids: list[int], max_pending: int, timeout: float | None, stop_at_error: bool = False
    ) -> None:
        """Wait until at most `max_pending` of these subscribed objects are not ready."""
        cached_values = self.cached_values
        pending_ids = set(object_ids)
        failed_ids = []

        def record_ready(object_id: int, value: Value | None) -> None:
            if object_id in pending_ids:
                pending_ids.discard(object_id)
                if stop_at_error and value and value.kind is not _RETURNED:
                    failed_ids.append(object_id)

        self.ready_callbacks.append(record_ready)
        try:
            for object_id in object_ids:
                if (value := cached_values[object_id]) is not PENDING:
                    record_ready(object_id, value)
            if not self._connection.wait_until(
                lambda: len(pending_ids) <= max_pending or failed_ids, timeout, pending_ids, release_cpus=True
            ):
                self._connection.synchronize()
        finally:
            self.ready_callbacks.remove(record_ready)

    def get_value(self, object_id: int, timeout: float | None) -> Any:
        """Like `get_values`, with a fast path for the commonest case: one small result of an own task."""
        cached_values = self.cached_values
        if timeout is None and cached_values.get(object_id) is PENDING:
            self._connection.wait_until(
                lambda: cached_values[object_id] is not PENDING, None, (object_id,), release_cpus=True
            )
        value = cached_values.get(object_id)
        if type(value) is Value and value.kind is _RETURNED:
            return unpack(value)
        return self.get_values([object_id], timeout)[0]

    def get_values(self, object_ids: list[int], timeout: float | None) -> list[Any]:
        """Wait for the objects and deserialize them, or raise the first error among them."""
        connection, cached_values = self._connection, self.cached_values
        deadline = None if timeout is None else connection.clock.get_time() + timeout
        self.subscribe(object_ids)
        if PENDING in map(cached_values.get, object_ids):
            self.wait_for_objects(object_ids, 0, timeout, stop_at_error=True)
        values = [cached_values[object_id] for object_id in object_ids]
        if PENDING in values:
            for value in values:
                if type(value) is Value and value.kind is not _RETURNED:
                    self._deserialize_value(value, object_ids)
            pending_ids = [id for id, value in zip(object_ids, values, strict=True) if value is PENDING]
            reasons = connection.request(ExplainObjects, pending_ids[:_MAX_EXPLAINED_IDS]).result
            raise GetTimeoutError(f"get() timed out after {timeout:g} s.\n{reasons}".rstrip())
        if None not in values:
            return [self._deserialize_value(value, object_ids) for value in values if value]
        results = []
        for start in range(0, len(object_ids), _FETCH_BATCH_SIZE):
            batch = object_ids[start : start + _FETCH_BATCH_SIZE]
            fetched = self._fetch_values([id for id in batch if cached_values[id] is None], deadline)
            if fetched is None:
                raise GetTimeoutError(f"get() timed out after {timeout:g} s, fetching from another machine.")
            large_values = iter(fetched)
            results += [
                self._deserialize_value(cached_values[id] or next(large_values), object_ids) for id in batch
            ]
        return results

    def _fetch_values(self, object_ids: list[int], deadline: float | None) -> list[Value] | None:
        if not object_ids:
            return []
        connection = self._connection
        timeout = None if deadline is None else max(0, deadline - connection.clock.get_time())
        reply = connection.request_with_timeout(
            FetchObjects(connection.new_request_id(), object_ids), timeout
        )
        return reply.values if isinstance(reply, ValuesReply) else None

    def _deserialize_value(self, value: Value, requested_ids: list[int]) -> Any:
        if value.kind is not _RETURNED:
            # One exception stands for the whole `get`, so the errors of its other objects are not printed.
            self._connection.send_soon(ErrorObserved(requested_ids))
        return unpack(value)

    def _handle_ready(self, ready: ObjectReady) -> None:
        if ready.object_id in self.cached_values:
            self.cached_values[ready.object_id] = ready.value
            for callback in self.ready_callbacks[:]:
                callback(ready.object_id, ready.value)

    def _apply_changes(self) -> None:
        """Call with the send lock held.

        Python handles signals only at calls and at the end of a loop's body. The first loop makes no call,
        and the second is idempotent, so KeyboardInterrupt cannot corrupt a count.
        """
        changes, counts = self._changes, self._counts
        while changes:
            change = changes[0]
            object_id = change if change > 0 else -change
            if object_id not in counts:
                counts[object_id] = 0
                self._unsent_acquisitions[object_id] = None
                if object_id in self._unsent_releases:
                    del self._unsent_releases[object_id]
            counts[object_id] += 1 if change > 0 else -1
            if not counts[object_id]:
                self._unreferenced_ids[object_id] = None
            del changes[0]
        if self._unreferenced_ids:
            for object_id in self._unreferenced_ids:
                if counts.get(object_id) == 0:
                    self._unsent_releases[object_id] = None
                    self.cached_values.pop(object_id, None)
                    del counts[object_id]
            self._unreferenced_ids.clear()

    def _get_update(self) -> UpdateReferences | None:
        if self._changes or self._unreferenced_ids:
            self._apply_changes()
        if self._unsent_acquisitions or self._unsent_releases:
            return UpdateReferences(list(self._unsent_acquisitions), list(self._unsent_releases))
        return None

    def _confirm_update(self) -> None:
        self._unsent_acquisitions, self._unsent_releases = {}, {}
