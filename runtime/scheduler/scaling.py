"""What the queue needs from a cluster. These functions change nothing."""

from math import ceil, inf

from runtime.protocol.records import CPU, GPU, ResourceRequest
from runtime.scheduler.machine_index import MachineIndex
from runtime.scheduler.machines import Machine
from runtime.scheduler.queue import TaskQueue
from runtime.scheduler.records import Task

_SCALE_UP_DELAY = 0.5  # A shorter burst of tasks ends before any machine could join.
_INFEASIBLE_DELAY = 1.0  # Lets the status of a cluster that was scaled just before the submission arrive.
_MAX_FIRST_STEP = 4  # Machines. Above this size a cluster at most doubles at a time.


def get_needed_machine_ids(queue: TaskQueue, machines: MachineIndex) -> set[int]:
    """Return the machines that could run a queued task."""
    requests = {scheduling_class.min_request for scheduling_class in queue.classes.values()}
    return {machine.id for request in requests for machine in machines.get_feasible_machines(request)}


def count_missing_machines(queue: TaskQueue, machines: MachineIndex, now: float) -> int:
    """Return how many more machines like the present ones the queue could use."""
    if not machines.by_id:
        return int(bool(queue.classes))
    machine_count = 0.0
    for scheduling_class in queue.classes.values():
        task = scheduling_class.get_first_entry().task
        feasible_machines = machines.get_feasible_machines(task.request)
        if feasible_machines and not task.is_dormant and now - task.queued_at >= _SCALE_UP_DELAY:
            machine_count += scheduling_class.size / _count_fitting_instances(
                task.request, feasible_machines[0]
            )
    return min(ceil(machine_count), max(_MAX_FIRST_STEP, len(machines.by_id)))


def find_infeasible_tasks(queue: TaskQueue, machines: MachineIndex, now: float) -> list[Task]:
    """Return queued tasks that neither a present machine nor one that can still join could run."""
    status = machines.cluster_status
    if status is None or (status.can_scale_up and not status.is_homogeneous):
        return []

    def is_infeasible(task: Task) -> bool:
        return now - task.queued_at >= _INFEASIBLE_DELAY and not machines.get_feasible_machines(task.request)

    return [
        task
        for scheduling_class in queue.classes.values()
        if is_infeasible(scheduling_class.get_first_entry().task)
        for task in filter(is_infeasible, scheduling_class.get_tasks())
    ]


def _count_fitting_instances(request: ResourceRequest, machine: Machine) -> float:
    totals = machine.total.to_amounts()
    requested = {CPU: request.cpus, GPU: request.gpus, **dict(request.others)}
    return min((max(1, totals[name] // amount) for name, amount in requested.items() if amount), default=inf)
