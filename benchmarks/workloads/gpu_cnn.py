"""16 trials of a small convolutional network on one GPU. Argument: the GPU request, or "loop" for no tuner."""

import json
import sys
import time

import peer
import torch
from torch import nn

TRIAL_COUNT, STEP_COUNT, STEPS_PER_REPORT = 16, 1000, 100
LEARNING_RATES = [0.001 * (index + 1) for index in range(TRIAL_COUNT)]
if sys.argv[1] != "loop":
    from peer import ray, tune


def train(config, report=None):
    report = report or tune.report
    started_at = time.time()
    torch.ones(1, device="cuda").item()
    context_at = time.time()
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)),
    ).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    images, labels = torch.randn(64, 1, 28, 28, device="cuda"), torch.randint(10, (64,), device="cuda")
    for step in range(1, STEP_COUNT + 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        if step == 1:
            loss.item()
            times = {"started_at": started_at, "context_at": context_at, "first_step_at": time.time()}
        if step % STEPS_PER_REPORT == 0:
            report({"loss": loss.item(), "reported_at": time.time(), **times})


if sys.argv[1] == "loop":
    trials = [{} for _ in LEARNING_RATES]
    for learning_rate, metrics in zip(LEARNING_RATES, trials, strict=True):
        train({"lr": learning_rate}, metrics.update)
else:
    ray.init(include_dashboard=False)
    trainable = tune.with_resources(
        train, {"cpu": 1, "gpu": "auto" if sys.argv[1] == "auto" else float(sys.argv[1])}
    )
    results = tune.Tuner(
        trainable,
        param_space={"lr": tune.grid_search(LEARNING_RATES)},
        tune_config=tune.TuneConfig(reuse_actors=peer.PEER.endswith("_reuse")),
        run_config=tune.RunConfig(storage_path=peer.STORAGE_DIRECTORY, verbose=0),
    ).fit()
    assert not results.errors, results.errors[0]
    trials = [result.metrics for result in results]
keys = ("started_at", "context_at", "first_step_at", "reported_at")
print("METRICS", json.dumps({"trials": [{key: metrics[key] for key in keys} for metrics in trials]}))
