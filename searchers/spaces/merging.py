"""Merges a partial config, such as one of `points_to_evaluate`, into a search space."""

from collections.abc import Iterator, Mapping
from typing import Any

from searchers.spaces.values import Path, flatten, format_path, is_dict, is_section, rebuild_container


def merge(base: Any, overrides: Any) -> Any:
    """Return `base` updated recursively with `overrides`. A flat key `a/b` addresses `base["a"]["b"]`."""
    if not is_section(overrides):
        return overrides
    if isinstance(base, list | tuple):
        if not overrides or any(_find_key(base, key) is None for key in overrides):
            return overrides
        return rebuild_container(base, merge(dict(enumerate(base)), overrides))
    if not is_section(base):
        return overrides
    merged = dict(base)
    for key, value in overrides.items():
        key, value = _expand_flat_key(base, key, value)
        merged[key] = merge(merged[key], value) if key in merged else value
    return rebuild_container(base, merged)


def normalize_points(points: Any) -> list[dict[Any, Any]]:
    """Return the argument `points_to_evaluate` as a list of dicts."""
    if points is None:
        return []
    if not isinstance(points, list | tuple) or not all(isinstance(point, Mapping) for point in points):
        raise TypeError(
            f'points_to_evaluate must be a list of dicts, such as [{{"lr": 0.01}}], got {points!r}.'
        )
    return [dict(point) for point in points]


def merge_point(space: dict[Any, Any], point: dict[Any, Any]) -> dict[Any, Any]:
    """Return `space` with the values of `point`. Raise ValueError if `point` has a key that `space` lacks."""
    merged: dict[Any, Any] = merge(space, point)
    for path in _iterate_added_paths(space, merged, ()):
        raise ValueError(
            f"points_to_evaluate sets {format_path(path)!r}, which is not in the search space. "
            f"Its keys are {list(flatten(space))}."
        )
    return merged


def _find_key(base: Any, flat_key: Any) -> Any:
    """Return the key or index of `base` that the first component of `flat_key` names, or None."""
    first_component = str(flat_key).partition("/")[0]
    keys = base if is_dict(base) else range(len(base))
    return next((key for key in keys if str(key) == first_component), None)


def _expand_flat_key(base: dict[Any, Any], key: Any, value: Any) -> tuple[Any, Any]:
    if key in base or not isinstance(key, str) or (base_key := _find_key(base, key)) is None:
        return key, value
    remainder = key.partition("/")[2]
    if not remainder:
        return base_key, value
    is_container = is_section(base[base_key]) or isinstance(base[base_key], list | tuple)
    return (base_key, {remainder: value}) if is_container else (key, value)


def _iterate_added_paths(base: Any, merged: Any, path: Path) -> Iterator[Path]:
    if is_section(base) and is_section(merged):
        for key, value in merged.items():
            yield from _iterate_added_paths(base[key], value, (*path, key)) if key in base else [(*path, key)]
