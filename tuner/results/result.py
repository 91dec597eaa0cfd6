"""The result of one trial."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tuner.core.metrics import Metrics
from tuner.core.trial import HasPath, Trial, TrialCheckpoint
from tuner.errors import TrialError, format_suggestion
from tuner.results.ranking import Objective, find_best_position, get_fit_objective
from tuner.results.tables import build_table, get_scoring_report, iter_history_rows
from tuner.storage.checkpoint import Checkpoint, get_stored_checkpoint
from tuner.storage.reading import read_trial
from tuner.storage.remote_paths import may_exist

if TYPE_CHECKING:
    import pandas


class Result(HasPath):
    """A trial's config, metrics, checkpoints and error.

    Attributes:
        config: The config that the trial last ran with.
        path: The trial's directory.
        trial_id: The trial's id.
        status: TERMINATED, ERROR or INTERRUPTED; in an unfinished fit also PENDING, RUNNING or PAUSED.
        stop_reason: Why it ended, such as "completed" or "scheduler".
        peak_memory: Its peak bytes, without the pages that it shares with its fork server.
        peak_gpu_memory: Its peak bytes on one GPU, or None.
        code_version: Identifies the code that it ran.
    """

    def __init__(self, trial: Trial, objective: Objective | None = None) -> None:
        self._trial = trial
        self._objective = objective
        self.config = trial.config
        self.path = trial.path
        self.trial_id = trial.trial_id
        self.status = trial.status
        self.stop_reason = trial.stop_reason
        self.peak_memory = trial.peak_memory
        self.peak_gpu_memory = trial.peak_gpu_memory
        self.code_version = trial.code_version

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Result:
        """Read the result of the trial whose directory is `path`."""
        trial, fit = read_trial(path)
        return cls(trial, get_fit_objective(fit))

    @cached_property
    def metrics(self) -> Metrics:
        """The last report or, under `TuneConfig(scope="all")`, the best."""
        trial = self._trial
        metrics = trial.build_result(get_scoring_report(trial, self._objective))
        metrics.setdefault("experiment_tag", trial.experiment_tag)
        metrics.setdefault("peak_memory", trial.peak_memory)
        if trial.peak_gpu_memory is not None:
            metrics.setdefault("peak_gpu_memory", trial.peak_gpu_memory)
        return metrics

    @cached_property
    def error(self) -> BaseException | None:
        """The exception that failed the trial. In stored results it is a TrialError with the same text."""
        failure = self._trial.failure
        if failure is None:
            return None
        return self._trial.exception or TrialError(f"{failure.summary}\n{failure.traceback}")

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The latest checkpoint that exists or, under `TuneConfig(scope="all")`, the best."""
        objective, latest = self._objective, self._trial.checkpoint
        if objective and objective.scope == "all" and (best := self._find_best(*objective[:2])):
            return best
        if latest and may_exist(latest.path):
            return get_stored_checkpoint(latest.path)
        # An older checkpoint is no substitute for a deleted one, since `metrics` would not describe it.
        return None

    @property
    def best_checkpoints(self) -> list[tuple[Checkpoint, Metrics]]:
        """Each checkpoint that exists, with its report, oldest first."""
        return [(get_stored_checkpoint(saved.path), saved.metrics) for saved in self._list_checkpoints()]

    def _list_checkpoints(self) -> list[TrialCheckpoint]:
        return [saved for saved in self._trial.checkpoints.values() if may_exist(saved.path)]

    def _find_best(self, metric: str, mode: str) -> Checkpoint | None:
        checkpoints = self._list_checkpoints()
        position = find_best_position([saved.metrics for saved in checkpoints], metric, mode)
        return get_stored_checkpoint(checkpoints[position - 1].path) if position else None

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        """Return the existing checkpoint whose report has the best `metric`."""
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}.")
        if best := self._find_best(metric, mode):
            return best
        if checkpoints := self._list_checkpoints():
            raise RuntimeError(
                f"No checkpoint of trial {self._trial} has a number for {metric!r}."
                f"{format_suggestion(metric, checkpoints[-1].metrics)}"
            )
        if self._trial.num_checkpoints:
            raise RuntimeError(f"Trial {self._trial} has no checkpoint left: they have all been deleted.")
        raise RuntimeError(f"Trial {self._trial} has no checkpoint. Pass one to report(checkpoint=...).")

    @cached_property
    def metrics_dataframe(self) -> pandas.DataFrame:
        """A row for each report."""
        return build_table(iter_history_rows([self._trial])).to_dataframe()

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Result) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        trial = self._trial
        error = f", error={trial.failure.summary!r}" if trial.failure else ""
        metrics = {name: self.metrics[name] for name in trial.own_metrics if name in self.metrics}
        return f"Result(config={self.config}, metrics={metrics}{error}, path={self.path!r})"
