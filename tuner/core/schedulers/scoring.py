"""The base class of the schedulers that compare trials."""

import math
import numbers
from typing import Any

from searchers.reusable import Reusable
from tuner.core.metrics import DEFAULT_METRIC, to_score
from tuner.core.schedulers.base import TrialScheduler, TuneController
from tuner.core.trial import Trial

WORST_SCORE = -math.inf


class ScoringScheduler(TrialScheduler, Reusable):
    """Reads a time and a score from each report. A higher score is better in both modes."""

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        super().__init__(metric, mode)
        self.time_attr = time_attr
        self.given_metric, self.given_mode = metric, mode  # `metric` and `mode` also inherit the fit's.
        self._seed: Any = None

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._metric, self._mode = self.given_metric, self.given_mode
        if not super().set_search_properties(metric, mode):
            return False
        if self._mode is None:
            raise ValueError(f'{type(self).__name__} requires a mode: TuneConfig(metric="loss", mode="min").')
        self._metric = self._metric or DEFAULT_METRIC
        self._seed = spec.get("seed")
        self._reset_state()
        return True

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self.on_trial_remove(tune_controller, trial)

    def _reset_state(self) -> None:
        """Forget every trial. Replace containers instead of clearing them, since a copy may share them."""
        raise NotImplementedError

    def _get_time(self, result: dict[str, Any]) -> float | None:
        time = result.get(self.time_attr)
        return time if isinstance(time, (int, float)) and time == time else None

    def _get_score(self, result: dict[str, Any]) -> float | None:
        """Return None if `result` has no score. NaN ranks last."""
        value = result.get(self._metric or DEFAULT_METRIC)
        if not isinstance(value, (int, float)):
            return None
        score = to_score(value)
        return WORST_SCORE if math.isnan(score) else score if self._mode == "max" else -score


def is_below_cutoff(score: float, sorted_scores: list[float], reduction_factor: float) -> bool:
    """Return whether `score` is outside the best `1 / reduction_factor` of `sorted_scores`."""
    if not sorted_scores:
        return False
    if score == WORST_SCORE:
        return sorted_scores[-1] > WORST_SCORE
    rank = (len(sorted_scores) - 1) * (1 - 1 / reduction_factor)
    lower, upper = sorted_scores[math.floor(rank)], sorted_scores[math.ceil(rank)]
    if math.isinf(lower) or lower == upper:
        return score < lower
    return score < lower + (upper - lower) * (rank % 1)


def validate_number(
    name: str, value: Any, *, above: float | None = None, minimum: float | None = None
) -> None:
    """Raise ValueError unless `value` is a finite number greater than `above` and at least `minimum`."""
    if not (
        isinstance(value, numbers.Real)
        and math.isfinite(value)
        and (above is None or float(value) > above)
        and (minimum is None or float(value) >= minimum)
    ):
        bound = f"above {above}" if minimum is None else f"of at least {minimum}"
        raise ValueError(f"{name} must be a number {bound}, got {value!r}.")
