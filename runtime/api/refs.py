"""References to objects: `put`, `get` and `cancel`."""

import sys
from abc import abstractmethod
from collections.abc import Generator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, overload

from runtime.api.client import Client, get_call_site
from runtime.api.options import parse_integer
from runtime.api.reference_table import PENDING
from runtime.api.session import get_client, get_client_if_running, session
from runtime.exceptions import ObjectStoreFullError
from runtime.objects.serialization import Packed, Reference, pack
from runtime.protocol.messages import CancelTask, IsActorCall, PutLargeObject, PutObject, SetPriority
from runtime.protocol.program import Program
from runtime.protocol.records import CallSite, Value
from runtime.units import parse_duration

if TYPE_CHECKING:
    from concurrent.futures import Future


class ObjectRef[T](Reference):
    """A value that exists, or will. It is stored while any process of the run has a reference to it."""

    __slots__ = ("__weakref__", "_table")

    def __init__(self, object_id: int) -> None:
        self.id = object_id
        table = get_client().references
        table.add_reference(object_id)
        self._table = table

    def __del__(self) -> None:
        if table := getattr(self, "_table", None):
            table.remove_reference(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectRef, (self.id,)

    def __hash__(self) -> int:
        return hash(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectRef) and self.id == other.id

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"

    def hex(self) -> str:
        """Return the object's id in hexadecimal."""
        return f"{self.id:x}"

    def binary(self) -> bytes:
        """Return the object's id as bytes."""
        return self.id.to_bytes(8)

    def future(self) -> Future[T]:
        """Return a `concurrent.futures.Future` of the value."""
        return get_client().get_future_resolver().create_object_future(self)

    def __await__(self) -> Generator[Any, None, T]:
        return get_client().get_future_resolver().wrap_for_asyncio(self.future(), self.id).__await__()


class Stream:
    """What `wait` and `cancel` need of a generator. `id` is that of its task."""

    id: int

    @abstractmethod
    def has_buffered_result(self) -> bool:
        """Return whether an item or the end has been received."""


def create_ref(client: Client, object_id: int, value: Value | None = PENDING) -> ObjectRef[Any]:
    """Return the first reference to an object that `client` is about to create."""
    ref: ObjectRef[Any] = ObjectRef.__new__(ObjectRef)
    client.references.add_new_object(object_id, value)
    ref.id, ref._table = object_id, client.references
    return ref


def store_object(
    packed: Packed, site: CallSite, kind: str = "put", program: Program | None = None
) -> ObjectRef[Any]:
    """Store a serialized value. Raises ObjectStoreFullError if it fits neither in memory nor on disk."""
    client, value = get_client(), packed.value
    is_inline = value.is_inline
    ref = create_ref(client, client.new_object_id(), value if is_inline and kind == "put" else None)
    message = PutObject(ref.id, value, site, kind, program)
    if is_inline:
        client.connection.send(message)
    elif reason := client.connection.request(PutLargeObject, message).result:
        raise ObjectStoreFullError(reason)
    return ref


def put[T](value: T) -> ObjectRef[T]:
    """Store a value once, for any number of tasks to read."""
    if isinstance(value, ObjectRef):
        raise TypeError("put() was given an ObjectRef. Pass the reference itself, or put it inside a list.")
    return store_object(pack(value, "The value given to put()"), get_call_site(1))


@overload
def get[T](object_refs: ObjectRef[T], *, timeout: float | str | timedelta | None = None) -> T: ...
@overload
def get[T](
    object_refs: Sequence[ObjectRef[T]], *, timeout: float | str | timedelta | None = None
) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | str | timedelta | None = None) -> Any:
    """Return the value of a reference, or of each in a list. Raises what the task raised."""
    seconds = None if timeout is None else parse_duration(timeout, "timeout")
    try:
        if isinstance(object_refs, ObjectRef):
            return get_client().references.get_value(object_refs.id, seconds)
        refs = copy_ref_list(object_refs, "get() takes an ObjectRef or a list of them", ValueError)
        return get_client().references.get_values([ref.id for ref in refs], seconds)
    except KeyboardInterrupt as interrupt:
        note_tasks_continue(interrupt)
        raise


def cancel(ref: Any, *, force: bool = False, recursive: bool = True) -> None:
    """Cancel a task or actor call, and with `recursive` the tasks that it has submitted.

    A running task gets KeyboardInterrupt, or with `force` is killed. `get` then raises TaskCancelledError.
    """
    if not isinstance(ref, (ObjectRef, Stream)):
        raise TypeError(
            f"cancel() takes an ObjectRef, not {type(ref).__name__}. To end an actor, use kill()."
        )
    if not (client := get_client_if_running()):
        return
    if force and client.connection.request(IsActorCall, ref.id).result:
        raise ValueError("force=True can't cancel a call to an actor. Omit it, or end the actor with kill().")
    client.connection.send(CancelTask(ref.id, bool(force), bool(recursive)))


def set_priority(ref: ObjectRef[Any], priority: int) -> None:
    """Change the priority of an unfinished task, and of its descendants that inherited it."""
    get_client().connection.send(SetPriority(ref.id, parse_integer(priority, "priority")))


def note_tasks_continue(interrupt: KeyboardInterrupt) -> None:
    """In a notebook, add a note on how to stop the tasks. A script's run ends with the script."""
    if not session.in_worker and ("ipykernel" in sys.modules or hasattr(sys, "ps1")):
        interrupt.add_note(
            "Only the wait was interrupted: the tasks, and any fits inside them, continue. To stop them, "
            "call runtime.cancel(ref) for each reference, or runtime.shutdown() for all."
        )


def copy_ref_list(
    refs: Any, requirement: str, error_type: type[Exception], other_type: type = ObjectRef
) -> list[ObjectRef[Any]]:
    """Return a checked copy, which keeps the references alive whatever other threads do to `refs`."""
    if not isinstance(refs, list):
        raise error_type(f"{requirement}, not {type(refs).__name__}.")
    for item_type in set(map(type, refs)):
        if not issubclass(item_type, (ObjectRef, other_type)):
            raise error_type(f"{requirement}, but this list holds a {item_type.__name__}.")
    return refs[:]
