"""What `.remote()` returns for a generator: references to its items, as they are yielded."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

from runtime.api.client import Client
from runtime.api.refs import ObjectRef, Stream
from runtime.protocol.messages import CloseStream, StreamConsumed, TaskEnded, TaskEvent, TaskItem
from runtime.protocol.records import ValueKind

STREAM_WINDOW_BYTES = 32 << 20  # A generator pauses while its unread items weigh this much.
ITEM_OVERHEAD_BYTES = 1024  # An item's weight is its size plus this, for its records in the node and client.
_UNLIMITED_BYTES = 1 << 62


class _UnreadItem(NamedTuple):
    ref: ObjectRef[Any]
    weight: int


class _FlowControl:
    """Reports to a generator's worker how much of its output has been read."""

    def __init__(self, client: Client, task_id: int) -> None:
        self.received_bytes = 0
        self._connection, self._task_id = client.connection, task_id
        self._read_bytes = 0
        self._reported_bytes = 0
        self._extra_window_bytes = 0

    def record_read(self, weight: int) -> None:
        self._read_bytes += weight
        consumed_bytes = self._read_bytes + self._extra_window_bytes
        if consumed_bytes - self._reported_bytes >= STREAM_WINDOW_BYTES // 4:
            self._report_consumed(consumed_bytes)

    def extend_window(self) -> bool:
        """The reader waits for something else, which may need the generator to end first."""
        if self.received_bytes - self._reported_bytes < STREAM_WINDOW_BYTES:
            return False
        self._extra_window_bytes = 2 * (self.received_bytes - self._read_bytes)
        self._report_consumed(self._read_bytes + self._extra_window_bytes)
        return True

    def remove_limit(self) -> None:
        if self._reported_bytes < _UNLIMITED_BYTES:
            self._report_consumed(_UNLIMITED_BYTES)

    def _report_consumed(self, consumed_bytes: int) -> None:
        self._connection.send_soon(StreamConsumed(self._task_id, consumed_bytes))
        self._reported_bytes = consumed_bytes


class ObjectRefGenerator(Stream):
    """Iterates over references to a remote generator's items. If it raises, so does the last reference.

    The generator pauses while 32 MB of its items are unread, and is cancelled when this object is dropped.
    """

    def __init__(self, client: Client, completion: ObjectRef[Any]) -> None:
        self.id = completion.id
        self._client = client
        self._completion = completion
        self._items: deque[_UnreadItem] = deque()
        self._has_ended = False
        self._wake_callbacks: list[Callable[[], None]] = []
        self._flow_control = client.streams[self.id] = _FlowControl(client, self.id)
        client.event_listeners[self.id] = partial(_handle_event, client, weakref.ref(self))

    def __del__(self) -> None:
        if not self._has_ended:
            # Released first: the scheduler cancels the task only if `completed()` is unreferenced.
            del self._completion
            self._client.streams.pop(self.id, None)
            self._client.connection.send_soon(CloseStream(self.id))

    def completed(self) -> ObjectRef[Any]:
        """Return a reference that is ready when the generator has ended. It then no longer pauses."""
        self._flow_control.remove_limit()
        return self._completion

    def is_finished(self) -> bool:
        """Return whether the generator has ended and all its items have been read."""
        self._client.connection.poll()
        return self._has_ended and not self._items

    def next_ready(self) -> bool:
        """Return whether `next` would return or raise without waiting."""
        if not self.has_buffered_result():
            self._client.connection.poll()
        return self.has_buffered_result()

    def has_buffered_result(self) -> bool:
        """Like `next_ready`, without reading the socket."""
        return self._has_ended or bool(self._items)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ObjectRef[Any]:
        self._client.connection.wait_until(self.has_buffered_result, None, [self.id], release_cpus=True)
        return self._pop_item(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ObjectRef[Any]:
        while not self.has_buffered_result():
            resolver = self._client.get_future_resolver()
            future = resolver.create_future(lambda: None)
            self._wake_callbacks.append(partial(resolver.resolve_future, future))
            resolver.release_cpus_until(future)
            if self.has_buffered_result():
                resolver.resolve_future(future)
            await resolver.wrap_for_asyncio(future, self.id)
        return self._pop_item(StopAsyncIteration)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a remote generator stays with its caller; pass the references that it yields")

    def _pop_item(self, end_type: type[Exception]) -> ObjectRef[Any]:
        if not self._items:
            raise end_type
        item = self._items.popleft()
        if not self._has_ended:
            self._flow_control.record_read(item.weight)
        return item.ref

    def _add_item(self, ref: ObjectRef[Any], size: int) -> None:
        self._flow_control.received_bytes += size + ITEM_OVERHEAD_BYTES
        self._items.append(_UnreadItem(ref, size + ITEM_OVERHEAD_BYTES))
        self._wake_readers()

    def _record_end(self) -> None:
        self._client.streams.pop(self.id, None)
        result = self._client.references.cached_values[self.id]
        if result is None or result.kind is not ValueKind.RETURNED:
            self._items.append(_UnreadItem(self._completion, 0))
        self._has_ended = True
        self._wake_readers()

    def _wake_readers(self) -> None:
        while self._wake_callbacks:
            self._wake_callbacks.pop()()


def _handle_event(client: Client, weak_generator: weakref.ref[ObjectRefGenerator], event: TaskEvent) -> None:
    generator = weak_generator()
    if type(event) is TaskItem:
        ref: ObjectRef[Any] = ObjectRef(event.object_id)  # Frees the item if the generator has been dropped.
        client.references.cached_values[ref.id] = event.value
        if generator:
            generator._add_item(ref, event.size)
    elif type(event) is TaskEnded and generator:
        generator._record_end()


class DynamicObjectRefGenerator:
    """The result of a task with `num_returns="dynamic"`: a reference to each item that it yielded."""

    def __init__(self, refs: list[ObjectRef[Any]]) -> None:
        self._refs = deque(refs)

    def __iter__(self) -> Iterator[ObjectRef[Any]]:
        while self._refs:  # Consumed, as on Ray, so that each item is freed after its use.
            yield self._refs.popleft()

    def __len__(self) -> int:
        return len(self._refs)
