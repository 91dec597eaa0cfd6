"""Fits with real processes."""

import csv
import ctypes
import json
import os
import pickle
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import runtime
import tuner as tune
from tuner.controller import plan
from tuner.core import experiment

THREE_POINT_GRID = {"x": tune.grid_search([0, 1, 2])}
INCREASING_TIMEOUTS_S = (1, 5, 25, 90)  # on a busy machine, a limit can pass before a trial has got anywhere


def test_grid_runs_each_trial_in_fresh_process_and_own_directory(fit):
    def train(config):
        print("to stdout")
        print("to stderr", file=sys.stderr)
        Path("model.txt").write_text(tune.get_context().get_trial_dir())
        for step in range(2):
            tune.report({"loss": (config["x"] - 1) ** 2 + step, "nested": {"step": step}})

    results = fit(train, THREE_POINT_GRID, metric="loss", mode="min")
    best = results.get_best_result()
    assert (best.config, best.metrics["loss"], best.metrics["training_iteration"]) == ({"x": 1}, 1, 2)
    assert best.metrics["nested/step"] == best.metrics["nested"]["step"] == 1
    assert best.metrics["done"] and best.metrics["experiment_tag"] == "1_x=1"
    assert len({result.metrics["pid"] for result in results}) == results.num_terminated == 3

    directory = Path(best.path)
    assert directory.name.startswith(f"train_{best.trial_id}_1_x-1_") and best.trial_id.endswith("_00001")
    assert (directory / "model.txt").read_text() == best.path
    assert ((directory / "stdout").read_text(), (directory / "stderr").read_text()) == (
        "to stdout\n",
        "to stderr\n",
    )
    assert json.loads((directory / "params.json").read_text()) == pickle.loads(
        (directory / "params.pkl").read_bytes()
    )
    lines = [json.loads(line) for line in (directory / "result.json").read_text().splitlines()]
    assert [(line["done"], line["config"]) for line in lines] == [(False, {"x": 1}), (True, {"x": 1})]
    rows = csv.DictReader((directory / "progress.csv").read_text().splitlines())
    assert [(row["nested/step"], row["done"]) for row in rows] == [("0", "False"), ("1", "True")]
    assert len(list(directory.parent.glob("experiment_state-*.json"))) == 1


def test_returned_and_yielded_values_are_reported_even_if_zero(fit):
    def yield_values(config):
        yield from (3, 0)

    assert (
        fit(lambda config: config["x"], THREE_POINT_GRID, mode="min").get_best_result().metrics["_metric"]
        == 0
    )
    assert list(fit(yield_values).history()["_metric"]) == [3, 0]
    assert "dict of metrics, a number" in str(fit(lambda config: "good").errors[0])


def test_numpy_and_torch_values_become_numbers(fit):
    pytest.importorskip("torch")

    def train(config):
        import numpy
        import torch

        loss = torch.ones(1, requires_grad=True).sum() / 4
        return {"a": numpy.float32(0.5), "b": loss, "c": numpy.arange(2), "d": numpy.bool_(True)}

    metrics = fit(train)[0].metrics
    assert [(metrics[key], type(metrics[key])) for key in "abcd"] == [
        (0.5, float),
        (0.25, float),
        ([0, 1], list),
        (True, bool),
    ]


def test_exception_crash_or_exit_fails_only_its_trial(fit):
    def train(config):
        tune.report({"before": 1})
        {
            "raise": lambda: 1 / 0,
            "segfault": lambda: ctypes.string_at(0),
            "_exit": lambda: os._exit(0),
            "exit 3": lambda: sys.exit(3),
            "exit 0": sys.exit,
        }[config["end"]]()

    results = fit(train, {"end": tune.grid_search(["raise", "segfault", "_exit", "exit 3", "exit 0"])})
    table = results.get_dataframe()
    assert list(table["trial_status"]) == ["ERROR"] * 4 + ["TERMINATED"] and list(table["before"]) == [1] * 5
    assert isinstance(results[0].error, ZeroDivisionError) and "SIGSEGV" in str(results[1].error)
    assert table["trial_error"][0] == "ZeroDivisionError: division by zero"
    assert "SystemExit(3)" in table["trial_error"][3]
    assert "1 / 0" in Path(results[0].path, "error.txt").read_text()
    assert isinstance(pickle.loads(Path(results[0].path, "error.pkl").read_bytes()), ZeroDivisionError)


@pytest.mark.parametrize("stop", [{"deep/score": 3}, lambda trial_id, result: result["deep/score"] >= 3])
def test_stop_condition_terminates_trial_at_matching_report(fit, stop):
    def train(config):
        try:
            for step in range(1, 1000):
                Path("step").write_text(str(step))
                tune.report({"deep": {"score": step}})
        finally:
            Path("finally").touch()

    [result] = fit(train, stop=stop)
    assert (result.stop_reason, result.metrics["done"]) == ("stop_condition", True)
    assert Path(result.path, "step").read_text() == "3" and Path(result.path, "finally").exists()


def test_trainable_that_catches_system_exit_is_killed(fit):
    def train(config):
        while True:
            try:  # noqa: SIM105
                tune.report({"a": 1})
            except BaseException:
                pass

    [result] = fit(train, stop={"training_iteration": 2})
    assert (result.status, len(result.metrics_dataframe)) == ("TERMINATED", 2)


def test_misspelled_stop_key_is_refused(fit):
    with pytest.raises(ValueError, match=r"'acuracy'.*Did you mean 'accuracy'"):
        fit(lambda config: {"accuracy": 1}, stop={"acuracy": 0.5})


def test_peak_memory_is_in_the_results(fit):
    results = fit(lambda config: len(b"x" * config["size"]), {"size": tune.grid_search([1, 2**26])})
    small, large = results.get_dataframe()["peak_memory"]
    assert small < 2**24 < 2**25 < large == results[1].metrics["peak_memory"] == results[1].peak_memory


def test_many_reports_arrive_in_order(fit):
    def train(config):
        for step in range(1000):
            tune.report({"step": step})

    assert list(fit(train).history()["step"]) == list(range(1000))


def test_max_concurrent_trials_can_be_set_as_an_attribute(fit, tmp_path):
    def train(config):
        start_time = time.monotonic()
        time.sleep(0.05)
        return {"start_time": start_time, "ended": time.monotonic()}

    config = tune.TuneConfig(num_samples=4)
    config.max_concurrent_trials = 1
    table = tune.Tuner(train, tune_config=config).fit().get_dataframe()
    assert all(table["start_time"].values[1:] > table["ended"].values[:-1])


def test_reuse_actors_shares_processes_but_not_directories(fit):
    results = fit(lambda config: {"cwd": os.getcwd()}, num_samples=8, reuse_actors=True)
    assert len({result.metrics["pid"] for result in results}) < 8
    assert all(result.metrics["cwd"] == result.path for result in results)


def test_with_parameters_and_with_resources_do_not_modify_function(fit):
    def train(config, data):
        return {"sum": sum(data), **runtime.get_runtime_context().get_assigned_resources()}

    with_data = tune.with_parameters(train, data=[1, 2])
    [result] = fit(tune.with_resources(with_data, {"licence": 1}))
    assert [result.metrics[key] for key in ("sum", "CPU", "licence")] == [3, 1, 1]
    assert "licence" not in fit(with_data)[0].metrics

    results = fit(tune.with_resources(with_data, lambda config: {"CPU": config["x"] + 1}), THREE_POINT_GRID)
    assert [result.metrics.get("CPU") for result in results] == [1, 2, None]
    assert isinstance(results[2].error, runtime.exceptions.InfeasibleError)
    with pytest.raises(runtime.exceptions.InfeasibleError, match="GPU"):
        fit(tune.with_resources(with_data, {"gpu": 1}), num_samples=-1)


def test_fit_raises_deadlock_error_when_resources_stay_held(fit):
    holder = (
        runtime.remote(type("Holder", (), {"ready": lambda self: True}))
        .options(resources={"licence": 1})
        .remote()
    )
    assert runtime.get(holder.ready.remote())
    with pytest.raises(runtime.exceptions.DeadlockError, match="Holder"):
        fit(tune.with_resources(lambda config: 0, {"licence": 1}))
    runtime.kill(holder)


def test_trials_inherit_fit_priority(fit):
    assert fit(lambda config: runtime.get_runtime_context().priority, priority=7)[0].metrics["_metric"] == 7


def test_varied_values_are_found_at_any_depth(fit):
    space = {"layers": [8, tune.choice([4])], "a/b": tune.choice([{"c": 1}]), "fixed": 0}
    [trial] = fit(lambda config: 0, space).state.trials
    assert trial.evaluated_params == {"layers/1": 4, "a/b": {"c": 1}}


def test_child_bundles_limit_concurrent_trials(fit):
    def train(config):
        start_time = time.monotonic()
        runtime.get(runtime.remote(time.sleep).options(resources={"licence": 1}).remote(0.05))
        return {"start_time": start_time, "ended": time.monotonic()}

    bundles = tune.PlacementGroupFactory([{"CPU": 0.5}, {"CPU": 1, "licence": 1}])
    first, second = fit(tune.with_resources(train, bundles), num_samples=2)
    assert first.metrics["ended"] < second.metrics["start_time"]


def test_nested_fits_with_same_trainable_name_are_isolated(fit, tmp_path):
    def run_inner_fit(offset):
        def train(config):
            return {"score": config["x"] + offset}

        run = tune.RunConfig(storage_path=tmp_path, verbose=0)
        return tune.Tuner(train, param_space={"x": tune.grid_search([0, 1, 2])}, run_config=run).fit()

    def get_best_score(results):
        return results.get_best_result("score", "max").metrics["score"]

    in_tasks = runtime.get([runtime.remote(run_inner_fit).remote(offset) for offset in range(6)])
    assert list(map(get_best_score, in_tasks)) == [2, 3, 4, 5, 6, 7]
    assert len({results.experiment_path for results in in_tasks}) == 6
    with ThreadPoolExecutor(3) as pool:
        assert list(map(get_best_score, pool.map(run_inner_fit, range(3)))) == [2, 3, 4]
    in_trials = fit(lambda config: {"best": get_best_score(run_inner_fit(config["x"]))}, THREE_POINT_GRID)
    assert list(in_trials.get_dataframe()["best"]) == [2, 3, 4]


def test_seed_gives_same_results_at_any_concurrency(fit):
    def train(config):
        import numpy

        return {"python": random.random(), "numpy": numpy.random.rand()}

    def get_table(**options):
        results = fit(train, {"x": tune.uniform(0, 1)}, num_samples=4, **options)
        return results.get_dataframe()[["config/x", "python", "numpy"]]

    first = get_table(seed=1, max_concurrent_trials=1)
    assert first.equals(get_table(seed=1)) and first.equals(get_table(seed=1, reuse_actors=True))
    assert (first.nunique() == 4).all() and not (first == get_table(seed=2)).any().any()


def test_nested_fits_derive_seed_from_trial(fit):
    def run_outer_trial(config):
        inner_result = tune.Tuner(
            lambda config: random.random(), param_space={"x": tune.uniform(0, 1)}
        ).fit()[0]
        return {"x": inner_result.config["x"], "drawn": inner_result.metrics["_metric"]}

    first, second = (
        fit(run_outer_trial, seed=3, num_samples=2).get_dataframe()[["x", "drawn"]] for _ in range(2)
    )
    assert first.equals(second) and (first.nunique() == 2).all()


def test_timeout_kills_trial_in_c_code_and_keeps_results(fit):
    def train(config):
        if config["reports"]:
            tune.report({"loss": 1})
        ctypes.PyDLL(None).sleep(100)

    space = {"reports": tune.grid_search([True, False])}
    for seconds in INCREASING_TIMEOUTS_S:
        kept, silent = fit(train, space, trial_timeout_s=f"{seconds}s", failure_config=tune.FailureConfig(-1))
        if "loss" in kept.metrics:
            break
    assert (kept.status, kept.stop_reason, kept.metrics["loss"]) == ("TERMINATED", "trial_timeout", 1)
    assert silent.stop_reason == "trial_timeout"
    assert isinstance(silent.error, runtime.exceptions.TaskTimeoutError)


def test_time_budget_ends_unlimited_search(fit):
    def train(config):
        tune.report({"loss": 1})
        time.sleep(100)

    for seconds in INCREASING_TIMEOUTS_S:
        results = fit(train, num_samples=-1, time_budget_s=seconds)
        if losses := [result.metrics["loss"] for result in results if "loss" in result.metrics]:
            break
    assert {(result.status, result.stop_reason) for result in results} == {("TERMINATED", "time_budget")}
    assert set(losses) == {1} and all(os.path.isdir(result.path) for result in results)


def test_stop_all_is_polled_without_reports(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "GRACE_PERIOD_S", 0)
    start_time = tmp_path / "start_time"

    class StopOnSecondPoll:
        poll_count = 0

        def __call__(self, trial_id, result):
            return False

        def stop_all(self):
            self.poll_count += start_time.exists()
            return self.poll_count > 1  # the first may be for the trial's start

    assert (
        fit(lambda config: start_time.touch() or time.sleep(100), stop=StopOnSecondPoll())[0].stop_reason
        == "stop_all"
    )


def test_fail_fast_stops_or_raises(fit):
    def train(config):
        time.sleep(100 * config["x"])
        raise KeyError("early")

    results = fit(train, THREE_POINT_GRID, failure_config=tune.FailureConfig(fail_fast=True))
    assert results.num_errors == 1 and {result.status for result in results[1:]} == {"INTERRUPTED"}
    with pytest.raises(KeyError, match="early"):
        fit(train, THREE_POINT_GRID, failure_config=tune.FailureConfig(fail_fast="raise"))


def test_callbacks_receive_every_lifecycle_hook(fit):
    hook_names = []

    class Listener(tune.Callback):
        def __getattribute__(self, name):
            if name.startswith("on_step") or not name.startswith(("on_", "setup")):
                return object.__getattribute__(self, name)
            return lambda **info: hook_names.append(name.removeprefix("on_").removeprefix("trial_"))

    class Logger(tune.logger.LoggerCallback):
        def log_trial_result(self, iteration, trial, result):
            with open(f"{trial.path}/log", "a") as file:
                file.write(f"{result['training_iteration']} ")

        def log_trial_end(self, trial, failed=False):
            with open(f"{trial.path}/log", "a") as file:
                file.write(f"failed={failed}")

    def train(config):
        if not tune.get_checkpoint():
            os.mkdir("state")
            tune.report({"a": 1}, checkpoint=tune.Checkpoint.from_directory("state"))
            raise OSError
        tune.report({"a": 2})

    [result] = fit(train, callbacks=[Listener(), Logger()], failure_config=tune.FailureConfig(1))
    assert " ".join(hook_names) == (
        "setup start result save checkpoint recover start restore result complete experiment_end"
    )
    assert Path(result.path, "log").read_text() == "1 2 failed=False" and result.error is None


def test_callback_exception_kills_trials_and_keeps_results(fit, tmp_path):
    class Broken(tune.Callback):
        def on_trial_result(self, **info):
            raise LookupError("mine")

    def train(config):
        tune.report({"a": 1})
        time.sleep(100)

    with pytest.raises(LookupError, match="mine"):
        fit(train, callbacks=[Broken()], name="broken")
    [result] = tune.ResultGrid.from_path(tmp_path / "broken")
    assert (result.status, result.metrics["a"]) == ("INTERRUPTED", 1)
    assert not os.path.exists(f"/proc/{result.metrics['pid']}")
    with pytest.raises(LookupError, match="mine"):
        fit(lambda config: {"a": 1}, callbacks=[Broken()], name="returned")
    assert tune.ResultGrid.from_path(tmp_path / "returned")[0].status == "TERMINATED"


@pytest.mark.parametrize("appends_own_lines", [False, True])
def test_metrics_that_callbacks_add_are_in_the_trials_files(fit, appends_own_lines):
    class AddMetrics(tune.Callback):
        def on_trial_result(self, result, **info):
            result.update(loss=-result["loss"], extra={"double": 2 * result["loss"]})

    def train(config):
        for step in (1, 2):
            tune.report({"loss": step})
        for name in ("result.json", "progress.csv") if appends_own_lines else ():
            with open(name, "a") as file:
                file.write('{"own": 1}\n')

    [result] = fit(train, {"x": 1}, callbacks=[AddMetrics()])
    lines = list(map(json.loads, Path(result.path, "result.json").read_text().splitlines()))
    assert [(line["loss"], line["extra"], line["config"]) for line in lines[:2]] == [
        (-step, {"double": 2 * step}, {"x": 1}) for step in (1, 2)
    ]
    progress_text = Path(result.path, "progress.csv").read_text()
    if appends_own_lines:
        assert lines[2:] == [{"own": 1}] and progress_text.endswith('{"own": 1}\n')
    else:
        rows = csv.DictReader(progress_text.splitlines())
        assert [(row["loss"], row["extra/double"], row["done"]) for row in rows] == [
            ("-1", "2", "False"),
            ("-2", "4", "True"),
        ]
        assert tune.Result.from_path(result.path).metrics["loss"] == -2


def test_misspelled_metric_is_refused(fit, monkeypatch):
    with pytest.raises(
        ValueError, match=r"reported \['val_loss'\].*reported 'val_los'.*Did you mean 'val_loss'"
    ):
        fit(lambda config: {"val_loss": 1}, THREE_POINT_GRID, metric="val_los", mode="min")
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")
    assert fit(lambda config: {"val_loss": 1}, metric="val_los", mode="min").num_terminated == 1


def test_invalid_input_raises_before_directory_is_created(fit, tmp_path):
    captured_lock = threading.Lock()
    with pytest.raises(TypeError, match="captured_lock"):
        fit(lambda config: captured_lock.locked())
    with pytest.raises((ValueError, TypeError), match="depth"):
        fit(lambda config: 0, {"depth": {"grid_search": 3}})
    with pytest.raises(ValueError, match="report\\(metrics, checkpoint"):
        fit(lambda config: 0, checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1))
    assert not list(tmp_path.iterdir())


def test_missing_relative_path_error_has_hint(fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text("1\n")

    def train(config):
        import numpy

        return float(numpy.loadtxt("data.csv") if config["numpy"] else Path("data.csv").read_text())

    space = {"numpy": tune.grid_search([False, True])}
    for result in fit(train, space):
        assert f"{tmp_path}/data.csv" in str(result.error) and "chdir=False" in str(result.error)
    assert fit(train, space, chdir=False).num_terminated == 2


def test_existing_experiment_name_is_not_overwritten(fit):
    first = fit(lambda config: 1, name="paper/iris")
    with pytest.warns(UserWarning, match="resume=True"):
        second = fit(lambda config: 2, name="paper/iris")
    read = [tune.ResultGrid.from_path(results.experiment_path) for results in (first, second)]
    assert [results[0].metrics["_metric"] for results in read] == [1, 2]


@pytest.mark.parametrize(
    "options",
    [{}, {"trial_name_creator": lambda trial: "../x"}]
    + [
        {"trial_dirname_creator": lambda trial, name=name: name} for name in ("..", "/tmp/x", "journal.jsonl")
    ],
)
def test_trial_directories_stay_inside_experiment_directory(fit, options):
    results = fit(lambda config: 0, {"../k": tune.grid_search(["../../up", "é" * 400, "a\0\n"])}, **options)
    assert results.num_terminated == len({result.path for result in results}) == 3
    assert {Path(result.path).resolve().parent for result in results} == {Path(results.experiment_path)}


def test_searcher_that_never_suggests_times_out(fit, monkeypatch):
    class NeverSuggests(tune.Searcher):
        def suggest(self, trial_id):
            return None

        def on_trial_complete(self, trial_id, result=None, error=False):
            pass

    monkeypatch.setattr(experiment, "SUGGESTION_TIMEOUT_S", 0.1)
    with pytest.raises(tune.TuneError, match=r"Searcher\.FINISHED"):
        fit(lambda config: 0, search_alg=NeverSuggests())


def test_run_returns_experiment_analysis(fit):
    def train(config):
        for step in range(9):
            tune.report({"score": 1 / config["x"] + step})

    options = {
        "config": THREE_POINT_GRID,
        "metric": "score",
        "mode": "max",
        "stop": {"training_iteration": 2},
        "verbose": 0,
    }
    with pytest.raises(tune.TuneError, match="1 of 3 trials failed"):
        tune.run(train, **options)
    analysis = tune.run(train, **options, raise_on_failed_trial=False, max_failures=1)
    assert (analysis.best_config, analysis.best_result["score"]) == ({"x": 1}, 2)
    assert analysis.get_best_config(mode="min") == {"x": 2} and analysis.best_checkpoint is None
    assert analysis.trials[0].num_failures == 2 and str(analysis.best_trial).startswith("train_")
    assert analysis.results_df.loc[analysis.best_trial.trial_id, "score"] == 2
    assert list(analysis.dataframe("score", "min")["score"]) == [1, 0.5]
    assert [len(table) for table in analysis.trial_dataframes.values()] == [0, 2, 2]
    assert tune.ExperimentAnalysis(analysis.experiment_path).best_config == {"x": 1}


def test_misspelled_stop_key_is_refused_during_infinite_trial(fit):
    def report_forever(config):
        while True:
            tune.report({"a": 1})

    with pytest.raises(ValueError, match="Did you mean 'training_iteration'"):
        fit(report_forever, stop={"training_iterations": 3})


def test_with_resources_overrides_default_resource_request(fit):
    class CustomResources(tune.Trainable):
        @classmethod
        def default_resource_request(cls, config):
            return tune.PlacementGroupFactory([{"CPU": config["x"]}]) if config["x"] else None

        def step(self):
            return {"cpus": runtime.get_runtime_context().get_assigned_resources()["CPU"], "done": True}

    space = {"x": tune.grid_search([0, 2])}
    assert [result.metrics["cpus"] for result in fit(CustomResources, space)] == [1, 2]
    assert fit(tune.with_resources(CustomResources, {"cpu": 0.5}), space)[1].metrics["cpus"] == 0.5


def test_legacy_ray_names_work(fit):
    from tuner.air import session

    def train(config):
        session.report({"x": config["x"], "directory": session.get_trial_dir(), "id": session.get_trial_id()})

    path = fit(train, THREE_POINT_GRID, sync_config=tune.SyncConfig(sync_artifacts=True)).experiment_path
    analysis = tune.ExperimentAnalysis(path, default_metric="x", default_mode="max")
    best = tune.ResultGrid(analysis).get_best_result("x", "max")
    assert best.metrics["directory"] == analysis.best_path
    assert list(analysis.best_result_df.index) == [best.metrics["id"]]
    assert analysis.get_all_configs()[best.trial_id] == analysis.best_config


def test_reused_process_gets_fresh_parameters(fit):
    def train(config, model, data):
        model.append(1)
        data[0] += 1
        return {"seen": len(model) + data[0]}

    trainable = tune.with_parameters(train, model=[], data=np.zeros(500_000))
    table = fit(trainable, num_samples=5, reuse_actors=True).get_dataframe()
    assert list(table["seen"]) == [2] * 5 and table["pid"].nunique() < 5


def test_trial_is_killed_when_only_background_thread_reports(fit):
    def train(config):
        from tuner.worker import session

        session._EXIT_TIMEOUT_S = 0.05
        threading.Thread(target=tune.report, args=({"a": 1},)).start()
        time.sleep(100)
        raise AssertionError("it ran on")

    [result] = fit(train, stop={"a": 1})
    assert result.stop_reason == "stop_condition"
    assert not Path(result.path, "stderr").exists()
