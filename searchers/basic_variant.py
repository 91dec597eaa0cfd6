"""Grid and random search.

A config is a function of the seed, the sample index and the grid position. So nothing is listed in advance,
the order in which trials end has no effect, and a restore only needs those three values.
"""

import json
from collections import Counter
from collections.abc import Iterable
from random import Random
from typing import Any

from searchers.searcher import (
    FINISHED,
    BuiltInSearcher,
    Config,
    Constraint,
    Names,
    Result,
    get_sample_limit,
    satisfies_constraint,
    validate_integer,
)
from searchers.spaces.description import describe, format_value
from searchers.spaces.grid_cursor import GridCursor
from searchers.spaces.matching import find_assignment
from searchers.spaces.merging import merge_point, normalize_points
from searchers.spaces.randomness import derive_seed
from searchers.spaces.resolution import EmptyGridError, Resolution, Selector
from searchers.spaces.space import SearchSpace
from searchers.spaces.tree import (
    ChoiceVariable,
    FunctionVariable,
    Node,
    Variable,
    parse_space,
)

# How often a config that the constraint rejects is drawn again: in a space without a grid, at one grid point,
# and at one grid point if the constraint read only `sample_from` values, which are usually deterministic.
_MAX_DRAWS, _MAX_DRAWS_PER_GRID_POINT, _MAX_CALLS_PER_GRID_POINT = 100_000, 1_000, 20
# Consecutive attempts without a config, over all grid points, after which the search raises.
_MAX_ATTEMPTS = 1_000_000

# Identifies a grid point, independently of the order in which its axes are visited.
type _GridKey = frozenset[tuple[Any, ...]]


class BasicVariantGenerator(BuiltInSearcher):
    """Suggests every grid point `num_samples` times, with the other parameters drawn anew for each trial.

    `points_to_evaluate` run first and count as samples. With `constant_grid_search`, the trials of one pass
    over the grid share their draws.
    """

    is_adaptive = False

    def __init__(
        self,
        points_to_evaluate: list[Config] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        self.points_to_evaluate = normalize_points(points_to_evaluate)
        self.max_concurrent = validate_integer(max_concurrent, "max_concurrent", 0)
        self.constant_grid_search = constant_grid_search
        self.random_state = None if random_state is None else derive_seed(random_state)
        self.concurrency_limit = self.max_concurrent or None
        self._restored_state: list[Any] | None = None
        # One tree for each of `points_to_evaluate`, and then that of the search space.
        self._trees: list[Node] = []

    def set_search_properties(self, metric: Names, mode: Names, config: Config, **spec: Any) -> bool:
        """Start a search of the space `config`."""
        self._metric, self._mode, self._space = metric, mode, SearchSpace(config)
        point_trees = [parse_space(merge_point(config, point)) for point in self.points_to_evaluate]
        self._trees = [*point_trees, self._space.tree]
        self._constraint: Constraint | None = spec.get("constraint")
        self._seed = derive_seed(spec.get("seed") if self.random_state is None else self.random_state)
        self._rng = Random(0)
        self._sample_index = 0
        self._position: list[int] = []
        if self._restored_state:
            self._seed, self._sample_index, self._position = self._restored_state
        self._has_suggested = bool(self._restored_state)
        self._live_trial_ids: set[str] = set()
        # In an extended search: by tree index and grid point, the trials that the enumeration has yet to skip.
        self._skip_counts: Counter[tuple[int, _GridKey]] = Counter()
        self._reused_count = 0
        sample_limit = get_sample_limit(spec)
        self._sample_limit = None if sample_limit is None else max(sample_limit, len(point_trees))
        self.total = self._count_trials()
        return True

    def suggest(self, trial_id: str) -> Config | str | None:
        """Return the next config, None while `max_concurrent` trials are live, or `FINISHED`."""
        if not self._trees:
            raise RuntimeError("This searcher has no search space. Pass it to TuneConfig(search_alg=...).")
        if self.max_concurrent and len(self._live_trial_ids) >= self.max_concurrent:
            return None
        self._attempt_count = 0
        while self._sample_limit is None or self._sample_index < self._sample_limit:
            config, next_position = self._visit_position()
            self._sample_index += next_position is None
            self._position = next_position or []
            if config is not None:
                self._add_live_trial(trial_id)
                return config
            if self._attempt_count >= _MAX_ATTEMPTS:
                raise ValueError(
                    f"No config was found in {_MAX_ATTEMPTS:,} consecutive attempts. Relax the constraint, "
                    "or list only the valid values with grid_search(lambda config: [...])."
                )
        if self._sample_index and not self._has_suggested:
            raise ValueError("There is no config to run: the constraint or an empty grid excludes all.")
        return FINISHED

    def get_replay_data(self, trial_id: str = "") -> list[Any]:
        """Return the seed, and the sample index and grid position of the next config."""
        return [self._seed, self._sample_index, self._position]

    def replay(self, trial_id: str, config: Config, replay_data: list[Any]) -> None:
        """Continue after this trial."""
        if self._reused_count:
            # `_skip_counts` is consumed from the first position on, so an extended search restarts there.
            self._seed = replay_data[0]
            self._skip_config(config)
        else:
            self._seed, self._sample_index, self._position = replay_data
        self._add_live_trial(trial_id)

    def contains_config(self, config: Config) -> bool:
        """Return whether the search space or one of `points_to_evaluate` can produce `config`."""
        is_member = any(find_assignment(tree, config) is not None for tree in reversed(self._trees))
        return is_member and satisfies_constraint(config, self._constraint)

    def reuse_trial(self, trial_id: str, config: Config, group: int | None) -> None:
        """Count this trial as one sample of its grid point."""
        self._reused_count += 1
        self._skip_config(config)
        self._add_live_trial(trial_id)

    def on_trial_complete(self, trial_id: str, result: Result | None = None, error: bool = False) -> None:
        """Stop counting the trial against `max_concurrent`."""
        self._live_trial_ids.discard(trial_id)

    def on_pause(self, trial_id: str) -> None:
        """Stop counting the trial against `max_concurrent`."""
        self._live_trial_ids.discard(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        """Count the trial against `max_concurrent` again."""
        self._live_trial_ids.add(trial_id)

    def save(self, checkpoint_path: str) -> None:
        """Write the seed and the position of the next config."""
        with open(checkpoint_path, "w") as file:
            json.dump(self.get_replay_data(), file)

    def restore(self, checkpoint_path: str) -> None:
        """Continue from the position that `save` wrote."""
        with open(checkpoint_path) as file:
            self._restored_state = state = json.load(file)
        self._seed, self._sample_index, self._position = state

    def get_description(self) -> dict[str, str]:
        """Return the settings that a restore compares."""
        description = {"(searcher)": "BasicVariantGenerator", **describe(self._space.definition)}
        if self.points_to_evaluate:
            description["(points_to_evaluate)"] = format_value(self.points_to_evaluate)
        return description

    def get_varied_keys(self) -> list[str]:
        """Return the flat keys of the outermost variables."""
        return self._space.get_varied_keys()

    def get_varied_values(self, config: Config) -> dict[str, Any]:
        """Return the searched values of `config`, by flat key."""
        return self._space.get_varied_values(config)

    def _add_live_trial(self, trial_id: str) -> None:
        self._has_suggested = True
        if self.max_concurrent:
            self._live_trial_ids.add(trial_id)

    def _count_trials(self) -> int | None:
        sizes = [tree.grid_size for tree in self._trees]
        has_constrained_grid = self._constraint and self._trees[-1].has_grid
        if self._sample_limit is None or self._restored_state or has_constrained_grid or None in sizes:
            return None
        *point_sizes, grid_size = (size or 0 for size in sizes)
        return sum(point_sizes) + grid_size * (self._sample_limit - len(point_sizes))

    def _skip_config(self, config: Config) -> None:
        """Make the enumeration skip one visit of the grid point of `config`."""
        point_count = len(self._trees) - 1
        for tree_index, tree in enumerate(self._trees):
            if (assignment := find_assignment(tree, config)) is None:
                continue
            key = tree_index, _get_grid_key(item for item in assignment.items() if item[0].is_grid)
            if tree_index < point_count and self._skip_counts[key]:
                continue
            self._skip_counts[key] += 1
            if tree_index < point_count or self._sample_limit is None:
                return
            if self._skip_counts[key] <= self._sample_limit - point_count:
                return
            break
        if self.total is not None:
            self.total += 1  # The trial replaces none of those that `total` counted.

    def _visit_position(self) -> tuple[Config | None, list[int] | None]:
        """Return the config at the current position, or None if there is none to run, and the next position."""
        tree_index = min(self._sample_index, len(self._trees) - 1)
        tree = self._trees[tree_index]
        # An extension draws new values, because sample indices that trials have used may be visited again.
        seed = f"{self._seed}+{self._reused_count}" if self._reused_count else self._seed
        attempt = 0
        while True:
            selector = _GridSelector(
                self._rng, f"{seed} {self._sample_index}", self._position, self.constant_grid_search
            )
            resolution = Resolution(tree, selector)
            try:
                resolution.select_grids(tree)
            except EmptyGridError:
                self._attempt_count += 1
                return None, selector.cursor.get_next_position()
            next_position = selector.cursor.get_next_position()
            if self._reused_count:
                key = tree_index, _get_grid_key(selector.grid_selections)
                if self._skip_counts[key] > 0:
                    self._skip_counts[key] -= 1
                    return None, next_position
            self._attempt_count += 1
            selector.begin_attempt(attempt)
            # A view draws only the variables that the constraint reads. If it reads none, a retry is futile.
            if self._constraint is None or self._constraint(resolution.get_view(tree)):
                return resolution.get_value(tree), next_position
            attempt += 1
            if not tree.has_grid and attempt >= _MAX_DRAWS:
                raise ValueError(
                    f"The constraint rejected {_MAX_DRAWS:,} consecutive random configs. Relax it."
                )
            max_attempts = _MAX_DRAWS_PER_GRID_POINT if selector.has_drawn else _MAX_CALLS_PER_GRID_POINT
            if not (selector.has_drawn or selector.has_called) or (tree.has_grid and attempt >= max_attempts):
                return None, next_position


def _get_grid_key(selections: Iterable[tuple[Any, int]]) -> _GridKey:
    # A value that is listed twice gets its first index, as in `find_assignment`.
    return frozenset(
        (variable.path, variable.scope, variable.find_identical_index(variable.options[index]))
        for variable, index in selections
    )


class _GridSelector(Selector):
    """Seeds each draw with the grid indices that were selected before it.

    A variable that a grid depends on is drawn before that grid, so it is the same for all of the grid's values.
    """

    def __init__(self, rng: Random, seed_prefix: str, position: list[int], shares_draws: bool) -> None:
        super().__init__(rng)
        self.cursor = GridCursor(position)
        self.grid_selections: list[tuple[ChoiceVariable, int]] = []
        self._seed_prefix, self._shares_draws = seed_prefix, shares_draws
        self._is_seeded = self.has_drawn = self.has_called = False

    def begin_attempt(self, attempt: int) -> None:
        self._seed_prefix += f" {attempt}"
        self._is_seeded = self.has_drawn = self.has_called = False

    def get_rng(self, variable: Variable) -> Random:
        if self._shares_draws:
            self._rng.seed(f"{self._seed_prefix} {variable.path}")
        elif not self._is_seeded:
            self._rng.seed(f"{self._seed_prefix} {self.cursor.indices}")
            self._is_seeded = True
        if isinstance(variable, FunctionVariable):
            self.has_called = True
        else:
            self.has_drawn = True
        return self._rng

    def select_grid_option(self, variable: ChoiceVariable) -> int:
        self._is_seeded = False
        index = self.cursor.select_index(len(variable.options))
        self.grid_selections.append((variable, index))
        return index
