import numpy as np
import pytest

from searchers.curve import model as model_module
from searchers.curve.model import CurveModel

COLUMN_DIMENSIONS = np.array([0, 1, 1, 2])


def create_model(trial_count, prior=None, update_interval=None):
    rng, model = np.random.default_rng(0), CurveModel(COLUMN_DIMENSIONS, prior)
    for index in range(trial_count):
        features = rng.random(4)
        trial = model.add_trial(features)
        for rung in range(1 + index % 4):
            model.add_observation(trial, rung, (features[0] - 0.3) ** 2 - 0.05 * rung + 0.001 * rng.normal())
        if update_interval and index % update_interval == 0:
            model.update()
    model.update()
    return model


def test_gradient_matches_finite_differences():
    model = create_model(12, prior=create_model(8))
    targets = np.random.default_rng(1).normal(size=model.observation_count)

    def compute_negative_log_likelihood(parameters):
        model._kernel = model_module._Kernel(parameters, COLUMN_DIMENSIONS)
        covariance = model._compute_noisy_covariance(model._inputs)
        return (targets @ np.linalg.solve(covariance, targets) + np.linalg.slogdet(covariance)[1]) / 2

    parameters = model._parameters
    expected = [
        (
            compute_negative_log_likelihood(parameters + step)
            - compute_negative_log_likelihood(parameters - step)
        )
        / 2e-5
        for step in 1e-5 * np.eye(len(parameters))
    ]
    assert model._compute_gradient(parameters, model._inputs, targets) == pytest.approx(
        expected, rel=1e-4, abs=1e-5
    )


def test_incremental_factor_inverts_covariance():
    model = create_model(70, update_interval=1)
    whitened = model._factor @ model._compute_noisy_covariance(model._inputs) @ model._factor.T
    assert np.allclose(whitened, np.eye(model.observation_count), atol=1e-6)


def test_large_search_conditions_on_bounded_subset_and_still_predicts():
    model = create_model(5000, update_interval=1000)
    assert len(model._inputs.trials) <= model_module.MAX_OBSERVATION_COUNT
    features = np.full((11, 4), 0.5)
    features[:, 0] = np.linspace(0, 1, 11)
    assert model.predict_configs(features).mean.argmin() in (2, 3, 4)


def test_pending_trial_reduces_variance_but_not_mean():
    model, features = create_model(8), np.full((1, 4), 1.5)
    pending_trial = model.add_trial(features[0])
    before, after = model.predict_configs(features), model.predict_configs(features, [pending_trial])
    assert after.mean == before.mean and after.sd < 0.75 * before.sd
