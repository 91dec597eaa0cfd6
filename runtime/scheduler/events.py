"""The scheduler's inputs. What clients send is defined in `runtime.protocol`, and arrives in `ClientMessage`."""

from msgspec import Struct

from runtime.protocol.gpu_status import GpuStatus
from runtime.protocol.messages import AnyToNode
from runtime.protocol.records import RetryHints, Value
from runtime.protocol.wire import Message

# From the event loop of the scheduler's node


class ClockAdvanced(Struct, gc=False):
    """The time is `now`. Task timeouts are postponed by `suspended_seconds`, in which the run was stopped."""

    now: float
    suspended_seconds: float = 0.0


class PlacementRequested(Struct, gc=False):
    """Ends a batch of events. Queued tasks start only now, so that their order reflects the whole batch."""


# From a machine


class MachineEvent(Message):
    """An event that a remote machine can send too."""


class ClientMessage(MachineEvent):
    """A message from a driver or a worker."""

    client_id: int
    message: AnyToNode


class AttemptStarted(MachineEvent):
    """A worker process has been assigned the attempt."""

    attempt_id: int
    client_id: int
    pid: int


class AttemptFinished(MachineEvent):
    """The attempt returned or raised. `values` has one entry for each result, or one for all."""

    attempt_id: int
    values: list[Value]
    retry_hints: RetryHints | None = None
    peak_memory: int = 0
    peak_gpu_memory: int | None = None


class AttemptCrashed(MachineEvent):
    """The attempt's process exited without a result."""

    attempt_id: int
    cause: Value
    peak_memory: int = 0
    peak_gpu_memory: int | None = None
    gpu_out_of_memory: bool = False  # Some libraries abort the process instead of raising.


class AttemptRejected(MachineEvent):
    """The machine could not run the attempt. It is queued again without using a retry."""

    attempt_id: int


class AttemptOomKilled(MachineEvent):
    """The kernel killed the attempt's process for lack of memory. `AttemptCrashed` follows."""

    attempt_id: int
    peak_memory: int


class ResultsPinned(MachineEvent):
    """Keeps the objects that an exiting worker's results refer to, until the attempt's outcome arrives."""

    attempt_id: int
    object_ids: list[int]


class ResourcesReleased(MachineEvent):
    """The attempt's last event: its processes have exited or are idle, and its GPUs are clean."""

    attempt_id: int
    barrier_seconds: float = 0.0


class DriverConnected(MachineEvent):
    """A client that is not a worker has connected."""

    client_id: int


class ClientDisconnected(MachineEvent):
    """A driver's or worker's connection has closed."""

    client_id: int


class GpusChanged(MachineEvent):
    """A new reading of a machine's GPUs."""

    machine_id: int
    gpus: list[GpuStatus]


class MemoryMeasured(MachineEvent):
    """A new reading of the run's memory on one machine."""

    machine_id: int
    total_bytes: int
    bytes_by_attempt: dict[int, int]
    limit_source: str = ""
    remark: str = ""  # Set if external processes use part of `total_bytes`.
    growth_rate: float = 0.0  # Bytes per second.


class NoticeRequested(MachineEvent):
    """Asks to print `text`, unless a notice with the same `key` has been printed."""

    key: str | tuple[str, ...]
    text: str


# From whatever manages the machines


class MachineAdded(Struct):
    """A machine offers `amounts` (CPUs, memory and custom resources, by name) and `gpus`."""

    machine_id: int
    amounts: dict[str, int]
    gpus: list[GpuStatus]
    share_gpus: bool = False


class MachineLost(Struct):
    """No more events will arrive from the machine, its attempts or `client_ids`."""

    machine_id: int
    client_ids: list[int]
    reason: str


class MachineSuspended(Struct, gc=False):
    """Nothing starts on a suspended machine, so an adaptive cluster can retire it at any time."""

    machine_id: int
    is_suspended: bool


class ClusterStatus(Struct, frozen=True, gc=False):
    """Whether more machines can join. A run on one machine never sends this."""

    can_scale_up: bool
    is_homogeneous: bool = False  # Any machine that joins will be like the present ones.
    remark: str = ""  # Sentences that explain why machines are missing, each with a leading space.


type Event = (
    MachineEvent
    | ClockAdvanced
    | PlacementRequested
    | MachineAdded
    | MachineLost
    | MachineSuspended
    | ClusterStatus
)
