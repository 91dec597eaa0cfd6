"""The pickler for every value that is sent to another process or stored."""

import marshal
import sys
import typing
from collections.abc import Callable
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from runtime.objects import arrays, decorated_functions, definitions, language_objects

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")

# Objects of which a process has one, as (module, attribute), keyed by the module of their type. A copy of a
# global generator would repeat the same numbers in every task, and ignore the task's seed.
_SINGLETONS = {
    "random": [("random", "_inst")],
    "numpy.random.mtrand": [("numpy.random.mtrand", "_rand")],
    "torch._C": [("torch", "default_generator")],
    "dataclasses": [("dataclasses", "MISSING"), ("dataclasses", "_HAS_DEFAULT_FACTORY")],
    "absl.flags._flagvalues": [("absl.flags", "FLAGS")],
}


class Reference:
    """A handle that keeps the object `id` alive, and so must be counted wherever it is sent."""

    __slots__ = ("id",)
    id: int


class ModuleAttribute:
    """Unpickles to the attribute `name` of the module `module_name` in the receiver."""

    def __init__(self, module_name: str, name: str) -> None:
        self._location = module_name, name

    def __reduce__(self) -> tuple[Any, ...]:
        return import_attribute, self._location


def import_attribute(module_name: str, qualname: str) -> Any:
    """Import a module, and return the object that is bound to `qualname` in it."""
    value = import_module(module_name)
    for name in qualname.split("."):
        value = getattr(value, name)
    return value


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A `pickle.Pickler` for the script's functions and classes, and for views of tensors and arrays.

    `pickle.loads` reads its output.
    """

    def __init__(
        self, file: Any, protocol: int = 5, buffer_callback: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(file, protocol, buffer_callback)
        self.references: list[Reference] = []
        self.definitions: list[
            Any
        ] = []  # The functions, classes and modules that the pickle contains or names.
        self._tensor_blocks: dict[object, Any] = {}
        self._cells: dict[int, CellType] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        """Return the reduction of `value`, or NotImplemented for the default one."""
        value_type = type(value)
        if value_type is FunctionType:
            self.definitions.append(value)
            return NotImplemented if definitions.is_importable(value) else self.reduce_function(value)
        if issubclass(value_type, type):
            self.definitions.append(value)
            return self.reduce_class(value)
        if issubclass(value_type, ModuleType):
            self.definitions.append(value)
            return NotImplemented if value_type is ModuleType else _reduce_module_subclass(value)
        if value_type is CodeType:  # cloudpickle would drop co_filename, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if value_type is decorated_functions.CachedFunctionType:
            is_importable = definitions.is_bound_in_module(value, getattr(value, "__qualname__", ""))
            return NotImplemented if is_importable else decorated_functions.reduce_cached_function(value)
        if reducer := language_objects.REDUCERS.get(value_type):
            return reducer(value)
        if issubclass(value_type, Reference):
            self.references.append(value)
            return NotImplemented
        type_module = value_type.__module__
        for module_name, name in _SINGLETONS.get(type_module, ()):
            if definitions.find_attribute(module_name, name) is value:
                return import_attribute, (module_name, name)
        if type_module in arrays.ARRAY_MODULES:
            return arrays.reduce_array(value, self._tensor_blocks)
        if hasattr(value_type, "__torch_dispatch__"):
            return arrays.reduce_tensor_subclass(value)
        return NotImplemented

    def reduce_function(self, function: FunctionType) -> Any:
        """Return the reduction of a function that can't be imported."""
        return decorated_functions.reduce_decorated_function(function) or definitions.reduce_function(
            function, *self.select_globals(function), self._cells
        )

    def reduce_class(self, cls: type) -> Any:
        """Return the reduction of a class: by value if it can't be imported."""
        if definitions.is_importable(cls):
            return NotImplemented
        if cls is typing._TypedDict:  # Its __name__ is that of a function.
            return import_attribute, ("typing", "_TypedDict")
        if cls.__flags__ & _HEAP_TYPE:
            return definitions.reduce_class(cls)
        return super().reducer_override(cls)  # A built-in type without a public name, such as NoneType.

    def select_globals(self, function: FunctionType) -> tuple[Any, dict[str, Any]]:
        """Return what unpickles to the globals of `function`, and the values to add to them."""
        namespace = function.__globals__
        module_name = namespace.get("__name__", "")
        if module_name.partition(".")[0] in sys.stdlib_module_names and is_module_namespace(namespace):
            return ModuleAttribute(module_name, "__dict__"), {}
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = {
                key: namespace[key] for key in _MODULE_ATTRIBUTES if key in namespace
            }
        return self._namespaces[id(namespace)], definitions.get_used_globals(function)


def is_module_namespace(namespace: dict[str, Any]) -> bool:
    """Return whether `namespace` is the globals of a module that another process can import."""
    module_name = namespace.get("__name__")
    return definitions.find_attribute(
        module_name, "__dict__"
    ) is namespace and not definitions.is_script_module(module_name)


def _reduce_module_subclass(module: ModuleType) -> Any:
    """Lazy and configuration modules, such as `torch.backends.cudnn`, have a type that cloudpickle refuses."""
    if sys.modules.get(module.__name__) is not module:
        return NotImplemented
    return import_module, (module.__name__,)
