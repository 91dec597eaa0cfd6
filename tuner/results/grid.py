"""The results of an experiment."""

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, overload

import searchers
from tuner.core.metrics import flatten_dict
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.errors import format_suggestion
from tuner.results import tables
from tuner.results.exporting import encode_csv, export_table
from tuner.results.gc_pause import pause_gc
from tuner.results.ranking import (
    find_best_trial,
    get_fit_objective,
    get_scores,
    is_incomplete,
    resolve_objective,
)
from tuner.results.reevaluation import Reevaluation, read_reevaluation
from tuner.results.result import Result
from tuner.storage.directories import ExactRunPath, find_newest_run
from tuner.storage.reading import read_experiment

if TYPE_CHECKING:
    import pandas


class HasState(Protocol):
    """An `ExperimentAnalysis`, from which Ray's `ResultGrid` is constructed."""

    state: ExperimentState


class ResultRenderer(Protocol):
    """Draws results. It belongs to a higher layer, which sets `ResultGrid.renderer`."""

    def create_figure(self, state: ExperimentState, kind: str, metric: str | None, mode: str | None) -> Any:
        """Return one plotly figure of the report."""

    def write_report(
        self, state: ExperimentState, path: str | os.PathLike[str], metric: str | None, mode: str | None
    ) -> None:
        """Write the HTML report."""

    def format_html(self, state: ExperimentState) -> str:
        """Return the HTML that a notebook displays."""


class ResultGrid(Sequence[Result]):
    """A Result for each trial, in the order of creation."""

    renderer: ClassVar[ResultRenderer]

    def __init__(self, experiment: ExperimentState | HasState) -> None:
        if isinstance(experiment, str | os.PathLike):
            raise TypeError(f"To open a directory, use ResultGrid.from_path({os.fspath(experiment)!r}).")
        self.state = experiment if isinstance(experiment, ExperimentState) else experiment.state
        self._trials = [trial for trial in self.state.trials if not trial.is_removed]
        self._results: dict[int, Result] = {}

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> ResultGrid:
        """Read an experiment directory, finished or not. This runs none of its code."""
        with pause_gc():
            return cls(read_experiment(path))

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling the renderer imports its module, in a process that may have imported only this one.
        return vars(self) | {"renderer": getattr(self, "renderer", None)}

    def __len__(self) -> int:
        return len(self._trials)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        if isinstance(index, slice):
            return list(map(self._get_result, self._trials[index]))
        return self._get_result(self._trials[index])

    def __iter__(self) -> Iterator[Result]:
        return map(self._get_result, self._trials)

    def _get_result(self, trial: Trial) -> Result:
        if trial.index not in self._results:
            self._results[trial.index] = Result(trial, get_fit_objective(self.state.fit))
        return self._results[trial.index]

    @property
    def experiment_path(self) -> str:
        """The experiment's directory. `load` and deletions take it as this run, even if its name has a newer one."""
        path = self.state.path
        return path if find_newest_run(path) == path else ExactRunPath(path)

    @property
    def errors(self) -> list[BaseException]:
        """The exception of each failed trial."""
        errors = (self._get_result(trial).error for trial in self._trials if trial.failure)
        return [error for error in errors if error is not None]

    @property
    def num_errors(self) -> int:
        """The number of failed trials."""
        return sum(trial.status == Trial.ERROR for trial in self._trials)

    @property
    def num_terminated(self) -> int:
        """The number of trials that ended without an error."""
        return sum(trial.status == Trial.TERMINATED for trial in self._trials)

    @property
    def reevaluation(self) -> Reevaluation | None:
        """The outcome of the latest `Tuner.reevaluate_best_configs`, or None."""
        return read_reevaluation(self.state)

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str | None = None,
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """Return the best trial. `metric`, `mode` and `scope` default to TuneConfig's.

        NaN never wins. A trial that failed or timed out wins only if no other has a score, with a warning.
        """
        if len(self._trials) == 1 and not self._trials[0].is_excluded:
            best_trial = self._trials[0]
        else:
            objective = resolve_objective(self.state.fit, metric, mode, scope)
            if not (winner := find_best_trial(self._trials, *objective, filter_nan_and_inf)):
                reason = self._explain_missing_scores(objective.metric)
                raise RuntimeError(f"No trial has a value of {objective.metric!r} to rank. {reason}")
            best_trial = winner
        warn_if_incomplete(best_trial)
        return self._get_result(best_trial)

    def _explain_missing_scores(self, metric: str) -> str:
        trials = [trial for trial in self._trials if not trial.is_excluded]
        reported_names = list({name: None for trial in trials for name in trial.own_metrics})
        if self._trials and not trials:
            return "All trials are outside the search space of the latest fit."
        if metric in reported_names:
            return "Its values are all NaN, infinite or not numbers."
        if failure := next((trial.failure for trial in trials if trial.failure), None):
            return f"{self.num_errors} of {len(self)} trials failed, the first with {failure.summary}"
        return f"The trials reported {reported_names}.{format_suggestion(metric, reported_names)}"

    def pareto_front(
        self, metrics: Sequence[str] | None = None, modes: Sequence[str] | None = None
    ) -> list[Result]:
        """Return the trials that no other beats on every objective. The default objectives are the searcher's."""
        fit = self.state.fit
        metrics = metrics or [metric for metric, _ in fit.objectives]
        if isinstance(metrics, str) or not metrics or (modes is not None and len(modes) != len(metrics)):
            raise ValueError(
                "metrics and modes must be lists of one length, as in "
                "pareto_front(['loss', 'size'], ['min', 'min'])."
            )
        if modes is None and not set(metrics) <= dict(fit.objectives).keys():
            raise ValueError(f"Give a mode for each of {list(metrics)}, as in modes=['min', 'max'].")
        objectives = [
            resolve_objective(fit, name, modes[i] if modes else None) for i, name in enumerate(metrics)
        ]
        rows = list(zip(*(get_scores(self._trials, *objective) for objective in objectives), strict=True))
        indexes = searchers.pareto_front(rows, [objective.mode for objective in objectives])
        return [self[index] for index in indexes]

    def get_dataframe(
        self, filter_metric: str | None = None, filter_mode: str | None = None
    ) -> pandas.DataFrame:
        """Return a row for each trial: the report that scores it, or its best by the given filter."""
        objective = None
        if filter_metric or filter_mode:
            objective = resolve_objective(self.state.fit, filter_metric, filter_mode, "all")
            metric, trials = objective.metric, self._trials
            if trials and not any(metric in flatten_dict(row) for trial in trials for row in trial.history):
                suggestion = format_suggestion(metric, trials[0].own_metrics)
                raise ValueError(f"No trial reported {metric!r}.{suggestion}")
        rows = tables.iter_trial_rows(self._trials, self.state.fit, objective)
        return tables.build_table(rows).to_dataframe()

    def history(self) -> pandas.DataFrame:
        """Return a row for each report of each trial."""
        return tables.build_table(tables.iter_history_rows(self._trials)).to_dataframe()

    def aggregate_metrics(self, over: str | Sequence[str] = ()) -> pandas.DataFrame:
        """Return a row for each config, with `<metric>_mean`, `_std` and `_count` over the parameters `over`.

        Only trials that terminated count. Without `over`, the repeats of identical configs are combined.
        """
        return tables.create_dataframe(tables.aggregate_trials(self._trials, self.state.fit, over))

    def to_csv(
        self,
        path: str | os.PathLike[str],
        *,
        columns: str | Sequence[str] | None = None,
        best: bool = False,
        over: str | Sequence[str] | None = None,
    ) -> None:
        """Write a row for each trial, parameters and metrics first. The options are those of `export`."""
        export_table([self.state], path, columns=columns, best=best, over=over, encode=encode_csv)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        columns: str | Sequence[str] | None = None,
        best: bool = False,
        over: str | Sequence[str] | None = None,
        history: bool = False,
    ) -> None:
        """Write a .csv, .json, .parquet or .xlsx file, with the `columns` given by name or glob.

        `best` keeps the best row, `over` writes the rows of `aggregate_metrics`, and `history` every report.
        """
        export_table([self.state], path, history=history, columns=columns, best=best, over=over)

    def plot(self, kind: str = "best", metric: str | None = None, mode: str | None = None) -> Any:
        """Return a plotly figure of the report. `metric` and `mode` default to TuneConfig's.

        `kind` is best, configs, curves, heatmap, importance, parallel, parameters, pareto or timeline.
        """
        return self.renderer.create_figure(self.state, kind, metric, mode)

    def to_html(
        self, path: str | os.PathLike[str], metric: str | None = None, mode: str | None = None
    ) -> None:
        """Write the report: one page with every figure, which works offline."""
        self.renderer.write_report(self.state, path, metric, mode)

    def _repr_html_(self) -> str:
        return self.renderer.format_html(self.state)

    def __repr__(self) -> str:
        counts = f"{len(self)} trials, {self.num_terminated} terminated, {self.num_errors} failed"
        return f"ResultGrid({counts}, path={self.experiment_path!r})"


def warn_if_incomplete(best_trial: Trial) -> None:
    """Warn the caller's caller if the best trial failed or timed out."""
    if is_incomplete(best_trial):
        outcome = (
            f"failed with {best_trial.failure.summary}" if best_trial.failure else "reached trial_timeout_s"
        )
        warnings.warn(
            f"No trial completed with a score, so the best is {best_trial.path}, which {outcome}.",
            stacklevel=3,
        )
