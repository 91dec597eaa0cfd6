"""Loads an exported function in a worker, and gives the process the state that the script had.

A worker that runs several functions holds a `LoadedFunction` for each, of which one is active at a time.
"""

import builtins
import gc
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any, ClassVar

from runtime.exceptions import ScriptStateError
from runtime.objects.definitions import ScriptNamespace, find_attribute, set_class_attributes
from runtime.objects.pickler import import_attribute
from runtime.protocol.records import Value
from runtime.script_state import randomness, settings
from runtime.script_state.device_variables import has_device_detection, is_device_choice, is_gpu_visible
from runtime.script_state.import_hooks import call_after_import
from runtime.script_state.import_state import import_state
from runtime.script_state.placeholders import (
    Placeholder,
    make_unpicklable_placeholder,
    make_unused_placeholder,
)
from runtime.script_state.state_format import NAMESPACE_ID, SCRIPT_ID, SETTINGS, ObjectEntry, Payload
from runtime.script_state.value_inspection import compute_fingerprint
from runtime.script_state.variables import MISSING, Token, VariableKey, describe_variable, swap_variable

_NO_SCRIPT = ScriptNamespace()
_original_main = sys.modules["__main__"]  # Keeps the worker's own entry point alive.
_executed_hooks: set[str] = set()


class LoadedFunction(ScriptNamespace):
    """A function with its own `__main__`, and the variables and settings in which its script differs from here."""

    current: ClassVar[LoadedFunction | None] = None
    program_id = 0  # In a worker, the id of the stored object.

    def __init__(self, value: Value, payload: Payload, is_child_process: bool = False) -> None:
        """Load and activate `payload`, the content of `value`. A child process gets no ObjectRefs."""
        self.value, self.payload = value, payload
        self.arrivals: dict[str, Any] = {}  # Definitions in tasks' arguments that brought new globals.
        self.classes: dict[type, dict[str, Any]] = {}
        self._module = ModuleType("__main__")
        self._namespace = vars(self._module)
        self._namespace.update(payload.script_attributes, __builtins__=builtins)
        self._assignments: list[
            tuple[Any, str, Any]
        ] = []  # While this is active, the values that it replaced.
        self._settings: dict[str, Callable[[], settings.Values]] = {}
        self._replaced_settings: dict[str, settings.Values] = {}
        _deactivate_function()
        _set_main_module(self._module)
        for module_name in payload.tokens:
            import_module(module_name)
        if import_state.has_new_modules():
            import_state.clear_settings()
            randomness.reseed_generators()  # As if the fork server had made these imports.
        for module_name in payload.tokens:
            import_state.add_module(module_name)
        randomness.literal_seeds.update(payload.literal_seeds)
        loader = _Loader(payload, self, self._namespace, is_child_process)
        self.function, self.setup_hook = loader.load_stream()
        for key, new_value in loader.list_changed_variables():
            if (owner := import_state.modules[key[0]].owners.get(key[1])) is not None:
                self._assignments.append((owner, key[2], new_value))
        self._settings = loader.list_changed_settings()
        self._install_state()
        self._run_setup_hook()

    def activate(self) -> None:
        """Give the process this function's state. Call it before each task."""
        if LoadedFunction.current is not self:
            _deactivate_function()
            _set_main_module(self._module)
            for cls, attributes in self.classes.items():
                set_class_attributes(cls, attributes)
            self._install_state()

    def deactivate(self) -> None:
        """Undo `activate`, keeping what tasks have assigned for the next one."""
        self._swap_variables()
        for row_name, values in self._replaced_settings.items():
            settings.apply_setting(row_name, values)
        self._replaced_settings.clear()
        for cls, attributes in self.classes.items():
            self.classes[cls] = {
                name: vars(cls)[name] for name in attributes if name in vars(cls) and name != "_abc_impl"
            }

    def close(self, is_exiting: bool = False) -> None:
        """Drop the function and its globals. With `is_exiting`, its state stays in effect for finalizers."""
        if LoadedFunction.current is self:
            _deactivate_function(keep_state=is_exiting)
        if sys.modules["__main__"] is self._module:
            _set_main_module(_original_main)
        has_references = bool(self.payload.references)
        vars(self).clear()
        if has_references:
            gc.collect()  # Functions and their globals form cycles, which would keep stored objects alive.

    def add_arrivals(self, arrivals: dict[str, Any]) -> None:
        """Bind, in a child process, the globals that tasks' arguments have brought to its parent."""
        self.arrivals |= arrivals
        self._namespace.update(arrivals)

    # The definitions of the script that arrive in a task's arguments

    def find_function(self, code: CodeType, qualname: str) -> FunctionType | None:
        """Return the script's own function, if the export is pinned and has it."""
        function = find_attribute("__main__", qualname) if self._has_global(qualname) else None
        return (
            function
            if self.payload.is_pinned and type(function) is FunctionType and function.__code__ == code
            else None
        )

    def select_globals(self, copied_globals: dict[str, Any]) -> dict[str, Any]:
        """Return the script's globals if the export is pinned, since the argument then has none that are newer."""
        is_same_script = copied_globals.get("__file__") == self._namespace.get("__file__")
        return self._namespace if self.payload.is_pinned and is_same_script else copied_globals

    def add_globals(self, function: FunctionType, values: dict[str, Any]) -> None:
        """Store `values`. The script's globals take only those that they lack."""
        if function.__globals__ is self._namespace:
            values = {name: value for name, value in values.items() if not self._has_global(name)}
            self.arrivals |= values
        function.__globals__.update(values)

    def is_final(self, definition: FunctionType | type) -> bool:
        """Return whether `definition` is part of a pinned export."""
        if type(definition) is FunctionType:
            return self.find_function(definition.__code__, definition.__qualname__) is definition
        return self.payload.is_pinned and definition in self.classes

    def record_arrival(self, definition: FunctionType | type) -> None:
        """Bind `definition` in `__main__`, where `pickle` looks for it."""
        name = definition.__qualname__
        if "." not in name and self._namespace.get(name) is not definition:
            self._namespace[name] = self.arrivals[name] = definition

    def _has_global(self, qualname: str) -> bool:
        name = qualname.partition(".")[0]
        return name in self._namespace and type(self._namespace[name]) is not Placeholder

    def _install_state(self) -> None:
        LoadedFunction.current = ScriptNamespace.active = self
        self._swap_variables()
        for row_name in self._settings:
            call_after_import(settings.get_setting_module(row_name), partial(self._apply_setting, row_name))

    def _swap_variables(self) -> None:
        self._assignments = [
            (owner, name, swap_variable(owner, name, value)) for owner, name, value in self._assignments
        ]

    def _apply_setting(self, row_name: str, module: ModuleType) -> None:
        if LoadedFunction.current is self and row_name not in self._replaced_settings:
            try:
                self._replaced_settings[row_name] = settings.apply_setting(
                    row_name, self._settings[row_name]()
                )
            except Exception as error:
                raise ScriptStateError(
                    f"The script's settings for {row_name} can't be applied in this process: {error!r}. Make them "
                    "inside the function, or in init(runtime_env={'worker_process_setup_hook': ...})."
                ) from error

    def _run_setup_hook(self) -> None:
        hook = self.setup_hook
        name = hook if isinstance(hook, str) else getattr(hook, "__qualname__", type(hook).__qualname__)
        if hook and name not in _executed_hooks:
            from pkgutil import resolve_name

            (resolve_name(hook) if isinstance(hook, str) else hook)()
            _executed_hooks.add(name)


class _Loader:
    """Resolves the entries of a payload: each to this process's own object if that is equal, or else to a copy."""

    def __init__(
        self, payload: Payload, script: LoadedFunction, namespace: dict[str, Any], is_child: bool
    ) -> None:
        self._payload = payload
        self._namespace = namespace
        self._values: dict[int | str, Any] = {SCRIPT_ID: script, NAMESPACE_ID: namespace}
        self._kept_ids: set[int] = set()
        self._references = pickle.loads(payload.references) if payload.references and not is_child else None

    def load_stream(self) -> Any:
        """Bind the script's globals. Return the function and the setup hook."""
        payload = self._payload
        for name, type_name in payload.omitted_globals.items():
            self._namespace[name] = make_unused_placeholder(f"The script's global {name!r}", type_name)
        unpickler = _make_unpickler(payload.stream, payload.buffers, self._resolve_persistent_id)
        result = unpickler.load()
        failure = None
        for record in payload.records:
            target = record.target
            try:
                value = failure or unpickler.load()
            except Exception as error:
                if not record.is_optional:
                    raise
                failure = f"loading the script's globals failed at {target!r} with {error!r}."
            if failure:  # The pickles share their objects, so none after a failure can be loaded.
                value = Placeholder(f"The script's global {target!r}", record.type_name, failure)
            if isinstance(target, str):
                self._namespace[target] = value
            else:
                self._values[target] = _restore_placeholders(
                    value, self._get_own_value(payload.entries[target])
                )
        return result

    def list_changed_variables(self) -> list[tuple[VariableKey, Any]]:
        """Return the variables of user modules whose imported values differ from the script's."""
        changes = []
        for module_name, marshalled_tokens in self._payload.tokens.items():
            variables = import_state.modules[module_name]
            if marshalled_tokens != variables.marshalled_tokens:
                for key, token in marshal.loads(marshalled_tokens).items():
                    if variables.tokens.get(key) != token:
                        changes.append((key, _load_token(key, token)))
        for index, entry in enumerate(self._payload.entries):
            if entry.keys[0][0] != SETTINGS:
                value = self._resolve_persistent_id(index)
                changes += [(key, value) for key in entry.keys if import_state.get_value(key) is not value]
        if (
            changes
            and self._payload.is_gpu_visible != is_gpu_visible()
            and has_device_detection(self._payload.tokens)
        ):
            return [
                (key, value)
                for key, value in changes
                if not (
                    is_device_choice(key[2], value) and is_device_choice(key[2], import_state.get_value(key))
                )
            ]
        return changes

    def list_changed_settings(self) -> dict[str, Callable[[], settings.Values]]:
        """Return a function for each row that may differ, to be called once the row's module is imported."""
        rows = {}
        for index, entry in enumerate(self._payload.entries):
            module_name, _, row_name = entry.keys[0]
            if module_name == SETTINGS and not (
                entry.pickled is not None and self._find_equal_value(entry) is not MISSING
            ):
                rows[row_name] = partial(self._resolve_persistent_id, index)
        return rows  # type: ignore[return-value]

    def _resolve_persistent_id(self, persistent_id: int | str) -> Any:
        if persistent_id not in self._values:
            assert isinstance(persistent_id, int)
            if persistent_id >= 0:
                self._values[persistent_id] = self._load_entry(self._payload.entries[persistent_id])
            elif self._references:
                self._values[persistent_id] = self._references[-1 - persistent_id]
            else:
                reason = "only the worker itself can use it. Pass the value to the child process instead."
                self._values[persistent_id] = Placeholder("A reference", "ObjectRef", reason)
        return self._values[persistent_id]

    def _load_entry(self, entry: ObjectEntry) -> Any:
        if (value := self._find_equal_value(entry)) is not MISSING:
            return value
        description = describe_variable(entry.keys[0])
        if entry.pickled is None:
            make_placeholder = (
                make_unpicklable_placeholder if entry.is_unpicklable else make_unused_placeholder
            )
            return make_placeholder(f"The script's value of {description}", entry.fingerprint[0])
        try:
            value = _make_unpickler(
                entry.pickled, entry.buffers, lambda index: self._resolve_persistent_id(entry.links[index])
            ).load()
        except Exception as error:
            return Placeholder(
                f"The script's value of {description}", "object", f"loading it raised {error!r}."
            )
        return _restore_placeholders(value, self._get_own_value(entry)) if entry.has_placeholders else value

    def _find_equal_value(self, entry: ObjectEntry) -> Any:
        for key in entry.keys:
            value = import_state.get_value(key)
            if value is not MISSING and id(value) not in self._kept_ids and self._is_equal(entry, key, value):
                self._kept_ids.add(id(value))
                return value
        return MISSING

    def _is_equal(self, entry: ObjectEntry, key: VariableKey, value: Any) -> bool:
        generators: Iterable[Any] = [value]
        if entry.pickled is None:
            if compute_fingerprint(value) != entry.fingerprint:
                return False
        elif not (entry.may_be_unseeded and randomness.was_imported_unseeded(value)):
            if (
                entry.checksum is None
                or (summary := import_state.get_summary(key, value)).checksum != entry.checksum
            ):
                return False
            if summary.linked_objects is not None and list(map(id, summary.linked_objects)) != [
                id(self._resolve_persistent_id(link)) for link in entry.links
            ]:
                return False
            generators = summary.unseeded_generators
        for generator in filter(randomness.was_imported_unseeded, generators):
            randomness.adopt_generator(generator)
        return True

    @staticmethod
    def _get_own_value(entry: ObjectEntry) -> Any:
        return import_state.get_value(entry.keys[0])


def set_script_class_state(cls: type, state: tuple[LoadedFunction, dict[str, Any]]) -> None:
    """Set the attributes of a class in a payload's stream. Exports share a class, but not its methods' globals."""
    script, attributes = state
    script.classes[cls] = attributes
    set_class_attributes(cls, attributes)


def _set_main_module(module: ModuleType) -> None:
    sys.modules["__main__"] = module
    if "__mp_main__" in sys.modules:  # `multiprocessing` adds this alias when it is imported.
        sys.modules["__mp_main__"] = module


def _deactivate_function(keep_state: bool = False) -> None:
    previous, LoadedFunction.current, ScriptNamespace.active = LoadedFunction.current, None, _NO_SCRIPT
    if previous and not keep_state:
        previous.deactivate()


def _make_unpickler(pickled: Any, buffers: Iterable[Any], resolve: Callable[[Any], Any]) -> pickle.Unpickler:
    unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
    unpickler.persistent_load = resolve  # type: ignore[method-assign]
    return unpickler


def _load_token(key: VariableKey, token: Token) -> Any:
    if isinstance(token, bytes):
        return marshal.loads(token)
    try:
        return import_attribute(*token) if token[1] else import_module(token[0])
    except Exception as error:
        return Placeholder(
            f"The script's value of {describe_variable(key)}", "object", f"loading it raised {error!r}."
        )


def _restore_placeholders(value: Any, own_value: Any, max_depth: int = 6) -> Any:
    """Return `value` with each placeholder replaced by the member at the same position in `own_value`.

    A module's object then has the script's settings together with this process's locks and connections.
    """
    if type(value) is Placeholder:
        return own_value if value.matches_type(own_value) else value
    if (
        type(value) is not type(own_value)
        or value is own_value
        or not max_depth
        or isinstance(value, FunctionType | type | ModuleType)
    ):
        return value
    restore = partial(_restore_placeholders, max_depth=max_depth - 1)
    if type(value) in (list, tuple) and len(value) == len(own_value):
        items = list(map(restore, value, own_value, strict=True))
        if any(item is not old_item for item, old_item in zip(items, value, strict=True)):
            return type(value)(items)
    elif isinstance(value, dict):
        for key in value.keys() & own_value.keys():
            if (item := restore(value[key], own_value[key])) is not value[key]:
                value[key] = item
    elif type(getattr(value, "__dict__", None)) is dict:
        restore(vars(value), vars(own_value))
    return value
