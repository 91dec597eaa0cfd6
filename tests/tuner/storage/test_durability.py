"""The journal and checkpoints under deletion, forks, kills and a trainable's own files."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import tuner as tune
from tuner.core import records as r
from tuner.storage.checkpoint_store import STAGING_PREFIX, CheckpointStore
from tuner.storage.journal import JournalReader, JournalWriter, has_live_writer
from tuner.storage.trial_log import TrialLog

HEADER = r.Created(0, r.FORMAT_VERSION, "run", "0" * 16, "train", {})


@pytest.fixture
def journal(tmp_path):
    (tmp_path / "run").mkdir()
    with closing(JournalWriter(str(tmp_path / "run"), new=True)) as journal:
        journal.append([HEADER])
        yield journal


def test_deleted_journal_is_written_again(journal):
    shutil.rmtree(journal.directory)
    with pytest.warns(UserWarning, match="journal .* was deleted"):
        journal.append([r.Idle(1)])
    assert list(JournalReader(journal.directory)) == [HEADER, r.Idle(1)] and has_live_writer(
        journal.directory
    )


def test_replaced_journal_stops_the_writer(journal, tmp_path):
    os.replace(shutil.copy(tmp_path / "run/journal.jsonl", tmp_path / "copy"), tmp_path / "run/journal.jsonl")
    with pytest.raises(tune.TuneError, match="was replaced"):
        journal.append([r.Idle(1)])


def test_record_that_the_reader_would_reject_is_not_written(journal):
    with pytest.raises(tune.TuneError, match=r"Cannot store a FitStarted.*metric"):
        journal.append([r.FitStarted(0, metric=1)])
    assert list(JournalReader(journal.directory)) == [HEADER]


def test_forked_child_does_not_keep_the_lock_of_a_killed_writer(run_script, tmp_path):
    source = """
        import os
        from tuner.storage.journal import JournalWriter, has_live_writer

        ready, closed = os.pipe(), os.pipe()
        writer = JournalWriter(".", new=True)
        if os.fork():
            os.read(ready[0], 1)
            print(has_live_writer("."), flush=True)
            os.close(writer._descriptor)  # As the kernel does for a killed process.
            print(has_live_writer("."), flush=True)
        else:
            os.close(closed[1])
            os.write(ready[1], b"x")
            os.read(closed[0], 1)
    """
    assert run_script(source).stdout.split() == ["True", "False"]


def test_checkpoints_include_and_never_collide_with_the_trainables_files(fit):
    def train(config):
        for name in ("result.json", "progress.csv"):
            Path(name).write_text("user data\n")
        for epoch in range(3):
            os.makedirs(f"checkpoint_{epoch:06d}", exist_ok=True)
            Path(f"checkpoint_{epoch:06d}/epoch").write_text(str(epoch))
            tune.report({"loss": epoch}, checkpoint=tune.Checkpoint(f"checkpoint_{epoch:06d}"))
        tune.report({"loss": 3}, checkpoint=tune.Checkpoint("."))

    [result] = fit(train)
    *paths, last_path = (Path(checkpoint.path) for checkpoint, _ in result.best_checkpoints)
    assert [(path / "epoch").read_text() for path in paths] == ["0", "1", "2"]
    assert {"result.json", "progress.csv", "checkpoint_000002"} <= set(os.listdir(last_path))
    assert not list(last_path.glob("tuner-*"))


def test_staged_checkpoint_is_moved(tmp_path):
    (staged := tmp_path / f"{STAGING_PREFIX}a").mkdir()
    (staged / "weights").touch()
    name = CheckpointStore(str(tmp_path), 0, False).copy(tune.Checkpoint(staged))
    assert os.listdir(tmp_path / name) == ["weights"] and not staged.exists()


def test_checkpoint_orphaned_by_a_kill_is_deleted_but_not_the_trainables_own(fit):
    def train(config):
        if not tune.get_checkpoint():
            os.mkdir("checkpoint_000009")
            os.mkdir("state")
            tune.report({"loss": 1}, checkpoint=tune.Checkpoint("state"))
            TrialLog.append = lambda *_: os._exit(1)
            tune.report({"loss": 2}, checkpoint=tune.Checkpoint("state"))

    [result] = fit(train, failure_config=tune.FailureConfig(1))
    names = sorted(path.name for path in Path(result.path).glob("*checkpoint_*"))
    assert names == ["checkpoint_000000", "checkpoint_000009"]


def test_mark_done_changes_only_the_top_level_key(tmp_path):
    metrics = {"before": {"done": False}, "done": False, "after": {"done": False}}
    with closing(TrialLog(str(tmp_path), "{}")) as log:
        log.append(metrics, 1, 1, None)
        log.mark_done()
    assert json.loads((tmp_path / "result.json").read_text()).items() >= {**metrics, "done": True}.items()
