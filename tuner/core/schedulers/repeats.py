"""Applies a scheduler separately to each repeat index of a Repeater."""

import copy
from collections import Counter
from typing import Any

from tuner.core.schedulers.base import TrialScheduler, TuneController
from tuner.core.schedulers.scoring import ScoringScheduler
from tuner.core.trial import Trial


class PerRepeatScheduler(TrialScheduler):
    """Compares a trial only with the same repeat of other configs, since repeats may be different folds."""

    def __init__(self, scheduler: ScoringScheduler) -> None:
        super().__init__(scheduler.metric, scheduler.mode)
        self._schedulers = [scheduler]  # By repeat index.
        self._schedulers_by_id: dict[str, ScoringScheduler] = {}
        self._group_sizes: Counter[int | None] = Counter()

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        if trial.trial_id not in self._schedulers_by_id:
            repeat_index = self._group_sizes[trial.group]
            self._group_sizes[trial.group] += 1
            if repeat_index == len(self._schedulers):
                self._schedulers.append(copy.copy(self._schedulers[0]))
                self._schedulers[-1]._reset_state()
            self._schedulers_by_id[trial.trial_id] = self._schedulers[repeat_index]
        self._schedulers_by_id[trial.trial_id].on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        return self._schedulers_by_id[trial.trial_id].on_trial_result(tune_controller, trial, result)

    def on_checkpoint(self, tune_controller: TuneController, trial: Trial, checkpoint: Any) -> None:
        self._schedulers_by_id[trial.trial_id].on_checkpoint(tune_controller, trial, checkpoint)

    def on_trial_pause(self, tune_controller: TuneController, trial: Trial) -> None:
        self._schedulers_by_id[trial.trial_id].on_trial_pause(tune_controller, trial)

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self._schedulers_by_id[trial.trial_id].on_trial_complete(tune_controller, trial, result)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._schedulers_by_id[trial.trial_id].on_trial_remove(tune_controller, trial)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self._schedulers_by_id[trial.trial_id].on_trial_error(tune_controller, trial)

    def on_search_end(self, tune_controller: TuneController) -> None:
        for scheduler in self._schedulers:
            scheduler.on_search_end(tune_controller)

    def on_idle(self, tune_controller: TuneController) -> None:
        for scheduler in self._schedulers:
            scheduler.on_idle(tune_controller)

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        trials = (scheduler.choose_trial_to_run(tune_controller) for scheduler in self._schedulers)
        return next(filter(None, trials), None)
