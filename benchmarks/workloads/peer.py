"""The only lines that differ between nestune and Ray. Every workload imports `ray` and `tune` from here.

The variable PEER is "nestune" or "ray", with the suffix "_reuse" for `reuse_actors`, or the name of another peer.
"""

import json
import os
import time
from importlib import import_module
from types import SimpleNamespace

PEER = os.environ["PEER"]
STORAGE_DIRECTORY = os.environ["STORAGE"]

_MODULE_NAMES = {
    "ray": ("runtime", "ray"),
    "tune": ("tuner", "ray.tune"),
    "schedulers": ("tuner.schedulers", "ray.tune.schedulers"),
    "optuna_search": ("searchers.optuna", "ray.tune.search.optuna"),
}


def __getattr__(name):
    if name not in _MODULE_NAMES:
        raise AttributeError(name)
    if PEER == "lower_bound":
        return SimpleNamespace(report=lambda metrics: None)
    return import_module(_MODULE_NAMES[name][PEER.startswith("ray")])


def start_runtime():
    __getattr__("ray").init(num_cpus=2, include_dashboard=False)


def run_search(trainable, param_space, name=None, **tune_options):
    tune = __getattr__("tune")
    results = tune.Tuner(
        trainable,
        param_space=param_space,
        tune_config=tune.TuneConfig(reuse_actors=PEER.endswith("_reuse"), **tune_options),
        run_config=tune.RunConfig(name=name, storage_path=STORAGE_DIRECTORY, verbose=0),
    ).fit()
    assert not results.num_errors, results.errors[0]
    return results


def run_grid(trainable, grid):
    start_runtime()
    results = run_search(
        trainable, {key: __getattr__("tune").grid_search(values) for key, values in grid.items()}
    )
    assert len(results) == 24
    publish_metrics(accuracy=results.get_best_result("accuracy", "max").metrics["accuracy"])


def measure_rate(count, callback):
    start_time = time.perf_counter()
    callback()
    return count / (time.perf_counter() - start_time)


def publish_metrics(**metrics):
    print("METRICS", json.dumps(metrics), flush=True)
