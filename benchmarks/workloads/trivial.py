import sys

from peer import run_search, start_runtime, tune

start_runtime()
trial_count = int(sys.argv[1])
assert (
    len(
        run_search(
            lambda config: {"loss": config["x"] ** 2}, {"x": tune.uniform(0, 1)}, num_samples=trial_count
        )
    )
    == trial_count
)
