import sys

from peer import ray, run_search, start_runtime, tune

fit_count, trial_count = map(int, sys.argv[1:])


@ray.remote
def run_fit(index):
    def train(config):
        return {"loss": (config["x"] - index) ** 2}

    param_space = {"x": tune.uniform(0, 1)}
    return len(
        run_search(train, param_space, f"run_search{index}", num_samples=trial_count, max_concurrent_trials=1)
    )


start_runtime()
assert sum(ray.get([run_fit.remote(index) for index in range(fit_count)])) == fit_count * trial_count
