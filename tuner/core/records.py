"""The records of an experiment. Each is one line of its journal.

Stored experiments must keep opening: add fields with defaults, and never change a field's meaning or key.
"""

from enum import StrEnum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

FORMAT_VERSION = 2

# One path component, so that a journal cannot reference a path outside its directory.
DirectoryName = Annotated[str, Meta(pattern=r"\A(?!\.\.?\Z)[^/\x00\ud800-\udfff]{1,255}\Z")]
# Restricts what a journal can cause to be deleted.
CheckpointName = Annotated[str, Meta(pattern=r"\A(tuner-)?checkpoint_[0-9]{6,20}\Z")]
# Bounds far beyond real use, within which dates, tables and plots all work.
Seconds = Annotated[float, Meta(ge=-1e11, le=1e11)]
Count = Annotated[int, Meta(ge=-(2**62), le=2**62)]
EndStatus = Literal["TERMINATED", "ERROR", "PAUSED", "PENDING", "INTERRUPTED"]


class Command(StrEnum):
    """Why a trial's task must exit at its next report."""

    STOP = "stop"
    PAUSE = "pause"
    RESTART = "restart"


class CheckpointInfo(Struct, array_like=True):
    """A checkpoint's directory, and the counters that a trial resumes from."""

    directory: CheckpointName
    iteration: Count
    elapsed_s: Seconds


class Failure(Struct):
    """An exception as text. `kind` is the name of its class."""

    kind: str
    message: str
    traceback: str = ""

    @property
    def summary(self) -> str:
        """The class name and the first line of the message."""
        first_line = self.message.strip().partition("\n")[0]
        return f"{self.kind}: {first_line}" if first_line else self.kind


class Parent(Struct, omit_defaults=True):
    """The task or trial in which a nested fit runs."""

    task_id: str | None = None
    experiment_path: str | None = None
    trial_id: str | None = None


class BaseRecord(Struct, tag_field="event", omit_defaults=True):
    """The fields of every record. `time` is in Unix seconds."""

    time: Seconds


class Created(BaseRecord, tag="created"):
    """The first line: the properties that are constant for the experiment's lifetime."""

    format: int
    name: str
    uid: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    trainable: str
    space: dict[str, str]
    seed: int | None = None
    origin: str | None = None  # Lets a retried task find the fit that it had started.
    checksums: dict[str, int] = {}  # Of the data passed to the trainable.


class FitStarted(BaseRecord, tag="fit_started"):
    """A call of `fit()` begins or resumes the experiment."""

    host: str = ""
    pid: int = 0
    num_samples: int = 1
    total: int | None = None
    metric: str | None = None
    mode: str | None = None
    objectives: list[tuple[str, str]] = []
    tags: dict[str, Any] = {}
    parent: Parent | None = None
    priority: int | float | None = None
    time_budget_s: float | None = None
    launch_dir: str = ""
    versions: dict[str, str] = {}
    git_commit: str | None = None
    output_files: tuple[str, str] = ("stdout", "stderr")  # In each trial's directory.
    format: int = 1
    scope: str = "last"
    resume: bool = False  # RunConfig's.
    stop_limits: dict[str, float] = {}
    space: dict[str, str] = {}
    space_digest: str = ""
    inputs: dict[str, str] = {}
    code: dict[str, str] = {}
    code_version: str | None = None
    adopted_count: int = 0  # The first trials, which were drawn from an earlier search space.
    excluded: list[str] = []  # Ids of trials that stay stored, but neither run nor rank.


class FitEnded(BaseRecord, tag="fit_ended"):
    """The fit ends. A killed fit has no such record."""

    reason: str


class Suspended(BaseRecord, tag="suspended"):
    """The fit's process was suspended for `duration_s`, which counts against no time limit."""

    duration_s: Seconds


class Prioritized(BaseRecord, tag="prioritized"):
    """The running fit was given another priority."""

    priority: int


class SearchEnded(BaseRecord, tag="search_ended"):
    """This fit adds no more trials."""


class Idle(BaseRecord, tag="idle"):
    """Every live trial is paused, and the policy has started none."""


class SearcherSaved(BaseRecord, tag="searcher_saved"):
    """A user's searcher saved its state to `file`."""

    file: DirectoryName
    replay_position: Any = field(name="mark")


class Reevaluated(BaseRecord, tag="reevaluated"):
    """The best configs were trained again, in the experiment stored in `directory`."""

    directory: DirectoryName


class TrialRecord(BaseRecord):
    """A record about the trial whose id is `trial`."""

    trial: str


class Added(TrialRecord, tag="added"):
    """A new, pending trial."""

    name: str
    directory: DirectoryName = field(name="folder")
    tag: str
    config: dict[str, Any]
    pickled: str | None = None  # The config, if JSON cannot represent it. Only a restore loads it.
    varied: list[str] = []
    replay_data: Any = field(default=None, name="memo")
    group: int | None = None
    labels: dict[str, str] = {}
    timestamps: list[tuple[list[str | int], str]] = []


class Started(TrialRecord, tag="started"):
    """The trial's task was allocated its resources."""

    cpus: float = 0
    gpus: list[Any] = []
    queued_s: Seconds = 0
    barrier_s: Seconds = 0
    gpu_concurrency: Count | None = None  # Trials for each GPU, under {"gpu": "auto"}.


class Reported(TrialRecord, tag="reported"):
    """One report."""

    sequence_number: Count = field(name="serial")  # Counts all reports of the trial, from 1.
    position: Count  # In the trial's history, from 1. A repeated step has the same position.
    metrics: dict[str, Any]
    checkpoint: CheckpointInfo | None = None
    can_pause: bool = True  # False if a pause here would repeat training. Set only if a policy decides.


class MetricsAdded(TrialRecord, tag="metrics_added"):
    """Callbacks added or changed `metrics` in the report at `position`."""

    position: Count
    metrics: dict[str, Any]


class Saved(TrialRecord, tag="saved"):
    """A class trainable saved a checkpoint after its last report."""

    checkpoint: CheckpointInfo


class Deleted(TrialRecord, tag="deleted"):
    """A checkpoint is deleted."""

    directory: DirectoryName = field(name="folder")


class CommandIssued(TrialRecord, tag="ordered"):
    """The trial's task must exit at its next report."""

    command: Command = field(name="order")
    reason: str | None = None


class Cloned(TrialRecord, tag="cloned"):
    """The trial continues from a checkpoint of trial `source`, with a new config."""

    source: str
    directory: DirectoryName = field(name="folder")
    config: dict[str, Any]
    pickled: str | None = None
    labels: dict[str, str] = {}
    timestamps: list[tuple[list[str | int], str]] = []


class Reconfigured(TrialRecord, tag="reconfigured"):
    """The trial's next task uses a new config, and the trial's own checkpoint."""

    config: dict[str, Any]
    pickled: str | None = None
    labels: dict[str, str] = {}
    timestamps: list[tuple[list[str | int], str]] = []


class Ended(TrialRecord, tag="ended"):
    """The trial's task, if it had one, has exited."""

    status: EndStatus
    reason: str | None = None
    failure: Failure | None = None
    peak_memory: Count | None = None
    peak_gpu_memory: Count | None = None


class Queued(TrialRecord, tag="queued"):
    """A paused, interrupted or finished trial is pending again."""

    from_scratch: bool = False


class Removed(TrialRecord, tag="removed"):
    """The user removed the trial and its files."""


Record = (
    Created
    | FitStarted
    | FitEnded
    | Suspended
    | Prioritized
    | SearchEnded
    | Idle
    | SearcherSaved
    | Reevaluated
    | Added
    | Started
    | Reported
    | MetricsAdded
    | Saved
    | Deleted
    | CommandIssued
    | Cloned
    | Reconfigured
    | Ended
    | Queued
    | Removed
)

# These may be appended long after a fit has ended, so their times do not count towards its duration.
MANAGEMENT_RECORD_TYPES = frozenset({Deleted, Removed, Reevaluated})
