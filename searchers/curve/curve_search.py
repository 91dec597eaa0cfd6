"""The public class. It imports numpy and scipy only when a search starts."""

import contextlib
import functools
import math
import numbers
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from searchers.policy import Actions, Notification, Policy, SearchSettings, Snapshot, TrialSnapshot
from searchers.searcher import DEFAULT_METRIC, Config, parse_objectives
from searchers.spaces.merging import normalize_points
from searchers.spaces.randomness import derive_seed

if TYPE_CHECKING:
    from searchers.curve.planner import Planner

_blas_limit_lock = threading.RLock()


class CurveSearch(Policy):
    """Proposes configs, stops poor trials early and trains promising ones further. It needs no scheduler.

    `max_t` is the longest training, in units of `time_attr`; by default, the length of the trials that end by
    themselves. `warm_start` holds earlier searches, as `ResultGrid`s or experiment directories.
    `points_to_evaluate` run first. A trial is paused if it has a checkpoint, and otherwise stopped. No trial
    is paused or stopped for its rank before `grace_period`, in units of `time_attr`.
    """

    time_attr: str

    def __init__(
        self,
        max_t: float | None = None,
        warm_start: Any = None,
        seed: int | None = None,
        time_attr: str = "training_iteration",
        points_to_evaluate: list[Config] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 0,
    ) -> None:
        if not isinstance(grace_period, int | float) or not 0 <= grace_period < math.inf:
            raise ValueError(f"grace_period must be a number, 0 or more, got {grace_period!r}.")
        if max_t is not None and (
            isinstance(max_t, bool) or not isinstance(max_t, numbers.Real) or not 0 < max_t < math.inf
        ):
            raise ValueError(f"max_t must be a positive number or None, got {max_t!r}.")
        if not isinstance(time_attr, str):
            raise TypeError(f"time_attr must be the name of a reported value, got {time_attr!r}.")
        parse_objectives(metric, mode)
        self.max_t, self.time_attr, self.metric, self.mode = max_t, time_attr, metric, mode
        self.grace_period = grace_period
        experiments = _normalize_warm_start(warm_start)
        # Directories only, so that the stored options of a fit do not hold the results of another.
        self.warm_start = [
            os.path.abspath(os.path.expanduser(getattr(item, "experiment_path", item)))
            for item in experiments
        ]
        self._result_grids = {
            path: item
            for path, item in zip(self.warm_start, experiments, strict=True)
            if hasattr(item, "history")
        }
        self.seed = None if seed is None else derive_seed(seed)
        self.points_to_evaluate = normalize_points(points_to_evaluate)

    def set_up(self, settings: SearchSettings) -> None:
        """Begin a fit."""
        planner_class = _import_planner_class()
        metric, mode = self.metric or settings.metric or DEFAULT_METRIC, self.mode or settings.mode
        if not isinstance(metric, str) or not isinstance(mode, str):
            raise ValueError(
                'CurveSearch requires one metric and its mode, as in TuneConfig(metric="loss", mode="min"), '
                f"got metric={metric!r} and mode={mode!r}. For several objectives, use OptunaSearch."
            )
        seed = settings.seed if self.seed is None else self.seed
        earlier_searches = [self._read_experiment(path, metric, settings) for path in self.warm_start]
        settings = msgspec.structs.replace(settings, metric=metric, mode=mode, seed=seed)
        with _limit_blas_threads():
            self._planner = planner_class(
                settings,
                self.time_attr,
                self.max_t,
                self.grace_period,
                self.points_to_evaluate,
                earlier_searches,
            )

    def choose_action(self, snapshot: Snapshot) -> Actions:
        """Resume a paused trial, start a new one, or end the search."""
        with _limit_blas_threads():
            return self._planner.choose_action(snapshot)

    def handle_report(self, snapshot: Snapshot, trial: TrialSnapshot) -> Actions:
        """Decide whether `trial` continues."""
        with _limit_blas_threads():
            return self._planner.handle_report(snapshot, trial)

    def handle_trial_end(self, snapshot: Snapshot, trial: TrialSnapshot) -> None:
        """Learn from a trial that has ended."""
        self._planner.handle_status_change(trial)

    def handle_notification(
        self, snapshot: Snapshot, notification: Notification, trial: TrialSnapshot | None
    ) -> None:
        """Track which trials exist, and which are paused."""
        if notification is Notification.SEARCH_ENDED:
            self._planner.has_search_ended = True
        elif trial is not None and notification is not Notification.CHECKPOINT_SAVED:
            self._planner.handle_status_change(trial)

    def _read_experiment(
        self, path: str, metric: str, settings: SearchSettings
    ) -> list[tuple[Config, list[Mapping[str, Any]]]]:
        """Return the config and the reports of each trial that reported `metric`."""
        if path in self._result_grids:
            results = self._result_grids[path]
        elif settings.load_results:
            results = settings.load_results(path)
        else:
            raise ValueError(f"Outside a fit, warm_start takes a ResultGrid, got the directory {path!r}.")
        history = results.history()
        if metric not in history or history[metric].isna().all():
            raise ValueError(
                f"The experiment {path} in warm_start has no values of the tuned metric {metric!r}."
            )
        rows = history.dropna(subset=metric).filter(["trial_id", metric, self.time_attr]).to_dict("records")
        reports_by_trial = defaultdict(list)
        for row in rows:
            reports_by_trial[row["trial_id"]].append(row)
        return [(result.config, reports_by_trial[result.trial_id]) for result in results]


def _normalize_warm_start(warm_start: Any) -> list[Any]:
    if warm_start is None:
        return []
    experiments = list(warm_start) if isinstance(warm_start, list | tuple) else [warm_start]
    for experiment in experiments:
        if not isinstance(experiment, str | os.PathLike) and not hasattr(experiment, "experiment_path"):
            raise TypeError(
                f"warm_start must be a ResultGrid, an experiment's directory or a list of those, got {experiment!r}."
            )
    return experiments


@functools.cache
def _import_planner_class() -> type[Planner]:
    # scipy registers warning filters. Trials inherit the script's filters, so each would have to import scipy.
    with _blas_limit_lock, warnings.catch_warnings():
        from searchers.curve.planner import Planner
    return Planner


@functools.cache
def _get_thread_pools() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread. The matrices are small, and the trials occupy the cores that other threads wait for."""
    with _blas_limit_lock, _get_thread_pools().limit(limits=1):
        yield
