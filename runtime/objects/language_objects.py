"""Pickles the objects that Python itself pickles only by name, or not at all.

These are type parameters, `type` aliases, forward references, sentinels and lazy imports. Whatever Python
evaluates lazily stays unevaluated.
"""

import builtins
import gc
import os
import sys
import types
from annotationlib import ForwardRef
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType
from typing import (
    Any,
    NewType,
    ParamSpec,
    ParamSpecArgs,
    ParamSpecKwargs,
    TypeAliasType,
    TypeVar,
    TypeVarTuple,
)

from runtime.objects.definitions import Reduction, find_attribute, is_bound_in_module, list_global_names

_PARAMETER_PREFIXES = {TypeVar: "", TypeVarTuple: "*", ParamSpec: "**"}
_LAZY_ATTRIBUTES = ("bound", "constraints", "default", "value")

# These objects are compared by identity, so a process keeps one copy of each. Aliases and sentinels have no
# weak references.
_objects_by_tracking_id: dict[str, Any] = {}
_tracking_ids: dict[int, str] = {}


def _track_object(value: Any, tracking_id: str | None = None) -> str:
    if id(value) not in _tracking_ids:
        tracking_id = _tracking_ids[id(value)] = tracking_id or os.urandom(16).hex()
        _objects_by_tracking_id.setdefault(tracking_id, value)
    return _tracking_ids[id(value)]


def _make_tracked(tracking_id: str, make: Callable[..., Any], *arguments: Any) -> Any:
    if tracking_id not in _objects_by_tracking_id:
        _track_object(_objects_by_tracking_id.setdefault(tracking_id, make(*arguments)), tracking_id)
    return _objects_by_tracking_id[tracking_id]


def _reduce_tracked(value: Any, make: Callable[..., Any], *arguments: Any) -> Reduction:
    return _make_tracked, (_track_object(value), make, *arguments)


def _call_in_module(module_name: str, constructor: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
    """The constructors of these objects take `__module__` from the calling frame."""
    scope = {"__name__": module_name, "constructor": constructor, "args": arguments, "kwargs": keywords}
    return eval("constructor(*args, **kwargs)", scope)


# Type parameters and aliases. Only syntax creates them with lazy attributes, so they are rebuilt from source
# in which each attribute is a call. The called functions arrive afterwards, since they may refer to the object.


def _get_evaluators(value: Any) -> dict[str, FunctionType]:
    """Return the functions that compute the lazy attributes of `value`, keyed by their names in the source."""
    evaluators = {name: getattr(value, f"evaluate_{name}", None) for name in _LAZY_ATTRIBUTES}
    return {
        f"{value.__name__}_{name}": evaluator
        for name, evaluator in evaluators.items()
        if type(evaluator) is FunctionType
    }


def _format_parameter(parameter: Any) -> str:
    name, evaluators = parameter.__name__, _get_evaluators(parameter)
    source: str = _PARAMETER_PREFIXES[type(parameter)] + name
    if f"{name}_bound" in evaluators:
        source += f": {name}_bound(1)"
    if f"{name}_constraints" in evaluators:
        source += f": (*{name}_constraints(1),)"
    if f"{name}_default" in evaluators:
        source += f" = {name}_default(1)"
    return source


def _reduce_type_parameter(parameter: Any) -> Any:
    if is_bound_in_module(parameter, parameter.__name__):
        return parameter.__name__
    if evaluators := _get_evaluators(parameter):
        reduction = _reduce_tracked(parameter, _make_lazy_parameter, _format_parameter(parameter))
        return *reduction, evaluators, None, None, _set_evaluators
    keywords = {"default": parameter.__default__}
    if type(parameter) is not TypeVarTuple:
        names = ("bound", "covariant", "contravariant", "infer_variance")
        keywords |= {name: value for name in names if (value := getattr(parameter, f"__{name}__"))}
    arguments = parameter.__name__, *getattr(parameter, "__constraints__", ())
    return _reduce_tracked(
        parameter, _call_in_module, parameter.__module__, type(parameter), arguments, keywords
    )


def _make_lazy_parameter(source: str) -> Any:
    scope: dict[str, Any] = {}
    exec(f"def generic[{source}](): pass", scope)
    return scope["generic"].__type_params__[0]


def _reduce_type_alias(alias: Any) -> Any:
    if is_bound_in_module(alias, alias.__name__):
        return alias.__name__
    parameters = alias.__type_params__
    if not (evaluators := _get_evaluators(alias)):
        arguments, keywords = (alias.__name__, alias.__value__), {"type_params": parameters}
        return _reduce_tracked(alias, _call_in_module, alias.__module__, TypeAliasType, arguments, keywords)
    for parameter in parameters:
        evaluators |= _get_evaluators(parameter)
    signature = f"[{', '.join(map(_format_parameter, parameters))}]" if parameters else ""
    parameter_ids = [_track_object(parameter) for parameter in parameters]
    reduction = _reduce_tracked(
        alias, _make_alias, alias.__module__, alias.__name__, signature, parameter_ids
    )
    return *reduction, evaluators, None, None, _set_evaluators


def _make_alias(module_name: str, name: str, signature: str, parameter_ids: list[str]) -> Any:
    scope: dict[str, Any] = {"__name__": module_name}
    exec(f"type {name}{signature} = {name}_value(1)", scope)
    for parameter, tracking_id in zip(scope[name].__type_params__, parameter_ids, strict=True):
        _track_object(parameter, tracking_id)
    return scope[name]


def _set_evaluators(value: Any, evaluators: dict[str, FunctionType]) -> None:
    for name, caller in _get_evaluators(value).items():
        if name in caller.__code__.co_names:  # Otherwise `value` is the original.
            caller.__globals__.update(evaluators)


def _reduce_forward_reference(reference: Any) -> Reduction:
    """A dataclass field keeps one for each undefined name, with the globals and cells of its whole scope."""
    names = list_global_names(reference.__forward_code__)
    state = {name: getattr(reference, name) for name in ("__owner__", "__forward_is_argument__", "__cell__")}
    for attribute in ("__globals__", "__cell__", "__extra_names__"):
        if isinstance(scope := getattr(reference, attribute), dict):
            state[attribute] = {name: scope[name] for name in names if name in scope}
    arguments = reference.__forward_arg__, reference.__forward_module__, reference.__forward_is_class__
    return _make_forward_reference, arguments, (None, state)


def _make_forward_reference(source: str, module_name: str | None, is_class: bool) -> ForwardRef:
    return ForwardRef(source, module=module_name, is_class=is_class)


def _reduce_new_type(new_type: Any) -> Any:
    if is_bound_in_module(new_type, new_type.__name__):
        return NotImplemented
    arguments = new_type.__name__, new_type.__supertype__
    return _reduce_tracked(new_type, _call_in_module, new_type.__module__, NewType, arguments, {})


def _reduce_sentinel(value: Any) -> Any:
    if is_bound_in_module(value, value.__name__):
        return NotImplemented
    is_bound = find_attribute(value.__module__, value.__name__) is value
    return _reduce_tracked(value, _make_sentinel, value.__module__, value.__name__, repr(value), is_bound)


def _make_sentinel(module_name: str, name: str, text: str, is_bound: bool) -> Any:
    sentinel_type = vars(builtins)["sentinel"]
    # A later run of the script reads a stored config, which must compare equal to its own sentinel.
    if is_bound and type(existing := find_attribute(module_name, name)) is sentinel_type:
        return existing
    return _call_in_module(module_name, sentinel_type, (name,), {} if text == name else {"repr": text})


def _reduce_lazy_import(value: Any) -> Reduction:
    """The object has no attributes. Its repr names the target, and that of a `from` import holds another."""
    target = repr(value).split("'")[1]
    if any(type(referent) is type(value) for referent in gc.get_referents(value)):
        module_name, _, name = target.rpartition(".")
        return _make_lazy_import, (f"lazy from {module_name} import {name}", name)
    # `lazy import a.b` and `lazy import a.c` both bind `a`, and only the last object is kept.
    package = target.partition(".")[0]
    siblings = sorted(name for name in vars(sys)["lazy_modules"] if name.startswith(f"{package}."))
    return _make_lazy_import, (f"lazy import {', '.join([*siblings, target])}", package)


def _make_lazy_import(statement: str, name: str) -> Any:
    scope: dict[str, Any] = {"__name__": "__main__"}
    exec(statement, scope)
    return scope[name]


def _reduce_cell(cell: CellType) -> Reduction:
    """The content follows the cell, since it may refer back to it."""
    with suppress(ValueError):
        return _make_cell, (), (None, {"cell_contents": cell.cell_contents})
    return _make_cell, ()


def _make_cell() -> CellType:
    return CellType()


REDUCERS: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys(_PARAMETER_PREFIXES, _reduce_type_parameter),
    ParamSpecArgs: lambda value: (getattr, (value.__origin__, "args")),
    ParamSpecKwargs: lambda value: (getattr, (value.__origin__, "kwargs")),
    TypeAliasType: _reduce_type_alias,
    ForwardRef: _reduce_forward_reference,
    NewType: _reduce_new_type,
    CellType: _reduce_cell,
}
if sys.version_info >= (3, 15):
    REDUCERS[builtins.sentinel] = _reduce_sentinel
    REDUCERS[types.LazyImportType] = _reduce_lazy_import
