"""Chooses the config of a new trial: first from an initial design, then by expected improvement."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from random import Random

import numpy as np
from scipy import special

from searchers.curve.encoding import Array, SpaceEncoder
from searchers.curve.model import CurveModel, compute_squared_distances
from searchers.searcher import Config, Constraint, satisfies_constraint

_CANDIDATE_COUNT = 128
# Without curves, the best candidates are perturbed again in this many rounds, of this many candidates each.
_REFINEMENT_ROUND_COUNT, _REFINEMENT_CANDIDATE_COUNT = 5, 48
_MAX_PENDING_COUNT = 64
_MAX_ATTEMPTS = 100_000

# The sizes of the Latin hypercubes that follow the centre of the space. The second one is used only with
# curves, where trying a config costs a small fraction of a training.
_DESIGN_SIZES = 8, 12
# With curves, candidates are penalized within this multiple of a random config's median distance to the trials.
_SPACING = 1.2
# After this many trials for each dimension, every third one refines a good config, at this smaller spacing.
_TRIALS_PER_DIMENSION_BEFORE_REFINING, _REFINING_SPACING = 30, 0.3
# Expected improvement is divided by this power of the cost, and candidates are sampled with the same weight.
_COST_EXPONENT = 0.5


class Proposer:
    """Proposes configs that satisfy `constraint` and have not been proposed before."""

    def __init__(
        self,
        encoder: SpaceEncoder,
        constraint: Constraint | None,
        seed: int,
        warm_points: Sequence[Array],
        num_samples: int,
    ) -> None:
        self._encoder, self._constraint, self._seed = encoder, constraint, seed
        self._points = np.zeros((64, encoder.dimension_count))
        self._point_count = 0
        self._point_keys: set[bytes] = set()
        rng = np.random.default_rng([seed % 2**64])
        centre = np.where(encoder.is_categorical, rng.random(encoder.dimension_count), 0.5)
        designs = [_draw_latin_hypercube(size, encoder.dimension_count, rng) for size in _DESIGN_SIZES]
        # A small search keeps most of its trials for the model's proposals.
        max_count = None if num_samples == -1 else max(num_samples // 3, len(warm_points) + 3)
        self._initial_points = [*warm_points, centre, *designs[0], *designs[1]][:max_count]
        self._single_report_design_size = len(warm_points) + 1 + _DESIGN_SIZES[0]

    def add_point(self, point: Array) -> None:
        """Record the point of a trial, in the order of the model's trials."""
        if self._point_count == len(self._points):
            self._points = np.vstack([self._points, np.zeros_like(self._points)])
        self._points[self._point_count] = point
        self._point_count += 1
        self._point_keys.add(_get_key(point))

    def propose_config(
        self,
        model: CurveModel,
        design_index: int,
        pending_trials: Sequence[int],
        predict_log_costs: Callable[[Array], Array] | None,
    ) -> Config | None:
        """Return the next config, or None if the search space has none left."""
        rng = np.random.default_rng([self._seed % 2**64, self._point_count])
        config_rng = Random(f"{self._seed} {self._point_count}")
        if design_index < len(self._initial_points) and (
            model.has_curves or design_index < self._single_report_design_size
        ):
            points = self._complete_points(self._initial_points[design_index][None], rng)
        elif model.observation_count > 1:
            points = self._rank_candidates(
                model, pending_trials[-_MAX_PENDING_COUNT:], predict_log_costs, rng
            )
        else:
            points = self._draw_points(1, rng)
        has_functions, rejected_keys = self._encoder.has_functions, set[bytes]()
        # One of n equally likely points is missed by 20 n draws with probability 2e-9.
        attempt_count = (
            _MAX_ATTEMPTS if has_functions else int(min(2000 + 20 * self._encoder.point_count, _MAX_ATTEMPTS))
        )
        for point in itertools.islice(self._iterate_points(points, rng), attempt_count):
            key = _get_key(point)
            # With a `sample_from`, one point can give many configs.
            if has_functions or not (key in self._point_keys or key in rejected_keys):
                config = self._encoder.decode_point(point, config_rng)
                if satisfies_constraint(config, self._constraint):
                    return config
                rejected_keys.add(key)
        if rejected_keys and (attempt_count == _MAX_ATTEMPTS or not self._point_count):
            raise ValueError(f"The constraint rejected {attempt_count:,} consecutive configs. Relax it.")
        return None

    def _iterate_points(self, ranked_points: Array, rng: np.random.Generator) -> Iterator[Array]:
        yield from ranked_points
        while True:
            yield from self._draw_points(_CANDIDATE_COUNT, rng)

    def _draw_points(self, count: int, rng: np.random.Generator) -> Array:
        return self._encoder.snap_points(rng.random((count, self._encoder.dimension_count)))

    def _complete_points(self, points: Array, rng: np.random.Generator) -> Array:
        """Return valid points, with random values for the coordinates that are NaN but active."""
        return self._encoder.snap_points(np.where(np.isnan(points), rng.random(points.shape), points))

    def _perturb_points(self, points: Array, max_scale: float, rng: np.random.Generator) -> Array:
        """Return neighbours at log-uniform distances, each of which differs in a random subset of dimensions."""
        count, dimension_count = points.shape
        scales = max_scale * 30.0 ** -rng.random((count, 1))
        moved = points + scales * rng.standard_normal(points.shape)
        moved = np.where(rng.random(points.shape) < rng.uniform(0.3, 1.3, (count, 1)), moved, points)
        # A small step never changes a category or a coarse integer, so some coordinates are drawn anew.
        moved[rng.random(points.shape) < 0.5 / (dimension_count + 1)] = math.nan
        return self._complete_points(moved, rng)

    def _rank_candidates(
        self,
        model: CurveModel,
        pending_trials: Sequence[int],
        predict_log_costs: Callable[[Array], Array] | None,
        rng: np.random.Generator,
    ) -> Array:
        model.update()
        trial_means = model.predict_trial_means(model.modelled_trials)
        best_points = self._points[model.modelled_trials[np.argsort(trial_means)[:5]]]
        refining_start = _TRIALS_PER_DIMENSION_BEFORE_REFINING * (self._encoder.dimension_count + 1)
        is_refining = self._point_count >= refining_start and self._point_count % 3 == 0

        def compute_scores(points: Array) -> Array:
            features = self._encoder.compute_features(points)
            mean, sd = model.predict_configs(features, () if model.has_curves else pending_trials)
            scores = _compute_log_expected_improvement(trial_means.min() - mean, sd)
            if model.has_curves:
                scores += _compute_crowding_penalty(
                    features, model, _REFINING_SPACING if is_refining else _SPACING
                )
            return scores - _COST_EXPONENT * predict_log_costs(features) if predict_log_costs else scores

        points = self._draw_points(_CANDIDATE_COUNT * (4 if predict_log_costs else 1), rng)
        if predict_log_costs:  # Cheap configs are more likely to become candidates.
            costs = np.exp(_COST_EXPONENT * predict_log_costs(self._encoder.compute_features(points)))
            points = points[np.argsort(rng.exponential(costs))[:_CANDIDATE_COUNT]]
        if is_refining or not model.has_curves:
            points = np.vstack(
                [points, self._perturb_points(rng.choice(best_points, _CANDIDATE_COUNT // 2), 0.5, rng)]
            )
        scores = compute_scores(points)
        for round_index in range(0 if model.has_curves else _REFINEMENT_ROUND_COUNT):
            parents = points[np.argsort(-scores)[: max(4 - round_index, 1)]]
            children = self._perturb_points(
                rng.choice(parents, _REFINEMENT_CANDIDATE_COUNT), 0.3 * 0.6**round_index, rng
            )
            points, scores = np.vstack([points, children]), np.concatenate([scores, compute_scores(children)])
        return points[np.argsort(-scores)]


def _draw_latin_hypercube(size: int, dimension_count: int, rng: np.random.Generator) -> Array:
    strata = rng.permuted(np.tile(np.arange(size), (dimension_count, 1)), axis=1).T
    return np.asarray((strata + rng.random(strata.shape)) / size)


def _get_key(point: Array) -> bytes:
    return (np.where(np.isnan(point), -9, point).round(9) + 0.0).tobytes()  # Adding 0.0 turns -0.0 into 0.0.


def _compute_log_expected_improvement(improvement: Array, sd: Array) -> Array:
    z = np.clip(improvement / sd, -1e3, 20)
    # This form of z * cdf(z) + pdf(z) does not underflow for a very negative z.
    scaled_improvement = 1 + z * math.sqrt(math.pi / 2) * special.erfcx(-z / math.sqrt(2))
    return np.asarray(np.log(sd * np.maximum(scaled_improvement, 1e-12)) - z**2 / 2)


def _compute_crowding_penalty(features: Array, model: CurveModel, spacing: float) -> Array:
    """Return a log factor below 0 for candidates close to a trial, in the parameters that matter.

    Nearly equal configs would fill every rung with the same curve. The first `_CANDIDATE_COUNT` rows of
    `features` are random; their distances set the radius, so it shrinks as the search fills the space.
    """
    weights = model.column_weights
    distances = np.sqrt(compute_squared_distances(features * weights, model.features * weights).min(1))
    radius = np.median(distances[:_CANDIDATE_COUNT]) * spacing + 1e-9
    return np.asarray(8 * np.log(np.clip(distances / radius, 1e-6, 1)))
