"""Selects the checkpoints to delete under `num_to_keep` and `num_trials_to_keep`."""

import heapq
import math
from typing import NamedTuple

from tuner.core import records as r
from tuner.core.metrics import to_score
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial, TrialCheckpoint


class Objective(NamedTuple):
    """A metric, and whether "min" or "max" is best."""

    metric: str
    mode: str

    def to_rank_key(self, value: object) -> float:
        """Return a key that is higher for a better value. Anything but a finite number ranks last."""
        if not math.isfinite(score := to_score(value)):
            return -math.inf
        return score if self.mode == "max" else -score


class CheckpointRetention:
    """Marks checkpoints as surplus when better ones arrive, and expires them once nothing references them."""

    def __init__(
        self,
        num_to_keep: int | None = None,
        checkpoint_objective: Objective | None = None,
        num_trials_to_keep: int | None = None,
        trial_objective: Objective | None = None,
        scope: str = "last",
    ) -> None:
        self.is_enabled = bool(num_to_keep or num_trials_to_keep)
        self._num_to_keep = num_to_keep
        self._checkpoint_objective = checkpoint_objective
        self._num_trials_to_keep = num_trials_to_keep
        self._trial_objective = trial_objective
        self._scope = scope
        self._best_trials: list[tuple[float, int]] = []  # A heap of (rank key, -index), worst first.
        self._dropped_trial_ids: set[str] = set()
        # Each value is the number of policy calls that had been issued when it became unreferenced.
        self._surplus_checkpoints: dict[TrialCheckpoint, int | None] = {}

    @property
    def ranks_trials(self) -> bool:
        """Whether `num_trials_to_keep` is set."""
        return self._num_trials_to_keep is not None

    @property
    def has_surplus(self) -> bool:
        """Whether any checkpoint is waiting to expire."""
        return bool(self._surplus_checkpoints)

    def observe_record(self, state: ExperimentState, trial: Trial, record: r.TrialRecord) -> None:
        """Update the rankings for a record that has been applied to `trial`."""
        match record:
            case r.Saved() | r.Reported(checkpoint=r.CheckpointInfo()) | r.MetricsAdded():
                self._rank_checkpoints(trial)
            case r.Ended() if trial.is_finished():
                if trial.checkpoint and trial.checkpoint.trial_id == trial.trial_id:
                    self._surplus_checkpoints.pop(trial.checkpoint, None)  # It stays referenced.
                if trial.status == Trial.TERMINATED and self._num_trials_to_keep:
                    self._rank_trial(state, trial, self._num_trials_to_keep)
            case r.Queued() if self._num_trials_to_keep:
                self._unrank_trial(trial)

    def pop_expired_checkpoints(
        self, state: ExperimentState, issued_call_count: int, answered_call_count: int
    ) -> list[TrialCheckpoint]:
        """Return the checkpoints to delete now.

        A policy may retain or clone any checkpoint in a snapshot, so each checkpoint outlives the calls
        that were issued while it was referenced.
        """
        expired_checkpoints = []
        for checkpoint, call_count in list(self._surplus_checkpoints.items()):
            owner = state.trials_by_id[checkpoint.trial_id]
            is_dropped_latest = owner.trial_id in self._dropped_trial_ids and owner.checkpoint is checkpoint
            if checkpoint.reference_count > is_dropped_latest:
                self._surplus_checkpoints[checkpoint] = None
                continue
            if call_count is None:
                call_count = self._surplus_checkpoints[checkpoint] = issued_call_count
            if call_count <= answered_call_count:
                del self._surplus_checkpoints[checkpoint]
                if checkpoint.name in owner.checkpoints:
                    expired_checkpoints.append(checkpoint)
        return expired_checkpoints

    def _rank_checkpoints(self, trial: Trial) -> None:
        if not self._num_to_keep or trial.trial_id in self._dropped_trial_ids:
            return
        checkpoints = list(trial.checkpoints.values())
        if objective := self._checkpoint_objective:
            if not any(objective.metric in checkpoint.metrics for checkpoint in reversed(checkpoints)):
                return  # The name may be misspelled, and any of them may be the best.
            # The sort is stable, so the newer checkpoint wins a tie.
            checkpoints.sort(key=lambda item: objective.to_rank_key(item.metrics.get(objective.metric)))
        for checkpoint in checkpoints[: -self._num_to_keep]:
            self._surplus_checkpoints.setdefault(checkpoint)
        for checkpoint in checkpoints[-self._num_to_keep :]:
            self._surplus_checkpoints.pop(checkpoint, None)

    def _rank_trial(self, state: ExperimentState, trial: Trial, keep_count: int) -> None:
        objective = self._trial_objective
        assert objective
        rank_key = objective.to_rank_key(trial.get_score(*objective, self._scope))
        heapq.heappush(self._best_trials, (rank_key, -trial.index))
        if len(self._best_trials) > keep_count:
            worst_trial = state.trials[-heapq.heappop(self._best_trials)[1]]
            self._dropped_trial_ids.add(worst_trial.trial_id)
            self._surplus_checkpoints.update(dict.fromkeys(worst_trial.checkpoints.values()))

    def _unrank_trial(self, trial: Trial) -> None:
        """Remove a finished trial that runs again from the ranking."""
        self._best_trials = sorted(entry for entry in self._best_trials if entry[1] != -trial.index)
        if trial.trial_id in self._dropped_trial_ids:
            self._dropped_trial_ids.remove(trial.trial_id)
            for checkpoint in trial.checkpoints.values():
                self._surplus_checkpoints.pop(checkpoint, None)
