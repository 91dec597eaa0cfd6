"""The callbacks for XGBoost and LightGBM."""

import importlib

import numpy as np
import pytest

import tuner as tune
from tuner.schedulers import ASHAScheduler

FEATURES = np.random.default_rng(0).normal(size=(200, 4))
LABELS = FEATURES[:, 0] + np.random.default_rng(1).normal(size=200)


def train_xgboost(config):
    import xgboost

    from tuner.integration.xgboost import TuneReportCheckpointCallback

    data = [xgboost.DMatrix(FEATURES[rows], LABELS[rows]) for rows in (slice(100), slice(100, None))]
    callback = TuneReportCheckpointCallback({"rmse": "eval-rmse"}, frequency=2)
    options = {
        "evals": [(data[1], "eval")],
        "early_stopping_rounds": config["stopping_rounds"],
        "verbose_eval": False,
    }
    xgboost.train({}, data[0], 30, callbacks=[callback], **options)


def train_lightgbm(config):
    import lightgbm

    from tuner.integration.lightgbm import TuneReportCheckpointCallback

    data = [lightgbm.Dataset(FEATURES[rows], LABELS[rows]) for rows in (slice(100), slice(100, None))]
    parameters = {
        "metric": "rmse",
        "eta": 0.6,
        "verbose": -1,
        "early_stopping_round": config["stopping_rounds"] or 0,
    }
    callback = TuneReportCheckpointCallback({"rmse": "eval-rmse"}, frequency=2)
    lightgbm.train(parameters, data[0], 30, [data[1]], ["eval"], callbacks=[callback])


@pytest.mark.parametrize(("name", "trainable"), [("xgboost", train_xgboost), ("lightgbm", train_lightgbm)])
def test_each_round_is_reported_and_result_describes_final_model(run_fit, name, trainable):
    library = pytest.importorskip(name)
    callback_class = importlib.import_module(f"tuner.integration.{name}").TuneReportCheckpointCallback
    full, stopped = run_fit(trainable, {"stopping_rounds": tune.grid_search([None, 3])})
    assert full.metrics["training_iteration"] == 30 and len(full.best_checkpoints) == 15
    assert stopped.metrics["training_iteration"] < 30
    assert stopped.metrics["rmse"] == stopped.metrics_dataframe["rmse"].min()
    space = {"stopping_rounds": None}
    [pruned] = run_fit(trainable, space, metric="rmse", mode="min", scheduler=ASHAScheduler(max_t=5))
    [limited] = run_fit(trainable, space, stop={"training_iteration": 1})
    assert [result.metrics["training_iteration"] for result in (pruned, limited)] == [5, 1]
    for result in (full, stopped, pruned, limited):
        inputs = library.DMatrix(FEATURES[100:]) if name == "xgboost" else FEATURES[100:]
        errors = callback_class.get_model(result.checkpoint).predict(inputs) - LABELS[100:]
        assert np.sqrt(np.mean(errors**2)) == pytest.approx(result.metrics["rmse"], rel=1e-4)
