"""Finds the attributes of libraries that the user's code assigns, such as `PIL.Image.MAX_IMAGE_PIXELS = None`.

Their current values are transferred as settings. If an assignment has not run, its attribute has the same
value in both processes, and nothing changes.
"""

import dis
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from importlib import import_module
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from runtime.objects.definitions import is_importable
from runtime.objects.pickler import import_attribute
from runtime.script_state.libraries import OWN_PACKAGES, get_module_file, is_library_path

type AttributeKey = tuple[
    str, str, str
]  # The module, the qualified name of a class or "", and the attribute.

_STORE_ATTR = dis.opmap["STORE_ATTR"]
_LOAD_OPERATIONS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")
# Found here or received from the submitter. A notebook's cell is on the stack only while it runs.
_keys: dict[AttributeKey, None] = {}


def find_assignments(values: Iterable[Any]) -> None:
    """Record the assignments in the running user code, and in the user's functions among `values`."""
    scopes = [(value.__code__, value.__globals__) for value in values if type(value) is FunctionType]
    frame: FrameType | None = sys._getframe()
    while frame:
        scopes.append((frame.f_code, frame.f_globals))
        frame = frame.f_back
    for code, namespace in scopes:
        for name, *path, attribute in _list_attribute_targets(code):
            with suppress(Exception):  # The name is a local variable, or the path doesn't exist yet.
                root = namespace[name] if name in namespace else sys.modules[name]
                if _get_owner_name(root) and (owner_name := _get_owner_name(reduce(_get_member, path, root))):
                    _keys[*owner_name, attribute] = None


def read_attributes() -> dict[Any, Any]:
    """Return the current value of each recorded attribute that exists."""
    values = {}
    for key in list(_keys):
        with suppress(Exception):
            owner = _get_owner(key)
            values[key] = vars(owner)[key[2]] if key[1] else getattr(owner, key[2])
    return values


def add_keys(keys: Iterable[Any]) -> None:
    """Record the attributes that the submitter has found."""
    _keys.update(dict.fromkeys(keys))


def write_attribute(key: Any, value: Any) -> None:
    """Assign one of the values that `read_attributes` returned in the submitter."""
    setattr(_get_owner(key), key[2], value)


def _get_owner(key: AttributeKey) -> Any:
    return import_attribute(key[0], key[1]) if key[1] else import_module(key[0])


def _get_member(owner: Any, name: str) -> Any:
    """Not `getattr`, which could import a lazy submodule for an assignment that never runs."""
    return vars(owner)[name]


def _get_owner_name(owner: Any) -> tuple[str, str] | None:
    if issubclass(type(owner), ModuleType):
        module_name, qualname = owner.__name__, ""
    elif issubclass(type(owner), type) and is_importable(owner):
        module_name, qualname = owner.__module__, owner.__qualname__
    else:
        return None
    package = module_name.partition(".")[0]
    # `sys` has no file, and its streams belong to one process. The table has a row for torch's backends.
    is_library = (
        is_library_path(get_module_file(sys.modules.get(package)) or "") and package not in OWN_PACKAGES
    )
    return (module_name, qualname) if is_library and not module_name.startswith("torch.backends") else None


@lru_cache(maxsize=4096)
def _list_attribute_targets(code: CodeType) -> list[list[str]]:
    """Return the names in each target of the form `a.b.c = ...`."""
    if _STORE_ATTR not in code.co_code[::2] or is_library_path(code.co_filename):
        return []
    return list(_parse_attribute_targets(code))


def _parse_attribute_targets(code: CodeType) -> Iterator[list[str]]:
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _LOAD_OPERATIONS:
            names = [instruction.argval]
        elif instruction.opname == "LOAD_ATTR" and names:
            names.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if instruction.opname == "STORE_ATTR" and names:
                yield [*names, instruction.argval]
            names = []
