"""The trials of one or several experiments, as points with parameters and a score."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tuner.core.metrics import AUTO_METRICS, flatten_dict, to_plain_data
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.errors import format_suggestion
from tuner.results.ranking import get_scores
from tuner.results.tables import make_unique_name
from tuner.ui import text
from tuner.ui.trial_status import get_full_length, get_sort_key, get_status_label, get_varied_parameters

# Trials that differ only in such a parameter are repeats of one config.
_REPEAT_PARAMETERS = ("seed", "random_seed", "random_state", "fold", "repeat")


class InsufficientDataError(ValueError):
    """The trials lack what a figure requires."""


@dataclass(eq=False)
class TrialPoint:
    """One trial. `index` is its position in `Study.points`, by which the page refers to it."""

    index: int
    trial: Trial
    state: ExperimentState
    parameters: dict[str, Any]
    score: float | None
    status: str

    @property
    def is_partial(self) -> bool:
        """Whether its score is from before the end of training."""
        return self.status != "done"


@dataclass
class ConfigGroup:
    """The finished repeats of one config, across seeds or experiments."""

    parameters: dict[str, Any]
    points: list[TrialPoint]
    mean: float
    deviation: float  # 0 for a single trial.


def is_number(value: Any) -> bool:
    """Return whether `value` is a number that can be plotted."""
    return type(value) in (int, float) and abs(value) < 1e300


class Study:
    """What the report describes. `metric` and `mode` default to the experiments' own."""

    def __init__(
        self, states: Sequence[ExperimentState], metric: str | None = None, mode: str | None = None
    ) -> None:
        self.states = states
        self.root_path = os.path.commonpath([state.path for state in states])
        self.title = states[0].created.name if len(states) == 1 else os.path.basename(self.root_path)
        self.trials = [trial for state in states for trial in state.trials if not trial.is_removed]
        self.objectives = dict(objective for state in states for objective in state.fit.objectives)
        # A fit may rank its trials by a metric that is none of its searcher's objectives.
        modes = {state.fit.metric: state.fit.mode for state in states if state.fit.metric} | self.objectives
        self._validate_ranking(metric, mode)
        self.metric = metric or next(iter(modes), None)
        # Another metric's direction would be a guess: a loss is minimized where an accuracy is maximized.
        self.mode = mode or modes.get(self.metric or "")
        varied_names = {name for trial in self.trials for name in trial.varied_keys}
        self.experiment_column = make_unique_name("experiment", varied_names) if len(states) > 1 else None
        self.points: list[TrialPoint] = []
        for state in states:
            self._add_points(state)
        self.parameter_names = list({name: None for point in self.points for name in point.parameters})

    def _validate_ranking(self, metric: str | None, mode: str | None) -> None:
        if mode not in ("min", "max", None):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}.")
        if metric and self.metric_names and metric not in (*self.metric_names, *AUTO_METRICS):
            hint = format_suggestion(metric, self.metric_names) or f" They reported {self.metric_names[:20]}."
            raise ValueError(f"No trial reported a number for {metric!r}.{hint}")

    def _add_points(self, state: ExperimentState) -> None:
        trials = [trial for trial in state.trials if not trial.is_removed]
        scores = get_scores(trials, self.metric or "", self.mode or "max", state.fit.scope)
        full_length = get_full_length(trials)
        origin = {self.experiment_column: self.get_experiment_name(state)} if self.experiment_column else {}
        for trial, score in zip(trials, scores, strict=True):
            parameters = {
                name: to_plain_data(value, 100) for name, value in get_varied_parameters(trial).items()
            }
            status = "excluded" if trial.is_excluded else get_status_label(trial, full_length)
            self.points.append(TrialPoint(len(self.points), trial, state, origin | parameters, score, status))

    def get_experiment_name(self, state: ExperimentState) -> str:
        """Return the experiment's path below the common directory."""
        return os.path.relpath(state.path, self.root_path)

    def get_declaration(self, name: str) -> str:
        """Return how the search space spells the parameter `name`, such as "loguniform(0.001, 1)"."""
        state = self.states[0]
        return (state.fit.space or state.created.space).get(name, "")

    @cached_property
    def metric_names(self) -> list[str]:
        """The numbers that the trainable reported."""
        names = dict.fromkeys(AUTO_METRICS)
        for trial in self.trials:
            for report in trial.history:
                if not report.keys() <= names.keys():
                    names.update(
                        (name, None)
                        for name, value in flatten_dict(report).items()
                        if type(value) in (int, float)
                    )
        return list(names)[len(AUTO_METRICS) :]

    @cached_property
    def ranked_points(self) -> list[TrialPoint]:
        """Finished trials by score; then the others, which are comparable only at equal length."""

        def get_rank_key(point: TrialPoint) -> tuple[bool, bool, int, float]:
            lacks_score, order = get_sort_key(point.score, self.mode)
            return lacks_score, point.is_partial, -point.trial.position * point.is_partial, order

        return sorted(self.points, key=get_rank_key) if self.mode else self.points

    def get_scored_points(self) -> list[TrialPoint]:
        """Return the ranked points that have a score."""
        if not (self.metric and self.mode):
            raise InsufficientDataError("This requires a metric and a mode to rank trials by.")
        if points := [point for point in self.ranked_points if point.score is not None]:
            return points
        raise InsufficientDataError(f"No trial has a value of {text.format_cell(self.metric, 80)} yet.")

    def get_comparable_points(self) -> list[TrialPoint]:
        """Return the finished points with a score or, if there are none, all with a score."""
        points = self.get_scored_points()
        return [point for point in points if not point.is_partial] or points

    @cached_property
    def tuned_names(self) -> list[str]:
        """The parameters that distinguish configs, as opposed to repeats of one."""
        names = [name for name in self.parameter_names if name != self.experiment_column]
        return [name for name in names if name.rpartition("/")[2] not in _REPEAT_PARAMETERS] or names

    @cached_property
    def config_groups(self) -> list[ConfigGroup]:
        """The configs by mean score, or none unless most trials are repeats. Fewer repeats rank last."""
        members: dict[str, list[TrialPoint]] = {}
        points = self.get_comparable_points()
        for point in points:
            members.setdefault(repr([point.parameters.get(name) for name in self.tuned_names]), []).append(
                point
            )
        # A sampler that revisits a few configs has not repeated the search.
        repeat_count = statistics.median_low(map(len, members.values()))
        if repeat_count < 2:
            return []
        groups = []
        for repeats in members.values():
            scores = [point.score or 0.0 for point in repeats]
            parameters = {
                name: value for name, value in repeats[0].parameters.items() if name in self.tuned_names
            }
            deviation = statistics.stdev(scores) if len(scores) > 1 else 0.0
            groups.append(ConfigGroup(parameters, repeats, statistics.fmean(scores), deviation))
        return sorted(
            groups, key=lambda group: (len(group.points) < repeat_count, get_sort_key(group.mean, self.mode))
        )
