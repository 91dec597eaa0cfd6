"""Remote classes, and handles to their instances."""

import inspect
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from runtime.api import options
from runtime.api.client import get_call_site
from runtime.api.function_export import ExportedFunction
from runtime.api.refs import ObjectRef, create_ref
from runtime.api.session import get_client, get_client_if_running
from runtime.api.submission import SignatureChecker, pack_arguments, submit_task
from runtime.api.task_context import get_running_actor
from runtime.machine.gpus.frameworks import release_gpu_cache
from runtime.objects.definitions import get_cell_values
from runtime.objects.serialization import dumps
from runtime.protocol.messages import (
    ActorReply,
    CallActor,
    CreateNamedActor,
    FindActor,
    KillActor,
    SubmitTask,
)
from runtime.protocol.records import TaskOptions

READY_METHOD = "__ray_ready__"
_INHERITED_OPTIONS = ("max_task_retries", "timeout")  # An actor's options that apply to each call.


class _MethodInfo(NamedTuple):
    signature: SignatureChecker
    is_generator: bool
    user_options: dict[str, Any]


class _ActorInterface:
    """All that a caller needs to know about an actor's class."""

    def __init__(self, name: str, methods: dict[str, _MethodInfo], default_options: dict[str, Any]) -> None:
        self.name = name
        self.methods = methods
        self._default_options = default_options
        self.call_options = {method_name: self.parse_call_options(method_name, {}) for method_name in methods}

    def parse_call_options(self, method_name: str, user_options: dict[str, Any]) -> TaskOptions:
        info = self.methods[method_name]
        merged_options = self._default_options | info.user_options | user_options
        return options.parse_method_options(
            merged_options, f"{self.name}.{method_name}", method_name, info.is_generator
        )


class ActorClass:
    """A class whose instances are actors. `@remote` creates it."""

    def __init__(self, export: ExportedFunction, user_options: dict[str, Any]) -> None:
        self._export = export
        self._user_options = user_options
        cls = export.callable
        members = dict(
            inspect.getmembers(cls, lambda member: inspect.isfunction(member) or inspect.ismethod(member))
        )
        is_async = any(
            inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)
            for member in members.values()
        )
        self._task_options = options.parse_actor_options(user_options, export.name, is_async)
        methods = {
            name: _describe_method(cls, name, member)
            for name, member in members.items()
            if name != "__init__"
        }
        for name, function in BUILT_IN_METHODS.items():
            methods[name] = _MethodInfo(SignatureChecker(function, skip_self=True), False, {})
        default_options = {name: user_options[name] for name in _INHERITED_OPTIONS if name in user_options}
        self._interface = dumps(_ActorInterface(export.name, methods, default_options))
        self._signature = SignatureChecker(cls)
        self.__name__ = export.name
        self.__doc__ = cls.__doc__

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle:
        """Create an actor. It lives until its last handle is dropped and its calls have finished."""
        self._signature.check_arguments(self.__name__, args, kwargs)
        client, site = get_client(), get_call_site(1)
        actor = self._task_options.actor
        assert actor
        actor = replace(actor, interface=self._interface, namespace=actor.namespace or client.run.namespace)
        program = self._export.get_reference(client, site)
        if self._task_options.resources.uses_gpu:
            release_gpu_cache()
        arguments, dependencies = pack_arguments(self.__name__, args, kwargs)
        ref = create_ref(client, client.new_object_id())
        task_options = replace(self._task_options, actor=actor)
        submission = SubmitTask(ref.id, program.id, task_options, arguments.value, dependencies, site)
        if not actor.name:
            client.connection.send(submission)
        elif isinstance(reply := client.connection.request(CreateNamedActor, submission), ActorReply):
            existing_actor = ActorHandle(ObjectRef(reply.actor_id), reply.interface)
            if self._user_options.get("get_if_exists"):
                return existing_actor
            raise ValueError(
                f"An actor named {actor.name!r} already exists. Use get_actor(), get_if_exists=True or another name."
            )
        return ActorHandle(ref, self._interface)

    def options(self, **user_options: Any) -> ActorClass:
        """Return the same class with other options."""
        return ActorClass(self._export, self._user_options | user_options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"A remote class can't be instantiated directly. Use {self.__name__}.remote(...).")

    def __mro_entries__(self, bases: tuple[Any, ...]) -> NoReturn:
        raise TypeError(
            f"{self.__name__} is a remote class, and can't be subclassed. Subclass the plain class."
        )

    def __getattr__(self, name: str) -> Any:
        # In its own methods the class's name means this object, so `Counter.LIMIT` must still work.
        if name.startswith("__") or "_export" not in vars(self):
            raise AttributeError(name)
        return getattr(self._export.callable, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._export.callable)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"ActorClass({self.__name__})"


def unwrap_actor_class_names(cls: Any) -> None:
    """In an actor's process, make `super(Name, self)` work: `@remote` has bound `Name` to an ActorClass.

    The name is bound to the class itself, which gets `remote` and `options` so that `Name.remote()` still works.
    """
    for function in list(vars(cls).values()):
        function = inspect.unwrap(function) if callable(function) else function
        if not (inspect.isfunction(function) and "super" in function.__code__.co_names):
            continue
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        actor_class = get_cell_values(function).get(cls.__name__) or function.__globals__.get(cls.__name__)
        is_named = cls.__name__ in cells or cls.__name__ in function.__code__.co_names
        if is_named and isinstance(actor_class, ActorClass) and actor_class._export.callable is cls:
            if cls.__name__ in cells:
                cells[cls.__name__].cell_contents = cls
            else:
                function.__globals__[cls.__name__] = cls
            for name in ("remote", "options"):
                if not hasattr(cls, name):
                    setattr(cls, name, getattr(actor_class, name))


class ActorHandle:
    """`handle.method.remote(...)` calls the actor. Handles can be passed to tasks and other actors."""

    def __init__(self, ref: ObjectRef[Any], interface: bytes) -> None:
        self._actor_ref = ref
        self._pickled_interface = interface

    def __getattr__(self, name: str) -> ActorMethod:
        interface = _load_interface(self._pickled_interface)
        if name not in interface.methods:
            raise AttributeError(f"The actor class {interface.name} has no method {name!r}.")
        return ActorMethod(self._actor_ref, interface, interface.call_options[name])

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._actor_ref, self._pickled_interface)

    def __hash__(self) -> int:
        return hash(self._actor_ref)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self._actor_ref == other._actor_ref

    def __repr__(self) -> str:
        return f"Actor({_load_interface(self._pickled_interface).name}, {self._actor_ref.hex()})"


class ActorMethod:
    """One method of one actor."""

    __slots__ = ("_actor_ref", "_interface", "_task_options")

    def __init__(
        self, actor_ref: ObjectRef[Any], interface: _ActorInterface, task_options: TaskOptions
    ) -> None:
        self._actor_ref = actor_ref
        self._interface = interface
        self._task_options = task_options

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit the call. Return a reference, a list of them for `num_returns`, or a generator of them."""
        task_options = self._task_options
        self._interface.methods[task_options.method].signature.check_arguments(
            task_options.name, args, kwargs
        )
        return submit_task(
            get_client(), CallActor, self._actor_ref.id, task_options, args, kwargs, get_call_site(1)
        )

    def options(self, **user_options: Any) -> ActorMethod:
        """Return the same method with other options."""
        task_options = self._interface.parse_call_options(self._task_options.method, user_options)
        return ActorMethod(self._actor_ref, self._interface, task_options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"An actor's method can't be called directly. Use .{self._task_options.method}.remote(...)."
        )


class ActorExit(SystemExit):
    """Raised by `exit_actor`."""


def method[F: Callable[..., Any]](**user_options: Any) -> Callable[[F], F]:
    """Set options for one method of an actor class, as in `@method(num_returns=2)`."""
    options.check_option_names(user_options, options.METHOD_OPTIONS, "an actor's method")

    def attach_options(function: F) -> F:
        vars(function)["_remote_options"] = user_options
        return function

    return attach_options


def get_actor(name: str, namespace: str | None = None) -> ActorHandle:
    """Return a handle to the actor that was created with `name=`. Raises ValueError if there is none."""
    client, name = get_client(), options.parse_text(name, "name")
    namespace = options.parse_text(namespace or client.run.namespace, "namespace")
    reply = client.connection.request(FindActor, namespace, name)
    if not isinstance(reply, ActorReply):
        raise ValueError(
            f"No live actor is named {name!r}. Create one with .options(name=...), and keep its handle."
        )
    return ActorHandle(ObjectRef(reply.actor_id), reply.interface)


def kill(actor: ActorHandle, *, no_restart: bool = True) -> None:
    """Kill an actor's process. Its unfinished calls fail."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(
            f"kill() takes an actor's handle, not {type(actor).__name__}. To end a task, use cancel()."
        )
    if client := get_client_if_running():
        client.connection.send(KillActor(actor._actor_ref.id, bool(no_restart)))


def exit_actor() -> NoReturn:
    """Exit this actor normally, with no restart."""
    if not get_running_actor():
        raise TypeError("exit_actor() works only inside an actor.")
    raise ActorExit


# Each takes the actor's instance first.
BUILT_IN_METHODS: dict[str, Callable[..., Any]] = {
    READY_METHOD: lambda _: True,
    "__ray_terminate__": lambda _: exit_actor(),
    "__ray_call__": lambda instance, fn, /, *args, **kwargs: fn(instance, *args, **kwargs),
}


@lru_cache(maxsize=256)
def _load_interface(pickled_interface: bytes) -> _ActorInterface:
    interface: _ActorInterface = pickle.loads(pickled_interface)
    return interface


def _describe_method(cls: Any, name: str, member: Any) -> _MethodInfo:
    takes_self = inspect.isfunction(member) and not isinstance(
        inspect.getattr_static(cls, name), staticmethod
    )
    is_generator = inspect.isgeneratorfunction(member) or inspect.isasyncgenfunction(member)
    return _MethodInfo(
        SignatureChecker(member, takes_self), is_generator, getattr(member, "_remote_options", {})
    )
