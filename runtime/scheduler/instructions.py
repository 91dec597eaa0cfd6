"""The scheduler's outputs, which the node executes."""

from collections.abc import Hashable

from msgspec import Struct

from runtime.protocol.messages import AnyToClient, ToClient
from runtime.protocol.program import Program
from runtime.protocol.records import Assignment, TaskOptions, Value
from runtime.protocol.wire import Message


class Send(Message):
    """Send `message` to a client, if it is still connected."""

    client_id: int
    message: AnyToClient


class StartAttempt(Struct, gc=False):
    """Run a task or an actor on resources that the scheduler has allocated.

    The machine answers with `AttemptStarted` once it has a process; then with `AttemptFinished`,
    `AttemptCrashed` or `AttemptRejected`; and last with `ResourcesReleased`.
    """

    attempt_id: int
    machine_id: int
    gpu_ids: tuple[str, ...]
    gpu_fraction: int  # Of each GPU, in fixed point.
    program: Program
    program_id: int
    function: Value
    sources: Value
    assignment: Assignment

    @property
    def options(self) -> TaskOptions:
        """The options of the task or actor."""
        return self.assignment.options


class StopAttempt(Message):
    """Kill the attempt's process if `force` is set. Otherwise send it SIGINT."""

    attempt_id: int
    machine_id: int
    force: bool


class ForgetObject(Message):
    """An exported function or its sources are freed, so workers and fork servers drop their copies."""

    object_id: int


class PrintNotice(Struct, gc=False):
    """Print `text` on the driver's stderr."""

    text: str


class ReportUnhandledError(Struct, gc=False):
    """Print an error that no process has read, and whose references have all been dropped."""

    error: Value


type Instruction = Send | StartAttempt | StopAttempt | ForgetObject | PrintNotice | ReportUnhandledError


class Outbox:
    """Collects the instructions that result from the current event."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._notice_keys: set[Hashable] = set()

    def send(self, client_id: int, message: ToClient) -> None:
        """Add a `Send` instruction."""
        self.instructions.append(Send(client_id, message))

    def notify_once(self, key: Hashable, text: str) -> None:
        """Add a `PrintNotice` instruction, unless one with the same `key` has been added in this run."""
        if key not in self._notice_keys:
            self._notice_keys.add(key)
            self.instructions.append(PrintNotice(text))
