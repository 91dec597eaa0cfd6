"""Asynchronous successive halving (ASHA): stops poor trials early, and never makes one wait."""

import math
from bisect import bisect_right, insort
from dataclasses import dataclass
from random import Random
from typing import Any

from tuner.core.schedulers.base import TuneController
from tuner.core.schedulers.scoring import ScoringScheduler, is_below_cutoff, validate_number
from tuner.core.trial import Trial


class Rungs:
    """The milestones of one bracket, each with the sorted scores of the trials that have reached it."""

    def __init__(self, milestones: list[float], reduction_factor: float) -> None:
        self.milestones = milestones
        self.reduction_factor = reduction_factor
        self.scores: list[list[float]] = [[] for _ in milestones]


@dataclass
class RungProgress:
    """One trial's progress through `rungs`."""

    rungs: Rungs
    passed_count: int = 0
    is_eliminated: bool = False

    def add_score(self, time: float, score: float) -> None:
        """Compare `score` with those of earlier trials, if `time` reaches a new rung."""
        reached_count = bisect_right(self.rungs.milestones, time)
        if reached_count > self.passed_count and not self.is_eliminated:
            self.passed_count = reached_count
            earlier_scores = self.rungs.scores[reached_count - 1]
            self.is_eliminated = is_below_cutoff(score, earlier_scores, self.rungs.reduction_factor)
            insort(earlier_scores, score)


class AsyncHyperBandScheduler(ScoringScheduler):
    """At `grace_period * reduction_factor**k`, only the best `1 / reduction_factor` of trials so far continue.

    Each additional bracket begins one rung later, and gets fewer trials.
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        validate_number("grace_period", grace_period, above=0)
        validate_number("max_t", max_t, minimum=grace_period)
        validate_number("reduction_factor", reduction_factor, above=1)
        validate_number("brackets", brackets, minimum=1)
        self.max_t, self.grace_period, self.reduction_factor = max_t, grace_period, reduction_factor
        self.brackets, self.stop_last_trials = int(brackets), stop_last_trials
        self._reset_state()

    def get_milestones(self) -> list[float]:
        """Return the values of `time_attr` at which trials are compared."""
        rung_count = int(math.log(self.max_t / self.grace_period, self.reduction_factor) + 1e-9) + 1
        return [self.grace_period * self.reduction_factor**k for k in range(rung_count)]

    def _reset_state(self) -> None:
        factor, milestones = self.reduction_factor, self.get_milestones()
        self._bracket_rungs = [Rungs(milestones[start:], factor) for start in range(self.brackets)]
        self._progress_by_id: dict[str, RungProgress] = {}

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        rungs = self._bracket_rungs[0]
        if self.brackets > 1:
            weights = [
                math.exp(len(other.milestones) - len(rungs.milestones)) for other in self._bracket_rungs
            ]
            (rungs,) = Random(f"{self._seed} {trial.index}").choices(self._bracket_rungs, weights)
        # A finished trial that continues from its checkpoint keeps the rungs that it has passed.
        passed_count = bisect_right(rungs.milestones, self._get_time(trial.last_result) or 0)
        self._progress_by_id[trial.trial_id] = RungProgress(rungs, passed_count)

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        time, score = self._get_time(result), self._get_score(result)
        progress = self._progress_by_id[trial.trial_id]
        if time is None:
            return self.CONTINUE
        if self.stop_last_trials and time >= self.max_t:
            return self.STOP
        if score is not None:
            progress.add_score(time, score)
        return self.STOP if progress.is_eliminated else self.CONTINUE

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._progress_by_id.pop(trial.trial_id, None)


ASHAScheduler = AsyncHyperBandScheduler
