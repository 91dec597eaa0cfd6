"""The JSON form of a config, which anyone can read without the user's code."""

from collections.abc import Mapping
from typing import Any, Protocol

from tuner.core.metrics import SCALAR_TYPES, to_plain_data

MAX_CONFIG_ITEMS = 1000  # A longer list or dict in a config is data, and is only described.
MAX_CONFIG_DEPTH = 50  # Deeper levels are only described, so that the journal's reader accepts the record.
_MAX_INTEGER_BITS = 4096  # Python refuses to convert much longer integers to or from decimal text.


class ConfigEncoder(Protocol):
    """Converts configs to and from the fields of `Added` and `Cloned` records."""

    def encode_fields(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the values of `config`, `pickled`, `labels` and `timestamps`."""

    def decode(self, described: dict[str, Any], pickled: str | None) -> dict[str, Any]:
        """Return the config with its real objects."""


def describe_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON form of `config`. Objects become text."""
    if _is_flat_json(config):
        return dict(config)
    return {str(key): _describe_value(value, (id(config),)) for key, value in config.items()}


def _is_flat_json(config: Mapping[str, Any]) -> bool:
    """Return whether `config` is the usual one, with text keys and only scalars."""
    for key, value in config.items():
        if type(key) is not str or type(value) not in SCALAR_TYPES:
            return False
        if type(value) is int and value.bit_length() > _MAX_INTEGER_BITS:
            return False
    return True


def _describe_value(value: Any, ancestor_ids: tuple[int, ...]) -> Any:
    if type(value) in SCALAR_TYPES:
        return value if is_json(value) else hex(value)
    if not isinstance(value, Mapping | list | tuple) or len(value) > MAX_CONFIG_ITEMS:
        return to_plain_data(value, MAX_CONFIG_ITEMS)
    if len(ancestor_ids) > MAX_CONFIG_DEPTH or id(value) in ancestor_ids:
        return f"{type(value).__name__} of {len(value)}"
    ancestor_ids += (id(value),)
    if isinstance(value, Mapping):
        return {str(key): _describe_value(item, ancestor_ids) for key, item in value.items()}
    return [_describe_value(item, ancestor_ids) for item in value]


def is_json(value: Any, depth: int = 0) -> bool:
    """Return whether `describe_config` keeps `value` exactly."""
    value_type = type(value)
    if value_type is dict or value_type is list:
        if len(value) > MAX_CONFIG_ITEMS or depth > MAX_CONFIG_DEPTH:
            return False
        if value_type is dict:
            return _is_flat_json(value) or all(
                type(key) is str and is_json(item, depth + 1) for key, item in value.items()
            )
        return all(is_json(item, depth + 1) for item in value)
    return value.bit_length() <= _MAX_INTEGER_BITS if value_type is int else value_type in SCALAR_TYPES
