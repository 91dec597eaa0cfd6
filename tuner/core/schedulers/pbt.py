"""Population based training: poor trials continue from good trials' checkpoints, with changed configs."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from tuner.core.schedulers.base import TuneController
from tuner.core.schedulers.mutations import Config, ConfigMutator
from tuner.core.schedulers.scoring import WORST_SCORE, ScoringScheduler, validate_number
from tuner.core.trial import Trial, TrialCheckpoint


@dataclass
class _Member:
    """A live trial, as it was at the end of its last interval."""

    trial: Trial
    time: float = 0.0
    score: float | None = None
    checkpoint: TrialCheckpoint | None = None
    # Its checkpoint is older than its score, so the next one replaces it.
    awaits_checkpoint: bool = False
    # It has its source's score, since it has not finished an interval after being cloned.
    is_new_clone: bool = False
    rollback_time: float = -math.inf


class PopulationBasedTraining(ScoringScheduler):
    """`num_samples` trials are the population. They are time-shared if they cannot all run at once.

    After each `perturbation_interval`, a trial in the bottom `quantile_fraction` takes the checkpoint and
    config of one in the top, and the config is changed. With `synch`, all trials wait for each other first.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: Sequence[float] = (1.2, 0.8),
        custom_explore_fn: Callable[[Config], Config] | None = None,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        validate_number("perturbation_interval", perturbation_interval, above=0)
        validate_number("burn_in_period", burn_in_period, minimum=0)
        if not 0 <= quantile_fraction <= 0.5:
            raise ValueError(f"quantile_fraction must be from 0 to 0.5, got {quantile_fraction}.")
        if not 0 <= resample_probability <= 1:
            raise ValueError(f"resample_probability must be from 0 to 1, got {resample_probability}.")
        if not hyperparam_mutations and not custom_explore_fn:
            raise ValueError("PopulationBasedTraining needs hyperparam_mutations or custom_explore_fn.")
        self.perturbation_interval, self.burn_in_period = perturbation_interval, burn_in_period
        self.hyperparam_mutations, self.custom_explore_fn = hyperparam_mutations, custom_explore_fn
        self.quantile_fraction, self.resample_probability = quantile_fraction, resample_probability
        self.perturbation_factors = perturbation_factors
        self.log_config, self.require_attrs, self.synch = log_config, require_attrs, synch
        self._mutator = ConfigMutator(
            hyperparam_mutations or {}, resample_probability, tuple(perturbation_factors), custom_explore_fn
        )
        self._reset_state()

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        searcher = spec.get("search_alg")
        if searcher == "optuna" or (
            not isinstance(searcher, str | None) and getattr(searcher, "is_adaptive", True)
        ):
            raise ValueError(
                "PopulationBasedTraining changes configs itself, which would mislead a searcher. "
                "Leave search_alg out."
            )
        if spec.get("num_samples") == -1:
            raise ValueError(
                "With PopulationBasedTraining, num_samples is the population's size, and can't be -1."
            )
        return super().set_search_properties(metric, mode, **spec)

    def _reset_state(self) -> None:
        self._members: dict[str, _Member] = {}
        self._rng = Random(self._seed)

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        # A separate generator, because in a replay the config is complete and nothing is sampled.
        self._mutator.fill_config(trial.config, Random(f"{self._seed} {trial.index}"))
        self._members[trial.trial_id] = _Member(trial)

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        if result.get("done"):
            return self.CONTINUE
        time, score, member = self._get_time(result), self._get_score(result), self._members[trial.trial_id]
        if (
            time is None
            or score is None
            or time < max(self.burn_in_period, member.time + self.perturbation_interval)
        ):
            return self.CONTINUE
        has_no_checkpoint = member.awaits_checkpoint and trial.checkpoint is None
        self._end_interval(tune_controller, member, time, score)
        if has_no_checkpoint:
            warnings.warn(
                "PopulationBasedTraining copies checkpoints, but the trainable has saved none. "
                "Call report(metrics, checkpoint=...), and continue from get_checkpoint().",
                stacklevel=1,
            )
        if self.synch:
            return self.CONTINUE if has_no_checkpoint else self.PAUSE
        self._replace_worst_members(tune_controller, member)
        return (
            self.PAUSE
            if not has_no_checkpoint and self._should_yield(tune_controller, member)
            else self.CONTINUE
        )

    def on_checkpoint(
        self, tune_controller: TuneController, trial: Trial, checkpoint: TrialCheckpoint
    ) -> None:
        member = self._members[trial.trial_id]
        if member.awaits_checkpoint:
            self._set_checkpoint(tune_controller, member, checkpoint)
            member.awaits_checkpoint = False

    def on_idle(self, tune_controller: TuneController) -> None:
        if self.synch:
            self._replace_worst_members(tune_controller, None)
            for member in self._members.values():
                tune_controller.resume_trial(member.trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._set_checkpoint(tune_controller, self._members.pop(trial.trial_id), None)

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        if self.synch or not tune_controller.search_ended:
            return None
        paused = tune_controller.get_trials_in(Trial.PAUSED)
        return min(paused, key=lambda trial: self._members[trial.trial_id].time, default=None)

    def _end_interval(self, controller: TuneController, member: _Member, time: float, score: float) -> None:
        trial = member.trial
        is_own = trial.checkpoint and trial.checkpoint.trial_id == trial.trial_id
        checkpoint = trial.checkpoint if is_own else None
        self._set_checkpoint(controller, member, checkpoint)
        member.time, member.score, member.is_new_clone = time, score, False
        member.awaits_checkpoint = checkpoint is None or checkpoint.position != trial.position
        if member.awaits_checkpoint:
            controller.request_checkpoint(trial)

    def _set_checkpoint(
        self, controller: TuneController, member: _Member, checkpoint: TrialCheckpoint | None
    ) -> None:
        if checkpoint:
            controller.keep_checkpoint(checkpoint)
        if member.checkpoint:
            controller.release_checkpoint(member.checkpoint)
        member.checkpoint = checkpoint

    def _should_yield(self, controller: TuneController, member: _Member) -> bool:
        waiting_trials = (*controller.get_trials_in(Trial.PENDING), *controller.get_trials_in(Trial.PAUSED))
        return not controller.search_ended or any(
            self._members[t.trial_id].time < member.time for t in waiting_trials
        )

    def _replace_worst_members(self, controller: TuneController, reporter: _Member | None) -> None:
        """Clone over the bottom quantile: its members that are due, or all if `reporter` is None."""
        ranked_members = [
            (m.score, not m.is_new_clone, m) for m in self._members.values() if m.score is not None
        ]
        ranked_members.sort(key=lambda entry: entry[:2])
        quantile_size = min(math.ceil(len(ranked_members) * self.quantile_fraction), len(ranked_members) // 2)
        top_members = [
            (score, m)
            for score, _, m in ranked_members[len(ranked_members) - quantile_size :]
            if m.checkpoint and score > WORST_SCORE
        ]
        tolerance = self.perturbation_interval / 2
        reporter_time = -math.inf if reporter is None else reporter.time
        for score, _, member in ranked_members[:quantile_size]:
            is_due = reporter is None or member is reporter
            # Under time-sharing, the first trial to report has no peer at its time, so it is compared later.
            has_peers = member.trial.status != Trial.RUNNING and member.time >= reporter_time - tolerance
            if member.is_new_clone or not (is_due or has_peers):
                continue
            # A trial is not rolled back twice from the same time, or a worsening score would loop forever.
            may_roll_back = is_due and member.time > member.rollback_time + tolerance
            min_source_time = -math.inf if may_roll_back else member.time - tolerance
            sources = [
                m
                for top_score, m in top_members
                if top_score > score and self._get_checkpoint_time(m) >= min_source_time
            ]
            if sources:
                self._clone_member(controller, member, self._rng.choice(sources))

    def _get_checkpoint_time(self, member: _Member) -> float:
        time = member.checkpoint.metrics.get(self.time_attr) if member.checkpoint else None
        return time if isinstance(time, int | float) else member.time

    def _clone_member(self, controller: TuneController, member: _Member, source: _Member) -> None:
        assert source.checkpoint
        config = self._mutator.mutate_config(source.trial.config, self._rng)
        controller.clone_trial(member.trial, source.checkpoint, config)
        time = self._get_checkpoint_time(source)
        if time < member.time - self.perturbation_interval / 2:
            member.rollback_time = member.time
        self._set_checkpoint(controller, member, None)
        member.time, member.score = time, source.score
        member.is_new_clone, member.awaits_checkpoint = True, False
