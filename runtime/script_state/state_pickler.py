"""Pickles the script's state, keeping each function in its module and each shared object in its library."""

import io
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from runtime.objects import definitions
from runtime.objects.decorated_functions import CachedFunctionType, reduce_cached_function
from runtime.objects.pickler import ModuleAttribute, Pickler, Reference, import_attribute, is_module_namespace
from runtime.objects.serialization import collect_large_buffer
from runtime.script_state import randomness
from runtime.script_state.libraries import (
    OWN_PACKAGES,
    get_module_file,
    get_module_namespace,
    is_library_path,
    list_import_chain,
)
from runtime.script_state.placeholders import Placeholder, make_unpicklable_placeholder
from runtime.script_state.value_inspection import is_file_backed_array
from runtime.script_state.variables import is_constant

# An unpicklable member of any other library's object replaces the whole object, which would break without it.
_TRANSPARENT_TYPES = frozenset(
    [OrderedDict, defaultdict, deque, SimpleNamespace, partial, MethodType, CellType]
)


class Policy(Enum):
    """What a StatePickler does with a value that can't be pickled."""

    REQUIRE = auto()  # Raise.
    PROBE = auto()  # Raise, also for an open or mapped file, which the receiver should open itself.
    REPLACE = auto()  # Write a Placeholder for whatever PROBE refuses.


class StatePickler(Pickler):
    """Writes any number of pickles, which share their objects, to `stream` and `buffers`.

    `get_persistent_id(value)` returns an id for each object that the receiver finds by itself.
    """

    def __init__(self, user_module_names: Set[str], get_persistent_id: Callable[[Any], Any]) -> None:
        self.stream = io.BytesIO()
        self.buffers: list[memoryview] = []
        self.persistent_id = get_persistent_id
        super().__init__(self.stream, 5, partial(collect_large_buffer, self.buffers))
        self.policy = Policy.REQUIRE
        self.description = ""  # Of the value that is being pickled, for placeholders.
        self.replaced_values: list[Any] = []
        self.unseeded_generators: list[Any] = []
        self.forced_function: Any = None  # Pickled by value, even though it can be imported.
        self._user_module_names = user_module_names
        self._probed_objects: dict[int, Any] = {}
        self._library_globals: dict[str, dict[int, str]] = {}

    def reducer_override(self, value: Any) -> Any:
        """Return the reduction of `value`, or NotImplemented for the default one."""
        if value is self.forced_function and type(value) is FunctionType:
            self.definitions.append(value)
            return self.reduce_function(value)
        if value is self.forced_function and type(value) is CachedFunctionType:
            return reduce_cached_function(value)
        is_instance = not issubclass(type(value), (type, FunctionType, ModuleType, Reference))
        if is_instance:
            if randomness.appears_unseeded(value):
                self.unseeded_generators.append(value)
                return _make_unseeded_generator, (type(value),)
            if self.policy is not Policy.REQUIRE and _is_open_file(value):
                return self._refuse_file(value)
        reduction = super().reducer_override(value)
        if reduction is not NotImplemented or not is_instance:
            return reduction
        if type(value).__name__ == "RandomState" and randomness.appears_unseeded(
            getattr(value, "_bit_generator", None)
        ):
            return type(value), (value._bit_generator,)  # Its own pickle would restore the old state.
        if location := self._find_library_global(value):
            attributes = {
                name: item for name, item in getattr(value, "__dict__", {}).items() if is_constant(item)
            }
            return _get_library_object, (*location, type(value).__qualname__, attributes)
        if self.policy is Policy.REPLACE and not self._is_picklable(value):
            return self._refuse_file(value)
        return NotImplemented

    def reduce_class(self, cls: type) -> Any:
        """Return the reduction of a class, which runs none of the user's hooks when it is loaded."""
        reduction = super().reduce_class(cls)
        if reduction is NotImplemented or reduction[0] is not definitions.make_class:
            return reduction
        tracking_id, make_skeleton, arguments = reduction[1]
        arguments = make_skeleton, arguments, (*cls.__bases__, type(cls))
        return definitions.make_class, (tracking_id, _make_skeleton_without_hooks, arguments), *reduction[2:]

    def select_globals(self, function: FunctionType) -> tuple[Any, dict[str, Any]]:
        """Bind a function of an importable module to that module in the receiver."""
        namespace = function.__globals__
        module_name = namespace.get("__name__")
        is_known = module_name in self._user_module_names or _is_library_module(module_name)
        if is_known and is_module_namespace(namespace):
            return ModuleAttribute(str(module_name), "__dict__"), {}
        return super().select_globals(function)

    def _refuse_file(self, value: Any) -> Any:
        if self.policy is not Policy.REPLACE:
            raise pickle.PicklingError(f"{type(value).__qualname__} refers to a file")
        self.replaced_values.append(value)
        return make_unpicklable_placeholder(self.description, type(value).__qualname__).__reduce__()

    def _is_picklable(self, value: Any) -> bool:
        """For the user's objects and for containers, only the object itself is tested, not its members."""
        value_type = type(value)
        if (
            id(value) in self._probed_objects
            or value_type in _TRANSPARENT_TYPES
            or value_type.__name__ == "Namespace"
        ):
            return True
        try:
            if is_user_class(value_type):
                value.__reduce_ex__(5)
            else:
                probe = StatePickler(self._user_module_names, _get_definition_id)
                probe.policy, probe._library_globals = Policy.PROBE, self._library_globals
                probe.dump(value)
                self._probed_objects |= probe.memo.copy()
        except Exception:
            return False
        return True

    def _find_library_global(self, value: Any) -> tuple[str, str] | None:
        """Return the module and name under which the package of its type exports `value`, such as `os.environ`."""
        type_module = type(value).__module__
        if not isinstance(type_module, str) or type_module == "builtins":
            return None
        for module_name in list_import_chain(type_module):
            if module_name not in self._library_globals:
                is_library = (
                    _is_library_module(module_name) and module_name.partition(".")[0] not in OWN_PACKAGES
                )
                namespace = get_module_namespace(sys.modules.get(module_name)) if is_library else {}
                self._library_globals[module_name] = {
                    id(item): name for name, item in namespace.copy().items() if not name.startswith("_")
                }
            if name := self._library_globals[module_name].get(id(value)):
                return module_name, name
        return None


class SharedContainer:
    """Unpickles to a library's own dict, list or set, with the content that it has in the sender."""

    def __init__(self, module_name: str, name: str, container: Any) -> None:
        self._location = module_name, name
        self._container = container

    def __reduce__(self) -> tuple[Any, ...]:
        # `sys.path` and `sys.argv` are already the submitter's.
        content = None if self._location[0] == "sys" else self._container.copy()
        return import_attribute, self._location, content, None, None, _fill_container


def wrap_library_container(name: str, value: Any) -> Any:
    """Return a SharedContainer if the script got `value` with `from library import name`, and otherwise `value`."""
    if type(value) in (dict, list, set) and not name.startswith("_"):
        for module_name, module in list(sys.modules.items()):
            if (
                type(module) is ModuleType
                and vars(module).get(name) is value
                and _is_library_module(module_name)
            ):
                return SharedContainer(module_name, name, value)
    return value


def is_user_class(cls: type) -> bool:
    """Return whether `cls` is defined by the script or by one of the user's modules."""
    module_name = cls.__module__
    return module_name == "__main__" or (module_name in sys.modules and not _is_library_module(module_name))


def _is_library_module(module_name: Any) -> bool:
    if not isinstance(module_name, str) or module_name in ("__main__", "__mp_main__"):
        return False
    package = module_name.partition(".")[0]
    path = get_module_file(sys.modules.get(module_name)) or get_module_file(sys.modules.get(package))
    return is_library_path(path) if path else package in sys.stdlib_module_names


def _is_open_file(value: Any) -> bool:
    if issubclass(type(value), (io.StringIO, io.BytesIO)) or value is sys.stdout or value is sys.stderr:
        return False
    return issubclass(type(value), io.IOBase) or is_file_backed_array(value)


def _get_definition_id(value: Any) -> int | None:
    return 0 if type(value) is FunctionType or issubclass(type(value), (type, Reference)) else None


def _get_library_object(module_name: str, name: str, type_name: str, attributes: dict[str, Any]) -> Any:
    value = import_attribute(module_name, "__dict__").get(name)
    if type(value).__qualname__ != type_name:
        reason = (
            "the library created it while the script ran. Create it again inside the function that uses it."
        )
        return Placeholder(f"{module_name}.{name}", type_name, reason)
    if attributes:
        vars(value).update(attributes)
    return value


def _fill_container(container: Any, content: Any) -> None:
    if type(container) is list:
        container[:] = content
    else:
        container.update(content)


def _make_unseeded_generator(generator_type: type) -> Any:
    return randomness.adopt_generator(generator_type())


def _make_skeleton_without_hooks(
    make_skeleton: Any, arguments: tuple[Any, ...], parents: tuple[type, ...]
) -> Any:
    """The user's hooks ran when the script defined the class, and what they did is part of the state."""
    with ExitStack() as restorations:
        for owner, name in _list_class_hooks(parents):
            restorations.callback(type.__setattr__, owner, name, vars(owner)[name])
            type.__delattr__(owner, name)
        return make_skeleton(*arguments)


def _list_class_hooks(parents: tuple[type, ...]) -> Iterator[tuple[type, str]]:
    for parent in parents:
        names = ("__new__", "__init__") if issubclass(parent, type) and parent is parents[-1] else ()
        for owner in filter(is_user_class, parent.__mro__):
            yield from ((owner, name) for name in names or ("__init_subclass__",) if name in vars(owner))
