"""An urgent search starts before the queued routine ones. Its trials inherit its priority."""

import runtime as ray
import tuner as tune

ray.init(num_cpus=1)


@ray.remote
def run_search(name):
    tune.Tuner(
        lambda config: {"loss": config["x"] ** 2},
        param_space={"x": tune.uniform(-1, 1)},
        tune_config=tune.TuneConfig(num_samples=10),
        run_config=tune.RunConfig(verbose=0),
    ).fit()
    return name


pending = [run_search.remote(f"routine {i}") for i in range(5)]
pending.append(run_search.options(priority=1).remote("urgent"))

while pending:
    [finished], pending = ray.wait(pending)
    print("finished:", ray.get(finished))
