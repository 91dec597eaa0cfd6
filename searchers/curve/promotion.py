"""Decides which trials train up to the next rung."""

import math
from collections import deque
from collections.abc import Set

import numpy as np

from searchers.curve.model import CurveModel
from searchers.curve.rungs import FINAL_RUNG, REDUCTION_FACTOR

# The best trial at a rung is promoted regardless of the quota, once this many have reached the rung.
_MIN_COUNT_FOR_RECORD = 2 * REDUCTION_FACTOR
# Once no new trials start, at least this many are promoted from each rung, and so train to the end.
_MIN_FINALIST_COUNT = 3
# A trial that can't be paused is compared with this many of the latest arrivals at its rung.
_WINDOW_SIZE = 4 * REDUCTION_FACTOR


class _Rung:
    """The trials that have reached one rung."""

    def __init__(self) -> None:
        self.losses: dict[int, float] = {}
        self.best_trial: int | None = None
        self.promoted_trials: set[int] = set()
        self.paused_trials: set[int] = set()
        self.recent_trials: deque[int] = deque(maxlen=_WINDOW_SIZE)


class Promoter:
    """Promotes a third of the trials at each rung: those whose predicted final loss is best.

    The number is a quota. Promoting every trial that enters the best third, as ASHA does, would promote
    far more than a third once the proposals improve, and leave little time for new configs.

    `earlier_trials` had ended when the search was extended. The extension gets finalists of its own.
    """

    def __init__(self, model: CurveModel, earlier_trials: Set[int]) -> None:
        self._model, self._earlier_trials = model, earlier_trials
        self._rungs = [_Rung() for _ in range(FINAL_RUNG)]
        self._highest_rungs: dict[int, int] = {}

    def add_arrival(self, trial: int, rung_index: int, loss: float) -> None:
        """Record that `trial` has reached a rung."""
        self.set_promoted(trial)
        self._highest_rungs[trial] = rung_index
        if rung_index < FINAL_RUNG:
            rung = self._rungs[rung_index]
            rung.losses[trial] = loss
            rung.recent_trials.append(trial)
            if loss < (math.inf if rung.best_trial is None else rung.losses[rung.best_trial]):
                rung.best_trial = trial

    def set_paused(self, trial: int) -> None:
        """Make `trial` a candidate for promotion from its highest rung."""
        if rung := self._get_rung(trial):
            rung.promoted_trials.discard(trial)
            rung.paused_trials.add(trial)

    def set_promoted(self, trial: int) -> None:
        """Count `trial` against the quota of its highest rung."""
        if rung := self._get_rung(trial):
            rung.paused_trials.discard(trial)
            rung.promoted_trials.add(trial)

    def set_ended(self, trial: int) -> None:
        """Exclude `trial` from promotion."""
        if rung := self._get_rung(trial):
            rung.paused_trials.discard(trial)

    def get_paused_trials(self) -> list[int]:
        """Return the candidates for promotion at all rungs."""
        return [trial for rung in self._rungs for trial in rung.paused_trials]

    def select_paused_trial(self, is_last_round: bool) -> int | None:
        """Return the trial to resume, if any. With `is_last_round`, no new trials will open the quotas."""
        for rung in reversed(self._rungs):
            if rung.best_trial in rung.paused_trials and self._is_record_promoted(rung, is_last_round):
                return rung.best_trial
            if rung.paused_trials and self._has_quota(rung, is_last_round):
                return self.rank_trials(list(rung.paused_trials))[0]
        return None

    def should_continue(self, trial: int, can_pause: bool, is_last_round: bool) -> bool:
        """Return whether `trial`, which has just reached a rung, is promoted at once."""
        rung = self._rungs[self._highest_rungs[trial]]
        if trial == rung.best_trial and (not can_pause or self._is_record_promoted(rung, is_last_round)):
            return True
        if can_pause:
            return (
                self._has_quota(rung, is_last_round)
                and self.rank_trials([trial, *rung.paused_trials])[0] == trial
            )
        # This decision is final, so the trial is compared with the latest arrivals, which resemble the next ones.
        unused_quota = len(rung.losses) / REDUCTION_FACTOR - len(rung.promoted_trials)
        ranking = self.rank_trials(list(rung.recent_trials))
        return ranking.index(trial) < len(ranking) / REDUCTION_FACTOR + unused_quota - 0.5

    def rank_trials(self, trials: list[int]) -> list[int]:
        """Return the promising ones of `trials`, best first by an optimistic prediction of the final loss."""
        if len(trials) == 1:
            return trials
        self._model.update()
        # In a large search, the model holds the best trials of each rung and the latest ones.
        modelled_trials = np.intersect1d(trials, self._model.modelled_trials)
        if not len(modelled_trials):
            return sorted(
                trials, key=lambda trial: (self._rungs[self._highest_rungs[trial]].losses[trial], trial)
            )
        mean, sd = self._model.predict_trials(modelled_trials)
        return list(modelled_trials[np.argsort(mean - sd, kind="stable")].tolist())

    def _get_rung(self, trial: int) -> _Rung | None:
        rung_index = self._highest_rungs.get(trial, FINAL_RUNG)
        return self._rungs[rung_index] if rung_index < FINAL_RUNG else None

    def _is_record_promoted(self, rung: _Rung, is_last_round: bool) -> bool:
        return is_last_round or len(rung.losses) >= _MIN_COUNT_FOR_RECORD

    def _has_quota(self, rung: _Rung, is_last_round: bool) -> bool:
        quota = len(rung.losses) / REDUCTION_FACTOR
        if not is_last_round:
            return len(rung.promoted_trials) < math.floor(quota)
        finalist_count = len(rung.promoted_trials - self._earlier_trials)
        return len(rung.promoted_trials) < quota or finalist_count < _MIN_FINALIST_COUNT
