"""Measures nestune beside its peers. Run it through scripts/benchmark, on an idle machine."""

import argparse
import sys
from functools import partial
from statistics import median

from measure import restrict_to_two_cpus, run_workload

PEERS = ("nestune", "ray", "ray_reuse", "lower_bound", "optuna", "joblib")
# The directory in `workloads/grids`, its environment, and the modules that its libraries import lazily.
GRIDS = {
    "ordinary": ("ordinary", {}, ["torch._dynamo"]),
    "pytorch": ("pytorch", {}, ["torch", "torch._dynamo", "sklearn.datasets"]),
    "keras": ("keras", {"KERAS_BACKEND": "torch"}, ["keras", "torch._dynamo", "sklearn.datasets"]),
    "keras_jax": ("keras", {"KERAS_BACKEND": "jax"}, ["keras", "sklearn.datasets"]),
    "lightning": ("lightning", {}, ["torch._dynamo"]),
    "pipeline": ("pipeline", {}, []),
    "transformer": ("transformer", {}, ["torch._dynamo"]),
}


class Benchmark:
    """Runs workloads on the selected peers, and prints each comparison on one line."""

    def __init__(self, peers, repeat_count, ray_python):
        self.peers, self._repeat_count, self._ray_python = peers, repeat_count, ray_python

    def run_once(self, peer, script, *args, **options):
        """Return the metrics of one run, or None if `peer` is not selected."""
        if ("nestune" if peer.startswith("nestune") else peer) not in self.peers:
            return None
        python = self._ray_python if peer.startswith("ray") else sys.executable
        return run_workload(python, peer, script, *args, **options)

    def run_repeatedly(self, peer, script, *args, **options):
        """Return the median of each metric over the repeats, or None if `peer` is not selected."""
        runs = [self.run_once(peer, script, *args, **options) for _ in range(self._repeat_count)]
        return runs[0] and {name: median(run[name] for run in runs) for name in runs[0]}

    @staticmethod
    def print_comparison(title, unit, metric_name, **runs):
        """Print a metric of each peer's run. A ratio above 1 means that nestune is ahead."""
        values = {peer: run[metric_name] for peer, run in runs.items() if run}
        own_value, cells = values.get("nestune"), []
        for peer, value in values.items():
            cells.append(f"{peer} {value:.5g}")
            if own_value and peer != "nestune":
                cells[-1] += f" ({own_value / value if '/s' in unit else value / own_value:.3g}x)"
        print(f"{title}, {unit}:", " | ".join(cells), flush=True)


def add_trial_rate(run, trial_count):
    return run and run | {"trial_rate": trial_count / run["seconds"]}


def measure_grid(name, benchmark):
    directory, environment, lazy_imports = GRIDS[name]
    script = f"grids/{directory}/train.py"
    benchmark.print_comparison(
        f"{name} grid",
        "s",
        "seconds",
        nestune=benchmark.run_repeatedly("nestune", script, environment=environment),
        lower_bound=benchmark.run_repeatedly(
            "lower_bound", "fork_loop.py", directory, *lazy_imports, environment=environment
        ),
        ray_reuse=benchmark.run_repeatedly("ray_reuse", script, environment=environment),
        ray=benchmark.run_once("ray", script, environment=environment),
    )


def measure_nested_fits(benchmark):
    runs = {
        peer: add_trial_rate(
            benchmark.run_once(peer, "nested.py", fit_count, trial_count, sample_memory=True),
            fit_count * trial_count,
        )
        for peer, fit_count, trial_count in [("nestune", 400, 50), ("ray", 8, 5)]
    }
    for unit, metric_name in [
        ("trials/s", "trial_rate"),
        ("processes", "process_count"),
        ("MB PSS", "megabytes"),
    ]:
        benchmark.print_comparison("nested fits", unit, metric_name, **runs)


def measure_trivial_trials(benchmark):
    def run_trials(peer, script, trial_count=5000):
        return add_trial_rate(benchmark.run_once(peer, script, trial_count), trial_count)

    print_rates = partial(benchmark.print_comparison, unit="trials/s", metric_name="trial_rate")
    ray_run = run_trials("ray_reuse", "trivial.py", 1000)
    print_rates(
        "trivial trials",
        nestune=run_trials("nestune", "trivial.py"),
        ray_reuse=ray_run,
        lower_bound=run_trials("lower_bound", "trivial_peers.py"),
    )
    print_rates(
        "trivial trials with reuse_actors",
        nestune=run_trials("nestune_reuse", "trivial.py"),
        ray_reuse=ray_run,
        **{peer: run_trials(peer, "trivial_peers.py") for peer in ("optuna", "joblib")},
    )


def measure_reports(benchmark):
    runs = {
        "nestune": benchmark.run_repeatedly("nestune", "reports.py", 20_000),
        "ray": benchmark.run_once("ray", "reports.py", 3000),
    }
    benchmark.print_comparison("reports", "reports/s", "plain_rate", **runs)
    benchmark.print_comparison("reports under ASHA", "reports/s", "asha_rate", **runs)


def measure_calls(benchmark):
    runs = {peer: benchmark.run_repeatedly(peer, "calls.py") for peer in ("nestune", "ray")}
    relay_run = benchmark.run_repeatedly("lower_bound", "socket_relay.py")
    print_comparison = benchmark.print_comparison
    print_comparison("tasks, one at a time", "calls/s", "task_rate", **runs, lower_bound=relay_run)
    print_comparison("tasks, in a batch", "calls/s", "task_batch_rate", **runs)
    print_comparison("actor calls, one at a time", "calls/s", "call_rate", **runs, lower_bound=relay_run)
    print_comparison("actor calls, in a batch", "calls/s", "call_batch_rate", **runs)
    print_comparison("put of 200 MB, each dropped", "GB/s", "put_rate", **runs)
    print_comparison("put of 200 MB, all kept", "GB/s", "retained_put_rate", **runs)


def measure_startup(benchmark):
    peers = "nestune", "ray"
    runs = {peer: benchmark.run_repeatedly(peer, "one_task.py", 0) for peer in peers}
    benchmark.print_comparison("start, one task, exit", "s", "seconds", **runs)
    runs = {peer: benchmark.run_once(peer, "one_task.py", 3, sample_memory=True) for peer in peers}
    benchmark.print_comparison("idle", "MB PSS", "megabytes", **runs)


def measure_search_quality(benchmark):
    seed_counts = {
        "nestune_curve": 5,
        "nestune_curve_reuse": 5,
        "nestune": 5,
        "ray_reuse": 5,
        "optuna": 5,
        "ray": 1,
    }
    for peer, seed_count in seed_counts.items():
        runs = [benchmark.run_once(peer, "search_quality.py", seed) for seed in range(seed_count)]
        if not runs[0]:
            continue
        duration = median(run["seconds"] for run in runs)
        print(f"search quality, {peer}: {seed_count} seeds, {duration:.1f} s; mean best accuracy", end=" ")
        for time_limit in (4, 5, 6, 7.5, 10, 15, 20, 40, float("inf")):
            best_scores = [
                max(
                    (
                        score
                        for end_time, score in run["scores"]
                        if end_time - run["start_time"] <= time_limit
                    ),
                    default=0,
                )
                for run in runs
            ]
            print(f"{sum(best_scores) / seed_count:.4f} at {time_limit} s;", end=" ")
        print("by seed:", *(f"{score:.4f}" for score in best_scores), flush=True)


SUITES = {
    **{name: partial(measure_grid, name) for name in GRIDS},
    "nested": measure_nested_fits,
    "trivial": measure_trivial_trials,
    "reports": measure_reports,
    "calls": measure_calls,
    "start": measure_startup,
    "quality": measure_search_quality,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", choices=SUITES, metavar="SUITE", help="of %(choices)s; default: all"
    )
    parser.add_argument(
        "--peers",
        type=lambda text: text.split(","),
        default=PEERS,
        help=f"a comma-separated subset of {','.join(PEERS)}; default: all. Grids take minutes on plain ray",
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs of each short workload, for the median")
    parser.add_argument("--ray-python", help="the interpreter of an environment that has Ray")
    arguments = parser.parse_args()
    if unknown_peers := set(arguments.peers) - set(PEERS):
        parser.error(f"--peers must be among {', '.join(PEERS)}, got {', '.join(sorted(unknown_peers))}")
    if not arguments.ray_python and {"ray", "ray_reuse"} & set(arguments.peers):
        parser.error("the peers ray and ray_reuse need --ray-python")
    restrict_to_two_cpus()
    benchmark = Benchmark(arguments.peers, max(1, arguments.repeats), arguments.ray_python)
    for name in arguments.suites or SUITES:
        SUITES[name](benchmark)


if __name__ == "__main__":
    main()
