"""Observes a worker's imports, to find those that its fork server can make in advance.

It only reports: an import always executes where it is written, and a task is never started again.
"""

import linecache
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import _bootstrap
from itertools import islice
from types import FrameType
from typing import Any

from runtime.script_state.code_inspection import is_user_code, list_import_statements
from runtime.script_state.libraries import (
    get_module_file,
    get_raw_environment,
    is_base_module,
    is_library_path,
)
from runtime.script_state.replay import replay

SLOW_IMPORT_SECONDS = 0.3

# Called by name, for `import` statements and `import_module` alike, and only for modules that are not loaded.
# A hook in `builtins.__import__` would slow down every statement, and a finder cannot tell when an import ends.
_find_and_load = _bootstrap._find_and_load  # type: ignore[attr-defined]
_read_variable: Any = type(os.environ).__getitem__
_QUOTED_VARIABLE = re.compile(rb"""["']([A-Z][A-Z0-9_]+)["']""")


class ImportMonitor:
    """Calls `on_preloadable(module_name)` or `on_slow(module_name, seconds)` after an outermost import."""

    def __init__(self, on_preloadable: Callable[[str], None], on_slow: Callable[[str, float], None]) -> None:
        self._on_preloadable, self._on_slow = on_preloadable, on_slow
        self._preloadable_names: set[str] = set()  # With the modules that these imports have loaded.
        self._is_active = False
        os.register_at_fork(after_in_child=self.stop)

    def start(self) -> None:
        """Observe the imports of this process, but not of its children."""
        self._is_active = True
        vars(_bootstrap)["_find_and_load"] = self._import_module

    def stop(self) -> None:
        """Restore the import system."""
        if self._is_active:
            self._is_active = False
            vars(_bootstrap)["_find_and_load"] = _find_and_load

    def _import_module(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in sys.modules:
            return _find_and_load(name, *args, **kwargs)
        module_count, environment = len(sys.modules), get_raw_environment().copy()
        generator_states, start_time = _get_generator_states(), time.thread_time()
        vars(_bootstrap)["_find_and_load"] = _find_and_load  # Nested imports are part of this one.
        try:
            with _record_environment_reads() as variable_names:
                module = _find_and_load(name, *args, **kwargs)
        finally:
            if self._is_active:
                self.start()
        seconds = time.thread_time() - start_time
        new_names = list(islice(reversed(list(sys.modules)), max(0, len(sys.modules) - module_count)))
        changed_by_task = {name for name, _ in environment.items() ^ replay.baseline_environment.items()}
        changed_by_import = get_raw_environment().items() - environment.items()
        is_library = all(is_library_path(path) for path in _list_files(new_names))
        if is_library:
            replay.baseline_environment.update(changed_by_import)
        if (
            is_library
            and (all(map(is_base_module, new_names)) or self._is_lazy_library_import(name, sys._getframe(1)))
            and variable_names.isdisjoint(changed_by_task)
            and not (variable_names and variable_names & self._variables_in_sources)
            # Trials that draw these numbers would differ from the later ones, which do not.
            and generator_states.items() <= _get_generator_states().items()
        ):
            self._preloadable_names.update(new_names)
            self._on_preloadable(name)
        elif seconds > SLOW_IMPORT_SECONDS:
            self._on_slow(name, seconds)
        return module

    def _is_lazy_library_import(self, name: str, frame: FrameType) -> bool:
        """Return whether a preloaded library makes this import by its own choice, not by a caller's argument."""
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "importlib":
            frame = frame.f_back
        importer_name, package = str(frame.f_globals.get("__name__")), name.partition(".")[0]
        is_preloaded = (
            importer_name in replay.inherited_module_names or importer_name in self._preloadable_names
        )
        if is_user_code(frame.f_code) or not is_preloaded:
            return False
        statements = list_import_statements(frame.f_code, frame.f_globals.get("__package__")).values()
        return importer_name.partition(".")[0] == package or any(
            statement.module_name.partition(".")[0] == package for statement in statements
        )

    @cached_property
    def _variables_in_sources(self) -> set[bytes]:
        """The names of the environment variables that another call of the function might set."""
        # Only the files of functions that a fork server was given, and of loaded modules, have cached lines.
        texts = [text for path, text in replay.snapshot.texts.items() if path in linecache.cache]
        return {name for text in texts for name in _QUOTED_VARIABLE.findall(text)}


def _list_files(module_names: list[str]) -> Iterator[str]:
    return filter(None, (get_module_file(sys.modules.get(name)) for name in module_names))


@contextmanager
def _record_environment_reads() -> Iterator[set[bytes]]:
    variable_names: set[bytes] = set()
    environ_type: Any = type(os.environ)

    def read_variable(environ: Any, name: str | bytes) -> Any:
        variable_names.add(environ.encodekey(name))
        return _read_variable(environ, name)

    environ_type.__getitem__ = read_variable
    try:
        yield variable_names
    finally:
        environ_type.__getitem__ = _read_variable


def _get_generator_states() -> dict[str, object]:
    """Return comparable states of the global generators that some libraries draw from at import (rich, jax)."""
    states: dict[str, object] = {}
    if get_state := vars(sys.modules.get("random", sys)).get("getstate"):
        states["random"] = get_state()
    if get_state := vars(sys.modules.get("numpy.random", sys)).get("get_state"):
        states["numpy"] = pickle.dumps(get_state(legacy=False))
    return states
