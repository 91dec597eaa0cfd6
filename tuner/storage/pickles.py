"""Stored pickles, loaded without ever creating a code object from another Python's bytecode.

Functions and classes of a script are pickled by value, and bytecode that another minor version of Python
wrote crashes the interpreter. A stored pickle therefore ends with its writer's version, after the STOP
opcode, where `pickle.load` ignores it. Format 1 has no such trailer: its version is in the journal.
"""

import copy
import functools
import io
import os
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import runtime
from tuner.errors import TuneError

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
VERSION_TRAILER = f"\npython={PYTHON_VERSION}".encode()

_TRAILER_PATTERN = re.compile(rb"\npython=(\d+\.\d+)\Z")
_CLOUDPICKLE_MODULES = ("cloudpickle.cloudpickle", "cloudpickle.cloudpickle_fast")
_DEFINITIONS_MODULE = "runtime.objects.definitions"
_FORMAT1_SCRIPT_MODULE = "runtime.objects.script"  # It no longer exists, but format 1 refers to it.
_FORMAT1_SCRIPT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_arrive": lambda set_state, definition, state: set_state(definition, state),
    "_cache": lambda function, parameters: functools.lru_cache(**parameters)(function),
}
_CODE_CONSTRUCTORS = {("marshal", "loads"), ("types", "CodeType"), ("dill._dill", "_create_code")}
_BYTECODE_PATTERN = re.compile(rb"\x8c\x08CodeType|\x8c\x07marshal|\x8c\x0c_create_code")


class ForeignBytecodeError(pickle.UnpicklingError):
    """A pickle needs code that another version of Python compiled."""

    def __init__(self, writer_version: str, subject: str = "a function or class of the script") -> None:
        super().__init__(
            f"it holds {subject} as bytecode of Python {writer_version}, "
            f"which Python {PYTHON_VERSION} cannot run"
        )


def dump_pickle(value: Any) -> bytes:
    """Pickle `value` for storage. Raises TypeError if it cannot be pickled."""
    return runtime.dumps(value) + VERSION_TRAILER


def get_writer_version(data: bytes) -> str | None:
    """Return the Python version in the trailer of a stored pickle, or None if it has no trailer."""
    match = _TRAILER_PATTERN.search(data[-32:])
    return match[1].decode() if match else None


def to_minor_version(version: str) -> str:
    """Return "3.14" for "3.14.2"."""
    return ".".join(version.split(".")[:2])


def contains_bytecode(data: bytes) -> bool:
    """Return whether a pickle that the user's own code loads refers to a constructor of code objects."""
    return _BYTECODE_PATTERN.search(data) is not None


def _guard_builtin_type(get_type: Callable[[str], Any], create_code: Callable[..., Any]) -> Any:
    """Wrap cloudpickle's `_builtin_type`, so that it returns `create_code` instead of `CodeType`."""
    return lambda name: create_code if name == "CodeType" else get_type(name)


class OptionUnpickler(pickle._Unpickler):
    """Refuses foreign bytecode and dead references. It is the Python implementation, whose opcodes can be replaced."""

    def __init__(self, data: bytes, writer_version: str) -> None:
        super().__init__(io.BytesIO(data))
        self._writer_version = writer_version

    def find_class(self, module: str, name: str) -> Any:
        """Return the global `module.name`, unless it would load foreign bytecode or a dead reference."""
        if module == _FORMAT1_SCRIPT_MODULE:
            return _FORMAT1_SCRIPT_FUNCTIONS[name]
        if module.startswith("runtime.api."):  # In another run, its id would name nothing or another object.
            raise pickle.UnpicklingError("it holds an ObjectRef or an actor of the earlier run")
        if self._writer_version != PYTHON_VERSION:
            if (module, name) in _CODE_CONSTRUCTORS:
                self._refuse_code()
            if module in _CLOUDPICKLE_MODULES and name == "_builtin_type":
                return _guard_builtin_type(super().find_class(module, name), self._refuse_code)
        return super().find_class(module, name)

    def _refuse_code(self, *_: Any) -> NoReturn:
        raise ForeignBytecodeError(self._writer_version)


class RebindingUnpickler(pickle.Unpickler):
    """Replaces the script's functions and classes by today's of the same names, if another Python wrote them."""

    def __init__(self, data: bytes, writer_version: str) -> None:
        super().__init__(io.BytesIO(data))
        self._writer_version = writer_version

    def find_class(self, module: str, name: str) -> Any:
        """Return the global `module.name`, or a substitute that rebinds or discards a definition."""
        if module == _FORMAT1_SCRIPT_MODULE:
            return _FORMAT1_SCRIPT_FUNCTIONS[name]
        if self._writer_version == PYTHON_VERSION:
            return super().find_class(module, name)
        if (module, name) in _CODE_CONSTRUCTORS:
            return _discard_arguments
        if module == "dataclasses":  # Only in a class's discarded attributes. Its private names change.
            return _Placeholder
        if module in _CLOUDPICKLE_MODULES or module == _DEFINITIONS_MODULE:
            match name:
                case "_builtin_type":
                    return _guard_builtin_type(super().find_class(module, name), _discard_arguments)
                case "_make_function":
                    return lambda *_: _FunctionReference(self._writer_version)
                case "_function_setstate":
                    return lambda reference, state: reference.bind_name(state[1])
                case "_set_function_state":
                    return lambda reference, state: reference.bind_name(state[0])
                case "make_class":
                    return lambda _, create_class, arguments: create_class(*arguments)
                case "_make_skeleton_class":
                    return lambda *args: self._find_current_class(
                        args[3].get("__module__", "__main__"), args[1]
                    )
                case "_make_skeleton_enum":
                    return lambda *args: self._find_current_class(args[4], args[1])
                case "_class_setstate" | "_set_class_state":
                    return _discard_arguments
        return super().find_class(module, name)

    def _find_current_class(self, module: str, name: str) -> type:
        if isinstance(current_class := _find_definition(module, name), type):
            return current_class
        raise ForeignBytecodeError(self._writer_version, f"the class {name}")


class _FunctionReference:
    """Stands for a function whose bytecode was discarded. It fails only if it is used and has no namesake."""

    def __init__(self, writer_version: str) -> None:
        self._writer_version = writer_version
        self._module_name = self.__name__ = self.__qualname__ = ""

    def bind_name(self, attributes: dict[str, Any]) -> None:
        self._module_name, self.__name__ = attributes["__module__"], attributes["__name__"]
        self.__qualname__ = attributes["__qualname__"]

    def _resolve_function(self) -> Any:
        return _find_definition(self._module_name, self.__qualname__) or self._raise_missing()

    def _raise_missing(self) -> NoReturn:
        error = ForeignBytecodeError(self._writer_version, f"the function {self.__qualname__}")
        raise TuneError(
            f"Cannot use a stored value: {error}. Define the function at the top level of the script, "
            f"or resume on Python {self._writer_version}."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._resolve_function()(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._resolve_function(),)  # copy.copy returns a function unchanged.


class _Placeholder:
    def __init__(self, *_: Any) -> None:
        pass


def _discard_arguments(*_: Any) -> None:
    pass


def _find_definition(module: str, qualified_name: str) -> Any:
    definition: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        definition = getattr(definition, name, None)
    return definition


def load_checkpoint_pickle(path: str) -> Any:
    """Load the dict that a class trainable's `save_checkpoint` returned."""
    with open(path, "rb") as file:
        data = file.read()
    writer_version = get_writer_version(data) or _read_format1_version(path)
    try:
        return RebindingUnpickler(data, writer_version).load()
    except Exception as error:
        if writer_version == PYTHON_VERSION:
            raise
        raise TuneError(
            f"Cannot load {path}, which Python {writer_version} wrote, on Python {PYTHON_VERSION}: {error}. "
            "Define its classes at the top level of the script and run it with RunConfig(resume=True), or "
            f"resume on Python {writer_version}, or start the trial over with restart_errored=True."
        ) from error


def _read_format1_version(checkpoint_file: str) -> str:
    from tuner.storage.journal import JOURNAL_FILE, JournalReader, get_format1_python_version, has_journal

    directory = os.path.normpath(f"{checkpoint_file}/../../..")
    runtime.files.pull(directory, only=JOURNAL_FILE)
    return get_format1_python_version(JournalReader(directory) if has_journal(directory) else ())
