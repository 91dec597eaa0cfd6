"""Simulated machines and clients, which drive the scheduler event by event."""

from itertools import count

from runtime.protocol import messages
from runtime.protocol.gpu_status import GpuStatus
from runtime.protocol.program import Program
from runtime.protocol.records import (
    CPU,
    MEMORY,
    UNIT,
    ActorOptions,
    CallSite,
    ResourceRequest,
    TaskOptions,
    Value,
    ValueKind,
    make_failure,
)
from runtime.scheduler import events, instructions
from runtime.scheduler.core import Scheduler

DRIVER = 1
SITE = CallSite("test.py", 1)
CRASH = make_failure("WorkerCrashedError", "crashed")
RAISED = Value(ValueKind.RAISED)
MACHINE_MEMORY = 1 << 34


def make_value(*references):
    return Value(ValueKind.RETURNED, references=references)


class Simulation:
    """Each attempt gets a client of its own, and ends only when a test says so.

    The invariants are checked after every event, unless `checks_invariants` is turned off for a large test.
    """

    def __init__(self, cpus=2, gpus=0, assigns_clients=True, **resources):
        self.scheduler = Scheduler()
        self.tasks = self.scheduler.tasks.by_id
        self.attempts = self.scheduler.attempts.by_id
        self.machines = self.scheduler.machines.by_id
        self.assigns_clients = assigns_clients
        self.checks_invariants = True
        self.ids = count(1000, 10)
        self.started_task_ids = []
        self.sent = []
        self.notices = []
        self.stops = []
        self.unhandled_errors = []
        self.program_ids = {}
        self._machine_ids = count()
        self._unassigned_attempt_ids = []
        self.add_machine(cpus, gpus, **resources)
        self.send_event(events.DriverConnected(DRIVER))
        self.sources_id = next(self.ids)
        self.send_message(DRIVER, messages.PutObject(self.sources_id, make_value(), SITE, "sources"))

    @property
    def now(self):
        return self.scheduler.timers.now

    def send_event(self, event):
        for instruction in self.scheduler.handle_event(event):
            match instruction:
                case instructions.StartAttempt():
                    self.started_task_ids.append(instruction.assignment.task_id)
                    self._unassigned_attempt_ids.append(instruction.attempt_id)
                case instructions.Send():
                    self.sent.append(instruction)
                case instructions.StopAttempt():
                    self.stops.append(instruction)
                case instructions.PrintNotice(text):
                    self.notices.append(text)
                case instructions.ReportUnhandledError(error):
                    self.unhandled_errors.append(error)
        if self.checks_invariants:
            self.scheduler.check_invariants()

    def send_message(self, client_id, message):
        self.send_event(events.ClientMessage(client_id, message))

    def place_tasks(self):
        while self.scheduler.needs_placement:
            self.send_event(events.PlacementRequested())
        while self.assigns_clients and self._unassigned_attempt_ids:
            self.send_event(events.AttemptStarted(self._unassigned_attempt_ids.pop(0), next(self.ids), 0))

    def advance_time(self, seconds):
        end_time = self.now + seconds
        while self.now < end_time:
            self.send_event(events.ClockAdvanced(min(end_time, self.scheduler.next_deadline)))
            self.place_tasks()

    def add_machine(self, cpus=2, gpus=0, memory=MACHINE_MEMORY, **resources):
        machine_id = next(self._machine_ids)
        amounts = {CPU: cpus * UNIT, MEMORY: memory} | {name: n * UNIT for name, n in resources.items()}
        statuses = [GpuStatus(str(index)) for index in range(gpus)]
        self.send_event(events.MachineAdded(machine_id, amounts, statuses))
        self.place_tasks()
        return machine_id

    def lose_machine(self, machine_id):
        """Return the ids of the clients that were on it."""
        attempts = self.machines[machine_id].attempts.values()
        client_ids = [attempt.client_id for attempt in attempts if attempt.client_id]
        self.send_event(events.MachineLost(machine_id, client_ids, "it was switched off"))
        self.place_tasks()
        return client_ids

    def submit(
        self,
        name="f",
        client_id=DRIVER,
        cpus=1,
        gpus=0,
        custom=(),
        dependencies=(),
        references=(),
        memory=0,
        gpu_memory=0,
        parent_call_id=0,
        **options,
    ):
        if name not in self.program_ids:
            program_id = self.program_ids[name] = next(self.ids)
            program = Program(name, sources=self.sources_id)
            self.send_message(DRIVER, messages.PutObject(program_id, make_value(), SITE, "function", program))
        others = (*((resource, UNIT) for resource in custom), *([(MEMORY, memory)] if memory else ()))
        request = ResourceRequest(int(cpus * UNIT), others, int(gpus * UNIT), gpu_memory)
        submission = messages.SubmitTask(
            next(self.ids),
            self.program_ids[name],
            TaskOptions(name, request, **options),
            make_value(*references),
            tuple(dependencies),
            SITE,
            parent_call_id,
        )
        self.send_message(client_id, submission)
        self.place_tasks()
        return submission.task_id

    def create_actor(self, name="A", gpus=0, cpus=0, client_id=DRIVER, memory=0, **options):
        return self.submit(name, client_id, cpus, gpus, memory=memory, actor=ActorOptions(**options))

    def create_ready_actor(self, **options):
        actor_id = self.create_actor(**options)
        self.send_message(self.get_client_id(actor_id), messages.ActorConstructed())
        return actor_id

    def call_actor(self, actor_id, client_id=DRIVER, dependencies=(), **options):
        call_id = next(self.ids)
        options = TaskOptions("A.m", method="m", **options)
        self.send_message(
            client_id, messages.CallActor(call_id, actor_id, options, make_value(), tuple(dependencies), SITE)
        )
        self.place_tasks()
        return call_id

    def get_attempt(self, task_id):
        return self.tasks[task_id].host_attempt

    def get_client_id(self, task_id):
        return self.get_attempt(task_id).client_id

    def get_running_task_ids(self):
        return sorted(attempt.task.id for attempt in self.attempts.values() if not attempt.has_outcome)

    def get_error_type(self, object_id):
        return self.scheduler.objects.get_value(object_id).failure.error_type

    def set_waiting(self, task_id, is_waiting=True):
        self.send_message(self.get_client_id(task_id), messages.SetWaiting(is_waiting))
        self.place_tasks()

    def cancel(self, task_id, force=False, recursive=True):
        self.send_message(DRIVER, messages.CancelTask(task_id, force, recursive))
        self.place_tasks()

    def drop_references(self, *object_ids, client_id=DRIVER):
        self.send_message(client_id, messages.UpdateReferences([], list(object_ids)))
        self.place_tasks()

    def finish(self, task_id, values=None, retry_hints=None, release=True):
        attempt = self.get_attempt(task_id)
        values = values or [make_value()]
        if self.tasks[task_id].options.method:
            self.send_message(attempt.client_id, messages.ActorCallFinished(task_id, values, retry_hints))
        else:
            self.send_event(events.AttemptFinished(attempt.id, values, retry_hints))
            self.send_event(events.ClientDisconnected(attempt.client_id))
            if release:
                self.send_event(events.ResourcesReleased(attempt.id))
        self.place_tasks()

    def crash(self, task_id, release=True):
        attempt = self.get_attempt(task_id)
        self.send_event(events.ClientDisconnected(attempt.client_id))
        self.send_event(events.AttemptCrashed(attempt.id, CRASH))
        if release:
            self.send_event(events.ResourcesReleased(attempt.id))
        self.place_tasks()

    def pop_sent(self, message_type):
        matching = [send for send in self.sent if isinstance(send.message, message_type)]
        self.sent = [send for send in self.sent if not isinstance(send.message, message_type)]
        return matching

    def run_stalled(self, seconds=2.0):
        """Advance the time while every probed client confirms a stall. Return the sent `RaiseDeadlock`s."""
        for _ in range(int(seconds * 4)):
            self.advance_time(0.25)
            for probe in self.pop_sent(messages.Probe):
                attempt = self.scheduler.attempts.by_client.get(probe.client_id)
                awaited_ids = [] if not attempt or attempt.is_waiting else None
                self.send_message(
                    probe.client_id, messages.ProbeResponse(probe.message.round, True, awaited_ids)
                )
                self.place_tasks()
            if deadlocks := self.pop_sent(messages.RaiseDeadlock):
                return deadlocks
        return []
