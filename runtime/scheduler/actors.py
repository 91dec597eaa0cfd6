"""Actors: ordered calls, names, restarts and eviction."""

from collections import deque
from itertools import islice

from msgspec.structs import replace

from runtime.protocol import messages
from runtime.protocol.records import ActorOptions, Value, ValueKind, make_failure
from runtime.scheduler.attempts import AttemptTable
from runtime.scheduler.instructions import Outbox
from runtime.scheduler.nesting import InstanceLimiter
from runtime.scheduler.objects import ObjectTable
from runtime.scheduler.records import Actor, ActorPhase, Attempt, ErrorRecord, Task, TaskState
from runtime.scheduler.tasks import TaskTable
from runtime.scheduler.timers import Timers


class ActorTable:
    """The actors, and the dispatch of their calls."""

    def __init__(
        self,
        tasks: TaskTable,
        attempts: AttemptTable,
        objects: ObjectTable,
        limiter: InstanceLimiter,
        timers: Timers,
        outbox: Outbox,
    ) -> None:
        self.by_id: dict[int, Actor] = {}  # Includes dead actors while a handle can still call them.
        self.evictable: dict[int, Actor] = {}
        self._by_name: dict[tuple[str, str], Actor] = {}
        self._tasks = tasks
        self._attempts = attempts
        self._objects = objects
        self._limiter = limiter
        self._timers = timers
        self._outbox = outbox

    def add(self, task: Task, options: ActorOptions) -> None:
        """Create the actor whose lifetime is `task`."""
        actor = task.actor = self.by_id[task.id] = Actor(task, options)
        self._objects.entries[task.id].is_watched = True
        if options.name:
            self._by_name[options.namespace, options.name] = actor
        if options.evictable:
            self.evictable[task.id] = actor
        if options.detached:
            task.pinned_ids += self._objects.pin((task.id,))

    def find_by_name(self, namespace: str, name: str) -> Actor | None:
        """Return the live actor that has this name."""
        return self._by_name.get((namespace, name))

    def find_by_client(self, client_id: int) -> Actor | None:
        """Return the actor that runs in this client, unless it is being killed."""
        attempt = self._attempts.by_client.get(client_id)
        return attempt.task.actor if attempt and attempt.kill_reason is None else None

    # Calls

    def add_call(self, actor: Actor, call: Task) -> None:
        """Attach a new call. If the actor is dead, the call fails."""
        call.actor = actor
        actor.calls[call.id] = call
        if actor.death_cause:
            self.finish_call(actor, call, [actor.death_cause])
            return
        if actor.is_serial and (call.dependencies or call.submitter_id in actor.held_calls):
            actor.held_calls.setdefault(call.submitter_id, deque()).append(call)
        if len(actor.calls) == 1 and not actor.is_ready:
            self._tasks.reorder(actor.task)  # It is no longer dormant.

    def mark_call_ready(self, actor: Actor, call: Task) -> None:
        """Send a call whose arguments are ready, after the earlier calls of the same caller."""
        if call.submitter_id in actor.held_calls:
            self._release_held_calls(actor, call.submitter_id)
        else:
            actor.ready_calls.append(call)
        self._send_ready_calls(actor)

    def retry_call(self, actor: Actor, call: Task) -> None:
        """Send again a call that raised a retryable error."""
        self._recall_calls(actor, [call])
        self._send_ready_calls(actor)

    def finish_call(self, actor: Actor, call: Task, values: list[Value]) -> None:
        """End a call, and send those that waited for it."""
        self._tasks.finish(call, values)
        del actor.calls[call.id]
        actor.sent_calls.pop(call.id, None)
        actor.last_used_time = self._timers.now
        if call.submitter_id in actor.held_calls:
            self._release_held_calls(actor, call.submitter_id)
        if not actor.calls and not actor.is_ready:
            self._tasks.reorder(actor.task)
        if actor.ready_calls:
            self._send_ready_calls(actor)
        else:
            self.update_activity(actor)

    def interrupt_call(self, actor: Actor, call: Task, client_id: int) -> None:
        """Cancel a call that has been sent to the actor's process."""
        self._outbox.send(client_id, messages.InterruptTask(call.id))
        if not actor.options.is_async and call.id not in islice(
            actor.sent_calls, actor.options.max_concurrency
        ):
            # The process skips the call only after the earlier ones have ended, which may be never.
            self._tasks.publish_results(call, [call.make_cancelled_error()])

    def time_out_call(self, actor: Actor, call: Task, error: Value) -> None:
        """Fail the call and kill the actor's process, since nothing else stops a call in C code."""
        if attempt := actor.task.attempt:
            self._kill_process(actor, attempt, error)
        self.finish_call(actor, call, [error])

    # The actor's process

    def mark_constructed(self, actor: Actor) -> None:
        """Start sending calls to a process whose constructor has returned."""
        self._release_saved_state(actor)
        if not actor.options.max_restarts:
            self._tasks.release_arguments(actor.task, kept_ids=(actor.task.program_id, actor.task.id))
        actor.phase, actor.last_used_time = ActorPhase.READY, self._timers.now
        self._send_ready_calls(actor)

    def evict(self, actor: Actor) -> None:
        """Ask an idle actor to pickle its instance and exit."""
        attempt = actor.task.attempt
        assert attempt and attempt.client_id is not None
        actor.phase = ActorPhase.EVICTING
        self._outbox.send(attempt.client_id, messages.EvictActor())

    def cancel_eviction(self, actor: Actor, reason: str) -> None:
        """Keep an actor that cannot be pickled, and never try to evict it again."""
        if actor.phase is ActorPhase.EVICTING:
            actor.eviction_error = reason
            self._outbox.notify_once(
                ("evict", actor.task.options.name), f"The {actor.task.label} can't be evicted: {reason}"
            )
            self.mark_constructed(actor)

    def handle_exit(self, actor: Actor, value: Value) -> None:
        """The process has exited normally. `value` is its pickled instance, or why the actor ends."""
        phase, actor.phase = actor.phase, ActorPhase.UNAVAILABLE
        if phase is ActorPhase.EVICTING and value.kind is ValueKind.RETURNED and not actor.death_cause:
            actor.saved_state = replace(value, references=self._objects.pin(value.references))
            self._tasks.transition(actor.task, TaskState.EVICTED)
            self._send_ready_calls(actor)
        else:
            cause = value if value.failure else _make_death_error(actor, "has ended")
            # An actor that exits before it is ready has raised in its constructor.
            self.finish(actor, cause, is_unexpected=phase is ActorPhase.UNAVAILABLE)

    def handle_crash(self, actor: Actor, cause: Value) -> None:
        """The process has died. Restart the actor if `max_restarts` allows."""
        assert cause.failure
        actor.phase, error_type = ActorPhase.UNAVAILABLE, cause.failure.error_type
        if error_type in ("WorkerCrashedError", "TaskTimeoutError"):
            cause = _make_death_error(actor, f"died. {cause.failure.message}")
        if actor.death_cause or 0 <= actor.options.max_restarts <= actor.restart_count:
            self.finish(actor, cause, is_unexpected=error_type not in ("ActorDiedError", "TaskTimeoutError"))
            return
        actor.restart_count += 1
        started_calls = list(actor.sent_calls.values())
        if actor.is_serial:
            # It had started only the first call, and after a timeout that one has already failed.
            del started_calls[0 if error_type == "TaskTimeoutError" else 1 :]
        for call in started_calls:
            if not call.consume_retry():
                self.finish_call(actor, call, [cause])
        self.requeue(actor)

    def requeue(self, actor: Actor) -> None:
        """Queue an actor that has lost its process, unless it is dead. Its sent calls are sent again."""
        actor.phase = ActorPhase.UNAVAILABLE
        if actor.death_cause:
            self.finish(actor, actor.death_cause)
        else:
            self._recall_calls(actor, list(actor.sent_calls.values()))
            self._tasks.transition(actor.task, TaskState.QUEUED)

    def update_activity(self, actor: Actor) -> None:
        """Report to the actor's ancestors whether it is working. An async call may be waiting for anything."""
        task = actor.task
        if task.parent and (task.state is TaskState.RUNNING or task.state is TaskState.EVICTED):
            if actor.is_ready:
                is_working = bool(actor.sent_calls) and not actor.options.is_async
            else:
                is_working = task.state is TaskState.RUNNING
            is_blocked = task.attempt is not None and task.attempt.is_blocked
            self._limiter.set_active(task, is_working and not is_blocked, self._timers.now)

    # The end of an actor

    def kill(self, actor: Actor, description: str, no_restart: bool = True) -> None:
        """Kill the actor's process. `description` completes "The actor A ..." in its calls' error."""
        if actor.death_cause:
            return
        cause = _make_death_error(actor, description)
        if attempt := actor.task.attempt:
            self._kill_process(actor, attempt, cause)
        if no_restart or not actor.options.max_restarts:
            if attempt:
                self._mark_dead(actor, cause)
            else:
                self.finish(actor, cause)

    def kill_children(self, task: Task) -> None:
        """Kill the actors that `task` created, except detached ones."""
        for child in task.get_children():
            if child.is_actor and child.actor and not child.actor.options.detached:
                self.kill(child.actor, 'ended with its creator. Use lifetime="detached" to keep it')

    def remove_unreferenced(self, actor_id: int) -> None:
        """End an actor whose last handle has been dropped."""
        actor = self.by_id.pop(actor_id)
        description, attempt = "has ended: its last handle was dropped", actor.task.attempt
        if actor.death_cause or actor.phase is ActorPhase.UNAVAILABLE:
            # A process that is still in the constructor may never read an `ExitWorker`.
            self.kill(actor, description)
        else:
            assert attempt and attempt.client_id is not None
            actor.phase = ActorPhase.EXITING
            self._mark_dead(actor, _make_death_error(actor, description))
            self._outbox.send(attempt.client_id, messages.ExitWorker())

    def finish(self, actor: Actor, cause: Value, is_unexpected: bool = False) -> None:
        """End an actor that has no process. An unexpected death is printed if no caller reads its error."""
        if cause.kind is ValueKind.RAISED:
            message = (
                f"The {actor.task.label} never started: a task that produces one of its arguments raised."
            )
            cause = make_failure("ActorDiedError", message, cause=cause)
        self._mark_dead(actor, cause, is_unexpected)
        self._release_saved_state(actor)
        self.kill_children(actor.task)
        self._tasks.finish(actor.task, [actor.death_cause or cause])

    def check_invariants(self) -> None:
        """Assert that every unfinished call is held, ready or sent, and that live actors are indexed."""
        for task in self._tasks.by_id.values():
            if not (actor := task.actor):
                continue
            if task.is_actor:
                assert actor.phase is ActorPhase.UNAVAILABLE or task.attempt, actor
                assert not (actor.death_cause and (actor.calls or actor.is_ready or not task.attempt)), actor
                assert actor.death_cause or self.by_id[task.id] is actor, actor
                assert actor.calls.keys() <= self._tasks.by_id.keys(), actor
                continue
            assert actor.calls[task.id] is task
            assert (task.id in actor.sent_calls) == (task.state is TaskState.RUNNING), task
            is_held = task in actor.held_calls.get(task.submitter_id, ())
            is_pending = is_held or task.missing_argument_count or task in actor.ready_calls
            assert task.state is TaskState.RUNNING or is_pending, task
        assert not any(actor.death_cause for actor in [*self._by_name.values(), *self.evictable.values()])

    def _release_held_calls(self, actor: Actor, caller_id: int) -> None:
        calls = actor.held_calls[caller_id]
        while calls and (calls[0].state is TaskState.ENDED or not calls[0].missing_argument_count):
            actor.ready_calls.append(calls.popleft())
        if not calls:
            del actor.held_calls[caller_id]

    def _send_ready_calls(self, actor: Actor) -> None:
        task, calls = actor.task, actor.ready_calls
        while calls and calls[0].state is TaskState.ENDED:
            calls.popleft()
        if calls and task.state is TaskState.EVICTED and not actor.death_cause:
            # With their original order, the oldest actors would alternate among themselves indefinitely.
            self._tasks.renumber(task)
            self._tasks.transition(task, TaskState.QUEUED)
        while calls and actor.phase is ActorPhase.READY and task.attempt and task.attempt.client_id:
            if len(actor.sent_calls) > actor.options.max_concurrency and self._has_large_arguments(calls[0]):
                break  # Once the actor's process has them open, they cannot be spilled.
            call = calls.popleft()
            if call.state is TaskState.WAITING:
                actor.sent_calls[call.id] = call
                self._tasks.transition(call, TaskState.RUNNING)
                self._outbox.send(
                    task.attempt.client_id, messages.RunActorCall(self._tasks.make_assignment(call))
                )
        self.update_activity(actor)

    def _has_large_arguments(self, call: Task) -> bool:
        values = [call.arguments, *map(self._objects.get_value, call.dependencies)]
        return not all(value.is_inline for value in values if value)

    def _recall_calls(self, actor: Actor, calls: list[Task]) -> None:
        """Move sent calls back to the front of `ready_calls`."""
        for call in reversed(calls):
            del actor.sent_calls[call.id]
            self._tasks.transition(call, TaskState.WAITING)
            actor.ready_calls.appendleft(call)
            if call.cancel_scope:
                self.finish_call(actor, call, [])

    def _kill_process(self, actor: Actor, attempt: Attempt, reason: Value) -> None:
        if actor.is_ready:
            actor.phase = ActorPhase.UNAVAILABLE
        self._attempts.kill(attempt, reason)

    def _mark_dead(self, actor: Actor, cause: Value, is_unexpected: bool = False) -> None:
        """Fail all present and future calls, although the process may not have exited yet."""
        if actor.death_cause:
            return
        actor.death_cause = cause
        actor.death_record = ErrorRecord(cause) if is_unexpected else None
        self.evictable.pop(actor.task.id, None)
        key = actor.options.namespace, actor.options.name or ""
        if self._by_name.get(key) is actor:
            del self._by_name[key]
        for call in list(actor.calls.values()):
            self.finish_call(actor, call, [cause])

    def _release_saved_state(self, actor: Actor) -> None:
        if actor.saved_state:
            self._objects.unpin(actor.saved_state.references)
            actor.saved_state = None


def _make_death_error(actor: Actor, description: str) -> Value:
    return make_failure("ActorDiedError", f"The {actor.task.label} {description.rstrip('.')}.")
