"""Rules for `RunConfig(stop=...)` that end one trial, or the whole experiment."""

import math
from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any

import runtime
from searchers.reusable import Reusable

__all__ = [
    "CombinedStopper",
    "ExperimentPlateauStopper",
    "FunctionStopper",
    "MaximumIterationStopper",
    "NoopStopper",
    "Stopper",
    "TimeoutStopper",
    "TrialPlateauStopper",
]

Result = dict[str, Any]


class Stopper:
    """Subclass this: `__call__` ends the trial that reported, and `stop_all` ends the experiment."""

    # Whether `stop_all` can become true without a report, and so must be polled.
    needs_polling = True
    # Whether `stop_all` is certain to become true, so that an indefinite wait is not a deadlock.
    stops_in_time = False

    def __call__(self, trial_id: str, result: Result) -> bool:
        """Return whether to stop the trial that reported `result`."""
        return False

    def stop_all(self) -> bool:
        """Return whether to end the fit."""
        return False


class BuiltInStopper(Stopper, Reusable):
    """The base class of the stoppers in this module."""

    needs_polling = False

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__ and "stop_all" in vars(cls) and "needs_polling" not in vars(cls):
            cls.needs_polling = True  # A user's `stop_all` may depend on anything.

    def reset(self) -> None:
        """Discard the state of any earlier fit."""

    def set_modes(self, modes: Mapping[str, str]) -> None:
        """Receive the mode of each metric that the fit ranks by. Called after `reset`."""

    def get_metrics(self) -> list[str]:
        """Return the metrics that trials must report."""
        return []


class NoopStopper(BuiltInStopper):
    """Stops nothing."""


class FunctionStopper(BuiltInStopper):
    """Ends a trial when `function(trial_id, result)` is true."""

    def __init__(self, function: Callable[[str, Result], bool]) -> None:
        self.function = function

    def __call__(self, trial_id: str, result: Result) -> bool:
        return self.function(trial_id, result)


class MaximumIterationStopper(BuiltInStopper):
    """Ends a trial at its `max_iter`th report."""

    def __init__(self, max_iter: int) -> None:
        self.max_iter = max_iter
        self.reset()

    def reset(self) -> None:
        self._report_counts: Counter[str] = Counter()

    def __call__(self, trial_id: str, result: Result) -> bool:
        self._report_counts[trial_id] += 1
        return self._report_counts[trial_id] >= self.max_iter


class TimeoutStopper(BuiltInStopper):
    """Ends the experiment when this fit has run for `timeout`: seconds, a timedelta or text such as "2h"."""

    needs_polling = stops_in_time = True

    def __init__(self, timeout: float | timedelta | str) -> None:
        self.timeout = timeout
        self._timeout_s = runtime.parse_duration(timeout, name="timeout")
        self.reset()

    def reset(self) -> None:
        self._start_time = runtime.get_active_time()

    def stop_all(self) -> bool:
        return runtime.get_active_time() - self._start_time >= self._timeout_s


class TrialPlateauStopper(BuiltInStopper):
    """Ends a trial whose last `num_results` values of `metric` have a standard deviation below `std`.

    Not before its `grace_period`th report, nor, if `metric_threshold` is given, before it is that good.
    """

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: str | None = None,
    ) -> None:
        if mode not in ("min", "max") and (mode is not None or metric_threshold is not None):
            raise ValueError(f'mode must be "min" or "max", which metric_threshold needs too, got {mode!r}.')
        if num_results < 2:
            raise ValueError(f"num_results must be at least 2 to show a plateau, got {num_results}.")
        self.metric, self.std, self.num_results = metric, std, num_results
        self.grace_period, self.metric_threshold, self.mode = grace_period, metric_threshold, mode
        self.reset()

    def reset(self) -> None:
        self._report_counts: Counter[str] = Counter()
        self._recent_values: dict[str, deque[float]] = {}

    def get_metrics(self) -> list[str]:
        return [self.metric]

    def __call__(self, trial_id: str, result: Result) -> bool:
        self._report_counts[trial_id] += 1
        if (value := _get_number(result, self.metric)) is None:
            return False
        recent_values = self._recent_values.setdefault(trial_id, deque(maxlen=self.num_results))
        recent_values.append(value)
        if self._report_counts[trial_id] < self.grace_period or len(recent_values) < self.num_results:
            return False
        threshold = self.metric_threshold
        if threshold is not None and (value > threshold if self.mode == "min" else value < threshold):
            return False
        return _compute_std(recent_values) < self.std


class ExperimentPlateauStopper(BuiltInStopper):
    """Ends the experiment when the `top` best values of `metric` have a standard deviation of at most `std`,
    and that has held for `patience` reports.

    Without `mode`, the best are as the fit ranks that metric, and the lowest if it doesn't.
    """

    def __init__(
        self, metric: str, std: float = 0.001, top: int = 10, mode: str | None = None, patience: int = 0
    ) -> None:
        if mode not in ("min", "max", None):
            raise ValueError(f'mode must be "min" or "max", got {mode!r}.')
        if top < 2 or patience < 0 or std < 0:
            raise ValueError(
                f"top must be at least 2, and patience and std at least 0, got {top}, {patience} and {std}."
            )
        self.metric, self.std, self.top, self.patience = metric, std, top, patience
        self.mode = mode
        self.reset()

    def reset(self) -> None:
        self._best_values: list[float] = []
        self._plateau_length = 0
        self.set_modes({})

    def set_modes(self, modes: Mapping[str, str]) -> None:
        self._sign = -1 if (self.mode or modes.get(self.metric)) == "max" else 1

    def get_metrics(self) -> list[str]:
        return [self.metric]

    def __call__(self, trial_id: str, result: Result) -> bool:
        value = _get_number(result, self.metric)
        if value is not None and not math.isnan(value):
            insort(self._best_values, self._sign * value)
            del self._best_values[self.top :]
            is_plateau = len(self._best_values) == self.top and _compute_std(self._best_values) <= self.std
            self._plateau_length = self._plateau_length + 1 if is_plateau else 0
        return self.stop_all()

    def stop_all(self) -> bool:
        return self._plateau_length >= max(self.patience, 1)


class CombinedStopper(BuiltInStopper):
    """Stops a trial, or the fit, when any of `stoppers` does."""

    def __init__(self, *stoppers: Stopper) -> None:
        for stopper in stoppers:
            if not isinstance(stopper, Stopper):
                raise TypeError(f"CombinedStopper takes Stoppers as separate arguments, got {stopper!r}.")
        self.stoppers = self._fit_stoppers = stoppers
        self.needs_polling = any(stopper.needs_polling for stopper in stoppers)
        self.stops_in_time = any(stopper.stops_in_time for stopper in stoppers)

    def reset(self) -> None:
        self._fit_stoppers = tuple(
            s.copy_for_fit() if isinstance(s, BuiltInStopper) else s for s in self.stoppers
        )
        for stopper in self._fit_stoppers:
            if reset := getattr(stopper, "reset", None):
                reset()

    def set_modes(self, modes: Mapping[str, str]) -> None:
        for stopper in self._fit_stoppers:
            if isinstance(stopper, BuiltInStopper):
                stopper.set_modes(modes)

    def get_metrics(self) -> list[str]:
        return [
            metric for s in self._fit_stoppers if isinstance(s, BuiltInStopper) for metric in s.get_metrics()
        ]

    def __call__(self, trial_id: str, result: Result) -> bool:
        decisions = [
            stopper(trial_id, result) for stopper in self._fit_stoppers
        ]  # Each must see every report.
        return any(decisions)

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self._fit_stoppers)


def _get_number(result: Result, metric: str) -> float | None:
    value = result.get(metric)
    return value if isinstance(value, int | float) else None


def _compute_std(values: Collection[float]) -> float:
    mean = sum(values) / len(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values))
