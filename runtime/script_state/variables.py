"""Lists the variables of a user module, so that two processes can compare and assign them.

A variable is a global, an attribute of a class, or a default, closure cell or attribute of a function. The
script can change any of these after the import, and what it assigns before an import can end up in any.
"""

import marshal
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import EnumType
from types import CellType, FunctionType, ModuleType
from typing import Any

from runtime.objects.decorated_functions import is_dispatcher
from runtime.objects.definitions import find_attribute, is_script_module
from runtime.script_state.code_inspection import is_user_code
from runtime.script_state.libraries import get_module_namespace

type VariableKey = tuple[str, str, str]  # The module, the path of the owner in it, and the attribute.
# A marshalled constant, or the module and qualified name of an importable object.
type Token = bytes | tuple[str, str]

MISSING = object()
_SCALAR_TYPES = frozenset([type(None), bool, int, float, complex])
_MAX_CONSTANT_LENGTH = 256
_STABLE_MARSHAL_VERSION = 2  # Later versions encode reference counts.


class _DispatchTable:
    """The owner of the implementations that are registered with a `singledispatch` function."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    @property
    def implementations(self) -> dict[type, Any]:
        return {cls: function for cls, function in self._dispatcher.registry.items() if cls is not object}

    @implementations.setter
    def implementations(self, implementations: dict[type, Any]) -> None:
        for cls, function in implementations.items():
            self._dispatcher.register(cls, function)


class ModuleVariables:
    """The variables of one module, with the values that they had when this object was created."""

    def __init__(self, module_name: str, module: ModuleType) -> None:
        self.owners: dict[str, Any] = {}
        self.values: dict[VariableKey, Any] = {}
        self.tokens: dict[VariableKey, Token] = {}  # Of the values that a token describes completely.
        self._module_name = module_name
        self._namespace = get_module_namespace(module)
        self._owner_ids: set[int] = set()
        self._add_owner("", module, self._namespace.copy())
        self.marshalled_tokens = marshal.dumps(self.tokens, _STABLE_MARSHAL_VERSION)

    def list_objects(self) -> Iterator[tuple[VariableKey, Any]]:
        """Yield the variables whose values have no token."""
        return ((key, value) for key, value in self.values.items() if key not in self.tokens)

    def _add_owner(self, path: str, owner: Any, attributes: dict[str, Any]) -> None:
        self.owners[path] = owner
        for name, value in attributes.items():
            if isinstance(name, str) and self._is_variable(owner, name, value):
                key = self._module_name, path, name
                self.values[key] = value
                if (token := get_token(value)) is not None:
                    self.tokens[key] = token
            self._add_definition(f"{path}.{name}".lstrip("."), value)

    def _is_variable(self, owner: Any, name: str, value: Any) -> bool:
        value_type = type(value)
        if name.startswith("__") and name.endswith("__"):
            return name in ("__defaults__", "__kwdefaults__") or (
                value_type is FunctionType and "annotate" not in name
            )
        if issubclass(value_type, ModuleType):  # Importing a submodule binds it in its package.
            return (
                name.isidentifier()
                and get_module_namespace(value).get("__name__") != f"{self._module_name}.{name}"
            )
        if isinstance(owner, type):
            if value_type in (staticmethod, classmethod, property):
                return self._is_patch(value.fget if value_type is property else value.__func__)
            return name != "_abc_impl" and (value_type is FunctionType or not hasattr(value_type, "__get__"))
        return value_type.__name__ != "lazy_import"

    def _is_patch(self, function: Any) -> bool:
        """Return whether the user has defined `function` outside this module."""
        return (
            type(function) is FunctionType
            and function.__module__ != self._module_name
            and is_user_code(function.__code__)
        )

    def _add_definition(self, path: str, value: Any) -> None:
        """Add the variables of `value` if it is a class or function of this module, or wraps one."""
        value_type = type(value)
        if id(value) in self._owner_ids:
            return
        if value_type is FunctionType:
            self._owner_ids.add(id(value))
            if value.__globals__ is self._namespace:
                self._add_function(path, value)
            elif is_dispatcher(value) and value.__module__ == self._module_name:
                table = _DispatchTable(value)
                self._add_owner(f"{path}.registry", table, {"implementations": table.implementations})
            self._add_definition(f"{path}.wrapped", vars(value).get("__wrapped__"))
        elif value_type in (staticmethod, classmethod):
            self._add_definition(path, value.__func__)
        elif issubclass(value_type, type) and not issubclass(value_type, EnumType):
            self._owner_ids.add(id(value))
            if vars(value).get("__module__") == self._module_name:
                self._add_owner(value.__qualname__, value, dict(vars(value)))

    def _add_function(self, path: str, function: FunctionType) -> None:
        code = function.__code__
        # With the parameters in the path, defaults are never assigned to a function that has been edited since.
        path = f"{path}({', '.join(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])})"
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        self._add_owner(
            path, function, {name: value for name, value in defaults.items() if value} | vars(function)
        )
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if not name.startswith("__"):
                with suppress(ValueError):  # The cell is empty.
                    self._add_owner(f"{path}.{name}", cell, {"cell_contents": cell.cell_contents})


def get_token(value: Any) -> Token | None:
    """Return a description of `value` from which another process can get an equal one, if there is any."""
    value_type = type(value)
    if is_constant(value):
        return marshal.dumps(value, _STABLE_MARSHAL_VERSION)
    if issubclass(value_type, ModuleType):
        name = get_module_namespace(value).get("__name__")
        is_loaded = isinstance(name, str) and sys.modules.get(name) is value
        return (str(name), "") if is_loaded and not is_script_module(name) else None
    if value_type is FunctionType:
        module_name = value.__globals__.get("__name__")  # Unlike `__module__`, a decorator doesn't copy this.
        if "__wrapped__" in vars(value):
            return None
    elif issubclass(value_type, type):
        module_name = value.__module__
    else:
        return None
    is_importable = (
        not is_script_module(module_name) and find_attribute(module_name, value.__qualname__) is value
    )
    return (module_name, value.__qualname__) if is_importable else None


def is_constant(value: Any) -> bool:
    """Return whether `value` is small and immutable: a number, a short string, or a tuple of those."""
    value_type = type(value)
    if value_type is str or value_type is bytes:
        return len(value) <= _MAX_CONSTANT_LENGTH
    if value_type is tuple:
        return len(value) <= _MAX_CONSTANT_LENGTH and all(map(is_constant, value))
    return value_type in _SCALAR_TYPES


def describe_variable(key: VariableKey) -> str:
    """Return the variable's name for an error message, such as `settings.EPOCHS`."""
    return ".".join(filter(None, key))


def swap_variable(owner: Any, name: str, value: Any) -> Any:
    """Assign `value`, or delete the variable if that is MISSING. Return the previous value, or MISSING."""
    if isinstance(owner, ModuleType):
        namespace = get_module_namespace(owner)
        previous = namespace.pop(name, MISSING) if value is MISSING else namespace.get(name, MISSING)
        if value is not MISSING:
            namespace[name] = value
        return previous
    is_class = isinstance(owner, type)
    if type(owner) is CellType:
        previous = owner.cell_contents
    else:
        previous = vars(owner).get(name, MISSING) if is_class else getattr(owner, name, MISSING)
    base = type if is_class else object  # A metaclass may refuse or reinterpret the assignment.
    if value is not MISSING:
        base.__setattr__(owner, name, value)
    elif previous is not MISSING:
        base.__delattr__(owner, name)
    return previous
