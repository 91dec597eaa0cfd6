"""The interface between an experiment and the code that starts, pauses and stops its trials."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, StrEnum, auto
from itertools import chain
from typing import Any, overload

from msgspec import Struct


class TrialStatus(StrEnum):
    """The states of a trial. The values are stored in the journal."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"
    INTERRUPTED = "INTERRUPTED"  # Its fit was interrupted; a restore runs it again.

    def __repr__(self) -> str:
        return repr(self.value)


class SearchSettings(Struct, frozen=True, kw_only=True):
    """The options of a fit that a policy depends on."""

    space: dict[str, Any]
    metric: str | None = None
    mode: str | None = None
    num_samples: int = 1  # -1 means no limit.
    seed: int | None = None
    constraint: Callable[[dict[str, Any]], object] | None = None
    time_budget_s: float | None = None
    stop_limits: Mapping[str, float] = {}  # A `RunConfig(stop=...)` dict.
    scope: str = "last"  # `TuneConfig(scope=)`: which reports determine a trial's score.
    load_results: Callable[[str], Any] | None = None  # Returns the `ResultGrid` stored in a directory.


class CheckpointSnapshot(Struct, frozen=True):
    """A checkpoint of trial `trial_id`, saved with its report number `position` (counted from 1)."""

    trial_id: str
    name: str
    position: int


class TrialSnapshot(Struct, frozen=True, kw_only=True):
    """One trial at one point in the journal. A policy must not modify `config` or the reports."""

    trial_id: str
    index: int  # In `Snapshot.trials`.
    config: Mapping[str, Any]
    status: TrialStatus = TrialStatus.PENDING
    # The learning curve: one dict for each step, with nested keys flattened to "a/b" and with the
    # automatic metrics ("training_iteration", "time_total_s"). Indexing and `len` take constant time.
    reports: Sequence[Mapping[str, Any]] = ()
    last_result: Mapping[str, Any] = {}  # The last report as callbacks receive it, with "config".
    elapsed_s: float = 0.0  # The training time up to the last report.
    checkpoint: CheckpointSnapshot | None = None  # The checkpoint that it would resume from.
    can_pause: bool = False  # Whether pausing at the last report would repeat no training.
    stop_reason: str | None = None  # "completed" (by itself), "stop_condition", "error" or a `Stop`'s.
    replay_data: Any = None  # As given to `Start`.
    group: int | None = None  # Shared by the repeats of one config.


class TrialList(Sequence[TrialSnapshot]):
    """An immutable list of trials. A modified copy shares all unchanged chunks with the original."""

    __slots__ = ("_chunks", "_tail")
    _CHUNK_SIZE = 64

    def __init__(
        self, chunks: list[list[TrialSnapshot]] | None = None, tail: Sequence[TrialSnapshot] = ()
    ) -> None:
        self._chunks = chunks or []
        self._tail = tail  # The newest trials, which change most often without a copy of `_chunks`.

    def with_trial(self, trial: TrialSnapshot) -> TrialList:
        """Return a copy with `trial` at `trial.index`, which may be one past the end."""
        chunk_index, offset = divmod(trial.index, self._CHUNK_SIZE)
        if chunk_index > len(self._chunks):
            return TrialList([*self._chunks, list(self._tail)], [trial])
        if chunk_index == len(self._chunks):
            tail = list(self._tail)
            tail[offset : offset + 1] = [trial]
            return TrialList(self._chunks, tail)
        chunks = self._chunks.copy()
        chunks[chunk_index] = chunks[chunk_index].copy()
        chunks[chunk_index][offset] = trial
        return TrialList(chunks, self._tail)

    def __len__(self) -> int:
        return len(self._chunks) * self._CHUNK_SIZE + len(self._tail)

    @overload
    def __getitem__(self, index: int) -> TrialSnapshot: ...

    @overload
    def __getitem__(self, index: slice) -> list[TrialSnapshot]: ...

    def __getitem__(self, index: int | slice) -> TrialSnapshot | list[TrialSnapshot]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        chunk_index, offset = divmod(index if index >= 0 else range(len(self))[index], self._CHUNK_SIZE)
        return (self._tail if chunk_index == len(self._chunks) else self._chunks[chunk_index])[offset]

    def __iter__(self) -> Iterator[TrialSnapshot]:
        return chain(*self._chunks, self._tail)


class Snapshot(Struct, frozen=True, kw_only=True):
    """The experiment at one point in the journal. It never changes, so a policy may keep it."""

    trials: Sequence[TrialSnapshot] = ()  # In the order of creation.
    # The trials that differ from the previous snapshot that the policy received, for incremental updates.
    changed_trials: Sequence[TrialSnapshot] = ()
    active_count: int = 0  # Trials that are running or waiting for resources.
    worker_count: int = 1  # The largest number of trials that have run concurrently.
    remaining_trial_count: int | None = None  # How many more may start; None without a limit.
    remaining_time_s: float | None = None  # Of `time_budget_s`; None without one.
    search_ended: bool = False  # Whether `Start` is no longer allowed.
    next_trial_id: str = ""  # The id that `Start` would assign.
    is_replay: bool = False  # Whether a restore replays recorded events. Actions are then ignored.
    trial_indices: Mapping[str, int] = {}  # Shared with later snapshots; use `get_trial`.

    def get_trial(self, trial_id: str) -> TrialSnapshot:
        """Return a trial by its id, in constant time."""
        return self.trials[self.trial_indices[trial_id]]


class Start(Struct, frozen=True):
    """Create a trial with the complete `config`."""

    config: dict[str, Any]
    # The searched values by flat key ("model/depth"), for directory names and tables.
    varied: Mapping[str, Any] = {}
    replay_data: Any = None  # JSON data, stored in the journal and returned in `TrialSnapshot`.
    group: int | None = None


class Resume(Struct, frozen=True):
    """Continue a paused trial from its checkpoint."""

    trial_id: str


class Clone(Struct, frozen=True):
    """Continue trial `trial_id` from another trial's `checkpoint`, with `config`.

    Without a checkpoint, the trial continues from its own and only its config changes.
    """

    trial_id: str
    checkpoint: CheckpointSnapshot | None
    config: dict[str, Any]


class Wait(Struct, frozen=True):
    """Start nothing now. If all remaining trials are paused, the oldest one is resumed."""


class Done(Struct, frozen=True):
    """Start no more trials.

    While trials are paused, `choose_action` is still called and may resume them. If it returns `Done`
    when `search_ended` is true and `active_count` is 0, they are stopped, with the reason
    of their `Pause` or else with `reason`.
    """

    reason: str = "scheduler"


class Continue(Struct, frozen=True):
    """Let the reporting trial continue. With `save_checkpoint`, a class trainable saves first."""

    save_checkpoint: bool = False


class Pause(Struct, frozen=True):
    """Pause a trial (by default the reporting one) at its first report at which `can_pause` is true.

    `reason` becomes its stop reason if it is never resumed.
    """

    reason: str | None = None
    trial_id: str | None = None


class Stop(Struct, frozen=True):
    """Terminate a trial (by default the reporting one), and record `reason` as its stop reason."""

    reason: str = "scheduler"
    trial_id: str | None = None


class StopAll(Struct, frozen=True):
    """Terminate every trial and end the fit."""


class RetainCheckpoint(Struct, frozen=True):
    """Protect `checkpoint` from deletion until a matching `ReleaseCheckpoint`. Also applies in a replay."""

    checkpoint: CheckpointSnapshot


class ReleaseCheckpoint(Struct, frozen=True):
    """Undo one `RetainCheckpoint`."""

    checkpoint: CheckpointSnapshot


type Action = (
    Start
    | Resume
    | Clone
    | Wait
    | Done
    | Continue
    | Pause
    | Stop
    | StopAll
    | RetainCheckpoint
    | ReleaseCheckpoint
)
# Every method may return several actions, for example to stop other trials too.
type Actions = Action | Sequence[Action] | None


class Notification(Enum):
    """Events other than reports and trial ends. Most policies find what they need in the snapshot."""

    FIT_STARTED = auto()  # After any replay.
    TRIAL_ADDED = auto()  # In a replay, this replaces the `choose_action` call that created the trial.
    TRIAL_PAUSED = auto()
    TRIAL_RESUMED = auto()
    TRIAL_REOPENED = auto()  # A restore runs a failed or terminated trial again.
    CHECKPOINT_SAVED = auto()
    SEARCH_ENDED = auto()
    IDLE = auto()  # All remaining trials are paused, and `choose_action` returned `Wait`.


class Policy:
    """Proposes configs, and decides which trials continue. Pass one as `TuneConfig(search_alg=...)`.

    Calls are serialized in journal order, on a thread other than the fit's event loop. Each fit uses a
    shallow copy, on which it calls `set_up` first. A restore then replays the journal through the
    `handle_*` methods with `snapshot.is_replay`, and never calls `choose_action` for a recorded trial.
    """

    # Override TuneConfig's if set after `set_up`.
    metric: str | None = None
    mode: str | None = None
    # The report key that measures progress, if any. The fit fails early if no trial reports it.
    time_attr: str | None = None

    def set_up(self, settings: SearchSettings) -> None:
        """Begin a fit. Replace all state here, without mutating objects that an earlier fit used."""

    def choose_action(self, snapshot: Snapshot) -> Actions:
        """Return `Start`, `Resume`, `Clone`, `Wait` or `Done`. Called when another trial could run."""
        raise NotImplementedError(f"{type(self).__name__} must define choose_action(self, snapshot).")

    def handle_report(self, snapshot: Snapshot, trial: TrialSnapshot) -> Actions:
        """Return `Continue`, `Pause` or `Stop` for `trial.reports[-1]`. The trial waits for the result.

        A report may lack the tuned metric. Steps that a trial repeats after a retry are not passed again.
        """
        return Continue()

    def handle_trial_end(self, snapshot: Snapshot, trial: TrialSnapshot) -> Actions:
        """Receive a trial whose status has become TERMINATED or ERROR."""
        return None

    def handle_notification(
        self, snapshot: Snapshot, notification: Notification, trial: TrialSnapshot | None
    ) -> Actions:
        """Receive any other event. `trial` is None for FIT_STARTED, SEARCH_ENDED and IDLE."""
        return None
