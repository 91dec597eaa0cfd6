"""Classifies and compares the values in a search space, and converts between nested and flat configs."""

import builtins
import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeIs

type Path = tuple[Any, ...]

SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
_DICT_TYPES = (dict, getattr(builtins, "frozendict", dict))  # frozendict is new in Python 3.15.


def is_dict(value: Any) -> TypeIs[dict[Any, Any]]:
    """Return whether `value` is a dict or a frozendict."""
    return isinstance(value, _DICT_TYPES)


def is_grid(value: Any) -> bool:
    """Return whether `value` has the form that `grid_search` returns."""
    return isinstance(value, Mapping) and "grid_search" in value


def is_section(value: Any) -> bool:
    """Return whether `value` is a dict of parameters, as opposed to one parameter's value or grid."""
    return is_dict(value) and "grid_search" not in value


def rebuild_container(original: Any, items: dict[Any, Any]) -> Any:
    """Return a container of `original`'s type that holds `items`, which are keyed by key or index."""
    container_type = type(original)
    if container_type is dict:
        return items
    if isinstance(original, dict):
        container = copy.copy(original)  # A subclass, such as defaultdict, may have its own constructor.
        for key, value in items.items():
            container[key] = value
        return container
    if is_dict(original):
        return container_type(items)
    return getattr(container_type, "_make", container_type)(items.values())


def to_sequence(values: Any) -> Any:
    """Return an iterable as a sequence. Invalid input is returned unchanged, for the parser to refuse by key."""
    if isinstance(values, set | frozenset):
        # A set's order differs between processes, which would break seeds and restores.
        with contextlib.suppress(TypeError):
            return sorted(values)
        return sorted(values, key=repr)
    if isinstance(values, list | tuple | range | str | bytes) or not isinstance(values, Iterable):
        return values
    return values if is_grid(values) else list(values)


def are_equal(left: Any, right: Any) -> bool:
    """Return `left == right`, with arrays compared element by element and NaN equal to NaN."""
    if left is right:
        return True
    if hasattr(left, "tolist") and hasattr(right, "tolist"):
        return are_equal(left.tolist(), right.tolist())
    try:
        return bool(left == right or (left != left and right != right))
    except ValueError, RuntimeError:  # Comparing an array with another type gives no truth value.
        return False


def format_path(path: Path) -> str:
    """Return the flat key of `path`, such as `net/depth`."""
    return "/".join(map(str, path))


def get_value_at(config: Any, path: Path) -> Any:
    """Return the value at `path` in `config`."""
    for key in path:
        config = config[key]
    return config


def flatten(config: Any) -> dict[str, Any]:
    """Return the values of `config` by flat key. Lists, grids and empty dicts are values."""
    return {format_path(path): value for path, value in _iterate_leaves(config, ())}


def unflatten(flat_config: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a nested config from one with flat keys."""
    config: dict[Any, Any] = {}
    for key, value in flat_config.items():
        section = config
        *parent_keys, leaf_key = key.split("/") if isinstance(key, str) else [key]
        for parent_key in parent_keys:
            section = section.setdefault(parent_key, {})
            if not isinstance(section, dict):
                raise ValueError(f"{key!r} is nested under {parent_key!r}, which has a value. Rename one.")
        section[leaf_key] = value
    return config


def _iterate_leaves(config: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if is_section(config) and (config or not path):
        for key, value in config.items():
            yield from _iterate_leaves(value, (*path, key))
    else:
        yield path, config
