"""The scheduler's part of `runtime.state()`, as plain data. The keys are a public interface."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

from runtime.protocol.records import from_fixed_point
from runtime.scheduler.attempts import AttemptTable
from runtime.scheduler.explain import Explainer
from runtime.scheduler.machine_index import MachineIndex
from runtime.scheduler.objects import ObjectKind, ObjectTable
from runtime.scheduler.records import Task, TaskState


def sum_resources(machines: MachineIndex) -> dict[str, dict[str, float]]:
    """Return the "total" and "free" amounts of all machines together, by resource name."""
    sums: dict[str, dict[str, float]] = {"total": {}, "free": {}}
    for machine in machines.by_id.values():
        for key, resources in (("total", machine.total), ("free", machine.available)):
            for name, amount in from_fixed_point(resources.to_amounts()).items():
                sums[key][name] = sums[key].get(name, 0) + amount
    return sums


def describe_tasks(
    tasks: Collection[Task], explainer: Explainer, pids: dict[int, int]
) -> dict[str, list[dict[str, Any]]]:
    """Return the entries "tasks" and "actors"."""
    reasons_by_class: dict[Hashable, str] = {}

    def get_reason(task: Task) -> str:
        if task.state is not TaskState.QUEUED:
            return explainer.describe_task(task)
        if task.scheduling_class_key not in reasons_by_class:
            reasons_by_class[task.scheduling_class_key] = explainer.describe_task(task)
        return reasons_by_class[task.scheduling_class_key]

    def describe_task(task: Task) -> dict[str, Any]:
        attempt = task.host_attempt
        return {
            "id": f"{task.id:x}",
            "name": task.options.name,
            "state": "blocked" if task.attempt and task.attempt.is_blocked else task.state.value,
            "why": get_reason(task),
            "parent": f"{task.parent.id:x}" if task.parent else None,
            "depth": task.depth,
            "priority": task.priority,
            "attempts": task.attempt_count,
            "resources": task.request.to_amounts(),
            "gpus": list(attempt.allocation.gpu_ids) if attempt else [],
            "machine": attempt.allocation.machine_id if attempt else None,
            "pid": pids.get(attempt.client_id or 0) if attempt else None,
            "created_at": str(task.site),
        }

    actors = [
        describe_task(task)
        | {
            "registered_name": None if actor.death_cause else actor.options.name,
            "namespace": actor.options.namespace,
            "calls": len(actor.calls),
            "restarts": actor.restart_count,
            "cannot_evict": actor.eviction_error or None,
        }
        for task in tasks
        if task.is_actor and (actor := task.actor)
    ]
    return {"tasks": [describe_task(task) for task in tasks if not task.is_actor], "actors": actors}


def describe_objects(
    objects: ObjectTable,
    tasks: Collection[Task],
    attempts: AttemptTable,
    driver_ids: set[int],
    pids: dict[int, int],
) -> list[dict[str, Any]]:
    """Return the entry "objects", with everything that keeps each object alive."""
    holders: defaultdict[int, list[str]] = defaultdict(list)
    for client_id, held_ids in objects.ids_by_holder.items():
        attempt = attempts.by_client.get(client_id)
        name = attempt.task.label if attempt else "driver" if client_id in driver_ids else "idle worker"
        for object_id in held_ids:
            holders[object_id].append(f"{name} (pid {pids[client_id]})" if client_id in pids else name)
    for task in tasks:
        for object_id in task.pinned_ids:
            holders[object_id].append(f"arguments of {task.label}")
        if task.is_actor and task.actor and task.actor.saved_state:
            for object_id in task.actor.saved_state.references:
                holders[object_id].append(f"evicted {task.label}")
    for entry in objects.entries.values():
        for object_id in entry.value.references if entry.value else ():
            holders[object_id].append(f"object {entry.id:x}")
    return [
        {
            "id": f"{entry.id:x}",
            "kind": entry.kind.value,
            "size": entry.value.size if entry.value else None,
            "on_disk": bool(entry.value and entry.value.segment is not None and entry.value.segment.path),
            "holders": list(dict.fromkeys(holders[entry.id])),
            "created_at": str(entry.site),
        }
        for entry in objects.entries.values()
        if entry.kind is not ObjectKind.ACTOR
    ]
