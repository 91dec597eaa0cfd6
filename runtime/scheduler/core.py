"""The scheduler's entry point, which routes each event to the tables that it changes."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from runtime.protocol import messages
from runtime.scheduler import events, scaling, snapshot
from runtime.scheduler.actors import ActorTable
from runtime.scheduler.attempts import AttemptTable
from runtime.scheduler.deadlock import DeadlockDetector
from runtime.scheduler.explain import Explainer
from runtime.scheduler.instructions import ForgetObject, Instruction, Outbox
from runtime.scheduler.lifecycle import TaskLifecycle
from runtime.scheduler.machine_index import MachineIndex
from runtime.scheduler.machines import Machine
from runtime.scheduler.memory import MemoryPolicy
from runtime.scheduler.nesting import InstanceLimiter
from runtime.scheduler.objects import OBJECT_LOST, ObjectEntry, ObjectKind, ObjectTable
from runtime.scheduler.placement import Placer
from runtime.scheduler.queue import TaskQueue
from runtime.scheduler.records import Attempt, TaskState
from runtime.scheduler.streams import StreamTable
from runtime.scheduler.tasks import TaskTable
from runtime.scheduler.timers import TimerKind, Timers

_CHECK_INTERVAL = 0.25

# Any other event is progress: it ends a stall, and the queue is placed again. The handlers of these
# increment the change count themselves where that applies.
_PASSIVE_EVENTS = frozenset(
    [
        events.ClockAdvanced,
        events.PlacementRequested,
        events.AttemptStarted,
        events.MemoryMeasured,
        events.NoticeRequested,
        events.ResultsPinned,
        events.ClusterStatus,
        events.DriverConnected,
        messages.RegisterProcess,
        messages.UpdateReferences,
        messages.PutObject,
        messages.ErrorObserved,
        messages.SendToSubmitter,
        messages.YieldItem,
        messages.ProbeResponse,
        messages.Subscribe,
        messages.FetchObjects,
        messages.FindActor,
        messages.IsActorCall,
        messages.ExplainObjects,
        messages.GetResources,
    ]
)


class Scheduler:
    """Decides what runs where and when. Only `handle_event` changes it; the public tables are for reading.

    In each turn of its loop the node sends `ClockAdvanced`, then the events that have arrived, then
    `PlacementRequested` while `needs_placement` is true. It starts the next turn by `next_deadline`.
    """

    def __init__(self, now: float = 0.0) -> None:
        outbox = self._outbox = Outbox()
        timers = self.timers = Timers(now)
        queue = self.queue = TaskQueue()
        machines = self.machines = MachineIndex()
        limiter = self.limiter = InstanceLimiter()
        objects = self.objects = ObjectTable(outbox)
        streams = self._streams = StreamTable(objects, outbox)
        tasks = self.tasks = TaskTable(objects, queue, limiter, streams, timers)
        attempts = self.attempts = AttemptTable(machines, limiter, timers, outbox)
        actors = self.actors = ActorTable(tasks, attempts, objects, limiter, timers, outbox)
        memory = self._memory = MemoryPolicy(attempts, outbox)
        lifecycle = self._lifecycle = TaskLifecycle(
            tasks, attempts, actors, objects, streams, machines, outbox
        )
        self._explainer = Explainer(tasks, attempts, machines, limiter, memory, timers)
        self._detector = DeadlockDetector(queue, attempts, machines, limiter, self._explainer, timers, outbox)
        self._placer = Placer(queue, machines, limiter, memory, actors, lifecycle.start_attempt)
        self._driver_ids: set[int] = set()
        self._pids: dict[int, int] = {}  # By client id.
        self._change_count = 0
        self._change_count_at_placement = 0
        timers.set_deadline(now + _CHECK_INTERVAL, TimerKind.PERIODIC_CHECK)
        self._event_handlers: dict[type, Callable[[Any], None]] = {
            events.ClockAdvanced: self._advance_clock,
            events.PlacementRequested: self._place_queued_tasks,
            events.AttemptStarted: self._attach_client,
            events.AttemptFinished: lifecycle.handle_finished,
            events.AttemptCrashed: lifecycle.handle_crashed,
            events.AttemptRejected: lifecycle.handle_rejected,
            events.AttemptOomKilled: self._record_oom_kill,
            events.ResultsPinned: self._pin_results,
            events.ResourcesReleased: attempts.release_resources,
            events.DriverConnected: lambda event: self._driver_ids.add(event.client_id),
            events.ClientDisconnected: lambda event: self._remove_client(event.client_id),
            events.GpusChanged: self._update_gpus,
            events.MemoryMeasured: self._apply_memory_reading,
            events.NoticeRequested: lambda event: outbox.notify_once(event.key, event.text),
            events.MachineAdded: self._add_machine,
            events.MachineLost: self._remove_machine,
            events.MachineSuspended: self._suspend_machine,
            events.ClusterStatus: self._update_cluster_status,
        }
        self._message_handlers: dict[type, Callable[[int, Any], None]] = {
            messages.RegisterProcess: self._register_process,
            messages.UpdateReferences: self._update_references,
            messages.PutObject: self._put_object,
            messages.ErrorObserved: self._mark_errors_observed,
            messages.SubmitTask: lifecycle.submit_task,
            messages.CallActor: lifecycle.submit_call,
            messages.CancelTask: self._cancel_task,
            messages.SetPriority: self._set_priority,
            messages.KillActor: self._kill_actor,
            messages.SetWaiting: self._set_waiting,
            messages.ActorConstructed: self._mark_actor_constructed,
            messages.ActorCallStarted: self._start_call_timeout,
            messages.ActorCallFinished: lifecycle.handle_call_finished,
            messages.EvictionRefused: self._cancel_eviction,
            messages.SendToSubmitter: self._forward_message,
            messages.AnswerQuestion: self._forward_answer,
            messages.YieldItem: lambda _, item: streams.forward_item(item),
            messages.StreamConsumed: self._record_consumption,
            messages.CloseStream: lambda _, message: lifecycle.close_stream(message.task_id),
            messages.ProbeResponse: self._record_probe_response,
            messages.Subscribe: self._handle_subscribe,
            messages.FetchObjects: self._fetch_objects,
            messages.FindActor: self._find_actor,
            messages.CreateNamedActor: self._create_named_actor,
            messages.IsActorCall: self._check_actor_call,
            messages.ExplainObjects: self._explain_objects,
            messages.GetResources: self._get_resources,
        }

    def handle_event(self, event: events.Event) -> Sequence[Instruction]:
        """Apply `event`, and return the instructions that the node must execute, in order."""
        if type(event) is events.ClientMessage:
            event_type: type = type(event.message)
            self._message_handlers[event_type](event.client_id, event.message)
        else:
            event_type = type(event)
            self._event_handlers[event_type](event)
        if event_type not in _PASSIVE_EVENTS:
            self._change_count += 1
        if self.objects.resolved_arguments or self.objects.freed_entries:
            self._propagate_object_changes()
        instructions = self._outbox.instructions
        if not instructions:
            return ()
        self._outbox.instructions = []
        return instructions

    def check_invariants(self) -> None:
        """Assert that all tables agree with each other. Tests call this after every event."""
        pinned_ids = [id for attempt in self.attempts.by_id.values() for id in attempt.pinned_ids]
        for task in self.tasks.by_id.values():
            pinned_ids += task.pinned_ids
            if task.is_actor and task.actor and task.actor.saved_state:
                pinned_ids += task.actor.saved_state.references
        self.objects.check_invariants(pinned_ids)
        for table in (self.tasks, self.attempts, self.actors, self.machines, self._streams):
            table.check_invariants()

    # Queries

    @property
    def needs_placement(self) -> bool:
        """Whether `PlacementRequested` could start a task."""
        return self._change_count_at_placement != self._change_count and bool(self.queue.classes)

    @property
    def next_deadline(self) -> float:
        """The time by which the next `ClockAdvanced` is due."""
        return self.timers.next_deadline

    def has_queued_gpu_request(self) -> bool:
        """Return whether a queued task requests a GPU."""
        return any(group.min_request.uses_gpu for group in self.queue.classes.values())

    def is_idle_actor(self, client_id: int) -> bool:
        """Return whether the client is an actor that has no call in flight."""
        attempt = self.attempts.by_client.get(client_id)
        actor = attempt.task.actor if attempt else None
        return actor is not None and (actor.is_exiting or (actor.is_ready and not actor.sent_calls))

    def describe_state(self) -> dict[str, Any]:
        """Return the entries "tasks", "actors", "objects" and "resources" of `runtime.state()`."""
        tasks = self.tasks.by_id.values()
        return {
            **snapshot.describe_tasks(tasks, self._explainer, self._pids),
            "objects": snapshot.describe_objects(
                self.objects, tasks, self.attempts, self._driver_ids, self._pids
            ),
            "resources": snapshot.sum_resources(self.machines),
        }

    # Time and placement

    def _advance_clock(self, event: events.ClockAdvanced) -> None:
        timers = self.timers
        timers.now = event.now
        if event.suspended_seconds:
            timers.postpone(TimerKind.TASK_TIMEOUT, event.suspended_seconds)
        if event.now < timers.next_deadline:
            return
        for kind, key in timers.pop_expired():
            if kind is TimerKind.PERIODIC_CHECK:
                self._run_periodic_check()
                continue
            self._change_count += 1
            if kind is TimerKind.TASK_TIMEOUT:
                self._lifecycle.time_out(key)
            elif kind is TimerKind.UNBLOCK:
                self.attempts.set_blocked(self.attempts.by_id[key], False)
                self._update_activity(self.attempts.by_id[key])

    def _run_periodic_check(self) -> None:
        now = self.timers.now
        self.timers.set_deadline(now + _CHECK_INTERVAL, TimerKind.PERIODIC_CHECK)
        for task in scaling.find_infeasible_tasks(self.queue, self.machines, now):
            if task.state is TaskState.QUEUED:  # It may have ended with an earlier one.
                self._lifecycle.fail_infeasible(task)
                self._change_count += 1
        self._detector.check_progress(self._change_count, self._get_client_ids)

    def _get_client_ids(self) -> set[int]:
        """Idle workers that hold objects are included, since collecting garbage may free an actor."""
        holder_ids = {client_id for client_id, held_ids in self.objects.ids_by_holder.items() if held_ids}
        return self._driver_ids | self.attempts.by_client.keys() | holder_ids

    def _place_queued_tasks(self, _: events.PlacementRequested) -> None:
        retry_time = self._placer.place_tasks(self.timers.now)
        if retry_time < inf:
            self.timers.set_deadline(retry_time, TimerKind.PLACEMENT)
        else:
            self.timers.cancel(TimerKind.PLACEMENT)
        self._change_count_at_placement = self._change_count

    def _propagate_object_changes(self) -> None:
        resolved_arguments, freed_entries = self.objects.resolved_arguments, self.objects.freed_entries
        self._change_count += 1
        while resolved_arguments or freed_entries:
            if resolved_arguments:
                self._lifecycle.resolve_argument(*resolved_arguments.popleft())
            elif (entry := freed_entries.popleft()).kind is ObjectKind.ACTOR:
                self.actors.remove_unreferenced(entry.id)
            elif entry.kind is ObjectKind.RESULT:
                self._lifecycle.cancel_abandoned_generator(entry.producer_id)
            else:
                self._outbox.instructions.append(ForgetObject(entry.id))

    def _update_activity(self, attempt: Attempt) -> None:
        if attempt.task.actor:
            self.actors.update_activity(attempt.task.actor)
        else:
            self.limiter.set_active(attempt.task, not attempt.is_blocked, self.timers.now)

    # Machines

    def _add_machine(self, event: events.MachineAdded) -> None:
        self.machines.add(Machine(event.machine_id, event.amounts, event.gpus, event.share_gpus))

    def _remove_machine(self, event: events.MachineLost) -> None:
        for client_id in event.client_ids:
            self._remove_client(client_id)
        for attempt in list(self.machines.by_id[event.machine_id].attempts.values()):
            if not attempt.has_outcome:
                self._lifecycle.handle_lost_machine(attempt, event.reason)
            self.attempts.release_resources(events.ResourcesReleased(attempt.id))
        self._memory.remove_machine(event.machine_id)
        self.machines.remove(event.machine_id)

    def _suspend_machine(self, event: events.MachineSuspended) -> None:
        self.machines.by_id[event.machine_id].is_suspended = event.is_suspended

    def _update_cluster_status(self, status: events.ClusterStatus) -> None:
        self.machines.cluster_status = status

    def _update_gpus(self, event: events.GpusChanged) -> None:
        machine = self.machines.by_id[event.machine_id]
        machine.gpus = event.gpus
        self.machines.record_release(machine)

    def _apply_memory_reading(self, reading: events.MemoryMeasured) -> None:
        machine = self.machines.by_id[reading.machine_id]
        was_above_soft_limit = machine.is_above_soft_memory_limit
        self._memory.apply_reading(machine, reading)
        self._change_count += was_above_soft_limit != machine.is_above_soft_memory_limit

    def _record_oom_kill(self, event: events.AttemptOomKilled) -> None:
        self._memory.handle_oom_kill(self.attempts.by_id[event.attempt_id], event.peak_memory)

    def _attach_client(self, event: events.AttemptStarted) -> None:
        attempt = self.attempts.by_id[event.attempt_id]
        self.attempts.attach_client(attempt, event.client_id)
        self._pids[event.client_id] = event.pid
        if attempt.task.has_stream:
            # The submitter may have read more items since the assignment was made.
            self._streams.record_consumption(attempt.task.id, 0)

    def _pin_results(self, event: events.ResultsPinned) -> None:
        self.attempts.by_id[event.attempt_id].pinned_ids += self.objects.pin(event.object_ids)

    def _remove_client(self, client_id: int) -> None:
        self._driver_ids.discard(client_id)
        self._pids.pop(client_id, None)
        self._detector.remove_client(client_id)
        self.objects.remove_holder(client_id)
        for task in self._streams.remove_submitter(client_id):
            self._lifecycle.cancel(task, force=True, recursive=False)

    # Messages from clients

    def _register_process(self, client_id: int, message: messages.RegisterProcess) -> None:
        self._pids[client_id] = message.pid

    def _update_references(self, client_id: int, message: messages.UpdateReferences) -> None:
        if message.acquired_ids:
            self.objects.acquire(client_id, message.acquired_ids)
        self.objects.release(client_id, message.released_ids)

    def _put_object(self, client_id: int, message: messages.PutObject) -> None:
        kind = ObjectKind(message.kind)
        entry = ObjectEntry(message.object_id, kind, message.site, program=message.program)
        entry.is_watched = kind is not ObjectKind.PUT  # Workers and fork servers cache functions and sources.
        self.objects.put(entry, client_id, message.value)

    def _cancel_task(self, _: int, message: messages.CancelTask) -> None:
        if task := self.tasks.get_producer(message.object_id):
            self._lifecycle.cancel(task, message.force, message.recursive)

    def _mark_errors_observed(self, _: int, message: messages.ErrorObserved) -> None:
        self.objects.mark_errors_handled(message.object_ids)
        for object_id in message.object_ids:  # On the task, which outlives a result that is dropped.
            if task := self.tasks.get_producer(object_id):
                task.is_error_observed = True

    def _set_priority(self, _: int, message: messages.SetPriority) -> None:
        if task := self.tasks.get_producer(message.object_id):
            self._lifecycle.set_priority(task, message.priority)

    def _kill_actor(self, _: int, message: messages.KillActor) -> None:
        if actor := self.actors.by_id.get(message.actor_id):
            self.actors.kill(actor, "was ended by kill()", message.no_restart)

    def _set_waiting(self, client_id: int, message: messages.SetWaiting) -> None:
        attempt = self.attempts.by_client.get(client_id)
        if attempt and (message.waiting or attempt.is_waiting):
            self.attempts.set_waiting(attempt, message.waiting)
            self._update_activity(attempt)

    def _mark_actor_constructed(self, client_id: int, _: messages.ActorConstructed) -> None:
        if actor := self.actors.find_by_client(client_id):
            self.actors.mark_constructed(actor)

    def _start_call_timeout(self, client_id: int, message: messages.ActorCallStarted) -> None:
        actor = self.actors.find_by_client(client_id)
        call = actor.sent_calls.get(message.task_id) if actor else None
        if call and call.options.timeout is not None:
            self.timers.set_deadline(self.timers.now + call.options.timeout, TimerKind.TASK_TIMEOUT, call.id)

    def _cancel_eviction(self, client_id: int, message: messages.EvictionRefused) -> None:
        if actor := self.actors.find_by_client(client_id):
            self.actors.cancel_eviction(actor, message.reason)

    def _forward_message(self, client_id: int, message: messages.SendToSubmitter) -> None:
        is_forwarded = self._streams.forward_message(client_id, message)
        if is_forwarded and message.request_id and (attempt := self.attempts.by_client.get(client_id)):
            self.attempts.open_question(attempt)
            self._change_count += 1

    def _forward_answer(self, _: int, answer: messages.AnswerQuestion) -> None:
        if attempt := self.attempts.by_client.get(answer.asker_id):
            self.attempts.close_question(attempt)
            self._streams.forward_answer(attempt.task, answer)

    def _record_consumption(self, _: int, message: messages.StreamConsumed) -> None:
        self._streams.record_consumption(message.task_id, message.consumed_bytes)

    def _record_probe_response(self, client_id: int, response: messages.ProbeResponse) -> None:
        self._change_count += self._detector.record_response(client_id, response, self._change_count)

    # Requests from clients

    def _handle_subscribe(self, client_id: int, request: messages.Subscribe) -> None:
        self.objects.subscribe(client_id, request.object_ids)
        self._outbox.send(client_id, messages.Reply(request.request_id))

    def _fetch_objects(self, client_id: int, request: messages.FetchObjects) -> None:
        values = [self.objects.get_value(object_id) or OBJECT_LOST for object_id in request.object_ids]
        self._outbox.send(client_id, messages.ValuesReply(request.request_id, values=values))

    def _find_actor(self, client_id: int, request: messages.FindActor) -> None:
        reply = messages.Reply(request.request_id)
        if actor := self.actors.find_by_name(request.namespace, request.name):
            self.objects.acquire(client_id, (actor.task.id,))
            reply = messages.ActorReply(
                request.request_id, actor_id=actor.task.id, interface=actor.options.interface
            )
        self._outbox.send(client_id, reply)

    def _create_named_actor(self, client_id: int, request: messages.CreateNamedActor) -> None:
        options = request.submission.options.actor
        assert options and options.name
        if self.actors.find_by_name(options.namespace, options.name):
            self._find_actor(
                client_id, messages.FindActor(request.request_id, options.namespace, options.name)
            )
        else:
            self._lifecycle.submit_task(client_id, request.submission)
            self._outbox.send(client_id, messages.Reply(request.request_id))

    def _check_actor_call(self, client_id: int, request: messages.IsActorCall) -> None:
        task = self.tasks.get_producer(request.object_id)
        self._outbox.send(client_id, messages.Reply(request.request_id, bool(task and task.options.method)))

    def _explain_objects(self, client_id: int, request: messages.ExplainObjects) -> None:
        text = self._explainer.describe_objects(request.object_ids)
        self._outbox.send(client_id, messages.Reply(request.request_id, text))

    def _get_resources(self, client_id: int, request: messages.GetResources) -> None:
        self._outbox.send(
            client_id, messages.Reply(request.request_id, snapshot.sum_resources(self.machines))
        )
