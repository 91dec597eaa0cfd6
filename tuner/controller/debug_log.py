"""Formats a fit's events and decisions for the log that NESTUNE_LOG=debug enables."""

from enum import Enum

from msgspec import Struct

from searchers.policy import TrialSnapshot
from tuner.core.trial import Trial

# They are large, or may hold secrets. The journal has those that matter.
_OMITTED_FIELDS = frozenset(
    {
        "time",
        "snapshot",
        "config",
        "pickled",
        "metrics",
        "varied",
        "tag",
        "traceback",
        "space",
        "inputs",
        "code",
    }
)
_MAX_TEXT_LENGTH = 200


def format_log_entry(value: object) -> str:
    """Return an event, instruction or action as one short line."""
    match value:
        case Trial() | TrialSnapshot():
            return value.trial_id
        case Struct():
            fields = (
                (name, getattr(value, name))
                for name in value.__struct_fields__
                if name not in _OMITTED_FIELDS
            )
            texts = (f"{name}={format_log_entry(field)}" for name, field in fields if field is not None)
            return f"{type(value).__name__}({', '.join(texts)})"
        case list():
            return f"[{', '.join(map(format_log_entry, value))}]"[: 5 * _MAX_TEXT_LENGTH]
        case Enum():
            return value.name
        case _:
            return repr(value)[:_MAX_TEXT_LENGTH]
