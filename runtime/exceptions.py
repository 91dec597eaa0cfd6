"""The errors that the runtime raises, under Ray's names where Ray has one."""


class RayError(Exception):
    """The base class of every error of the runtime."""


class RayTaskError(RayError):
    """Remote code raised `cause`. Where its class allows, this error is an instance of that class too."""

    def __init__(self, function_name: str, traceback_str: str, cause: BaseException) -> None:
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.function_name} raised an exception.\n{self.traceback_str.rstrip()}"

    def __repr__(self) -> str:
        return f"RayTaskError({self.function_name!r}, {self.cause!r})"

    def as_instanceof_cause(self) -> RayTaskError:
        """Return this error, which is already an instance of the class of `cause` where that is possible."""
        return self


class GetTimeoutError(RayError, TimeoutError):
    """The `timeout` of `get` expired. The task keeps running."""


class TaskTimeoutError(RayError, TimeoutError):
    """A task or actor call exceeded its `timeout` option, and was terminated."""


class TaskCancelledError(RayError):
    """The task or actor call was cancelled."""


class WorkerCrashedError(RayError):
    """The worker process died. `signal` is the number of the signal that terminated it, if any."""

    signal: int | None = None


class RayActorError(RayError):
    """An actor could not execute a call."""


class ActorDiedError(RayActorError):
    """The actor's process exited, or its constructor raised."""


class ActorUnavailableError(RayActorError):
    """Never raised, since calls wait for a restarting actor. Programs written for Ray catch it."""


class OutOfMemoryError(RayError):
    """A task or actor exceeded its `memory` option, or the memory limit of the run."""


class DeadlockError(RayError):
    """Every task and actor is waiting, and none of the waits can end."""


class InfeasibleError(RayError):
    """No machine can ever satisfy the resource request."""


class ObjectLostError(RayError):
    """The object is no longer stored: its machine disconnected, or its spill file was deleted."""


class ObjectStoreFullError(RayError):
    """The object fits neither in memory nor on disk."""


class RaySystemError(RayError):
    """The node process has exited, or the connection to it is closed."""


class ScriptStateError(RayError):
    """A task used a value of the script that could not be sent to its process."""
