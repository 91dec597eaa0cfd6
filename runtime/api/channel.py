"""The channel from a running task to its submitter."""

import time
from collections import deque
from functools import cached_property, partial
from typing import Any, NamedTuple

from runtime.api.client import Client
from runtime.api.refs import ObjectRef
from runtime.api.session import get_client
from runtime.api.task_context import get_running_task
from runtime.objects.serialization import Packed, dumps, pack, unpack
from runtime.protocol.messages import (
    AnswerQuestion,
    AnswerReply,
    CallInDriver,
    SendToSubmitter,
    TaskEnded,
    TaskEvent,
    TaskMessage,
    TaskStarted,
)
from runtime.units import parse_duration


class Start(NamedTuple):
    """The value of a "started" event."""

    time: float
    queued_s: float
    cpus: float
    gpus: list[str]
    barrier_s: float  # The part of `queued_s` that was spent in the GPU barrier.
    gpu_concurrency: int | None = None  # With num_gpus="auto", how many tasks may share its GPU.


class Usage(NamedTuple):
    """The value of an "ended" event, in bytes."""

    peak_memory: int
    peak_gpu_memory: int | None = None


class Event:
    """An event of the task `ref`. `kind` is "started" (for each attempt), "message", "question" or "ended"."""

    def __init__(self, ref: ObjectRef[Any], event: TaskEvent) -> None:
        self.ref = ref
        match event:
            case TaskMessage():
                self.kind = "question" if event.request_id else "message"
                self._message = event
                self._container: object = event.container_id and ObjectRef(event.container_id)
            case TaskStarted():
                self.kind = "started"
                self.value = Start(
                    time.time(),
                    event.queued_seconds,
                    event.cpus,
                    event.gpu_ids,
                    event.barrier_seconds,
                    event.gpu_concurrency,
                )
            case TaskEnded():
                self.kind = "ended"
                self.value = Usage(event.peak_memory, event.peak_gpu_memory)

    @cached_property
    def value(self) -> Any:
        """What the task sent or asked, a `Start` or a `Usage`."""
        return unpack(self._message.value)

    def answer(self, value: Any) -> None:
        """Make the task's `ask` return `value`."""
        if self.kind != "question":
            raise ValueError(f"Only a question can be answered, and this event is {self.kind!r}.")
        client, packed, question = get_client(), pack(value, "The answer"), self._message
        container_id = _create_container_id(client, packed)
        client.connection.send(
            AnswerQuestion(question.asker_id, question.request_id, packed.value, container_id)
        )

    def __repr__(self) -> str:
        return f"Event({self.kind!r}, {self.ref!r})"


class Inbox:
    """Receives the events of tasks submitted with `.options(inbox=...)`, in order for each task."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._unfinished_ids: set[int] = set()
        self._is_woken = False
        self._client: Client | None = None

    @property
    def pending(self) -> bool:
        """Whether `get` would return an event without reading the socket."""
        return bool(self._events)

    def get(self, timeout: float | None = None) -> Event | None:
        """Return the next event, or None after `timeout` or `wake`. A task releases its CPUs meanwhile."""
        if not self._events:
            self._client = self._client or get_client()
            seconds = None if timeout is None else parse_duration(timeout, "timeout")
            self._client.connection.wait_until(
                self._can_return, seconds, self._unfinished_ids, release_cpus=seconds != 0
            )
            if not self._events:
                self._is_woken = False
                return None
        return self._events.popleft()

    def wake(self) -> None:
        """Make the current or next `get` return None. Safe in a signal handler and from any thread."""
        self._is_woken = True
        if self._client:
            self._client.connection.wake_reader()

    def add_task(self, client: Client, ref: ObjectRef[Any]) -> None:
        """Receive the events of the task that is about to be submitted for `ref`."""
        self._client = client
        self._unfinished_ids.add(ref.id)
        client.event_listeners[ref.id] = partial(self._handle_event, ref)

    def _can_return(self) -> bool:
        return self._is_woken or bool(self._events)

    def _handle_event(self, ref: ObjectRef[Any], event: TaskEvent) -> None:
        if type(event) is TaskEnded:
            self._unfinished_ids.discard(ref.id)
        self._events.append(Event(ref, event))

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an Inbox belongs to the process that made it")


def send(value: Any) -> None:
    """Send a message to this task's submitter. It has left the process when this returns."""
    _send_to_submitter(get_client(), value, request_id=0)


def ask(value: Any) -> Any:
    """Send a question to this task's submitter, and return the answer. The task keeps its CPUs."""
    client = get_client()
    request_id = client.connection.new_request_id()
    _send_to_submitter(client, value, request_id)
    reply = client.connection.wait_for_reply(request_id, awaited_ids=())
    assert isinstance(reply, AnswerReply)
    _container: object = reply.container_id and ObjectRef(reply.container_id)  # Freed after the unpacking.
    return unpack(reply.value)


def tell_driver(target: str, *arguments: Any) -> None:
    """Have the driver call "module:function" in the thread that prints workers' output, as for a display.

    The function must be quick, and must not wait for the runtime.
    """
    get_client().connection.send(CallInDriver(target, dumps(arguments)))


def _send_to_submitter(client: Client, value: Any, request_id: int) -> None:
    task = get_running_task()
    if not (task and task.options.has_inbox):
        raise RuntimeError(
            "send() and ask() work only in a task that was submitted with .options(inbox=...)."
        )
    packed = pack(value, "The message")
    client.connection.send(
        SendToSubmitter(task.id, packed.value, _create_container_id(client, packed), request_id)
    )


def _create_container_id(client: Client, packed: Packed) -> int:
    return client.new_object_id() if packed.references else 0
