"""Checks that trials report, as numbers, the metrics that the fit's options name."""

import warnings
from collections.abc import Collection, Mapping

from tuner.core.metrics import AUTO_METRICS, DEFAULT_METRIC, Metrics, flatten_dict, to_score
from tuner.core.trial import Trial
from tuner.errors import format_suggestion

_NUMBER_TYPES = (int, float)
_TYPO_SIMILARITY = 0.9  # A reported name that is this similar to a missing one is taken as its spelling.
_WARNING_REPORT_COUNT = 20
# A trial that only a misspelled option would stop never ends, so it cannot be checked at its end.
_MAX_REPORT_COUNT = 1000


class MetricValidator:
    """A report may lack a metric, but some trial must report it before the first one finishes."""

    def __init__(
        self,
        options_by_metric: Mapping[str, str],
        objectives: Collection[str] = (),
        minimized_limits: Mapping[str, float] | None = None,
    ) -> None:
        """`options_by_metric` describes the option that names each metric, for errors.

        `minimized_limits` has the `stop=` limits of metrics whose mode is "min".
        """
        self._options_by_metric = options_by_metric
        self._objectives = objectives
        self._unseen_metrics = dict.fromkeys(options_by_metric)
        self._unchecked_limits = dict(minimized_limits or {})
        self._compared_names: set[str] = set()
        self._has_warned = False

    def observe_result(self, result: Metrics) -> None:
        """Note which metrics `result` has, without checking it."""
        if self._unseen_metrics or self._unchecked_limits:
            for name in result:
                self._unseen_metrics.pop(name, None)
                self._unchecked_limits.pop(name, None)

    def check_report(self, trial: Trial) -> None:
        """Raise ValueError if the last report of `trial` shows that an option is wrong."""
        result = trial.last_result
        for metric, option in self._options_by_metric.items():
            if (value := result.get(metric)) is not None and not isinstance(value, _NUMBER_TYPES):
                raise ValueError(
                    f"Trial {trial} reported {metric!r} as a {type(value).__name__} ({value!r:.80}), "
                    f"but {option} requires a number. Report one float under that name."
                )
        for metric, limit in self._unchecked_limits.items():
            if to_score(result.get(metric)) >= limit:
                raise ValueError(
                    f"stop={{{metric!r}: {limit:g}}} stops a trial when {metric!r} is at or ABOVE {limit:g}, "
                    f"as in the first report of trial {trial}, but mode is 'min'. To stop at or below it, "
                    f"write stop=lambda trial_id, result: result[{metric!r}] <= {limit:g}. "
                    "To stop diverged trials, write that function with >=."
                )
        self.observe_result(result)
        if self._unseen_metrics:
            self._check_unseen_metrics(trial)

    def check_finished_trial(self, trial: Trial) -> None:
        """Raise ValueError if `trial` has reported metrics, but no trial has reported a required one."""
        for metric in self._unseen_metrics:
            if _list_reported_names(trial):
                raise ValueError(self._describe_missing_metric(trial, metric))

    def _check_unseen_metrics(self, trial: Trial) -> None:
        new_names = trial.last_result.keys() - self._compared_names
        self._compared_names |= new_names
        for metric in self._unseen_metrics:
            is_overdue = trial.position >= _MAX_REPORT_COUNT and metric not in self._objectives
            is_typo = new_names and (
                metric.casefold() in map(str.casefold, new_names)
                or format_suggestion(metric, new_names, _TYPO_SIMILARITY)
            )
            if is_overdue or is_typo:
                raise ValueError(self._describe_missing_metric(trial, metric))
            if trial.position >= _WARNING_REPORT_COUNT and not self._has_warned:
                self._has_warned = True
                warnings.warn(self._describe_missing_metric(trial, metric), stacklevel=1)

    def _describe_missing_metric(self, trial: Trial, metric: str) -> str:
        reported_names = _list_reported_names(trial)
        if metric == DEFAULT_METRIC:
            remedy = "Set TuneConfig(metric=...) to one of the reported names."
        else:
            remedy = (
                f"Add {metric!r} to the dict that you pass to report(), or use one of the reported names. "
                "To disable this check, set TUNE_DISABLE_STRICT_METRIC_CHECKING=1."
            )
        suggestion = format_suggestion(metric, [*reported_names, *trial.last_result])
        return (
            f"Trial {trial} reported {reported_names}, but no trial has reported {metric!r}, which "
            f"{self._options_by_metric[metric]} requires.{suggestion} {remedy}"
        )


def _list_reported_names(trial: Trial) -> list[str]:
    names = {name: None for report in trial.history for name in flatten_dict(report)}
    return [name for name in names if name not in AUTO_METRICS]
