"""`NESTUNE_LOG=debug`: every process of a run appends its events and decisions to one file."""

import os
import sys
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    import logging

_LEVEL_VARIABLE = "NESTUNE_LOG"
_FILE_VARIABLE = "NESTUNE_LOG_FILE"
_LEVELS = ("debug", "info", "warning", "error")
_MAX_ITEMS = 8
_MAX_TEXT_LENGTH = 300
_SECRET_FIELDS = frozenset(["env_vars", "variables", "environment", "changes", "context"])


def is_logging_enabled() -> bool:
    """Return whether NESTUNE_LOG is set, without importing `logging`."""
    return bool(os.environ.get(_LEVEL_VARIABLE))


def get_logger(name: str) -> logging.Logger:
    """Return the logger `nestune.<name>`, which writes to the debug log if NESTUNE_LOG is set.

    The file is NESTUNE_LOG_FILE, by default `nestune.log` in the driver's working directory.
    """
    return _configure_root_logger().getChild(name)


@cache
def _configure_root_logger() -> logging.Logger:
    import logging

    logger = logging.getLogger("nestune")
    level = os.environ.get(_LEVEL_VARIABLE, "").lower()
    if level and level not in _LEVELS:
        raise ValueError(f"{_LEVEL_VARIABLE} must be one of {', '.join(_LEVELS)}, got {level!r}.")
    # An explicit level, or a script that logs at DEBUG would also print every event.
    logger.setLevel(level.upper() or logger.level or logging.WARNING)
    if level:
        is_inherited = _FILE_VARIABLE in os.environ
        # Absolute, since the node and the trials change their working directory.
        path = os.environ[_FILE_VARIABLE] = os.path.abspath(os.environ.get(_FILE_VARIABLE) or "nestune.log")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(name)s: %(message)s"))
        logger.handlers, logger.propagate = [handler], False
        if not is_inherited and sys.stderr:
            print(f"nestune: Logging to {path}.", file=sys.stderr)
    return logger


def format_for_log(value: object) -> str:
    """Return a short repr of an event, without pickles, environment variables or long lists."""
    match value:
        case Struct():
            fields = (
                f"{name}={'...' if name in _SECRET_FIELDS else format_for_log(field)}"
                for name in value.__struct_fields__
                if (field := getattr(value, name)) not in (None, (), "", b"")
            )
            return f"{type(value).__name__}({', '.join(fields)})"
        case bytes():
            return f"<{len(value)} bytes>"
        case Enum():
            return value.name
        case list() | tuple():
            omitted = f", and {len(value) - _MAX_ITEMS} more" if len(value) > _MAX_ITEMS else ""
            return f"[{', '.join(map(format_for_log, value[:_MAX_ITEMS]))}{omitted}]"
    return f"{value!r:.{_MAX_TEXT_LENGTH}}"
