"""`wait`, which programs call in a loop over thousands of references."""

from collections.abc import Callable
from datetime import timedelta
from itertools import islice
from typing import Any

from runtime.api.options import parse_integer
from runtime.api.reference_table import PENDING, ReferenceTable
from runtime.api.refs import ObjectRef, Stream, copy_ref_list, note_tasks_continue
from runtime.api.session import get_client
from runtime.units import parse_duration

_MUTATING_METHODS = (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__"),
    *("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"),
)


class _PendingList(list[Any]):
    """The references that were not ready. Passed to `wait` unchanged, they need no second validation."""

    table: ReferenceTable | None = None  # In which `object_ids` are subscribed; None after a mutation.
    object_ids: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


def _wrap_mutation(mutate: Callable[..., Any]) -> Callable[..., Any]:
    def invalidate_and_mutate(self: _PendingList, /, *args: Any, **kwargs: Any) -> Any:
        self.table = None
        return mutate(self, *args, **kwargs)

    return invalidate_and_mutate


for _name in _MUTATING_METHODS:
    setattr(_PendingList, _name, _wrap_mutation(getattr(list, _name)))


def wait[T](
    ray_waitables: list[ObjectRef[T]],
    *,
    num_returns: int = 1,
    timeout: float | str | timedelta | None = None,
    fetch_local: bool = True,
) -> tuple[list[ObjectRef[T]], list[ObjectRef[T]]]:
    """Wait for `num_returns` of the references. Return those and the others, each in the order given."""
    seconds = None if timeout is None else parse_duration(timeout, "timeout")
    num_returns = parse_integer(num_returns, "num_returns")
    if isinstance(ray_waitables, list) and not ray_waitables:
        return [], []
    client = get_client()
    table = client.references
    pending, object_ids = _subscribe_all(table, ray_waitables)
    if not 1 <= num_returns <= len(object_ids):
        raise ValueError(
            f"num_returns must be between 1 and the number of references, {len(object_ids)}, got {num_returns}."
        )

    def find_ready_indexes() -> list[int]:
        cached_values = table.cached_values
        indexes = (
            index
            for index, object_id in enumerate(object_ids)
            if cached_values[object_id] is not PENDING or _has_item(pending[index])
        )
        return list(islice(indexes, num_returns))

    if len(ready_indexes := find_ready_indexes()) < num_returns:
        try:
            if any(issubclass(item_type, Stream) for item_type in set(map(type, pending))):
                client.connection.wait_until(
                    lambda: len(find_ready_indexes()) == num_returns, seconds, object_ids, release_cpus=True
                )
            else:
                table.wait_for_objects(object_ids, len(object_ids) - num_returns, seconds)
        except KeyboardInterrupt as interrupt:
            note_tasks_continue(interrupt)
            raise
        ready_indexes = find_ready_indexes()
    ready = [pending[index] for index in ready_indexes]
    for index in reversed(ready_indexes):
        del pending[index], object_ids[index]
    pending.table, pending.object_ids = table, object_ids
    return ready, pending


def _subscribe_all(table: ReferenceTable, waitables: Any) -> tuple[_PendingList, list[int]]:
    if type(waitables) is _PendingList and waitables.table is table:
        return _PendingList(waitables), waitables.object_ids[:]
    pending = _PendingList(copy_ref_list(waitables, "wait() takes a list of ObjectRefs", TypeError, Stream))
    object_ids = [ref.id for ref in pending]
    if len(set(object_ids)) < len(object_ids):
        raise ValueError("wait() was given the same ObjectRef twice. Remove the duplicates.")
    table.subscribe(object_ids)
    return pending, object_ids


def _has_item(waitable: object) -> bool:
    return isinstance(waitable, Stream) and waitable.has_buffered_result()
