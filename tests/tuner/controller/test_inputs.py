"""Resumes with changed inputs, changed code, and an extended search space."""

import argparse
import os
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import runtime
import tuner as tune
from searchers import BasicVariantGenerator, OptunaSearch, Repeater
from tuner.schedulers import ASHAScheduler

SETTINGS = argparse.Namespace(width=1, num_samples=1)


def read_width():
    return SETTINGS.width


def train_with_arguments(config, **arguments):
    return 1


bind_parameters = partial(tune.with_parameters, train_with_arguments)


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, config):
        return self.factor


@pytest.fixture
def resume(fit):
    return partial(fit, name="run", resume=True, mode="min")


def create_class(batch_size):
    return type(
        "Model",
        (tune.Trainable,),
        {"batch_size": batch_size, "step": lambda self: {"_metric": 1, "done": True}},
    )


def create_closure(value):
    return lambda config: len([value])


@pytest.mark.parametrize(
    ("create_arguments", "expected"),
    [
        (lambda n: [bind_parameters(args=argparse.Namespace(width=n))], "args.width.*was 1, now 2"),
        (lambda n: [bind_parameters(model=Scaler(n))], "model="),
        (lambda n: [bind_parameters(data=runtime.put([n]))], "data="),
        (lambda n: [bind_parameters(root=f"/data/{n}")], "root="),
        (lambda n: [partial(train_with_arguments, fold=n)], r"partial\(fold="),
        (lambda n: [create_closure(np.full(3, n))], "variable value"),
        (lambda n: [lambda config, epochs=n: epochs], "variable epochs"),
        (lambda n: [Scaler(n)], "self.factor"),
        (lambda n: [create_class(n)], "Model.batch_size"),
        (lambda n: [train_with_arguments, {"table": pd.DataFrame([0] * 99 + [n] + [0] * 99)}], "table in param"),
        (lambda n: [train_with_arguments, {"model": tune.grid_search([Scaler(n)])}], "value of model"),
        (lambda n: [tune.command(["echo", "loss=1", str(n)], {"_metric": r"loss=(\d)"})], "command"),
    ],
)  # fmt: skip
def test_changed_input_is_refused_by_name(resume, create_arguments, expected):
    assert resume(*create_arguments(1)).num_terminated == resume(*create_arguments(1)).num_terminated == 1
    with pytest.raises(ValueError, match=expected):
        resume(*create_arguments(2))


def test_only_the_fields_that_the_code_reads_are_inputs(resume, monkeypatch, tmp_path):
    def train(config):
        return read_width()

    resume(train)
    monkeypatch.setattr(SETTINGS, "num_samples", 2)
    resume(train)
    monkeypatch.setattr(SETTINGS, "width", 2)
    with pytest.raises(ValueError, match=r"allow_changed_inputs=\['test_inputs.SETTINGS.width'\]"):
        tune.Tuner.restore(tmp_path / "run", train).fit()
    assert len(resume(train, num_samples=2, allow_changed_inputs=["test_inputs.SETTINGS"])) == 2


def test_changed_max_t_is_refused(resume):
    resume(train_with_arguments, scheduler=ASHAScheduler(max_t=4))
    with pytest.raises(ValueError, match=r"scheduler\.max_t: was 4, now 8"):
        resume(train_with_arguments, scheduler=ASHAScheduler(max_t=8))


def test_data_file_is_compared_by_content_but_output_file_is_not(resume, tmp_path):
    def train(config, data, log):
        Path(log).write_text(str(time.time()))
        return 1

    def run_search(directory):
        return resume(tune.with_parameters(train, data=directory / "data.csv", log=tmp_path / "log"))

    for path in (tmp_path / "data.csv", tmp_path / "log", tmp_path / "moved/data.csv"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("1")
    run_search(tmp_path)
    run_search(tmp_path / "moved")
    (tmp_path / "moved/data.csv").write_text("2")
    with pytest.raises(ValueError, match="content of the file that data names"):
        run_search(tmp_path / "moved")


def test_retried_task_with_other_closure_starts_afresh(fit, tmp_path):
    def run_search():
        attempt = runtime.get_runtime_context().attempt_number
        run_config = tune.RunConfig(storage_path=tmp_path, verbose=0)
        [result] = tune.Tuner(lambda config: attempt, run_config=run_config).fit()
        return result.metrics["_metric"] if attempt else os._exit(1)

    assert runtime.get(runtime.remote(run_search).remote()) == 1


def test_redefined_trainable_is_reported_and_versioned(resume):
    def define_trainable(loss):
        namespace = {"__name__": "__main__"}
        exec(f"def train(config):\n    return {loss}", namespace)
        return namespace["train"]

    resume(define_trainable(1))
    with warnings.catch_warnings(action="error"):
        resume(define_trainable(1))
    with pytest.warns(UserWarning) as caught:
        resume(define_trainable(2))
    assert "Nothing was left to run, so these scores come from the old code of train()" in str(
        caught[-1].message
    )
    with pytest.warns(UserWarning, match=r"code has changed.*train\(\)"):
        table = resume(define_trainable(2), num_samples=2).get_dataframe()
    assert list(table["_metric"]) == [1, 2] and table["code_version"].nunique() == 2


def test_changed_source_file_is_listed_and_failed_trials_can_be_retried(run_script, tmp_path):
    source = """
        import sys
        import helper, tuner as tune

        run_config = tune.RunConfig("run", ".", resume=True, resume_errored=len(sys.argv) > 1)
        space = {"x": tune.grid_search([0, 1])}
        results = tune.Tuner(lambda config: helper.invert(config["x"]), space, run_config=run_config).fit()
        print("errors:", results.num_errors)
    """
    (tmp_path / "helper.py").write_text("def invert(x): return 1 / x")
    run_script(source)
    (tmp_path / "helper.py").write_text("def invert(x): return 1 / (x + 1)")
    process = run_script(source)
    assert "helper.py" in process.stderr and "resume_errored=True" in process.stdout
    assert "errors: 0" in run_script(source, "retry").stdout


def test_resume_continues_the_newest_run_of_a_name(fit, resume):
    fit(lambda config: 1, name="run")
    with pytest.warns(UserWarning, match="holds an earlier run"):
        newest = fit(lambda config: 1, name="run")
    assert resume(lambda config: 1).experiment_path == newest.experiment_path


def test_extended_grid_runs_only_new_points_and_narrowed_grid_ranks_only_its_own(resume, tmp_path, capsys):
    def run_search(factors, seed=0, **options):
        space = {"model": tune.grid_search(list(map(Scaler, factors))), "seed": seed}
        results = resume(lambda config: config["model"].factor + config["seed"] / 10, space, **options)
        return results, [result.metrics["_metric"] for result in results]

    first, _ = run_search([2, 3])
    results, scores = run_search([1, 2, 3], verbose=1)
    assert scores == [2, 3, 1] and "reusing 2 trials, adding up to 1 new" in capsys.readouterr().out
    assert [r.metrics["pid"] for r in results[:2]] == [r.metrics["pid"] for r in first]
    assert [result.config["model"].factor for result in results] == scores
    for _ in range(2):
        results, scores = run_search([2, 3], tune.grid_search([0, 1]))
        assert scores == [2, 3, 1, 2.1, 3.1] and results.get_best_result().metrics["_metric"] == 2
    assert list(tune.load(tmp_path / "run")["in_search_space"]) == [True, True, False, True, True]
    tune.remove_trials(tmp_path / "run", 0, yes=True)
    assert run_search([2, 3], tune.grid_search([0, 1]))[1] == [3, 1, 2.1, 3.1, 2]


def test_relaxed_constraint_more_repeats_and_wider_range_extend_the_search(resume):
    def get_values(space, name, **options):
        return [
            result.config["x"]
            for result in resume(lambda config: config["x"], {"x": space}, name=name, **options)
        ]

    grid = tune.grid_search([1, 2, 3])
    for limit, expected in ((2, [3]), (0, [3, 1, 2])):
        assert (
            get_values(grid, "constraint", constraint=lambda config, limit=limit: config["x"] > limit)
            == expected
        )
    for repeat, expected in ((1, [1, 2]), (2, [1, 2, 1, 2])):
        searcher = Repeater(BasicVariantGenerator(), repeat)
        assert (
            get_values(tune.grid_search([1, 2]), "repeats", search_alg=searcher, num_samples=repeat)
            == expected
        )
    narrow = get_values(tune.uniform(0, 1), "range", search_alg=OptunaSearch(), num_samples=2)
    wide = get_values(tune.uniform(0, 9), "range", search_alg=OptunaSearch(), num_samples=3)
    assert wide[:2] == narrow and len(wide) == 3


@pytest.mark.parametrize("changed_name", ["train/a.csv", "train/added.csv"])
def test_data_directory_is_compared_but_output_directories_are_not(resume, tmp_path, changed_name):
    def train(config, logs, **paths):
        (logs / "log").write_text(str(time.time()))
        return 1

    def run_search():
        paths = {name: tmp_path / name for name in ("data", "logs", "empty", "missing")}
        resume(tune.with_parameters(train, storage=tmp_path, **paths))
        for name in ("empty", "missing"):
            paths[name].mkdir(exist_ok=True)
            (paths[name] / "table.csv").write_text(str(time.time()))

    for name in ("data/train", "logs", "empty"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("data/train/a.csv", "logs/log"):
        (tmp_path / name).write_text("1")
        for path in (tmp_path / name, *(tmp_path / name).parents[:2]):
            os.utime(path, (0, 0))
    for _ in range(3):
        run_search()
    (tmp_path / "data" / changed_name).write_text("2")
    with pytest.raises(ValueError, match=r"directory that data names.*\n.*inputs=\['data'\]"):
        run_search()


def test_file_named_by_a_grid_value_is_compared(resume, tmp_path):
    def run_search(names):
        return resume(train_with_arguments, {"data": tune.grid_search([f"{tmp_path}/{n}" for n in names])})

    for name in "ab":
        (tmp_path / name).write_text(name)
    run_search("b")
    assert len(run_search("ab")) == 2
    (tmp_path / "b").write_text("changed")
    with pytest.raises(ValueError, match="content of the file that data names"):
        run_search("ab")


def test_object_that_claims_to_be_a_module_is_skipped(monkeypatch, two_cpus):
    class ForeignLibrary:  # As cffi's `Lib` objects are.
        __slots__ = ()
        __class__ = type(sys)

    monkeypatch.setitem(sys.modules, "foreign_library", ForeignLibrary())
    assert tune.Tuner(lambda config: {"loss": 1}).fit()[0].metrics["loss"] == 1


def test_script_process_id_is_not_an_input(run_script):
    for _ in range(2):
        process = run_script("""
            import os, tuner as tune
            DRIVER_PID = os.getpid()
            run_config = tune.RunConfig("study", "results", resume=True, verbose=0)
            results = tune.Tuner(lambda config: {"driver": DRIVER_PID}, run_config=run_config).fit()
            print(results[0].metrics["driver"] == DRIVER_PID)
        """)
    assert process.stdout.split() == ["False"]
