"""Plans the experiment that trains the best configs again over fresh seeds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import searchers
from tuner.core.config import CheckpointConfig, RunConfig, TuneConfig
from tuner.core.metrics import to_score
from tuner.core.naming import derive_seed
from tuner.core.schedulers import create_scheduler
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.results.ranking import rank_configs, resolve_objective
from tuner.results.reevaluation import SOURCE_TRIALS_TAG
from tuner.results.tables import get_labeled_config
from tuner.storage.directories import REEVALUATION_PREFIX
from tuner.storage.fingerprints import hash_text


class ConfigListSearcher(searchers.Searcher):
    """Suggests the given configs in order."""

    def __init__(self, configs: list[dict[str, Any]]) -> None:
        super().__init__()
        self.configs = configs
        self._remaining = iter(configs)

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        """Return the next config."""
        return next(self._remaining, self.FINISHED)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing, since results do not affect the list."""


def plan_reevaluation(
    state: ExperimentState,
    tune_config: TuneConfig,
    run_config: RunConfig,
    *,
    num_configs: int,
    num_seeds: int,
    seed_key: str | None,
) -> tuple[TuneConfig, RunConfig]:
    """Return the options of a resumable experiment, stored inside `state`'s, without early stopping."""
    for name, count, minimum in (("num_configs", num_configs, 1), ("num_seeds", num_seeds, 2)):
        if not isinstance(count, int) or count < minimum:
            raise ValueError(f"{name} must be a whole number, {minimum} or more, got {count!r}.")
    objective = resolve_objective(state.fit)
    candidates: dict[str, list[Trial]] = {}
    for repeats in rank_configs(state.trials, objective):
        settings = get_labeled_config(repeats[0]).items()
        candidates.setdefault(
            repr([s for s in settings if s[0] not in (seed_key, searchers.TRIAL_INDEX)]), repeats
        )
        if len(candidates) == num_configs:
            break
    if not candidates:
        raise RuntimeError(f"No trial of {state.path} has a score for {objective.metric!r} to reevaluate.")

    # Ordered by seed, so that a larger num_seeds only appends trials.
    configs = []
    for seed_index in range(num_seeds):
        for repeats in candidates.values():
            config = dict(repeats[seed_index % len(repeats)].config)  # A Repeater's folds are used in turn.
            if seed_key in config:
                config[seed_key] = derive_seed(state.created.uid, "reevaluation", seed_index)
            configs.append(config)
    trial_ids = [repeats[0].trial_id for repeats in candidates.values()]
    return (
        dataclasses.replace(
            tune_config,
            metric=objective.metric,
            mode=objective.mode,
            search_alg=ConfigListSearcher(configs),
            scheduler=None,
            num_samples=len(configs),
            time_budget_s=None,
            constraint=None,
            seed=derive_seed(state.created.uid, "reevaluation"),
        ),
        dataclasses.replace(
            run_config,
            name=f"{REEVALUATION_PREFIX}{hash_text(repr((trial_ids, seed_key)))[:8]}",
            storage_path=state.path,
            resume=True,
            stop=_create_stop_condition(state, tune_config, run_config),
            tags={**(run_config.tags or {}), SOURCE_TRIALS_TAG: trial_ids},
            checkpoint_config=dataclasses.replace(
                run_config.checkpoint_config or CheckpointConfig(), num_trials_to_keep=None
            ),
        ),
    )


def _create_stop_condition(state: ExperimentState, tune_config: TuneConfig, run_config: RunConfig) -> Any:
    """Return `stop=` with the limit on a trial's length that the scheduler or the time budget imposed."""
    scheduler = tune_config.scheduler
    limits = {}
    for policy in (
        create_scheduler(scheduler) if isinstance(scheduler, str) else scheduler,
        tune_config.search_alg,
    ):
        if (max_t := getattr(policy, "max_t", None)) and getattr(policy, "stop_last_trials", True):
            limits[getattr(policy, "time_attr", "training_iteration")] = max_t
    if not limits and not any(trial.stop_reason in ("completed", "stop_condition") for trial in state.trials):
        limits["training_iteration"] = max(len(trial.history) for trial in state.trials)
    stop = run_config.stop
    if stop is None or isinstance(stop, Mapping):
        return {
            name: min(limit, limits.get(name, limit)) for name, limit in {**limits, **(stop or {})}.items()
        }
    # As a plain function it has no stop_all, which would end the reevaluation with trials left to run.
    return lambda trial_id, result: (
        any(to_score(result.get(name)) >= limit for name, limit in limits.items()) or stop(trial_id, result)
    )
