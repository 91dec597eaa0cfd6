"""LightGBM with its own early stopping: each trial ends with the score and the model of its best round."""

import lightgbm
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import tuner as tune
from tuner.integration.lightgbm import TuneReportCheckpointCallback

x, x_val, y, y_val = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)


def train(config):
    lightgbm.train(
        {"objective": "binary", "verbose": -1, **config},
        lightgbm.Dataset(x, y),
        num_boost_round=60,
        valid_sets=[lightgbm.Dataset(x_val, y_val)],
        valid_names=["eval"],
        callbacks=[lightgbm.early_stopping(5, verbose=False), TuneReportCheckpointCallback()],
    )


results = tune.Tuner(
    train,
    param_space={"learning_rate": tune.loguniform(0.03, 1), "num_leaves": tune.lograndint(2, 32)},
    tune_config=tune.TuneConfig(metric="eval-binary_logloss", mode="min", num_samples=4, seed=0),
).fit()
booster = TuneReportCheckpointCallback.get_model(results.get_best_result().checkpoint)

print(f"Best accuracy: {(booster.predict(x_val).round() == y_val).mean():.3f}")
