"""XGBoost reports each boosting round, and ASHA stops the poor configs."""

import xgboost
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import tuner as tune
from tuner.integration.xgboost import TuneReportCheckpointCallback
from tuner.schedulers import ASHAScheduler

x, x_val, y, y_val = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)


def train(config):
    xgboost.train(
        {"objective": "binary:logistic", **config},
        xgboost.DMatrix(x, y),
        num_boost_round=30,
        evals=[(xgboost.DMatrix(x_val, y_val), "eval")],
        verbose_eval=False,
        callbacks=[TuneReportCheckpointCallback(frequency=10)],
    )


scheduler = ASHAScheduler(max_t=30, grace_period=10)
results = tune.Tuner(
    train,
    param_space={"eta": tune.loguniform(0.01, 1), "max_depth": tune.randint(1, 7)},
    tune_config=tune.TuneConfig(
        metric="eval-logloss", mode="min", scheduler=scheduler, num_samples=6, seed=0
    ),
).fit()
booster = TuneReportCheckpointCallback.get_model(results.get_best_result().checkpoint)

print(f"Best accuracy: {(booster.inplace_predict(x_val).round() == y_val).mean():.3f}")
