"""Stops a trial whose best score is below the median of the others' running means."""

import math
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass, field
from typing import Any

from tuner.core.schedulers.base import TuneController
from tuner.core.schedulers.scoring import WORST_SCORE, ScoringScheduler, validate_number
from tuner.core.trial import Trial

# The median of an even sample this large is accurate enough, and bounds the cost of a report.
_MAX_PEER_COUNT = 128


@dataclass
class _Curve:
    best_score: float = WORST_SCORE
    # From the grace period on: the time of each report, and the mean score up to it.
    times: list[float] = field(default_factory=list)
    means: list[float] = field(default_factory=list)
    score_sum: float = 0.0
    is_eliminated: bool = False
    next_pause_time: float = -math.inf


class MedianStoppingRule(ScoringScheduler):
    """With `hard_stop=False`, such a trial is paused instead, and finishes after the others.

    A trial whose time too few others have reached yields to waiting trials: at most every `min_time_slice`, and
    only when its time has doubled, since each pause costs a restart.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        validate_number("grace_period", grace_period, minimum=0)
        validate_number("min_samples_required", min_samples_required, minimum=0)
        validate_number("min_time_slice", min_time_slice, minimum=0)
        self.grace_period, self.min_time_slice, self.hard_stop = grace_period, min_time_slice, hard_stop
        self.min_samples_required = max(int(min_samples_required), 1)
        self._reset_state()

    def _reset_state(self) -> None:
        self._curves: dict[str, _Curve] = {}
        # Every trial past the grace period, in the order of its latest time.
        self._latest_times: list[tuple[float, str]] = []
        self._yielded_trials: dict[str, Trial] = {}

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        # A failed trial may be run again from its start.
        if not trial.last_result and (curve := self._curves.pop(trial.trial_id, None)) and curve.times:
            self._latest_times.remove((curve.times[-1], trial.trial_id))

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        time, score = self._get_time(result), self._get_score(result)
        if time is None or score is None:
            return self.CONTINUE
        self._yielded_trials.pop(trial.trial_id, None)
        curve = self._curves.setdefault(trial.trial_id, _Curve())
        curve.best_score = max(curve.best_score, score)
        if time < self.grace_period:
            return self.CONTINUE
        self._extend_curve(trial.trial_id, curve, time, score)
        if curve.is_eliminated:
            return self.STOP if self.hard_stop else self.CONTINUE
        means = self._get_peer_means(trial.trial_id, time)
        if len(means) < self.min_samples_required:
            return self._yield_to_waiting_trials(tune_controller, trial, curve, time)
        if curve.best_score >= (means[len(means) // 2] + means[(len(means) - 1) // 2]) / 2:
            return self.CONTINUE
        curve.is_eliminated = True
        return self.STOP if self.hard_stop else self.PAUSE

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._yielded_trials.pop(trial.trial_id, None)

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        paused_trials = [trial for trial in self._yielded_trials.values() if trial.status == Trial.PAUSED]
        if len(paused_trials) > self.min_samples_required or (paused_trials and tune_controller.search_ended):
            return min(paused_trials, key=self._get_latest_time)
        for trial in paused_trials:
            peer_count = (
                len(self._latest_times)
                - bisect_left(self._latest_times, (self._get_latest_time(trial), ""))
                - 1
            )
            if peer_count >= self.min_samples_required:
                return trial
        return super().choose_trial_to_run(tune_controller)

    def _get_latest_time(self, trial: Trial) -> float:
        return self._curves[trial.trial_id].times[-1]

    def _extend_curve(self, trial_id: str, curve: _Curve, time: float, score: float) -> None:
        if curve.times:
            time = max(time, curve.times[-1])  # A restart may reset the trial's time.
            del self._latest_times[bisect_left(self._latest_times, (curve.times[-1], trial_id))]
        insort(self._latest_times, (time, trial_id))
        curve.score_sum = WORST_SCORE if WORST_SCORE in (score, curve.score_sum) else curve.score_sum + score
        curve.times.append(time)
        curve.means.append(curve.score_sum / len(curve.times))

    def _get_peer_means(self, trial_id: str, time: float) -> list[float]:
        """Return the other trials' means up to `time`, sorted."""
        start = bisect_left(self._latest_times, (time, ""))
        stride = 1 + (len(self._latest_times) - start) // max(_MAX_PEER_COUNT, 4 * self.min_samples_required)
        peers = (self._curves[other] for _, other in self._latest_times[start::stride] if other != trial_id)
        return sorted(
            peer.means[bisect_right(peer.times, time) - 1] for peer in peers if peer.times[0] <= time
        )

    def _yield_to_waiting_trials(
        self, controller: TuneController, trial: Trial, curve: _Curve, time: float
    ) -> str:
        are_others_waiting = (
            not controller.search_ended
            or controller.get_trials_in(Trial.PENDING)
            or any(other.status == Trial.PAUSED for other in self._yielded_trials.values())
        )
        if time < curve.next_pause_time or not trial.can_pause or not are_others_waiting:
            return self.CONTINUE
        curve.next_pause_time = time + max(time, self.min_time_slice)
        self._yielded_trials[trial.trial_id] = trial
        return self.PAUSE
