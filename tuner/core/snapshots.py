"""Immutable copies of the experiment's state, for code that runs on other threads than the event loop."""

from collections.abc import Sequence
from typing import Any

from searchers.policy import CheckpointSnapshot, Snapshot, TrialList, TrialSnapshot, TrialStatus
from tuner.core.state import TrialIndex
from tuner.core.trial import Trial, TrialCheckpoint

type TrialAttributes = dict[str, Any]

_STATUSES_BY_NAME = {status.value: status for status in TrialStatus}


class ExperimentSnapshot(Snapshot, frozen=True, kw_only=True):
    """A `Snapshot` with the additional fields that the adapters need."""

    changed_attributes: Sequence[TrialAttributes] = ()  # For a `TrialMirror`.
    trial_count: int = 0  # For the adapters, whose snapshots have no `trials`.
    next_trial_index: int = 0
    previous_status: str | None = None  # Of the trial whose status has just changed.
    will_reopen: bool = False  # In a replay: the trial that has just ended runs again later.


def to_checkpoint_snapshot(checkpoint: TrialCheckpoint) -> CheckpointSnapshot:
    """Return the reference to `checkpoint` that policies use."""
    return CheckpointSnapshot(checkpoint.trial_id, checkpoint.name, checkpoint.position)


def copy_attributes(trial: Trial) -> TrialAttributes:
    """Return the current attributes of `trial`, for `TrialMirror.update_trial`."""
    return vars(trial).copy()


def copy_containers(value: Any) -> Any:
    """Copy dicts and lists, but not the other objects in them, which may be large or compared by identity."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return [copy_containers(item) for item in value] if type(value) is list else value


def has_same_items(left: Any, right: Any) -> bool:
    """Compare a config with its `copy_containers` copy, without `==` on arbitrary objects."""
    if left is right:
        return True
    if type(left) is type(right) is dict:
        return left.keys() == right.keys() and all(has_same_items(left[key], right[key]) for key in left)
    if type(left) is type(right) is list:
        return len(left) == len(right) and all(map(has_same_items, left, right, strict=True))
    return type(left) is type(right) and type(left) in (int, float, str) and left == right


class SnapshotBuilder:
    """Copies the trials that have changed since the last policy call, in the form that the policy reads.

    A user's `Policy` reads `trials`, a scheduler reads attributes, and a searcher reads neither.
    """

    def __init__(self, *, includes_trials: bool, includes_attributes: bool) -> None:
        self.trials = TrialList()
        self.indices: dict[str, int] = {}  # Differs from `Trial.index` if trials are excluded.
        self._includes_trials = includes_trials
        self._includes_attributes = includes_attributes
        self._changed_trials: dict[Trial, None] = {}

    def add_trial(self, trial: Trial) -> None:
        """Include a new trial in the next snapshot."""
        self.indices[trial.trial_id] = len(self.indices)
        self.mark_changed(trial)

    def mark_changed(self, trial: Trial) -> None:
        """Include the current state of `trial` in the next snapshot."""
        self._changed_trials[trial] = None

    def collect_changes(self) -> tuple[Sequence[TrialSnapshot], Sequence[TrialAttributes]]:
        """Update `trials`, and return the next snapshot's `changed_trials` and `changed_attributes`."""
        changed_trials, self._changed_trials = self._changed_trials, {}
        snapshots = list(map(self._build_trial_snapshot, changed_trials)) if self._includes_trials else ()
        for snapshot in snapshots:
            self.trials = self.trials.with_trial(snapshot)
        return snapshots, list(map(copy_attributes, changed_trials)) if self._includes_attributes else ()

    def get_trial_snapshot(self, trial: Trial) -> TrialSnapshot:
        """After `collect_changes`: return the snapshot of `trial`."""
        if self._includes_trials:
            return self.trials[self.indices[trial.trial_id]]
        return self._build_trial_snapshot(trial)

    def _build_trial_snapshot(self, trial: Trial) -> TrialSnapshot:
        elapsed_s = trial.last_result.get("time_total_s")
        return TrialSnapshot(
            trial_id=trial.trial_id,
            index=self.indices[trial.trial_id],
            config=trial.config,
            status=_STATUSES_BY_NAME[trial.status],
            reports=trial.history.get_view(trial.position) if trial.position else (),
            last_result=trial.last_result,
            elapsed_s=elapsed_s if isinstance(elapsed_s, (int, float)) else 0.0,
            checkpoint=to_checkpoint_snapshot(trial.checkpoint) if trial.checkpoint else None,
            can_pause=trial.can_pause,
            stop_reason=trial.stop_reason,
            replay_data=trial.replay_data,
            group=trial.group,
        )


class TrialMirror(TrialIndex):
    """Private `Trial` objects for schedulers or callbacks, which may modify them and lag behind the fit."""

    def __init__(self) -> None:
        super().__init__()
        self._source_configs: dict[str, dict[str, Any]] = {}

    def update_trial(self, attributes: TrialAttributes) -> Trial:
        """Apply the result of `copy_attributes`, and return the mirrored trial."""
        trial_id, config = attributes["trial_id"], attributes["config"]
        if (trial := self.trials_by_id.get(trial_id)) is None:
            trial = Trial.__new__(Trial)
            trial.trial_id = trial_id
            self.insert_trial(trial)
        if (status := attributes.get("status", Trial.PENDING)) != trial.status:
            self.set_status(trial, status)
        # Keep the private config, with any modification, until the experiment replaces its own.
        is_unchanged = self._source_configs.get(trial_id) is config
        self._source_configs[trial_id] = config
        vars(trial).update(attributes, config=trial.config if is_unchanged else copy_containers(config))
        return trial
