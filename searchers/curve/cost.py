"""Predicts how many seconds a config takes for one unit of `time_attr`."""

import math

import numpy as np

from searchers.curve.encoding import Array

_RIDGE_PENALTY = 0.1
# Differences between configs count once they explain this fraction of the variance of the log durations,
# and have this standard deviation. Below that they are timing noise.
_MIN_EXPLAINED_VARIANCE, _MIN_LOG_SD = 0.5, 0.2
_MIN_SAMPLE_COUNT = 8


class CostModel:
    """A ridge regression of the log duration on the features. Durations are products of sizes, so it is linear."""

    def __init__(self, column_count: int) -> None:
        self._gram = np.zeros((column_count + 1, column_count + 1))
        self._moments = np.zeros(column_count + 1)
        self._square_sum = 0.0
        self._coefficients = np.zeros(column_count)

    def add_duration(self, features: Array, seconds: float) -> None:
        """Add the measurement of one trial."""
        row, target = np.append(features, 1), math.log(max(seconds, 1e-6))
        self._gram += np.outer(row, row)
        self._moments += target * row
        self._square_sum += target**2

    def fit(self) -> bool:
        """Fit the regression, and return whether configs differ in cost."""
        sample_count = self._gram[-1, -1]
        if sample_count < _MIN_SAMPLE_COUNT + len(self._coefficients):
            return False
        feature_sums, target_sum = self._gram[-1, :-1], self._moments[-1]
        gram = self._gram[:-1, :-1] - np.outer(feature_sums, feature_sums) / sample_count
        moments = self._moments[:-1] - feature_sums * target_sum / sample_count
        self._coefficients = np.linalg.solve(gram + _RIDGE_PENALTY * np.eye(len(gram)), moments)
        explained_sum, total_sum = (
            self._coefficients @ moments,
            self._square_sum - target_sum**2 / sample_count,
        )
        return bool(explained_sum > max(_MIN_EXPLAINED_VARIANCE * total_sum, _MIN_LOG_SD**2 * sample_count))

    def predict_log_costs(self, features: Array) -> Array:
        """Return each config's log duration, up to a common constant."""
        return np.asarray(features @ self._coefficients)
