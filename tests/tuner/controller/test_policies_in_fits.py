"""Searchers, schedulers and stoppers in real fits."""

import json
import math
import tempfile
import time
from pathlib import Path

import optuna
import pytest

import runtime
import tuner as tune
from searchers import BasicVariantGenerator, ConcurrencyLimiter, OptunaSearch, Repeater, Searcher
from tuner.schedulers import ASHAScheduler, HyperBandScheduler, MedianStoppingRule, PopulationBasedTraining
from tuner.stopper import ExperimentPlateauStopper, TimeoutStopper, TrialPlateauStopper
from tuner.storage.requests import Request, send_request

OBJECTIVE = {"metric": "score", "mode": "max"}


def train_linear(config):
    """Add `rate` to the score at each step. A negative rate raises at the second."""
    stored_checkpoint = tune.get_checkpoint()
    state = stored_checkpoint.get_metadata() if stored_checkpoint else {"step": 0, "score": 0}
    while state["step"] < 9:
        state = {"step": state["step"] + 1, "score": state["score"] + config["rate"]}
        if state["score"] < -1:
            raise ValueError("diverged")
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = tune.Checkpoint(directory)
            checkpoint.set_metadata(state)
            tune.report(state, checkpoint=checkpoint)


class LinearTrainable(tune.Trainable):
    def setup(self, config):
        self.state = {"step": 0, "score": 0}

    def step(self):
        self.state = {"step": self.state["step"] + 1, "score": self.state["score"] + self.config["rate"]}
        if self.state["score"] < -1:
            raise ValueError("diverged")
        return {**self.state, "done": self.state["step"] == 9}

    def save_checkpoint(self, directory):
        return self.state

    def load_checkpoint(self, state):
        self.state = state


def create_pbt(**options):
    return PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"rate": tune.uniform(4, 5)},
        **options,
    )


SCHEDULERS = {
    "asha": lambda: ASHAScheduler(max_t=9, reduction_factor=2),
    "hyperband": lambda: HyperBandScheduler(max_t=9),
    "median": lambda: MedianStoppingRule("training_iteration", grace_period=2),
    "pbt": create_pbt,
    "pbt_synch": lambda: create_pbt(synch=True),
}
RATES = {"rate": tune.grid_search([5, 4, 6, 9, 8, math.nan, -1, 1, 7, 2])}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("trainable", "max_concurrent"), [(train_linear, None), (LinearTrainable, 1)])
def test_scheduler_finds_best_trial_despite_errors_and_nan(fit, name, trainable, max_concurrent):
    checkpoint_config = tune.CheckpointConfig(num_to_keep=1)
    options = {
        "scheduler": SCHEDULERS[name](),
        "max_concurrent_trials": max_concurrent,
        "checkpoint_config": checkpoint_config,
    }
    results = fit(trainable, RATES, **options, **OBJECTIVE)
    assert results.get_best_result().metrics["score"] == 81
    assert all("diverged" in str(error) for error in results.errors)
    assert results.num_terminated + results.num_errors == 10
    history = results.history()
    assert list(history["step"]) == list(history["training_iteration"])
    if name.startswith("pbt"):
        assert not math.isnan(results[5].metrics["score"])
        lines = Path(results.experiment_path, "pbt_global.txt").read_text().splitlines()
        assert all(4 <= json.loads(line)[5]["rate"] <= 5 for line in lines)
    else:
        assert results[5].metrics["step"] < 9 and results[7].metrics["step"] < 9


def test_schedulers_finish_inside_nested_fits(fit, tmp_path):
    @runtime.remote
    def run_search(scheduler):
        tuner = tune.Tuner(
            train_linear,
            param_space={"rate": tune.grid_search([3, 1, 2, 9, 4, 5])},
            tune_config=tune.TuneConfig(scheduler=scheduler, **OBJECTIVE),
            run_config=tune.RunConfig(storage_path=tmp_path, verbose=0),
        )
        return tuner.fit().get_best_result().metrics["score"]

    assert runtime.get([run_search.remote(create()) for create in SCHEDULERS.values()]) == [81] * 5


@pytest.mark.parametrize("name", ["asha", "hyperband", "pbt"])
def test_scheduler_resumes_after_callback_error(fit, name):
    class FailingCallback(tune.Callback):
        report_count = 0

        def on_trial_result(self, **info):
            self.report_count += 1
            if self.report_count == 25:
                raise ConnectionError

    def create_options():
        searcher = None if name == "pbt" else ConcurrencyLimiter(OptunaSearch(), 2)
        return {
            "search_alg": searcher,
            "scheduler": SCHEDULERS[name](),
            "name": "run",
            "resume": True,
            **OBJECTIVE,
        }

    space = {"rate": tune.uniform(0, 9), "kind": tune.choice([dict, (1, 2)])}
    with pytest.raises(ConnectionError):
        fit(train_linear, space, num_samples=10, callbacks=[FailingCallback()], seed=0, **create_options())
    results = fit(train_linear, space, num_samples=12, seed=0, **create_options())
    assert results.num_terminated == 12
    assert results.get_best_result().metrics["step"] == 9
    assert name == "pbt" or len({result.config["rate"] for result in results}) == 12


def test_multi_objective_optuna_returns_pareto_front_and_stores_study(fit, tmp_path):
    url = f"sqlite:///{tmp_path}/study.db"
    sampler = optuna.samplers.NSGAIISampler(population_size=4, seed=0)
    searcher = OptunaSearch(metric=["size", "error"], mode=["min", "min"], sampler=sampler, storage=url)
    with pytest.warns(UserWarning, match="every config"):
        results = fit(
            lambda config: {"size": len(config["layers"]), "error": config["noise"] - len(config["layers"])},
            {"layers": tune.choice([[8], [8, 8], [8, 8, 8]]), "noise": tune.randint(0, 3)},
            search_alg=searcher,
            constraint=lambda config: config["noise"] != 0,
            num_samples=50,
        )
    assert len(results) == 6
    front = sorted((r.config["layers"], r.config["noise"]) for r in results.pareto_front())
    assert front == [([8], 1), ([8, 8], 1), ([8, 8, 8], 1)]
    assert len(optuna.load_study(study_name=None, storage=url).best_trials) == 3
    assert len(tune.Tuner.restore(results.experiment_path, lambda config: 0).fit()) == 6


def test_repeats_are_ranked_by_their_mean(fit):
    scores = {"noisy": [0, 0, 10], "stable": [4, 5, 7]}
    results = fit(
        lambda config: {"score": scores[config["model"]][config["__trial_index__"]]},
        {"model": tune.grid_search(list(scores))},
        search_alg=Repeater(BasicVariantGenerator(), 3),
        **OBJECTIVE,
    )
    best = results.get_best_result()
    assert (len(results), best.config["model"], best.metrics["score"]) == (6, "stable", 5)


def test_custom_searcher_runs_and_resumes(fit):
    class Bisection(Searcher):
        def __init__(self):
            super().__init__(metric="score", mode="max")
            self.low, self.high = 0, 16

        def suggest(self, trial_id):
            return {"x": (self.low + self.high) / 2}

        def on_trial_complete(self, trial_id, result=None, error=False):
            setattr(self, "low" if result["score"] < 0 else "high", result["config"]["x"])

    def run_search(sample_count):
        options = {"search_alg": Bisection(), "max_concurrent_trials": 1, "name": "bisection", "resume": True}
        return fit(
            lambda c: {"score": c["x"] - c["target"]}, {"target": 5}, num_samples=sample_count, **options
        )

    run_search(2)
    assert [result.config["x"] for result in run_search(4)] == [8, 4, 6, 5]


def test_stoppers_end_trials_and_experiments(fit):
    def report_plateau(config):
        for step in range(10**6):
            tune.report({"score": min(step, 3)})

    assert fit(report_plateau, stop=TrialPlateauStopper("score"))[0].metrics["training_iteration"] == 7
    results = fit(lambda config: 1, num_samples=-1, stop=ExperimentPlateauStopper("_metric", top=3))
    assert 3 <= len(results) < 9
    assert fit(report_plateau, stop=TimeoutStopper(0.3)).num_terminated == 1


@pytest.mark.parametrize("score_interval", [1, 7])
def test_asha_stops_fast_trials_at_the_first_scored_report_of_a_rung(fit, score_interval):
    def train(config):
        for step in range(1, 1000):
            score = config["scores"][step >= 40]
            tune.report({"val": {"score": score}} if step % score_interval == 0 else {"loss": 0})

    results = fit(
        train,
        {"scores": tune.grid_search([(2, 2), (1, 1), (3, 1)])},
        scheduler=ASHAScheduler(metric="val/score", mode="max", grace_period=10, max_t=200),
        max_concurrent_trials=1,
    )
    stop_steps = [result.metrics["training_iteration"] for result in results]
    assert stop_steps == ([200, 10, 40] if score_interval == 1 else [200, 14, 42])


def test_trial_between_asha_milestones_exits_cleanly_when_the_fit_is_stopped(fit):
    def train(config):
        try:
            tune.report({"score": 1})
            send_request(str(Path.cwd().parent), Request("stop"))
            while True:
                time.sleep(0.05)
                tune.report({"score": 1})
        finally:
            Path("exited").touch()

    [result] = fit(train, scheduler=ASHAScheduler(grace_period=10**6, max_t=10**6), **OBJECTIVE)
    assert Path(result.path, "exited").exists()
