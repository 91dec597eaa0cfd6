"""Compares searchers on real training with scikit-learn's digits, on four simulated workers in one process.

Prints the best validation log loss after the epoch budget: the mean over seeds, with its standard error.
"""

import argparse
import itertools
import math

import numpy as np
from policy_simulation import SearcherWithAsha, Simulation
from sklearn.datasets import load_digits

from searchers import CurveSearch, choice, lograndint, loguniform, uniform

EPOCH_COUNT, TRAINING_ROW_COUNT = 27, 1200
IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = (IMAGES / 16).astype("float32")
TRAINING_DATA = IMAGES[:TRAINING_ROW_COUNT], LABELS[:TRAINING_ROW_COUNT]
VALIDATION_DATA = IMAGES[TRAINING_ROW_COUNT:], LABELS[TRAINING_ROW_COUNT:]


def compute_log_loss(probabilities, labels):
    return float(-np.log(probabilities[np.arange(len(labels)), labels].clip(1e-7)).mean())


def train_trees(config):
    """Gradient boosting that tells odd digits from even ones. An epoch is five trees."""
    import lightgbm

    parameters = {"objective": "binary", "num_threads": 1, "verbose": -1, "bagging_freq": 1, **config}
    booster = lightgbm.Booster(
        parameters, lightgbm.Dataset(TRAINING_DATA[0], TRAINING_DATA[1] % 2, params=parameters)
    )
    while True:
        for _ in range(5):
            booster.update()
        probabilities = booster.predict(VALIDATION_DATA[0], num_threads=1)
        yield compute_log_loss(np.column_stack([1 - probabilities, probabilities]), VALIDATION_DATA[1] % 2)


def train_transformer(config):
    """One encoder layer over the eight rows of an image, with linear warm-up and cosine decay."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    width, steps_per_epoch = config["width"], 8
    step_count = EPOCH_COUNT * steps_per_epoch
    model = nn.Sequential(
        nn.Unflatten(1, (8, 8)),
        nn.Linear(8, width),
        nn.TransformerEncoderLayer(width, 2, 2 * width, config["dropout"], batch_first=True),
        nn.Flatten(),
        nn.Linear(8 * width, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"], weight_decay=config["decay"], fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(
            (step + 1) / config["warmup_steps"], (1 + math.cos(math.pi * step / step_count)) / 2
        ),
    )
    images, labels = map(torch.as_tensor, TRAINING_DATA)
    while True:
        model.train()
        for batch in torch.randint(len(labels), (steps_per_epoch, 32)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(images[batch]), labels[batch], label_smoothing=config["smoothing"]
            ).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            probabilities = model.eval()(torch.as_tensor(VALIDATION_DATA[0])).softmax(1).numpy()
        yield compute_log_loss(probabilities, VALIDATION_DATA[1])


def train_perceptron(config):
    """A network whose optimizer is a choice, with parameters that only one optimizer has."""
    from sklearn.neural_network import MLPClassifier

    model = MLPClassifier(
        [config["width"]],
        config["activation"],
        alpha=config["alpha"],
        batch_size=64,
        random_state=0,
        **config["optimizer"],
    )
    while True:
        try:
            with np.errstate(all="ignore"):
                model.partial_fit(*TRAINING_DATA, classes=range(10))
        except ValueError:  # The weights are no longer finite.
            yield from itertools.repeat(math.nan)
        yield compute_log_loss(model.predict_proba(VALIDATION_DATA[0]), VALIDATION_DATA[1])


TASKS = {
    "trees": (
        train_trees,
        {
            "learning_rate": loguniform(1e-3, 1),
            "num_leaves": lograndint(2, 64),
            "min_data_in_leaf": lograndint(2, 200),
            "feature_fraction": uniform(0.05, 1),
            "bagging_fraction": uniform(0.2, 1),
            "lambda_l2": loguniform(1e-3, 100),
        },
    ),
    "transformer": (
        train_transformer,
        {
            "lr": loguniform(1e-5, 1),
            "warmup_steps": lograndint(1, 100),
            "decay": loguniform(1e-4, 1),
            "dropout": uniform(0, 0.5),
            "smoothing": loguniform(1e-3, 0.3),
            "width": choice([8, 16, 32]),
        },
    ),
    "conditional": (
        train_perceptron,
        {
            "width": lograndint(4, 128),
            "activation": choice(["relu", "tanh", "logistic"]),
            "alpha": loguniform(1e-6, 10),
            "optimizer": choice(
                [
                    {"solver": "adam", "learning_rate_init": loguniform(1e-5, 1), "beta_1": uniform(0, 0.99)},
                    {
                        "solver": "sgd",
                        "learning_rate_init": loguniform(1e-4, 10),
                        "momentum": uniform(0, 0.99),
                    },
                ]
            ),
        },
    ),
}


class LazyCurve:
    """Trains an epoch when the simulation asks for its loss."""

    def __init__(self, losses):
        self._losses = losses

    def __len__(self):
        return EPOCH_COUNT

    def __getitem__(self, index):
        return next(self._losses)


def measure_best_loss(method, task, epoch_budget, seed):
    train, space = task
    policy = CurveSearch(EPOCH_COUNT) if method == "curve" else SearcherWithAsha(method)
    simulation = Simulation(policy, space, lambda config: LazyCurve(train(config)), seed=seed).run(
        epoch_budget
    )
    return np.nanmin(simulation.losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--methods", nargs="+", choices=["curve", "random", "optuna"], default=["curve", "random", "optuna"]
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=400)
    arguments = parser.parse_args()
    for name, method in itertools.product(arguments.tasks, arguments.methods):
        losses = [
            measure_best_loss(method, TASKS[name], arguments.epochs, seed) for seed in range(arguments.seeds)
        ]
        standard_error = np.std(losses, ddof=1) / math.sqrt(len(losses))
        print(f"{name:12} {method:7} {np.mean(losses):.4f} ± {standard_error:.4f}", flush=True)


if __name__ == "__main__":
    main()
