"""The unfinished tasks, and the transition table through which every change of `Task.state` goes."""

from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import count

from runtime.protocol.messages import Submission
from runtime.protocol.records import STREAMING, Assignment, Value, ValueKind
from runtime.scheduler.nesting import InstanceLimiter
from runtime.scheduler.objects import OBJECT_LOST, ObjectEntry, ObjectKind, ObjectTable
from runtime.scheduler.queue import TaskQueue
from runtime.scheduler.records import ErrorRecord, Task, TaskState
from runtime.scheduler.streams import StreamTable
from runtime.scheduler.timers import TimerKind, Timers


class TaskTable:
    """Keeps the queue, the task tree, results and pins consistent with each task's state."""

    def __init__(
        self,
        objects: ObjectTable,
        queue: TaskQueue,
        limiter: InstanceLimiter,
        streams: StreamTable,
        timers: Timers,
    ) -> None:
        self.by_id: dict[int, Task] = {}
        self._objects = objects
        self._queue = queue
        self._limiter = limiter
        self._streams = streams
        self._timers = timers
        self._sequence_numbers = count(1)

    def add(self, client_id: int, submission: Submission, parent: Task | None) -> Task:
        """Add a waiting task. It pins its arguments, and its function or actor."""
        options, site = _intern(submission.options), _intern(submission.site)
        sequence_number = next(self._sequence_numbers)
        task = self.by_id[submission.task_id] = Task(
            submission.task_id,
            options,
            options.resources,
            options.has_inbox or options.num_returns == STREAMING,
            submission.arguments,
            submission.dependencies,
            site,
            client_id,
            sequence_number,
            parent.root_number if parent else sequence_number,
            (parent.priority if parent else 0) if options.priority is None else options.priority,
        )
        task.pinned_ids = self._objects.pin(
            (submission.target_id, *submission.dependencies, *submission.arguments.references)
        )
        kind = ObjectKind.ACTOR if options.actor else ObjectKind.RESULT
        for object_id in task.result_ids:
            self._objects.add_entry(ObjectEntry(object_id, kind, site, task.id, (client_id,)), client_id)
        if parent:
            task.parent, task.depth = parent, parent.depth + 1
            task.parent_call = parent.actor.calls.get(submission.parent_call_id) if parent.actor else None
            for owner in filter(None, (parent, task.parent_call)):
                owner.children = owner.children or set()
                owner.children.add(task)
        if task.has_stream:
            self._streams.open(task)
        return task

    def get_producer(self, object_id: int) -> Task | None:
        """Return the unfinished task whose result the object is."""
        entry = self._objects.entries.get(object_id)
        return self.by_id.get(entry.producer_id if entry else object_id)

    def transition(self, task: Task, state: TaskState) -> None:
        """Change the task's state, and run the steps that `TRANSITIONS` lists for that change."""
        steps = TRANSITIONS.get((task.state, state))
        if steps is None:
            raise RuntimeError(f"Invalid transition of {task!r} to the state {state}.")
        task.state = state
        for step in steps:
            step(self, task)

    def make_assignment(self, task: Task) -> Assignment:
        """Return what a worker needs to run a task that has just entered the running state."""
        return Assignment(
            task.id,
            task.options,
            task.arguments,
            [self._objects.get_value(object_id) or OBJECT_LOST for object_id in task.dependencies],
            task.attempt_count - 1,
            task.depth,
            task.priority,
            task.actor.saved_state if task.actor and task.is_actor else None,
            self._streams.get_consumed_bytes(task) if task.has_stream else 0,
        )

    def finish(self, task: Task, values: list[Value]) -> None:
        """End the task with `values`, or with `TaskCancelledError` if it is cancelled."""
        if task.cancel_scope:
            values = [task.make_cancelled_error()]
        self.publish_results(task, values)
        self.transition(task, TaskState.ENDED)

    def publish_results(self, task: Task, values: list[Value]) -> None:
        """Resolve the task's objects and close its stream. A single value stands for all its results."""
        last_value = values[-1]  # If a generator raised, its earlier values are valid.
        record = None if last_value.kind is ValueKind.RETURNED else _get_error_record(task, last_value)
        for index, object_id in enumerate(task.result_ids):
            value = values[index % len(values)]
            self._objects.resolve(object_id, value, None if value.kind is ValueKind.RETURNED else record)
        # An actor's own error is reported with its calls, or once its handles are dropped.
        if record and not task.is_actor:
            self._objects.report_if_unhandled(record)
        if task.has_stream:
            self._streams.close(task)

    def reorder(self, task: Task) -> None:
        """Reinsert the task, if it is queued, after a change to its order or its scheduling class."""
        if task.state is TaskState.QUEUED:
            self._queue.remove(task)
            self._queue.add(task)

    def renumber(self, task: Task) -> None:
        """Order a task that is not queued as if it had been submitted now."""
        task.sequence_number = next(self._sequence_numbers)
        if not task.parent:
            task.root_number = task.sequence_number

    def release_arguments(self, task: Task, kept_ids: Collection[int] = ()) -> None:
        """Unpin the arguments of a task that will not run again, whose record its children may keep alive."""
        pinned_ids = task.pinned_ids
        task.pinned_ids = tuple(id for id in pinned_ids if id in kept_ids) if kept_ids else ()
        task.arguments, task.dependencies = OBJECT_LOST, ()
        self._objects.unpin([id for id in pinned_ids if id not in kept_ids] if kept_ids else pinned_ids)

    def check_invariants(self) -> None:
        """Assert that each task's state agrees with the queue, its attempt, its parent and its timer."""
        tasks = self.by_id.values()
        self._queue.check_invariants({task for task in tasks if task.state is TaskState.QUEUED})
        self._limiter.check_invariants(tasks)
        for task in tasks:
            assert task.state is not TaskState.ENDED, task
            assert bool(task.attempt) == (task.state is TaskState.RUNNING and not task.options.method), task
            assert task.state is TaskState.WAITING or not task.missing_argument_count, task
            assert task.state is TaskState.RUNNING or not task.cancel_scope, task
            for owner in filter(None, (task.parent, task.parent_call)):
                assert task in (owner.children or ()), task
        for task_id in self._timers.get_keys(TimerKind.TASK_TIMEOUT):
            assert self.by_id[task_id].state is TaskState.RUNNING

    def _enqueue_task(self, task: Task) -> None:
        task.queued_at = now = self._timers.now
        self._queue.add(task)
        self._limiter.set_active(task, True, now)

    def _dequeue_task(self, task: Task) -> None:
        self._queue.remove(task)

    def _count_attempt(self, task: Task) -> None:
        task.attempt_count += 1

    def _cancel_timeout(self, task: Task) -> None:
        if task.options.timeout is not None:
            self._timers.cancel(TimerKind.TASK_TIMEOUT, task.id)

    def _remove_task(self, task: Task) -> None:
        del self.by_id[task.id]
        self._limiter.set_active(task, False, self._timers.now)
        if task.parent:
            for owner in (task.parent, task.parent_call):
                if owner and owner.children:
                    owner.children.discard(task)
        self.release_arguments(task)


TRANSITIONS: dict[tuple[TaskState, TaskState], tuple[Callable[[TaskTable, Task], None], ...]] = {
    # Tasks and actors.
    (TaskState.WAITING, TaskState.QUEUED): (TaskTable._enqueue_task,),
    (TaskState.QUEUED, TaskState.RUNNING): (TaskTable._dequeue_task, TaskTable._count_attempt),
    (TaskState.RUNNING, TaskState.QUEUED): (TaskTable._enqueue_task,),  # A retry or a restart.
    (TaskState.QUEUED, TaskState.ENDED): (TaskTable._dequeue_task, TaskTable._remove_task),
    # Evictable actors.
    (TaskState.RUNNING, TaskState.EVICTED): (),
    (TaskState.EVICTED, TaskState.QUEUED): (TaskTable._enqueue_task,),
    (TaskState.EVICTED, TaskState.ENDED): (TaskTable._remove_task,),
    # Actor calls, which hold no resources and are never queued.
    (TaskState.WAITING, TaskState.RUNNING): (TaskTable._count_attempt,),
    (TaskState.RUNNING, TaskState.WAITING): (TaskTable._cancel_timeout,),  # A retry.
    # All three.
    (TaskState.WAITING, TaskState.ENDED): (TaskTable._remove_task,),
    (TaskState.RUNNING, TaskState.ENDED): (TaskTable._cancel_timeout, TaskTable._remove_task),
}


def _get_error_record(task: Task, error: Value) -> ErrorRecord | None:
    """Return None for an error that the user asked for, by `cancel` or by ending an actor."""
    error_type = error.failure.error_type if error.failure else ""
    if task.actor and error is task.actor.death_cause:
        return task.actor.death_record
    return (
        None
        if error_type in ("TaskCancelledError", "ActorDiedError")
        else ErrorRecord(error, is_handled=task.is_error_observed)
    )


@lru_cache(maxsize=1024)
def _intern[T](value: T) -> T:
    """Return an equal value seen before, so that a million queued tasks don't each keep a copy."""
    return value
