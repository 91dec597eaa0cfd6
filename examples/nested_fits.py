"""400 tasks, each a search of 50 sequential trials, in a few processes.

No limiter is needed: only as many searches start as there are CPUs. With --limit, a custom resource
narrows that further, since a task that waits releases its CPUs but keeps its other resources.
"""

import argparse
import time

import runtime as ray
import tuner as tune

parser = argparse.ArgumentParser()
parser.add_argument("--fits", type=int, default=400)
parser.add_argument("--trials", type=int, default=50)
parser.add_argument("--limit", type=int, help="how many searches may run at once")
args = parser.parse_args()

ray.init(resources={"limit_tuners": args.limit} if args.limit else None)


@ray.remote(resources={"limit_tuners": 1} if args.limit else None)
def run_search(target):
    start_time = time.time()
    results = tune.Tuner(
        lambda config: {"loss": (config["x"] - target) ** 2},
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", num_samples=args.trials, max_concurrent_trials=1
        ),
        run_config=tune.RunConfig(verbose=0),
    ).fit()
    return results.num_terminated, start_time, time.time()


searches = ray.get([run_search.remote(i / args.fits) for i in range(args.fits)])
max_concurrency = max(sum(start <= instant < end for _, start, end in searches) for _, instant, _ in searches)
trial_count = sum(count for count, _, _ in searches)
print(f"{trial_count} trials in {len(searches)} searches, at most {max_concurrency} at once")
