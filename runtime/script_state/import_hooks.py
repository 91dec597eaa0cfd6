"""Runs a callback when a module has been imported, so that configuring a library never imports it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

type ModuleCallback = Callable[[ModuleType], object]


class _CallbackFinder:
    """A `sys.meta_path` entry that finds modules through the other entries, and wraps their loaders."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[ModuleCallback]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        # The loader of a built-in or frozen module is a class that all of them share.
        if spec and spec.loader and not isinstance(spec.loader, type):
            loader = spec.loader

            def exec_module(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                loader.exec_module(module)
                for callback in self.callbacks.pop(name, ()):
                    callback(module)

            vars(loader)["exec_module"] = exec_module
        return spec


_finder = _CallbackFinder()


def call_after_import(module_name: str, callback: ModuleCallback) -> None:
    """Call `callback(module)` once: now if the module is loaded, and otherwise when its import ends."""
    if module := sys.modules.get(module_name):
        callback(module)
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if callback not in (callbacks := _finder.callbacks.setdefault(module_name, [])):
        callbacks.append(callback)
