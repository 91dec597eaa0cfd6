"""Invalid options, and `tune.debug`. None of this starts a process."""

import csv
import json
import math
import os
import random
from pathlib import Path

import pytest

import runtime
import tuner as tune


def train(config):
    return 0


@pytest.mark.parametrize(
    ("invalid_call", "kind", "message"),
    [
        (lambda: tune.TuneConfig(num_sample=3), TypeError, "Did you mean 'num_samples'"),
        (lambda: tune.TuneConfig(stop={}), TypeError, "belongs to RunConfig"),
        (
            lambda: setattr(tune.TuneConfig(), "max_concurent_trials", 1),
            AttributeError,
            "max_concurrent_trials",
        ),
        (lambda: tune.TuneConfig(mode="minimize"), ValueError, "'min' or 'max'"),
        (lambda: tune.TuneConfig(num_samples=1.5), ValueError, "num_samples"),
        (lambda: tune.TuneConfig(time_budget_s="soon"), ValueError, "time_budget_s"),
        (lambda: tune.TuneConfig(scheduler=tune.schedulers.FIFOScheduler), TypeError, "scheduler object"),
        (lambda: tune.RunConfig(local_dir="x"), DeprecationWarning, "storage_path"),
        (lambda: tune.RunConfig(name="../up"), ValueError, "below storage_path"),
        (lambda: tune.RunConfig(name="/etc"), ValueError, "below storage_path"),
        (lambda: tune.RunConfig(resume=True), ValueError, "needs name="),
        (lambda: tune.RunConfig(stop=5), TypeError, "Stopper"),
        (lambda: tune.RunConfig(stop={"a": {"b": 1}}), ValueError, "a/b"),
        (lambda: tune.RunConfig(callbacks=[tune.Callback]), TypeError, "Callback objects"),
        (lambda: tune.RunConfig(log_to_file="../out"), ValueError, "inside the trial's directory"),
        (lambda: tune.RunConfig(progress_reporter=object()), TypeError, "CLIReporter"),
        (lambda: tune.CheckpointConfig(num_to_keep=0), ValueError, "num_to_keep"),
        (lambda: tune.FailureConfig(2, fail_fast=True), ValueError, "max_failures must be 0"),
        (lambda: tune.Tuner(train, num_samples=3), TypeError, "belongs to TuneConfig"),
        (lambda: tune.Tuner(train, config={}), TypeError, "param_space"),
        (lambda: tune.Tuner(train, tune_config={}), TypeError, "must be a tune.TuneConfig"),
        (lambda: tune.Tuner(lambda config, data: 0), TypeError, "'data'.*with_parameters"),
        (lambda: tune.Tuner(tune.with_parameters(train, data=1)), TypeError, "'data'"),
        (lambda: tune.Tuner(runtime.remote(train)), TypeError, "@remote"),
        (lambda: tune.Tuner(tune.Trainable), TypeError, "step"),
        (lambda: tune.Tuner(5), TypeError, "function of a config"),
        (lambda: tune.Tuner(train).get_results(), RuntimeError, "fit"),
        (lambda: tune.Tuner(train, run_config=tune.RunConfig(None, "s3://b")).fit(), ValueError, "mounted"),
        (lambda: tune.Tuner.restore("nowhere", train), tune.TuneError, "holds no experiment"),
        (lambda: tune.with_resources(train, {"gpus": 1}), ValueError, "Write 'gpu'"),
        (lambda: tune.with_resources(train, {"cpu": -1}), ValueError, "'cpu' needs a number"),
        (lambda: tune.run(train, metrik="a"), TypeError, "Did you mean 'metric'"),
        (lambda: tune.report(loss=1), TypeError, r'report\(\{"loss"'),
        (lambda: tune.report({}, checkpoint="directory"), TypeError, "from_directory"),
    ],
)
def test_invalid_option_is_named_in_error(invalid_call, kind, message):
    with pytest.raises(kind, match=message):
        invalid_call()


def test_report_outside_trial_warns():
    with pytest.warns(UserWarning, match="outside a trial"):
        tune.air.session.report({"loss": 1})
    assert tune.get_checkpoint() is None and tune.get_context().get_trial_id() is None


def test_searchers_are_importable_from_ray_paths():
    import searchers
    from tuner.search.optuna import OptunaSearch

    assert OptunaSearch is searchers.OptunaSearch
    assert tune.search.ConcurrencyLimiter is searchers.ConcurrencyLimiter


def test_debug_runs_one_trial_in_this_process():
    def report_forever(config):
        while True:
            tune.report({"drawn": random.random(), "cwd": os.getcwd()})

    before = os.getcwd()
    first, second = (
        tune.debug(report_forever, {"x": tune.grid_search([7, 8])}, stop={"training_iteration": 300}, seed=1)
        for _ in range(2)
    )
    assert (first.config, first.metrics["pid"], first.metrics["cwd"]) == ({"x": 7}, os.getpid(), first.path)
    assert first.metrics["drawn"] == second.metrics["drawn"] and os.getcwd() == before
    assert len(tune.Result.from_path(first.path).metrics_dataframe) == 300
    with pytest.raises(ZeroDivisionError):
        tune.debug(lambda config: 1 / 0)
    assert os.getcwd() == before and tune.get_context().get_trial_id() is None


def test_progress_csv_adds_columns_and_keeps_user_values():
    def report_new_keys(config):
        tune.report({"date": "mine"})
        for step in range(30):
            tune.report({f"new{step}": "=1+1"})

    result = tune.debug(report_new_keys)
    rows = list(csv.DictReader(Path(result.path, "progress.csv").read_text().splitlines()))
    assert (len(rows), rows[0]["date"], rows[0]["new29"]) == (31, "mine", "")
    assert (rows[-1]["new29"], rows[-1]["done"]) == ("'=1+1", "True")


def test_special_values_are_stored_exactly():
    special_values = {
        "nan": math.nan,
        "inf": [-math.inf],
        "none": None,
        "big": 2**80,
        "text": "null \ud800",
        "é": 1e-320,
    }
    for name, value in special_values.items():
        result = tune.debug(lambda config: tune.report({name: value}), {"done": False})  # noqa: B023
        line = json.loads(Path(result.path, "result.json").read_bytes())
        assert repr(tune.Result.from_path(result.path).metrics[name]) == repr(line[name]) == repr(value)
        assert (line["done"], line["config"]) == (True, {"done": False})


@pytest.mark.parametrize("reports_before", [0, 1, 3])
def test_user_result_json_and_progress_csv_are_not_overwritten(reports_before):
    def write_result_files(config):
        for step in range(4):
            if step == reports_before:
                Path("result.json").write_text("mine")
                Path("progress.csv").write_text("mine")
            if step < 3:
                tune.report({"step": step})

    result = tune.debug(write_result_files)
    assert [Path(result.path, name).read_text() for name in ("result.json", "progress.csv")] == ["mine"] * 2
    assert list(tune.Result.from_path(result.path).metrics_dataframe["step"]) == [0, 1, 2]
    if reports_before < 3:
        assert len(Path(result.path, "tuner-result.json").read_text().splitlines()) == 3 - reports_before


def test_oversized_report_is_refused():
    with pytest.raises(ValueError, match="limit is 16"):
        tune.debug(lambda config: {"text": "x" * 2**24})


@pytest.mark.parametrize(
    ("statement", "replacement"),
    [
        ("from searchers import HyperOptSearch; HyperOptSearch()", "OptunaSearch"),
        ("from tuner.search import BayesOptSearch; BayesOptSearch()", "GPSampler"),
        ("from tuner.schedulers import PB2; PB2()", "PopulationBasedTraining"),
    ],
)
def test_unsupported_ray_name_suggests_replacement(statement, replacement):
    with pytest.raises(ImportError, match=f"Use .*{replacement}"):
        exec(statement)
    assert not hasattr(tune.search, "Nothing") and not hasattr(tune.schedulers, "Nothing")
