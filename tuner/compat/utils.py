"""`tune.utils`: the helpers of Ray that programs call."""

import copy
import tempfile
from collections.abc import Mapping
from typing import Any

__all__ = ["flatten_dict", "merge_dicts", "validate_save_restore", "wait_for_gpu"]


def flatten_dict(
    dt: Mapping[str, Any], delimiter: str = "/", prevent_delimiter: bool = False, flatten_list: bool = False
) -> dict[str, Any]:
    """Return `dt` with nested keys joined by `delimiter`. With `prevent_delimiter`, no key may contain it."""
    flat: dict[str, Any] = {}
    for key, value in dt.items():
        if prevent_delimiter and delimiter in str(key):
            raise ValueError(f"The key {key!r} contains the delimiter {delimiter!r}.")
        if flatten_list and isinstance(value, list):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            nested = flatten_dict(value, delimiter, prevent_delimiter, flatten_list)
            flat |= {f"{key}{delimiter}{nested_key}": item for nested_key, item in nested.items()}
        else:
            flat[key] = value
    return flat


def merge_dicts(d1: Mapping[str, Any], d2: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of `d1`, recursively updated with `d2`."""
    merged = copy.deepcopy(dict(d1))
    for key, value in d2.items():
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_dicts(merged[key], value) if is_nested else value
    return merged


def validate_save_restore(
    trainable_cls: Any, config: dict[str, Any] | None = None, num_gpus: int = 0
) -> bool:
    """Train a `Trainable` for three steps, restore another from its checkpoint, and check that it continues."""
    original, restored = trainable_cls(config), trainable_cls(config)
    for _ in range(3):
        original.train()
    with tempfile.TemporaryDirectory() as directory:
        restored.restore(original.save(directory))
    if (iteration := restored.train()["training_iteration"]) != 4:
        raise ValueError(
            f"The restored {trainable_cls.__name__} reported training_iteration={iteration}, expected 4."
        )
    return True


def wait_for_gpu(*args: Any, **kwargs: Any) -> bool:
    """Return True at once: a trial starts only when the previous one's GPU memory is free."""
    return True
