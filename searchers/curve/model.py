"""A Gaussian process that predicts a trial's final loss from its config and the losses at its rungs.

The loss of config x at rung r is the sum of a trend over the rungs, a smooth function of (x, r), a deviation
of the trial itself that is correlated between its rungs, and noise. So the model can learn that a region of
configs starts slowly and ends well, and that one trial is better than its neighbours.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special
from scipy.linalg import lapack

from searchers.curve.encoding import Array
from searchers.curve.rungs import FINAL_RUNG, RUNG_COUNT

type Indices = NDArray[np.intp]

# The model conditions on at most this many observations, which bounds the time of a decision.
MAX_OBSERVATION_COUNT = 384
# When it exceeds that, it selects this many.
_SELECTED_OBSERVATION_COUNT = 288
# Hyperparameters are fitted again when the observations have grown by this factor, or by the limit above.
_REFIT_GROWTH = 1.2
_STEPS_PER_FIT = 10
# A decision takes as many optimizer steps as cost about the same as one step on this many observations.
_STEP_BUDGET_OBSERVATION_COUNT = 160

_RUNG_POSITIONS = np.linspace(0, 1, RUNG_COUNT)  # Rungs are equidistant in log time.
_RUNG_DISTANCES = np.abs(_RUNG_POSITIONS[:, None] - _RUNG_POSITIONS)
_TREND_COVARIANCE = 1 + np.outer(_RUNG_POSITIONS - 1, _RUNG_POSITIONS - 1)
_JITTER = 1e-7

PRIOR_VARIANCE = 0.02


class Prediction(NamedTuple):
    """The posterior of the final loss, on the scale of the transformed losses."""

    mean: Array
    sd: Array


class _Kernel:
    """The covariance function for one vector of log hyperparameters."""

    def __init__(self, parameters: Array, column_dimensions: Indices) -> None:
        values = np.exp(parameters)
        self.length_scales = values[:-6]
        (
            signal_variance,
            signal_scale,
            trial_variance,
            trial_scale,
            self.noise_variance,
            self.prior_variance,
        ) = values[-6:]
        self.column_scales = self.length_scales[column_dimensions]
        distances = math.sqrt(5) * _RUNG_DISTANCES / signal_scale
        decay = signal_variance * np.exp(-distances)
        # Covariances between rungs, and their derivatives with respect to the log of their length scale.
        self.signal_covariance = (1 + distances + distances**2 / 3) * decay
        self.signal_derivative = distances**2 * (1 + distances) / 3 * decay
        self.trial_covariance = trial_variance * np.exp(-_RUNG_DISTANCES / trial_scale)
        self.trial_derivative = self.trial_covariance * _RUNG_DISTANCES / trial_scale


class _Inputs(NamedTuple):
    """Arguments of the covariance function, one for each row."""

    features: Array
    trials: Indices  # Negative for a config that has no trial.
    rungs: Indices
    prior_effects: Array  # The prediction of the warm start's model.

    def select_rows(self, rows: slice) -> _Inputs:
        return _Inputs(*(column[rows] for column in self))  # type: ignore[arg-type]


class CurveModel:
    """Holds the trials' features and their losses by rung. Call `update` before predicting.

    `prior` is a model of earlier searches. Its prediction is a linear feature, whose weight is inferred from
    this search's observations, so a misleading one loses its influence.
    """

    def __init__(self, column_dimensions: Indices, prior: CurveModel | None = None) -> None:
        self._column_dimensions, self._prior = column_dimensions, prior
        self._dimension_count = len(set(column_dimensions.tolist()))
        self.trial_count = 0
        self._features = np.zeros((64, len(column_dimensions)))
        self._prior_effects = np.zeros((64, RUNG_COUNT))
        self._losses = np.full((64, RUNG_COUNT), math.nan)  # NaN where a trial has no observation.
        # The (trial, rung) pairs that the posterior is conditioned on, and those to add at the next update.
        self._observations: dict[tuple[int, int], None] = {}
        self._factorized_count = self._total_count = self._count_at_last_fit = 0
        self._is_stale = False
        self.has_curves = False  # Whether any observation is below the final rung.
        self._inverse_factor = np.zeros((MAX_OBSERVATION_COUNT, MAX_OBSERVATION_COUNT))
        self._parameters, _ = self._get_hyperprior()
        self._kernel = _Kernel(self._parameters, column_dimensions)
        self._optimizer: Iterator[Array | None] | None = None
        self._log_offset = math.inf

    @property
    def features(self) -> Array:
        """One row for each trial."""
        return self._features[: self.trial_count]

    @property
    def column_scales(self) -> Array:
        """The length scale of each feature column. A short one marks an important parameter."""
        return np.asarray(self._kernel.column_scales)

    @property
    def column_weights(self) -> Array:
        """The importance of each feature column, from 0.2 to 1."""
        return np.asarray(np.maximum(self.column_scales.min() / self.column_scales, 0.2))

    @property
    def observation_count(self) -> int:
        """The number of losses that were added."""
        return self._total_count

    def add_trial(self, features: Array) -> int:
        """Return the index of a new trial."""
        index = self.trial_count
        if index == len(self._features):
            self._features = np.vstack([self._features, np.zeros_like(self._features)])
            self._prior_effects = np.vstack([self._prior_effects, np.zeros_like(self._prior_effects)])
            self._losses = np.vstack([self._losses, np.full_like(self._losses, math.nan)])
        self._features[index] = features
        if self._prior:
            self._prior_effects[index] = self._prior.predict_config_effects(features[None])[0]
        self.trial_count += 1
        return index

    def add_observation(self, trial: int, rung: int, loss: float) -> None:
        """Set the loss of `trial` at `rung`. It is infinite for a trial that diverged or failed."""
        self._total_count += math.isnan(self._losses[trial, rung])
        self._losses[trial, rung] = loss
        for observed_rung in np.flatnonzero(~np.isnan(self._losses[trial])).tolist():
            self._observations[trial, observed_rung] = None
        if rung < FINAL_RUNG and not self.has_curves:
            self.has_curves, self._count_at_last_fit, self._optimizer = True, 0, None
        self._is_stale = True

    def update(self) -> None:
        """Condition on the new observations, and advance the fit of the hyperparameters."""
        if not self._is_stale:
            return
        self._is_stale = False
        if len(self._observations) > MAX_OBSERVATION_COUNT:
            self._select_observations()
        trials, rungs = np.array(list(self._observations), dtype=np.intp).T
        self._inputs = _Inputs(self._features[trials], trials, rungs, self._prior_effects[trials, rungs])
        losses = self._losses[trials, rungs]
        self._advance_optimizer(losses)
        self._extend_factor()
        self._factor = self._inverse_factor[: len(trials), : len(trials)]
        if not self.has_curves:
            self._log_offset = self._select_log_offset(losses)
        self._weights = self._factor.T @ (self._factor @ self._compute_targets(losses))
        self.modelled_trials = np.unique(trials)

    def predict_trials(self, trials: Indices) -> Prediction:
        """Predict the final losses of existing trials."""
        return self._predict_inputs(self._get_trial_inputs(trials))

    def predict_trial_means(self, trials: Indices) -> Array:
        """Return the means of `predict_trials`, which cost less than the standard deviations."""
        return np.asarray(
            self._compute_covariance(self._get_trial_inputs(trials), self._inputs) @ self._weights
        )

    def predict_configs(self, features: Array, pending_trials: Sequence[int] = ()) -> Prediction:
        """Predict the final losses of new configs. `pending_trials` reduce the variance as if they had ended."""
        prior_effects = (
            self._prior.predict_config_effects(features)[:, -1] if self._prior else np.zeros(len(features))
        )
        inputs = _Inputs(
            features, np.full(len(features), -1), np.full(len(features), FINAL_RUNG), prior_effects
        )
        return self._predict_inputs(inputs, pending_trials)

    def predict_config_effects(self, features: Array) -> Array:
        """Return the smooth part of the loss for each row of `features` and each rung."""
        correlations = _compute_matern(
            features / self.column_scales, self._inputs.features / self.column_scales
        )
        return np.asarray(
            correlations @ (self._weights[:, None] * self._kernel.signal_covariance[self._inputs.rungs])
        )

    def ignore_columns(self, is_ignored: NDArray[np.bool_]) -> None:
        """Make predictions independent of feature columns that are the same in all observations."""
        self._kernel.column_scales = np.where(is_ignored, math.inf, self.column_scales)

    def _get_trial_inputs(self, trials: Indices) -> _Inputs:
        return _Inputs(
            self._features[trials], trials, np.full(len(trials), FINAL_RUNG), self._prior_effects[trials, -1]
        )

    def _predict_inputs(self, inputs: _Inputs, pending_trials: Sequence[int] = ()) -> Prediction:
        kernel = self._kernel
        covariance = self._compute_covariance(inputs, self._inputs)
        projection = covariance @ self._factor.T
        variance = (
            _TREND_COVARIANCE[-1, -1]
            + kernel.signal_covariance[-1, -1]
            + kernel.trial_covariance[-1, -1] * self.has_curves
            + kernel.prior_variance * inputs.prior_effects**2
            - np.einsum("ij,ij->i", projection, projection)
        )
        if pending_trials:
            pending = self._get_trial_inputs(np.array(pending_trials))
            pending_projection = self._compute_covariance(pending, self._inputs) @ self._factor.T
            cross_covariance = self._compute_covariance(inputs, pending) - projection @ pending_projection.T
            pending_covariance = (
                self._compute_noisy_covariance(pending) - pending_projection @ pending_projection.T
            )
            variance -= ((cross_covariance @ _invert_cholesky_factor(pending_covariance).T) ** 2).sum(1)
        return Prediction(covariance @ self._weights, np.sqrt(np.maximum(variance, 1e-12)))

    def _compute_covariance(self, left: _Inputs, right: _Inputs) -> Array:
        kernel = self._kernel
        covariance = _compute_matern(
            left.features / kernel.column_scales, right.features / kernel.column_scales
        )
        covariance *= kernel.signal_covariance[:, right.rungs][left.rungs]
        covariance += _TREND_COVARIANCE[:, right.rungs][left.rungs]
        if self._prior:
            covariance += np.outer(kernel.prior_variance * left.prior_effects, right.prior_effects)
        if (
            self.has_curves and left.trials[0] >= 0
        ):  # Without curves, the trial's deviation is part of the noise.
            rows, columns = np.nonzero(left.trials[:, None] == right.trials)
            covariance[rows, columns] += kernel.trial_covariance[left.rungs[rows], right.rungs[columns]]
        return covariance

    def _compute_noisy_covariance(self, inputs: _Inputs) -> Array:
        covariance = self._compute_covariance(inputs, inputs)
        covariance.flat[:: len(covariance) + 1] += self._kernel.noise_variance + _JITTER
        return covariance

    def _extend_factor(self) -> None:
        """Append the new observations to the inverse Cholesky factor, in quadratic time for each."""
        start, stop = self._factorized_count, len(self._inputs.trials)
        if start == stop:
            return
        new_inputs = self._inputs.select_rows(slice(start, stop))
        schur_complement = self._compute_noisy_covariance(new_inputs)
        old_factor, projection = self._inverse_factor[:start, :start], np.zeros((stop - start, 0))
        if start:
            projection = (
                self._compute_covariance(new_inputs, self._inputs.select_rows(slice(start))) @ old_factor.T
            )
            schur_complement -= projection @ projection.T
        new_factor = _invert_cholesky_factor(schur_complement)
        self._inverse_factor[start:stop, :start] = -new_factor @ projection @ old_factor
        self._inverse_factor[start:stop, start:stop] = new_factor
        self._factorized_count = stop

    def _select_observations(self) -> None:
        """Keep the trials that are best among those that went no further than a rung, and a uniform sample."""
        losses = self._losses[: self.trial_count]
        is_observed = ~np.isnan(losses)
        highest_rungs = np.where(is_observed, np.arange(RUNG_COUNT), -1).max(1)
        priorities = np.full(self.trial_count, math.inf)
        for rung in range(RUNG_COUNT):
            trials = np.flatnonzero(highest_rungs == rung)
            priorities[trials[np.argsort(losses[trials, rung], kind="stable")]] = np.arange(len(trials))
        # The sample keeps the model aware of bad regions. Its weight equals that of one rung's best trials.
        sample = np.random.default_rng(self._total_count).permutation(np.flatnonzero(highest_rungs >= 0))
        priorities[sample] = np.minimum(priorities[sample], np.arange(len(sample)) / (1 + self.has_curves))
        latest_trial, _ = next(reversed(self._observations))
        priorities[latest_trial] = -1  # It may be waiting for a decision.
        trials = np.argsort(priorities, kind="stable")
        trials = trials[is_observed[trials].sum(1).cumsum() <= _SELECTED_OBSERVATION_COUNT]
        rows, rungs = np.nonzero(is_observed[trials])
        self._observations = dict.fromkeys(zip(trials[rows].tolist(), rungs.tolist(), strict=True))
        self._factorized_count = 0

    def _compute_targets(self, losses: Array) -> Array:
        # Losses at early rungs mix plateaus and divergence, so only their order is reliable.
        return compute_normal_scores(losses) if self.has_curves else _warp_losses(losses, self._log_offset)[0]

    def _select_log_offset(self, losses: Array) -> float:
        """Return the warping of the losses under which they are most likely."""

        def compute_log_likelihood(offset: float) -> float:
            targets, log_jacobian = _warp_losses(losses, offset)
            return log_jacobian - len(losses) / 2 * math.log(((self._factor @ targets) ** 2).sum() + 1e-12)

        return max((math.inf, 3.0, 1.0, 0.3, 0.1), key=compute_log_likelihood)

    def _get_hyperprior(self) -> tuple[Array, Array]:
        """Return the means and standard deviations of the log hyperparameters, in `_Kernel`'s order."""
        length_scale = 0.25 * math.sqrt(self._dimension_count)
        noise_variance, noise_sd = (0.02, 1.0) if self.has_curves else (0.001, 4.0)
        means = np.log(
            [length_scale] * self._dimension_count + [1.0, 2.0, 0.1, 1.0, noise_variance, PRIOR_VARIANCE]
        )
        sds = np.ones(len(means))
        sds[-2:] = noise_sd, 1.5
        return means, sds

    def _advance_optimizer(self, losses: Array) -> None:
        """Spread each fit of the hyperparameters over several decisions, so that none of them is slow."""
        last_count = self._count_at_last_fit
        is_due = self._total_count >= min(_REFIT_GROWTH * last_count, last_count + MAX_OBSERVATION_COUNT)
        step_count = math.ceil((_STEP_BUDGET_OBSERVATION_COUNT / len(losses)) ** 2)
        if self._optimizer is None and is_due:
            self._count_at_last_fit, fit_length = self._total_count, _STEPS_PER_FIT
            if not last_count:  # The first fit, possibly on a whole replayed search, can't be deferred.
                self._parameters, _ = self._get_hyperprior()
                step_count = fit_length = 2 * _STEPS_PER_FIT
            self._optimizer = self._optimize_parameters(
                self._inputs, self._compute_targets(losses), fit_length
            )
        for _ in range(step_count):
            if self._optimizer and (parameters := next(self._optimizer)) is not None:
                self._parameters, self._optimizer = parameters, None
                self._kernel, self._factorized_count = _Kernel(parameters, self._column_dimensions), 0

    def _optimize_parameters(
        self, inputs: _Inputs, targets: Array, step_count: int
    ) -> Iterator[Array | None]:
        """Maximize the posterior density with Rprop. Yield None after each step, and the result after the last."""
        means, sds = self._get_hyperprior()
        parameters, step_sizes, last_signs = self._parameters, 0.2 * sds, np.zeros(len(means))
        for step in range(step_count):
            gradient = self._compute_gradient(parameters, inputs, targets) + (parameters - means) / sds**2
            signs = np.sign(gradient)
            step_sizes = step_sizes * np.select(
                [signs * last_signs > 0, signs * last_signs < 0], [1.2, 0.5], 1
            )
            parameters, last_signs = (
                np.clip(parameters - signs * step_sizes, means - 3 * sds, means + 3 * sds),
                signs,
            )
            yield parameters if step == step_count - 1 else None

    def _compute_gradient(self, parameters: Array, inputs: _Inputs, targets: Array) -> Array:
        """Return the gradient of the negative log marginal likelihood."""
        kernel, (features, trials, rungs, prior_effects) = (
            _Kernel(parameters, self._column_dimensions),
            inputs,
        )
        scaled = features / kernel.column_scales
        distances = _compute_matern_distances(scaled, scaled)
        decay = np.exp(-distances)
        slopes = (1 + distances) * decay
        correlations = slopes + distances**2 / 3 * decay
        signal_covariance = kernel.signal_covariance[:, rungs][rungs]
        covariance = correlations * signal_covariance + _TREND_COVARIANCE[:, rungs][rungs]
        if self._prior:
            covariance += np.outer(kernel.prior_variance * prior_effects, prior_effects)
        same_trial = np.nonzero((trials[:, None] == trials) & self.has_curves)
        same_trial_rungs = rungs[same_trial[0]], rungs[same_trial[1]]
        covariance[same_trial] += kernel.trial_covariance[same_trial_rungs]
        covariance.flat[:: len(covariance) + 1] += kernel.noise_variance + _JITTER
        factor = _invert_cholesky_factor(covariance)
        # The derivative for a hyperparameter is half the sum of `sensitivity` times the covariance's derivative.
        sensitivity = factor.T @ factor
        weights = sensitivity @ targets
        sensitivity -= np.outer(weights, weights)
        weighted_slopes = sensitivity * slopes * signal_covariance
        column_gradient = (
            5 / 3 * ((scaled**2).T @ weighted_slopes.sum(1) - (scaled * (weighted_slopes @ scaled)).sum(0))
        )
        rung_indicators = np.eye(RUNG_COUNT)[rungs]
        rung_sensitivity = rung_indicators.T @ (sensitivity * correlations) @ rung_indicators
        doubled_gradient = [
            (rung_sensitivity * kernel.signal_covariance).sum(),
            (rung_sensitivity * kernel.signal_derivative).sum(),
            sensitivity[same_trial] @ kernel.trial_covariance[same_trial_rungs],
            sensitivity[same_trial] @ kernel.trial_derivative[same_trial_rungs],
            kernel.noise_variance * sensitivity.trace(),
            kernel.prior_variance * prior_effects @ sensitivity @ prior_effects,
        ]
        return np.concatenate(
            [np.bincount(self._column_dimensions, column_gradient), np.divide(doubled_gradient, 2)]
        )


def compute_normal_scores(losses: Array) -> Array:
    """Return the standard normal quantile of each loss's rank. Equal losses share their mean rank."""
    ordered = np.sort(losses)
    ranks = (np.searchsorted(ordered, losses, "left") + np.searchsorted(ordered, losses, "right") + 1) / 2
    return np.asarray(special.ndtri(ranks / (len(losses) + 1)))


def _warp_losses(losses: Array, offset: float) -> tuple[Array, float]:
    """Return standardized `log(excess + offset)` and the log Jacobian of that transform.

    `excess` is 0 for the best loss and 1 for the median. An infinite `offset` gives a linear transform.
    """
    finite_losses = losses[np.isfinite(losses)]
    if not len(finite_losses) or finite_losses.min() == finite_losses.max():
        return compute_normal_scores(losses), 0.0
    excess = losses.clip(finite_losses.min(), finite_losses.max()) - finite_losses.min()
    excess = np.minimum(excess / np.median(excess[excess > 0]), 1e6)
    warped = excess if math.isinf(offset) else np.log(excess + offset)
    log_jacobian = (0.0 if math.isinf(offset) else -warped.sum()) - len(losses) * math.log(warped.std())
    return (warped - warped.mean()) / warped.std(), float(log_jacobian)


def compute_squared_distances(left: Array, right: Array) -> Array:
    """Return the squared Euclidean distance between each row of `left` and each row of `right`."""
    distances = left @ (-2 * right.T)
    distances += np.einsum("ij,ij->i", left, left)[:, None]
    distances += np.einsum("ij,ij->i", right, right)
    return np.asarray(np.maximum(distances, 0, out=distances))


def _compute_matern_distances(left: Array, right: Array) -> Array:
    return np.sqrt(compute_squared_distances(math.sqrt(5) * left, math.sqrt(5) * right))


def _compute_matern(left: Array, right: Array) -> Array:
    """Return the Matérn 5/2 correlations between the rows of `left` and `right`."""
    distances = _compute_matern_distances(left, right)
    return np.asarray((1 + distances * (1 + distances / 3)) * np.exp(-distances))


def _invert_cholesky_factor(covariance: Array) -> Array:
    """Return the inverse of the lower Cholesky factor."""
    for jitter in (0, 1e-6, 1e-4, 1e-2, 1):  # Nearly equal configs without noise make the matrix singular.
        factor, error_code = lapack.dpotrf(
            covariance + jitter * np.eye(len(covariance)) if jitter else covariance, lower=True
        )
        if not error_code:
            return np.asarray(lapack.dtrtri(factor, lower=True, overwrite_c=True)[0])
    raise np.linalg.LinAlgError("The covariance matrix of CurveSearch's model is not positive definite.")
