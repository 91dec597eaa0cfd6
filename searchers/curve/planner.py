"""The state of one fit's `CurveSearch`: turns reports into observations, and predictions into actions."""

import math
import statistics
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np

from searchers.curve.cost import CostModel
from searchers.curve.encoding import Array, SpaceEncoder
from searchers.curve.model import CurveModel
from searchers.curve.promotion import Promoter
from searchers.curve.proposal import Proposer
from searchers.curve.rungs import FINAL_RUNG, REDUCTION_FACTOR, LearningCurve, find_rung
from searchers.curve.warm_start import EarlierTrial, build_warm_start
from searchers.policy import (
    Action,
    Continue,
    Done,
    Pause,
    Resume,
    SearchSettings,
    Snapshot,
    Start,
    Stop,
    TrialSnapshot,
    TrialStatus,
)
from searchers.searcher import Config, satisfies_constraint
from searchers.spaces.merging import merge_point
from searchers.spaces.randomness import derive_seed
from searchers.spaces.resolution import Selector, generate_config
from searchers.spaces.space import SearchSpace
from searchers.spaces.tree import parse_space

# The margin on the predicted duration of a training that must end within the time budget.
_DURATION_MARGIN = 1.2
_DIVERGED_REASON = "diverged"
_END_STATUSES = (TrialStatus.TERMINATED, TrialStatus.ERROR)


@dataclass
class _Trial:
    """What the planner knows of one trial. `index` is its index in the model."""

    trial_id: str
    index: int
    features: Array
    curve: LearningCurve
    status: TrialStatus = TrialStatus.RUNNING
    rung: int = -1
    is_complete: bool = False  # Whether it ended by itself, so that its last loss is final.
    has_failed: bool = False
    was_pausable: bool = False  # At any report.
    is_outperformed: bool = False  # Whether it lost at its rung and has yet to be paused.
    is_finalist: bool = False  # Whether it trains to the end without further comparisons.
    seconds_per_unit: float = 0.0  # Of `time_attr`.


class _InitialPoint(NamedTuple):
    """One of `points_to_evaluate`. `given_coordinates` are NaN where `config` has a random value."""

    config: Config
    given_coordinates: Array


class Planner:
    """Implements the `Policy` methods. `settings.metric` and `settings.mode` must be set."""

    def __init__(
        self,
        settings: SearchSettings,
        time_attr: str,
        max_t: float | None,
        grace_period: float,
        points_to_evaluate: Sequence[Config],
        earlier_searches: Sequence[Sequence[tuple[Config, Sequence[Mapping[str, Any]]]]],
    ) -> None:
        self._settings, self._time_attr, self._max_t = settings, time_attr, max_t
        self._grace_period = grace_period
        self._seed = derive_seed(settings.seed)
        self._space = SearchSpace(settings.space)
        self._encoder = encoder = SpaceEncoder(self._space)
        if not encoder.dimension_count:
            raise ValueError(
                "CurveSearch has nothing to search. Put a domain, such as uniform(0, 1), in param_space."
            )
        self._pending_points = self._complete_points(points_to_evaluate)
        self._initial_point_count = len(self._pending_points)
        searches = [self._read_earlier_search(search) for search in earlier_searches]
        warm_start = build_warm_start(searches, encoder) if searches else None
        self._prior = warm_start.model if warm_start else None
        best_points = warm_start.best_points if warm_start else []
        self._proposer = Proposer(encoder, settings.constraint, self._seed, best_points, settings.num_samples)
        # With a limit on the number of trials only, seconds are free, and ignoring them keeps a seed reproducible.
        counts_seconds = settings.time_budget_s is not None or settings.num_samples == -1
        self._cost_model = CostModel(len(encoder.column_dimensions)) if counts_seconds else None
        self._trials: list[_Trial] = []
        self._trials_by_id: dict[str, _Trial] = {}
        self._running_trials: dict[int, _Trial] = {}  # In the order in which they started or resumed.
        self._recent_rates: deque[float] = deque(maxlen=32)
        self._is_space_exhausted = False
        self.has_search_ended = False  # A trial that is added afterwards extends the search.
        self._earlier_trials: set[int] = set()  # Those that had ended before the latest extension.
        # The length of a full training. It is a guess until a trial has ended by itself.
        self._horizon: float = min(filter(None, [max_t, settings.stop_limits.get(time_attr)]), default=0)
        self._is_horizon_known = self._is_horizon_fixed = bool(self._horizon)
        self._has_multiple_reports = self._has_final_result = False
        self._rebuild_model()

    def choose_action(self, snapshot: Snapshot) -> Action:
        """Return `Resume` if a paused trial is promoted, otherwise `Start`, or `Done`."""
        can_start = self._can_start(snapshot)
        if trial := self._select_finalist(snapshot, None):
            trial.is_finalist = True
        elif (index := self._promoter.select_paused_trial(is_last_round=not can_start)) is not None:
            trial = self._trials[index]
        elif not self._is_horizon_known or (not can_start and not self._has_final_result):
            trial = self._select_fallback_trial()
        if trial:
            self._set_status(trial, TrialStatus.RUNNING)
            return Resume(trial.trial_id)
        if not can_start:
            return Done()
        if (config := self._propose_config()) is None:
            self._is_space_exhausted = True
            if snapshot.remaining_trial_count is not None:
                warnings.warn("The search ends early: it has tried every config in the space.", stacklevel=1)
            return self.choose_action(snapshot)
        return Start(config, self._space.get_varied_values(config))

    def handle_report(self, snapshot: Snapshot, trial_snapshot: TrialSnapshot) -> Action:
        """Record the latest report, and decide whether its trial continues."""
        trial, report = self._get_trial(trial_snapshot), trial_snapshot.reports[-1]
        trial.was_pausable |= trial_snapshot.can_pause
        time, loss = self._read_report(report)
        if time is not None and loss is not None:
            trial.curve.append(time, loss)
            trial.seconds_per_unit = trial_snapshot.elapsed_s / (time if time > 0 else 1)
            self._has_multiple_reports |= len(trial.curve.times) > 1
            has_arrived = self._record_progress(trial, time)
        else:
            has_arrived = False
        if report.get("done") or time is None:
            return Continue()
        if self._max_t is not None and time >= self._max_t:
            return Stop("max_t")
        if trial.curve.has_diverged():
            return Stop(_DIVERGED_REASON)
        if has_arrived and snapshot.is_replay:
            return Continue()  # The recorded decision shows in what follows: a pause, an end or a report.
        # A trial that saves only some checkpoints is paused at its next one, or stopped at the next rung.
        awaits_checkpoint = trial.was_pausable and not (has_arrived and trial.is_outperformed)
        can_pause = trial_snapshot.can_pause or awaits_checkpoint
        if (
            has_arrived
            and time >= self._grace_period
            and trial.rung < FINAL_RUNG
            and not trial.is_outperformed
        ):
            trial.is_outperformed = not self._should_continue(snapshot, trial, can_pause)
        if not trial.is_outperformed or trial.rung == FINAL_RUNG:
            self._promoter.set_promoted(trial.index)
            return Continue()
        reason = f"outperformed at {self._time_attr}={time:g}"
        return Pause(reason) if can_pause else Stop(reason)

    def handle_status_change(self, trial_snapshot: TrialSnapshot) -> None:
        """Record that a trial was added, paused, resumed, ended or reopened."""
        trial, status = self._get_trial(trial_snapshot), trial_snapshot.status
        was_final = trial.is_complete or trial.has_failed
        self._set_status(trial, status)
        if status not in _END_STATUSES:
            if was_final:  # A restore runs it again.
                trial.is_complete = trial.has_failed = False
                self._needs_rebuild = True
            return
        trial.has_failed = status == TrialStatus.ERROR or trial_snapshot.stop_reason == _DIVERGED_REASON
        trial.is_complete = not trial.has_failed and trial_snapshot.stop_reason in (
            "completed",
            "stop_condition",
        )
        if trial.is_complete and trial.curve.times and not self._is_horizon_fixed:
            # Trials that stop early by themselves give a lower bound, which later ones raise.
            if not self._is_horizon_known or trial.curve.times[-1] > self._horizon:
                self._set_horizon(trial.curve.times[-1])
            self._is_horizon_known = True
        self._record_end(trial)

    # The model and the promoter are derived from the curves, and are rebuilt when the rungs move.

    @property
    def _model(self) -> CurveModel:
        if self._needs_rebuild:
            self._rebuild_model()
        return self._current_model

    @property
    def _promoter(self) -> Promoter:
        if self._needs_rebuild:
            self._rebuild_model()
        return self._current_promoter

    def _rebuild_model(self) -> None:
        self._needs_rebuild = False
        self._current_model = CurveModel(self._encoder.column_dimensions, self._prior)
        self._current_promoter = Promoter(self._current_model, self._earlier_trials)
        for trial in self._trials:
            self._current_model.add_trial(trial.features)
            trial.rung = -1
            for rung, loss in trial.curve.iterate_rung_losses(self._horizon):
                self._record_rung(trial, rung, loss)
            if trial.status == TrialStatus.PAUSED:
                self._set_status(trial, trial.status)
            self._record_end(trial)

    def _set_horizon(self, horizon: float) -> None:
        self._needs_rebuild |= horizon != self._horizon
        self._horizon = horizon

    def _get_trial(self, trial_snapshot: TrialSnapshot) -> _Trial:
        if trial := self._trials_by_id.get(trial_snapshot.trial_id):
            return trial
        if self.has_search_ended:
            self.has_search_ended = False
            self._earlier_trials.update(
                trial.index for trial in self._trials if trial.status in _END_STATUSES
            )
        point = self._encoder.encode_config(trial_snapshot.config)
        features = self._encoder.compute_features(point[None])[0]
        self._proposer.add_point(point)
        self._remove_pending_point(point)
        trial = _Trial(
            trial_snapshot.trial_id, self._model.add_trial(features), features, self._create_curve()
        )
        self._trials.append(trial)
        self._trials_by_id[trial.trial_id] = self._running_trials[trial.index] = trial
        return trial

    def _set_status(self, trial: _Trial, status: TrialStatus) -> None:
        trial.status, trial.is_outperformed = status, False
        self._running_trials.pop(trial.index, None)
        if status == TrialStatus.PAUSED:
            self._promoter.set_paused(trial.index)
        elif status in _END_STATUSES:
            self._promoter.set_ended(trial.index)
        else:
            self._running_trials[trial.index] = trial
            self._promoter.set_promoted(trial.index)

    def _record_progress(self, trial: _Trial, time: float) -> bool:
        """Return whether `trial` has reached a new rung."""
        if len(trial.curve.times) == 1 and self._cost_model:
            self._cost_model.add_duration(trial.features, trial.seconds_per_unit)
        last_rung = trial.rung
        if not self._is_horizon_known and time >= self._horizon:
            self._set_horizon(max(time, 1) * REDUCTION_FACTOR)
            last_rung = find_rung(trial.curve.times[-2], self._horizon) if len(trial.curve.times) > 1 else -1
        rung = find_rung(time, self._horizon)
        if self._needs_rebuild:
            self._rebuild_model()
        elif rung > trial.rung:
            self._record_rung(trial, rung, trial.curve.compute_loss())
        if rung > last_rung:
            self._recent_rates.append(trial.seconds_per_unit)
        return rung > last_rung

    def _record_rung(self, trial: _Trial, rung: int, loss: float) -> None:
        trial.rung = rung
        self._has_final_result |= rung == FINAL_RUNG and loss < math.inf
        self._model.add_observation(trial.index, rung, loss)
        self._promoter.add_arrival(trial.index, rung, loss)

    def _record_end(self, trial: _Trial) -> None:
        if trial.has_failed or (trial.is_complete and not trial.curve.times):
            rung = min(trial.rung + 1, FINAL_RUNG) if self._model.has_curves else FINAL_RUNG
            self._model.add_observation(trial.index, rung, math.inf)
        elif trial.is_complete:
            self._record_rung(trial, FINAL_RUNG, trial.curve.compute_loss())

    def _should_continue(self, snapshot: Snapshot, trial: _Trial, can_pause: bool) -> bool:
        if trial.is_finalist:
            return True
        # Until a trial has ended by itself, the oldest one continues, and a first report may be the only one.
        if not self._is_horizon_known and (
            not self._has_multiple_reports or trial.index == min(self._running_trials)
        ):
            return True
        if can_pause and (finalist := self._select_finalist(snapshot, trial)):
            trial.is_finalist = finalist is trial
            return trial.is_finalist
        return self._promoter.should_continue(
            trial.index, can_pause, is_last_round=not self._can_start(snapshot)
        )

    def _can_start(self, snapshot: Snapshot) -> bool:
        return not (snapshot.search_ended or self._is_space_exhausted or snapshot.remaining_trial_count == 0)

    def _select_fallback_trial(self) -> _Trial | None:
        """Return the best paused trial if none is running, so that some trial reaches the end."""
        paused_trials = [] if self._running_trials else self._promoter.get_paused_trials()
        return self._trials[self._promoter.rank_trials(paused_trials)[0]] if paused_trials else None

    def _select_finalist(self, snapshot: Snapshot, reporting_trial: _Trial | None) -> _Trial | None:
        """When a new trial could no longer finish within the time budget, return the best one that still can."""
        remaining_s, budget_s = snapshot.remaining_time_s, self._settings.time_budget_s
        if remaining_s is None or budget_s is None or not self._is_horizon_known or not self._recent_rates:
            return None
        training_s = _DURATION_MARGIN * self._horizon * statistics.median(self._recent_rates)
        if remaining_s > min(training_s, budget_s / 2):
            return None
        candidates = [self._trials[index] for index in self._promoter.get_paused_trials()]
        candidates += [reporting_trial] if reporting_trial else []
        feasible = [
            trial
            for trial in candidates
            if (self._horizon - trial.curve.times[-1]) * trial.seconds_per_unit <= remaining_s
        ]
        # If the budget is too short for any full training, the best trials get as far as they can.
        candidates = feasible or ([] if self._has_final_result else candidates)
        return (
            self._trials[self._promoter.rank_trials([trial.index for trial in candidates])[0]]
            if candidates
            else None
        )

    def _propose_config(self) -> Config | None:
        if self._pending_points:
            config, given_coordinates = self._pending_points[0]
            given_coordinates.fill(math.nan)  # The next trial removes it, however its config is encoded.
            return config
        design_index = max(len(self._trials) - self._initial_point_count, 0)
        cost_model = self._cost_model
        predict_log_costs = cost_model.predict_log_costs if cost_model and cost_model.fit() else None
        return self._proposer.propose_config(
            self._model, design_index, list(self._running_trials), predict_log_costs
        )

    def _remove_pending_point(self, point: Array) -> None:
        """Remove the first of `points_to_evaluate` that a new or replayed trial at `point` evaluates."""
        for index, pending in enumerate(self._pending_points):
            is_given = ~np.isnan(pending.given_coordinates)
            if np.allclose(point[is_given], pending.given_coordinates[is_given], rtol=0, atol=1e-9):
                del self._pending_points[index]
                return

    def _complete_points(self, points: Sequence[Config]) -> list[_InitialPoint]:
        """Return `points_to_evaluate` as configs, without those that the constraint rejects."""
        initial_points = []
        selector = Selector(Random(self._seed))
        for point in points:
            tree = parse_space(definition := merge_point(self._space.definition, point))
            draws = (generate_config(tree, selector) for _ in range(1000 if tree.has_variable else 1))
            if config := next(
                (draw for draw in draws if satisfies_constraint(draw, self._settings.constraint)), None
            ):
                is_given = ~np.isnan(self._encoder.encode_config(definition))
                coordinates = np.where(is_given, self._encoder.encode_config(config), math.nan)
                initial_points.append(_InitialPoint(config, coordinates))
        return initial_points

    def _create_curve(self) -> LearningCurve:
        return LearningCurve(uses_best_loss=self._settings.scope == "all")

    def _read_report(self, report: Mapping[str, Any]) -> tuple[float | None, float | None]:
        """Return the time and the loss of a flat report; each is None if the report has no such number."""
        time, score = (_to_float(report.get(key or "")) for key in (self._time_attr, self._settings.metric))
        if time is not None and not math.isfinite(time):
            time = None
        return time, -score if score is not None and self._settings.mode == "max" else score

    def _read_earlier_search(
        self, search: Sequence[tuple[Config, Sequence[Mapping[str, Any]]]]
    ) -> list[EarlierTrial]:
        trials = []
        for config, reports in search:
            curve = self._create_curve()
            for report in reports:
                time, loss = self._read_report({self._time_attr: len(curve.times) + 1, **report})
                if time is not None and loss is not None:
                    curve.append(time, loss)
            if curve.times:
                trials.append(EarlierTrial(config, curve))
        if not trials:
            raise ValueError(
                f"An experiment in warm_start has no trial that reported {self._settings.metric!r}."
            )
        return trials


def _to_float(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None
