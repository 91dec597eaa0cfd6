"""Mirrors a fit's trials in an Optuna study, across restores."""

import contextlib
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from random import Random
from typing import Any

import optuna
from optuna.trial import FixedTrial, FrozenTrial, TrialState, create_trial

from searchers.optuna.sampler_state import SamplerState

type Params = dict[str, Any]
# Asks a trial for every parameter of the search space.
type DefineSpace = Callable[[Any], object]

# TPE draws at random until this many trials are complete or pruned.
_TPE_STARTUP_TRIAL_COUNT = 10


class StudyAdapter:
    """An Optuna study whose trials are addressed by `trial_id`."""

    def __init__(
        self,
        objectives: list[tuple[str, str]],
        sampler: optuna.samplers.BaseSampler | None,
        storage: optuna.storages.BaseStorage | str | None,
        study_name: str | None,
        seed: int,
    ) -> None:
        self.experiment_id = os.urandom(8).hex()
        self._directions = [f"{mode}imize" for _, mode in objectives]
        self._sampler, self._seed = sampler, seed
        self._is_tpe = sampler is None or isinstance(sampler, optuna.samplers.TPESampler)
        self._storage = optuna.storages.get_storage(storage)
        # A study that the user named may also hold the trials of other experiments and processes.
        self._study_name, self._is_shared = study_name, study_name is not None
        # Trials to add when the study is opened: evaluated elsewhere, and reused by `trial_id`.
        self._queued_trials: list[FrozenTrial] = []
        self._reused_trials: dict[str, FrozenTrial] = {}
        self._trial_numbers: dict[str, int] = {}  # Of the live trials.
        self._has_created_trial = False
        self._last_replay_data: dict[str, Any] = {}
        self._discarded_numbers: list[int] = []  # Since the last `get_replay_data`.
        self._completed_count = 0

    @cached_property
    def optuna_study(self) -> optuna.Study:
        """The study. It is opened on first use, by when a replay has supplied its name."""
        # The default name is deterministic, so a fit that crashes before it records a trial leaves no orphan.
        # An extension gets its own study, because Optuna refuses to change the choices of a parameter.
        extension_suffix = f"_extended_{self._get_reused_checksum():08x}" if self._reused_trials else ""
        with suppress_info_logs():
            study = optuna.create_study(
                storage=self._storage,
                sampler=self._sampler,
                study_name=self._study_name or f"nestune_{self.experiment_id}{extension_suffix}",
                directions=self._directions,  # type: ignore[arg-type]
                load_if_exists=True,
            )
        if (directions := [direction.name.lower() for direction in study.directions]) != self._directions:
            raise ValueError(
                f"The study {study.study_name!r} in this storage has the directions {directions}, "
                f"not {self._directions}. Choose another study_name."
            )
        self._study_id = self._storage.get_study_id_from_name(study.study_name)
        stored_trials = study.get_trials(deepcopy=False)
        self._stored_numbers = {
            trial.user_attrs["trial_id"]: trial.number
            for trial in stored_trials
            if "trial_id" in trial.user_attrs
        }
        stored_params = [trial.params for trial in stored_trials] if self._queued_trials else []
        study.add_trials(trial for trial in self._queued_trials if trial.params not in stored_params)
        for trial_id, trial in self._reused_trials.items():
            number = (
                self._stored_numbers[trial_id] if trial_id in self._stored_numbers else self._add_trial(trial)
            )
            if not trial.state.is_finished():
                self._trial_numbers[trial_id] = number
        return study

    def add_finished_trials(self, trials: Iterable[FrozenTrial]) -> None:
        """Add trials that were evaluated elsewhere."""
        if self._is_open():
            self.optuna_study.add_trials(trials)
        else:
            self._queued_trials.extend(trials)

    def add_evaluated_params(
        self, params: Params, define_space: DefineSpace, value: float | Sequence[float]
    ) -> None:
        """Add one point with its score, or with one score for each objective."""
        values = [float(item) for item in (value if isinstance(value, Iterable) else [value])]
        if len(values) != len(self._directions):
            raise ValueError(f"An evaluated point requires {len(self._directions)} score(s), got {value!r}.")
        if not any(map(math.isnan, values)):
            self.add_finished_trials([_create_frozen_trial(params, define_space, values=values)])

    def reuse_trial(self, trial_id: str, params: Params, define_space: DefineSpace) -> None:
        """Add a running trial that was suggested for an earlier search space."""
        self._reused_trials[trial_id] = _create_frozen_trial(
            params, define_space, state=TrialState.RUNNING, user_attrs={"trial_id": trial_id}
        )

    def get_completed_params(self) -> list[Params]:
        """Return the parameters of every complete trial in the study."""
        trials = self.optuna_study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return [trial.params for trial in trials]

    def create_trial(self, fixed_params: Params | None) -> optuna.Trial:
        """Return a new trial, which suggests `fixed_params` if they are given."""
        study = self.optuna_study
        if not self._has_created_trial:
            self._has_created_trial = True
            self._fail_stale_trials()
            self._seed_sampler()
        if fixed_params is not None:
            study.enqueue_trial(fixed_params, user_attrs={"experiment_id": self.experiment_id})
        trial = study.ask()
        if self._is_shared:
            trial.set_user_attr("experiment_id", self.experiment_id)
        return trial

    def start_trial(self, trial_id: str, trial: optuna.Trial) -> None:
        """Assign `trial_id` to a trial from `create_trial`."""
        trial.set_user_attr("trial_id", trial_id)
        self._trial_numbers[trial_id] = trial.number

    def discard_trial(self, trial: optuna.Trial, violates_constraint: bool) -> None:
        """Finish a trial from `create_trial` that will not run."""
        trial.set_user_attr("skipped", "ruled out by the constraint" if violates_constraint else "a repeat")
        is_pruned = violates_constraint and self._should_prune_bad_configs()
        self._set_state(trial.number, TrialState.PRUNED if is_pruned else TrialState.FAIL)
        self._discarded_numbers.append(trial.number)

    def get_replay_data(self, trial_id: str, params: Params) -> dict[str, Any]:
        """Return all that the sampler has seen or done since the previous trial. `params` are rounded."""
        trial = self._get_trial(self._trial_numbers[trial_id])
        study_attrs = self._storage.get_study_system_attrs(self._study_id)
        discarded_trials, self._discarded_numbers = map(self._get_trial, self._discarded_numbers), []
        optional_data = {
            "unrounded": {name: value for name, value in trial.params.items() if value != params.get(name)},
            "discarded": [
                {
                    "params": discarded.params,
                    "state": discarded.state.name,
                    "reason": discarded.user_attrs["skipped"],
                    "attrs": _get_sampler_attrs(discarded),
                }
                for discarded in discarded_trials
            ],
        }
        return {
            "params": params,
            **{key: value for key, value in optional_data.items() if value},
            "study": self.optuna_study.study_name,
            "attrs": _get_sampler_attrs(trial),
            "counters": {key: value for key, value in study_attrs.items() if isinstance(value, int)},
            "seed": self._sampler_seed,
            "positions": self._sampler_state.get_positions(),
        }

    def replay(self, trial_id: str, replay_data: dict[str, Any], define_space: DefineSpace) -> None:
        """Find a recorded trial in the storage, or add it again."""
        self._study_name, self._last_replay_data = self._study_name or replay_data["study"], replay_data
        self._study_name = self.optuna_study.study_name
        if trial_id in self._stored_numbers:
            self._trial_numbers[trial_id] = self._stored_numbers[trial_id]
            return
        for discarded in replay_data.get("discarded", ()):
            state = TrialState[discarded["state"]]
            attrs = {"user_attrs": {"skipped": discarded["reason"]}, "system_attrs": discarded["attrs"]}
            self._add_trial(_create_frozen_trial(discarded["params"], define_space, state=state, **attrs))
        params = replay_data["params"] | replay_data.get("unrounded", {})
        attrs = {"user_attrs": {"trial_id": trial_id}, "system_attrs": replay_data["attrs"]}
        trial = _create_frozen_trial(params, define_space, state=TrialState.RUNNING, **attrs)
        self._trial_numbers[trial_id] = self._add_trial(trial)
        for key, value in replay_data["counters"].items():
            self._storage.set_study_system_attr(self._study_id, key, value)

    def report_scores(self, trial_id: str, scores: list[float | None], step: int | None) -> None:
        """Store an intermediate value. Optuna has none for several objectives."""
        if trial_id not in self._trial_numbers or len(scores) > 1 or scores[0] is None or step is None:
            return
        number = self._trial_numbers[trial_id]
        if not self._get_trial(number).state.is_finished():
            self._storage.set_trial_intermediate_value(self._get_storage_id(number), step, scores[0])

    def finish_trial(self, trial_id: str, scores: list[float | None]) -> None:
        """Complete a trial with `scores`, or fail it if one of them is None."""
        values = None if None in scores else [score for score in scores if score is not None]
        self._completed_count += values is not None
        if trial_id in self._reused_trials and not self._is_open():
            state = TrialState.FAIL if values is None else TrialState.COMPLETE
            trial = self._reused_trials[trial_id]
            self._reused_trials[trial_id] = _copy_trial(trial, state, trial.user_attrs, values)
            return
        if trial_id not in self._trial_numbers:
            return
        trial = self._get_trial(self._trial_numbers.pop(trial_id))
        if values is not None:
            number = trial.number
            if trial.state == TrialState.FAIL:  # A restore ran it again.
                number = self._add_trial(_copy_trial(trial, TrialState.RUNNING, trial.user_attrs))
            self._set_state(number, TrialState.COMPLETE, values)
        elif not trial.state.is_finished():
            self._set_state(trial.number, TrialState.FAIL)
            if self._should_prune_bad_configs():
                user_attrs = {"skipped": f"marks failed trial {trial.number}"}
                self._add_trial(_copy_trial(trial, TrialState.PRUNED, user_attrs))

    def _is_open(self) -> bool:
        return "optuna_study" in vars(self)

    def _get_reused_checksum(self) -> int:
        distributions = {
            name: distribution
            for trial in self._reused_trials.values()
            for name, distribution in trial.distributions.items()
        }
        return zlib.crc32(repr((len(self._reused_trials), distributions)).encode())

    def _fail_stale_trials(self) -> None:
        """Fail the trials that a crashed fit of this experiment created but did not record in its journal."""
        live_numbers = set(self._trial_numbers.values())
        unfinished_states = (TrialState.RUNNING, TrialState.WAITING)
        for trial in self.optuna_study.get_trials(deepcopy=False, states=unfinished_states):
            # A trial that the user enqueued is WAITING too, but has no experiment_id.
            is_own = trial.user_attrs.get("experiment_id") == self.experiment_id or (
                not self._is_shared and trial.state == TrialState.RUNNING
            )
            if is_own and trial.number not in live_numbers:
                storage_id = self._get_storage_id(trial.number)
                self._storage.set_trial_user_attr(storage_id, "skipped", "interrupted before it started")
                self._storage.set_trial_state_values(storage_id, TrialState.FAIL)

    def _seed_sampler(self) -> None:
        # With the seed that produced the existing trials, a sampler would begin by proposing them again.
        study, replay_data = self.optuna_study, self._last_replay_data
        trial_count = len(study.get_trials(deepcopy=False))
        seed: int | None = None
        if self._sampler is None:
            seed = (
                Random(f"{self._seed} {trial_count}").getrandbits(32) if trial_count else self._seed % 2**32
            )
            if replay_data.get("seed") is not None:
                seed = replay_data["seed"]
            study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        self._sampler_seed, self._sampler_state = seed, SamplerState(study.sampler)
        if replay_data.get("positions") or (self._sampler and (replay_data or self._reused_trials)):
            self._sampler_state.seek_positions(replay_data.get("positions", []), trial_count)

    def _should_prune_bad_configs(self) -> bool:
        """Return whether to mark a failed or rejected config with a pruned trial.

        TPE ignores failed trials, so it treats their region as unexplored and can spend a whole search there.
        It avoids pruned ones, but early in a search they would use up its random startup trials.
        """
        return self._is_tpe and self._completed_count >= _TPE_STARTUP_TRIAL_COUNT // 2

    def _set_state(self, number: int, state: TrialState, values: list[float] | None = None) -> None:
        if self._get_trial(number).state.is_finished():
            return
        try:
            self.optuna_study.tell(number, values, state)
        except RuntimeError as error:
            # At their last point, the grid and brute-force samplers try to stop an optimize() loop.
            if "Study.stop" not in str(error):
                raise

    def _add_trial(self, trial: FrozenTrial) -> int:
        """Return the number of the added trial."""
        return self._storage.get_trial_number_from_id(self._storage.create_new_trial(self._study_id, trial))

    def _get_storage_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._study_id, number)

    def _get_trial(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(self._get_storage_id(number))


@contextlib.contextmanager
def suppress_info_logs() -> Iterator[None]:
    """Hide Optuna's log messages below WARNING, such as the one for each new study."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


def _get_sampler_attrs(trial: FrozenTrial) -> dict[str, Any]:
    """Return the attributes in which CMA-ES, NSGA-II and QMC keep their progress."""
    attrs = trial.system_attrs
    return {key: value for key, value in attrs.items() if not key.startswith(("tpe:", "fixed_params"))}


def _create_frozen_trial(params: Params, define_space: DefineSpace, **fields: Any) -> FrozenTrial:
    trial = FixedTrial(params)
    define_space(trial)
    for name in ("user_attrs", "system_attrs"):  # `set_constraint` writes to system_attrs.
        fields[name] = {**getattr(trial, name), **fields.get(name, {})}
    return create_trial(params=trial.params, distributions=trial.distributions, **fields)


def _copy_trial(
    trial: FrozenTrial, state: TrialState, user_attrs: dict[str, Any], values: list[float] | None = None
) -> FrozenTrial:
    return create_trial(
        state=state,
        values=values,
        params=trial.params,
        distributions=trial.distributions,
        user_attrs=user_attrs,
        system_attrs=trial.system_attrs,  # Its constraints, and its generation in CMA-ES and NSGA-II.
    )
