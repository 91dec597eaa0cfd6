"""Distinguishes installed libraries from the user's code, and builds commands for new interpreters."""

import os
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import Any

# This distribution is a library even when it is installed from a checkout.
OWN_PACKAGES = frozenset(["runtime", "tuner", "searchers"])
_CORE_DEPENDENCIES = frozenset(["cloudpickle", "msgspec"])  # Loaded in every process of a run.
OWN_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
OWN_DIRECTORIES = tuple(os.path.join(OWN_ROOT, package) + os.sep for package in OWN_PACKAGES)
_LIBRARY_DIRECTORIES = (os.path.dirname(os.__file__) + os.sep, *OWN_DIRECTORIES)

try:
    LAUNCH_DIRECTORY = os.getcwd()  # When the script imported this distribution.
except OSError:
    LAUNCH_DIRECTORY = os.sep


@lru_cache(maxsize=4096)
def is_library_path(path: str) -> bool:
    """Return whether `path` is in the standard library, an installed package or this distribution."""
    path += os.sep
    return path.startswith(_LIBRARY_DIRECTORIES) or "/site-packages/" in path or "/dist-packages/" in path


def is_base_module(module_name: str) -> bool:
    """Return whether the module belongs to the standard library or to this distribution.

    Such a module is small and configures no other, so a task cannot observe when it was imported.
    """
    package = module_name.partition(".")[0]
    return package in sys.stdlib_module_names or package in OWN_PACKAGES or package in _CORE_DEPENDENCIES


def list_import_chain(module_name: str) -> list[str]:
    """Return the modules that importing `module_name` loads, in order: "a", "a.b", "a.b.c"."""
    return list(accumulate(module_name.split("."), "{}.{}".format))


def get_module_namespace(module: object) -> dict[str, Any]:
    """Return the module's globals without running its `__getattribute__`, which may load a lazy module."""
    try:
        namespace = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace if isinstance(namespace, dict) else {}


def get_module_file(module: object) -> str | None:
    """Return the absolute path that `module` was loaded from, or None if it has no file."""
    path = get_module_namespace(module).get("__file__")
    return path if isinstance(path, str) and os.path.isabs(path) else None


def get_raw_environment() -> dict[bytes, bytes]:
    """Return the dict behind `os.environ`, which compares and copies 100 times faster. Do not modify it."""
    data: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
    return data


def build_python_command(module_name: str, *arguments: str, flags: Sequence[str] = ()) -> list[str]:
    """Return a command that runs `main(*arguments)` of a module of this distribution.

    `flags` are interpreter options. Libraries come first on `sys.path`, so that no file of the user shadows one.
    """
    entries = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    library_entries = list(filter(is_library_path, entries))
    # A checkout precedes any installed copy of this distribution, which may be another version.
    standard_entries = takewhile(lambda entry: not entry.endswith("-packages"), library_entries)
    first_entries = [] if is_library_path(OWN_ROOT) else [*standard_entries, OWN_ROOT]
    path = list(dict.fromkeys([*first_entries, *library_entries, OWN_ROOT, *entries]))
    # Under PYTHON_LAZY_IMPORTS=all these processes would import from the wrong path, or once in every fork.
    eager_imports = "sys.set_lazy_imports('normal'); " if sys.version_info >= (3, 15) else ""
    # The node needs none of the API that runtime/__init__.py imports, which would be a third of its start.
    bare_package = (
        "import importlib.util as util; sys.modules['runtime'] = util.module_from_spec(util.find_spec('runtime')); "
        if module_name.startswith("runtime.node.")
        else ""
    )
    code = (
        f"import sys; {eager_imports}sys.path[:] = {path!a}; {bare_package}"
        f"from {module_name} import main; main(*sys.argv[1:])"
    )
    return [sys.executable, *flags, "-c", code, *arguments]
