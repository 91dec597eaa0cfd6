"""Object lifetimes: an object lives while a client, a task or another object refers to it."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from runtime.protocol.messages import ObjectReady
from runtime.protocol.program import Program
from runtime.protocol.records import CallSite, Value, make_failure
from runtime.scheduler.instructions import Outbox, ReportUnhandledError
from runtime.scheduler.records import ErrorRecord, Task

OBJECT_LOST = make_failure(
    "ObjectLostError",
    "This object is no longer stored: its reference was created before the last shutdown(), or was saved "
    "outside the runtime after every live reference was dropped. Keep a reference, or put() it again.",
)


class ObjectKind(StrEnum):
    """What created an object. The values appear in `PutObject` and in `runtime.state()`."""

    PUT = auto()
    RESULT = auto()
    YIELDED = auto()  # A generator's item, or a message between a task and its submitter.
    ACTOR = auto()
    FUNCTION = auto()
    SOURCES = auto()


class ObjectEntry(Struct, eq=False):
    """One object."""

    id: int
    kind: ObjectKind
    site: CallSite
    producer_id: int = 0  # The task whose result it is.
    subscriber_ids: tuple[int, ...] = ()
    reference_count: int = 1  # Holding clients plus pins.
    value: Value | None = None
    program: Program | None = None
    dependents: list[Task] | None = None
    error_record: ErrorRecord | None = None
    is_watched: bool = False  # It is appended to `freed_entries` when it is freed.


class ObjectTable:
    """Every live object, and the clients that hold it."""

    def __init__(self, outbox: Outbox) -> None:
        self.entries: dict[int, ObjectEntry] = {}
        self.ids_by_holder: defaultdict[int, set[int]] = defaultdict(set)
        # The scheduler drains these after each event, so that long dependency chains need no recursion.
        self.resolved_arguments: deque[tuple[Task, ObjectEntry]] = deque()
        self.freed_entries: deque[ObjectEntry] = deque()
        self._outbox = outbox

    def add_entry(self, entry: ObjectEntry, holder_id: int) -> None:
        """Add an object whose one reference is held by the client `holder_id`."""
        self.entries[entry.id] = entry
        self.ids_by_holder[holder_id].add(entry.id)

    def put(self, entry: ObjectEntry, holder_id: int, value: Value) -> None:
        """Add an object that already has its value."""
        self.add_entry(entry, holder_id)
        self.resolve(entry.id, value)

    def resolve(self, object_id: int, value: Value, error_record: ErrorRecord | None = None) -> None:
        """Set the object's value and notify its subscribers, unless it is freed or already has a value."""
        entry = self.entries.get(object_id)
        if entry is None or entry.value is not None:
            return
        if value.references:
            value = replace(value, references=self.pin(value.references))
        entry.value = value
        if error_record:
            entry.error_record = error_record
            error_record.object_count += 1
        for client_id in entry.subscriber_ids:
            self._send_ready(client_id, object_id, value)
        if entry.dependents:
            self.resolved_arguments.extend((task, entry) for task in entry.dependents)
        entry.subscriber_ids, entry.dependents = (), None

    def get_value(self, object_id: int) -> Value | None:
        """Return the object's value, None if it is pending, or an `ObjectLostError` if it is unknown."""
        entry = self.entries.get(object_id)
        return entry.value if entry else OBJECT_LOST

    def subscribe(self, client_id: int, object_ids: list[int]) -> None:
        """Send the client `ObjectReady` for each object, now or when it is resolved."""
        for object_id in object_ids:
            if value := self.get_value(object_id):
                self._send_ready(client_id, object_id, value)
            elif client_id not in self.entries[object_id].subscriber_ids:
                self.entries[object_id].subscriber_ids += (client_id,)

    def acquire(self, client_id: int, object_ids: Iterable[int]) -> None:
        """Record that the client holds these objects. Idempotent."""
        held_ids = self.ids_by_holder[client_id]
        for object_id in object_ids:
            if object_id not in held_ids and self.pin((object_id,)):
                held_ids.add(object_id)

    def release(self, client_id: int, object_ids: Iterable[int]) -> None:
        """Record that the client no longer holds these objects. Idempotent."""
        held_ids, released_ids = self.ids_by_holder[client_id], []
        for object_id in object_ids:
            if object_id in held_ids:
                held_ids.remove(object_id)
                released_ids.append(object_id)
        self.unpin(reversed(released_ids))  # `unpin` starts with the last.

    def remove_holder(self, client_id: int) -> None:
        """Release all the objects of a disconnected client."""
        self.unpin(self.ids_by_holder.pop(client_id, ()))

    def pin(self, object_ids: Iterable[int]) -> tuple[int, ...]:
        """Add a reference to each object. Return the ids that exist, which are the ones to unpin later."""
        pinned_ids = []
        for object_id in object_ids:
            if entry := self.entries.get(object_id):
                entry.reference_count += 1
                pinned_ids.append(object_id)
        return tuple(pinned_ids)

    def unpin(self, object_ids: Iterable[int]) -> None:
        """Remove a reference from each object, and free those that have none left."""
        pending_ids = list(object_ids)
        while pending_ids:
            entry = self.entries[pending_ids.pop()]
            entry.reference_count -= 1
            if entry.reference_count:
                continue
            del self.entries[entry.id]
            if entry.value:
                pending_ids += entry.value.references
            if entry.error_record:
                entry.error_record.object_count -= 1
                self.report_if_unhandled(entry.error_record)
            if entry.is_watched:
                self.freed_entries.append(entry)

    def mark_errors_handled(self, object_ids: Iterable[int]) -> None:
        """Record that user code has received these objects' errors."""
        for object_id in object_ids:
            if (entry := self.entries.get(object_id)) and entry.error_record:
                entry.error_record.is_handled = True

    def report_if_unhandled(self, record: ErrorRecord) -> None:
        """Report the error, once, if no client has read it and no live object contains it."""
        if not record.object_count and not record.is_handled:
            record.is_handled = True
            self._outbox.instructions.append(ReportUnhandledError(record.error))

    def check_invariants(self, pinned_ids: Iterable[int]) -> None:
        """Assert that each count equals its holders, the objects that contain it and its `pinned_ids`."""
        expected_counts = Counter(pinned_ids)
        for held_ids in self.ids_by_holder.values():
            expected_counts.update(held_ids)
        for entry in self.entries.values():
            expected_counts.update(entry.value.references if entry.value else ())
        assert expected_counts == {entry.id: entry.reference_count for entry in self.entries.values()}
        assert not self.resolved_arguments and not self.freed_entries

    def _send_ready(self, client_id: int, object_id: int, value: Value) -> None:
        self._outbox.send(client_id, ObjectReady(object_id, value if value.segment is None else None))
