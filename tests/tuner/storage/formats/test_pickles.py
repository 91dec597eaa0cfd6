"""Experiments of each format and their Python, with pickles of built-in objects and of a script's code."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tuner as tune
from tuner.storage.options import get_constructor_arguments, read_option
from tuner.storage.pickles import PYTHON_VERSION, load_checkpoint_pickle

FIXTURE_DIRECTORY = Path(__file__).with_name("project")


@pytest.fixture(params=["format-1-python-3.11", "format-2-python-3.14"])
def fixture_name(request):
    return request.param


@pytest.fixture
def project(tmp_path, monkeypatch, fixture_name):
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "project")
    (directory / fixture_name).rename(directory / "results")
    monkeypatch.syspath_prepend(directory)
    yield directory
    for name in ("plugins", "searches"):
        sys.modules.pop(name, None)


def describe_option(value):
    """Return built-in objects as their classes and constructor arguments, recursively."""
    value = getattr(value, "categories", value)  # PBT takes a list or a choice.
    if isinstance(value, list | tuple):
        return list(map(describe_option, value))
    if isinstance(value, dict):
        return {key: describe_option(item) for key, item in value.items()}
    if type(value).__module__.startswith(("tuner", "searchers")) and not hasattr(value, "sample"):
        return type(value).__name__, describe_option(get_constructor_arguments(value))
    return (
        getattr(value, "label", value) if type(value).__module__ in ("builtins", "plugins") else type(value)
    )


@pytest.mark.parametrize("name", ["optuna", "pbt", "repeater", "hyperband"])
def test_migrated_options_equal_those_of_the_script(project, name):
    import searches

    tuner = getattr(searches, f"create_{name}_tuner")()
    directory = str(project / "results" / name)
    for option, attributes in (
        ("tune_config", ["search_alg", "scheduler", "num_samples", "seed"]),
        ("run_config", ["stop", "callbacks", "failure_config"]),
    ):
        restored, expected = read_option(directory, option), getattr(tuner, f"_{option}")
        for attribute in attributes:
            assert describe_option(getattr(restored, attribute)) == describe_option(
                getattr(expected, attribute)
            )
    assert tune.search.describe(read_option(directory, "param_space")) == tune.search.describe(tuner._space)


def test_restore_continues_experiments_that_hold_no_bytecode(project, two_cpus):
    from searches import train

    for name, trial_count in (("optuna", 3), ("repeater", 2)):
        restored = tune.Tuner.restore(project / "results" / name, train)
        assert restored.get_results()[1].status == "INTERRUPTED"
        assert restored.fit().num_terminated == trial_count
        assert tune.Tuner.restore(project / "results" / name, train).fit().num_terminated == trial_count
    scheduler = read_option(str(project / "results/repeater"), "tune_config").scheduler
    assert (scheduler.label, scheduler.min_samples_required, scheduler.hard_stop) == ("mine", 7, False)


def test_foreign_bytecode_error_names_both_versions_and_the_remedy(project, fixture_name):
    if (writer_version := fixture_name.rpartition("-")[2]) == PYTHON_VERSION:
        pytest.skip("This Python wrote the fixture.")
    expected = rf"(?s)Python {writer_version}.*Python {PYTHON_VERSION}.*resume=True"
    with pytest.raises(tune.TuneError, match=expected):
        tune.Tuner.restore(project / "results/lambdas", lambda config: 0)
    with pytest.raises(tune.TuneError, match=expected):
        tune.Tuner.restore(project / "results/lambdas", lambda config: 0, param_space={})
    with pytest.raises(tune.TuneError, match=expected):
        load_checkpoint_pickle(str(next(project.glob("results/pbt/*/checkpoint_*/*.pkl"))))


def test_script_resumes_configs_checkpoints_and_searcher_with_current_code(project, fixture_name):
    def run_script(*names, **environment):
        command = [sys.executable, "searches.py", *names]
        return subprocess.run(
            command, cwd=project, env=os.environ | environment, capture_output=True, text=True
        )

    assert "with_parameters(offsets=...)" in run_script("searcher", OFFSET="2").stderr
    process = run_script("lambda", "pbt", "searcher")
    assert process.returncode == 0, process.stderr
    assert ("holds bytecode" in process.stderr) != fixture_name.endswith(PYTHON_VERSION)
    results = {
        name: tune.ResultGrid.from_path(project / "results" / name) for name in ("lambdas", "pbt", "searcher")
    }
    assert list(results["lambdas"].get_dataframe()["loss"]) == [12, 12]
    history = results["pbt"].history()
    assert list(history["height"]) == [4, 8, 12, 16] and list(history["iterations_since_restore"]) == [
        1,
        2,
        1,
        2,
    ]
    assert [result.config["x"] for result in results["searcher"]] == [0.1, 0.2, 0.3]
