"""Compares searchers on test functions, with one report for each trial and one worker.

Usage: functions.py [--seeds N] [--trials N] [--methods curve tpe gp]
Prints the median over seeds of the best trial's true excess over the minimum, with its quartiles.
"""

import argparse
import math

import numpy as np
from policy_simulation import Simulation

import searchers

HARTMANN_WEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
HARTMANN_SCALES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
HARTMANN_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def compute_branin(config):
    x, y = config.values()
    valley = y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10 - 5 / (4 * math.pi)


def compute_hartmann(config):
    point = np.array(list(config.values()))
    return 3.32237 - HARTMANN_WEIGHTS @ np.exp(-(HARTMANN_SCALES * (point - HARTMANN_CENTRES) ** 2).sum(1))


def compute_rosenbrock(config):
    point = np.array(list(config.values()))
    return (100 * (point[1:] - point[:-1] ** 2) ** 2 + (1 - point[:-1]) ** 2).sum()


def compute_ackley(config):
    point = np.array(list(config.values()))
    return (
        20
        + math.e
        - 20 * math.exp(-0.2 * (point**2).mean() ** 0.5)
        - math.exp(np.cos(2 * math.pi * point).mean())
    )


def compute_categorical(config):
    """The best rate depends on one category, and two more categories add a penalty."""
    optimizer = "abcd".index(config["optimizer"])
    return (
        (math.log10(config["rate"]) + 1.5 + 0.8 * optimizer) ** 2
        + [0.6, 0.3, 0.0, 0.9][optimizer]
        + [0.4, 0.0, 0.8, 0.2, 0.5]["vwxyz".index(config["activation"])]
        + 0.3 * (config["norm"] is None)
        + 0.05 * (config["depth"] - 7) ** 2
        + 2 * (config["dropout"] - 0.15) ** 2
    )


def create_box(dimension_count, lower, upper):
    return {f"x{index}": searchers.uniform(lower, upper) for index in range(dimension_count)}


CATEGORICAL_SPACE = {
    "optimizer": searchers.choice(list("abcd")),
    "activation": searchers.choice(list("vwxyz")),
    "norm": searchers.choice([None, "batch", "layer"]),
    "depth": searchers.randint(1, 11),
    "rate": searchers.loguniform(1e-5, 1),
    "dropout": searchers.uniform(0, 0.8),
}
# Each has a search space, a function whose minimum is 0, and the standard deviation of the noise.
# No minimum is at the centre of its space, which is the first trial of CurveSearch.
TASKS = {
    "Branin, 2 dimensions": (
        {"x": searchers.uniform(-5, 10), "y": searchers.uniform(0, 15)},
        compute_branin,
        0,
    ),
    "Hartmann, 6": (create_box(6, 0, 1), compute_hartmann, 0),
    "Rosenbrock, 4": (create_box(4, -5, 10), compute_rosenbrock, 0),
    "Ackley, 5": (create_box(5, -10, 30), compute_ackley, 0),
    "Hartmann, 6, noisy": (create_box(6, 0, 1), compute_hartmann, 0.1),
    "Categorical, 6": (CATEGORICAL_SPACE, compute_categorical, 0),
}


def run_search(method, space, compute_loss, trial_count, seed):
    if method == "curve":
        Simulation(
            searchers.CurveSearch(),
            space,
            lambda config: [compute_loss(config)],
            worker_count=1,
            has_checkpoints=False,
            num_samples=trial_count,
            seed=seed,
        ).run()
        return
    import optuna

    sampler = {"tpe": optuna.samplers.TPESampler, "gp": optuna.samplers.GPSampler}[method](seed=seed)
    search = searchers.Search(space, searchers.OptunaSearch(sampler=sampler), "loss", "min", trial_count)
    for trial_id in map(str, range(trial_count)):
        search.on_complete(trial_id, {"loss": compute_loss(search.suggest(trial_id).config)})


def measure_excesses(method, task, trial_count, seed):
    """Return, after each trial, the noise-free value of the trial with the best observed one."""
    space, function, noise_sd = task
    rng, true_values, observed_values = np.random.default_rng(seed), [], []

    def compute_loss(config):
        true_values.append(float(function(config)))
        observed_values.append(true_values[-1] + noise_sd * rng.standard_normal())
        return observed_values[-1]

    run_search(method, space, compute_loss, trial_count, seed)
    return [true_values[np.argmin(observed_values[: index + 1])] for index in range(trial_count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument(
        "--methods", nargs="+", choices=["curve", "tpe", "gp"], default=["curve", "tpe", "gp"]
    )
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name, task in TASKS.items():
        for method in arguments.methods:
            excesses = np.array([measure_excesses(method, task, arguments.trials, seed) for seed in seeds])
            cells = [
                "{} trials: {:.2g} ({:.2g} to {:.2g})".format(
                    count, *np.quantile(excesses[:, count - 1], [0.5, 0.25, 0.75])
                )
                for count in sorted({min(50, arguments.trials), arguments.trials})
            ]
            print(f"{name:22} {method:6}", *(f"{cell:42}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
