"""The messages between a fit and its trials. Reports and saves are sent as their journal records."""

import pickle
from typing import Any

from msgspec import Struct, msgpack

from tuner.core.records import Command, Reported


class Milestones(Struct, frozen=True):
    """A scheduler decides only at the first report with `metric` whose `time_attr` reaches each of `times`."""

    time_attr: str
    metric: str
    times: list[float]  # In ascending order.
    max_time: float  # From here on, it decides at every report.


class TrialSetup(Struct, frozen=True, kw_only=True):
    """The settings that all trials of a fit share. They are sent once, with the trainable."""

    experiment_name: str
    launch_dir: str
    chdir: bool
    stop_limits: dict[str, float]  # A `stop=` dict, which the trial evaluates itself.
    awaits_decisions: bool  # Whether any other decision can depend on a report.
    milestones: Milestones | None = None  # Narrows `awaits_decisions`.
    awaits_callbacks: bool = False  # Whether a callback may request a checkpoint, even at the last report.
    metric: str | None = None
    checkpoint_frequency: int = 0
    checkpoint_at_end: bool = False
    reuse_token: str | None = None  # Unique to the fit. Set only under `reuse_actors`.
    replaces_checkpoints: bool = False  # Under `num_to_keep`.


class Assignment(Struct):
    """One start of one trial."""

    trial_id: str
    name: str
    directory: str
    config: dict[str, Any]
    config_json: str
    is_config_json: bool  # Whether `config_json` represents `config` exactly.
    bundles: list[dict[str, Any]]
    seed: int | None = None
    ran_before: bool = False
    num_reports: int = 0
    num_checkpoints: int = 0
    # The checkpoint to resume from, and the trial's counters at that checkpoint.
    checkpoint: str | None = None
    position: int = 0
    iteration: int = 0
    elapsed_s: float = 0.0
    resume_seed: int | None = None  # Replaces `seed` when the trainable gets `checkpoint`.


class TrialTaskResult(Struct):
    """The return value of a trial's task."""

    is_completed: bool  # Whether the trainable ended by itself.
    unsent_report: Reported | None = None


class ReportAnswer(Struct):
    """The answer to a report that was sent with `ask`."""

    command: Command | None = None
    save_checkpoint: bool = False


# Reports and their answers are frequent, and msgpack is ten times faster than pickling a struct.
_decode_report = msgpack.Decoder(Reported).decode
_decode_task_result = msgpack.Decoder(TrialTaskResult).decode
decode_answer = msgpack.Decoder(ReportAnswer).decode
encode_answer = msgpack.encode


def encode_message[T: (Reported, TrialTaskResult)](message: T) -> bytes | T:
    """Return `message` as msgpack, or unchanged if it has a huge integer or a lone surrogate."""
    try:
        return msgpack.encode(message)
    except OverflowError, UnicodeEncodeError:
        return message


def encode_assignment(assignment: Assignment) -> bytes | Assignment:
    """Pickle an assignment of plain data here, since the runtime's pickler takes five times as long."""
    return pickle.dumps(assignment, 5) if assignment.is_config_json else assignment


def decode_assignment(value: bytes | Assignment) -> Assignment:
    """Undo `encode_assignment`."""
    return pickle.loads(value) if isinstance(value, bytes) else value


def decode_message(message: Any) -> Any:
    """Return the struct that a trial sent."""
    return _decode_report(message) if type(message) is bytes else message


def decode_task_result(value: bytes | TrialTaskResult) -> TrialTaskResult:
    """Return the struct that a trial's task returned."""
    return _decode_task_result(value) if isinstance(value, bytes) else value


class AssignmentRequest(Struct):
    """The runtime has restarted the task. The answer is an `Assignment`, None to exit, or an error message."""


class UsesReplica(Struct):
    """The trial writes to a replica of its directory, which would be lost with its machine."""


class KillRequest(Struct):
    """The trainable continues although `report` has raised SystemExit."""
