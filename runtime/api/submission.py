"""Submission, which is the same for a task, a new actor and an actor call."""

import inspect
import pickle
from annotationlib import Format
from collections.abc import Callable
from typing import Any

from runtime.api.channel import Inbox
from runtime.api.client import Client, create_id_range
from runtime.api.generators import ObjectRefGenerator
from runtime.api.refs import ObjectRef, create_ref
from runtime.api.task_context import worker_state
from runtime.machine.gpus.frameworks import release_gpu_cache
from runtime.objects.serialization import SCALAR_TYPES, Packed, pack
from runtime.protocol.messages import Submission
from runtime.protocol.records import STREAMING, CallSite, TaskOptions, Value, ValueKind

_MAX_ATOMIC_ARGUMENTS = 32


class SignatureChecker:
    """Checks arguments in the caller. Only their count and keywords matter, so each shape is checked once."""

    def __init__(self, function: Callable[..., Any], skip_self: bool = False) -> None:
        self._valid_shapes: set[object] = set()
        self._self_argument = (None,) * skip_self
        try:
            parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
        except TypeError, ValueError:  # Some built-in functions have no signature.
            self._signature = None
            return
        # Defaults and annotations are the user's objects, and must not be sent with every actor handle.
        self._signature = inspect.Signature(
            [
                parameter.replace(
                    annotation=parameter.empty,
                    default=parameter.empty if parameter.default is parameter.empty else None,
                )
                for parameter in parameters
            ]
        )

    def check_arguments(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise TypeError if the function called `name` does not accept the arguments."""
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape not in self._valid_shapes and self._signature is not None:
            try:
                self._signature.bind(*self._self_argument, *args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{name}.remote(): {error}") from None
            self._valid_shapes.add(shape)


def pack_arguments(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Packed, tuple[int, ...]]:
    """Return the serialized arguments, and the ids of the references among them, which are dependencies."""
    if not kwargs and len(args) <= _MAX_ATOMIC_ARGUMENTS and SCALAR_TYPES.issuperset(map(type, args)):
        return Packed(Value(ValueKind.RETURNED, pickle.dumps((args, kwargs, ()), 5)), [], []), ()
    dependency_keys: list[int | str] = []
    dependencies: tuple[int, ...] = ()
    if ObjectRef in map(type, args) or ObjectRef in map(type, kwargs.values()):
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        dependency_keys = [key for key, value in arguments.items() if type(value) is ObjectRef]
        dependencies = tuple(arguments[key].id for key in dependency_keys)
        args = tuple(None if type(value) is ObjectRef else value for value in args)
        kwargs = {key: None if type(value) is ObjectRef else value for key, value in kwargs.items()}
    return pack((args, kwargs, dependency_keys), f"An argument of {name}"), dependencies


def submit_task(
    client: Client,
    message_type: type[Submission],
    target_id: int,
    options: TaskOptions,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    site: CallSite,
    inbox: Inbox | None = None,
) -> Any:
    """Submit a task or an actor call, and return what `.remote()` returns."""
    if options.resources.uses_gpu:
        release_gpu_cache()
    result_count = options.num_returns
    arguments, dependencies = pack_arguments(options.name, args, kwargs)
    task_id = create_id_range() if result_count > 1 else client.new_object_id()
    result: Any = create_ref(client, task_id)
    if result_count == STREAMING:
        result = ObjectRefGenerator(client, result)
    elif result_count > 1:
        result = [result, *(create_ref(client, task_id + index) for index in range(1, result_count))]
    elif inbox:
        inbox.add_task(client, result)
    parent_call = worker_state.actor_call.get()
    client.connection.send(
        message_type(
            task_id,
            target_id,
            options,
            arguments.value,
            dependencies,
            site,
            parent_call.id if parent_call else 0,
        )
    )
    return result if result_count else None
