"""Measures the regret of searchers on tables of real learning curves, with four workers and 500 epochs.

Prints the regret after 200 and 500 epochs, averaged over seeds and then over tables, with its standard error.
"""

import argparse
import functools
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from curve_tables import EPOCH_BUDGET, EPOCH_COUNT, WORKER_COUNT, load_tables
from msgspec.structs import replace
from policy_simulation import SearcherWithAsha, SimulatedResults, Simulation

import runtime
import tuner as tune
from searchers import CurveSearch

METHODS = {
    "curve": "CurveSearch",
    "stop": "CurveSearch, with trials that save no checkpoints",
    "unknown_max_t": "CurveSearch without max_t",
    "warm": "CurveSearch, with a warm start from a search on a sibling table",
    "misleading": "the same, with the earlier search's losses negated",
    "random": "random search with ASHA",
    "optuna": "Optuna's TPE with ASHA",
}


def run_simulation(table, seed, policy, has_checkpoints=True):
    options = {"worker_count": WORKER_COUNT, "has_checkpoints": has_checkpoints, "seed": seed}
    return Simulation(policy, table.space, table.get_curve, **options).run(EPOCH_BUDGET)


def simulate_search(*arguments, **options):
    """Return the reported losses, in order."""
    return run_simulation(*arguments, **options).losses


@functools.cache
def simulate_earlier_search(table, seed):
    return run_simulation(table, seed, CurveSearch(EPOCH_COUNT)).trials


def train(config, table, has_checkpoints, epoch_seconds):
    checkpoint = tune.get_checkpoint()
    first_epoch = int(Path(checkpoint.path, "epoch").read_text()) if checkpoint else 0
    for epoch, loss in enumerate(table.get_curve(config)[first_epoch:], first_epoch + 1):
        time.sleep(epoch_seconds * random.uniform(0.8, 1.2))
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "epoch").write_text(str(epoch))
            checkpoint = tune.Checkpoint.from_directory(directory) if has_checkpoints else None
            tune.report({"loss": loss}, checkpoint=checkpoint)


class EpochBudget(tune.Stopper):
    """Collects the reported losses, and ends the fit after `EPOCH_BUDGET` of them."""

    def __init__(self):
        self.losses = []

    def __call__(self, trial_id, result):
        self.losses.append(result["loss"])
        return False

    def stop_all(self):
        return len(self.losses) >= EPOCH_BUDGET


def fit_search(table, seed, policy, has_checkpoints=True):
    """Like `simulate_search`, through `Tuner.fit()`."""
    budget = EpochBudget()
    with tempfile.TemporaryDirectory() as directory:
        results = tune.Tuner(
            tune.with_parameters(train, table=table, has_checkpoints=has_checkpoints, epoch_seconds=0.02),
            param_space=table.space,
            tune_config=tune.TuneConfig(
                metric="loss", mode="min", search_alg=policy, num_samples=-1, seed=seed
            ),
            run_config=tune.RunConfig(storage_path=directory, stop=budget, verbose=0),
        ).fit()
    assert not results.num_errors, results.errors[0]
    return budget.losses[:EPOCH_BUDGET]


def measure_regrets(method, run_search, table, sibling_table, seed):
    warm_start = None
    if method in ("warm", "misleading"):
        sign = 1 if method == "warm" else -1
        warm_start = SimulatedResults(
            [
                replace(
                    trial, reports=[{**report, "loss": sign * report["loss"]} for report in trial.reports]
                )
                for trial in simulate_earlier_search(sibling_table, seed + 10**6)
            ]
        )
    if method in ("random", "optuna"):
        policy = SearcherWithAsha(method)
    else:
        policy = CurveSearch(None if method == "unknown_max_t" else EPOCH_COUNT, warm_start)
    losses = run_search(table, seed, policy, has_checkpoints=method != "stop")
    return table.compute_regrets(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="holds one .npz file for each table")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["curve"], help=str(METHODS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument(
        "--fit", action="store_true", help="run CurveSearch through Tuner.fit(), not in simulation"
    )
    parser.add_argument(
        "--reference-regret", type=float, default=0.191, help="print the epochs to reach this"
    )
    arguments = parser.parse_args()
    if arguments.fit:
        runtime.init(num_cpus=WORKER_COUNT)
    run_search = fit_search if arguments.fit else simulate_search
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for method in arguments.methods:
        # By table, seed and epoch.
        regrets = np.array(
            [
                [measure_regrets(method, run_search, *tables, 1000 * index + seed) for seed in seeds]
                for index, tables in enumerate(load_tables(arguments.directory))
            ]
        )
        means = regrets.mean((0, 1))
        standard_errors = np.sqrt(regrets.var(1, ddof=1).sum(0) / len(seeds)) / len(regrets)
        cells = [
            f"{epoch} epochs: {means[epoch - 1]:.3f} ± {standard_errors[epoch - 1]:.3f}"
            for epoch in (200, 500)
        ]
        reaching_epoch = next(
            (epoch for epoch, mean in enumerate(means, 1) if mean <= arguments.reference_regret), None
        )
        print(
            f"{method:14}",
            *cells,
            f"epochs to {arguments.reference_regret}: {reaching_epoch}",
            sep="   ",
            flush=True,
        )


if __name__ == "__main__":
    main()
