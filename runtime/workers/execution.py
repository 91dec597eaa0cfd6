"""Calls the user's code for one task or actor call, and serializes its results."""

import pickle
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from runtime.api.client import Client, get_call_site
from runtime.api.generators import ITEM_OVERHEAD_BYTES, STREAM_WINDOW_BYTES, DynamicObjectRefGenerator
from runtime.api.refs import store_object
from runtime.api.task_context import RunningTask
from runtime.machine.gpus.errors import add_gpu_notes, is_gpu_out_of_memory
from runtime.objects.errors import wrap_task_error
from runtime.objects.serialization import Packed, pack, unpack
from runtime.protocol.messages import YieldItem
from runtime.protocol.records import STREAMING, Assignment, Failure, RetryHints, ValueKind, make_failure

_MAX_SUMMARY_LENGTH = 4000  # Of the traceback that the node prints if no client reads the error.


class TaskResult:
    """The serialized results of an attempt. It keeps alive the objects that `values` refer to."""

    __slots__ = ("packed_values", "retry_hints", "values")

    def __init__(self, packed_values: list[Packed], retry_hints: RetryHints | None = None) -> None:
        self.packed_values = packed_values
        self.values = [packed.value for packed in packed_values]
        self.retry_hints = retry_hints


class StreamWriter:
    """Sends a generator's items to its submitter."""

    def __init__(self, client: Client, task: RunningTask) -> None:
        self._client, self._task = client, task
        self._item_count = 0
        self._sent_bytes = 0

    def send_item(self, item: Any) -> None:
        """Serialize and send the next item."""
        client, packed = self._client, pack(item, f"An item of {self._task.options.name}")
        client.connection.send(
            YieldItem(self._task.id, self._item_count, packed.value, client.new_object_id())
        )
        self._item_count += 1
        self._sent_bytes += packed.value.size + ITEM_OVERHEAD_BYTES

    def can_continue(self) -> bool:
        """Return whether the submitter has read enough for another item, or has cancelled the task."""
        return self._sent_bytes - self._task.consumed_bytes < STREAM_WINDOW_BYTES or self._task.is_cancelled


def call_function(function: Callable[..., Any], assignment: Assignment) -> Any:
    """Call `function` with the assignment's arguments, in which dependencies are replaced by their values."""
    args, kwargs, dependency_keys = unpack(assignment.arguments)
    if dependency_keys:
        args = list(args)
        for key, value in zip(dependency_keys, assignment.dependencies, strict=True):
            (args if isinstance(key, int) else kwargs)[key] = unpack(value)
    return function(*args, **kwargs)


def pack_return_value(client: Client, task: RunningTask, value: Any) -> TaskResult:
    """Serialize what the function returned, according to `num_returns`. This runs a generator's body."""
    options = task.options
    if options.num_returns == STREAMING:
        _stream_items(client, task, value)
    elif options.has_dynamic_returns:
        value = _store_items(task, value)
    elif options.num_returns > 1:
        return _pack_multiple_results(task, value)
    return TaskResult([pack(value if options.num_returns == 1 else None, f"The result of {options.name}")])


def pack_exception(task: RunningTask, error: BaseException) -> TaskResult:
    """Serialize an exception that the user's code raised."""
    options = task.options
    retryable = options.retry_on is not None and isinstance(error, pickle.loads(options.retry_on))
    gpu_out_of_memory = options.resources.uses_gpu and is_gpu_out_of_memory(error)
    add_gpu_notes(error)
    task_error = wrap_task_error(options.name, error)
    packed = pack(task_error, "The exception", ValueKind.RAISED)
    summary = (
        f"{options.name} raised an exception.\n{task_error.traceback_str.rstrip()[-_MAX_SUMMARY_LENGTH:]}"
    )
    packed.value = replace(packed.value, failure=Failure("RayTaskError", summary))
    return TaskResult(
        [packed], RetryHints(retryable, gpu_out_of_memory) if retryable or gpu_out_of_memory else None
    )


def pack_failure(error_type: str, message: str) -> TaskResult:
    """Return a result that raises `runtime.exceptions.<error_type>`."""
    return TaskResult([Packed(make_failure(error_type, message), [], [])])


def pack_cancellation(task: RunningTask) -> TaskResult:
    """Return a result that raises TaskCancelledError."""
    return pack_failure("TaskCancelledError", f"{task.options.name} was cancelled.")


def _stream_items(client: Client, task: RunningTask, items: Iterable[Any]) -> None:
    writer, connection = StreamWriter(client, task), client.connection
    for item in items:
        writer.send_item(item)
        del item
        if task.options.method:  # An actor's call gets no signal when it is cancelled.
            connection.poll()
        connection.wait_until(writer.can_continue, release_cpus=True)
        if task.is_cancelled:
            break
    if isinstance(items, Generator):
        items.close()


def _store_items(task: RunningTask, items: Iterable[Any]) -> DynamicObjectRefGenerator:
    """As on Ray, an exception after the first item becomes the last item."""
    site, refs = get_call_site(0), []
    try:
        for item in items:
            refs.append(store_object(pack(item, f"An item of {task.options.name}"), site))
    except Exception as error:
        result = pack_exception(task, error)
        if result.retry_hints or not refs:
            raise
        refs.append(store_object(result.packed_values[0], site))
    return DynamicObjectRefGenerator(refs)


def _pack_multiple_results(task: RunningTask, value: Any) -> TaskResult:
    """The results that a generator has yielded stay valid if it then raises or ends early."""
    name, expected_count = task.options.name, task.options.num_returns
    packed_values: list[Packed] = []
    try:
        for item in islice(value if isinstance(value, Iterable) else [value], expected_count + 1):
            packed_values.append(pack(item, f"A result of {name}"))
        if len(packed_values) != expected_count:
            actual_count = "more" if len(packed_values) > expected_count else len(packed_values)
            raise ValueError(f"{name} has num_returns={expected_count}, but returned {actual_count}.")
    except Exception as error:
        if not isinstance(value, Generator) or len(packed_values) >= expected_count:
            raise
        result = pack_exception(task, error)
        error_values = result.packed_values * (expected_count - len(packed_values))
        return TaskResult(packed_values + error_values, result.retry_hints)
    return TaskResult(packed_values)
