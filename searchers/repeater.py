"""Runs each config several times, and passes the mean score to the inner searcher."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from searchers.ranking import compute_mean, get_score
from searchers.searcher import (
    DEFAULT_METRIC,
    Config,
    Names,
    Result,
    Searcher,
    get_sample_limit,
    validate_integer,
)
from searchers.wrapper import SearcherWrapper

TRIAL_INDEX = "__trial_index__"


@dataclass
class _Group:
    """The repeats of one config, which the inner searcher knows as the trial `inner_trial_id`."""

    number: int
    inner_trial_id: str
    config: Config
    started_count: int = 0
    ended_count: int = 0
    running_trial_ids: set[str] = field(default_factory=set)
    results: list[Result] = field(default_factory=list)


class Repeater(SearcherWrapper):
    """Runs each config `repeat` times, with `config["__trial_index__"]` counting from 0 if `set_index`.

    Repeats count as samples. On a grid, every point gets all its repeats.
    """

    def __init__(self, searcher: Searcher, repeat: int = 1, set_index: bool = True) -> None:
        self.repeat, self.set_index = validate_integer(repeat, "repeat", 1), set_index
        super().__init__(searcher)

    def _reset_state(self) -> None:
        super()._reset_state()
        self.uses_intermediate_results = False
        self.concurrency_limit = self.concurrency_limit and self.concurrency_limit * self.repeat
        self._groups_by_trial: dict[str, _Group] = {}
        # The groups with repeats left to start, by number. There are several only in an extended search.
        self._open_groups: OrderedDict[int, _Group] = OrderedDict()
        self._next_group_number = self._reused_group_count = 0

    def set_search_properties(self, metric: Names, mode: Names, config: Config, **spec: Any) -> bool:
        """Start a search of the space `config`."""
        sample_limit = get_sample_limit(spec)
        if sample_limit is not None:
            spec["num_samples"] = -(-sample_limit // self.repeat)
        super().set_search_properties(metric, mode, config, **spec)
        if self.total is not None:
            self.total = sample_limit if self.total == spec.get("num_samples") else self.total * self.repeat
        return True

    def suggest(self, trial_id: str) -> Config | str | None:
        """Return the next repeat of a config, or the first one of the inner searcher's next suggestion."""
        if (group := next(iter(self._open_groups.values()), None)) is None:
            config = self._inner.suggest(trial_id)
            if not isinstance(config, dict):
                return config
            group = self._create_group(trial_id, config, self._next_group_number)
        index = self._add_to_group(group, trial_id)
        return {**group.config, TRIAL_INDEX: index} if self.set_index else dict(group.config)

    def get_replay_data(self, trial_id: str) -> Any:
        is_first_repeat = self._groups_by_trial[trial_id].inner_trial_id == trial_id
        return self._inner.get_replay_data(trial_id) if is_first_repeat else None

    def get_group(self, trial_id: str) -> int:
        return self._groups_by_trial[trial_id].number

    def replay(self, trial_id: str, config: Config, replay_data: Any) -> None:
        if (group := next(iter(self._open_groups.values()), None)) is None:
            group = self._create_group(trial_id, config, self._next_group_number)
            self._inner.replay(trial_id, group.config, replay_data)
        self._add_to_group(group, trial_id)

    def contains_config(self, config: Config) -> bool:
        return config.get(TRIAL_INDEX, 0) < self.repeat and self._inner.contains_config(_remove_index(config))

    def reuse_trial(self, trial_id: str, config: Config, group: int | None) -> None:
        number = self._next_group_number if group is None else group
        if number not in self._open_groups:
            self._create_group(trial_id, config, number)
            self._inner.reuse_trial(trial_id, _remove_index(config), None)
            self._reused_group_count += 1
            if self.total is not None and self._inner.total is not None:
                # Every reused config gets all its repeats, even if that exceeds `num_samples`.
                group_count = self._inner.total if not self.is_adaptive else self._reused_group_count
                self.total = max(self.total, group_count * self.repeat)
        self._add_to_group(self._open_groups[number], trial_id)

    def skip_group(self, group: int) -> None:
        self._next_group_number = max(self._next_group_number, group + 1)

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        """Ignore the report: that of one repeat says little about the mean."""

    def on_trial_complete(self, trial_id: str, result: Result | None = None, error: bool = False) -> None:
        if (group := self._groups_by_trial.get(trial_id)) is None:
            return
        self.on_pause(trial_id)
        del self._groups_by_trial[trial_id]
        group.ended_count += 1
        if result and not error:
            group.results.append(result)
        if group.ended_count == self.repeat:
            mean_result = self._compute_mean_result(group)
            self._inner.on_trial_complete(group.inner_trial_id, mean_result, error=not group.results)

    def on_pause(self, trial_id: str) -> None:
        group = self._groups_by_trial[trial_id]
        group.running_trial_ids.discard(trial_id)
        if not group.running_trial_ids:
            self._inner.on_pause(group.inner_trial_id)

    def on_unpause(self, trial_id: str) -> None:
        group = self._groups_by_trial[trial_id]
        group.running_trial_ids.add(trial_id)
        self._inner.on_unpause(group.inner_trial_id)

    def get_description(self) -> dict[str, str]:
        return {**super().get_description(), "(repeats)": str(self.repeat)}

    def get_varied_keys(self) -> list[str]:
        return [*super().get_varied_keys(), *([TRIAL_INDEX] if self.set_index else [])]

    def get_varied_values(self, config: Config) -> dict[str, Any]:
        values = super().get_varied_values(config)
        return {**values, TRIAL_INDEX: config[TRIAL_INDEX]} if self.set_index else values

    def _create_group(self, trial_id: str, config: Config, number: int) -> _Group:
        self.skip_group(number)
        self._open_groups[number] = _Group(number, trial_id, _remove_index(config))
        return self._open_groups[number]

    def _add_to_group(self, group: _Group, trial_id: str) -> int:
        """Return the trial's index in `group`."""
        self._groups_by_trial[trial_id] = group
        self.on_unpause(trial_id)
        group.started_count += 1
        if group.started_count == self.repeat:
            del self._open_groups[group.number]
        return group.started_count - 1

    def _compute_mean_result(self, group: _Group) -> Result | None:
        if not group.results:
            return None
        metrics = self.metric or DEFAULT_METRIC
        means = {
            metric: compute_mean([get_score(result, metric) for result in group.results])
            for metric in ([metrics] if isinstance(metrics, str) else metrics)
        }
        return {**group.results[-1], **means}


def _remove_index(config: Config) -> Config:
    return {key: value for key, value in config.items() if key != TRIAL_INDEX}
