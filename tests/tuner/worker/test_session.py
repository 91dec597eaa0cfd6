"""Reports from child processes, seeds after a resume, and Trainable outside a fit."""

import multiprocessing
import os
import random
import subprocess
import sys
from pathlib import Path

import tuner as tune
from tuner.schedulers import TrialScheduler

CHILD_SOURCE = """
import itertools, os, tuner as tune
os.makedirs("state", exist_ok=True)
for step in itertools.count(2 if tune.get_checkpoint() else 1):
    metrics = {"step": step, "id": tune.get_context().get_trial_id()}
    tune.report(metrics, checkpoint=tune.Checkpoint("state"))
"""


class PauseAtFirstStep(TrialScheduler):
    def on_trial_result(self, controller, trial, result):
        return self.PAUSE if result["training_iteration"] == 1 else self.CONTINUE


def test_child_processes_report_pause_and_stop(fit):
    def train(config):
        if config["method"] == "subprocess":
            subprocess.run([sys.executable, "-c", CHILD_SOURCE], check=True)
        else:
            child = multiprocessing.get_context(config["method"]).Process(
                target=exec, args=(CHILD_SOURCE, {})
            )
            child.start()
            child.join()
        raise RuntimeError("The child exited before the end of training.")

    space = {"method": tune.grid_search(["fork", "spawn", "subprocess"])}
    for result in fit(train, space, scheduler=PauseAtFirstStep(), stop={"step": 3}):
        assert (result.error, result.stop_reason, result.metrics["id"]) == (
            None,
            "stop_condition",
            result.trial_id,
        )
        assert list(result.metrics_dataframe["iterations_since_restore"]) == [1, 1, 2]
        assert len(result.best_checkpoints) == 3


def test_resumed_trial_repeats_setup_draws_but_not_training_draws(fit):
    def train(config):
        split = random.random()
        tune.get_checkpoint()
        os.makedirs("state", exist_ok=True)
        while True:
            tune.report({"split": split, "draw": random.random()}, checkpoint=tune.Checkpoint("state"))

    options = {"scheduler": PauseAtFirstStep(), "stop": {"training_iteration": 2}, "seed": 0}
    first, second = (fit(train, **options).history() for _ in range(2))
    assert list(first[["pid", "split", "draw"]].nunique()) == [2, 1, 2]
    assert list(first["draw"]) == list(second["draw"])


def test_function_that_never_loads_its_checkpoint_is_not_paused(fit):
    def train(config):
        os.mkdir("state")
        for _ in range(2):
            tune.report({}, checkpoint=tune.Checkpoint("state"))

    [result] = fit(train, scheduler=PauseAtFirstStep())
    assert result.error is None and list(result.metrics_dataframe["iterations_since_restore"]) == [1, 2]


def test_trainable_trains_saves_and_restores_outside_fit(fit, tmp_path):
    class Counter(tune.Trainable):
        count = 0

        def step(self):
            self.count += self.config["stride"]
            return {"count": self.count}

        def save_checkpoint(self, directory):
            return {"count": self.count}

        def load_checkpoint(self, state):
            self.count = state["count"]

    original = Counter({"stride": 2})
    assert [original.train()["training_iteration"] for _ in range(2)] == [1, 2]
    saved = original.save(tmp_path / "saved")
    assert saved.metrics["count"] == 4 and Path(saved.checkpoint.path) == tmp_path / "saved"
    [result] = fit(Counter, {"stride": 2}, stop={"count": 4})
    for source in (saved, saved.checkpoint, saved.checkpoint.path, result.checkpoint, result.checkpoint.path):
        restored = Counter({"stride": 1})
        restored.restore(source)
        metrics = restored.train()
        assert [metrics[key] for key in ("count", "training_iteration", "iterations_since_restore")] == [
            5,
            3,
            1,
        ]
