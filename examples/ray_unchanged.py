"""A program written for Ray, which runs on nestune as it is.

nestune run-ray examples/ray_unchanged.py
"""

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler


def train(config):
    for epoch in range(1, 9):
        tune.report({"loss": (config["x"] - 2) ** 2 + 1 / epoch})


ray.init()
results = tune.Tuner(
    train,
    param_space={"x": tune.grid_search([0, 1, 2, 3])},
    tune_config=tune.TuneConfig(metric="loss", mode="min", scheduler=ASHAScheduler(max_t=8)),
).fit()
print("Best config:", results.get_best_result().config)
