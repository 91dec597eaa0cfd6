"""The payload of an exported function, and the pickles of module-level objects that both sides compare."""

import zlib
from collections.abc import Callable, Set
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from msgspec import Struct

from runtime.script_state.state_pickler import Policy, StatePickler
from runtime.script_state.variables import VariableKey, describe_variable

SETTINGS = (
    ""  # The module in the VariableKey of a row of the settings table. Its attribute is the row's name.
)
SCRIPT_ID, NAMESPACE_ID = "script", "namespace"  # Persistent ids of the receiver's script and its globals.


class ObjectEntry(Struct):
    """An object that variables of user modules are bound to, or a row of the settings table.

    It is in `pickled`, or in the payload's stream if it refers to the script. Otherwise it was not sent, and the
    receiver keeps its own object if that has the same `fingerprint`.
    """

    keys: list[VariableKey]
    fingerprint: tuple[Any, ...] = ()
    is_unpicklable: bool = False
    is_in_stream: bool = False
    pickled: Any = None
    buffers: tuple[Any, ...] = ()
    checksum: int | None = None  # None if loading `pickled` is cheaper than comparing it.
    links: tuple[Any, ...] = ()  # What the persistent ids in `pickled` stand for, as ids of the stream.
    has_placeholders: bool = False
    may_be_unseeded: bool = False  # A generator, which the receiver keeps if its own import gave it no seed.


class Record(Struct):
    """Describes one pickle in the payload's stream. `target` is a global's name or an entry's index."""

    target: str | int
    type_name: str
    is_optional: bool


class Payload(Struct):
    """Everything that a worker needs to call a function as its submitter would."""

    export_id: bytes
    is_pinned: bool
    may_start_processes: bool
    is_gpu_visible: bool
    script_attributes: dict[str, Any]
    tokens: dict[str, bytes]  # For each user module, `ModuleVariables.marshalled_tokens`.
    entries: list[ObjectEntry]
    stream: Any  # A pickle of the function and the setup hook, then one for each of `records`.
    buffers: tuple[Any, ...]
    records: list[Record]
    omitted_globals: dict[str, str]  # The type name of each global of the script that was not sent.
    literal_seeds: tuple[int, ...]  # See `randomness.appears_unseeded`.
    references: Any  # A pickle of the list of ObjectRefs that negative persistent ids index.


class ObjectPickle:
    """The pickle of one module-level object, in which the others are links.

    `is_linked(member)` returns whether a member is pickled elsewhere. Raises if not even placeholders help.
    """

    def __init__(
        self, value: Any, key: VariableKey, user_module_names: Set[str], is_linked: Callable[[Any], bool]
    ) -> None:
        self._value, self._is_linked = value, is_linked
        self._decorators = _list_decorators(value, key)
        for policy in (Policy.PROBE, Policy.REPLACE):
            self.linked_objects: list[Any] = []
            self._link_indices: dict[int, int] = {}
            self.pickler = StatePickler(user_module_names, self._get_link_index)
            self.pickler.policy, self.pickler.description = policy, f"A member of {describe_variable(key)}"
            self.pickler.forced_function = value if self._decorators else None
            with suppress(Exception if policy is Policy.PROBE else ()):  # type: ignore[arg-type]
                self.pickler.dump(value)
                break
        del self.pickler.persistent_id  # A cycle would keep the copied data until the next collection.

    @property
    def is_definition(self) -> bool:
        """Whether the object is a decorated function or class, whose checksum ignores caches and links."""
        return bool(self._decorators)

    def compute_checksum(self) -> int:
        """Return a checksum that is equal in two processes only if the objects are, apart from their links."""
        if self._decorators:
            return zlib.crc32(" ".join(self._decorators).encode())
        checksum = zlib.crc32(self.pickler.stream.getvalue())
        for buffer in self.pickler.buffers:
            checksum = zlib.crc32(buffer, checksum)
        return checksum

    def _get_link_index(self, value: Any) -> int | None:
        if value is self._value or not self._is_linked(value):
            return None
        if id(value) not in self._link_indices:
            self._link_indices[id(value)] = len(self.linked_objects)
            self.linked_objects.append(value)
        return self._link_indices[id(value)]


def _list_decorators(value: Any, key: VariableKey) -> list[str]:
    """Return the names of the wrappers around the definition `key`, or nothing if `value` is no such wrapper."""
    names: list[str] = []
    with suppress(Exception):  # A proxy may compute attributes.
        if (
            not callable(value)
            or type(value) in (MethodType, BuiltinFunctionType)
            or value.__name__ != key[2]
        ):
            return []
        if type(value) is FunctionType and value.__module__ != key[0]:
            return []
        while value is not None and len(names) < 20:
            names.append(
                value.__code__.co_qualname if type(value) is FunctionType else type(value).__qualname__
            )
            value = getattr(value, "__wrapped__", None)
    return names
