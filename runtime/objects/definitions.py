"""Pickles functions and classes by value, for those that the receiver cannot import.

cloudpickle evaluates a function's annotations and drops a class's. Here the `__annotate__` function is
pickled instead, so annotations stay lazy.
"""

import builtins
import dis
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

from cloudpickle import cloudpickle

type Reduction = tuple[Any, ...]

_GLOBAL_OPERATIONS = frozenset(
    dis.opmap[name]
    for name in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
)
_FUNCTION_ATTRIBUTES = (
    "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__type_params__",
)  # fmt: skip

# Modules whose import submits tasks. No worker imports them.
script_module_names = {"__main__", "__mp_main__"}
# The classes that this process built from a pickle. Any other is the original, which a copy must not overwrite.
_received_classes: WeakSet[type] = WeakSet()


class ScriptNamespace:
    """Decides how the script's definitions are loaded when they arrive in a task's arguments.

    This base class loads each as a copy with its own globals. A worker installs a subclass in `active`.
    """

    active: ScriptNamespace

    def find_function(self, code: CodeType, qualname: str) -> FunctionType | None:
        """Return the function that stands for the one bound to `qualname` in the sender's script, if any."""
        return None

    def select_globals(self, copied_globals: dict[str, Any]) -> dict[str, Any]:
        """Return the globals for a new function of the script."""
        return copied_globals

    def add_globals(self, function: FunctionType, values: dict[str, Any]) -> None:
        """Store the global `values` that arrived with `function`."""
        function.__globals__.update(values)

    def is_final(self, definition: FunctionType | type) -> bool:
        """Return whether `definition` keeps its state when another copy of it arrives."""
        return False

    def record_arrival(self, definition: FunctionType | type) -> None:
        """Note that `definition`, which is bound to its qualified name in the sender's script, has arrived."""


ScriptNamespace.active = ScriptNamespace()


def find_attribute(module_name: str | None, qualname: str) -> Any:
    """Return the object that is bound to `qualname` in a loaded module, or None."""
    value: Any = sys.modules.get(module_name or "")
    try:
        for name in qualname.split("."):
            value = getattr(value, name)
    except Exception:  # Not only AttributeError: a name may now be bound to a proxy.
        return None
    return value


def is_script_module(module_name: str | None) -> bool:
    """Return whether importing the module would run the code that is now submitting tasks."""
    if module_name in script_module_names:
        return True
    specification = getattr(sys.modules.get(module_name or ""), "__spec__", None)
    return getattr(specification, "_initializing", False) is True


def is_bound_in_module(value: Any, qualname: str) -> bool:
    """Return whether `value` is bound to `qualname` in its `__module__`, and another process can import that."""
    module_name = getattr(value, "__module__", None)
    return not is_script_module(module_name) and find_attribute(module_name, qualname) is value


def is_importable(definition: Any) -> bool:
    """Return whether another process gets an equal function or class by importing its qualified name."""
    module_name = getattr(definition, "__module__", None)
    if not isinstance(module_name, str) or is_script_module(module_name):
        return False
    if type(definition) is FunctionType and definition.__globals__.get("__name__") == "__main__":
        return False  # The script replaced a module's function, and copied its name with functools.wraps.
    return bool(cloudpickle._should_pickle_by_reference(definition))


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function, class and comprehension nested in it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from walk_code(constant)


@lru_cache(maxsize=4096)
def list_global_names(code: CodeType) -> tuple[str, ...]:
    """Return the names of the globals that `code` may read or write."""
    names = (
        instruction.argval
        for nested_code in walk_code(code)
        for instruction in dis.get_instructions(nested_code)
        if instruction.opcode in _GLOBAL_OPERATIONS
    )
    return tuple(dict.fromkeys(names))


def get_used_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that the code of `function` names."""
    namespace = function.__globals__
    return {name: namespace[name] for name in list_global_names(function.__code__) if name in namespace}


def get_cell_values(function: FunctionType) -> dict[str, Any]:
    """Return the values of the closure's non-empty cells, by variable name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def reduce_function(
    function: FunctionType, namespace: Any, global_values: dict[str, Any], cells: dict[int, CellType]
) -> Reduction:
    """Reduce `function` by value.

    `namespace` unpickles to its globals, to which `global_values` are added. `cells` lasts for one pickle, in
    which closures that share a variable still share it.
    """
    code = function.__code__
    cell_values = get_cell_values(function)
    closure = [cells.setdefault(id(cell), CellType()) for cell in function.__closure__ or ()]
    if (class_namespace := cell_values.get("__classdict__")) is not None:
        # An annotation scope sees its whole class, including members that can't be pickled.
        used_names = [name for name in list_global_names(code) if name in class_namespace]
        cell_values["__classdict__"] = {name: class_namespace[name] for name in used_names}
        closure[code.co_freevars.index("__classdict__")] = CellType()
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    if (annotations := _get_evaluated_annotations(function)) is not None:
        attributes["__annotations__"] = annotations
    else:
        attributes["__annotate__"] = function.__annotate__
    is_bound = _is_bound_in_script(function)
    submodules = list(_find_submodules(code, [*global_values.values(), *cell_values.values()]))
    arguments = code, namespace, tuple(closure), function.__qualname__ if is_bound else None
    state = attributes, vars(function), global_values, cell_values, is_bound, submodules
    return _make_function, arguments, state, None, None, _set_function_state


def reduce_class(cls: type) -> Reduction:
    """Reduce `cls` by value. A process has one copy of a class, however often it arrives."""
    make_skeleton, arguments, (attributes, _), *_ = cloudpickle._dynamic_class_reduce(cls)
    attributes.pop("__classdictcell__", None)
    if annotate := vars(cls).get("__annotate_func__"):
        attributes["__annotate_func__"] = annotate
    tracking_id = cloudpickle._get_or_create_tracker_id(cls)
    state = attributes, _is_bound_in_script(cls)
    return make_class, (tracking_id, make_skeleton, arguments), state, None, None, _set_class_state


def make_class(tracking_id: str, make_skeleton: Any, arguments: tuple[Any, ...]) -> type:
    """Return this process's copy of a class, which has no attributes yet if it is new."""
    # Looked up first: creating a skeleton runs `__init_subclass__`, which may register it.
    cls: type | None = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(tracking_id)
    if cls is None:
        cls = make_skeleton(*arguments)
        _received_classes.add(cls)
    return cls


def set_class_attributes(cls: type, attributes: dict[str, Any]) -> None:
    """Set the attributes that `reduce_class` read, unless `cls` is the original."""
    if cls in _received_classes:
        cloudpickle._class_setstate(cls, (attributes, {}))


def _is_bound_in_script(definition: Any) -> bool:
    return definition.__module__ == "__main__" and (
        find_attribute("__main__", definition.__qualname__) is definition
    )


def _get_evaluated_annotations(function: FunctionType) -> dict[str, Any] | None:
    """Return `__annotations__` if it exists already, since a decorator may have modified it."""
    if function.__annotate__ is None:
        return function.__annotations__
    other_dicts = (
        function.__globals__,
        getattr(function, "__builtins__", None),
        function.__kwdefaults__,
        vars(function),
    )
    other_ids = set(map(id, other_dicts))
    dicts = (referent for referent in gc.get_referents(function) if type(referent) is dict)
    return next((referent for referent in dicts if id(referent) not in other_ids), None)


def _find_submodules(code: CodeType, values: Iterable[Any]) -> Iterator[ModuleType]:
    """Yield the submodules that `code` reads as attributes, which importing their package may not load."""
    packages = [value for value in values if type(value) is ModuleType]
    names = {name for nested_code in walk_code(code) for name in nested_code.co_names} if packages else set()
    for package in packages:
        for name in sorted(names):
            submodule = sys.modules.get(f"{package.__name__}.{name}")
            if submodule is None or submodule in packages:
                continue
            if vars(package).get(name) is sys.modules[f"{package.__name__}.{name}"]:
                packages.append(submodule)
                yield submodule


def _make_function(
    code: CodeType, namespace: dict[str, Any], closure: tuple[CellType, ...], script_name: str | None
) -> FunctionType:
    if namespace.get("__name__") == "__main__":
        if script_name and (function := ScriptNamespace.active.find_function(code, script_name)):
            return function
        namespace = ScriptNamespace.active.select_globals(namespace)
    namespace.setdefault("__builtins__", vars(builtins))
    return FunctionType(code, namespace, closure=closure)


def _set_function_state(function: FunctionType, state: tuple[Any, ...]) -> None:
    attributes, own_attributes, global_values, cell_values, is_bound, _ = state
    script = ScriptNamespace.active
    script.add_globals(function, global_values)
    if script.is_final(function):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in cell_values:
            cell.cell_contents = cell_values[name]
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(own_attributes)
    if is_bound:
        script.record_arrival(function)


def _set_class_state(cls: type, state: tuple[dict[str, Any], bool]) -> None:
    attributes, is_bound = state
    if not ScriptNamespace.active.is_final(cls):
        set_class_attributes(cls, attributes)
        if is_bound:
            ScriptNamespace.active.record_arrival(cls)
