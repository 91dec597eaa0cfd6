"""Remote functions."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from runtime.api import options
from runtime.api.channel import Inbox
from runtime.api.client import get_call_site
from runtime.api.function_export import ExportedFunction
from runtime.api.session import get_client
from runtime.api.submission import SignatureChecker, submit_task
from runtime.protocol.messages import SubmitTask
from runtime.protocol.records import TaskOptions


class RemoteFunction:
    """A function that runs as a task. `@remote` creates it."""

    def __init__(
        self,
        export: ExportedFunction,
        signature: SignatureChecker,
        user_options: dict[str, Any],
        task_options: TaskOptions | None = None,
    ) -> None:
        self._export = export
        self._signature = signature
        self._user_options = user_options
        self._task_options = task_options or options.parse_task_options(
            user_options, export.name, inspect.isgeneratorfunction(export.callable)
        )
        self._inbox = inbox = user_options.get("inbox")
        if inbox is not None and (not isinstance(inbox, Inbox) or self._task_options.num_returns != 1):
            raise ValueError("inbox= takes a runtime.Inbox, for a task that returns one value.")
        self.__name__ = export.name
        self.__doc__ = export.callable.__doc__

    @classmethod
    def from_function(cls, function: Callable[..., Any], user_options: dict[str, Any]) -> RemoteFunction:
        """Wrap any callable but an `async def`."""
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ValueError(
                "A task can't be `async def`. Call asyncio.run() in a plain one, or use an async actor."
            )
        unwrapped: Any = function
        while isinstance(unwrapped, partial) and not hasattr(unwrapped, "__name__"):
            unwrapped = unwrapped.func
        name = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        return cls(ExportedFunction(function, name), SignatureChecker(function), user_options)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit the task. Return a reference, a list of them for `num_returns`, or a generator of them."""
        self._signature.check_arguments(self.__name__, args, kwargs)
        client, site = get_client(), get_call_site(1)
        program = self._export.get_reference(client, site)
        return submit_task(
            client, SubmitTask, program.id, self._task_options, args, kwargs, site, self._inbox
        )

    def options(self, **user_options: Any) -> RemoteFunction:
        """Return the same function with other options."""
        merged_options, task_options = self._user_options | user_options, None
        if user_options.keys() <= options.LABEL_OPTIONS:
            task_options = options.replace_labels(self._task_options, merged_options, self.__name__)
        return RemoteFunction(self._export, self._signature, merged_options, task_options)

    def pinned(self) -> RemoteFunction:
        """Return a copy that always uses the function, environment and source files as they are now."""
        return RemoteFunction(self._export.pin(get_call_site(1)), self._signature, self._user_options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"A remote function can't be called directly. Use {self.__name__}.remote(...).")

    def __repr__(self) -> str:
        return f"RemoteFunction({self.__name__})"
