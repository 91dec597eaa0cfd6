"""Random programs with nesting, limiters, priorities, actors and crashes, checked against the guarantees."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from scheduler_simulation import DRIVER, MACHINE_MEMORY, RAISED, SITE, Simulation, make_value

from runtime.protocol import messages
from runtime.protocol.records import UNIT, RetryHints, make_failure
from runtime.scheduler import events
from runtime.scheduler.nesting import UNBLOCK_DELAY
from runtime.scheduler.records import ActorPhase, TaskState

INDEXES = st.integers(0, 50)
# All but 0 are in one scheduling class until it is split.
MEMORY_SIZES = [0, 0, 0, MACHINE_MEMORY * 4 // 16, MACHINE_MEMORY * 5 // 16, MACHINE_MEMORY * 7 // 16]


def select_item(items, index):
    items = list(items)
    return items[index % len(items)] if items else None


def is_descendant(task, ancestor):
    while task := task.parent:
        if task is ancestor:
            return True
    return False


class AuditedSimulation(Simulation):
    """Checks each start from first principles, with none of the scheduler's running totals."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        allocate = self.scheduler.attempts.allocate

        def check_and_allocate(task, allocation):
            self.check_start(task, self.machines[allocation.machine_id])
            return allocate(task, allocation)

        self.scheduler.attempts.allocate = check_and_allocate

    def can_fit(self, task, machine):
        request, attempts = task.request, list(machine.attempts.values())
        used_cpus = sum(attempt.request.cpus for attempt in attempts if not attempt.is_blocked)
        allocations = [attempt.allocation for attempt in attempts]
        free_fractions = [
            UNIT - sum(allocation.gpu_fraction for allocation in allocations if gpu.id in allocation.gpu_ids)
            for gpu in machine.gpus
        ]
        return (
            not machine.is_suspended
            and (not request.cpus or used_cpus + request.cpus <= machine.total.cpus)
            and all(
                amount + sum(dict(attempt.request.others).get(name, 0) for attempt in attempts)
                <= machine.total.others[name]
                for name, amount in request.others
            )
            and sum(free >= min(request.gpus, UNIT) for free in free_fractions) >= -(-request.gpus // UNIT)
        )

    def get_instances(self, task):
        return [
            attempt
            for attempt in self.attempts.values()
            if not (attempt.has_outcome or attempt.task.actor)
            and (attempt.task.program.code, attempt.task.depth) == (task.program.code, task.depth)
        ]

    def is_extra_instance(self, task):
        requested_cpus = sum(attempt.request.cpus for attempt in self.get_instances(task)) + task.request.cpus
        total_cpus = sum(machine.total.cpus for machine in self.machines.values())
        return bool(task.request.cpus) and requested_cpus > total_cpus

    def has_active_descendant(self, attempt):
        return any(task.is_active and is_descendant(task, attempt.task) for task in self.tasks.values())

    def get_queued_tasks(self):
        return [task for task in self.tasks.values() if task.state is TaskState.QUEUED]

    def check_start(self, task, machine):
        assert self.can_fit(task, machine), "a start overcommits"
        for other in self.get_queued_tasks():
            if other.order < task.order and other.request == task.request:
                assert self.is_extra_instance(other) or other.is_dormant, "a start is out of order"
        if self.is_extra_instance(task) and not self.scheduler.limiter.get_group(task).stall_instance_budget:
            assert any(
                attempt.is_blocked and not self.has_active_descendant(attempt)
                for attempt in self.get_instances(task)
            ), "an extra instance starts although all the others are busy"


class RandomPrograms(RuleBasedStateMachine):
    @initialize(cpus=st.integers(1, 3), gpus=st.integers(0, 2))
    def start_run(self, cpus, gpus):
        self.simulation = AuditedSimulation(cpus, gpus, assigns_clients=False, limiter=1)
        self.scheduler = self.simulation.scheduler
        self.held_ids = {DRIVER: set()}
        self.cancelled_ids = set()

    def get_live_attempts(self):
        return list(self.scheduler.attempts.by_client.values())

    def select_client(self, index):
        client_id = select_item([DRIVER, *self.scheduler.attempts.by_client], index)
        return client_id, sorted(self.held_ids.setdefault(client_id, set()))

    def without_actors(self, object_ids):
        return [id for id in object_ids if self.scheduler.objects.entries[id].kind != "actor"]

    @rule(
        client_index=INDEXES,
        name=st.sampled_from("fg"),
        cpus=st.sampled_from([1, 1, 1, 0, 0.5, 2]),
        gpus=st.sampled_from([0, 0, 0, 0.5, 1, 2]),
        memory=st.sampled_from(MEMORY_SIZES),
        is_limited=st.sampled_from([False, False, True]),
        priority=st.sampled_from([None, None, 1, -1]),
        argument=st.sampled_from(["", "", "dependency", "nested"]),
        timeout=st.sampled_from([None, None, None, 0.5]),
        task_count=st.integers(1, 3),
    )
    def submit_tasks(
        self, client_index, name, cpus, gpus, memory, is_limited, priority, argument, timeout, task_count
    ):
        client_id, held_ids = self.select_client(client_index)
        attempt = self.scheduler.attempts.by_client.get(client_id)
        actor = attempt.task.actor if attempt else None
        for _ in range(task_count):
            task_id = self.simulation.submit(
                name,
                client_id,
                cpus,
                gpus,
                custom=["limiter"] * is_limited,
                dependencies=self.without_actors(held_ids)[-1:] if argument == "dependency" else (),
                references=held_ids[-2:] if argument == "nested" else (),
                memory=memory,
                parent_call_id=next(iter(actor.sent_calls), 0) if actor else 0,
                priority=priority,
                timeout=timeout,
                max_retries=1,
                has_inbox=is_limited,
            )
            self.held_ids[client_id].add(task_id)

    @rule(
        client_index=INDEXES,
        gpus=st.sampled_from([0, 1]),
        memory=st.sampled_from([0, 0, MACHINE_MEMORY * 11 // 16]),
        evictable=st.booleans(),
        max_restarts=st.integers(0, 1),
    )
    def create_actor(self, client_index, gpus, memory, evictable, max_restarts):
        client_id, _ = self.select_client(client_index)
        self.held_ids[client_id].add(
            self.simulation.create_actor(
                "A", gpus, gpus, client_id, memory, evictable=evictable, max_restarts=max_restarts
            )
        )

    @rule(
        client_index=INDEXES,
        index=INDEXES,
        has_dependency=st.booleans(),
        timeout=st.sampled_from([None, None, 0.5]),
    )
    def call_actor(self, client_index, index, has_dependency, timeout):
        client_id, held_ids = self.select_client(client_index)
        object_ids = self.without_actors(held_ids)
        if actor_id := select_item([id for id in held_ids if id not in object_ids], index):
            dependencies = object_ids[-1:] if has_dependency else ()
            call_id = self.simulation.call_actor(
                actor_id, client_id, dependencies, max_retries=1, timeout=timeout
            )
            self.held_ids[client_id].add(call_id)

    @rule(client_index=INDEXES)
    def put_object(self, client_index):
        client_id, held_ids = self.select_client(client_index)
        object_id = next(self.simulation.ids)
        self.simulation.send_message(
            client_id, messages.PutObject(object_id, make_value(*held_ids[-2:]), SITE)
        )
        self.held_ids[client_id].add(object_id)

    @rule(client_index=INDEXES, index=INDEXES)
    def drop_reference(self, client_index, index):
        client_id, held_ids = self.select_client(client_index)
        if object_id := select_item(held_ids, index):
            self.held_ids[client_id].remove(object_id)
            self.simulation.drop_references(object_id, client_id=client_id)

    @rule(
        client_index=INDEXES,
        index=INDEXES,
        command=st.sampled_from(["cancel", "force", "kill", "restart", "promote"]),
    )
    def send_command(self, client_index, index, command):
        client_id, held_ids = self.select_client(client_index)
        if not (object_id := select_item(held_ids, index)):
            return
        if command in ("kill", "restart"):
            self.simulation.send_message(client_id, messages.KillActor(object_id, command == "kill"))
        elif command == "promote":
            self.simulation.send_message(client_id, messages.SetPriority(object_id, 2))
        else:
            if (task := self.simulation.tasks.get(object_id)) and not task.is_actor:
                self.cancelled_ids.add(object_id)
            self.simulation.cancel(object_id, force=command == "force")

    @rule()
    def assign_clients(self):
        for attempt in list(self.simulation.attempts.values()):
            if not attempt.client_id and not attempt.has_outcome:
                client_id, references = next(self.simulation.ids), attempt.task.arguments.references
                self.simulation.send_event(events.AttemptStarted(attempt.id, client_id, 0))
                self.held_ids[client_id] = set(references)  # The worker unpickles its arguments.
                self.simulation.send_message(client_id, messages.UpdateReferences(list(references), []))

    @rule(index=INDEXES, is_waiting=st.sampled_from([True, True, False]))
    def set_waiting(self, index, is_waiting):
        self.assign_clients()
        if attempt := select_item(self.get_live_attempts(), index):
            self.simulation.send_message(attempt.client_id, messages.SetWaiting(is_waiting))

    @rule(index=INDEXES, outcome=st.sampled_from(["return", "return", "return", "raise", "crash", "reject"]))
    def advance_some_attempt(self, index, outcome):
        self.assign_clients()
        if attempt := select_item(self.get_live_attempts(), index):
            self.advance_attempt(attempt, outcome)

    def advance_attempt(self, attempt, outcome):
        simulation, task, actor, client_id = (
            self.simulation,
            attempt.task,
            attempt.task.actor,
            attempt.client_id,
        )
        references = [id for id in sorted(self.held_ids[client_id]) if id > task.id][-1:]
        result = RAISED if outcome == "raise" else make_value(*references)
        hints = RetryHints(retryable=True) if outcome == "raise" else None
        if outcome == "crash" or attempt.kill_reason:
            del self.held_ids[client_id]
            simulation.crash(task.id, release=False)
        elif outcome == "reject" and (not actor or actor.phase is ActorPhase.UNAVAILABLE):
            del self.held_ids[client_id]
            simulation.send_event(events.ClientDisconnected(client_id))
            simulation.send_event(events.AttemptRejected(attempt.id))
        elif actor and actor.phase is ActorPhase.EVICTING and outcome == "raise":
            simulation.send_message(client_id, messages.EvictionRefused("it holds a lock"))
        elif not actor or actor.is_exiting:
            if actor and actor.phase is ActorPhase.EXITING:
                result = make_failure("ActorDiedError", "exited")
            del self.held_ids[client_id]
            simulation.send_event(events.ResultsPinned(attempt.id, list(result.references)))
            simulation.send_event(events.ClientDisconnected(client_id))
            simulation.send_event(events.AttemptFinished(attempt.id, [result], hints))
        elif not actor.is_ready:
            simulation.send_message(client_id, messages.ActorConstructed())
        elif actor.sent_calls:
            call_id = next(iter(actor.sent_calls))
            simulation.send_message(client_id, messages.ActorCallStarted(call_id))
            simulation.finish(call_id, [RAISED if hints else make_value()], hints)

    @rule()
    def release_resources(self):
        for attempt in [attempt for attempt in self.simulation.attempts.values() if attempt.has_outcome]:
            self.simulation.send_event(events.ResourcesReleased(attempt.id))

    @rule(seconds=st.sampled_from([0.01, UNBLOCK_DELAY, 0.2, 6]))
    def advance_time(self, seconds):
        self.simulation.advance_time(seconds)

    @rule()
    def stall(self):
        """Nothing ends. Then either something could progress by itself, or the deepest waiter raises."""
        simulation = self.simulation
        self.assign_clients()
        self.release_resources()
        simulation.place_tasks()
        deadlocks = simulation.run_stalled()
        attempts = list(simulation.attempts.values())

        def is_stalled(attempt):
            actor = attempt.task.actor
            return not attempt.is_exiting and (
                attempt.is_waiting or (actor and actor.is_ready and not actor.sent_calls)
            )

        if deadlocks:
            assert all(map(is_stalled, attempts)), "a false deadlock"
            depths = {DRIVER: -1} | {
                attempt.client_id: attempt.task.depth for attempt in attempts if attempt.is_waiting
            }
            assert depths[deadlocks[0].client_id] == max(depths.values())
            for task in simulation.get_queued_tasks():
                fits = any(simulation.can_fit(task, machine) for machine in simulation.machines.values())
                assert simulation.is_extra_instance(task) or not fits, (
                    "a deadlock although a task could start"
                )
        elif all(map(is_stalled, attempts)) and not self.scheduler.timers.has_pending_change():
            assert simulation.run_stalled() or not all(map(is_stalled, simulation.attempts.values())), (
                "a silent hang"
            )

    @invariant()
    def first_queued_task_starts_if_it_fits(self):
        simulation = self.simulation
        simulation.place_tasks()
        if first := min(simulation.get_queued_tasks(), key=lambda task: task.order, default=None):
            fits = any(simulation.can_fit(first, machine) for machine in simulation.machines.values())
            assert simulation.is_extra_instance(first) or not fits

    @invariant()
    def cancelled_tasks_never_return_a_value(self):
        for task_id in self.cancelled_ids & self.scheduler.objects.entries.keys():
            if self.scheduler.objects.get_value(task_id):
                assert self.simulation.get_error_type(task_id) == "TaskCancelledError"

    @invariant()
    def state_lists_every_task(self):
        state = self.scheduler.describe_state()
        assert len(state["tasks"]) + len(state["actors"]) == len(self.simulation.tasks)

    @invariant()
    def objects_live_exactly_while_referenced(self):
        entries = self.scheduler.objects.entries
        live_ids = [self.simulation.sources_id, *self.simulation.program_ids.values()]
        live_ids += [id for held_ids in self.held_ids.values() for id in held_ids]
        for task in self.simulation.tasks.values():
            live_ids += [*task.dependencies, *task.arguments.references]
            if task.is_actor:
                live_ids += (task.actor.saved_state or make_value()).references
            elif task.actor:
                live_ids.append(task.actor.task.id)
        for object_id in live_ids:
            assert object_id in entries, "freed too early"
            live_ids += [
                id for id in (entries[object_id].value or make_value()).references if id not in live_ids
            ]
        assert set(entries) == set(live_ids), "freed too late"

    def teardown(self):
        """Once the running tasks return and the idle actors are killed, every task ends."""
        if not hasattr(self, "simulation"):
            return
        simulation = self.simulation
        for _ in range(400):
            self.assign_clients()
            for attempt in self.get_live_attempts():
                self.advance_attempt(attempt, "return")
            for actor in list(self.scheduler.actors.by_id.values()):
                if actor.is_ready and not actor.sent_calls:
                    simulation.send_message(DRIVER, messages.KillActor(actor.task.id, True))
            self.release_resources()
            simulation.advance_time(0.1)
            self.objects_live_exactly_while_referenced()
            if not simulation.attempts and not self.scheduler.queue.classes:
                break
        self.cancelled_tasks_never_return_a_value()
        assert [task for task in simulation.tasks.values() if not task.is_actor] == []


class RandomClusterPrograms(RandomPrograms):
    """The same guarantees, while machines join, are lost and are suspended."""

    @initialize(cpus=st.integers(1, 3), gpus=st.integers(0, 2))
    def start_run(self, cpus, gpus):
        super().start_run(cpus, gpus)
        self.simulation.send_event(events.ClusterStatus(can_scale_up=False))
        self.add_machine(1, 0, 0)

    @rule(cpus=st.integers(1, 3), gpus=st.integers(0, 2), limiter=st.integers(0, 1))
    def add_machine(self, cpus, gpus, limiter):
        self.simulation.add_machine(cpus, gpus, limiter=limiter)

    @rule(index=INDEXES)
    def lose_machine(self, index):
        if machine := select_item(self.simulation.machines.values(), index):
            tasks = [attempt.task for attempt in machine.attempts.values() if not attempt.is_exiting]
            retryable_tasks = [
                task
                for task in tasks
                if not (task.cancel_scope or task.parent or task.actor or task.attempt_count > 1)
            ]
            for client_id in self.simulation.lose_machine(machine.id):
                self.held_ids.pop(client_id, None)
            assert all(task.state is not TaskState.ENDED for task in retryable_tasks), (
                "a lost task is not retried"
            )

    @rule(index=INDEXES)
    def toggle_suspension(self, index):
        machine = select_item(self.simulation.machines.values(), index)
        if machine and (machine.is_suspended or not machine.attempts):
            self.simulation.send_event(events.MachineSuspended(machine.id, not machine.is_suspended))

    @rule()
    def stall(self):
        self.resume_machines()
        super().stall()

    def resume_machines(self):
        for machine_id in self.simulation.machines:
            self.simulation.send_event(events.MachineSuspended(machine_id, False))

    def teardown(self):
        if hasattr(self, "simulation"):
            self.resume_machines()
        super().teardown()


TestRandomPrograms = RandomPrograms.TestCase
TestRandomClusterPrograms = RandomClusterPrograms.TestCase
TestRandomPrograms.settings = TestRandomClusterPrograms.settings = settings(
    max_examples=100, stateful_step_count=60, suppress_health_check=list(HealthCheck), deadline=None
)
