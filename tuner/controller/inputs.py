"""Fingerprints of what a fit's trials depend on, so that a resume never mixes results of different inputs.

An input's key is `<kind>:<name>`. Code is fingerprinted separately, because a change to it is not refused.
"""

import contextlib
import dataclasses
import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tuner.storage.config_codec import ConfigCodec
from tuner.storage.file_fingerprints import CODE_SUFFIXES, DirectoryScan, fingerprint_file, scan_directory
from tuner.storage.fingerprints import (
    Fingerprinter,
    ValueUnavailableError,
    get_captured_values,
    hash_code,
    hash_text,
)
from tuner.storage.labels import has_descriptive_name
from tuner.worker.trainable import BoundTrainable

_MAX_FIELD_COUNT = 100  # Larger dicts and lists are data, and get one fingerprint.
_MAX_FIELD_DEPTH = 3
_MAX_PATH_LENGTH = 1024
_LIBRARY_PREFIXES = ("<frozen", sysconfig.get_path("stdlib"))
_OWN_PACKAGES = ("runtime", "searchers", "tuner")
_LOAD_OPNAMES = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF"})
_KIND_FORMATS = {
    "parameter": "with_parameters({}=...)",
    "partial": "partial({}=...)",
    "variable": "the variable {}, which the trainable reads",
    "space": "{} in param_space",
    "option": "a value of {} in param_space",
    "file": "the content of the file that {} names",
    "directory": "the content of the directory that {} names",
    "setting": "{}",
}

# How a function uses a variable: ("attribute", name), ("item", key), or None for any other use.
type _Use = tuple[str, str] | None


class InputCollector:
    """Walks a trainable: its parameters, and the variables that the user's code reachable from it reads."""

    def __init__(self, fingerprinter: Fingerprinter, launch_directory: str) -> None:
        self.inputs: dict[str, str] = {}
        self.code: dict[str, str] = {}  # By source file, and by `name()` for the script's functions.
        self.function_hashes: list[str] = []
        self.file_paths: dict[str, str] = {}  # By the key of each input of the kind "file".
        self.directory_scans: dict[str, DirectoryScan] = {}  # Likewise, for the kind "directory".
        self._fingerprinter = fingerprinter
        self._launch_directory = launch_directory
        self._visited: dict[int, Any] = {}

    def add_callable(self, value: Any, prefix: str = "") -> None:
        """Record the inputs of a trainable, or of a function or class that it uses."""
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, BoundTrainable):
            self._add_fields("parameter", prefix, value.parameters)
            self.add_callable(value.code, prefix)
        elif isinstance(value, functools.partial):
            self._add_fields("partial", prefix, dict(enumerate(value.args)) | value.keywords)
            self.add_callable(value.func, prefix)
        elif isinstance(value, types.FunctionType):
            self._add_function(value, prefix)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, types.MethodType):
            self.add_value("variable", f"{prefix}self", value.__self__)
            self.add_callable(value.__func__, prefix)
        elif hasattr(type(value), "describe_inputs"):
            self._add_fields("setting", prefix, value.describe_inputs())
        elif "__wrapped__" in (attributes := getattr(value, "__dict__", {})):
            self.add_callable(attributes["__wrapped__"], prefix)
        elif callable(value):
            self._add_fields("variable", f"{prefix}self.", attributes)
            self._add_class(type(value))

    def add_space(self, codec: ConfigCodec) -> None:
        """Record the objects in the search space whose changes its description would not show."""
        for entry in codec.space_objects:
            if not entry.is_option:
                self.add_value("space", entry.key + _get_index_suffix(entry.location, entry.key), entry.value)
            elif not has_descriptive_name(entry.value):
                self._add_fingerprint(f"option:{entry.key}[{entry.location}]", entry.value)
        self._add_reached_code()

    def add_value(self, kind: str, name: str, value: Any, depth: int = 0) -> None:
        """Record `value`, field by field if it is a small group of settings, so that errors can name the field."""
        key = f"{kind}:{name}"
        if isinstance(value, BoundTrainable | functools.partial | types.FunctionType | type):
            self.inputs[key] = hash_text(getattr(getattr(value, "func", value), "__name__", ""))
            self.add_callable(value, f"{name}.")
        elif depth < _MAX_FIELD_DEPTH and (fields := _get_fields(value)):
            self.inputs[key] = hash_text(repr(sorted(fields)))
            self.add_callable(type(value))
            self._add_fields(kind, f"{name}.", fields, depth + 1)
        elif not isinstance(value, types.ModuleType) and type(value).__name__ != "lazy_import":
            self._add_fingerprint(key, value)
            self._add_reached_code()
            self.add_files(name, value)

    def add_files(self, name: str, value: Any) -> None:
        """Record the content of the file or directory that `value` names, or of those in a short list."""
        if isinstance(value, list | tuple) and len(value) <= _MAX_FIELD_COUNT:
            for index, item in enumerate(value):
                if isinstance(item, str | os.PathLike):
                    self.add_files(f"{name}[{index}]", os.fsdecode(item).rpartition("=")[2])
        elif isinstance(value, str | os.PathLike) and len(text := os.fsdecode(value)) <= _MAX_PATH_LENGTH:
            path = os.path.join(self._launch_directory, os.path.expanduser(text))
            if fingerprint := fingerprint_file(path):
                if path.endswith(CODE_SUFFIXES):
                    self.code[os.path.basename(path)] = fingerprint
                else:
                    self.inputs[f"file:{name}"], self.file_paths[f"file:{name}"] = fingerprint, path
            elif not f"{self._launch_directory}/".startswith(os.path.join(os.path.normpath(path), "")):
                self._add_directory(
                    f"directory:{name}", path
                )  # The project and its ancestors are no data set.

    def _add_directory(self, key: str, path: str) -> None:
        if scan := scan_directory(path):
            self.inputs[key], self.directory_scans[key] = scan.fingerprint, scan

    def add_source_files(self) -> None:
        """Record the source file of every imported module that is not part of a library."""
        for name, module in sys.modules.copy().items():
            # Not `module.__file__`, which would load a lazily imported module.
            attributes = (
                object.__getattribute__(module, "__dict__")
                if issubclass(type(module), types.ModuleType)
                else {}
            )
            if isinstance(path := attributes.get("__file__"), str) and _is_user_code(name, path):
                self._add_source_file(name, path)

    def _add_source_file(self, module_name: str, path: str) -> bool:
        if fingerprint := fingerprint_file(path):
            # Named as it is imported, so that a moved project has the same names.
            component_count = module_name.count(".") + 1 + path.endswith("/__init__.py")
            self.code["/".join(path.split("/")[-component_count:])] = fingerprint
        return bool(fingerprint)

    def _add_fields(self, kind: str, prefix: str, fields: Mapping[Any, Any], depth: int = 0) -> None:
        for name, value in fields.items():
            self.add_value(kind, f"{prefix}{name}", value, depth)

    def _add_fingerprint(self, key: str, value: Any) -> None:
        with contextlib.suppress(ValueUnavailableError):
            self.inputs[key] = self._fingerprinter.compute_fingerprint(value)

    def _add_reached_code(self) -> None:
        while self._fingerprinter.reached_code:
            definition = self._fingerprinter.reached_code.pop()
            if isinstance(definition, type):
                self.add_callable(definition)
            elif isinstance(definition, types.FunctionType) and id(definition) not in self._visited:
                # Its closure is part of the fingerprint of the value that holds it.
                self._visited[id(definition)] = definition
                self._add_globals(definition)

    def _add_function(self, function: types.FunctionType, prefix: str) -> None:
        is_user_code = self._add_globals(function)
        uses = _find_variable_uses(function.__code__) if is_user_code else {}
        for name, value in get_captured_values(function).items():
            is_closure_variable = name in function.__code__.co_freevars
            if is_user_code or is_closure_variable:  # A library's defaults change only with its version.
                self._add_variable(f"{prefix}{name}", value, uses.get(name) if is_closure_variable else None)

    def _add_globals(self, function: types.FunctionType) -> bool:
        """Record the function's code and the globals that it reads. Returns False for a library's function."""
        code, module_name = function.__code__, str(function.__globals__.get("__name__", "__main__"))
        if not _is_user_code(module_name, code.co_filename):
            return False
        # A notebook cell has no file, and a script's file may have been edited since it started.
        code_hash = hash_code(code)
        self.function_hashes.append(code_hash)
        if not self._add_source_file(module_name, code.co_filename) or module_name == "__main__":
            key = f"{code.co_qualname}()"
            self.code[key] = hash_text(self.code.get(key, "") + code_hash)
        prefix = "" if module_name == "__main__" else f"{module_name.rpartition('.')[2]}."
        for name, uses in _find_variable_uses(code).items():
            if name in function.__globals__ and name not in code.co_freevars and not name.startswith("__"):
                self._add_variable(f"{prefix}{name}", function.__globals__[name], uses)
        return True

    def _add_variable(self, name: str, value: Any, uses: Collection[_Use] | None) -> None:
        """Record only the fields that the code reads: `args.epochs` is an input, `args.num_samples` need not be."""
        if "pid" in name.lower() and type(value) is int and value == os.getpid():
            return  # The script's own process id differs in every run, and is no setting.
        attributes = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        if isinstance(value, types.ModuleType):
            if not _is_user_code(value.__name__, attributes.get("__file__") or "<frozen>"):
                return
            name = value.__name__.rpartition(".")[2]
            uses = [use for use in uses or () if use and use[1] in attributes and not use[1].startswith("__")]
        sources = {"attribute": attributes, "item": value if isinstance(value, Mapping) else {}}
        if uses and all(use and use[1] in sources[use[0]] for use in uses):
            fields = {use[1]: sources[use[0]][use[1]] for use in sorted(filter(None, uses))}
            self._add_fields("variable", f"{name}.", fields, 1)
        else:
            self.add_value("variable", name, value)

    def _add_class(self, user_class: type) -> None:
        for base in user_class.__mro__:
            module = sys.modules.get(base.__module__)
            if base.__module__ != "__main__" and not _is_user_code(
                base.__module__, getattr(module, "__file__", None) or "<frozen>"
            ):
                continue
            for name, member in list(vars(base).items()):
                member = getattr(member, "fget" if isinstance(member, property) else "__func__", member)
                if isinstance(member, types.FunctionType):
                    if not _is_generated(member):
                        self.add_callable(member, f"{base.__name__}.{name}.")
                elif not name.startswith("_") and not hasattr(type(member), "__get__"):
                    self.add_value("variable", f"{base.__name__}.{name}", member)


def _get_index_suffix(location: str, key: str) -> str:
    """Return `[0]` for an object in a list, whose items share one flat key."""
    return "".join(f"[{part}]" for part in location.split("/")[key.count("/") + 2 :])


def _get_fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict) or (isinstance(value, Mapping) and type(value).__module__ == "builtins"):
        fields = value
    elif dataclasses.is_dataclass(value) or type(value).__name__ in ("Namespace", "SimpleNamespace"):
        fields = getattr(value, "__dict__", {})
    else:
        return None
    is_settings = len(fields) <= _MAX_FIELD_COUNT and all(
        type(key) is str and key.isidentifier() for key in fields
    )
    return dict(fields) if is_settings else None


def _is_generated(method: types.FunctionType) -> bool:
    """Return whether the compiler or `dataclasses` wrote `method`, which then captures their internal state."""
    code = getattr(getattr(method, "__wrapped__", None), "__code__", method.__code__)
    return code.co_name == "__annotate__" or code.co_qualname.startswith("__create_fn__")


def _is_user_code(module_name: str, path: str) -> bool:
    if "-packages/" in path or path.startswith(_LIBRARY_PREFIXES):
        return False
    return module_name.partition(".")[0] not in _OWN_PACKAGES


@functools.lru_cache(maxsize=1024)
def _find_variable_uses(code: types.CodeType) -> dict[str, set[_Use]]:
    """Return how `code` and the functions nested in it use each global and closure variable."""
    uses: dict[str, set[_Use]] = {}
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for index, load in enumerate(instructions):
        if load.opname in _LOAD_OPNAMES:
            use: _Use = None
            match [(i.opname, i.argval, i.argrepr) for i in instructions[index + 1 : index + 3]]:
                case [("LOAD_ATTR", name, _), *_]:
                    use = ("attribute", name)
                case [("LOAD_CONST", str(key), _), ("BINARY_OP", _, "[]")]:
                    use = ("item", key)
            uses.setdefault(load.argval, set()).add(use)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for name, nested_uses in _find_variable_uses(constant).items():
                if name not in code.co_cellvars:
                    uses.setdefault(name, set()).update(nested_uses)
    return {name: name_uses for name, name_uses in uses.items() if name not in code.co_cellvars}


def find_changed_inputs(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    """Yield the keys of the inputs that differ. A variable that only one version of the code reads does not."""
    for key in {**old, **new}:
        kind, _, name = key.partition(":")
        if key not in old or key not in new:
            if kind in ("parameter", "partial") and "." not in name:
                yield key
        elif old[key] == new[key]:
            continue
        elif kind == "option":
            if old[key] not in new.values() and new[key] not in old.values():  # Otherwise it has only moved.
                yield key
        elif kind == "file" or old.get(f"file:{name}", "old") != new.get(f"file:{name}", "new"):
            yield key  # The same file in another directory is no change.


def get_input_name(key: str) -> str:
    """Return the name by which `allow_changed_inputs` refers to an input."""
    return key.partition(":")[2].partition("[")[0]


def is_change_allowed(key: str, allowed_names: Collection[str]) -> bool:
    """Return whether `allowed_names` has the input, or a value that it is a field of."""
    name = get_input_name(key)
    return any(
        f"{name}.".startswith(f"{allowed}.") or name.startswith(f"{allowed}/") for allowed in allowed_names
    )


def describe_change(key: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Return a line that names a changed input and, if they are numbers, its two values."""
    subject = _KIND_FORMATS.get(key.partition(":")[0], "{}").format(get_input_name(key))
    if key not in old or key not in new:
        return f"{subject}: {'added' if key in new else 'removed'}"
    if any(len(text) == 16 and text.isalnum() for text in (old[key], new[key])):
        return f"{subject}: has changed"
    return f"{subject}: was {old[key]}, now {new[key]}"
