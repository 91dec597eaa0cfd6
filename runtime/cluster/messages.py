"""The messages between a cluster's processes."""

from typing import Any, NamedTuple

from msgspec import Struct

from runtime.protocol.gpu_status import GpuStatus
from runtime.protocol.messages import WriteOutput
from runtime.protocol.program import Program
from runtime.protocol.records import Assignment, Record, RunSettings, Value
from runtime.protocol.wire import Message, make_decoder
from runtime.scheduler.events import MachineEvent
from runtime.scheduler.instructions import ForgetObject, Send, StopAttempt


class Endpoint(Record, frozen=True):
    """A Dask worker's address, and the name of its handler that leads to one remote node."""

    worker_address: str
    handler_name: str


class ObjectKey(NamedTuple):
    """Identifies a large value in the cluster."""

    machine_id: int  # The machine that created it.
    number: int


class ClusterSettings(Struct):
    """What the driver knows about the cluster. It is pickled into `RunSettings.cluster`."""

    address: str
    dask_settings: bytes  # Dask's `Security` and comm configuration, which only the bridge may unpickle.
    max_machines: float
    machine_timeout: float  # Seconds without a message after which a machine is lost.
    baseline_environment: dict[str, str]  # The driver's environment without its program's changes.


class RemoteNodeSettings(Struct):
    """What a remote node is told about the run."""

    run_id: str
    machine_id: int
    machine_timeout: float
    driver_home_directory: str
    run_settings: RunSettings


class DaskWorkerInfo(Record, frozen=True):
    """What a remote node is told about its Dask worker."""

    thread_count: int
    memory_limit: int | None
    resources: dict[str, float]
    ip: str
    run_directory: str


# Why a connection is opened. The accepting node receives one of these, pickled.


class ObjectRequest(Message):
    """The accepting node sends the object's bytes."""

    key: ObjectKey


class FileRequest(Message):
    """The driver's node serves one `file_sync` operation."""


class ReverseConnection(Message):
    """Answers a remote node's `RequestReverseConnection`."""

    request_id: int


type ConnectionPurpose = ObjectRequest | FileRequest | ReverseConnection


# Between a node and its broker, on a Unix socket


class BrokerCommand(Message):
    """A message from a node to its broker."""


class BrokerEvent(Message):
    """A message from a broker to its node."""


class OpenConnection(BrokerCommand):
    """Connect to a remote node. Answered by `ConnectionResult`."""

    request_id: int
    endpoint: Endpoint
    purpose: bytes
    timeout: float


class ConnectScheduler(BrokerCommand):
    """The bridge's first command. Answered by `DaskWorkers` or `SchedulerUnreachable`."""

    address: str
    dask_settings: bytes


class ReportDemand(BrokerCommand):
    """What the run needs from an adaptive cluster. Answered like `ConnectScheduler`."""

    missing_worker_count: int
    retirable_addresses: list[str]


class LaunchRemoteNode(BrokerCommand):
    """Start a node on a Dask worker, and connect to it. Answered by `ConnectionResult`."""

    request_id: int
    endpoint: Endpoint
    run_id: str
    node_settings: bytes  # A pickled `RemoteNodeSettings`.
    timeout: float


class ConnectionResult(BrokerEvent):
    """`result` is the `Descriptor` of a socket, a `ConnectionError` or an `IncompatibleWorkerError`."""

    request_id: int
    result: Any


class IncomingConnection(BrokerEvent):
    """Another node has connected."""

    purpose: bytes
    descriptor: Any


class StartRemoteNode(BrokerEvent):
    """A remote node's first message. `descriptor` is its connection to the driver's node."""

    node_settings: bytes
    worker_info: DaskWorkerInfo
    descriptor: Any


class DaskWorkers(BrokerEvent):
    """The cluster's workers. One that is not running is closing, or has not started yet."""

    is_running_by_address: dict[str, bool]
    is_adaptive: bool


class SchedulerUnreachable(BrokerEvent):
    """The connection to Dask's scheduler has failed or ended."""

    reason: str


class IncompatibleWorkerError(Exception):
    """A Dask worker cannot run this version of nestune. The message says why."""


# Between the driver's node and a remote node. `DRIVER_NODE_DECODER` and `REMOTE_NODE_DECODER` list the other
# messages that each receives.


class ToRemoteNode(Message):
    """A message from the driver's node to a remote node."""


class FromRemoteNode(Message):
    """A message from a remote node to the driver's node."""


class DefineSources(ToRemoteNode):
    """The user's source files, kept until `ForgetObject`."""

    object_id: int
    sources: Value


class DefineProgram(ToRemoteNode):
    """An exported function, kept until `ForgetObject`."""

    object_id: int
    program: Program
    function: Value


class StartRemoteAttempt(ToRemoteNode):
    """A `StartAttempt` without the parts that the node already has."""

    attempt_id: int
    gpu_ids: tuple[str, ...]
    gpu_fraction: int
    program_id: int
    assignment: Assignment


class DropObject(ToRemoteNode):
    """The large value is freed in the whole cluster."""

    key: ObjectKey


class WatchReplicas(ToRemoteNode):
    """The run directories of machines that have replicas, whose paths may arrive in any string."""

    run_directories: list[str]


class SetGpuDemand(ToRemoteNode):
    """Whether a queued task requests a GPU."""

    has_queued_request: bool


class SetDriverSuspended(ToRemoteNode):
    """Whether the driver is suspended, in which case the machine's clock stops too."""

    is_suspended: bool


class Heartbeat(ToRemoteNode, FromRemoteNode):
    """Sent periodically, and returned by the remote node."""


class CloseNode(ToRemoteNode):
    """The run is ending. `idle_actor_ids` are the clients that may exit normally."""

    idle_actor_ids: set[int]


class NodeReady(FromRemoteNode):
    """The first message of a node that has started."""

    amounts: dict[str, int]
    gpus: list[GpuStatus]
    hostname: str
    ip: str


class NodeFailed(FromRemoteNode):
    """The only message of a node that cannot start."""

    reason: str


class NodeDescription(FromRemoteNode):
    """The machine's entry in `runtime.state()`."""

    description: dict[str, Any]


class AppendOutput(FromRemoteNode):
    """Output for a file on the driver's machine."""

    path: str
    data: bytes


class ReleaseObjects(FromRemoteNode):
    """The node has finished with one `RemoteSegment` for each of `keys`."""

    keys: list[ObjectKey]


class ReplicasCreated(FromRemoteNode):
    """The node is about to give out the first path into its replicas."""

    run_directory: str


class RequestReverseConnection(FromRemoteNode):
    """Asks the driver's node to connect, since nothing listens on its machine."""

    request_id: int
    purpose: ConnectionPurpose


BROKER_COMMAND_DECODER = make_decoder(BrokerCommand)
BROKER_EVENT_DECODER = make_decoder(BrokerEvent)
DRIVER_NODE_DECODER = make_decoder(FromRemoteNode, MachineEvent, WriteOutput)
# `ConnectionResult` is the error of a reverse connection.
REMOTE_NODE_DECODER = make_decoder(ToRemoteNode, Send, StopAttempt, ForgetObject, ConnectionResult)
