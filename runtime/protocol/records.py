"""The records inside messages: values, resource requests, task options and run settings."""

from enum import IntEnum
from typing import Any

from msgspec import Struct

UNIT = 10_000  # One CPU, GPU or custom resource in fixed point. Memory counts in bytes.
CPU, GPU, MEMORY = "CPU", "GPU", "memory"
STREAMING = -1  # The `num_returns` of a generator.
# A client id contains its machine id above these bits. The driver's machine is 0.
MACHINE_SHIFT = 48
RUN_PREFIX = "nestune-run-"  # Prefix of a run directory's name, on any machine.


class Record(Struct, array_like=True, frozen=True, gc=False):
    """An immutable struct that is encoded as a msgpack array. It must not be part of a reference cycle."""


class CallSite(Record, frozen=True):
    """The line of user code that created a task or an object."""

    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"


class ValueKind(IntEnum):
    """What a `Value` contains."""

    RETURNED = 0  # A pickled result.
    RAISED = 1  # A pickled RayTaskError.
    FAILED = 2  # A `Failure`, which the node can create and read without unpickling.


class Failure(Record, frozen=True):
    """An error that the runtime reports. `error_type` names a class in `runtime.exceptions`."""

    error_type: str
    message: str
    signal: int | None = None  # The signal that terminated the worker.
    cause: Value | None = None  # An error whose text the reader appends to `message`.


class Value(Record, frozen=True):
    """A serialized result or error. The content is in `data` or `segment`, or in `failure` if it is FAILED.

    A RAISED value has a `failure` too, with its text, so that the node can print it.
    """

    kind: ValueKind
    data: bytes = b""
    references: tuple[int, ...] = ()  # The ids of the objects that the content refers to.
    segment: Any = None  # An `objects.segments.Segment`, whose descriptor is sent beside the frame.
    failure: Failure | None = None

    @property
    def is_inline(self) -> bool:
        """Whether the content is in the message, not in the object store."""
        return self.segment is None

    @property
    def size(self) -> int:
        """The size of the pickle and its buffers, in bytes."""
        return len(self.data) if self.segment is None else int(self.segment.size)


def make_failure(
    error_type: str, message: str, signal: int | None = None, cause: Value | None = None
) -> Value:
    """Return a value that raises `runtime.exceptions.<error_type>` when it is read."""
    return Value(ValueKind.FAILED, failure=Failure(error_type, message, signal, cause))


def to_fixed_point(amount: float) -> int:
    """Round down, so that three thirds fit in one, but tolerate 0.3 being 0.29999..."""
    return int(amount * UNIT + 1e-6)


def from_fixed_point(amounts: dict[str, int]) -> dict[str, float]:
    """Convert amounts by resource name to CPUs, GPUs and bytes, omitting those that are not positive."""
    return {name: amount / (1 if name == MEMORY else UNIT) for name, amount in amounts.items() if amount > 0}


class ResourceRequest(Record, frozen=True, cache_hash=True):
    """The resources that a task or actor holds while it runs, in fixed point."""

    cpus: int = 0
    others: tuple[tuple[str, int], ...] = ()  # Memory and custom resources by name; no amount is zero.
    gpus: int = 0
    gpu_memory: int = 0
    gpu_auto: bool = False  # The node chooses how many such requests share a GPU.

    @property
    def uses_gpu(self) -> bool:
        """Whether the request includes a GPU fraction or GPU memory."""
        return bool(self.gpus or self.gpu_memory)

    @property
    def memory(self) -> int | None:
        """The requested memory in bytes, if any."""
        return dict(self.others).get(MEMORY)

    def to_amounts(self) -> dict[str, float]:
        """Return the requested CPUs, GPUs, bytes and custom resources by name."""
        return from_fixed_point({CPU: self.cpus, GPU: self.gpus, **dict(self.others)})


class ActorOptions(Record, frozen=True):
    """The options that only an actor has."""

    interface: bytes = b""  # The pickled method table that a handle needs; opaque to the node.
    name: str | None = None
    namespace: str = ""
    detached: bool = False
    evictable: bool = False
    max_restarts: int = 0
    max_concurrency: int = 1
    is_async: bool = False


class OutputPaths(Record, frozen=True):
    """The files to which a task's standard streams are appended."""

    stdout: str
    stderr: str


class TaskOptions(Record, frozen=True, cache_hash=True):
    """How to run a task, create an actor (`actor` is set) or call one (`method` is set)."""

    name: str
    resources: ResourceRequest = ResourceRequest()
    method: str = ""
    max_retries: int = 0
    priority: int | None = None
    timeout: float | None = None
    retry_on: bytes | None = None  # Pickled exception classes.
    max_calls: int = 0
    num_returns: int = 1
    has_inbox: bool = False
    env_vars: tuple[tuple[str, str], ...] = ()
    output: OutputPaths | None = None
    actor: ActorOptions | None = None
    has_dynamic_returns: bool = False  # The one result lists a reference for each yielded item.


class Assignment(Record, frozen=True):
    """One attempt at a task, an actor or an actor call, as the scheduler sends it to a worker."""

    task_id: int
    options: TaskOptions
    arguments: Value
    dependencies: list[Value]  # The values of the references that were passed as arguments.
    attempt_number: int = 0
    depth: int = 0
    priority: int = 0
    saved_state: Value | None = None  # The pickled instance of an evicted actor.
    consumed_bytes: int = 0  # From the submitter's last `StreamConsumed`.


class RetryHints(Record, frozen=True):
    """Why an attempt that raised may be retried."""

    retryable: bool = False
    gpu_out_of_memory: bool = False


class RunInfo(Record, frozen=True):
    """What every client knows about its run."""

    id: str
    address: str  # The socket path of this machine's node.
    namespace: str
    on_cluster: bool = False
    ip: str = "127.0.0.1"  # This machine's address in the cluster.


class RunSettings(Record, frozen=True):
    """The validated arguments of `init`."""

    driver_pid: int
    driver_argv: tuple[str, ...] = ()
    cpus: float | None = None
    gpus: int | None = None
    memory: int | None = None
    store_memory: int | None = None
    resources: tuple[tuple[str, float], ...] = ()
    share_gpus: bool = False
    log_to_driver: bool = True
    namespace: str = ""
    cluster: bytes = b""  # The pickled connection settings of a Dask cluster.
