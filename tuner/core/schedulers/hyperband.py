"""HyperBand: the trials of a bracket pause at a milestone, and the best continue to the next one."""

import math
from dataclasses import dataclass, field
from typing import Any

from tuner.core.schedulers.async_hyperband import RungProgress, Rungs
from tuner.core.schedulers.base import TuneController
from tuner.core.schedulers.scoring import ScoringScheduler, validate_number
from tuner.core.trial import Trial


@dataclass
class _Bracket:
    planned_size: int  # At the current stage, however many trials it received.
    milestones: list[float]  # Of the remaining halvings.
    vacancy_count: int
    rungs: Rungs  # For the trials that cannot pause.
    trials: dict[str, Trial] = field(default_factory=dict)
    waiting_scores: dict[str, float] = field(default_factory=dict)  # Of the trials at the next milestone.


class HyperBandScheduler(ScoringScheduler):
    """Fills brackets in turn, from a few trials that all run to `max_t` to many that are stopped early.

    A trial that has no checkpoint at its first milestone cannot wait for the others. It is compared with
    the earlier trials of its bracket instead, as in ASHA.
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        validate_number("max_t", max_t, minimum=1)
        validate_number("reduction_factor", reduction_factor, above=1)
        self.max_t, self.reduction_factor, self.stop_last_trials = max_t, reduction_factor, stop_last_trials
        self._reset_state()

    def _reset_state(self) -> None:
        factor = self.reduction_factor
        plan_count = round(math.log(self.max_t, factor)) + 1
        self._plans: list[tuple[int, list[float]]] = []  # The size and milestones of each bracket.
        for halving_count in range(plan_count):
            if first_milestone := int(self.max_t / factor**halving_count + 1e-9):
                size = math.ceil(plan_count * factor**halving_count / (halving_count + 1))
                self._plans.append((size, [first_milestone * factor**k for k in range(halving_count)]))
        self._open_bracket: _Bracket | None = None
        self._bracket_count = 0
        self._brackets_by_id: dict[str, _Bracket] = {}
        self._progress_by_id: dict[str, RungProgress] = {}

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        if self._open_bracket is None or not self._open_bracket.vacancy_count:
            size, milestones = self._plans[self._bracket_count % len(self._plans)]
            self._open_bracket = _Bracket(size, milestones, size, Rungs(milestones, self.reduction_factor))
            self._bracket_count += 1
        self._open_bracket.vacancy_count -= 1
        self._open_bracket.trials[trial.trial_id] = trial
        self._brackets_by_id[trial.trial_id] = self._open_bracket

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        trial_id, time, score = trial.trial_id, self._get_time(result), self._get_score(result)
        bracket = self._brackets_by_id[trial_id]
        if time is None or result.get("done"):
            return self.CONTINUE
        if self.stop_last_trials and time >= self.max_t:
            return self.STOP
        is_at_milestone = bracket.milestones and time >= bracket.milestones[0]
        if is_at_milestone and score is not None and trial_id in bracket.trials:
            if trial.can_pause or trial.checkpoint:
                bracket.waiting_scores.setdefault(trial_id, score)
            else:
                del bracket.trials[trial_id]
                self._progress_by_id[trial_id] = RungProgress(bracket.rungs)
            self._halve_bracket(tune_controller, bracket)
        if progress := self._progress_by_id.get(trial_id):
            if score is not None:
                progress.add_score(time, score)
            return self.STOP if progress.is_eliminated else self.CONTINUE
        if trial_id not in bracket.trials:
            return self.STOP
        return self.PAUSE if trial_id in bracket.waiting_scores else self.CONTINUE

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        bracket = self._brackets_by_id.pop(trial.trial_id)
        for table in (bracket.trials, bracket.waiting_scores, self._progress_by_id):
            table.pop(trial.trial_id, None)
        self._halve_bracket(tune_controller, bracket)

    def on_search_end(self, tune_controller: TuneController) -> None:
        if self._open_bracket:
            self._open_bracket.vacancy_count = 0
            self._halve_bracket(tune_controller, self._open_bracket)

    def on_idle(self, tune_controller: TuneController) -> None:
        self.on_search_end(tune_controller)  # The searcher may be waiting for the paused trials.

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        return None

    def _halve_bracket(self, controller: TuneController, bracket: _Bracket) -> None:
        """Run the next halving if every trial is waiting for it, and skip those that would stop no trial."""
        while bracket.milestones and not bracket.vacancy_count:
            keep_count = math.ceil(bracket.planned_size / self.reduction_factor)
            if len(bracket.trials) > max(keep_count, len(bracket.waiting_scores)):
                return
            ranked_ids = sorted(bracket.waiting_scores, key=bracket.waiting_scores.__getitem__, reverse=True)
            for trial_id in ranked_ids[:keep_count]:
                controller.resume_trial(bracket.trials[trial_id])
            for trial_id in ranked_ids[keep_count:]:
                controller.stop_trial(bracket.trials.pop(trial_id))
            bracket.planned_size, bracket.waiting_scores = keep_count, {}
            bracket.milestones = bracket.milestones[1:]
