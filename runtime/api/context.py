"""What running code can query about its own task."""

from typing import Any

from runtime.api.actors import ActorHandle
from runtime.api.refs import ObjectRef
from runtime.api.session import get_client, session
from runtime.api.task_context import get_running_actor, get_running_task, worker_state
from runtime.protocol.records import MACHINE_SHIFT


class RuntimeContext:
    """Describes the calling task, actor or driver."""

    @property
    def attempt_number(self) -> int:
        """The number of earlier attempts at this task."""
        task = get_running_task()
        return task.attempt_number if task else 0

    @property
    def depth(self) -> int:
        """How many tasks or actors enclose this code: 0 in the driver."""
        return worker_state.task.depth + 1 if session.in_worker and worker_state.task else 0

    @property
    def priority(self) -> int:
        """The priority with which this task or actor started."""
        return worker_state.task.priority if worker_state.task else 0

    @property
    def namespace(self) -> str:
        """The run's default namespace for actor names."""
        return get_client().run.namespace

    @property
    def on_cluster(self) -> bool:
        """Whether the run was started with an address."""
        return get_client().run.on_cluster

    @property
    def was_current_actor_reconstructed(self) -> bool:
        """Whether this actor has had an earlier process."""
        actor = get_running_actor()
        return bool(actor and actor.attempt_number)

    @property
    def current_actor(self) -> ActorHandle:
        """A handle to this actor."""
        actor = get_running_actor()
        if not (actor and actor.options.actor):
            raise RuntimeError("current_actor is available only inside an actor.")
        return ActorHandle(ObjectRef(actor.id), actor.options.actor.interface)

    def get_job_id(self) -> str:
        """Return the run's id."""
        return get_client().run.id

    def get_node_id(self) -> str:
        """Return this machine's "NodeID" in `nodes()`."""
        return format_node_id(get_client().id >> MACHINE_SHIFT)

    def get_worker_id(self) -> str:
        """Return this process's id in the run."""
        return f"{get_client().id:x}"

    def get_task_id(self) -> str | None:
        """Return the id of this task or actor call, or None in the driver."""
        task = get_running_task()
        return f"{task.id:x}" if task else None

    def get_task_name(self) -> str | None:
        """Return the name of this task or actor call, or None in the driver."""
        task = get_running_task()
        return task.options.name if task else None

    def get_actor_id(self) -> str | None:
        """Return this actor's id, or None outside an actor."""
        actor = get_running_actor()
        return f"{actor.id:x}" if actor else None

    def get_actor_name(self) -> str | None:
        """Return this actor's `name=`, if it has one."""
        actor = get_running_actor()
        return actor.options.actor.name if actor and actor.options.actor else None

    def get_assigned_resources(self) -> dict[str, float]:
        """Return the resources that this task or actor holds."""
        return worker_state.task.options.resources.to_amounts() if worker_state.task else {}

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        """Return the ids of the assigned GPUs, under the key "GPU"."""
        return {"GPU": list(worker_state.gpu_ids)}

    def is_canceled(self) -> bool:
        """Return whether this task or call is cancelled. A synchronous actor's call gets no other signal."""
        task = get_running_task()
        if task:
            get_client().connection.poll()
        return bool(task and task.is_cancelled)


def get_runtime_context() -> RuntimeContext:
    """Return the context of the calling task, actor or driver."""
    return RuntimeContext()


def get_gpu_ids() -> list[Any]:
    """Return the GPUs in this task's CUDA_VISIBLE_DEVICES: indices, or UUIDs under MIG and MPS."""
    return [int(gpu_id) if gpu_id.isdigit() else gpu_id for gpu_id in worker_state.gpu_ids]


def peak_memory() -> int:
    """Return this worker's peak bytes, excluding those shared with its fork server. 0 in the driver."""
    return worker_state.peak_memory.read_peak_bytes() if worker_state.peak_memory else 0


def get_node_ip_address() -> str:
    """Return this machine's address in the cluster; 127.0.0.1 in the driver, and without a cluster."""
    return session.client.run.ip if session.client else "127.0.0.1"


def format_node_id(machine_id: int) -> str:
    """Return the id that users see for a machine."""
    return f"{get_client().run.id}-{machine_id}"
