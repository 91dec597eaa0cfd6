"""Builds a model and a list of promising points from the trials of earlier searches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from searchers.curve.encoding import Array, SpaceEncoder
from searchers.curve.model import CurveModel, compute_normal_scores, compute_squared_distances
from searchers.curve.rungs import LearningCurve

# This many of the best earlier configs run first. They are at least this far apart in weighted features.
_POINT_COUNT, _MIN_DISTANCE = 4, 0.3


class EarlierTrial(NamedTuple):
    """A trial of an earlier search."""

    config: Any
    curve: LearningCurve


class WarmStart(NamedTuple):
    """What a search takes from earlier ones."""

    model: CurveModel
    best_points: list[Array]


def build_warm_start(searches: Sequence[Sequence[EarlierTrial]], encoder: SpaceEncoder) -> WarmStart:
    """Pool `searches` in one model. Each is ranked on its own, because data sets differ in their loss scale."""
    model = CurveModel(encoder.column_dimensions)
    points = np.array([encoder.encode_config(trial.config) for search in searches for trial in search])
    is_unknown = np.isnan(points).all(0)
    if is_unknown.all():
        raise ValueError(
            "warm_start has no parameter in common with param_space. Parameters are matched by name; "
            f"the earlier search has {list(searches[0][0].config)}."
        )
    features = iter(encoder.compute_features(points))
    best_scores = np.full(len(points), math.inf)
    for search in searches:
        max_t = max(trial.curve.times[-1] for trial in search)
        observations = []
        for trial in search:
            index = model.add_trial(next(features))
            observations += [(index, rung, loss) for rung, loss in trial.curve.iterate_rung_losses(max_t)]
        losses = np.array([loss for *_, loss in observations])
        for (index, rung, _), score in zip(observations, compute_normal_scores(losses).tolist(), strict=True):
            model.add_observation(index, rung, score)
            best_scores[index] = min(best_scores[index], score)
    model.update()
    model.ignore_columns(is_unknown[encoder.column_dimensions])
    return WarmStart(model, _select_distinct_best_points(model, points, best_scores))


def _select_distinct_best_points(model: CurveModel, points: Array, best_scores: Array) -> list[Array]:
    trials = np.argsort(best_scores, kind="stable")
    weighted_features = model.features * model.column_weights
    selected: list[int] = []
    for trial in trials[: len(trials) // 4 + 1].tolist():
        distances = compute_squared_distances(weighted_features[[trial]], weighted_features[selected])
        if len(selected) < _POINT_COUNT and distances.min(initial=math.inf) >= _MIN_DISTANCE**2:
            selected.append(trial)
    return list(points[selected])
