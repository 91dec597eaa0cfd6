"""The events that a task sends its submitter: its start, messages, questions, yielded items and its end."""

from collections import defaultdict

from msgspec import Struct

from runtime.protocol import messages
from runtime.protocol.records import UNIT, Value
from runtime.scheduler.instructions import Outbox
from runtime.scheduler.machines import Machine
from runtime.scheduler.objects import ObjectEntry, ObjectKind, ObjectTable
from runtime.scheduler.records import Attempt, Task, TaskState

_UNLIMITED_BYTES = 1 << 62


class _Stream(Struct, eq=False):
    task: Task
    item_count: int = 0
    consumed_bytes: int = 0
    is_abandoned: bool = False  # The submitter has dropped the generator, and reads no more items.


class StreamTable:
    """The open streams. One is open from its task's submission until its results are published."""

    def __init__(self, objects: ObjectTable, outbox: Outbox) -> None:
        self._objects = objects
        self._outbox = outbox
        self._streams: dict[int, _Stream] = {}
        self._tasks_by_submitter: defaultdict[int, dict[int, Task]] = defaultdict(dict)

    def open(self, task: Task) -> None:
        """Open the stream of a new task."""
        self._streams[task.id] = _Stream(task)
        self._tasks_by_submitter[task.submitter_id][task.id] = task

    def close(self, task: Task) -> None:
        """Send the task's last event, if its stream is still open."""
        if self._streams.pop(task.id, None):
            del self._tasks_by_submitter[task.submitter_id][task.id]
            ended = messages.TaskEnded(task.id, task.peak_memory, task.peak_gpu_memory)
            self._outbox.send(task.submitter_id, ended)

    def remove_submitter(self, client_id: int) -> list[Task]:
        """Close the streams of a disconnected client, and return their tasks."""
        tasks = self._tasks_by_submitter.pop(client_id, {})
        for task_id in tasks:
            del self._streams[task_id]
        return list(tasks.values())

    def abandon(self, task_id: int) -> Task | None:
        """Discard the generator's further items and stop throttling it. Return its task if it is open."""
        stream = self._streams.get(task_id)
        if stream is None:
            return None
        stream.is_abandoned = True
        self.record_consumption(task_id, _UNLIMITED_BYTES)
        return stream.task

    def get_consumed_bytes(self, task: Task) -> int:
        """Return the size of the items that the submitter has read."""
        stream = self._streams.get(task.id)
        return stream.consumed_bytes if stream else 0

    def record_consumption(self, task_id: int, consumed_bytes: int) -> None:
        """Forward the submitter's progress to the generator, which waits while it is too far ahead."""
        if stream := self._streams.get(task_id):
            stream.consumed_bytes = max(stream.consumed_bytes, consumed_bytes)
            attempt = stream.task.host_attempt
            if (
                stream.consumed_bytes
                and stream.task.state is TaskState.RUNNING
                and attempt
                and attempt.client_id
            ):
                self._outbox.send(attempt.client_id, messages.StreamConsumed(task_id, stream.consumed_bytes))

    def send_started(self, attempt: Attempt, machine: Machine, now: float) -> None:
        """Notify the submitter that an attempt has received its resources."""
        task, gpu_ids = attempt.task, list(attempt.allocation.gpu_ids)
        queued_seconds = now - task.queued_at
        barrier_seconds = min(queued_seconds, machine.barrier_seconds) if gpu_ids else 0.0
        cpus = attempt.request.cpus / UNIT
        concurrency = machine.get_gpu(gpu_ids[0]).auto_concurrency if attempt.request.gpu_auto else None
        started = messages.TaskStarted(task.id, queued_seconds, cpus, gpu_ids, barrier_seconds, concurrency)
        self._outbox.send(task.submitter_id, started)

    def forward_message(self, client_id: int, message: messages.SendToSubmitter) -> bool:
        """Forward a message or a question. Return False if the stream is closed."""
        stream = self._get_running_stream(message.task_id)
        if stream is None:
            return False
        task = stream.task
        self._store_object(task, task.submitter_id, message.container_id, message.value)
        self._outbox.send(
            task.submitter_id,
            messages.TaskMessage(task.id, message.value, message.container_id, client_id, message.request_id),
        )
        return True

    def forward_answer(self, asking_task: Task, answer: messages.AnswerQuestion) -> None:
        """Forward the submitter's answer to the client that asked."""
        self._store_object(asking_task, answer.asker_id, answer.container_id, answer.value)
        reply = messages.AnswerReply(answer.request_id, value=answer.value, container_id=answer.container_id)
        self._outbox.send(answer.asker_id, reply)

    def forward_item(self, item: messages.YieldItem) -> None:
        """Store a generator's item as an object that the submitter holds."""
        stream = self._get_running_stream(item.task_id)
        # A retry yields again the items that the submitter already has.
        if stream and item.index == stream.item_count and not stream.is_abandoned:
            stream.item_count += 1
            task, value = stream.task, item.value
            self._store_object(task, task.submitter_id, item.object_id, value)
            self._outbox.send(
                task.submitter_id,
                messages.TaskItem(task.id, item.object_id, value if value.is_inline else None, value.size),
            )

    def check_invariants(self) -> None:
        """Assert that only unfinished tasks have open streams, and that the index by submitter agrees."""
        assert all(stream.task.state is not TaskState.ENDED for stream in self._streams.values())
        assert self._streams.keys() == {id for tasks in self._tasks_by_submitter.values() for id in tasks}

    def _get_running_stream(self, task_id: int) -> _Stream | None:
        stream = self._streams.get(task_id)
        return stream if stream and stream.task.state is TaskState.RUNNING else None

    def _store_object(self, task: Task, holder_id: int, object_id: int, value: Value) -> None:
        if object_id:
            self._objects.put(ObjectEntry(object_id, ObjectKind.YIELDED, task.site), holder_id, value)
