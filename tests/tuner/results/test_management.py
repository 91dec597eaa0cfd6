"""Listing stored experiments, and deleting checkpoints, trials and experiments."""

import json
import os
import shutil
import sys
from contextlib import closing

import pytest

import tuner as tune
from tuner.results.management import plan_prune
from tuner.storage.directories import open_journal
from tuner.ui.cli.main import main


@pytest.fixture
def directory(store_experiment, tmp_path):
    store_experiment([5, 3], [2, 1], [4, 2], checkpoints=True, metric="loss", mode="min")
    return tmp_path / "run"


def count_checkpoints(directory):
    return [len(trial.checkpoints) for trial in tune.ResultGrid.from_path(directory).state.trials]


def test_experiments_are_listed_newest_first(directory, store_experiment, tmp_path, capsys):
    store_experiment([1], name="newer")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/journal.jsonl").write_text("not json\n")
    table = tune.list_experiments(tmp_path)
    assert [os.path.basename(name) for name in table["name"]] == ["broken", "newer", "run"]
    assert list(table["state"]) == ["damaged", "killed", "killed"] and table["best_score"][2] == 1
    assert table["size_bytes"][2] == 6000 + os.path.getsize(directory / "journal.jsonl")
    assert main(["ls", str(tmp_path), "--json"]) == 0
    assert [row["trial_count"] for row in json.loads(capsys.readouterr().out)] == [0, 1, 3]


def test_prune_needs_confirmation_and_keeps_best_trials(directory, capsys, monkeypatch):
    assert main(["prune", str(directory)]) != 0
    assert "t2/checkpoint_000002" in capsys.readouterr().out
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: "")
    assert tune.prune_checkpoints(directory) == [] and count_checkpoints(directory) == [2, 2, 2]
    with pytest.raises(ValueError, match="no best trials"):
        tune.prune_checkpoints(directory, metric="misspelled", yes=True)
    assert main(["prune", str(directory), "--keep", "2", "--yes"]) == 0
    assert count_checkpoints(directory) == [0, 2, 2] and not os.listdir(directory / "t0")


def test_removed_trial_disappears_from_results(directory):
    assert tune.remove_trials(directory, "t1", yes=True) == [str(directory / "t1")]
    results = tune.ResultGrid.from_path(directory)
    assert [result.trial_id for result in results] == list(tune.load(directory)["trial_id"]) == ["t0", "t2"]
    assert results.get_best_result().trial_id == "t2" and not (directory / "t1").exists()
    assert main(["rm", str(directory), "t1", "--yes"]) != 0
    assert len(tune.ResultGrid.from_path(directory)) == 2


def test_status_omits_removed_trial_and_time_of_removal(directory, capsys):
    def read_status():
        capsys.readouterr()
        assert main(["status", str(directory), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    seconds = read_status()["seconds"]
    tune.remove_trials(directory, "t1", yes=True)
    status = read_status()
    assert sum(status["counts"].values()) == 2 and status["seconds"] == seconds
    assert main(["why", str(directory), "t1"]) == 1 and "was removed" in capsys.readouterr().err


def test_running_or_changed_experiment_is_refused(directory):
    plan = plan_prune(directory)
    with (
        closing(open_journal(str(directory), new=False)),
        pytest.raises(tune.TuneError, match="still being run"),
    ):
        tune.remove_experiment(directory, yes=True)
    tune.remove_trials(directory, 0, yes=True)
    with pytest.raises(tune.TuneError, match="has changed"):
        plan.execute()


def test_nothing_outside_the_experiment_is_deleted(directory, tmp_path):
    outside = shutil.move(directory / "t0", tmp_path / "outside")
    (directory / "t0").symlink_to(outside)
    (directory / "notes.txt").touch()
    with pytest.raises(tune.TuneError, match="leads out"):
        tune.prune_checkpoints(directory, yes=True)
    assert main(["rm", str(directory), "--yes"]) == 0
    assert os.listdir(directory) == ["notes.txt"] and len(os.listdir(outside)) == 2
