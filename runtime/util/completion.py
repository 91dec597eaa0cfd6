"""Iterating over results in order of completion."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from runtime.api.functions import RemoteFunction
from runtime.api.options import parse_integer
from runtime.api.refs import ObjectRef, get
from runtime.api.waiting import wait


def as_completed(
    refs: Iterable[ObjectRef[Any]], *, chunk_size: int = 10, yield_obj_refs: bool = False, **wait_options: Any
) -> Iterator[Any]:
    """Yield the values, or with `yield_obj_refs` the references, `chunk_size` at a time as they are ready."""
    return _iterate_ready(iter(refs), None, chunk_size, yield_obj_refs, wait_options)


def map_unordered(
    fn: RemoteFunction,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **wait_options: Any,
) -> Iterator[Any]:
    """Like `as_completed` of `fn.remote(item)` for each item, with at most `backpressure_size` unfinished."""
    if backpressure_size is not None:
        backpressure_size = parse_integer(backpressure_size, "backpressure_size", minimum=1)
    return _iterate_ready(map(fn.remote, items), backpressure_size, chunk_size, yield_obj_refs, wait_options)


def _iterate_ready(
    refs: Iterator[ObjectRef[Any]],
    max_pending: int | None,
    chunk_size: int,
    yield_refs: bool,
    wait_options: dict[str, Any],
) -> Iterator[Any]:
    chunk_size = parse_integer(chunk_size, "chunk_size", minimum=1)
    pending: list[ObjectRef[Any]] = []
    while True:
        if new_refs := list(islice(refs, max_pending and max_pending - len(pending))):
            pending += new_refs
        del new_refs  # So that each object is freed after its use.
        if not pending:
            return
        ready, pending = wait(pending, num_returns=min(chunk_size, len(pending)), **wait_options)
        yield from ready if yield_refs else get(ready)
