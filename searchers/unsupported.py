"""Errors for the searchers and schedulers of Ray that nestune lacks."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

UNSUPPORTED_SEARCHER_MODULES = ("ax", "bayesopt", "bohb", "hebo", "hyperopt", "nevergrad", "zoopt")


def make_module_getattr(module_name: str, replacements: Mapping[str, str]) -> Callable[[str], type]:
    """Return a module's `__getattr__`, which resolves each name in `replacements` to a placeholder class.

    Libraries import such names for `isinstance` checks, so only instantiating the class raises.
    """
    placeholders = {
        name: _create_placeholder(module_name, name, replacement)
        for name, replacement in replacements.items()
    }

    def get_placeholder(name: str) -> type:
        if name not in placeholders:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return placeholders[name]

    return get_placeholder


def alias_submodules(package_name: str, submodule_names: Iterable[str]) -> None:
    """Resolve the submodules to the package itself, so that its placeholders are importable from them."""
    sys.modules.update({f"{package_name}.{name}": sys.modules[package_name] for name in submodule_names})


def _create_placeholder(module_name: str, name: str, replacement: str) -> type:
    message = f"nestune has no {name}. Use {replacement}."

    def raise_unsupported(cls: type, *args: object, **kwargs: object) -> NoReturn:
        raise ImportError(message)

    return type(name, (), {"__new__": raise_unsupported, "__module__": module_name, "__doc__": message})
