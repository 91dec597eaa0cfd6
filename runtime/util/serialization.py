"""Controlling and diagnosing how values are pickled."""

from collections.abc import Callable
from typing import Any, TextIO

from runtime.objects.pickler import Pickler
from runtime.objects.serialization import dumps


def register_serializer[T](
    cls: type[T], *, serializer: Callable[[T], Any], deserializer: Callable[[Any], T]
) -> None:
    """Send instances of `cls` from this process as `deserializer(serializer(instance))`."""
    Pickler.dispatch_table[cls] = lambda instance: (deserializer, (serializer(instance),))


def deregister_serializer(cls: type) -> None:
    """Undo `register_serializer`."""
    Pickler.dispatch_table.pop(cls, None)


def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int = 3, print_file: TextIO | None = None
) -> tuple[bool, set[str]]:
    """Print which member of `base_obj` can't be pickled, at any depth.

    Return whether it can be pickled, and a set with that explanation if it can't.
    """
    try:
        dumps(base_obj, name or "The object")
    except TypeError as error:
        print(error, file=print_file)
        return False, {str(error)}
    return True, set()
