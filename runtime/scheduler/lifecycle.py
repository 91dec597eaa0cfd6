"""The life of a task: submission, arguments, attempts, retries, timeouts and cancellation."""

from runtime.protocol import messages
from runtime.protocol.records import Value, ValueKind, make_failure
from runtime.scheduler import events, gpu_selection
from runtime.scheduler.actors import ActorTable
from runtime.scheduler.attempts import AttemptTable
from runtime.scheduler.explain import describe_infeasible_request
from runtime.scheduler.instructions import Outbox, StartAttempt, StopAttempt
from runtime.scheduler.machine_index import MachineIndex
from runtime.scheduler.objects import OBJECT_LOST, ObjectEntry, ObjectTable
from runtime.scheduler.records import Allocation, Attempt, CancelScope, Task, TaskState
from runtime.scheduler.streams import StreamTable
from runtime.scheduler.tasks import TaskTable

MAX_DEPTH = 200
MAX_UNFINISHED_TASKS = 5_000_000  # Including actor calls. Each takes about a kilobyte in the node.
# Reruns after a lost machine that use no retry. A task that destroys its machine must not destroy them all.
_MAX_LOST_MACHINE_RERUNS = 3


class TaskLifecycle:
    """Decides each task's next state from what its submitter and its attempts report."""

    def __init__(
        self,
        tasks: TaskTable,
        attempts: AttemptTable,
        actors: ActorTable,
        objects: ObjectTable,
        streams: StreamTable,
        machines: MachineIndex,
        outbox: Outbox,
    ) -> None:
        self._tasks = tasks
        self._attempts = attempts
        self._actors = actors
        self._objects = objects
        self._streams = streams
        self._machines = machines
        self._outbox = outbox

    # Submission

    def submit_task(self, client_id: int, submission: messages.SubmitTask) -> None:
        """Add a task or an actor. It fails at once if it can never start."""
        task = self._add_task(client_id, submission)
        if task.options.actor:
            self._actors.add(task, task.options.actor)
        function_entry = self._objects.entries.get(submission.target_id)
        if not function_entry or not function_entry.program:
            self.fail(task, OBJECT_LOST)
        elif task.depth > MAX_DEPTH and task.count_unfinished_ancestors() > MAX_DEPTH:
            message = (
                f"The {task.label} is nested more than {MAX_DEPTH} tasks deep. Check that its recursion ends."
            )
            self.fail(task, make_failure("InfeasibleError", message))
        elif not (self._machines.cluster_status or self._machines.get_feasible_machines(task.request)):
            self.fail_infeasible(task)
        else:
            task.program, task.program_id = function_entry.program, submission.target_id
            self._wait_for_arguments(task)

    def submit_call(self, client_id: int, submission: messages.CallActor) -> None:
        """Add a call to an actor."""
        call = self._add_task(client_id, submission)
        if actor := self._actors.by_id.get(submission.target_id):
            self._actors.add_call(actor, call)
            if call.state is TaskState.WAITING:
                self._wait_for_arguments(call)
        else:
            message = f"The actor of {call.label} ended before the last shutdown()."
            self.fail(call, make_failure("ActorDiedError", message))

    def resolve_argument(self, task: Task, entry: ObjectEntry) -> None:
        """Count one ready argument. If it is an error, the task fails with that error."""
        if task.state is not TaskState.WAITING:
            return
        assert entry.value
        if entry.value.kind is ValueKind.RETURNED:
            self._count_ready_argument(task)
            return
        if entry.error_record:
            entry.error_record.is_handled = True  # From here on, the task's own result carries it.
        self.fail(task, entry.value)

    def set_priority(self, task: Task, priority: int) -> None:
        """Set the priority of `task`, and of the descendants that inherit theirs."""
        for target in [task, *task.get_descendants(include_actors=True)]:
            if target is task or target.options.priority is None:
                target.priority = priority
                self._tasks.reorder(target)

    # Attempts

    def start_attempt(self, task: Task, allocation: Allocation, now: float) -> Attempt:
        """Allocate the resources of a queued task, and instruct its machine to run it."""
        self._tasks.transition(task, TaskState.RUNNING)
        attempt = self._attempts.allocate(task, allocation)
        if task.has_stream:
            self._streams.send_started(attempt, self._attempts.get_machine(attempt), now)
        self._outbox.instructions.append(
            StartAttempt(
                attempt.id,
                allocation.machine_id,
                allocation.gpu_ids,
                allocation.gpu_fraction,
                task.program,
                task.program_id,
                self._objects.get_value(task.program_id) or OBJECT_LOST,
                self._objects.get_value(task.program.sources) or OBJECT_LOST,
                self._tasks.make_assignment(task),
            )
        )
        return attempt

    def handle_finished(self, event: events.AttemptFinished) -> None:
        """End the task with the attempt's values, or retry it if it raised a retryable error."""
        attempt = self._record_outcome(event)
        task, hints = attempt.task, event.retry_hints
        if task.actor:
            self._actors.handle_exit(task.actor, event.values[0])
        elif hints and hints.gpu_out_of_memory and attempt.has_shared_gpu and not task.cancel_scope:
            self._retry_with_larger_gpu_fraction(attempt)
        elif hints and hints.retryable and task.consume_retry():
            self._tasks.transition(task, TaskState.QUEUED)
        else:
            self._finish_task(task, event.values)
        self._unpin_results(attempt)

    def handle_crashed(self, event: events.AttemptCrashed) -> None:
        """Retry or fail the task of an attempt whose process has died."""
        attempt = self._record_outcome(event)
        task, cause = attempt.task, attempt.kill_reason or event.cause
        self._unpin_results(attempt)
        self._stop_orphaned_children(task)
        if task.actor:
            self._actors.handle_crash(task.actor, cause)
        elif (
            event.gpu_out_of_memory
            and attempt.has_shared_gpu
            and not (task.cancel_scope or attempt.kill_reason)
        ):
            self._retry_with_larger_gpu_fraction(attempt)
        elif not task.cancel_scope and (
            attempt.is_preempted or (not attempt.kill_reason and task.consume_retry())
        ):
            self._tasks.transition(task, TaskState.QUEUED)
        else:
            self._finish_task(task, [cause])

    def handle_rejected(self, event: events.AttemptRejected) -> None:
        """Queue the task again without using a retry, unless it was to be stopped anyway."""
        attempt = self._attempts.by_id[event.attempt_id]
        task = attempt.task
        if attempt.kill_reason or task.cancel_scope:
            self.handle_crashed(events.AttemptCrashed(attempt.id, task.make_cancelled_error()))
            return
        self._attempts.record_outcome(attempt)
        self._stop_orphaned_children(task)
        if attempt.client_id is None:
            task.attempt_count -= 1
        if task.actor:
            self._actors.requeue(task.actor)
        else:
            self._tasks.transition(task, TaskState.QUEUED)

    def handle_lost_machine(self, attempt: Attempt, reason: str) -> None:
        """Treat an attempt on a lost machine as crashed."""
        task = attempt.task
        # A submitter with an inbox is told of each start, and so can resume the task from a checkpoint.
        if (
            task.options.has_inbox
            and task.lost_machine_count < _MAX_LOST_MACHINE_RERUNS
            and not attempt.kill_reason
        ):
            task.lost_machine_count += 1
            attempt.is_preempted = True
        message = f"The machine that ran {task.options.name} was lost: {reason}."
        self.handle_crashed(events.AttemptCrashed(attempt.id, make_failure("WorkerCrashedError", message)))

    def handle_call_finished(self, client_id: int, message: messages.ActorCallFinished) -> None:
        """End or retry an actor call."""
        actor = self._actors.find_by_client(client_id)
        if actor and (call := actor.sent_calls.get(message.task_id)):
            if message.retry_hints and message.retry_hints.retryable and call.consume_retry():
                self._actors.retry_call(actor, call)
            else:
                self._finish_task(call, message.values)

    # Stopping

    def cancel(self, task: Task, force: bool, recursive: bool) -> None:
        """Cancel a task or an actor call. Its result is `TaskCancelledError`, whatever its code returns."""
        if task.is_actor:
            return
        scope = CancelScope.DESCENDANTS if recursive else CancelScope.TASK
        for target in [task, *(task.get_descendants(include_actors=False) if recursive else ())]:
            self._cancel_single_task(target, force, scope)

    def close_stream(self, task_id: int) -> None:
        """Cancel a generator that its submitter has dropped, once no client can wait for its completion."""
        if task := self._streams.abandon(task_id):
            if entry := self._objects.entries.get(task_id):
                entry.is_watched = True
            else:
                self.cancel_abandoned_generator(task.id)

    def cancel_abandoned_generator(self, task_id: int) -> None:
        """Cancel only the generator: its yielded items may refer to the results of its children."""
        if (task := self._tasks.by_id.get(task_id)) and not task.cancel_scope:
            self._cancel_single_task(task, False, CancelScope.TASK)

    def time_out(self, task_id: int) -> None:
        """Kill a task or an actor call that has reached its timeout."""
        task = self._tasks.by_id[task_id]
        error = make_failure(
            "TaskTimeoutError",
            f"The {task.label} was stopped after its timeout of {task.options.timeout:g} s. "
            "Raise timeout= if it needs longer.",
        )
        if task.actor:
            self._actors.time_out_call(task.actor, task, error)
        elif task.attempt:
            self._attempts.kill(task.attempt, error)

    def fail_infeasible(self, task: Task) -> None:
        """Fail a task whose request no machine can satisfy."""
        self.fail(task, make_failure("InfeasibleError", describe_infeasible_request(task, self._machines)))

    def fail(self, task: Task, error: Value) -> None:
        """End a task, an actor or a call that has no attempt."""
        if task.is_actor and task.actor:
            self._actors.finish(task.actor, error, is_unexpected=True)
        else:
            self._finish_task(task, [error])

    def _add_task(self, client_id: int, submission: messages.Submission) -> Task:
        attempt = self._attempts.by_client.get(client_id)
        return self._tasks.add(client_id, submission, attempt.task if attempt else None)

    def _wait_for_arguments(self, task: Task) -> None:
        if len(self._tasks.by_id) > MAX_UNFINISHED_TASKS:
            message = (
                f"A run can have {MAX_UNFINISHED_TASKS:,} unfinished tasks and actor calls, and more are refused. "
                "Submit them in batches, with wait() between, or give each more work."
            )
            self._outbox.notify_once("queue length", message)
            self.fail(task, make_failure("InfeasibleError", message))
            return
        # The extra one keeps the task waiting until this loop has seen every dependency.
        task.missing_argument_count = 1 + len(task.dependencies)
        for object_id in task.dependencies:
            entry = self._objects.entries.get(object_id)
            if entry is None:
                self.fail(task, OBJECT_LOST)
            elif entry.value:
                self.resolve_argument(task, entry)
            else:
                entry.dependents = entry.dependents or []
                entry.dependents.append(task)
            if task.state is TaskState.ENDED:
                return
        self._count_ready_argument(task)

    def _count_ready_argument(self, task: Task) -> None:
        task.missing_argument_count -= 1
        if task.missing_argument_count:
            return
        if task.options.method and task.actor:
            self._actors.mark_call_ready(task.actor, task)
        else:
            self._tasks.transition(task, TaskState.QUEUED)

    def _record_outcome(self, event: events.AttemptFinished | events.AttemptCrashed) -> Attempt:
        attempt = self._attempts.by_id[event.attempt_id]
        self._attempts.record_outcome(attempt)
        task = attempt.task
        task.peak_memory = event.peak_memory
        if event.peak_gpu_memory is not None:
            task.peak_gpu_memory = max(task.peak_gpu_memory or 0, event.peak_gpu_memory)
        return attempt

    def _retry_with_larger_gpu_fraction(self, attempt: Attempt) -> None:
        task = attempt.task
        gpu = self._attempts.get_machine(attempt).get_gpu(attempt.allocation.gpu_ids[0])
        task.request = gpu_selection.get_retry_request(task.request, gpu)
        self._outbox.notify_once(
            ("GPU memory", task.program.code),
            f"The {task.label} ran out of memory on a shared GPU, and will run again with more of the GPU.",
        )
        self._tasks.transition(task, TaskState.QUEUED)

    def _unpin_results(self, attempt: Attempt) -> None:
        if attempt.pinned_ids:
            self._objects.unpin(attempt.pinned_ids)
            attempt.pinned_ids = ()

    def _finish_task(self, task: Task, values: list[Value]) -> None:
        if task.actor:
            self._actors.finish_call(task.actor, task, values)
        else:
            self._tasks.finish(task, values)
        if task.children and task.cancel_scope is CancelScope.DESCENDANTS:
            # These were submitted after the cancellation. Cancelling them on arrival would have broken
            # cleanup code that waits for one; actor calls are left to finish for the same purpose.
            for child in task.get_children():
                if not (child.actor or child.cancel_scope):
                    self.cancel(child, force=False, recursive=True)

    def _cancel_single_task(self, task: Task, force: bool, scope: CancelScope) -> None:
        if task.state is TaskState.ENDED:
            return
        if task.cancel_scope is not CancelScope.DESCENDANTS:
            task.cancel_scope = scope
        attempt = task.host_attempt
        if task.state is not TaskState.RUNNING or attempt is None:
            self._finish_task(task, [])
        elif attempt.client_id is None or (force and not task.actor):
            self._attempts.kill(attempt, task.make_cancelled_error())
        elif task.actor:
            self._actors.interrupt_call(task.actor, task, attempt.client_id)
        else:
            self._outbox.send(attempt.client_id, messages.InterruptTask(task.id))
            self._outbox.instructions.append(StopAttempt(attempt.id, attempt.allocation.machine_id, False))

    def _stop_orphaned_children(self, task: Task) -> None:
        """Stop a dead attempt's actors, and the child tasks whose results no other client references."""
        self._actors.kill_children(task)
        for child in task.get_children():
            if not child.actor and not any(id in self._objects.entries for id in child.result_ids):
                self._cancel_single_task(child, True, CancelScope.TASK)
