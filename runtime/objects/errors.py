"""Sends an exception to the caller with its type, message and traceback, even if it can't be pickled."""

import builtins
import copyreg
import os
import pickle
import traceback
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, cast

from runtime.exceptions import RayTaskError
from runtime.objects.pickler import Reference
from runtime.objects.serialization import dumps_with_references

_RUNTIME_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_UNLOADABLE = object()


def format_traceback(error: BaseException) -> str:
    """Format `error` without the runtime's frames, unless it has no others."""
    report = traceback.TracebackException.from_exception(error)
    if user_frames := [frame for frame in report.stack if not frame.filename.startswith(_RUNTIME_DIRECTORY)]:
        report.stack[:] = user_frames
    return "".join(report.format())


def wrap_task_error(function_name: str, error: BaseException) -> RayTaskError:
    """Wrap `error`, which the remote function `function_name` raised, for its caller."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    return RayTaskError(function_name, format_traceback(error), cause)


def rebuild_error(
    function_name: str, traceback_str: str, _references: list[Reference], *description: Any
) -> RayTaskError:
    """Unpickle a RayTaskError. Stored `error.pkl` files name this function."""
    cause = _rebuild_cause(*description)
    error = RayTaskError(function_name, traceback_str, cause)
    # A SystemExit or KeyboardInterrupt in a task must not terminate its caller.
    if isinstance(cause, Exception):
        with suppress(Exception):  # The class is final, or its __new__ takes other arguments.
            combined_type = _make_combined_type(cast(Any, type(cause)))
            combined: RayTaskError = type(cause).__new__(combined_type, *cause.args)
            _set_attributes(combined, {"args": cause.args, **_get_attributes(cause), **vars(error)})
            return combined
    return error


def _reduce_error(error: RayTaskError) -> tuple[Any, ...]:
    """Each part of the cause is pickled separately, so that one unpicklable part loses no other."""
    cause, cause_type = error.cause, type(error.cause)
    builtin_name = next(
        base.__name__ for base in cause_type.__mro__ if getattr(builtins, base.__name__, None) is base
    )
    references: list[Reference] = []  # Outside the parts, where the enclosing pickler counts them.

    def dump_part(value: Any) -> bytes:
        try:
            pickled, part_references = dumps_with_references(value, "The exception")
        except TypeError:
            return b""
        references.extend(part_references)
        return pickled

    attributes = {name: dump_part(value) for name, value in _get_attributes(cause).items()}
    parts = dump_part(cause), dump_part(cause_type), dump_part(cause.args), attributes
    description = cause_type.__name__, builtin_name, _get_message(cause), *parts
    return rebuild_error, (error.function_name, error.traceback_str, references, *description)


def _rebuild_cause(
    type_name: str,
    builtin_name: str,
    message: str,
    pickled_cause: bytes,
    pickled_type: bytes,
    pickled_args: bytes,
    pickled_attributes: dict[str, bytes],
) -> BaseException:
    cause = _load_part(pickled_cause)
    if isinstance(cause, BaseException) and _get_message(cause) == message:
        return cause
    # Unpickling calls __init__ with `args`, which fails or alters the message if it has other parameters.
    attributes = {
        name: value
        for name, pickled in pickled_attributes.items()
        if (value := _load_part(pickled)) is not _UNLOADABLE
    }
    args = _load_part(pickled_args)
    attributes["args"] = (message,) if args is _UNLOADABLE else args
    builtin_type = getattr(builtins, builtin_name)
    with suppress(Exception):
        uninitialized: BaseException = builtin_type.__new__(_load_part(pickled_type), *attributes["args"])
        _set_attributes(uninitialized, attributes)
        str(uninitialized)
        return uninitialized
    base = Exception if "Group" in builtin_name else builtin_type
    substitute: BaseException = base.__new__(type(type_name, (base,), {"__str__": lambda _: message}))
    _set_attributes(substitute, attributes)
    return substitute


@lru_cache(maxsize=256)
def _make_combined_type(cause_type: type[Exception]) -> Any:
    members = {"__module__": "runtime.exceptions", "__reduce__": _reduce_error}
    return type(f"RayTaskError({cause_type.__name__})", (RayTaskError, cause_type), members)


def _get_attributes(error: BaseException) -> dict[str, Any]:
    """The result includes attributes outside `__dict__`, such as the errno of an OSError."""
    slots = [
        name
        for base in type(error).__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    ]
    return {name: value for name in slots if (value := getattr(error, name, None)) is not None} | vars(error)


def _set_attributes(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        with suppress(AttributeError, TypeError):
            object.__setattr__(error, name, value)


def _get_message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return f"<{type(error).__name__} whose str() fails>"


def _load_part(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception:
        return _UNLOADABLE


copyreg.pickle(RayTaskError, _reduce_error)
