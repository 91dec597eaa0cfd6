"""Reads and writes the filters of `warnings`, without importing the library that defines a category."""

import sys
import warnings
from functools import cache
from typing import Any

from runtime.objects.definitions import find_attribute
from runtime.script_state.libraries import get_module_file, is_library_path

_installed_filters: list[Any] = []  # Those that this process has taken from a submitter.


class _UnloadedCategory(type):
    """The metaclass of a category that matches warnings by its name, since its library is not loaded yet."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _get_name(cls) in map(_get_name, subclass.__mro__)


def read_filters() -> list[Any]:
    """Return the filters, except for the one that a fork server adds for its own modules."""
    return [
        (action, message, _describe_category(category), module, line_number)
        for action, message, categories, module, line_number in warnings.filters
        if not getattr(module, "pattern", "").startswith(r"runtime\.")
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


def write_filters(descriptions: list[Any]) -> None:
    """Install what `read_filters` returned, here or in another process."""
    filters = [
        (action, message, _resolve_category(category), *rest)
        for action, message, category, *rest in descriptions
    ]
    # A library that only this process has imported added its filters in front, as it would in the script.
    imported_filters = [
        entry
        for entry in warnings.filters
        if entry not in filters
        and entry not in _installed_filters
        and (entry[1] or getattr(entry[2], "__module__", "") != "builtins")
    ]
    warnings.resetwarnings()
    warnings.filters.extend([*imported_filters, *filters])  # type: ignore[attr-defined]
    _installed_filters[:] = filters


def _get_name(category: type) -> str:
    return f"{category.__module__}:{category.__qualname__}"


def _describe_category(category: Any) -> Any:
    """Unpickling the category of numpy's own filter would import numpy in every trial."""
    if isinstance(category, tuple):
        return tuple(map(_describe_category, category))
    module = sys.modules.get(getattr(category, "__module__", ""))
    is_library = type(category) is _UnloadedCategory or is_library_path(get_module_file(module) or "")
    return _get_name(category) if is_library and isinstance(category, type) else category


def _resolve_category(description: Any) -> Any:
    if isinstance(description, tuple):
        return tuple(map(_resolve_category, description))
    if not isinstance(description, str):
        return description
    module_name, _, qualname = description.partition(":")
    return find_attribute(module_name, qualname) or _create_unloaded_category(module_name, qualname)


@cache
def _create_unloaded_category(module_name: str, qualname: str) -> type:
    return _UnloadedCategory(qualname, (Warning,), {"__module__": module_name})
