"""Determines which modules the submitting script has imported, and in which order."""

import sys
import threading
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType, FunctionType, ModuleType

from runtime.script_state.code_inspection import is_user_code, list_import_statements
from runtime.script_state.libraries import (
    OWN_DIRECTORIES,
    OWN_PACKAGES,
    get_module_file,
    get_module_namespace,
    is_base_module,
    is_library_path,
    list_import_chain,
)
from runtime.script_state.sources import SourceReader

# Packages that nestune, a notebook's kernel or a debugger loads into the submitter. Replaying them would only
# cost time and memory, so they are replayed only if the user's code names them.
TOOL_PACKAGES = frozenset(
    """
    optuna colorlog sqlalchemy alembic tqdm yaml packaging typing_extensions numpy scipy pandas pyarrow dateutil
    pytz six rich pygments markdown_it mdurl plotly narwhals psutil pynvml mlflow wandb tensorboardX google_crc32c
    dask distributed dask_jobqueue tornado msgpack toolz tlz cytoolz zict tblib locket sortedcontainers click
    IPython ipykernel ipywidgets jupyter_client jupyter_core comm zmq traitlets prompt_toolkit wcwidth jedi parso
    stack_data executing asttokens pure_eval decorator platformdirs matplotlib_inline debugpy coverage
    """.split()  # noqa: SIM905
)
_TOOL_PREFIXES = ("_", "pydev")  # Generated modules, and a debugger's, which may be outside site-packages.


class ImportRecord:
    """The modules that a process has imported, as of its last submission.

    The lists only grow, so that a later submission can extend the fork server of an earlier one.
    """

    def __init__(self) -> None:
        self.module_names: dict[str, None] = {}  # Libraries and user modules, in the order to import them.
        self.base_module_names: dict[str, None] = {}  # See `is_base_module`.
        self._examined_names: set[str] = set()
        self.reader = SourceReader()
        # A module that submits work while it is imported is a script, whose body must not run again.
        self.script_names = {"__main__"}

    def update(self, inherited_names: Set[str] = frozenset()) -> None:
        """Add the modules that have been imported since the last call, except for `inherited_names`."""
        frames = _list_user_frames()
        self.script_names.update(_list_initializing_modules(frames))
        # Workers need few of the script's names from this distribution, and each makes forking slower.
        explicit_names = {name for name in _list_modules_named_by(frames) if not _is_own_module(name)}
        explicit_names |= _list_own_packages_bound_in_script()
        if _is_test_runner():
            # The process holds the imports of many unrelated test modules. Keep those that this test reaches.
            self.module_names.clear()
            self.base_module_names.clear()
            self.add_modules(_sort_by_import_order(explicit_names))
            self._add_imported_user_modules()
            return
        new_names = sys.modules.keys() - inherited_names - self._examined_names
        self._examined_names |= new_names
        explicit_names -= self.module_names.keys() | self.base_module_names.keys()
        implicit_names = _select_implicit_imports(new_names, explicit_names | self.module_names.keys())
        # `sys.modules` is ordered by when imports ended. Starting with the modules that no other imports
        # restores the order in which they began, on which circular imports and patches depend.
        outermost_names = explicit_names | self._select_outermost_user_modules(implicit_names)
        self.add_modules([*_sort_by_import_order(outermost_names), *implicit_names])

    def add_modules(self, module_names: Iterable[str]) -> None:
        """Append those of `module_names` that are loaded, and that another process can import."""
        for name in module_names:
            module = sys.modules.get(name)
            if name in self.module_names or name in self.script_names or not _is_importable(name, module):
                continue
            if not is_base_module(name) or _get_user_file(module):
                if self.script_names.isdisjoint(list_import_chain(name)):
                    self.module_names[name] = None
            else:
                self.base_module_names[name] = None

    def get_user_module_paths(self) -> dict[str, str]:
        """Return the source file of each recorded user module."""
        module_names = list(self.module_names)  # Another thread may be submitting too.
        return {name: path for name in module_names if (path := _get_user_file(sys.modules.get(name)))}

    def _select_outermost_user_modules(self, module_names: list[str]) -> set[str]:
        outermost_names: set[str] = set()
        for name in module_names:
            if _get_user_file(sys.modules.get(name)):
                outermost_names.difference_update(self._list_modules_imported_by(name))
                outermost_names.add(name)
        return outermost_names

    def _add_imported_user_modules(self) -> None:
        pending_names = list(self.get_user_module_paths())
        while pending_names:
            for name in self._list_modules_imported_by(pending_names.pop(0)):
                if name not in self.module_names and _get_user_file(sys.modules.get(name)):
                    self.add_modules([name])
                    pending_names += [name] if name in self.module_names else []

    def _list_modules_imported_by(self, module_name: str) -> Iterator[str]:
        module = sys.modules.get(module_name)
        if (path := _get_user_file(module)) and (code := self.reader.compile_file(path)):
            yield from _list_imported_modules(code, get_module_namespace(module).get("__package__"))


import_record = ImportRecord()


def get_user_modules() -> dict[str, ModuleType]:
    """Return the user modules that workers import before they run a function that is being exported."""
    return {name: sys.modules[name] for name in import_record.get_user_module_paths()}


def list_defining_modules(values: Iterable[object]) -> Iterator[str]:
    """Yield the module name of each module, class and function in `values`."""
    for value in values:
        name = None
        if issubclass(type(value), ModuleType):
            name = get_module_namespace(value).get("__name__")
        elif issubclass(type(value), (type, FunctionType)):
            with suppress(Exception):  # A metaclass may compute the attribute.
                name = value.__module__
        if isinstance(name, str):
            yield name


def is_called_by_script() -> bool:
    """Return whether the caller is the script itself: not a test, nor a user module that is being imported."""
    return not (_is_test_runner() or _list_initializing_modules(_list_user_frames()))


def _list_initializing_modules(frames: list[FrameType]) -> list[str]:
    return [
        str(frame.f_globals.get("__name__"))
        for frame in frames
        if getattr(frame.f_globals.get("__spec__"), "_initializing", False)
    ]


def _list_user_frames() -> list[FrameType]:
    frames = []
    for frame in {sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)}:
        while frame:
            if is_user_code(frame.f_code):
                frames.append(frame)
            frame = frame.f_back
    return frames


def _list_modules_named_by(frames: list[FrameType]) -> Iterator[str]:
    for frame in frames:
        namespace = frame.f_globals
        module_name = str(namespace.get("__name__"))
        if module_name == "__main__":
            # A notebook's earlier cells are on no stack, but their imports have left names.
            yield from list_defining_modules(list(namespace.values()))
        elif module_name.startswith(_TOOL_PREFIXES) or module_name.partition(".")[0] in TOOL_PACKAGES:
            continue
        yield module_name
        yield from _list_imported_modules(frame.f_code, namespace.get("__package__"))


def _list_imported_modules(code: CodeType, package: str | None) -> Iterator[str]:
    for module_name, members in list_import_statements(code, package).values():
        yield from list_import_chain(module_name)
        yield from (f"{module_name}.{member}" for member in members)


def _sort_by_import_order(module_names: set[str]) -> list[str]:
    loaded_names = module_names & sys.modules.keys()
    return [name for name in list(sys.modules) if name in loaded_names] if loaded_names else []


def _select_implicit_imports(new_names: set[str], explicit_names: set[str]) -> list[str]:
    """Return, in order, those of `new_names` that the script caused to load and no parent package loads."""
    explicit_packages = {name.partition(".")[0] for name in explicit_names}
    selected_names = []
    later_names: set[str] = set()
    for name in reversed(_sort_by_import_order(new_names)):
        package = name.partition(".")[0]
        is_tool = package in TOOL_PACKAGES or package.startswith(_TOOL_PREFIXES)
        if _get_user_file(sys.modules.get(name)):
            # A library may register generated code, from a cache directory, under its own name.
            is_selected = not is_library_path(get_module_file(sys.modules.get(package)) or "")
            is_selected &= not package.startswith(_TOOL_PREFIXES) and package != "debugpy"
        else:
            is_selected = not is_base_module(name) and (not is_tool or package in explicit_packages)
            is_selected = is_selected and later_names.isdisjoint(list_import_chain(name))
        if is_selected:
            selected_names.append(name)
        later_names.add(name)
    return selected_names[::-1]


def _is_importable(name: str, module: object) -> bool:
    """Excludes aliases such as `os.path`, and modules that were created in memory."""
    spec = get_module_namespace(module).get("__spec__")
    return isinstance(spec, ModuleSpec) and spec.name == name and spec.origin is not None


def _get_user_file(module: object) -> str | None:
    path = get_module_file(module)
    return path if path and path.endswith(".py") and not is_library_path(path) else None


def _list_own_packages_bound_in_script() -> set[str]:
    """Every worker imports these, when it loads the script's globals."""
    value_ids = set(map(id, list(get_module_namespace(sys.modules.get("__main__")).values())))
    return {name for name in OWN_PACKAGES & sys.modules.keys() if id(sys.modules[name]) in value_ids}


def _is_own_module(name: str) -> bool:
    return (get_module_file(sys.modules.get(name)) or "").startswith(OWN_DIRECTORIES)


def _is_test_runner() -> bool:
    return any(type(finder).__module__ == "_pytest.assertion.rewrite" for finder in sys.meta_path)
