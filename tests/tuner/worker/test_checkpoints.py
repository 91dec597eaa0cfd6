"""Checkpoints, class trainables, retries and pausing, with real processes."""

import os
import random
import shutil
import signal
import tempfile
from pathlib import Path

import pandas
import pytest

import runtime
import tuner as tune
from tuner.controller.launcher import Launcher
from tuner.schedulers import TrialScheduler


def create_counting_function(steps=4, kill_at_step=None, every=1):
    def train(config):
        checkpoint = tune.get_checkpoint()
        start = int(Path(checkpoint.path, "step").read_text()) if checkpoint else 0
        for step in range(start + 1, steps + 1):
            if step == kill_at_step and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            with tempfile.TemporaryDirectory() as directory:
                Path(directory, "step").write_text(str(step))
                saved = tune.Checkpoint.from_directory(directory) if step % every == 0 else None
                tune.report({"step": step, "start": start, "x": config.get("x")}, checkpoint=saved)

    return train


def create_counting_class():
    class Counter(tune.Trainable):
        def setup(self, config, stride=1):
            self.count, self.stride, self.trials = 0, stride, 1
            self.id_in_setup = self.trial_id

        def step(self):
            self.count += self.stride
            return {
                "count": self.count,
                "before": self.iteration,
                "trials": self.trials,
                "id": self.id_in_setup,
            }

        def save_checkpoint(self, directory):
            return {"count": self.count}

        def load_checkpoint(self, state):
            self.count = state["count"]

        def reset_config(self, config):
            self.count, self.trials = 0, self.trials + 1
            return True

        def cleanup(self):
            Path(self.logdir, "cleaned").touch()

    return Counter


def list_checkpoint_numbers(result):
    return sorted(int(path.name[-6:]) for path in Path(result.path).glob("checkpoint_*"))


def test_num_to_keep_retains_best_and_latest(fit):
    [result] = fit(create_counting_function(5), checkpoint_config=tune.CheckpointConfig(2, "step", "min"))
    assert (
        list_checkpoint_numbers(result) == [0, 1, 4]
        and result.metrics["checkpoint_dir_name"] == "checkpoint_000004"
    )
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [1, 2, 5]
    with result.get_best_checkpoint("step", "min").as_directory() as directory:
        assert Path(directory, "step").read_text() == "1"
    assert Path(result.checkpoint.to_directory(f"{result.path}/copy"), "step").read_text() == "5"


def test_num_trials_to_keep_deletes_other_checkpoints(fit):
    keep = tune.CheckpointConfig(num_trials_to_keep=1)
    space = {"x": tune.grid_search([1, 3, 2])}
    results = fit(create_counting_function(2), space, metric="x", mode="max", checkpoint_config=keep)
    assert [list_checkpoint_numbers(result) for result in results] == [[], [0, 1], []] and results[
        0
    ].checkpoint is None


def test_retry_resumes_from_checkpoint_without_duplicate_steps(fit):
    [result] = fit(create_counting_function(5, kill_at_step=4, every=2), failure_config=tune.FailureConfig(1))
    table = result.metrics_dataframe
    assert list(table["training_iteration"]) == list(table["step"]) == [1, 2, 3, 4, 5]
    assert list(table["start"]) == [0, 0, 2, 2, 2] and table["time_total_s"].is_monotonic_increasing
    assert len(Path(result.path, "result.json").read_text().splitlines()) == 5
    assert len(Path(result.path, "progress.csv").read_text().splitlines()) == 6


def test_task_restarted_by_runtime_resumes_from_checkpoint(fit, monkeypatch):
    pin = Launcher.pin_function
    monkeypatch.setattr(Launcher, "pin_function", lambda self: pin(self).options(max_retries=1))
    [result] = fit(create_counting_function(5, kill_at_step=4, every=2))
    assert list(result.metrics_dataframe["start"]) == [0, 0, 2, 2, 2] and result.error is None


def test_trial_directory_loads_without_experiment(fit, tmp_path):
    [result] = fit(create_counting_function(3), {"x": 5}, checkpoint_config=tune.CheckpointConfig(1))
    alone = tune.Result.from_path(shutil.copytree(result.path, tmp_path / "elsewhere"))
    assert (alone.config, alone.status, alone.trial_id) == ({"x": 5}, "TERMINATED", result.trial_id)
    assert alone.metrics_dataframe.equals(result.metrics_dataframe)
    assert [saved.path for saved, _ in alone.best_checkpoints] == [f"{tmp_path}/elsewhere/checkpoint_000002"]


def test_retry_that_ignores_checkpoint_restarts_with_same_seed(fit):
    def train(config):
        first_time = not os.path.exists("state")
        os.makedirs("state", exist_ok=True)
        with open("draws", "a") as file:
            print(random.random(), file=file)
        for step in (1, 2, 3):
            tune.report({"step": step}, checkpoint=tune.Checkpoint.from_directory("state"))
            assert not (first_time and step == 2)

    [result] = fit(train, seed=0, failure_config=tune.FailureConfig(1))
    assert list(result.metrics_dataframe["training_iteration"]) == [1, 2, 3]
    first, second = Path(result.path, "draws").read_text().split()
    assert first == second


def test_working_directory_can_be_checkpoint(fit):
    def train(config):
        Path("weights").touch()
        for _ in range(2):
            tune.report({"a": 1}, checkpoint=tune.Checkpoint.from_directory("."))

    assert sorted(os.listdir(fit(train)[0].checkpoint.path)) == ["params.json", "params.pkl", "weights"]


def test_failed_save_leaves_no_partial_checkpoint(fit):
    class Broken(create_counting_class()):
        def save_checkpoint(self, directory):
            Path(directory, "half").touch()
            raise OSError("disk full")

    [result] = fit(Broken, stop={"count": 1})
    assert "disk full" in str(result.error) and result.checkpoint is None
    assert not list(Path(result.path).glob("*checkpoint*")) and Path(result.path, "cleaned").exists()


@pytest.mark.parametrize("stop", [{"training_iteration": 5}, lambda trial_id, result: result["count"] >= 50])
def test_class_saves_at_frequency_and_at_end(fit, stop):
    every_second = tune.CheckpointConfig(checkpoint_frequency=2)
    [result] = fit(
        tune.with_parameters(create_counting_class(), stride=10), stop=stop, checkpoint_config=every_second
    )
    assert [metrics["count"] for _, metrics in result.best_checkpoints] == [20, 40, 50]
    assert (result.metrics["before"], result.metrics["id"]) == (4, result.trial_id)
    assert Path(result.path, "cleaned").exists()


def test_callback_can_request_checkpoint(fit):
    class SaveSecond(tune.Callback):
        def on_trial_result(self, result, **info):
            result["should_checkpoint"] = result["count"] == 2

    never = tune.CheckpointConfig(checkpoint_at_end=False)
    [result] = fit(
        create_counting_class(), stop={"count": 4}, callbacks=[SaveSecond()], checkpoint_config=never
    )
    assert [metrics["count"] for _, metrics in result.best_checkpoints] == [2]


def test_reuse_actors_resets_the_same_object(fit):
    results = fit(create_counting_class(), stop={"count": 2}, num_samples=6, reuse_actors=True)
    assert max(result.metrics["trials"] for result in results) > 1
    assert {(result.metrics["count"], result.metrics["before"]) for result in results} == {(2, 1)}


class PauseAtEveryReport(TrialScheduler):
    def on_trial_result(self, controller, trial, result):
        return self.PAUSE


@pytest.mark.parametrize("make", [create_counting_function, create_counting_class])
def test_paused_trial_exits_and_resumes_from_checkpoint(fit, make):
    results = fit(
        make(),
        scheduler=PauseAtEveryReport(),
        num_samples=2,
        max_concurrent_trials=1,
        stop={"training_iteration": 3},
    )
    for result in results:
        table = result.metrics_dataframe
        assert list(table["step" if "step" in table else "count"]) == [1, 2, 3]
        assert list(table["iterations_since_restore"]) == [1, 1, 1] and table["pid"].nunique() == 3


def test_clone_uses_checkpoint_retained_by_scheduler(fit):
    class CloneOnce(TrialScheduler):
        source = None

        def on_trial_result(self, controller, trial, result):
            if (trial.index, result["step"]) == (0, 2):
                self.source = trial.checkpoint
                controller.keep_checkpoint(self.source)
            if (trial.index, result["step"]) == (1, 1):
                controller.clone_trial(trial, self.source, {"x": 99})
                controller.release_checkpoint(self.source)
            return self.CONTINUE

    source, clone = fit(
        create_counting_function(4),
        {"x": tune.grid_search([1, 2])},
        scheduler=CloneOnce(),
        max_concurrent_trials=1,
        checkpoint_config=tune.CheckpointConfig(1),
    )
    table = clone.metrics_dataframe
    assert list(table["training_iteration"]) == list(table["step"]) == [1, 3, 4]
    assert list(table["config/x"]) == list(table["x"]) == [2, 99, 99] and clone.config == {"x": 99}
    assert list_checkpoint_numbers(source) == [3]


def test_metadata_is_copied_with_checkpoint(tmp_path):
    (tmp_path / "saved").mkdir()
    checkpoint = tune.Checkpoint.from_directory(tmp_path / "saved")
    assert checkpoint.get_metadata() == {}
    checkpoint.set_metadata({"a": 1})
    checkpoint.update_metadata({"b": 2})
    assert tune.Checkpoint(checkpoint.to_directory(tmp_path / "copy")).get_metadata() == {"a": 1, "b": 2}
    with pytest.raises(FileNotFoundError, match="not a directory"):
        tune.Checkpoint(tmp_path / "missing").to_directory(tmp_path / "other")


@pytest.mark.parametrize("killed_between", [False, True])
def test_report_before_get_checkpoint_loses_no_step(fit, killed_between):
    def train(config):
        tune.report({"step": 0})
        if killed_between and os.path.exists("state") and not os.path.exists("killed"):
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        for step in (3, 4) if tune.get_checkpoint() else (1, 2):
            os.makedirs("state", exist_ok=True)
            tune.report({"step": step}, checkpoint=tune.Checkpoint("state"))
        assert step == 4

    [result] = fit(train, failure_config=tune.FailureConfig(2))
    lines = pandas.read_json(f"{result.path}/result.json", lines=True)
    for table in (result.metrics_dataframe, lines, pandas.read_csv(f"{result.path}/progress.csv")):
        assert list(table["step"]) == [0, 1, 2, 3, 4] and list(table["training_iteration"]) == [1, 2, 3, 4, 5]
        assert list(table["done"]) == [False] * 4 + [True]
    assert not list(Path(result.path).glob(".earlier*"))


def test_retry_with_no_remaining_steps_keeps_checkpoint_result(fit):
    def train(config):
        tune.report({"step": 0})
        if not tune.get_checkpoint():
            os.mkdir("state")
            tune.report({"step": 1}, checkpoint=tune.Checkpoint("state"))
            raise OSError

    [result] = fit(train, failure_config=tune.FailureConfig(1))
    assert result.metrics["step"] == 1 and list(result.metrics_dataframe["step"]) == [0, 1]
    assert list(pandas.read_csv(f"{result.path}/progress.csv")["done"]) == [False, True]


def test_old_checkpoint_is_deleted_after_fsync(fit, monkeypatch):
    def train(config):
        synced, fsync = [], os.fsync
        os.fsync = lambda descriptor: (synced.append(os.fstat(descriptor).st_ino), fsync(descriptor))
        create_counting_function(steps=2)(config)
        newest = Path("checkpoint_000001")
        assert {path.stat().st_ino for path in (newest / "step", newest, newest.parent)} <= set(synced)

    order, remove = [], runtime.files.remove
    monkeypatch.setattr(os, "fsync", lambda _: order.append("sync"))
    monkeypatch.setattr(runtime.files, "remove", lambda path: (order.append("remove"), remove(path)))
    assert not fit(train, checkpoint_config=tune.CheckpointConfig(num_to_keep=1)).errors
    assert order == ["sync", "remove"]
