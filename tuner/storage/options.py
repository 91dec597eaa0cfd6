"""`tuner.pkl`: the options that `Tuner.restore` needs. Built-in objects are stored as calls of public names."""

import annotationlib
import contextlib
import dataclasses
import functools
import importlib
import inspect
import operator
import pickle
import pkgutil
from typing import Any

import runtime
from tuner.core.records import FORMAT_VERSION
from tuner.errors import TuneError
from tuner.storage.directories import OPTIONS_FILE
from tuner.storage.files import open_inside, replace_file
from tuner.storage.format1.options import Format1Unpickler
from tuner.storage.journal import JournalReader, get_format1_python_version
from tuner.storage.pickles import PYTHON_VERSION, OptionUnpickler

_PUBLIC_MODULES = ("searchers", "tuner.schedulers", "tuner.stopper", "tuner.logger", "tuner")
_SECRET_PARAMETERS = ("api_key", "tracking_token")
_FILE_PERMISSIONS = 0o600  # A storage or tracking URL may hold a password.


class _PublicName:
    """Unpickles as the object with this import path."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self) -> None:
        """Never called. `functools.partial` accepts only callables."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


class _PublicCall:
    """Unpickles as the result of calling a public class."""

    def __init__(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self._call = functools.partial(_PublicName(name), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (self._call,)


def pack_options(**options: Any) -> bytes:
    """Pickle each option separately, so that one that cannot be pickled or loaded blocks no other."""
    pickles = {}
    for name, value in options.items():
        with contextlib.suppress(TypeError):
            pickles[name] = runtime.dumps(value if name == "param_space" else _to_public_call(value))
    return pickle.dumps({"format": FORMAT_VERSION, "python": PYTHON_VERSION, "options": pickles})


def write_options(directory: str, packed_options: bytes) -> None:
    """Write the result of `pack_options`, readable by its owner only."""
    replace_file(f"{directory}/{OPTIONS_FILE}", packed_options, _FILE_PERMISSIONS)
    runtime.files.push(f"{directory}/{OPTIONS_FILE}")


def read_option(directory: str, name: str) -> Any:
    """Load "param_space", "tune_config" or "run_config". Raises TuneError with the cause and the remedy."""
    try:
        with open_inside(directory, f"{directory}/{OPTIONS_FILE}") as file:
            content = pickle.load(file)
        if "format" in content:
            unpickler_class, writer_version, pickles = OptionUnpickler, content["python"], content["options"]
        else:
            unpickler_class, pickles = Format1Unpickler, content
            writer_version = get_format1_python_version(JournalReader(directory))
        if name not in pickles:
            raise pickle.UnpicklingError("it could not be pickled")
        return unpickler_class(pickles[name], writer_version).load()
    except Exception as error:
        raise TuneError(
            f"Cannot restore the {name} of {directory}: {error}. Pass {name}= to restore(), "
            "or run the original script again with RunConfig(name=..., resume=True)."
        ) from error


def _to_public_call(value: Any) -> Any:
    """Replace the built-in objects in `value`, whose pickles would hold private names, by constructor calls."""
    value_type: Any = type(value)
    if value_type in (list, tuple):
        return value_type(map(_to_public_call, value))
    if value_type.__module__.partition(".")[0] not in ("tuner", "searchers"):
        return value
    try:
        args, kwargs = get_constructor_arguments(value)
    except AttributeError, TypeError:
        return value
    kwargs = {name: _to_public_call(argument) for name, argument in kwargs.items()}
    return _PublicCall(_find_public_name(value_type), _to_public_call(args), kwargs)


def get_constructor_arguments(instance: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a built-in object's arguments other than defaults. Raises AttributeError if it does not keep them.

    They are its `constructor_arguments`, or else its attributes of the same names.
    """
    attributes = vars(instance)
    if attributes and instance.__class__.__init__ is object.__init__:
        raise AttributeError("the attributes were set by the user")
    if "constructor_arguments" in attributes:
        return (), attributes["constructor_arguments"]
    args, kwargs = (), {}
    for parameter in _get_parameters(instance.__class__):
        # A fit sets `metric` and `mode`, so the given ones have attributes of their own.
        names = (f"given_{parameter.name}", f"configured_{parameter.name}")
        value = getattr(instance, next((name for name in names if hasattr(instance, name)), parameter.name))
        if parameter.kind is parameter.VAR_POSITIONAL:
            args = tuple(value)
        elif type(value) is not type(parameter.default) or value != parameter.default:
            kwargs[parameter.name] = value
    return args, kwargs | attributes.get("init_options", {})  # What a logger passes on to its tracker.


@functools.cache
def _get_parameters(instance_type: type) -> list[inspect.Parameter]:
    """Return the constructor's parameters. `**options` stands for those of the base class."""
    parameters: list[inspect.Parameter] = []
    for base in instance_type.__mro__[:-1]:
        if constructor := vars(base).get("__init__"):
            signature = inspect.signature(constructor, annotation_format=annotationlib.Format.STRING)
            parameters += list(signature.parameters.values())[1:]
            if not parameters or parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
                break
            parameters.pop()
    return [parameter for parameter in parameters if parameter.name not in _SECRET_PARAMETERS]


@functools.cache
def _find_public_name(public_class: type) -> str:
    name = public_class.__name__
    candidates = ("tuner",) if dataclasses.is_dataclass(public_class) else _PUBLIC_MODULES
    for module_name in candidates:
        module = importlib.import_module(module_name)
        if name in module.__all__ and getattr(module, name) is public_class:
            return f"{module_name}:{name}"
    return f"{public_class.__module__}:{name}"
