"""The base of the searchers that wrap another one."""

from typing import Any

from searchers.custom import adapt_searcher
from searchers.policy import Policy
from searchers.searcher import BuiltInSearcher, Config, Names, Result, Searcher


class SearcherWrapper(BuiltInSearcher):
    """Delegates to `searcher` whatever a subclass does not override."""

    def __init__(self, searcher: Searcher) -> None:
        if isinstance(searcher, Policy):
            raise TypeError(
                f"{type(self).__name__} can't wrap {type(searcher).__name__}, which also stops and resumes trials. "
                "Limit concurrency with TuneConfig(max_concurrent_trials=...), and repeat the best configs "
                "with Tuner.reevaluate_best_configs()."
            )
        self.searcher = searcher
        # `_inner` is the copy of `_prototype` for the current fit.
        self._inner = self._prototype = adapt_searcher(searcher)
        self._reset_state()

    def set_search_properties(self, metric: Names, mode: Names, config: Config, **spec: Any) -> bool:
        """Start a search of the space `config`."""
        self._inner = self._prototype.copy_for_fit()
        self._inner.set_search_properties(metric, mode, config, **spec)
        self._reset_state()
        return True

    def get_innermost(self) -> BuiltInSearcher:
        return self._inner.get_innermost()

    def get_description(self) -> dict[str, str]:
        return self._inner.get_description()

    def get_varied_keys(self) -> list[str]:
        return self._inner.get_varied_keys()

    def get_varied_values(self, config: Config) -> dict[str, Any]:
        return self._inner.get_varied_values(config)

    def contains_config(self, config: Config) -> bool:
        return self._inner.contains_config(config)

    def skip_group(self, group: int) -> None:
        self._inner.skip_group(group)

    def set_experiment_id(self, experiment_id: str) -> None:
        self._inner.set_experiment_id(experiment_id)

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        self._inner.on_trial_result(trial_id, result)

    def add_evaluated_point(self, parameters: Config, value: float) -> None:
        self.searcher.add_evaluated_point(parameters, value)

    def save(self, checkpoint_path: str) -> None:
        self._inner.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        self._inner.restore(checkpoint_path)

    def _reset_state(self) -> None:
        """Discard the state of an earlier fit, and copy the inner searcher's properties."""
        inner = self._inner
        self._metric, self._mode, self.total = inner.metric, inner.mode, inner.total
        self.is_adaptive, self.uses_intermediate_results = inner.is_adaptive, inner.uses_intermediate_results
        self.concurrency_limit = inner.concurrency_limit
