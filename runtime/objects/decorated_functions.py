"""Pickles functions whose decorator holds caches or locks, by applying the decorator again in the receiver."""

import sys
from functools import lru_cache, singledispatch
from types import FunctionType
from typing import Any

from runtime.objects.definitions import Reduction, get_cell_values

CachedFunctionType = type(lru_cache(len))
_DISPATCHER_CODE = singledispatch(len).__code__  # type: ignore[attr-defined]


def is_dispatcher(function: FunctionType) -> bool:
    """Return whether `function` was created by `functools.singledispatch`."""
    return function.__code__ is _DISPATCHER_CODE


def reduce_decorated_function(function: Any) -> Reduction | None:
    """Reduce a function made by `singledispatch` or `torch.compile`. Return None for any other."""
    if is_dispatcher(function):
        implementations = dict(function.registry)
        return singledispatch, (implementations.pop(object),), implementations, None, None, _register_all
    if vars(function).get("_torchdynamo_wrapper_id") == id(function):
        return _reduce_compiled_function(function)
    return None


def reduce_cached_function(function: Any) -> Reduction:
    """Reduce a function made by `functools.lru_cache` by value. The copy starts with an empty cache."""
    return _cache_function, (function.__wrapped__, function.cache_parameters())


def _register_all(dispatcher: Any, implementations: dict[type, Any]) -> None:
    for cls, implementation in implementations.items():
        dispatcher.register(cls, implementation)


def _cache_function(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _reduce_compiled_function(function: Any) -> Reduction:
    eval_frame = sys.modules["torch._dynamo.eval_frame"]
    original, context = function._torchdynamo_orig_callable, get_cell_values(function)["self"]
    if not isinstance(context, eval_frame.OptimizeContext):  # Such as torch.compiler.disable.
        return _apply_decorator, (context, original)
    # The context's own pickle loses `fullgraph` and `dynamic`.
    backend = eval_frame.innermost_backend(context.callback)
    return _compile_function, (original, backend, context.fullgraph, context._dynamic)


def _apply_decorator(decorator: Any, function: Any) -> Any:
    return decorator(function)


def _compile_function(function: Any, backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    import torch._dynamo

    return torch._dynamo.optimize(backend=backend, nopython=fullgraph, dynamic=dynamic)(function)
