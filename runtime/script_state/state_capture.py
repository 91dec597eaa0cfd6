"""Serializes a function together with the state of the script, in the submitter.

The payload has one stream for the function and the globals of `__main__`, which the worker always loads, and
an entry for each object of the user's modules, which it loads only if its own import gave another value.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set
from pickle import PickleBuffer
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from runtime.objects.definitions import get_used_globals, make_class, walk_code
from runtime.objects.pickle_diagnostics import explain_unpicklable
from runtime.objects.pickler import Reference
from runtime.objects.serialization import Packed, dumps, pack
from runtime.script_state.device_variables import is_gpu_visible
from runtime.script_state.libraries import get_module_namespace
from runtime.script_state.library_attributes import find_assignments
from runtime.script_state.randomness import has_unknown_seed, list_running_code, literal_seeds
from runtime.script_state.settings import read_settings
from runtime.script_state.state_format import (
    NAMESPACE_ID,
    SCRIPT_ID,
    SETTINGS,
    ObjectEntry,
    ObjectPickle,
    Payload,
    Record,
)
from runtime.script_state.state_pickler import Policy, StatePickler, wrap_library_container
from runtime.script_state.state_restore import set_script_class_state
from runtime.script_state.usage import UsageAnalysis
from runtime.script_state.value_inspection import MAX_SMALL_BYTES, compute_fingerprint, is_cheap_to_send
from runtime.script_state.variables import ModuleVariables, VariableKey, describe_variable, get_token

_SCRIPT_MARKER = object()  # Pickled as SCRIPT_ID.


class CapturedState(NamedTuple):
    """The serialized function, and the argument for `record_import_state` in its fork server."""

    packed: Packed
    large_globals: tuple[str, ...]
    module_names: tuple[str, ...]  # The user modules whose variables it has.


class _ScriptPickler(StatePickler):
    """Writes the payload's stream, in which the script's functions share the worker's `__main__`."""

    def __init__(self, user_module_names: Set[str], get_persistent_id: Callable[[Any], Any]) -> None:
        super().__init__(user_module_names, get_persistent_id)
        self.namespace = get_module_namespace(sys.modules["__main__"])
        self.sends_globals = True
        self.sent_names: set[str] = set()
        self._global_values: dict[str, Any] = {}

    def select_globals(self, function: FunctionType) -> tuple[Any, dict[str, Any]]:
        if function.__globals__ is not self.namespace:
            return super().select_globals(function)
        values = get_used_globals(function) if self.sends_globals else {}
        self.sent_names.update(values)
        for name, value in values.items():
            if name not in self._global_values:
                self._global_values[name] = wrap_library_container(name, value)
        return self.namespace, {name: self._global_values[name] for name in values}

    def reduce_class(self, cls: type) -> Any:
        reduction = super().reduce_class(cls)
        if reduction is NotImplemented or reduction[0] is not make_class:
            return reduction
        return *reduction[:2], (_SCRIPT_MARKER, reduction[2][0]), None, None, set_script_class_state


class _ModuleObject:
    """An object that variables of user modules are bound to, while it is being captured."""

    def __init__(self, index: int, value: Any) -> None:
        self.index, self.value = index, value
        self.keys: list[VariableKey] = []
        self.entry: ObjectEntry | None = None
        self.pickle: ObjectPickle | None = None
        self.is_used = False


class StateCapture:
    """Serializes one function. `loaded_modules` are those that its worker imports, including `user_modules`."""

    def __init__(self, user_modules: Mapping[str, ModuleType], loaded_modules: Set[str]) -> None:
        self._loaded_modules = loaded_modules
        self._modules = {name: ModuleVariables(name, module) for name, module in user_modules.items()}
        self._objects: dict[int, _ModuleObject] = {}
        self._values_by_name: dict[str, list[Any]] = defaultdict(list)
        self._references: list[Reference] = []
        self._records: list[Record] = []
        self._unsent_objects: list[_ModuleObject] = []  # Used, and to be written to the stream.
        self._usage = UsageAnalysis(self._use_name, self._use_value)
        self._pickler = _ScriptPickler(self._modules.keys(), self._get_persistent_id)
        self._analyzed_count = 0  # Of `_pickler.definitions`.
        for variables in self._modules.values():
            for key, value in variables.values.items():
                self._values_by_name[key[2]].append(value)
            for key, value in variables.list_objects():
                self._add_object(key, value)

    def serialize(self, function: Any, name: str, is_pinned: bool, setup_hook: Any) -> CapturedState:
        """See `capture_script_state`. Call it once."""
        try:
            return self._serialize_state(function, name, is_pinned, setup_hook)
        finally:  # Cycles would keep the script's values, and the objects that they refer to, alive.
            del self._pickler.persistent_id
            vars(self).clear()

    def _serialize_state(self, function: Any, name: str, is_pinned: bool, setup_hook: Any) -> CapturedState:
        pickler = self._pickler
        try:
            pickler.dump((function, setup_hook))
            pickler.policy = Policy.REPLACE
            self._write_used_values()
            reached_definitions = pickler.definitions[:]
            may_start_processes = self._usage.may_start_processes
            module_globals = (get_module_namespace(sys.modules[module_name]) for module_name in self._modules)
            find_assignments(
                value for scope in (pickler.namespace, *module_globals) for value in list(scope.values())
            )
            for row_name, values in read_settings().items():
                self._use_value(self._add_object((SETTINGS, "", row_name), values).value)
            self._write_used_values()
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(explain_unpicklable((function, setup_hook), name, error)) from error
        omitted_globals = self._write_unused_values()
        entries = [self._get_entry(module_object) for module_object in self._objects.values()]
        payload = Payload(
            os.urandom(16),
            is_pinned,
            may_start_processes,
            is_gpu_visible(),
            {
                key: pickler.namespace[key]
                for key in ("__file__", "__package__", "__doc__")
                if key in pickler.namespace
            },
            {module_name: variables.marshalled_tokens for module_name, variables in self._modules.items()},
            entries,
            PickleBuffer(pickler.stream.getvalue()),
            tuple(map(PickleBuffer, pickler.buffers)),
            self._records,
            omitted_globals,
            tuple(literal_seeds),
            dumps(self._references) if self._references else None,
        )
        packed = pack(payload, name, extra_references=self._references)
        packed.definitions = reached_definitions
        large_globals = tuple(
            describe_variable(key)
            for entry in entries
            if entry.checksum is not None and len(entry.pickled.raw()) > MAX_SMALL_BYTES // 8
            for key in entry.keys
        )
        return CapturedState(packed, large_globals, tuple(self._modules))

    # The stream

    def _get_persistent_id(self, value: Any) -> str | int | None:
        if module_object := self._objects.get(id(value)):
            if self._pickler.sends_globals:
                self._use_value(value)
                self._pickler.definitions += (
                    module_object.pickle.pickler.definitions if module_object.pickle else []
                )
            return None if self._get_entry(module_object).is_in_stream else module_object.index
        if value is self._pickler.namespace:
            return NAMESPACE_ID
        if value is _SCRIPT_MARKER:
            return SCRIPT_ID
        return self._add_reference(value) if issubclass(type(value), Reference) else None

    def _add_reference(self, reference: Reference) -> int:
        self._references.append(reference)
        return -len(self._references)

    def _write_record(self, target: str | int, value: Any, description: str) -> None:
        self._pickler.description = description
        self._pickler.dump(value)
        self._records.append(Record(target, type(value).__qualname__, not self._pickler.sends_globals))

    def _write_global(self, name: str, value: Any) -> None:
        self._pickler.sent_names.add(name)
        self._write_record(name, value, f"The script's global {name!r}, or a member of it,")

    def _write_used_values(self) -> None:
        """Write what the function may use indirectly, until that reaches no further code."""
        pickler, usage = self._pickler, self._usage
        while True:
            usage.add_definitions(pickler.definitions[self._analyzed_count :])
            self._analyzed_count = len(pickler.definitions)
            usage.run()
            record_count = len(self._records)
            while self._unsent_objects:
                module_object = self._unsent_objects.pop()
                self._write_record(
                    module_object.index, module_object.value, describe_variable(module_object.keys[0])
                )
            if usage.inspects_script:
                for name, value in self._list_unsent_globals():
                    if name in usage.strings or name in usage.names or _is_script_definition(value):
                        self._write_global(name, value)
            if len(self._records) == record_count:
                return

    def _write_unused_values(self) -> dict[str, str]:
        """Write the small values that only a lookup by name can reach. Return the types of the other globals."""
        self._pickler.sends_globals = False
        unsent_globals = dict(self._list_unsent_globals())
        small_globals = [
            item for item in unsent_globals.items() if is_cheap_to_send(item[1], self._loaded_modules)
        ]
        # Unpickling an instance may call functions of the script, which need its modules and definitions.
        small_globals.sort(key=lambda item: get_token(item[1]) is None and not _is_script_definition(item[1]))
        unsent_objects = [
            module_object
            for module_object in self._objects.values()
            if not module_object.is_used and self._get_entry(module_object).is_in_stream
        ]
        try:
            for name, value in small_globals:
                self._write_global(name, value)
                del unsent_globals[name]
            while unsent_objects:
                self._write_record(unsent_objects[-1].index, unsent_objects[-1].value, "A module's variable")
                unsent_objects.pop()
        except Exception:  # The stream ends here, which matters only to a function that does use the rest.
            for module_object in unsent_objects:
                module_object.entry = ObjectEntry(
                    module_object.keys, compute_fingerprint(module_object.value)
                )
        return {name: type(value).__qualname__ for name, value in unsent_globals.items()}

    def _list_unsent_globals(self) -> Iterator[tuple[str, Any]]:
        namespace = self._pickler.namespace
        # IPython's own names hold every input and output of the session.
        hidden_names = namespace["get_ipython"]().user_ns_hidden if "_ih" in namespace else {}
        for name, value in list(namespace.items()):
            is_hidden = name.startswith("__") or (name in hidden_names and hidden_names[name] is value)
            if not is_hidden and name not in self._pickler.sent_names:
                yield name, value

    # The objects of user modules

    def _add_object(self, key: VariableKey, value: Any) -> _ModuleObject:
        if id(value) not in self._objects:
            self._objects[id(value)] = _ModuleObject(len(self._objects), value)
        self._objects[id(value)].keys.append(key)
        return self._objects[id(value)]

    def _use_name(self, name: str) -> None:
        for value in self._values_by_name.get(name, ()):
            self._use_value(value)

    def _use_value(self, value: Any) -> None:
        self._usage.add_definitions([value])
        module_object = self._objects.get(id(value))
        if not module_object or module_object.is_used:
            return
        module_object.is_used = True
        entry = self._get_entry(module_object)
        if entry.is_in_stream:
            self._unsent_objects.append(module_object)
        if module_object.pickle:
            self._usage.add_definitions(module_object.pickle.pickler.definitions)
            for linked_object in module_object.pickle.linked_objects:
                self._use_value(linked_object)

    def _get_entry(self, module_object: _ModuleObject, is_linked: bool = False) -> ObjectEntry:
        if module_object.entry is None:
            # A link back to the object, which closes a cycle, finds this entry: only the stream supports cycles.
            module_object.entry = ObjectEntry(module_object.keys, is_in_stream=True)
            if module_object.is_used or is_linked or is_cheap_to_send(module_object.value):
                module_object.entry = self._pickle_object(module_object)
            else:
                module_object.entry = ObjectEntry(
                    module_object.keys, compute_fingerprint(module_object.value)
                )
        return module_object.entry

    def _pickle_object(self, module_object: _ModuleObject) -> ObjectEntry:
        keys, value = module_object.keys, module_object.value
        unpicklable_entry = ObjectEntry(keys, compute_fingerprint(value), is_unpicklable=True)
        try:
            result = ObjectPickle(value, keys[0], self._modules.keys(), self._is_linked)
        except Exception:
            return unpicklable_entry
        pickler = result.pickler
        if any(replaced is value for replaced in pickler.replaced_values):
            return unpicklable_entry
        module_object.pickle = result
        links = []
        for linked_object in result.linked_objects:
            if linked := self._objects.get(id(linked_object)):
                if self._get_entry(linked, is_linked=True).is_in_stream:
                    return ObjectEntry(keys, is_in_stream=True)
                links.append(linked.index)
            elif isinstance(linked_object, Reference):
                links.append(self._add_reference(linked_object))
            else:
                return ObjectEntry(keys, is_in_stream=True)
        stream = pickler.stream.getvalue()
        # Mapping a large array costs the worker nothing, while its checksum would cost both sides.
        is_compared = sum(map(len, pickler.buffers)) <= MAX_SMALL_BYTES or len(stream) > MAX_SMALL_BYTES
        return ObjectEntry(
            keys,
            pickled=PickleBuffer(stream),
            buffers=tuple(map(PickleBuffer, pickler.buffers)),
            checksum=result.compute_checksum() if is_compared or result.is_definition else None,
            links=tuple(links),
            has_placeholders=bool(pickler.replaced_values),
            may_be_unseeded=has_unknown_seed(value) and not self._may_be_reseeded(keys),
        )

    def _is_linked(self, value: Any) -> bool:
        value_type = type(value)
        if id(value) in self._objects:
            return True
        if value_type is FunctionType:
            return value.__globals__ is self._pickler.namespace
        return _is_script_definition(value) or issubclass(value_type, Reference)

    def _may_be_reseeded(self, keys: list[VariableKey]) -> bool:
        """Return whether any code could have given the generator `keys` a new seed since its import."""
        values = [value for candidates in self._values_by_name.values() for value in candidates]
        functions = [
            value for value in (*values, *self._pickler.namespace.values()) if type(value) is FunctionType
        ]
        codes = [
            *list_running_code(),
            *(code for function in functions for code in walk_code(function.__code__)),
        ]
        return any(
            key[2] in code.co_names and not {"seed", "setstate", "Random"}.isdisjoint(code.co_names)
            for key in keys
            for code in codes
        )


def _is_script_definition(value: Any) -> bool:
    if type(value) is FunctionType:
        return value.__globals__.get("__name__") == "__main__"
    return issubclass(type(value), type) and value.__module__ == "__main__"
