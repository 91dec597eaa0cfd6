"""Converts between Python values and the `Value` records that messages carry."""

import pickle
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from runtime import exceptions
from runtime.objects.pickle_diagnostics import explain_unpicklable
from runtime.objects.pickler import Pickler
from runtime.objects.pickler import Reference as Reference
from runtime.objects.segments import Segment
from runtime.protocol.records import Value, ValueKind

_MAX_INLINE_BYTES = 16_384  # Anything larger goes to the store, where it is counted and can be spilled.
SCALAR_TYPES = frozenset([type(None), bool, int, float])
_CONTAINER_TYPES = frozenset([tuple, list, dict])


class Packed:
    """A serialized value. Keep it until it is sent, since it keeps the references inside the value alive."""

    __slots__ = ("definitions", "references", "value")

    def __init__(self, value: Value, references: list[Reference], definitions: list[Any]) -> None:
        self.value = value
        self.references = references
        self.definitions = definitions  # The functions, classes and modules that the value names.


def pack(
    value: Any,
    description: str,
    kind: ValueKind = ValueKind.RETURNED,
    extra_references: Sequence[Reference] = (),
) -> Packed:
    """Serialize `value`. If that fails, the TypeError names `description` and the unpicklable member.

    `extra_references` are inside nested pickles, where the pickler can't count them.
    """
    if _is_simple(value, 3):
        return Packed(Value(kind, pickle.dumps(value, 5)), [], [])
    chunks: list[Any] = []
    buffers: list[memoryview] = []
    pickler = Pickler(SimpleNamespace(write=chunks.append), 5, partial(collect_large_buffer, buffers))
    _dump_value(pickler, value, description)
    references = [*pickler.references, *extra_references]
    reference_ids = tuple({reference.id: None for reference in references})
    if buffers or sum(memoryview(chunk).nbytes for chunk in chunks) > _MAX_INLINE_BYTES:
        record = Value(kind, b"", reference_ids, Segment.write(chunks, buffers))
    else:
        record = Value(kind, b"".join(chunks), reference_ids)
    return Packed(record, references, pickler.definitions)


def collect_large_buffer(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """A pickler's `buffer_callback`: append a large `buffer` to `buffers`, and keep a small one in band."""
    view = buffer.raw()
    if len(view) >= _MAX_INLINE_BYTES:
        buffers.append(view)
    return len(view) < _MAX_INLINE_BYTES


def unpack(value: Value) -> Any:
    """Deserialize `value`, and raise the result if it is an error."""
    if (failure := value.failure) and value.kind is ValueKind.FAILED:
        error = getattr(exceptions, failure.error_type)(failure.message)
        if failure.cause:
            try:
                unpack(failure.cause)
            except exceptions.RayError as cause:
                raise type(error)(f"{failure.message}\n{cause}") from None
        if failure.signal:
            error.signal = failure.signal
        raise error
    if value.segment is None:
        result = pickle.loads(value.data)
    else:
        pickled, *buffers = value.segment.read()
        result = pickle.loads(pickled, buffers=buffers)
    if value.kind is ValueKind.RAISED:
        try:
            raise result
        finally:
            del result  # A cycle through this frame would keep the caller's references alive.
    return result


def dumps(value: Any, what: str = "The value") -> bytes:
    """Return a pickle for `pickle.loads`. If that fails, the TypeError names `what` and the unpicklable member."""
    return dumps_with_references(value, what)[0]


def dumps_with_references(value: Any, description: str) -> tuple[bytes, list[Reference]]:
    """Return the result of `dumps`, and the references inside `value`."""
    chunks: list[Any] = []
    pickler = Pickler(SimpleNamespace(write=chunks.append))
    _dump_value(pickler, value, description)
    return b"".join(chunks), pickler.references


def _dump_value(pickler: Pickler, value: Any, description: str) -> None:
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(explain_unpicklable(value, description, error)) from error


def _is_simple(value: Any, max_depth: int) -> bool:
    """Whether `value` is small and built-in, so that `pickle.dumps` suffices, which is several times faster."""
    value_type = type(value)
    if value_type in SCALAR_TYPES:
        return True
    if value_type is str or value_type is bytes:
        return len(value) < 500
    if not (value_type in _CONTAINER_TYPES and max_depth and len(value) <= 32):
        return False
    if value_type is dict and value:
        value = [*value, *value.values()]
    for item in value:  # noqa: SIM110 (all() with a generator takes twice as long)
        if type(item) not in SCALAR_TYPES and not _is_simple(item, max_depth - 1):
            return False
    return True
