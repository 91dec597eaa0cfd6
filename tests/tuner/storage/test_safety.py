"""Size limits, other users' experiments, symbolic links and file systems without locks."""

import errno
import fcntl
import os
import shutil
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import tuner as tune
from tuner.core.metrics import to_plain_report
from tuner.storage import requests
from tuner.storage.requests import Request, RequestInbox, send_request
from tuner.storage.trial_log import TrialLog


def fake_other_owner(monkeypatch, function, path):
    """Make `os.lstat` or `os.fstat` say that another user owns a file."""
    original, inode = getattr(os, function), os.stat(path).st_ino

    def stat(*arguments, **options):
        status = original(*arguments, **options)
        return (
            os.stat_result([*status[:4], os.geteuid() + 4242, *status[5:]])
            if status.st_ino == inode
            else status
        )

    monkeypatch.setattr(os, function, stat)


def test_oversized_report_is_refused_before_conversion():
    huge_array = np.broadcast_to(0.5, (2**40,))
    doubling, cycle = ["x" * 1000], []
    for _ in range(60):
        doubling = [doubling, doubling]
    cycle.append(cycle)
    for value in (huge_array, [huge_array[: 2**20]] * 2**20, doubling):
        with pytest.raises(ValueError, match="the limit is 16"):
            to_plain_report({"a": value})
    with pytest.raises(ValueError, match="contain itself"):
        to_plain_report({"a": cycle})


def test_oversized_report_fails_its_trial_and_keeps_earlier_reports(fit):
    def train(config):
        tune.report({"text": "x" * 2**20, "huge": 10**400})
        tune.report({"text": "x" * 2**24})

    [result] = fit(train, metric="huge", mode="max")
    assert "the limit is 16" in str(result.error) and len(result.metrics["text"]) == 2**20


def test_fit_accepts_requests_only_from_its_own_user(tmp_path, monkeypatch):
    original_umask = os.umask(0)
    try:
        inbox = RequestInbox(str(tmp_path))
    finally:
        os.umask(original_umask)
    request_directory = tmp_path / ".requests"
    assert not request_directory.stat().st_mode & 0o022
    fake_other_owner(
        monkeypatch, "fstat", send_request(str(tmp_path), Request("stop")).replace(".answer", ".ask")
    )
    (tmp_path / "planted").write_text('{"action": "stop"}')
    (request_directory / "0.ask").symlink_to(tmp_path / "planted")
    (request_directory / "1.ask").mkdir()
    os.mkfifo(request_directory / "10.ask")
    send_request(str(tmp_path), Request("why"))
    assert [request for _, request in inbox.receive_requests()] == [Request("why")]


def test_symlinked_request_directory_causes_no_write_or_deletion(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/thesis").touch()
    (tmp_path / ".requests").symlink_to(tmp_path / "home")
    with pytest.raises(tune.TuneError, match="link"):
        send_request(str(tmp_path), Request("why"))
    RequestInbox(str(tmp_path)).close()
    assert os.listdir(tmp_path / "home") == ["thesis"]


def test_another_users_experiment_is_read_but_not_resumed(fit, tmp_path, monkeypatch):
    def train(config):
        return 1

    fit(train, {"shape": (2, 3)}, name="theirs")
    fake_other_owner(monkeypatch, "lstat", tmp_path / "theirs/journal.jsonl")
    restored = tune.Tuner.restore(tmp_path / "theirs", train)
    assert restored.get_results()[0].config == {"shape": [2, 3]}  # from JSON, not from the pickle
    for resume in (restored.fit, lambda: fit(train, {"shape": (2, 3)}, name="theirs", resume=True)):
        with pytest.raises(tune.TuneError, match="another user's"):
            resume()


def test_resume_does_not_write_through_symlinks(fit, tmp_path):
    [result] = fit(lambda config: 1, name="run")
    outside = shutil.move(result.path, tmp_path / "outside")
    os.symlink(outside, result.path)
    with pytest.raises(tune.TuneError, match="leads out"):
        fit(lambda config: 1, name="run", resume=True)
    (tmp_path / "thesis").write_text("no newline")
    (tmp_path / "run/journal.jsonl").unlink()
    (tmp_path / "run/journal.jsonl").symlink_to(tmp_path / "thesis")
    with pytest.raises(tune.TuneError):
        fit(lambda config: 1, name="run", resume=True)
    assert (tmp_path / "thesis").read_text() == "no newline"


def test_heartbeat_detects_fit_on_another_machine(fit, tmp_path, monkeypatch):
    fit(lambda config: 1, name="run")
    journal, request_directory = tmp_path / "run/journal.jsonl", tmp_path / "run/.requests"
    journal.write_text(journal.read_text().replace('"host":"', '"host":"not-'))
    request_directory.mkdir()
    with monkeypatch.context() as patch, pytest.raises(tune.TuneError, match=r"still being run .* on not-"):
        patch.setattr(requests, "HEARTBEAT_INTERVAL_S", 60)
        patch.setattr(
            requests.time,
            "sleep",
            lambda _: os.utime(request_directory, (0, request_directory.stat().st_mtime + 2)),
        )
        fit(lambda config: 1, name="run", resume=True)
    monkeypatch.setattr(requests, "HEARTBEAT_INTERVAL_S", 0.01)
    assert fit(lambda config: 1, name="run", resume=True, num_samples=2).num_terminated == 2


def test_heartbeat_detects_fit_on_file_system_without_locks(fit, tmp_path, monkeypatch):
    def raise_not_supported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    fit(lambda config: 1, name="run")
    (request_directory := tmp_path / "run/.requests").mkdir()
    assert not requests.is_fit_running(str(tmp_path / "run"), os.uname().nodename)
    monkeypatch.setattr(fcntl, "flock", raise_not_supported)
    assert requests.is_fit_running(str(tmp_path / "run"), os.uname().nodename)
    monkeypatch.setattr(requests, "HEARTBEAT_INTERVAL_S", 60)
    monkeypatch.setattr(
        requests.time,
        "sleep",
        lambda _: os.utime(request_directory, (0, request_directory.stat().st_mtime + 2)),
    )
    with pytest.raises(tune.TuneError, match="still being run"):
        fit(lambda config: 1, name="run", resume=True)


@pytest.mark.parametrize("is_progress_truncated", [False, True])
def test_resumed_trial_appends_to_its_logs_unless_one_is_truncated(tmp_path, is_progress_truncated):
    table, inodes = tmp_path / "progress.csv", []
    for step in (1, 2):
        with closing(TrialLog(str(tmp_path), "{}", step - 1)) as log:
            log.append({"step": step, "iterations_since_restore": "x" * 5000}, step, step, None)
        inodes.append([(tmp_path / name).stat().st_ino for name in ("result.json", "progress.csv")])
        if is_progress_truncated and step == 1:
            table.write_text(table.read_text()[:-9])
    assert (
        list(pd.read_csv(table)["step"])
        == list(pd.read_json(tmp_path / "result.json", lines=True)["step"])
        == [1, 2]
    )
    assert (inodes[0] != inodes[1]) == is_progress_truncated


def test_trial_process_does_not_import_the_controller(run_script):
    source = """
        import sys, tuner, tuner.worker.trial_task
        print(*sys.modules)
        assert all(hasattr(tuner, name) for name in tuner.__all__) and callable(tuner.run) and callable(tuner.command)
    """
    assert not {"searchers", "tuner.controller", "tuner.core.config", "tuner.results"} & set(
        run_script(source).stdout.split()
    )
