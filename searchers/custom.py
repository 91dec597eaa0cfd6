"""Adapts a user's Ray-style `Searcher` to the interface of the built-in ones."""

import annotationlib
import inspect
from collections.abc import Mapping
from random import Random
from typing import Any

from searchers.ranking import get_score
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
    satisfies_constraint,
)
from searchers.spaces.description import describe, format_value
from searchers.spaces.merging import merge
from searchers.spaces.randomness import derive_seed
from searchers.spaces.resolution import Selector, generate_config
from searchers.spaces.space import SearchSpace
from searchers.spaces.tree import parse_space
from searchers.spaces.values import flatten

_MAX_REJECTIONS = 10_000


def adapt_searcher(searcher: Searcher) -> BuiltInSearcher:
    """Return `searcher` with the interface of the built-in searchers."""
    if not isinstance(searcher, Searcher):
        hint = " Call the class to create one." if isinstance(searcher, type) else ""
        raise TypeError(f"Expected an instance of a Searcher subclass, got {searcher!r}.{hint}")
    return searcher if isinstance(searcher, BuiltInSearcher) else SearcherAdapter(searcher)


class SearcherAdapter(BuiltInSearcher):
    """Completes, constrains and replays the suggestions of a user's `searcher`."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher = searcher
        self._metric, self._mode = searcher.metric, searcher.mode
        self.uses_intermediate_results = self._overrides_method("on_trial_result")
        self.has_saved_state = self._overrides_method("save") and self._overrides_method("restore")
        self._reset_state({}, {})

    def _reset_state(self, space: Config, spec: dict[str, Any]) -> None:
        self._space, self.total = SearchSpace(space), get_sample_limit(spec)
        self._constraint: Constraint | None = spec.get("constraint")
        self._seed = derive_seed(spec.get("seed"))
        self._varied_keys = dict.fromkeys(self._space.get_varied_keys())
        self._live_trial_ids: set[str] = set()
        # Trials whose config the searcher did not suggest. It receives them through `add_evaluated_point`.
        self._external_configs: dict[str, Config] = {}
        self._trial_count = self._restored_trial_count = 0
        self._rejection_count = self._last_rejection_count = 0

    def set_search_properties(self, metric: Names, mode: Names, config: Config, **spec: Any) -> bool:
        self._reset_state(config, spec)
        spec.pop("constraint", None)
        parameters = inspect.signature(
            self.searcher.set_search_properties, annotation_format=annotationlib.Format.FORWARDREF
        ).parameters
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            spec = {name: value for name, value in spec.items() if name in parameters}
        self.searcher.set_search_properties(metric, mode, config, **spec)
        self.searcher._metric = self.searcher._metric or metric
        self.searcher._mode = self.searcher._mode or mode
        self._metric, self._mode = self.searcher.metric, self.searcher.mode
        return True

    def suggest(self, trial_id: str) -> Config | str | None:
        for _ in range(_MAX_REJECTIONS):
            values = self.searcher.suggest(trial_id)
            if values is None or (isinstance(values, str) and values == FINISHED):
                return values
            if not isinstance(values, Mapping):
                raise TypeError(
                    f"{type(self.searcher).__name__}.suggest returned {values!r}. "
                    "It must return a dict, None or Searcher.FINISHED."
                )
            # The variables that `values` omits are drawn at random.
            selector = Selector(Random(f"{self._seed} {self._trial_count} {self._rejection_count}"))
            config: Config = generate_config(
                parse_space(merge(self._space.definition, dict(values))), selector
            )
            if satisfies_constraint(config, self._constraint):
                self._last_rejection_count, self._rejection_count = self._rejection_count, 0
                self._varied_keys.update(dict.fromkeys(flatten(dict(values))))
                self._trial_count += 1
                self._live_trial_ids.add(trial_id)
                return config
            self._rejection_count += 1
            self.searcher.on_trial_complete(trial_id, result=None, error=True)
        raise ValueError(f"The constraint rejected {_MAX_REJECTIONS:,} consecutive suggestions. Relax it.")

    def get_replay_data(self, trial_id: str) -> int:
        return self._last_rejection_count

    def replay(self, trial_id: str, config: Config, replay_data: int) -> None:
        self._trial_count += 1
        if self._trial_count <= self._restored_trial_count:
            return
        # Without `restore`, the searcher's state can only be rebuilt by repeating the same calls.
        for _ in range(replay_data):
            if isinstance(self.searcher.suggest(trial_id), Mapping):
                self.searcher.on_trial_complete(trial_id, result=None, error=True)
        values = self.searcher.suggest(trial_id)
        if isinstance(values, Mapping):
            if format_value(merge(config, dict(values))) == format_value(config):
                self._live_trial_ids.add(trial_id)
                return
            # The searcher would attribute this trial's results to the different config that it just suggested.
            self.searcher.on_trial_complete(trial_id, result=None, error=True)
        self._external_configs[trial_id] = config

    def contains_config(self, config: Config) -> bool:
        # The searcher may set any other key, so only the variables of the search space are compared.
        return self._space.contains_variables(config) and satisfies_constraint(config, self._constraint)

    def reuse_trial(self, trial_id: str, config: Config, group: int | None) -> None:
        self._trial_count += 1
        if self._trial_count > self._restored_trial_count:
            self._external_configs[trial_id] = config

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        if trial_id in self._live_trial_ids:
            self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: Result | None = None, error: bool = False) -> None:
        if trial_id in self._live_trial_ids:
            self._live_trial_ids.remove(trial_id)
            self.searcher.on_trial_complete(trial_id, result=result, error=error)
            return
        config = self._external_configs.pop(trial_id, None)
        has_one_metric = self.metric is None or isinstance(self.metric, str)
        if config and has_one_metric and not error and self._overrides_method("add_evaluated_point"):
            score = get_score(result, self.metric or DEFAULT_METRIC)
            if score is not None:
                self.searcher.add_evaluated_point(config, score)

    def save(self, checkpoint_path: str) -> None:
        self.searcher.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        self.searcher.restore(checkpoint_path)

    def get_replay_position(self) -> list[Any]:
        """Return how many trials a state saved now includes, and the ids of those that have not ended."""
        return [self._trial_count, sorted(self._live_trial_ids)]

    def set_replay_position(self, position: list[Any]) -> None:
        """Exclude from the replay the events that the restored state includes."""
        self._restored_trial_count, self._live_trial_ids = position[0], set(position[1])

    def get_description(self) -> dict[str, str]:
        return {"(searcher)": type(self.searcher).__name__, **describe(self._space.definition)}

    def get_varied_keys(self) -> list[str]:
        return list(self._varied_keys)

    def get_varied_values(self, config: Config) -> dict[str, Any]:
        flat_config = flatten(config)
        return {key: flat_config[key] for key in self._varied_keys if key in flat_config}

    def _overrides_method(self, name: str) -> bool:
        return getattr(type(self.searcher), name) is not getattr(Searcher, name)
