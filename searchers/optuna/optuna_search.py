"""The public class. It imports Optuna only when a search starts."""

import copy
import pickle
import threading
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from searchers.ranking import get_score
from searchers.searcher import (
    DEFAULT_METRIC,
    FINISHED,
    BuiltInSearcher,
    Config,
    Names,
    Result,
    get_sample_limit,
    parse_objectives,
)
from searchers.spaces.merging import normalize_points
from searchers.spaces.randomness import derive_seed
from searchers.spaces.tree import iterate_members, parse_space

if TYPE_CHECKING:
    import optuna

    from searchers.optuna.session import Session

# These samplers import their dependencies only after their random start, which may be hours into a search.
_SAMPLER_DEPENDENCIES = {"GPSampler": ("torch",), "CmaEsSampler": ("cmaes",)}


class OptunaSearch(BuiltInSearcher):
    """Suggests configs with an Optuna sampler, TPE by default, and never the same config twice.

    `space` is optional: a dict, or a define-by-run function of an Optuna trial that may return constants.
    Lists of metrics and modes define several objectives. `storage` is an Optuna storage or its URL, in which
    an existing `study_name` is continued. `evaluated_rewards` are the known scores of `points_to_evaluate`,
    which are then not run.
    """

    def __init__(
        self,
        space: Config | Callable[[Any], Config | None] | None = None,
        metric: Names = None,
        mode: Names = None,
        points_to_evaluate: list[Config] | None = None,
        sampler: optuna.samplers.BaseSampler | None = None,
        study_name: str | None = None,
        storage: optuna.storages.BaseStorage | str | None = None,
        seed: int | None = None,
        evaluated_rewards: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(metric, mode)
        _check_dependencies(sampler)
        if sampler is not None and seed is not None:
            raise ValueError("OptunaSearch can't apply seed= to a given sampler=. Pass seed= to the sampler.")
        # `metric` and `mode` are those of the latest fit, which inherits what is None here.
        self.configured_metric, self.configured_mode = metric, mode
        self.space, self.study_name, self.storage = space, study_name, storage
        self.sampler = None if sampler is None else _copy_sampler(sampler)
        self.seed = None if seed is None else derive_seed(seed)
        self.points_to_evaluate = normalize_points(points_to_evaluate)
        self.evaluated_rewards = [] if evaluated_rewards is None else list(evaluated_rewards)
        if self.evaluated_rewards and len(self.evaluated_rewards) != len(self.points_to_evaluate):
            raise ValueError(
                f"There are {len(self.evaluated_rewards)} evaluated_rewards for {len(self.points_to_evaluate)} "
                "points_to_evaluate. Give one for each."
            )
        self.uses_intermediate_results = storage is not None  # Only a dashboard reads the learning curves.
        self._added_points: list[tuple[Config, Any]] = []
        self._restored_trials: list[optuna.trial.FrozenTrial] = []
        self._restored_spaces: tuple[Config, Any] | None = None
        self._session: Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}  # A copy is for another fit.

    @property
    def study(self) -> optuna.Study:
        """The study of the latest fit, for Optuna's plots and importances."""
        return self._get_session().study.optuna_study

    def set_search_properties(self, metric: Names, mode: Names, config: Config, **spec: Any) -> bool:
        """Start a search of the space `config`, merged with `self.space`."""
        from searchers.optuna.session import Session
        from searchers.optuna.space import OptunaSpace
        from searchers.optuna.study import StudyAdapter

        self._metric = self.configured_metric or metric or DEFAULT_METRIC
        self._mode = self.configured_mode or mode
        if self._mode is None:
            raise ValueError('OptunaSearch requires a mode, as in TuneConfig(metric="loss", mode="min").')
        self._objectives = parse_objectives(self._metric, self._mode)
        self.total = get_sample_limit(spec)
        seed = derive_seed(spec.get("seed") if self.seed is None else self.seed)
        # Each study gets a new sampler, because samplers cache a study's trials.
        sampler = None if self.sampler is None else _copy_sampler(self.sampler)
        study = StudyAdapter(self._objectives, sampler, self.storage, self.study_name, seed)
        self._spaces = config, self.space
        if self._restored_spaces and self.space is None and not parse_space(config).has_variable:
            self._spaces = {**self._restored_spaces[0], **config}, self._restored_spaces[1]
        points_to_run = [] if self.evaluated_rewards else self.points_to_evaluate
        self._session = Session(
            OptunaSpace(*self._spaces), study, points_to_run, spec.get("constraint"), seed
        )
        self._session.add_finished_trials(self._restored_trials)
        evaluated_points = zip(self.points_to_evaluate, self.evaluated_rewards, strict=False)
        for point, value in [*evaluated_points, *self._added_points]:
            self._session.add_evaluated_point(point, value)
        return True

    def suggest(self, trial_id: str) -> Config | str | None:
        """Return a config that has not run yet, or `FINISHED` if a finite search space has none left."""
        config = self._get_session().suggest(trial_id)
        if config is None and self.total is not None:
            warnings.warn("The search ends early: it has tried every config in the space.", stacklevel=1)
        return FINISHED if config is None else config

    def get_replay_data(self, trial_id: str) -> Any:
        return self._get_session().get_replay_data(trial_id)

    def replay(self, trial_id: str, config: Config, replay_data: Any) -> None:
        self._get_session().replay(trial_id, replay_data)

    def contains_config(self, config: Config) -> bool:
        return self._get_session().contains_config(config)

    def reuse_trial(self, trial_id: str, config: Config, group: int | None) -> None:
        self._get_session().reuse_trial(trial_id, config)

    def set_experiment_id(self, experiment_id: str) -> None:
        self._get_session().study.experiment_id = experiment_id

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        """Store the score as an intermediate value in the study."""
        step = result.get("training_iteration")
        self._get_session().study.report_scores(trial_id, self._get_scores(result), step)

    def on_trial_complete(self, trial_id: str, result: Result | None = None, error: bool = False) -> None:
        """Finish the trial in the study. It fails if `error` is set or a score is missing or NaN."""
        self._get_session().study.finish_trial(trial_id, self._get_scores(None if error else result))

    def add_evaluated_point(self, parameters: Config, value: float) -> None:
        """Add a config and its score to the current search and to later ones."""
        if self._session is not None:
            self._session.add_evaluated_point(parameters, value)
        self._added_points = [*self._added_points, (parameters, value)]

    def save(self, checkpoint_path: str) -> None:
        """Write the search space and the finished trials, from which `restore` starts another search."""
        import cloudpickle

        trials = [trial for trial in self.study.trials if trial.state.is_finished()]
        state = {"trials": trials, "spaces": self._spaces, "objective": (self._metric, self._mode)}
        serialized_state = cloudpickle.dumps(state)
        with open(checkpoint_path, "wb") as file:
            file.write(serialized_state)

    def restore(self, checkpoint_path: str) -> None:
        """Load what `save` wrote. The saved search space is used by a fit that has none."""
        with open(checkpoint_path, "rb") as file:
            state = pickle.load(file)
        if isinstance(state, list):  # Earlier releases saved only the trials.
            state = {"trials": state, "spaces": None, "objective": (None, None)}
        self._restored_trials, self._restored_spaces = state["trials"], state["spaces"]
        if self.configured_mode is None:
            self.configured_metric, self.configured_mode = self._metric, self._mode = state["objective"]
        if self._session is not None:
            self._session.add_finished_trials(self._restored_trials)

    def get_description(self) -> dict[str, str]:
        return {"(searcher)": "OptunaSearch", **self._get_session().space.get_description()}

    def get_varied_keys(self) -> list[str]:
        return self._get_session().space.get_varied_keys()

    def get_varied_values(self, config: Config) -> dict[str, Any]:
        return self._get_session().space.get_varied_values(config)

    def _get_scores(self, result: Result | None) -> list[float | None]:
        return [get_score(result, metric) for metric, _ in self._objectives]

    def _get_session(self) -> Session:
        if self._session is None:  # The searcher is used outside a fit.
            self.set_search_properties(None, None, {})
        assert self._session is not None
        return self._session


class _CopyableLock:
    """A lock whose copies, pickled ones included, are new locks."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.acquire, self.release = self._lock.acquire, self._lock.release

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exception_info: object) -> None:
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return _CopyableLock, ()


def _copy_sampler(sampler: optuna.samplers.BaseSampler) -> optuna.samplers.BaseSampler:
    """Return a deep copy that can be pickled. Genetic samplers hold a lock, also inside other samplers."""
    lock_types = (threading.Lock, type(threading.RLock()))
    locks = [member for member in iterate_members(sampler) if isinstance(member, lock_types)]
    return copy.deepcopy(sampler, {id(lock): _CopyableLock() for lock in locks})


def _check_dependencies(sampler: Any) -> None:
    if find_spec("optuna") is None:
        raise ImportError('OptunaSearch requires Optuna: pip install "nestune[optuna]".')
    if sampler is None:
        return
    import optuna

    if not isinstance(sampler, optuna.samplers.BaseSampler):
        raise TypeError(
            f"sampler must be an Optuna sampler, such as optuna.samplers.GPSampler(), got {sampler!r}."
        )
    for member in (sampler, *iterate_members(sampler)):
        name = type(member).__name__
        if missing := [package for package in _SAMPLER_DEPENDENCIES.get(name, ()) if not find_spec(package)]:
            raise ImportError(
                f"{name} requires packages that are not installed: pip install {' '.join(missing)}."
            )
