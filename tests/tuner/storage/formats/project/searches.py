"""The script that wrote the experiments in the `format-*` directories, each of which was its `results/`.

`python searches.py NAME...` runs or resumes them. They were written with INTERRUPT=1, which interrupts each.
"""

import dataclasses
import os
import signal
import sys
import time

import cloudpickle
import numpy as np
import optuna
from plugins import NamedMedianRule, ResultCounter

import tuner as tune
from searchers import BasicVariantGenerator, ConcurrencyLimiter, OptunaSearch, Repeater
from tuner import logger, schedulers, stopper


def interrupt_driver():
    if os.environ.get("INTERRUPT"):
        os.kill(int(os.environ["DRIVER_PID"]), signal.SIGINT)
        time.sleep(60)


def train(config, offsets=(0,)):
    for step in range(1, 4):
        tune.report({"loss": config["x"] / step + float(offsets[0])})
        if "_1_" in os.path.basename(os.getcwd())[len("train_12345678") :]:
            interrupt_driver()


@dataclasses.dataclass(repr=False)
class Scaler:
    factor: float

    def scale(self, value):
        return self.factor * value


class Linear:
    pass


class Quadratic:
    pass


def train_with_objects(config):
    if config["model"].__name__ == "Quadratic":
        interrupt_driver()
    for step in range(1, 100):
        tune.report({"loss": config["scaler"].scale(config["transform"](step))})


def double(value):
    return 2 * value


def is_long_enough(trial_id, result):
    return result["training_iteration"] >= 2


class Climber(tune.Trainable):
    def setup(self, config):
        self.state = {"scaler": Scaler(2.0), "transform": double, "heights": np.zeros(2)}

    def step(self):
        if self.iteration == 2:
            interrupt_driver()
        self.state["heights"] += self.state["scaler"].scale(self.state["transform"](1))
        return {"loss": self.config["x"], "height": self.state["heights"][0]}

    def save_checkpoint(self, directory):
        return self.state

    def load_checkpoint(self, state):
        self.state = state


class CountingSearcher(tune.Searcher):
    def __init__(self):
        super().__init__()
        self.count, self.get_value = 0, lambda count: count / 10

    def suggest(self, trial_id):
        self.count += 1
        return {"x": self.get_value(self.count)}

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass

    def save(self, path):
        with open(path, "wb") as file:
            cloudpickle.dump(vars(self), file)

    def restore(self, path):
        with open(path, "rb") as file:
            vars(self).update(cloudpickle.load(file))


def create_tuner(name, trainable, space, run_options=None, **tune_options):
    tune_options = {"num_samples": 3, "max_concurrent_trials": 1, **tune_options}
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(metric="loss", mode="min", seed=0, **tune_options),
        run_config=tune.RunConfig(name, "results", resume=True, verbose=0, **(run_options or {})),
    )


def create_optuna_tuner():
    searcher = OptunaSearch(
        sampler=optuna.samplers.NSGAIISampler(seed=1), points_to_evaluate=[{"x": 0.5, "n": 2, "kind": "a"}]
    )
    stoppers = [
        stopper.MaximumIterationStopper(7),
        stopper.TimeoutStopper(3600),
        stopper.TrialPlateauStopper("loss", 0.001, 5, 6, 0.0, "min"),
        stopper.ExperimentPlateauStopper("loss", 0.002, 9, "min", 8),
        stopper.NoopStopper(),
    ]
    run_options = {
        "stop": stopper.CombinedStopper(*stoppers),
        "callbacks": [ResultCounter("mine"), logger.JsonLoggerCallback(), logger.TBXLoggerCallback()],
        "progress_reporter": tune.CLIReporter(metric_columns=["loss"], max_progress_rows=7),
        "failure_config": tune.FailureConfig(max_failures=2),
    }
    return create_tuner(
        "optuna",
        train,
        {"x": tune.loguniform(1e-3, 1), "n": tune.qrandint(2, 8, 2), "kind": tune.choice(["a", "b"])},
        run_options,
        search_alg=ConcurrencyLimiter(searcher, 1),
        scheduler=schedulers.ASHAScheduler(max_t=12, grace_period=3, reduction_factor=2, brackets=2),
    )


def create_pbt_tuner():
    scheduler = schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=9,
        hyperparam_mutations={"x": tune.uniform(0, 1), "n": [1, 2]},
    )
    checkpoint_config = tune.CheckpointConfig(num_to_keep=1, checkpoint_frequency=1)
    run_options = {"stop": {"training_iteration": 4}, "checkpoint_config": checkpoint_config}
    return create_tuner("pbt", Climber, {}, run_options, scheduler=scheduler, num_samples=1)


def create_lambda_tuner():
    space = {
        "model": tune.grid_search([Linear, Quadratic]),
        "scaler": tune.sample_from(lambda config: Scaler(3.0)),
        "transform": tune.sample_from(lambda config: double),
    }
    return create_tuner("lambdas", train_with_objects, space, {"stop": is_long_enough}, num_samples=1)


def create_searcher_tuner():
    trainable = tune.with_parameters(train, offsets=np.array([float(os.environ.get("OFFSET", "1"))]))
    return create_tuner("searcher", trainable, {}, search_alg=CountingSearcher())


def create_repeater_tuner():
    searcher = Repeater(BasicVariantGenerator([{"x": 0.25}], random_state=3), repeat=2, set_index=False)
    scheduler = NamedMedianRule("mine")
    space = {"x": tune.quniform(0, 1, 0.25)}
    return create_tuner("repeater", train, space, search_alg=searcher, scheduler=scheduler, num_samples=2)


def create_hyperband_tuner():
    scheduler = schedulers.HyperBandScheduler(max_t=8, reduction_factor=2)
    return create_tuner("hyperband", train, {"x": tune.randn(1, 2)}, scheduler=scheduler, num_samples=1)


if __name__ == "__main__":
    os.environ["DRIVER_PID"] = str(os.getpid())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in sys.argv[1:]:
        globals()[f"create_{name}_tuner"]().fit()
