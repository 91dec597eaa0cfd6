"""Ray's older view of results, which `tune.run` returns."""

import os
from typing import TYPE_CHECKING, Any

from tuner.core.metrics import DEFAULT_METRIC, Metrics, flatten_dict
from tuner.core.trial import Trial
from tuner.results import tables
from tuner.results.grid import ResultGrid, warn_if_incomplete
from tuner.results.ranking import Objective, find_best_trial, resolve_objective
from tuner.results.result import Result
from tuner.storage.checkpoint import Checkpoint

if TYPE_CHECKING:
    import pandas

_ITERATION = "training_iteration"


class ExperimentAnalysis:
    """The results of an experiment, given as its directory or its `experiment_state-*.json` file."""

    def __init__(
        self,
        experiment_checkpoint_path: ResultGrid | str | os.PathLike[str],
        *,
        trials: list[Trial] | None = None,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        if default_mode not in (None, "min", "max"):
            raise ValueError(f"default_mode must be 'min', 'max' or None, got {default_mode!r}.")
        source = experiment_checkpoint_path
        if not isinstance(source, ResultGrid):
            path = os.path.expanduser(source)
            source = ResultGrid.from_path(os.path.dirname(path) if os.path.isfile(path) else path)
        self.state = source.state
        self.default_mode = default_mode or self.state.fit.mode
        self.default_metric = (
            default_metric or self.state.fit.metric or (self.default_mode and DEFAULT_METRIC)
        )
        self.trials = trials or [trial for trial in self.state.trials if not trial.is_removed]
        self.experiment_path = self.state.path

    def _resolve_objective(self, metric: str | None, mode: str | None, scope: str | None = None) -> Objective:
        return resolve_objective(
            self.state.fit, metric or self.default_metric, mode or self.default_mode, scope
        )

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str | None = None,
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        """Return the best trial, or None if no trial has a score. The only trial is always the best."""
        if len(self.trials) == 1:
            best_trial: Trial | None = self.trials[0]
        else:
            objective = self._resolve_objective(metric, mode, scope)
            best_trial = find_best_trial(self.trials, *objective, filter_nan_and_inf)
        if best_trial:
            warn_if_incomplete(best_trial)
        return best_trial

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str | None = None
    ) -> dict[str, Any] | None:
        """Return the config of `get_best_trial`, or None."""
        best_trial = self.get_best_trial(metric, mode, scope)
        return best_trial.config if best_trial else None

    def get_all_configs(self, prefix: bool = False) -> dict[str, dict[str, Any]]:
        """Return the configs by trial id. With `prefix`, each is flat and its keys start with `config/`."""
        return {
            trial.trial_id: flatten_dict(trial.config, "config/") if prefix else trial.config
            for trial in self.trials
        }

    def get_best_checkpoint(
        self, trial: Trial, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        """Return the trial's best checkpoint, or None if none has a score. The last resort is the iteration."""
        objective = self._resolve_objective(metric or self.default_metric or _ITERATION, mode)
        try:
            return Result(trial).get_best_checkpoint(objective.metric, objective.mode)
        except RuntimeError:
            return None

    def get_last_checkpoint(
        self, trial: Trial | None = None, metric: str = _ITERATION, mode: str = "max"
    ) -> Checkpoint | None:
        """Return the latest checkpoint of `trial`, or of the best trial by `metric` and `mode`."""
        trial = trial or self.get_best_trial(metric, mode)
        return self.get_best_checkpoint(trial, _ITERATION, "max") if trial else None

    @property
    def best_trial(self) -> Trial | None:
        """The best trial by the default metric and mode, or None if no trial has a score."""
        return self.get_best_trial(*self._resolve_objective(None, None))

    def _require_best_trial(self) -> Trial:
        if best_trial := self.best_trial:
            return best_trial
        raise ValueError(f"There is no best trial, because none has a score for {self.default_metric!r}.")

    @property
    def best_config(self) -> dict[str, Any] | None:
        """The config of `best_trial`, or None."""
        return self.get_best_config(*self._resolve_objective(None, None))

    @property
    def best_path(self) -> str:
        """The directory of `best_trial`."""
        return self._require_best_trial().path

    @property
    def best_result(self) -> Metrics:
        """The report that scores `best_trial`: its last, unless the scope is "all"."""
        return Result(self._require_best_trial(), self._resolve_objective(None, None)).metrics

    @property
    def best_result_df(self) -> pandas.DataFrame:
        """The row of `best_trial` in `results_df`."""
        return self.results_df.loc[[self._require_best_trial().trial_id]]

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """The best checkpoint of `best_trial`."""
        return self.get_best_checkpoint(self._require_best_trial())

    @property
    def best_dataframe(self) -> pandas.DataFrame:
        """A row for each report of `best_trial`."""
        return Result(self._require_best_trial()).metrics_dataframe

    @property
    def results(self) -> dict[str, Metrics]:
        """Each trial's last report, by trial id."""
        return {trial.trial_id: Result(trial).metrics for trial in self.trials}

    @property
    def results_df(self) -> pandas.DataFrame:
        """A row for each trial, indexed by trial id."""
        table = tables.build_table(tables.iter_trial_rows(self.trials, self.state.fit)).to_dataframe()
        table["experiment_tag"] = [trial.experiment_tag for trial in self.trials]
        return table.set_index("trial_id")

    @property
    def trial_dataframes(self) -> dict[str, pandas.DataFrame]:
        """Each trial's reports, by trial id."""
        return {trial.trial_id: Result(trial).metrics_dataframe for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> pandas.DataFrame:
        """Return a row for each trial that reported: its last report, or its best by `metric` and `mode`."""
        if mode and not metric:
            raise ValueError(f"dataframe(mode={mode!r}) requires metric= too.")
        objective = resolve_objective(self.state.fit, metric, mode, "all") if mode else None
        trials = [trial for trial in self.trials if trial.position]
        return tables.build_table(tables.iter_trial_rows(trials, self.state.fit, objective)).to_dataframe()
