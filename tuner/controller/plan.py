"""A fit's options, validated against each other and turned into the components that run it."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from searchers import Repeater, Search
from searchers.policy import Policy, SearchSettings
from searchers.spaces.tree import normalize_space
from tuner.controller.launcher import Launcher
from tuner.controller.signals import raise_if_interrupted
from tuner.core import records as r
from tuner.core.adapters import SchedulerPolicy, SearcherPolicy, StopperPolicy
from tuner.core.config import CheckpointConfig, FailureConfig, RunConfig, TuneConfig
from tuner.core.experiment import Experiment
from tuner.core.naming import TrialNamer
from tuner.core.retention import CheckpointRetention, Objective
from tuner.core.rules import ExperimentRules
from tuner.core.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    PopulationBasedTraining,
    TrialScheduler,
    create_scheduler,
)
from tuner.core.schedulers.repeats import PerRepeatScheduler
from tuner.core.schedulers.scoring import ScoringScheduler
from tuner.core.snapshots import SnapshotBuilder
from tuner.core.state import ExperimentState
from tuner.core.stoppers import BuiltInStopper, MaximumIterationStopper, TrialPlateauStopper
from tuner.core.validation import MetricValidator
from tuner.results.grid import ResultGrid
from tuner.storage.config_codec import ConfigCodec
from tuner.worker.messages import Milestones, TrialSetup
from tuner.worker.trainable import BoundTrainable

GRACE_PERIOD_S = 2.0  # For trials to run `cleanup` and `finally` blocks when a fit ends early.
_MAX_QUEUED_COUNT = 16


class PolicySetup(NamedTuple):
    """A fit's policy, and how the event loop must call it."""

    policy: Policy
    is_instant: bool  # It runs no user code and no model, so a thread would only add latency.
    should_stop_all: Callable[[], bool] | None  # To poll while no trial reports.
    stops_in_time: bool


class _LabelingEncoder:
    """Adds the search space's `labels=` to the labels that `codec` derives from values."""

    def __init__(self, codec: ConfigCodec, search: Search) -> None:
        self._codec, self._search = codec, search

    def encode_fields(self, config: dict[str, Any]) -> dict[str, Any]:
        fields = self._codec.encode_fields(config)
        return fields | {"labels": fields["labels"] | self._search.get_labels(config)}

    def decode(self, described: dict[str, Any], pickled: str | None) -> dict[str, Any]:
        return self._codec.decode(described, pickled)


class Plan:
    """The constructor raises for invalid options, before the experiment's directory is created."""

    def __init__(
        self,
        trainable: BoundTrainable,
        space: Any,
        tune: TuneConfig,
        run: RunConfig,
        *,
        seed: int | None,
        uid: str,
    ) -> None:
        raise_if_interrupted()
        self.trainable, self.space, self.tune, self.run, self.seed = trainable, space, tune, run, seed
        self.failure_config = run.failure_config or FailureConfig()
        self.checkpoint_config = run.checkpoint_config or CheckpointConfig()
        self.stop_limits = {k: float(v) for k, v in run.stop.items()} if isinstance(run.stop, Mapping) else {}
        self.stopper = None if isinstance(run.stop, Mapping) else _copy_for_fit(run.stop)
        scheduler = create_scheduler(tune.scheduler) if isinstance(tune.scheduler, str) else tune.scheduler
        self.scheduler: TrialScheduler = _copy_for_fit(scheduler or FIFOScheduler())
        self.time_budget_s = tune.get_seconds("time_budget_s")
        self.search = search = Search(
            space, tune.search_alg, tune.metric, tune.mode, tune.num_samples, seed, tune.constraint
        )
        self.codec = ConfigCodec(space)
        self.max_concurrent = min(
            filter(None, (tune.max_concurrent_trials, search.max_concurrent)), default=None
        )
        self._has_scheduler = type(self.scheduler) is not FIFOScheduler
        self._set_up_scheduler(int(uid[-7:], 16) if seed is None else seed)
        self.metric = search.metric or self.scheduler.metric
        self.mode = search.mode or (self.scheduler.mode if self.metric == self.scheduler.metric else None)
        if search.policy:
            self._set_up_policy(search.policy)
        self._modes_by_metric = {self.metric: self.mode, **dict(search.objectives)}
        self._check_checkpoint_config()
        if reset := getattr(self.stopper, "reset", None):
            reset()
        if isinstance(self.stopper, BuiltInStopper):
            self.stopper.set_modes({k: mode for k, mode in self._modes_by_metric.items() if k and mode})

    def create_launcher(self, experiment_name: str, launch_dir: str) -> Launcher:
        """Return the launcher of this fit's tasks."""
        config = self.checkpoint_config
        setup = TrialSetup(
            experiment_name=experiment_name,
            launch_dir=launch_dir,
            chdir=self.run.chdir and os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0",
            stop_limits=self.stop_limits,
            awaits_decisions=self._awaits_decisions(),
            milestones=self._get_milestones(),
            awaits_callbacks=self._awaits_callbacks(),
            metric=self.metric,
            checkpoint_frequency=config.checkpoint_frequency or 0,
            checkpoint_at_end=config.checkpoint_at_end is not False,
            reuse_token=os.urandom(8).hex() if self.tune.reuse_actors else None,
            replaces_checkpoints=bool(config.num_to_keep),
        )
        return Launcher(
            self.trainable,
            setup,
            seed=self.seed,
            priority=self.tune.priority,
            timeout_s=self.tune.get_seconds("trial_timeout_s"),
            output_files=self.run.get_output_files(),
        )

    def create_experiment(self, state: ExperimentState, fit: r.FitStarted) -> tuple[Experiment, PolicySetup]:
        """Return the state machine and the policy for `fit`."""
        tune, search = self.tune, self.search
        search.set_experiment_id(state.created.uid)
        rules = ExperimentRules(
            max_concurrent=self.max_concurrent,
            max_trial_count=search.total if search.policy else None,
            max_queued_count=_MAX_QUEUED_COUNT if tune.reuse_actors and not self._depends_on_results() else 1,
            max_failures=self.failure_config.max_failures,
            fail_fast=bool(self.failure_config.fail_fast),
            stop_limits=self.stop_limits,
            time_budget_s=self.time_budget_s,
            grace_period_s=GRACE_PERIOD_S if self._awaits_decisions() else 0.0,
            saves_final_checkpoint=self.trainable.can_save
            and self.checkpoint_config.checkpoint_at_end is not False,
            sends_reports_to_policy=self._decides_on_reports() or search.uses_intermediate_results,
            sends_status_changes_to_policy=self._decides_on_reports() or search.tracks_trials,
            has_custom_policy=search.policy is not None,
        )
        experiment = Experiment(
            state,
            rules,
            namer=TrialNamer(
                state.created.uid, search.is_adaptive, tune.trial_name_creator, tune.trial_dirname_creator
            ),
            codec=_LabelingEncoder(self.codec, search),
            retention=self._create_retention(),
            validator=self._create_validator(),
            snapshots=SnapshotBuilder(
                includes_trials=rules.has_custom_policy, includes_attributes=self._has_scheduler
            ),
            excluded_ids=frozenset(fit.excluded),
        )
        return experiment, self._create_policy(state.created.trainable, fit.adopted_count)

    def _decides_on_reports(self) -> bool:
        return self._has_scheduler or self.stopper is not None or self.search.policy is not None

    def _depends_on_results(self) -> bool:
        """Return whether the trials so far can change the next configs, or end the search before them."""
        may_end_early = self.time_budget_s is not None or bool(self.failure_config.fail_fast)
        only_stops_trials = not self._decides_on_reports() or self._get_milestones() is not None
        return self.search.is_adaptive or may_end_early or not only_stops_trials

    def _awaits_callbacks(self) -> bool:
        return self.trainable.can_save and any(c.can_request_checkpoint for c in self.run.callbacks or ())

    def _awaits_decisions(self) -> bool:
        """Return whether each report waits for the fit's answer."""
        # A class must receive the stop at the end of a time budget, to save its final checkpoint.
        is_timed_class = self.trainable.is_class and self.time_budget_s is not None
        return self._decides_on_reports() or is_timed_class or self._awaits_callbacks()

    def _get_milestones(self) -> Milestones | None:
        """Return the reports that can stop a trial, if those are known in advance."""
        scheduler = self.scheduler
        if (
            type(scheduler) is not ASHAScheduler
            or self.stopper is not None
            or _has_repeater(self.tune.search_alg)
        ):
            return None
        assert scheduler.metric
        return Milestones(scheduler.time_attr, scheduler.metric, scheduler.get_milestones(), scheduler.max_t)

    def _set_up_scheduler(self, seed: int) -> None:
        search, scheduler, tune = self.search, self.scheduler, self.tune
        if search.policy and self._has_scheduler:
            raise ValueError(
                f"{type(search.policy).__name__} stops and promotes trials itself, so it can't be combined with "
                f"{type(scheduler).__name__}. Remove scheduler=."
            )
        if isinstance(scheduler, PopulationBasedTraining) and _has_repeater(tune.search_alg):
            raise ValueError(
                "PopulationBasedTraining changes each trial's config, so it can't use a Repeater."
            )
        set_properties = partial(
            scheduler.set_search_properties,
            seed=seed,
            num_samples=tune.num_samples,
            max_concurrent_trials=tune.max_concurrent_trials or None,
            search_alg=tune.search_alg,
            param_space=self.space,
        )
        # A scheduler's metric may differ from the searcher's, but not from TuneConfig's.
        if not (set_properties(search.metric, search.mode) or set_properties(tune.metric, tune.mode)):
            raise ValueError(
                f"TuneConfig has metric={tune.metric!r} and mode={tune.mode!r}, but "
                f"{type(scheduler).__name__} has metric={scheduler.metric!r} and mode={scheduler.mode!r}. "
                "Set them in one place."
            )

    def _set_up_policy(self, policy: Policy) -> None:
        settings = SearchSettings(
            space=normalize_space(self.space),
            metric=self.metric,
            mode=self.mode,
            num_samples=self.tune.num_samples,
            seed=self.seed,
            constraint=self.tune.constraint,
            time_budget_s=self.time_budget_s,
            stop_limits=self.stop_limits,
            scope=self.tune.scope,
            load_results=ResultGrid.from_path,
        )
        policy.set_up(settings)
        self.metric, self.mode = policy.metric or self.metric, policy.mode or self.mode

    def _check_checkpoint_config(self) -> None:
        config, trainable = self.checkpoint_config, self.trainable
        if (config.checkpoint_frequency or config.checkpoint_at_end) and not trainable.can_save:
            remedy = (
                f"Give {trainable.__name__} save_checkpoint() and load_checkpoint()."
                if trainable.is_class
                else "A function saves with report(metrics, checkpoint=...)."
            )
            raise ValueError(
                f"checkpoint_frequency and checkpoint_at_end need a class that can save. {remedy}"
            )
        if config.num_trials_to_keep and not (self.metric and self.mode and len(self.search.objectives) < 2):
            raise ValueError(
                "CheckpointConfig(num_trials_to_keep=...) needs one metric to rank trials by. "
                "Set TuneConfig(metric=..., mode=...)."
            )

    def _create_policy(self, trainable_name: str, adopted_count: int) -> PolicySetup:
        scheduler, stopper = self.scheduler, self.stopper
        policy = self.search.policy or SearcherPolicy(self.search, self.tune.scope, adopted_count)
        if isinstance(scheduler, ScoringScheduler) and _has_repeater(self.tune.search_alg):
            policy = SchedulerPolicy(policy, PerRepeatScheduler(scheduler), trainable_name)
        elif self._has_scheduler:
            policy = SchedulerPolicy(policy, scheduler, trainable_name)
        should_stop_all = None
        if stopper is not None:
            policy = stopper_policy = StopperPolicy(policy, stopper)
            if hasattr(stopper, "stop_all") and getattr(stopper, "needs_polling", True):
                should_stop_all = stopper_policy.should_stop_all
        is_instant = (
            not (
                self.search.is_adaptive
                or self.tune.constraint
                or getattr(scheduler, "custom_explore_fn", None)
            )
            and type(scheduler).__module__.startswith(FIFOScheduler.__module__.rpartition(".")[0])
            and type(stopper) in (type(None), MaximumIterationStopper, TrialPlateauStopper)
        )
        return PolicySetup(policy, is_instant, should_stop_all, getattr(stopper, "stops_in_time", False))

    def _create_retention(self) -> CheckpointRetention:
        config, scope = self.checkpoint_config, self.tune.scope
        trial_objective = Objective(self.metric, self.mode) if self.metric and self.mode else None
        checkpoint_objective = trial_objective if scope == "all" else None
        if metric := config.checkpoint_score_attribute:
            mode = config.checkpoint_score_order or self._modes_by_metric.get(metric) or "max"
            checkpoint_objective = Objective(metric, mode)
        return CheckpointRetention(
            config.num_to_keep, checkpoint_objective, config.num_trials_to_keep, trial_objective, scope
        )

    def _create_validator(self) -> MetricValidator:
        minimized_limits = {
            k: v for k, v in self.stop_limits.items() if self._modes_by_metric.get(k) == "min"
        }
        if os.environ.get("TUNE_DISABLE_STRICT_METRIC_CHECKING") == "1":
            return MetricValidator({}, (), minimized_limits)
        options_by_metric: dict[str | None, str] = dict.fromkeys(self.stop_limits, "stop=")
        if isinstance(self.stopper, BuiltInStopper):
            options_by_metric |= dict.fromkeys(self.stopper.get_metrics(), "the stopper's metric=")
        for plugin in (self.scheduler, self.search.policy):
            if isinstance(plugin, ScoringScheduler | Policy) and getattr(plugin, "require_attrs", True):
                options_by_metric[plugin.time_attr] = f"{type(plugin).__name__}(time_attr=...)"
        if not self.run.callbacks:  # A callback may add it.
            options_by_metric[self.checkpoint_config.checkpoint_score_attribute] = (
                "checkpoint_score_attribute="
            )
        objectives = [metric for metric in (*self._modes_by_metric, self.scheduler.metric) if metric]
        options_by_metric |= dict.fromkeys(objectives, "metric=")
        return MetricValidator(
            {k: v for k, v in options_by_metric.items() if k}, objectives, minimized_limits
        )


def _copy_for_fit(plugin: Any) -> Any:
    """Return a private copy of a built-in plug-in, since fits in several threads may share the object."""
    return plugin.copy_for_fit() if hasattr(plugin, "copy_for_fit") else plugin


def _has_repeater(searcher: object) -> bool:
    return isinstance(searcher, Repeater) or (
        hasattr(searcher, "searcher") and _has_repeater(searcher.searcher)
    )
