"""`@remote`."""

from collections.abc import Callable
from typing import Any, Protocol, overload

from runtime.api.actors import ActorClass
from runtime.api.function_export import ExportedFunction
from runtime.api.functions import RemoteFunction


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type, /) -> ActorClass: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[..., Any], /) -> RemoteFunction: ...


@overload
def remote(target: type, /, **options: Any) -> ActorClass: ...
@overload
def remote(target: Callable[..., Any], /, **options: Any) -> RemoteFunction: ...
@overload
def remote(**options: Any) -> _Decorator: ...
def remote(target: Any = None, /, **options: Any) -> Any:
    """Make a function a task, or a class an actor: `@remote`, or `@remote(num_gpus=1, ...)`."""
    if target is None:
        return lambda target: remote(target, **options)
    if isinstance(target, (RemoteFunction, ActorClass)):
        raise TypeError(f"{target.__name__} is already remote. Change its options with .options(...).")
    if isinstance(target, type):
        return ActorClass(ExportedFunction(target, target.__name__), options)
    if not callable(target):
        raise TypeError(f"remote() takes a function or a class, not {target!r}. Give options by name.")
    return RemoteFunction.from_function(target, options)
