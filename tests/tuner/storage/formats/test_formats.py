"""Experiments that released versions stored. Each directory here must open and resume for ever, and is never edited."""

import math
import os
import shutil
from pathlib import Path

import pytest

import tuner as tune
from tuner.schedulers import ASHAScheduler


def train(config):
    first = int(Path(checkpoint.path, "step").read_text()) if (checkpoint := tune.get_checkpoint()) else 0
    for step in range(first + 1, 4):
        if config["rate"] == 4:
            os._exit(3)
        Path("saving").mkdir(exist_ok=True)
        Path("saving", "step").write_text(str(step))
        loss = math.nan if config["rate"] == 3 else config["rate"] / step
        tune.report(
            {"loss": loss, "resumed": bool(first)}, checkpoint=tune.Checkpoint.from_directory("saving")
        )


def run_search(storage, name, **run):
    """The fixture was stored by a fit that was interrupted after the first step of its fifth trial."""
    return tune.Tuner(
        train,
        param_space={"rate": tune.grid_search([1, 2, 3, 4, 0.5, 0.25]), "net": {"noise": tune.uniform(0, 1)}},
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", scheduler=ASHAScheduler(max_t=3), max_concurrent_trials=1, seed=0
        ),
        run_config=tune.RunConfig(
            name=name, storage_path=str(storage), resume=True, verbose=0, tags={"v": 1}, **run
        ),
    ).fit()


@pytest.mark.parametrize("name", ["format-1"])
def test_stored_experiment_opens_and_resumes(two_cpus, tmp_path, name):
    shutil.copytree(Path(__file__).with_name(name), tmp_path / name)
    stored = tune.load(tmp_path / name)
    assert list(stored["trial_status"]) == ["TERMINATED"] * 3 + ["ERROR", "INTERRUPTED"]
    assert list(stored["training_iteration"].fillna(0)) == [3, 1, 1, 0, 1]
    assert "exited with code 3" in stored["trial_error"][3]
    results = run_search(tmp_path, name)
    assert [result.config["net"]["noise"] for result in results][:5] == list(stored["config/net/noise"])
    assert list(results[4].metrics_dataframe["resumed"]) == [False, True, True]
    assert results.get_best_result().metrics["loss"] == 0.25 / 3


def test_damaged_replay_data_raises_tune_error(tmp_path):
    journal = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run") / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"memo":[', '"memo":[0,'))
    with pytest.raises(tune.TuneError, match="searcher can't continue"):
        run_search(tmp_path, "run")
