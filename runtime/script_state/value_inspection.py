"""Inspects a value without pickling it: whether it is cheap to send, and a fingerprint to recognize it by."""

import gc
import io
import sys
import zlib
from collections.abc import Set
from contextlib import suppress
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from runtime.objects.definitions import get_cell_values, is_importable
from runtime.objects.pickler import Reference
from runtime.script_state.libraries import OWN_PACKAGES, get_module_namespace
from runtime.script_state.placeholders import Placeholder

MAX_SMALL_BYTES = 1 << 18
_MAX_SMALL_OBJECT_COUNT = 5000
_SAMPLE_COUNT = 64
_ATOMIC_TYPES = frozenset([type(None), bool, int, float, complex, CodeType, Placeholder])
_CONTAINER_TYPES = frozenset([tuple, list, dict, set, frozenset])
# Unpickling an object of these packages starts a runtime, or holds objects and actors alive.
_COSTLY_PACKAGES = frozenset(["jax", "jaxlib", "tensorflow", "keras", *OWN_PACKAGES])


def is_cheap_to_send(value: Any, loaded_modules: Set[str] | None = None) -> bool:
    """Return whether `value` is small, and unpickling it has no side effect.

    With `loaded_modules`, importing any other library counts as a side effect. The globals of functions are not
    inspected: they are sent separately.
    """
    try:
        return _inspect_members(value, loaded_modules)
    except Exception:  # A proxy or a metaclass may compute any attribute.
        return False


def _inspect_members(value: Any, loaded_modules: Set[str] | None) -> bool:
    pending, visited_ids, byte_count = [value], set(), 0
    while pending:
        value = pending.pop()
        value_type = type(value)
        if value_type in _ATOMIC_TYPES or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if value_type in (str, bytes, bytearray):
            byte_count += len(value)
        elif value_type in _CONTAINER_TYPES:
            if len(value) > _MAX_SMALL_OBJECT_COUNT:
                return False
            byte_count += 8 * len(value)
            pending += [*value, *value.values()] if value_type is dict else value
        elif value_type.__name__ in ("lazy_import", "ForwardRef"):  # These refer to a whole namespace.
            continue
        elif (module_name := _get_defining_module(value)) is not None:
            if loaded_modules is not None and not _is_loaded(module_name, loaded_modules):
                return False
        elif value_type is FunctionType:
            cell_values = [item for name, item in get_cell_values(value).items() if name != "__classdict__"]
            pending += [value.__defaults__, value.__kwdefaults__, vars(value), *cell_values]
        elif issubclass(value_type, type):
            pending += [value_type, *value.__bases__, *vars(value).values()]
        elif (array_bytes := _count_array_bytes(value)) is not None:
            byte_count += array_bytes
            pending.append(value_type)
        elif _is_handle(value):
            return False
        elif not _is_logger(value):
            with suppress(Exception):
                byte_count += value.nbytes if value_type.__module__.startswith("pyarrow") else 0
            pending += [value_type, *gc.get_referents(value)]
        if byte_count > MAX_SMALL_BYTES or len(visited_ids) > _MAX_SMALL_OBJECT_COUNT:
            return False
    return True


def compute_fingerprint(value: Any) -> tuple[Any, ...]:
    """Return the type of `value`, with its size and a sample of its content where those are cheap to read."""
    details: list[Any] = []
    with suppress(Exception):
        if _count_array_bytes(value) is not None:
            details += [tuple(value.shape), str(value.dtype)]
            details.append(_sample_array(value))
        elif isinstance(value, io.IOBase):
            details.append(name if isinstance(name := getattr(value, "name", None), str) else None)
        elif type(value) in _CONTAINER_TYPES:
            items = value.values() if type(value) is dict else () if isinstance(value, Set) else value
            sample = [item for item in islice(items, _SAMPLE_COUNT) if type(item) in (bool, int, float, str)]
            details += [len(value), zlib.crc32(ascii(sample).encode())]
        elif type(value).__module__.startswith("pandas"):
            details.append(value.shape)
    return type(value).__qualname__, *details


def is_file_backed_array(value: Any) -> bool:
    """Return whether `value` is a `numpy.memmap` or a view of one, which may be larger than memory."""
    numpy = sys.modules.get("numpy")
    while numpy and isinstance(value, numpy.ndarray):
        if isinstance(value, numpy.memmap) and value.filename:
            return True
        value = value.base
    return False


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor."""
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_loaded(module_name: str, loaded_modules: Set[str]) -> bool:
    package = module_name.partition(".")[0]
    if package in OWN_PACKAGES:  # Its exports are loaded lazily.
        return module_name in loaded_modules or module_name == package
    return package in loaded_modules or package in sys.stdlib_module_names


def _get_defining_module(value: Any) -> str | None:
    """Return the module that is imported to unpickle `value`, if `value` is pickled by name."""
    value_type = type(value)
    if issubclass(value_type, ModuleType):
        return str(get_module_namespace(value).get("__name__"))
    if value_type is BuiltinFunctionType and (value.__self__ is None or type(value.__self__) is ModuleType):
        return str(value.__module__ or "builtins")
    if value_type is FunctionType or issubclass(value_type, type):
        is_builtin = value_type is type and value.__module__ == "builtins"
        return str(value.__module__) if is_builtin or is_importable(value) else None
    return None


def _count_array_bytes(value: Any) -> int | None:
    """A tensor on an accelerator counts as large, since unpickling it initializes the device."""
    if is_tensor(value):
        return int(value.numel() * value.element_size()) if value.device.type == "cpu" else sys.maxsize
    if issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ())):
        return int(value.nbytes) * (16 if value.dtype.hasobject else 1)
    return None


def _sample_array(array: Any) -> int:
    if is_tensor(array):
        array = array.detach().numpy()  # Raises for a tensor on an accelerator.
    return zlib.crc32(ascii(array.flat[:: max(1, array.size // _SAMPLE_COUNT)].tolist()).encode())


def _is_handle(value: Any) -> bool:
    value_type = type(value)
    if value is sys.stdout or value is sys.stderr:
        return False
    return (
        issubclass(value_type, Reference)
        or hasattr(value_type, "__del__")  # A copy would release the original's resource.
        or str(value_type.__module__).partition(".")[0] in _COSTLY_PACKAGES
    )


def _is_logger(value: Any) -> bool:
    """A logger is pickled by name, and refers to all others."""
    return issubclass(type(value), getattr(sys.modules.get("logging"), "Logger", ()))
