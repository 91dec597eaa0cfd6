"""Tune train.py without changing it: the config becomes arguments, and metrics are parsed from its output."""

from pathlib import Path

import tuner as tune
from tuner.schedulers import ASHAScheduler

script = Path(__file__).with_name("train.py")

results = tune.Tuner(
    tune.command(
        ["python", script, "--lr", "{lr}", "--width", "{width}"],
        metrics={"accuracy": r"val_acc=(\S+)", "loss": r"loss=(\S+)"},
    ),
    param_space={"lr": tune.grid_search([1e-2, 1e-4]), "width": tune.grid_search([64, 16])},
    tune_config=tune.TuneConfig(metric="accuracy", mode="max", scheduler=ASHAScheduler(max_t=16)),
).fit()

best = results.get_best_result()
print(f"Best accuracy: {best.metrics['accuracy']:.3f} with {best.config}")
