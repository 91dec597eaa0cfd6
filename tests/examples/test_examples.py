"""The programs in examples/, each run as a user would run it."""

import csv
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import tuner as tune

EXAMPLES = Path(__file__).parents[2] / "examples"


def require_package(name):
    return pytest.mark.skipif(not find_spec(name), reason=f"requires {name}")


def parse_number(label, output):
    return float(re.findall(rf"{label}:? ([\d.]+)", output)[-1])


@pytest.fixture(autouse=True)
def storage_path(tmp_path, monkeypatch):
    monkeypatch.setenv("NESTUNE_STORAGE", str(tmp_path / "results"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "results"


@pytest.fixture
def run_python(tmp_path):
    def run_python(*arguments, returncode=0):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == returncode, f"{process.stdout}\n{process.stderr}"
        return process.stdout

    return run_python


@pytest.fixture
def run_example(run_python):
    return lambda name, *arguments: run_python(EXAMPLES / name, *arguments)


@pytest.mark.parametrize(
    ("name", "min_accuracy"),
    [
        ("quickstart", 0.96),
        ("sklearn_search_cv", 0.95),
        pytest.param("xgboost_search", 0.93, marks=require_package("xgboost")),
        pytest.param("lightgbm_search", 0.93, marks=require_package("lightgbm")),
    ],
)
def test_search_reaches_accuracy(run_example, name, min_accuracy):
    assert parse_number("Best accuracy", run_example(f"{name}.py")) > min_accuracy


@pytest.mark.parametrize(
    ("name", "trial_count", "metric"),
    [
        pytest.param("pytorch_grid", 12, "accuracy", marks=require_package("torch")),
        pytest.param("keras_grid", 4, "val_accuracy", marks=require_package("keras")),
    ],
)
def test_grid_writes_every_trial_to_csv(run_example, tmp_path, name, trial_count, metric):
    best_accuracy = parse_number("Best accuracy", run_example(f"{name}.py"))
    with open(tmp_path / f"{name}.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["trial_status"] for row in rows] == ["TERMINATED"] * trial_count
    assert round(max(float(row[metric]) for row in rows), 3) == best_accuracy > 0.85


def test_nested_fits(run_example):
    output = run_example("nested_fits.py", "--fits", 40, "--trials", 5)
    assert parse_number("200 trials in 40 searches, at most", output) <= os.process_cpu_count() + 1


def test_nested_fits_with_limiter(run_example):
    output = run_example("nested_fits.py", "--fits", 10, "--trials", 5, "--limit", 1)
    assert "50 trials in 10 searches, at most 1 at once" in output


def test_priorities(run_example):
    names = re.findall("finished: (.*)", run_example("priorities.py"))
    assert len(names) == 6
    assert names.index("urgent") <= 1


@require_package("torch")
def test_tensor_rows(run_example):
    output = run_example("tensor_rows.py", 250)
    sizes = [int(size) for size in re.findall(r"batch of \(20, 1000\), (\d+) MB", output)]
    assert len(sizes) == 5
    assert sizes[-1] < sizes[0] * 1.05


def test_too_many_actors(run_example):
    output = run_example("too_many_actors.py")
    assert "4 GPUs are held by 4 x actor Model" in output
    assert output.endswith(f"steps: {[3] * 8}\n")


def test_nested_cross_validation(run_example, storage_path):
    assert parse_number("Expected accuracy", run_example("nested_cross_validation.py")) > 0.97
    assert tune.load(storage_path).groupby("tags/fold").size().to_dict() == {0: 6, 1: 6, 2: 6}


def test_curve_search(run_example, storage_path):
    assert parse_number("Trained", run_example("curve_search.py")) < 30 * 27 / 2
    epochs = tune.load(storage_path)["training_iteration"]
    assert (len(epochs), epochs.max()) == (30, 27)


@require_package("torch")
def test_asha_with_optuna(run_example, storage_path):
    assert parse_number("Best accuracy", run_example("asha_optuna.py")) > 0.95
    epochs = tune.load(storage_path)["training_iteration"]
    assert (len(epochs), epochs.min(), epochs.max()) == (24, 1, 27)


@require_package("torch")
def test_population_based_training(run_example, storage_path):
    assert parse_number("Best accuracy", run_example("population_based_training.py")) > 0.92
    assert list(tune.load(storage_path)["training_iteration"]) == [20] * 6
    assert list(storage_path.glob("*/pbt_global.txt"))


@require_package("torch")
@pytest.mark.skipif(os.process_cpu_count() < 2, reason="requires two CPUs")
def test_pytorch_ddp(run_example, storage_path):
    assert parse_number("Best accuracy", run_example("pytorch_ddp.py")) > 0.8
    assert list(tune.load(storage_path)["training_iteration"]) == [5, 5]


@require_package("lightning")
def test_lightning_resumes_after_sigterm(run_python, run_example, storage_path):
    # Each report waits for a stopper, so the signal comes at a known epoch however busy the machine is.
    interrupted_run = (
        "import functools, os, runpy, signal, tuner; "
        "send_signal = functools.cache(lambda: os.kill(os.getpid(), signal.SIGTERM)); "
        "stop = lambda _, result: result['training_iteration'] == 3 and send_signal(); "
        "tuner.RunConfig = functools.partial(tuner.RunConfig, stop=stop); "
        f"runpy.run_path({str(EXAMPLES / 'lightning_resume.py')!r}, run_name='__main__')"
    )
    run_python("-c", interrupted_run, returncode=143)
    assert "INTERRUPTED" in set(tune.load(storage_path)["trial_status"])
    assert parse_number("Best accuracy", run_example("lightning_resume.py")) > 0.9
    table = tune.load(storage_path)
    assert list(table["training_iteration"]) == [8] * 4
    assert table["iterations_since_restore"].min() < 8


@require_package("transformers")
def test_huggingface_trainer(run_example, storage_path):
    assert parse_number("Best loss", run_example("huggingface_trainer.py")) < 0.6
    assert list(tune.load(storage_path)["training_iteration"]) == [4, 4]


def test_command(run_example, storage_path):
    assert parse_number("Best accuracy", run_example("script/search.py")) > 0.95
    assert tune.load(storage_path)["training_iteration"].min() < 16


def test_sweep_file(run_python, storage_path):
    run_python("-m", "tuner", "run", EXAMPLES / "script/sweep.yaml")
    table = tune.load(storage_path)
    assert list(table["training_iteration"]) == [16, 16]
    assert table["val_acc"].max() > 0.95


def test_ray_program_runs_unchanged(run_python):
    assert "Best config: {'x': 2}" in run_python("-m", "tuner", "run-ray", EXAMPLES / "ray_unchanged.py")
