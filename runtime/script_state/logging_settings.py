"""Reads and writes the configuration of `logging` as plain data, which can be compared and pickled."""

import fcntl
import logging
import os
import sys
import threading
import warnings
from contextlib import suppress
from itertools import filterfalse
from typing import Any, NamedTuple

from runtime.script_state.import_record import TOOL_PACKAGES
from runtime.script_state.libraries import get_module_file, is_library_path
from runtime.script_state.placeholders import Placeholder

_PROCESS_ATTRIBUTES = frozenset(["lock", "stream", "formatter", "_builtin_open", "_closed"])


class _Instance(NamedTuple):
    cls: type
    attributes: dict[str, Any]


class _Handler(NamedTuple):
    instance: _Instance
    formatter: _Instance | None
    stream: str | None  # "stdout", "stderr", or the path of a file. None if the handler has no stream.


class _Logger(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    filters: list[Any]
    handlers: list[_Handler]


_DEFAULT_LOGGER = _Logger(logging.NOTSET, True, False, [], [])


def read_loggers() -> dict[str, dict[str, Any]]:
    """Return the configuration of each logger, grouped by the library that owns it.

    The group "logging" has the root logger, the user's loggers and the options of the module.
    """
    groups: dict[str, dict[str, Any]] = {"logging": {"": _describe_logger(logging.root), **_read_options()}}
    for name, logger in sorted(logging.root.manager.loggerDict.items()):
        package = name.partition(".")[0]
        # Each process configures the debug log by itself.
        if isinstance(logger, logging.Logger) and package != "nestune":
            if package == "__main__" or not _is_library(package):
                groups["logging"][name] = _describe_logger(logger)
            elif (description := _describe_logger(logger)) != _DEFAULT_LOGGER:
                groups.setdefault(package, {})[name] = description
    return groups


def read_logger(name: str) -> Any:
    """Return one value of a group that `read_loggers` returns."""
    return _read_options()[name] if name.startswith(":") else _describe_logger(logging.getLogger(name))


def write_logger(name: str, value: Any) -> None:
    """Apply one value of a group that `read_loggers` returned, here or in another process."""
    match name:
        case ":disable":
            logging.disable(value)
        case ":level_names":
            for level_name, level in value.items():
                if level_name not in logging.getLevelNamesMapping():
                    logging.addLevelName(level, level_name)
        case ":record_factory":
            logging.setLogRecordFactory(value)
        case ":capture_warnings":
            logging.captureWarnings(value)
        case _:
            _configure_logger(logging.getLogger(name), value)


def _read_options() -> dict[str, Any]:
    return {
        ":disable": logging.root.manager.disable,
        ":level_names": logging.getLevelNamesMapping(),
        ":record_factory": logging.getLogRecordFactory(),
        ":capture_warnings": getattr(warnings.showwarning, "__module__", None) == "logging",
    }


def _is_library(package: str) -> bool:
    return is_library_path(get_module_file(sys.modules.get(package)) or "")


def _is_transferred(handler: logging.Handler, logger: logging.Logger) -> bool:
    """A library installs its own handlers in each process that imports it. pytest's capture only their process."""
    packages = {type(part).__module__.partition(".")[0] for part in (handler, handler.formatter)}
    return "_pytest" not in packages and not any(
        _is_installed_by(package, handler, logger) for package in packages if package != "__main__"
    )


def _is_installed_by(package: str, handler: logging.Handler, logger: logging.Logger) -> bool:
    """MLflow also puts its logger's handler on those of other libraries."""
    own_logger = logging.root.manager.loggerDict.get(package)
    is_shared = logger is not logging.root and handler in getattr(own_logger, "handlers", ())
    return (is_shared or package == logger.name.partition(".")[0]) and _is_library(package)


def _is_tool_filter(log_filter: object) -> bool:
    """A tool installs its filters wherever it is imported. Loading one would import it in every worker."""
    return type(log_filter).__module__.partition(".")[0] in TOOL_PACKAGES


def _describe_logger(logger: logging.Logger) -> _Logger:
    handlers = [_describe_handler(handler) for handler in logger.handlers if _is_transferred(handler, logger)]
    filters = list(filterfalse(_is_tool_filter, logger.filters))
    return _Logger(logger.level, logger.propagate, logger.disabled, filters, handlers)


def _describe_handler(handler: logging.Handler) -> _Handler:
    attributes = {name: value for name, value in vars(handler).items() if name not in _PROCESS_ATTRIBUTES}
    stream = None
    if isinstance(handler, logging.FileHandler):
        stream, attributes["mode"] = handler.baseFilename, "a"  # Mode "w" would truncate the script's log.
    elif "stream" in vars(handler):
        file = vars(handler)["stream"]
        path = getattr(file, "name", None)
        if file is sys.stdout or file is sys.__stdout__:
            stream = "stdout"
        else:
            stream = os.path.abspath(path) if isinstance(path, str) and os.path.isfile(path) else "stderr"
    if stream and os.path.isabs(stream) and (file := vars(handler).get("stream")):
        # Without O_APPEND, this process would write its next records over those of its tasks.
        with suppress(OSError, ValueError):
            fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)
    formatter = None
    if handler.formatter:
        formatter = _Instance(type(handler.formatter), vars(handler.formatter).copy())
        if style := formatter.attributes.get("_style"):
            formatter.attributes["_style"] = _Instance(type(style), vars(style))
    return _Handler(_Instance(type(handler), attributes), formatter, stream)


def _configure_logger(logger: logging.Logger, description: _Logger) -> None:
    if logger.level != description.level:
        logger.setLevel(description.level)
    logger.propagate, logger.disabled = description.propagate, description.disabled
    logger.filters = [
        *filter(_is_tool_filter, logger.filters),
        *(log_filter for log_filter in description.filters if type(log_filter) is not Placeholder),
    ]
    existing = [handler for handler in logger.handlers if _is_transferred(handler, logger)]
    logger.handlers = [handler for handler in logger.handlers if handler not in existing] + [
        _get_handler(handler, existing) for handler in description.handlers
    ]


def _get_handler(description: _Handler, existing: list[logging.Handler]) -> logging.Handler:
    """Return a handler that fits `description`: one of `existing` if possible, and otherwise a new one."""
    cls, attributes = description.instance
    stream = description.stream
    is_complete = Placeholder not in map(type, attributes.values())
    for candidate in existing:
        if _describe_handler(candidate) == description if is_complete else type(candidate) is cls:
            return candidate
    handler: Any
    if not is_complete or (stream and os.path.isabs(stream) and not os.path.isdir(os.path.dirname(stream))):
        # Its destination belongs to the script's process or machine. The worker's stderr reaches the script.
        handler = logging.StreamHandler()
        handler.setLevel(attributes["level"])
    else:
        handler = _create_instance(description.instance)
        vars(handler).update(lock=threading.RLock(), formatter=None, _closed=False)
        if isinstance(handler, logging.FileHandler):
            vars(handler).update(stream=None, _builtin_open=open)  # It opens the file at the first record.
        elif stream:
            is_path = os.path.isabs(stream)
            handler.stream = open(stream, "a") if is_path else getattr(sys, stream)  # noqa: SIM115
    if description.formatter:
        handler.formatter = _create_instance(description.formatter)
    return handler  # type: ignore[no-any-return]


def _create_instance(description: _Instance) -> Any:
    instance: Any = object.__new__(description.cls)
    for name, value in description.attributes.items():
        vars(instance)[name] = _create_instance(value) if type(value) is _Instance else value
    return instance
