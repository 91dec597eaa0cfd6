"""Describes a search space as text that is the same in every process, so that a restore can detect changes."""

import dataclasses
import functools
import re
import sys
import zlib
from collections.abc import Mapping
from types import CodeType
from typing import Any

from searchers.spaces.tree import VariableSource, iterate_variables, normalize_space, parse
from searchers.spaces.values import SCALAR_TYPES, flatten, is_dict, is_grid

_MAX_DESCRIPTION_LENGTH = 300
_PYTHON_VERSION = "{}.{}".format(*sys.version_info)
_CODE_CHECKSUM_PATTERN = re.compile(r" #(\d+\.\d+):[0-9a-f]{8}")


def describe(space: Any) -> dict[str, str]:
    """Return the text of each parameter of `space`, by flat key."""
    space = normalize_space(space)
    description = {key: _truncate_text(format_value(value)) for key, value in flatten(space).items()}
    grid_keys = [variable.key for variable in iterate_variables(parse(space)) if variable.has_grid]
    if len(grid_keys) > 1:  # A grid resumes from a position, whose meaning depends on the order.
        description["(order of the grids)"] = ", ".join(grid_keys)
    return description


def difference(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return one line for each parameter that was changed, added or removed between two descriptions."""
    lines = []
    for key in {**old, **new}:
        if key not in new:
            lines.append(f"{key}: removed, was {old[key]}")
        elif key not in old:
            lines.append(f"{key}: added, {new[key]}")
        elif _texts_differ(old[key], new[key]):
            lines.append(f"{key}: was {old[key]}, now {new[key]}")
    return lines


def format_value(value: Any, ancestor_ids: tuple[int, ...] = ()) -> str:
    """Return `value` as text without addresses or hash order. Journals store it, so its form is fixed."""
    if type(value) in SCALAR_TYPES:
        return repr(value)
    if id(value) in ancestor_ids:
        return "..."
    format_member = functools.partial(format_value, ancestor_ids=(*ancestor_ids, id(value)))
    if isinstance(value, VariableSource):
        return value.format_call(format_member)
    if is_grid(value):
        return f"grid_search({format_member(value['grid_search'])})"
    if is_dict(value):
        items = (f"{format_member(key)}: {format_member(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_member, value)) + "]"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(format_member, value))) + "}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # Its repr lists sets in hash order.
        fields = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.repr
        }
        return f"{type(value).__name__}({format_member(fields)})"
    if type(value).__name__ in ("Namespace", "SimpleNamespace"):
        return f"{type(value).__name__}({format_member(vars(value))})"
    if isinstance(value, functools.partial):
        return f"partial({format_member([value.func, *value.args, value.keywords])})"
    if isinstance(getattr(value, "__qualname__", None), str):
        # Only a lambda is identified by its code: fixing a bug in a named function must not block a restore.
        is_lambda = value.__name__ == "<lambda>"
        return f"<lambda{_format_code_checksum(value.__code__)}>" if is_lambda else str(value.__name__)
    if type(value).__module__.partition(".")[0] == "runtime":
        return f"<{type(value).__name__}>"  # References get new ids in every run.
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return repr(value.item())
    if type(value).__name__ == "ndarray" and not value.dtype.hasobject:  # Its repr omits values.
        return f"array of shape {value.shape} (checksum {zlib.crc32(value.tobytes()):08x})"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _format_code_checksum(code: CodeType) -> str:
    constants = [
        _format_code_checksum(constant) if isinstance(constant, CodeType) else format_value(constant)
        for constant in code.co_consts
    ]
    return f" #{_PYTHON_VERSION}:{zlib.crc32(code.co_code + repr((constants, code.co_names)).encode()):08x}"


def _texts_differ(old: str, new: str) -> bool:
    # The bytecode of different Python versions can't be compared.
    if set(_CODE_CHECKSUM_PATTERN.findall(old)) != set(_CODE_CHECKSUM_PATTERN.findall(new)):
        return _CODE_CHECKSUM_PATTERN.sub("", old) != _CODE_CHECKSUM_PATTERN.sub("", new)
    return old != new


def _truncate_text(text: str) -> str:
    if len(text) <= _MAX_DESCRIPTION_LENGTH:
        return text
    text = _CODE_CHECKSUM_PATTERN.sub("", text)
    return f"{text[:_MAX_DESCRIPTION_LENGTH]}... (checksum {zlib.crc32(text.encode(errors='replace')):08x})"
