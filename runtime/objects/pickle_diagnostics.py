"""Finds the member of a value that can't be pickled, for the error message."""

import inspect
from annotationlib import Format
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from runtime.objects.definitions import get_cell_values, get_used_globals
from runtime.objects.pickler import Pickler

_MAX_DEPTH = 12
_MAX_MEMBER_COUNT = 1000


def explain_unpicklable(value: Any, description: str, error: Exception) -> str:
    """Return the message for `error`, which pickling `value` raised. `description` starts its first sentence."""
    path: list[str] = []
    visited_ids = {id(value)}
    while len(path) < _MAX_DEPTH:
        for name, member in islice(_list_members(value), _MAX_MEMBER_COUNT):
            if id(member) not in visited_ids and not _is_picklable(member):
                value = member
                visited_ids.add(id(member))
                path.append(name)
                break
        else:
            break
    location = ", in ".join(filter(None, reversed(path)))
    cause = f" The cause is {location}, of type {type(value).__name__}." if location else ""
    return (
        f"{description} can't be pickled, so it can't be sent to another process: {error}.{cause} "
        "Create locks, open files and connections inside the remote code, and pass plain data to it."
    )


def _is_picklable(value: Any) -> bool:
    try:
        Pickler(SimpleNamespace(write=len), buffer_callback=lambda _: False).dump(value)
    except Exception:
        return False
    return True


def _list_members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a pickle of `value` contains, each with its description, which may be empty."""
    if isinstance(value, FunctionType):
        owner = value.__qualname__.rpartition("<locals>.")[2]
        for name, member in get_cell_values(value).items():
            yield f"the variable {name!r} that {owner} uses", member
        for name, member in get_used_globals(value).items():
            yield f"the global {name!r} that {owner} uses", member
        signature = inspect.signature(value, follow_wrapped=False, annotation_format=Format.FORWARDREF)
        for name, parameter in signature.parameters.items():
            yield f"the default of {owner}'s {name!r}", parameter.default
    elif isinstance(value, MethodType):
        yield from (("", value.__self__), ("", value.__func__))
    elif isinstance(value, partial):
        yield from (("", member) for member in (value.func, *value.args, value.keywords))
    elif isinstance(value, dict):
        yield from ((f"the entry {key!r}", item) for key, item in value.items())
    elif isinstance(value, (list, tuple, set, frozenset)):
        yield from (("", item) for item in value)
    else:
        owner = value.__name__ if isinstance(value, type) else type(value).__name__
        for name, item in getattr(value, "__dict__", {}).items():
            if name not in ("__dict__", "__weakref__", "_abc_impl"):
                yield "" if callable(item) else f"the attribute {name!r} of {owner}", item
        yield from (("", base) for base in (value.__bases__ if isinstance(value, type) else [type(value)]))
