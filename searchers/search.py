"""The interface between a fit and its searcher."""

import copy
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from searchers.basic_variant import BasicVariantGenerator
from searchers.curve import CurveSearch
from searchers.custom import SearcherAdapter, adapt_searcher
from searchers.optuna import OptunaSearch
from searchers.policy import Policy
from searchers.searcher import (
    DEFAULT_METRIC,
    FINISHED,
    BuiltInSearcher,
    Config,
    Constraint,
    Names,
    Result,
    Searcher,
    get_sample_limit,
    parse_objectives,
    satisfies_constraint,
    validate_integer,
)
from searchers.spaces.description import describe
from searchers.spaces.randomness import derive_seed
from searchers.spaces.space import SearchSpace

_SEARCHERS_BY_NAME: dict[str, Callable[..., Searcher | Policy]] = {
    "random": BasicVariantGenerator,
    "variant_generator": BasicVariantGenerator,
    "optuna": OptunaSearch,
    "curve": CurveSearch,
}


class Suggestion(NamedTuple):
    """The config of a new trial."""

    config: Config
    varied: dict[str, Any]  # The searched values, by flat key.
    memo: Any  # JSON data for `Search.replay`.
    group: int | None  # Shared by the repeats of one config.


def create_searcher(search_alg: str, **options: Any) -> Searcher | Policy:
    """Return the searcher named `search_alg`, constructed with `options`."""
    if search_alg.lower() not in _SEARCHERS_BY_NAME:
        raise ValueError(
            f"There is no searcher {search_alg!r}. Use one of {list(_SEARCHERS_BY_NAME)}: "
            "OptunaSearch(sampler=...) covers TPE, Gaussian processes, CMA-ES, QMC and NSGA-II."
        )
    return _SEARCHERS_BY_NAME[search_alg.lower()](**options)


class Search:
    """The search of one fit.

    If `search_alg` is a `Policy`, `policy` is this fit's copy of it and replaces `suggest`, `replay` and the
    `on_*` methods.
    """

    def __init__(
        self,
        param_space: Any = None,
        search_alg: Searcher | Policy | str | None = None,
        metric: Names = None,
        mode: Names = None,
        num_samples: int = 1,
        seed: int | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self._space = SearchSpace(param_space)
        if constraint is not None and not callable(constraint):
            raise TypeError(f"constraint must be a function from a config to a bool, got {constraint!r}.")
        if search_alg is None or isinstance(search_alg, str):
            search_alg = create_searcher(search_alg or "random")
        self.policy = copy.copy(search_alg) if isinstance(search_alg, Policy) else None
        self._searcher = searcher = (
            _PolicyProperties(search_alg, self._space)
            if isinstance(search_alg, Policy)
            else adapt_searcher(search_alg).copy_for_fit()
        )
        searcher.set_search_properties(
            metric or (DEFAULT_METRIC if mode and not searcher.metric else None),
            mode,
            self._space.definition,
            num_samples=validate_integer(num_samples, "num_samples (-1 for no limit)", -1),
            seed=None if seed is None else derive_seed(seed),
            constraint=constraint,
        )
        self.objectives = parse_objectives(searcher.metric or metric, searcher.mode or mode)
        self.metric, self.mode = self._get_ranking_objective(metric or searcher.metric, mode)
        self.max_concurrent = searcher.concurrency_limit
        self.is_adaptive = searcher.is_adaptive
        self.uses_intermediate_results = searcher.uses_intermediate_results
        # If not, `on_complete`, `on_pause` and `on_unpause` do nothing, and need not be called.
        self.tracks_trials = type(searcher) is not BasicVariantGenerator or bool(self.max_concurrent)
        self._live_trial_ids: set[str] = set()
        self._trial_count = 0
        self._is_finished = False

    @property
    def total(self) -> int | None:
        """The maximum number of trials, reused ones included; None if it is unlimited or unknown."""
        return self._searcher.total

    @property
    def description(self) -> dict[str, str]:
        """The settings that a restore compares, as text by key."""
        return self._searcher.get_description()

    @property
    def varied_keys(self) -> list[str]:
        """The flat keys of the searched parameters that are known so far."""
        return self._searcher.get_varied_keys()

    @property
    def has_saved_state(self) -> bool:
        """Whether this is a user's searcher that defines `save` and `restore`."""
        searcher = self._searcher.get_innermost()
        return isinstance(searcher, SearcherAdapter) and searcher.has_saved_state

    def set_experiment_id(self, experiment_id: str) -> None:
        """Set an id that is unique to the experiment and the same after a restore. Call it before any trial."""
        self._searcher.set_experiment_id(experiment_id)

    def get_labels(self, config: Config) -> dict[str, str]:
        """Return the `labels=` of the values in `config`, by flat key."""
        return self._space.get_labels(config)

    def suggest(self, trial_id: str) -> Suggestion | Literal["FINISHED"] | None:
        """Return the next trial, None to be called again after a trial has ended, or `FINISHED`."""
        searcher = self._searcher
        if self._is_finished or (searcher.total is not None and self._trial_count >= searcher.total):
            return FINISHED
        config = searcher.suggest(trial_id)
        if config is None:
            return None
        if isinstance(config, str):
            self._is_finished = True
            return FINISHED
        self._add_live_trial(trial_id)
        varied_values, replay_data = searcher.get_varied_values(config), searcher.get_replay_data(trial_id)
        return Suggestion(config, varied_values, replay_data, searcher.get_group(trial_id))

    def replay(self, trial_id: str, config: Config, memo: Any) -> None:
        """Replace `suggest` for a trial that an earlier fit of the same search space suggested."""
        self._searcher.replay(trial_id, config, memo)
        self._add_live_trial(trial_id)

    def contains_config(self, config: Config) -> bool:
        """Return whether `config` is in the search space and satisfies the constraint."""
        return self._searcher.contains_config(config)

    def reuse_trial(self, trial_id: str, config: Config, group: int | None = None) -> None:
        """Replace `suggest` for a trial of an earlier search space whose config this one contains.

        The trial counts as a sample, and its grid point is not suggested again. Reuse all trials before
        the first `replay` or `suggest`, and pass on their results as usual.
        """
        self._searcher.reuse_trial(trial_id, config, group)
        self._add_live_trial(trial_id)

    def exclude_trial(self, group: int | None) -> None:
        """Receive the `group` of a stored trial whose config this search space does not contain."""
        if group is not None:
            self._searcher.skip_group(group)

    def on_result(self, trial_id: str, result: Result) -> None:
        """Pass on one report."""
        if self.uses_intermediate_results and trial_id in self._live_trial_ids:
            self._searcher.on_trial_result(trial_id, result)

    def on_complete(self, trial_id: str, result: Result | None = None, error: bool = False) -> None:
        """Pass on the end of a trial, once."""
        if trial_id in self._live_trial_ids:
            self._live_trial_ids.remove(trial_id)
            self._searcher.on_trial_complete(trial_id, result, error)

    def on_pause(self, trial_id: str) -> None:
        """Pass on that a trial was paused."""
        if trial_id in self._live_trial_ids:
            self._searcher.on_pause(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        """Pass on that a paused trial was resumed."""
        if trial_id in self._live_trial_ids:
            self._searcher.on_unpause(trial_id)

    def save(self, path: str) -> Any:
        """Save a searcher with `has_saved_state`, and return the JSON data that `restore` needs."""
        self._get_adapter().save(path)
        return self._get_adapter().get_replay_position()

    def restore(self, path: str, replay_position: Any) -> None:
        """Restore the searcher before the replay, of which it then receives only the newer events."""
        self._get_adapter().restore(path)
        self._get_adapter().set_replay_position(replay_position)

    def _add_live_trial(self, trial_id: str) -> None:
        self._trial_count += 1
        if self.tracks_trials:
            self._live_trial_ids.add(trial_id)

    def _get_adapter(self) -> SearcherAdapter:
        searcher = self._searcher.get_innermost()
        assert isinstance(searcher, SearcherAdapter)
        return searcher

    def _get_ranking_objective(self, metric: Any, mode: Any) -> tuple[str | None, str | None]:
        if isinstance(metric, list | tuple):
            metric, mode = metric[0], mode if mode is None or isinstance(mode, str) else mode[0]
        if not self.objectives:
            return metric, mode
        modes = dict(self.objectives)
        metric = metric or self.objectives[0][0]
        if metric in modes and mode in (None, modes[metric]):
            return metric, modes[metric]
        if metric not in modes and len(modes) > 1:
            return metric, mode  # A scheduler may use a metric that is none of the objectives.
        raise ValueError(
            f"TuneConfig has metric={metric!r} and mode={mode!r}, but the searcher has {modes}. "
            "Set them in only one of the two."
        )


class _PolicyProperties(BuiltInSearcher):
    """Answers the queries of `Search` for a `Policy`, which the fit calls directly."""

    def __init__(self, policy: Policy, space: SearchSpace) -> None:
        super().__init__(policy.metric, policy.mode)
        self._name, self._space = type(policy).__name__, space

    def set_search_properties(self, metric: Names, mode: Names, config: Config, **spec: Any) -> bool:
        self.total, self._constraint = get_sample_limit(spec), spec.get("constraint")
        return True

    def get_description(self) -> dict[str, str]:
        return {"(searcher)": self._name, **describe(self._space.definition)}

    def get_varied_keys(self) -> list[str]:
        return self._space.get_varied_keys()

    def contains_config(self, config: Config) -> bool:
        return self._space.contains_variables(config) and satisfies_constraint(config, self._constraint)

    def reuse_trial(self, trial_id: str, config: Config, group: int | None) -> None:
        pass
