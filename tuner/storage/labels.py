"""Short, distinct labels for the objects in configs, which tables and plots cannot show themselves."""

import functools
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tuner.core.configs import MAX_CONFIG_ITEMS
from tuner.core.metrics import to_plain_data
from tuner.storage.fingerprints import get_captured_values, get_lambda_source, is_array

_MAX_LABEL_LENGTH = 60
_MAX_LABEL_SETTINGS = 3


def make_labels(values: Sequence[Any], get_fingerprint: Callable[[Any], str]) -> list[str]:
    """Label the alternative values of one parameter. Namesakes show the settings in which they differ."""
    labels = list(map(_get_name, values))
    indexes_by_name = defaultdict(list)
    for index, name in enumerate(labels):
        indexes_by_name[name, isinstance(values[index], type)].append(index)
    for (name, _), indexes in indexes_by_name.items():
        if len(indexes) == 1:
            continue
        settings = [_get_settings(values[index]) for index in indexes]
        keys = dict.fromkeys(key for entries in settings for key in entries)
        keys_that_differ = [key for key in keys if len({entries.get(key) for entries in settings}) > 1]
        for index, entries in zip(indexes, settings, strict=True):
            labels[index] = _format_call(name, entries, keys_that_differ[:_MAX_LABEL_SETTINGS])
    label_counts = Counter(labels)
    return [
        label if label_counts[label] == 1 else f"{label} #{get_fingerprint(value)[:6]}"
        for label, value in zip(labels, values, strict=True)
    ]


def make_standalone_label(value: Any, get_fingerprint: Callable[[Any], str]) -> str:
    """Label a value whose alternatives are unknown, such as one that `sample_from` returned."""
    name, settings = _get_name(value), _get_settings(value)
    if name != type(value).__name__ and not settings and not is_array(value):
        return name
    if 0 < len(settings) <= _MAX_LABEL_SETTINGS:
        return _format_call(name, settings, list(settings))
    return f"{name} #{get_fingerprint(value)[:6]}"


def has_descriptive_name(value: Any) -> bool:
    """Return whether `value` is known by its name or short text, unlike a data set or a model."""
    return (
        not is_array(value)
        and _get_name(value) != type(value).__name__
        and not isinstance(value, list | dict)
    )


def _format_call(name: str, settings: dict[str, str], keys: Sequence[str]) -> str:
    arguments = ", ".join(f"{key}={settings[key]}" for key in keys if key in settings)
    return f"{name}({arguments})" if arguments else name


def _get_name(value: Any) -> str:
    if isinstance(value, functools.partial):
        return _get_name(value.func)
    if source := get_lambda_source(value):
        return f"lambda: {source}"[:_MAX_LABEL_LENGTH]
    if is_array(value) and value.ndim:
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
    text = str(to_plain_data(value, MAX_CONFIG_ITEMS))
    if hasattr(value, "__qualname__") or hasattr(value, "__fspath__") or _has_own_label(text):
        return text
    return type(value).__name__


def _has_own_label(text: str) -> bool:
    return len(text) <= _MAX_LABEL_LENGTH and "\n" not in text and not text.startswith("<")


def _get_settings(value: Any) -> dict[str, str]:
    """Return the short text of each public attribute, constructor argument or captured value."""
    if isinstance(value, functools.partial):
        settings = {str(index): argument for index, argument in enumerate(value.args)} | value.keywords
    elif isinstance(value, types.FunctionType):
        settings = get_captured_values(value) if "<" in value.__code__.co_qualname else {}
    elif isinstance(value, type) or is_array(value) or _get_name(value) != type(value).__name__:
        settings = {}
    elif type(value).__module__.startswith("keras") and hasattr(value, "get_config"):
        settings = {key: item for key, item in value.get_config().items() if key != "name"}
    else:
        settings = getattr(value, "__dict__", {})
    texts = {
        key: f"{item:.6g}" if isinstance(item, float) else str(to_plain_data(item, 10))
        for key, item in settings.items()
        if not key.startswith("_") and not is_array(item)
    }
    return {key: text for key, text in texts.items() if _has_own_label(text)}
