"""Messages that say why a task waits, or why it can never start."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from runtime.protocol.gpu_status import GpuStatus
from runtime.protocol.records import CPU, GPU, MEMORY, UNIT, ResourceRequest
from runtime.scheduler.attempts import AttemptTable
from runtime.scheduler.machine_index import MachineIndex
from runtime.scheduler.machines import Machine
from runtime.scheduler.memory import MemoryPolicy
from runtime.scheduler.nesting import InstanceLimiter
from runtime.scheduler.records import Attempt, Task, TaskState
from runtime.scheduler.tasks import TaskTable
from runtime.scheduler.timers import Timers
from runtime.units import format_size

_MAX_LINES = 8
_INIT_OPTIONS = {CPU: "num_cpus=...", GPU: "num_gpus=...", MEMORY: "memory=..."}
_CYCLE_REMEDY = (
    "The waits form a cycle. An actor runs one call at a time, so it can't wait for a call to itself, "
    "even through other tasks: return the reference instead, or raise max_concurrency."
)


class Explainer:
    """Describes the scheduler's tables, and changes none of them."""

    def __init__(
        self,
        tasks: TaskTable,
        attempts: AttemptTable,
        machines: MachineIndex,
        limiter: InstanceLimiter,
        memory: MemoryPolicy,
        timers: Timers,
    ) -> None:
        self._tasks = tasks
        self._attempts = attempts
        self._machines = machines
        self._limiter = limiter
        self._memory = memory
        self._timers = timers

    def describe_task(self, task: Task) -> str:
        """Return the predicate of a sentence whose subject is the task, such as "is running"."""
        actor = task.actor
        if task.missing_argument_count:
            return f"waits for its arguments from {self._list_producers(task.dependencies)}"
        if actor and not task.is_actor:
            if not actor.is_ready:
                return f"waits for its {actor.task.label}, which {self.describe_task(actor.task)}"
            if task.state is not TaskState.RUNNING or (
                actor.is_serial and task.id != next(iter(actor.sent_calls))
            ):
                return f"waits behind earlier calls to its {actor.task.label}"
        if task.state is TaskState.QUEUED:
            return self._describe_queued_task(task)
        if task.state is TaskState.EVICTED:
            return "is evicted until its next call"
        attempt = task.host_attempt
        if attempt is None or attempt.client_id is None:
            return "is starting"
        if attempt.is_waiting:
            return "is blocked, waiting for other work"
        if attempt.open_question_count:
            return "waits for its submitter's answer"
        if actor and task.is_actor and not actor.sent_calls:
            return "is idle" if actor.is_ready else "is exiting" if attempt.is_exiting else "is starting"
        return "is running"

    def describe_objects(self, object_ids: Iterable[int]) -> str:
        """Return one line for each group of similar tasks that these objects wait for."""
        groups: dict[Hashable, list[Task]] = {}
        for task in filter(None, map(self._tasks.get_producer, object_ids)):
            actor_state = task.actor.task.state if task.actor else None
            groups.setdefault((task.label, task.state, task.scheduling_class_key, actor_state), []).append(
                task
            )
        return "\n".join(
            f"The {first.label}{f' (and {len(rest)} more like it)' if rest else ''} {self.describe_task(first)}."
            for first, *rest in list(groups.values())[:_MAX_LINES]
        )

    def describe_deadlock(self, awaited_ids_by_client: dict[int, list[int]], queued_tasks: list[Task]) -> str:
        """Return the message of a `DeadlockError`: the waiters, the causes and the remedies."""
        waiters = []
        for client_id, awaited_ids in awaited_ids_by_client.items():
            attempt = self._attempts.by_client.get(client_id)
            if attempt and attempt.open_question_count:
                awaited = "its submitter's answer"
            else:
                awaited = self._list_producers(awaited_ids) or "work that has ended"
            waiters.append(f"The {attempt.task.label if attempt else 'driver'} waits for {awaited}.")
        causes = [f"The {task.label} {self.describe_task(task)}." for task in queued_tasks]
        if not causes:
            all_awaited_ids = [id for awaited_ids in awaited_ids_by_client.values() for id in awaited_ids]
            causes = self.describe_objects(all_awaited_ids).splitlines()
        remedies = [remedy for task in queued_tasks for remedy in self._get_remedies(task)] or [_CYCLE_REMEDY]
        sections = {"Waiters": waiters, "Causes": causes, "Remedies": remedies}
        return "No task in this run can make progress.\n" + "\n".join(
            f"{title}:\n" + "\n".join(f"  - {line}" for line in list(dict.fromkeys(lines))[:_MAX_LINES])
            for title, lines in sections.items()
            if lines
        )

    def _list_producers(self, object_ids: Iterable[int]) -> str:
        return _format_counts(task.label for task in filter(None, map(self._tasks.get_producer, object_ids)))

    def _describe_queued_task(self, task: Task) -> str:
        machines, request = self._machines, task.request
        if not machines.by_id:
            return f"waits for the cluster's first machine.{_get_cluster_remark(machines)}".removesuffix(".")
        if not (feasible_machines := machines.get_feasible_machines(request)):
            required, offered = _describe_nearest_machine(request, machines)[1:]
            return f"waits for a machine with {required} to join; the nearest so far has {offered}"
        if all(machine.is_suspended for machine in feasible_machines):
            return "waits for an idle machine to be taken back from the cluster"
        machine = min(
            feasible_machines,
            key=lambda machine: len(machine.get_missing_resources(request, machine.available)),
        )
        if missing_names := machine.get_missing_resources(request, machine.available):
            return ", and ".join(self._describe_shortage(request, name, machine) for name in missing_names)
        start_time = self._limiter.get_start_time(task, machines.total_cpus)
        if start_time > self._timers.now:
            return (
                "waits for one of its started instances to end, since together they already request every CPU"
            )
        if not self._memory.can_start_task(task, machine, is_extra_instance=start_time > 0):
            remark = self._memory.get_reading(machine).remark.removesuffix(".")
            return "waits for memory, since the run is near its limit" + (remark and f". {remark}")
        return "waits behind tasks that were submitted earlier or have a higher priority"

    def _describe_shortage(self, request: ResourceRequest, name: str, machine: Machine) -> str:
        text = f"needs {_format_requested_amount(request, name)}"
        if holders := _format_counts(map(_describe_holder, self._get_holders(name))):
            total = sum(other.total.to_amounts().get(name, 0) for other in self._machines.by_id.values())
            verb = "is" if total <= UNIT else "are"
            text += f", but the run's {_format_amount(name, total)} {verb} held by {holders}"
        if name == GPU:
            text += "".join(
                f"; {_describe_external_use(gpu)}" for gpu in machine.get_externally_held_gpus(request)
            )
        return text

    def _get_remedies(self, task: Task) -> Iterator[str]:
        for machine in self._machines.get_feasible_machines(task.request)[:_MAX_LINES]:
            for name in machine.get_missing_resources(task.request, machine.available):
                for attempt in self._get_holders(name):
                    holder, actor = attempt.task.options.name, attempt.task.actor
                    if not actor:
                        yield (
                            f"A waiting task releases only its CPUs. Take {name} off {holder}, "
                            "and request it only in the task that uses it."
                        )
                    elif actor.eviction_error:
                        yield f"Remove what prevents the eviction of {holder}: {actor.eviction_error}"
                    else:
                        if not actor.options.evictable:
                            yield f"Give {holder} evictable=True, so that its actors are time-shared."
                        yield f"Create fewer {holder} actors, or end finished ones: kill() them or drop their handles."
                fraction_hint = " (fractions are allowed)" if name != MEMORY else ""
                yield f"Request less {name}{fraction_hint}, or give the run more."
            if machine.is_above_soft_memory_limit:
                yield "Use less memory, or give the run more."

    def _get_holders(self, name: str) -> list[Attempt]:
        def is_holder(attempt: Attempt) -> bool:
            if name == CPU:
                return bool(attempt.request.cpus) and not attempt.is_blocked
            return bool(attempt.allocation.gpu_ids) if name == GPU else name in dict(attempt.request.others)

        return list(filter(is_holder, self._attempts.by_id.values()))


def describe_infeasible_request(task: Task, machines: MachineIndex) -> str:
    """Return the message of the `InfeasibleError` of a task that no machine can run."""
    if not machines.by_id:
        return f"The {task.label} can never start: the cluster has no machine.{_get_cluster_remark(machines)}"
    name, required, offered = _describe_nearest_machine(task.request, machines)
    if machines.cluster_status:
        return (
            f"The {task.label} can never start: it needs {required}, and the machine that "
            f"comes nearest has {offered}. Request less, or add Dask workers that have it."
        )
    option = _INIT_OPTIONS.get(name, f"resources={{{name!r}: ...}}")
    return (
        f"The {task.label} can never start: it needs {required}, and this run has {offered}. "
        f"Request less, or start the run with init({option})."
    )


def _describe_nearest_machine(request: ResourceRequest, machines: MachineIndex) -> tuple[str, str, str]:
    """Return a resource that the most suitable machine lacks, the requested amount and the machine's."""
    machine = min(machines.by_id.values(), key=lambda machine: len(machine.get_infeasible_resources(request)))
    name = machine.get_infeasible_resources(request)[0]
    offered = _format_amount(name, machine.total.to_amounts().get(name, 0))
    if name == GPU and request.gpu_memory and machine.gpus:
        offered += f", with at most {format_size(max(gpu.total_bytes for gpu in machine.gpus))} each"
    if name == GPU and request.gpus > UNIT and not all(gpu.combinable for gpu in machine.gpus):
        offered += ", but a process can use only one MIG instance"
    return name, _format_requested_amount(request, name), offered


def _get_cluster_remark(machines: MachineIndex) -> str:
    return machines.cluster_status.remark if machines.cluster_status else ""


def _describe_external_use(gpu: GpuStatus) -> str:
    holder = gpu.holder or "another program"
    if gpu.leased:
        return f"{gpu.id} is leased by {holder}"
    if gpu.occupied:
        return f"{gpu.id} takes one process, and has {holder} (if that is an MPS server, use init(share_gpus=True))"
    return (
        f"{gpu.id} has {format_size(gpu.external_bytes)} in use by {holder} "
        "(gpu_memory= or init(share_gpus=True) would share it)"
    )


def _describe_holder(attempt: Attempt) -> str:
    suffix = " (being cleaned up)" if attempt.has_outcome else " (blocked)" if attempt.is_blocked else ""
    return attempt.task.label + suffix


def _format_requested_amount(request: ResourceRequest, name: str) -> str:
    if name == GPU and request.gpu_memory:
        return f"{format_size(request.gpu_memory)} of GPU memory"
    return _format_amount(name, {CPU: request.cpus, GPU: request.gpus, **dict(request.others)}[name])


def _format_amount(name: str, amount: int) -> str:
    if name == MEMORY:
        return f"{format_size(amount)} of memory"
    if name in (CPU, GPU):
        return f"{amount / UNIT:g} {name}{'' if 0 < amount <= UNIT else 's'}"
    return f"{amount / UNIT:g} of {name!r}"


def _format_counts(labels: Iterable[str]) -> str:
    counts = Counter(labels).most_common(_MAX_LINES)
    return ", ".join(label if count == 1 else f"{count} x {label}" for label, count in counts)
