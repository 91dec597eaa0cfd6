"""Which queued tasks start now and where, and which idle actors are evicted for them."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import inf

from runtime.protocol.records import CPU, GPU, ResourceRequest
from runtime.scheduler.actors import ActorTable
from runtime.scheduler.machine_index import MachineIndex
from runtime.scheduler.machines import Machine, Resources
from runtime.scheduler.memory import MemoryPolicy
from runtime.scheduler.nesting import InstanceLimiter
from runtime.scheduler.queue import SchedulingClass, TaskQueue
from runtime.scheduler.records import Allocation, Attempt, Task

# Calls sent in one batch arrive one by one. Evicting for the first could remove an actor that the next needs.
_EVICTION_DELAY = 0.02


class Placer:
    """Visits the queue in order. A task that must wait reserves what it lacks against the later ones."""

    def __init__(
        self,
        queue: TaskQueue,
        machines: MachineIndex,
        limiter: InstanceLimiter,
        memory: MemoryPolicy,
        actors: ActorTable,
        start_attempt: Callable[[Task, Allocation, float], Attempt],
    ) -> None:
        self._queue = queue
        self._machines = machines
        self._limiter = limiter
        self._memory = memory
        self._actors = actors
        self._start_attempt = start_attempt
        # The remaining fields describe the current round. The dicts are keyed by machine id.
        self._now = 0.0
        self._retry_time = inf
        self._unreserved: dict[int, Resources] = {}
        self._available_after_exits: dict[int, Resources] = {}

    def place_tasks(self, now: float) -> float:
        """Start every task that can start. Return the time at which another may, even without an event."""
        self._now = now
        while scheduling_class := self._run_round():
            self._queue.split(scheduling_class)
        return self._retry_time

    def _run_round(self) -> SchedulingClass | None:
        """Stop early and return a class if its first task cannot start, but a smaller one in it could."""
        self._retry_time = inf
        self._unreserved.clear()
        self._available_after_exits.clear()
        heap = [(group.get_first_entry(), group) for group in self._queue.classes.values()]
        heapify(heap)
        while heap:
            entry, scheduling_class = heappop(heap)
            task = entry.task
            start_time = self._limiter.get_start_time(task, self._machines.total_cpus)
            if start_time > self._now:
                self._retry_time = min(self._retry_time, start_time)
            elif allocation := self._find_allocation(task, task.request, start_time > 0):
                attempt = self._start_attempt(task, allocation, self._now)
                if resources := self._unreserved.get(allocation.machine_id):
                    resources.add_attempt(attempt, -1)
                if resources := self._available_after_exits.get(allocation.machine_id):
                    resources.add_attempt(attempt, -1)
                if scheduling_class.size:
                    heappush(heap, (scheduling_class.get_first_entry(), scheduling_class))
            elif self._defer_class(scheduling_class, task, bool(heap), start_time > 0):
                return scheduling_class
        return None

    def _defer_class(
        self, scheduling_class: SchedulingClass, task: Task, has_later_classes: bool, is_extra_instance: bool
    ) -> bool:
        """Evict and reserve for a class whose first task cannot start. Return whether to split the class."""
        min_request = scheduling_class.min_request
        has_smaller_request = min_request is not task.request and min_request != task.request
        if not task.is_dormant:
            if self._actors.evictable:
                can_evict = self._evict_actors_for(task)
                if not can_evict and has_smaller_request and self._plan_eviction(min_request):
                    return True
                for later_task in scheduling_class.get_tasks(len(self._actors.evictable) + 1)[1:]:
                    self._evict_actors_for(later_task)
            if has_later_classes or has_smaller_request:
                self._reserve_resources(task)
        return has_smaller_request and bool(self._find_allocation(task, min_request, is_extra_instance))

    def _find_allocation(
        self, task: Task, request: ResourceRequest, is_extra_instance: bool
    ) -> Allocation | None:
        full_machine_ids = []
        for machine in self._machines.get_candidates(request):
            allocation = machine.find_allocation(request, machine.available)
            if allocation is None:
                full_machine_ids.append(machine.id)
            elif machine.id in self._unreserved:
                allocation = machine.find_allocation(request, self._unreserved[machine.id])
            if (
                allocation
                and not machine.is_suspended
                and self._memory.can_start_task(task, machine, is_extra_instance)
            ):
                break
        else:
            allocation = None
        if full_machine_ids:
            self._machines.remove_candidates(request, full_machine_ids)
        return allocation

    def _reserve_resources(self, task: Task) -> None:
        """Reserve on the first machine where `task` would fit once the unblocked tasks have ended."""
        for machine in self._machines.get_feasible_machines(task.request):
            resources = self._unreserved.get(machine.id) or machine.available.copy()
            ending_attempts = [attempt for attempt in machine.attempts.values() if attempt.will_end]
            if allocation := machine.find_allocation(task.request, resources.with_released(ending_attempts)):
                # Only what it has lacked, so that a task that waits for a GPU keeps no CPU idle.
                task.reserved_resources |= frozenset(machine.get_missing_resources(task.request, resources))
                self._unreserved[machine.id] = resources
                resources.reserve(task.request, allocation, task.reserved_resources)
                return

    def _evict_actors_for(self, task: Task) -> bool:
        """Evict the idle actors that keep `task` from starting. Return False if that would not suffice."""
        if self._now < task.queued_at + _EVICTION_DELAY:
            self._retry_time = min(self._retry_time, task.queued_at + _EVICTION_DELAY)
            return True
        plan = self._plan_eviction(task.request)
        if plan is None:
            return False
        machine, victims = plan
        resources = self._get_available_after_exits(machine)
        for attempt in victims:
            assert attempt.task.actor
            self._actors.evict(attempt.task.actor)
            resources.add_attempt(attempt, +1)
        allocation = machine.find_allocation(task.request, resources)
        assert allocation
        resources.reserve(task.request, allocation, (CPU, GPU, *dict(task.request.others)))
        return True

    def _plan_eviction(self, request: ResourceRequest) -> tuple[Machine, list[Attempt]] | None:
        """Return the machine that needs the fewest evictions, and among those the longest idle victims."""
        idle_attempts: dict[int, list[Attempt]] = {}
        for actor in sorted(self._actors.evictable.values(), key=lambda actor: actor.last_used_time):
            attempt = actor.task.attempt
            if (
                actor.is_ready
                and attempt
                and not (actor.sent_calls or actor.eviction_error or attempt.is_exiting)
            ):
                idle_attempts.setdefault(attempt.allocation.machine_id, []).append(attempt)
        best_plan, best_cost = None, (inf, inf)
        for machine in self._machines.get_feasible_machines(request):
            resources = self._get_available_after_exits(machine)
            victims = _select_victims(idle_attempts.get(machine.id, []), request, machine, resources)
            if victims is None:
                continue
            if not victims:
                return machine, victims
            newest_actor = victims[-1].task.actor
            assert newest_actor
            if (cost := (len(victims), newest_actor.last_used_time)) < best_cost:
                best_plan, best_cost = (machine, victims), cost
        return best_plan

    def _get_available_after_exits(self, machine: Machine) -> Resources:
        if machine.id not in self._available_after_exits:
            exiting_attempts = [attempt for attempt in machine.attempts.values() if attempt.is_exiting]
            self._available_after_exits[machine.id] = machine.available.with_released(exiting_attempts)
        return self._available_after_exits[machine.id]


def _select_victims(
    idle_attempts: list[Attempt], request: ResourceRequest, machine: Machine, resources: Resources
) -> list[Attempt] | None:
    """Return a minimal subset of `idle_attempts` whose exit lets `request` fit, preferring the first ones."""
    if not machine.find_allocation(request, resources.with_released(idle_attempts)):
        return None
    victims = idle_attempts
    for candidate in reversed(idle_attempts):
        remaining = [attempt for attempt in victims if attempt is not candidate]
        if machine.find_allocation(request, resources.with_released(remaining)):
            victims = remaining
    return victims
