"""Whole-process times of a 16-trial search on one GPU, for nestune, Ray and a plain loop.

python benchmarks/gpu_search.py loop nestune:1 nestune:0.25 nestune:auto
python benchmarks/gpu_search.py --python RAY_PYTHON ray:1 ray_reuse:1
"""

import argparse
import subprocess
import sys
from itertools import pairwise
from statistics import median

from measure import run_workload


def describe_trials(trials):
    """Return the median duration of each phase of a trial, and the peak number of concurrent trials."""
    phases = {
        "CUDA context": [trial["context_at"] - trial["started_at"] for trial in trials],
        "first step": [trial["first_step_at"] - trial["context_at"] for trial in trials],
        "other steps": [trial["reported_at"] - trial["first_step_at"] for trial in trials],
    }
    concurrency = max(
        sum(other["started_at"] <= trial["started_at"] < other["reported_at"] for other in trials)
        for trial in trials
    )
    if concurrency == 1:
        ordered = sorted(trials, key=lambda trial: trial["started_at"])
        phases["gap to the next trial"] = [
            second["started_at"] - first["reported_at"] for first, second in pairwise(ordered)
        ]
    durations = ", ".join(f"{name} {median(seconds):.3f} s" for name, seconds in phases.items())
    return f"{concurrency} at once; {durations}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "settings", nargs="+", help='"loop", or a peer and a GPU request, such as nestune:0.25'
    )
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    for setting in arguments.settings:
        peer, _, request = setting.rpartition(":")
        runs = [run_workload(arguments.python, peer, "gpu_cnn.py", request) for _ in range(arguments.repeats)]
        seconds = " ".join(f"{run['seconds']:.1f}" for run in runs)
        print(f"{setting}: {seconds} s ({describe_trials(runs[-1]['trials'])})", flush=True)


if __name__ == "__main__":
    main()
