"""One search with Optuna. A proposal that is a duplicate or violates the constraint is replaced by a neighbour."""

from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import Any

from optuna.trial import FrozenTrial

from searchers.optuna.probe import ProbeTrial
from searchers.optuna.space import OptunaSpace, Params, Point
from searchers.optuna.study import StudyAdapter
from searchers.searcher import Config, Constraint, satisfies_constraint
from searchers.spaces.grid_cursor import GridCursor

_NEIGHBOUR_COUNT = 100
_MAX_ATTEMPTS = 100_000


class Session:
    """The state of one fit's `OptunaSearch`."""

    def __init__(
        self,
        space: OptunaSpace,
        study: StudyAdapter,
        points_to_evaluate: list[Config],
        constraint: Constraint | None,
        seed: int,
    ) -> None:
        self.space, self.study = space, study
        self._initial_params = [space.convert_point(point) for point in points_to_evaluate]
        self._initial_params_index = 0
        self._constraint, self._seed = constraint, seed
        self._tried_keys: set[frozenset[tuple[str, Any]]] = set()
        self._has_read_study = self._has_reused_trials = False
        self._latest_params: Params = {}
        # Every point before this position is tried or rejected; None once that holds for all points.
        self._position: list[int] | None = []

    def suggest(self, trial_id: str) -> Config | None:
        """Return a new config that satisfies the constraint, or None if there is none left."""
        if not self._has_read_study:
            self._tried_keys.update(map(_get_key, self.study.get_completed_params()))
            self._has_read_study = True
        while self._initial_params_index < len(self._initial_params):
            params = self._initial_params[self._initial_params_index]
            self._initial_params_index += 1
            if self._has_reused_trials and any(_get_key(params) <= key for key in self._tried_keys):
                continue
            trial, point = self._create_trial(params)
            if satisfies_constraint(point.config, self._constraint):
                return self._accept_trial(trial_id, trial, point)
            self.study.discard_trial(trial, violates_constraint=True)
        trial, point = self._create_trial()
        if self._is_acceptable(point):
            return self._accept_trial(trial_id, trial, point)
        # Asking again might never end, because a sampler that has converged repeats its proposal.
        self.study.discard_trial(trial, violates_constraint=_get_key(point.params) not in self._tried_keys)
        alternative = next(filter(self._is_acceptable, self._iterate_alternatives(point.params)), None)
        if alternative is not None:
            return self._accept_trial(trial_id, *self._create_trial(alternative.params))
        if not self._tried_keys:
            raise ValueError("There is no config to run: the constraint rejects all.")
        return None

    def get_replay_data(self, trial_id: str) -> dict[str, Any]:
        """Return the JSON data that `replay` needs for the trial that was just suggested."""
        replay_data = self.study.get_replay_data(trial_id, self._latest_params)
        if self._position != []:
            replay_data["enumerated"] = self._position
        return {"points": self._initial_params_index, **replay_data}

    def replay(self, trial_id: str, replay_data: dict[str, Any]) -> None:
        """Update the state as if this trial had just been suggested."""
        self._initial_params_index = replay_data["points"]
        self._position = replay_data.get("enumerated", [])
        self._tried_keys.add(_get_key(replay_data["params"]))
        self.study.replay(trial_id, replay_data, self.space.suggest_point)

    def contains_config(self, config: Config) -> bool:
        """Return whether `config` is in the search space and satisfies the constraint."""
        return self.space.find_params(config) is not None and satisfies_constraint(config, self._constraint)

    def reuse_trial(self, trial_id: str, config: Config) -> None:
        """Add a trial that was suggested for an earlier search space."""
        params = self.space.find_params(config)
        assert params is not None
        self._has_reused_trials = True
        self._tried_keys.add(_get_key(params))
        self.study.reuse_trial(trial_id, params, self.space.suggest_point)

    def add_evaluated_point(self, point: Config, value: float | Sequence[float]) -> None:
        """Add a config that was scored elsewhere."""
        params = self.space.convert_point(point)
        if missing := self.space.suggest_point(ProbeTrial(params, Random(0))).params.keys() - params.keys():
            raise ValueError(f"The evaluated point {point} has no value for {sorted(missing)}.")
        self.study.add_evaluated_params(params, self.space.suggest_point, value)

    def add_finished_trials(self, trials: Iterable[FrozenTrial]) -> None:
        """Add the trials of another study."""
        self.study.add_finished_trials(trials)
        self._has_read_study = False

    def _create_trial(self, fixed_params: Params | None = None) -> tuple[Any, Point]:
        trial = self.study.create_trial(fixed_params)
        return trial, self.space.suggest_point(trial)

    def _accept_trial(self, trial_id: str, trial: Any, point: Point) -> Config:
        self.study.start_trial(trial_id, trial)
        self._tried_keys.add(_get_key(point.params))
        self._latest_params = point.params
        return point.config

    def _is_acceptable(self, point: Point) -> bool:
        is_new = _get_key(point.params) not in self._tried_keys
        return is_new and satisfies_constraint(point.config, self._constraint)

    def _iterate_alternatives(self, params: Params) -> Iterator[Point]:
        """Yield points ever further from `params`, and then all points, alternating with random ones."""
        rng = Random(f"{self._seed} {len(self._tried_keys)}")
        for attempt in range(_NEIGHBOUR_COUNT):
            changed_count = 1 + attempt * len(params) // _NEIGHBOUR_COUNT
            kept_names = rng.sample(list(params), max(len(params) - changed_count, 0))
            yield self.space.suggest_point(ProbeTrial({name: params[name] for name in kept_names}, rng))
        for _ in range(_MAX_ATTEMPTS + len(self._tried_keys)):
            if self._position is None:
                return
            cursor = GridCursor(self._position)
            probe = ProbeTrial({}, rng, cursor)
            yield self.space.suggest_point(probe)
            if probe.is_finite:
                self._position = cursor.get_next_position()
            yield self.space.suggest_point(ProbeTrial({}, rng))
        raise ValueError(f"The constraint rejected {_MAX_ATTEMPTS:,} consecutive configs. Relax it.")


def _get_key(params: Params) -> frozenset[tuple[str, Any]]:
    # Floats are rounded, because Optuna's steps give 0.30000000000000004 where a domain gives 0.3.
    return frozenset(
        (name, f"{value:.12g}" if isinstance(value, float) else repr(value)) for name, value in params.items()
    )
