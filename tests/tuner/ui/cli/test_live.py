"""The commands that observe and control a fit in another process."""

import json
import os
import re
import subprocess
import sys

import pytest

from tuner.storage.journal import has_journal
from tuner.storage.requests import is_fit_running

SEARCH = """
    import os, time
    import runtime, tuner as tune

    def train(config):
        if not os.fork():
            os._exit(0)  # never reaped
        print("begun", config["x"], flush=True)
        tune.report({"loss": config["x"], "priority": runtime.get_runtime_context().priority})
        time.sleep(200)

    runtime.init(num_cpus=1)
    data = runtime.put(bytes(3_000_000))
    results = tune.run(train, "live", config={"x": tune.grid_search(range(5))}, storage_path=".", verbose=0)
    print([(trial.stop_reason, trial.last_result.get("priority")) for trial in results.trials])
"""


@pytest.fixture
def search_process(launch_script, run_cli, wait_until, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NESTUNE_CACHE", str(tmp_path / "cache"))  # where runs are listed
    monkeypatch.setattr("tuner.ui.cli.trials.REPLY_TIMEOUT_S", 60)  # A loaded machine replies late.
    monkeypatch.setattr("tuner.ui.cli.control.REPLY_TIMEOUT_S", 60)
    process = launch_script(SEARCH)
    wait_until(lambda: has_journal("live") and '"reported"' in (tmp_path / "live/journal.jsonl").read_text())
    return process


def start_cli(*arguments):
    return subprocess.Popen([sys.executable, "-m", "tuner", *arguments], stdout=subprocess.PIPE, text=True)


def test_commands_observe_and_control_running_fit(search_process, run_cli, wait_until, tmp_path):
    data = run_cli.json("status", "live")
    assert (data["state"], data["pid"], data["counts"]["waiting"]) == ("running", search_process.pid, 4)
    wait_until(lambda: "needs 1 CPU, but the run's 1 CPU is held by" in run_cli("status").out)
    assert f"Experiment: {tmp_path}/live" in run_cli("status").out
    assert "needs 1 CPU" in run_cli("why", "live", 1).out and "is running" in run_cli("why", "live", 0).out

    [run] = run_cli.json("memory")
    largest = run["objects"][0]
    assert largest["size"] >= 3_000_000 and largest["created_at"].endswith("script0.py:13")
    assert {"driver", "node", "worker"} <= {process["role"] for process in run["processes"]}
    assert f"driver (pid {search_process.pid})" in run_cli("memory").out

    with (
        start_cli("logs", "live", "0", "-f") as logs,
        start_cli("status", "live", "-w", "--json") as watch,
    ):
        try:
            assert logs.stdout.readline() == "begun 0\n"
            assert json.loads(watch.stdout.readline())["state"] == "running"
            run_cli("priority", "live", -7)
            wait_until(lambda: [task["priority"] for task in run_cli.json("status")[0]["tasks"]] == [-7, -7])
            run_cli("stop", "live", 0)
            assert logs.wait() == 0
            wait_until(lambda: run_cli.json("why", "live", 1)["reports"])
            assert "already ended" in run_cli("stop", "live", 0, code=1).err
            assert re.search("Stopped on request .*: 3 stopped of 5", run_cli("stop", "live").out)
            last = json.loads(watch.stdout.readlines()[-1])
        finally:
            logs.kill()
            watch.kill()
    assert (last["end_reason"], last["priority"]) == ("requested", -7)
    assert search_process.communicate()[0].endswith(
        "[('requested', 0), ('requested', -7), ('requested', None)]\n"
    )
    assert not (tmp_path / "live/.requests").exists()
    wait_until(lambda: run_cli.json("status") == [])


def test_dead_driver_is_detected(search_process, run_cli):
    search_process.kill()
    search_process.wait()
    assert f"The driver is dead: process {search_process.pid}" in run_cli("status", "live").out
    assert run_cli.json("status", "live")["state"] == "dead"
    assert "Its driver died" in run_cli("why", "live", 0).out
    assert "is not running" in run_cli("stop", "live", code=1).err

    # Another machine's lock may not show here, so there the heartbeat decides.
    os.utime("live/.requests")
    assert is_fit_running("live", "another-host")
    os.utime("live/.requests", (0, 0))
    assert not is_fit_running("live", "another-host")
