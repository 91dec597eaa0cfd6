"""The state that this process's own imports have produced, against which a submitter's state is compared."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from runtime.objects.pickler import Reference
from runtime.script_state.libraries import get_module_file, is_library_path
from runtime.script_state.settings import read_settings
from runtime.script_state.state_format import SETTINGS, ObjectPickle
from runtime.script_state.value_inspection import is_cheap_to_send, is_tensor
from runtime.script_state.variables import MISSING, ModuleVariables, VariableKey, describe_variable


class ObjectSummary(NamedTuple):
    """What an `ObjectEntry` must match for the worker to keep its own object."""

    checksum: int | None = None
    linked_objects: tuple[Any, ...] | None = ()  # None if they don't have to match.
    unseeded_generators: tuple[Any, ...] = ()


class _UnsafeCopyError(BaseException):
    """Not an Exception, which would be handled by pickling a placeholder."""


class ImportState:
    """The variables of the loaded user modules, and the settings, as they were before any task ran."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleVariables] = {}
        self._object_ids: set[int] = set()
        self._summaries: dict[int, ObjectSummary] = {}
        self._settings: dict[str, Any] = {}
        self._examined_names: set[str] = set()
        self._module_count = 0  # The length of `sys.modules` when `_settings` was read.

    def record(self, large_globals: Iterable[str]) -> None:
        """Summarize the settings, the small objects and `large_globals`, so that forks need not."""
        large_names = set(large_globals)
        # Each worker sets this alias, which `has_new_modules` would take for an import.
        sys.modules.setdefault("__mp_main__", sys.modules["__main__"])
        is_new = len(sys.modules) != self._module_count
        for name in sys.modules.keys() - self._examined_names if is_new else ():
            self._examined_names.add(name)
            path = get_module_file(sys.modules[name])
            if path and path.endswith(".py") and not is_library_path(path) and name != "__main__":
                self.add_module(name)
        if is_new:
            self.clear_settings()
            self._settings = read_settings()
            for row_name, values in self._settings.items():
                self.get_summary((SETTINGS, "", row_name), values, is_fork_server=True)
        for variables in self.modules.values() if is_new or large_names else ():
            for key, value in variables.list_objects():
                if id(value) not in self._summaries and (
                    describe_variable(key) in large_names or is_cheap_to_send(value)
                ):
                    with suppress(_UnsafeCopyError):
                        self.get_summary(key, value, is_fork_server=True)
        self._module_count = len(sys.modules)

    def has_new_modules(self) -> bool:
        """Return whether anything has been imported since `record`."""
        return len(sys.modules) != self._module_count

    def add_module(self, module_name: str) -> ModuleVariables:
        """Return the variables of a loaded module, as they were at the first call."""
        if module_name not in self.modules:
            variables = self.modules[module_name] = ModuleVariables(module_name, sys.modules[module_name])
            self._object_ids.update(id(value) for _, value in variables.list_objects())
        return self.modules[module_name]

    def clear_settings(self) -> None:
        """Forget the recorded settings, after something may have changed them."""
        for values in self._settings.values():
            self._summaries.pop(id(values), None)
        self._settings = {}

    def get_value(self, key: VariableKey) -> Any:
        """Return the recorded value of a variable or a row of settings, or MISSING."""
        return (
            self._settings.get(key[2], MISSING)
            if key[0] == SETTINGS
            else self.modules[key[0]].values.get(key, MISSING)
        )

    def get_summary(self, key: VariableKey, value: Any, is_fork_server: bool = False) -> ObjectSummary:
        """Return the summary of `value`, which `get_value(key)` returned."""

        def is_linked(member: Any) -> bool:
            # Making a tensor contiguous may start a thread pool, after which forking is unsafe.
            if is_fork_server and is_tensor(member) and not member.is_contiguous():
                raise _UnsafeCopyError
            return id(member) in self._object_ids or issubclass(type(member), Reference)

        if id(value) not in self._summaries:
            summary = ObjectSummary()
            with suppress(Exception):
                is_linked(value)
                result = ObjectPickle(value, key, self.modules.keys(), is_linked)
                linked_objects = None if result.is_definition else tuple(result.linked_objects)
                generators = tuple(result.pickler.unseeded_generators)
                summary = ObjectSummary(result.compute_checksum(), linked_objects, generators)
            self._summaries[id(value)] = summary
        return self._summaries[id(value)]


import_state = ImportState()


def record_import_state(large_globals: Iterable[str] = ()) -> None:
    """Let the workers of this fork server skip unchanged state quickly. Call it after each batch of imports.

    `large_globals` comes from `CapturedState`. The call is an optimization, and changes no module.
    """
    with suppress(_UnsafeCopyError, Exception):  # A worker repeats what is missing, and reports the error.
        import_state.record(large_globals)
