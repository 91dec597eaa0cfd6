"""The messages between a node and its clients: the driver and the workers."""

from typing import TYPE_CHECKING, Any, Literal

from runtime.protocol.program import Program
from runtime.protocol.records import (
    Assignment,
    CallSite,
    RetryHints,
    RunInfo,
    RunSettings,
    TaskOptions,
    Value,
)
from runtime.protocol.wire import Message, make_decoder, make_union


class ToNode(Message):
    """A message that a client sends."""


class ToClient(Message):
    """A message that a client receives."""


# Starting a run


class StartNode(ToNode):
    """The driver's first message, answered by `Welcome` or `StartRefused`."""

    settings: RunSettings


class Welcome(ToClient):
    """The first message to a client that is not a worker."""

    client_id: int
    run: RunInfo


class StartRefused(ToClient):
    """The settings cannot be met. `error` is the exception that `init` raises."""

    error: Any


class RegisterProcess(ToNode):
    """The pid of a client that is not a worker."""

    pid: int


class PrestartForkServer(ToNode):
    """The driver's imports so far, which a fork server can repeat before any work is submitted."""

    program: Program
    sources: Value


class SetMaxMachines(ToNode):
    """How many machines the cluster can scale up to; may be infinite."""

    max_machines: float


class Wake(ToNode, ToClient):
    """Returned by the node, to wake the client's thread that is reading the socket."""


# Objects


class UpdateReferences(ToNode):
    """The client now holds `acquired_ids`, and then no longer holds `released_ids`. Idempotent."""

    acquired_ids: list[int]
    released_ids: list[int]


class PutObject(ToNode):
    """Store a value, which the client then holds. `kind` is "put", "function" or "sources"."""

    object_id: int
    value: Value
    site: CallSite
    kind: str = "put"
    program: Program | None = None


class ObjectReady(ToClient):
    """A subscribed object has its value. `value` is None if it is not inline, and must be fetched."""

    object_id: int
    value: Value | None


class ErrorObserved(ToNode):
    """User code has received these objects' errors, so they are not reported as unhandled."""

    object_ids: list[int]


# Tasks and actors, from the submitter


class Submission(ToNode):
    """New work, whose results have consecutive ids from `task_id`. The client holds them."""

    task_id: int
    target_id: int  # The id of the exported function or class, or of the actor.
    options: TaskOptions
    arguments: Value
    dependencies: tuple[int, ...]
    site: CallSite
    parent_call_id: int = 0  # The actor call that submits this, if any.


class SubmitTask(Submission):
    """Run a task, or create an actor if `options.actor` is set."""


class CallActor(Submission):
    """Call the method `options.method` of the actor `target_id`."""


class CancelTask(ToNode):
    """Cancel the task or call that produces `object_id`."""

    object_id: int
    force: bool
    recursive: bool


class SetPriority(ToNode):
    """Change the priority of the task that produces `object_id`."""

    object_id: int
    priority: int


class KillActor(ToNode):
    """Kill an actor's process."""

    actor_id: int
    no_restart: bool


# Tasks and actors, to the worker


class RunTask(ToClient):
    """Run a task or create an actor. `function` is None if the worker already has `program_id`."""

    program_id: int
    function: Value | None
    is_last: bool  # The worker exits after this task.
    assignment: Assignment


class RunActorCall(ToClient):
    """Queue a call in the actor's worker."""

    assignment: Assignment


class InterruptTask(ToClient):
    """The task or call is cancelled. For a task, SIGINT follows."""

    task_id: int


class ForgetProgram(ToClient):
    """The function's object is freed, so the worker drops its copy."""

    program_id: int


class ExitWorker(ToClient):
    """Exit after the queued work. The node kills the worker `timeout` seconds after it sends this."""

    timeout: float | None = None


class EvictActor(ToClient):
    """Finish with the pickled instance as the result, or answer `EvictionRefused`."""


# Tasks and actors, from the worker


class SetWaiting(ToNode):
    """The running task has begun or ceased to wait, and its CPUs are released meanwhile."""

    waiting: bool


class TaskFinished(ToNode):
    """The worker's task or actor has ended. A single value stands for all its results."""

    values: list[Value]
    retry_hints: RetryHints | None = None
    peak_memory: int = 0
    peak_gpu_memory: int = 0


class ActorConstructed(ToNode):
    """The actor's constructor has returned."""


class ActorCallStarted(ToNode):
    """Sent only for a call that has a timeout."""

    task_id: int


class ActorCallFinished(ToNode):
    """The results of one call. A single value stands for all of them."""

    task_id: int
    values: list[Value]
    retry_hints: RetryHints | None = None


class EvictionRefused(ToNode):
    """The actor cannot be pickled, and continues to take calls."""

    reason: str


class ImportPreloadable(ToNode):
    """The worker has made an import that its fork server can make in advance, with no observable effect."""

    module_name: str


class ImportSlow(ToNode):
    """The worker has spent `seconds` of CPU time on an import that must execute where it is written."""

    module_name: str
    seconds: float


# From a running task to its submitter. A value that contains references is also stored as the object
# `container_id`, held by the receiver, which keeps them alive in transit. Otherwise `container_id` is 0.


class SendToSubmitter(ToNode):
    """A message, or a question if `request_id` is set."""

    task_id: int
    value: Value
    container_id: int
    request_id: int = 0


class AnswerQuestion(ToNode):
    """The submitter's answer, which the client `asker_id` receives as an `AnswerReply`."""

    asker_id: int
    request_id: int
    value: Value
    container_id: int


class YieldItem(ToNode):
    """A generator's item, to be stored as `object_id`."""

    task_id: int
    index: int
    value: Value
    object_id: int


class StreamConsumed(ToNode, ToClient):
    """The total weight of the items that the submitter has read, forwarded to the generator's worker."""

    task_id: int
    consumed_bytes: int


class CloseStream(ToNode):
    """The submitter has dropped the generator."""

    task_id: int


class TaskEvent(ToClient):
    """An event of a task that has an inbox or is a generator, sent to its submitter."""

    task_id: int


class TaskStarted(TaskEvent):
    """An attempt has received its resources."""

    queued_seconds: float
    cpus: float
    gpu_ids: list[str]
    barrier_seconds: float
    gpu_concurrency: int | None = None


class TaskMessage(TaskEvent):
    """A forwarded `SendToSubmitter`."""

    value: Value
    container_id: int
    asker_id: int
    request_id: int


class TaskItem(TaskEvent):
    """A forwarded `YieldItem`. `value` is None if it is not inline; `size` is its `Value.size`."""

    object_id: int
    value: Value | None
    size: int


class TaskEnded(TaskEvent):
    """The last event, which follows the task's `ObjectReady`."""

    peak_memory: int
    peak_gpu_memory: int | None = None


# Deadlock detection


class Probe(ToClient):
    """The run has stalled. The client answers with `ProbeResponse` when it next reads."""

    round: int


class ProbeResponse(ToNode):
    """`awaited_ids` is None if no user code in the client is waiting."""

    round: int
    is_stalled: bool
    awaited_ids: list[int] | None


class RaiseDeadlock(ToClient):
    """Raise DeadlockError in one of the client's waits."""

    message: str


# Requests. Each is answered by one `Reply` with the same `request_id`.


class Request(ToNode):
    """A message whose reply reflects all the client's earlier messages."""

    request_id: int


class Reply(ToClient):
    """`result` is plain data, in which tuples arrive as lists. Its type is given by each request."""

    request_id: int
    result: Any = None


class ValuesReply(Reply, kw_only=True):
    """The reply to `FetchObjects`."""

    values: list[Value]


class ActorReply(Reply, kw_only=True):
    """An existing named actor, which the client then holds."""

    actor_id: int
    interface: bytes


class AnswerReply(Reply, kw_only=True):
    """A forwarded `AnswerQuestion`."""

    value: Value
    container_id: int


class Subscribe(Request):
    """Send `ObjectReady` for each object when it is ready; before the reply if it is ready now."""

    object_ids: list[int]


class FetchObjects(Request):
    """Get the values of ready objects, as a `ValuesReply`."""

    object_ids: list[int]


class PutLargeObject(Request):
    """Store a segment. The result is None, or the reason why it does not fit."""

    put: PutObject


class FindActor(Request):
    """Answered by an `ActorReply`, or by a plain `Reply` if no live actor has the name."""

    namespace: str
    name: str


class CreateNamedActor(Request):
    """Answered by a plain `Reply` if the actor is created, or by an `ActorReply` if the name is taken."""

    submission: SubmitTask


class IsActorCall(Request):
    """The result is whether an unfinished actor call produces the object."""

    object_id: int


class ExplainObjects(Request):
    """The result is a text that says why the objects are not ready."""

    object_ids: list[int]


class GetResources(Request):
    """The result maps "total" and "free" to amounts by resource name."""


class GetMachines(Request):
    """The result has a dict for each machine, with the keys "id", "hostname", "ip" and "resources"."""


class GetState(Request):
    """The result is the dict that `state()` returns."""


class SyncFiles(Request):
    """An operation of `runtime.files` on the client `owner_id`'s replica. The result is None or an exception."""

    owner_id: int
    path: str  # On the driver's machine.


class FindLocalPath(SyncFiles):
    """`files.local`. The result is the path on this machine, or an exception."""


class PullFiles(SyncFiles):
    """`files.pull`."""

    only: str
    skip: str


class PushFiles(SyncFiles):
    """`files.push`."""

    is_appended: bool


class ReserveFile(SyncFiles):
    """`files.reserve`."""


class RemoveDirectory(SyncFiles):
    """`files.remove`."""


# The driver's console, which has a socket of its own


class WriteOutput(Message):
    """Text for one of the driver's standard streams."""

    stream: Literal["stdout", "stderr"]
    text: str


class CallInDriver(ToNode):
    """A call of `tell_driver`, which the node forwards to the driver's console."""

    target: str
    pickled_arguments: bytes


# The types of a field that contains a message.
if TYPE_CHECKING:
    type AnyToNode = ToNode
    type AnyToClient = ToClient
else:
    AnyToNode, AnyToClient = make_union(ToNode), make_union(ToClient)

NODE_DECODER = make_decoder(ToNode)
CLIENT_DECODER = make_decoder(ToClient)
CONSOLE_DECODER = make_decoder(WriteOutput, CallInDriver)
