"""Best validation accuracy against wall time: CurveSearch, or TPE with ASHA, on a PyTorch model."""

import os
import sys
import time

TRIAL_COUNT, EPOCH_COUNT = 60, 27
seed, log_path = int(sys.argv[1]), f"{os.environ['STORAGE']}/scores"


def train_epochs(config):
    import torch
    from sklearn.datasets import load_digits
    from torch import nn

    torch.manual_seed(seed)
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    width = config["width"]
    layers = nn.Linear(64, width), nn.ReLU(), nn.Dropout(config["dropout"]), nn.Linear(width, 10)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"], weight_decay=config["decay"])
    for _ in range(EPOCH_COUNT):
        model.train()
        for batch in torch.randperm(1200).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        accuracy = (model.eval()(images[1200:]).argmax(1) == labels[1200:]).float().mean().item()
        with open(log_path, "a") as file:
            file.write(f"{time.time()} {accuracy}\n")
        yield accuracy


def suggest_config(trial):
    trial.suggest_float("lr", 1e-5, 1, log=True)
    trial.suggest_float("decay", 1e-6, 1, log=True)
    trial.suggest_float("dropout", 0, 0.8)
    trial.suggest_int("width", 8, 512, log=True)


def run_optuna_trial(trial):
    suggest_config(trial)
    for epoch, accuracy in enumerate(train_epochs(trial.params), 1):
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return accuracy


if os.environ["PEER"] == "optuna":
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    sampler = optuna.samplers.TPESampler(seed=seed)
    optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner).optimize(
        run_optuna_trial, TRIAL_COUNT
    )
else:
    from peer import optuna_search, run_search, schedulers, start_runtime, tune

    def train(config):
        for accuracy in train_epochs(config):
            tune.report({"accuracy": accuracy})

    start_runtime()
    if "curve" in os.environ["PEER"]:
        from searchers import CurveSearch

        TRIAL_COUNT *= 3  # Its trials are shorter, so this trains about as many epochs.
        search, asha = CurveSearch(EPOCH_COUNT, seed=seed), None
        space = {
            "lr": tune.loguniform(1e-5, 1),
            "decay": tune.loguniform(1e-6, 1),
            "dropout": tune.uniform(0, 0.8),
            "width": tune.lograndint(8, 513),
        }
    else:
        search, space = (
            optuna_search.OptunaSearch(suggest_config, metric="accuracy", mode="max", seed=seed),
            {},
        )
        asha = schedulers.ASHAScheduler(max_t=EPOCH_COUNT, reduction_factor=3)
    run_search(
        train,
        space,
        metric="accuracy",
        mode="max",
        search_alg=search,
        scheduler=asha,
        num_samples=TRIAL_COUNT,
        max_concurrent_trials=2,
    )

from peer import publish_metrics  # noqa: E402

with open(log_path) as file:
    publish_metrics(scores=[list(map(float, line.split())) for line in file])
