"""The commands that read a finished experiment."""

import json
import math
import os
import shutil
import subprocess
import sys

import pandas
import pytest

import runtime
import tuner as tune
from tuner.ui.cli import machine

UNSAFE_TEXT = "=1+1 \x1b[2J é"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    def train(config):
        print("out", config["x"])
        print("err", file=sys.stderr)
        if config["x"] == 3:
            raise ValueError("bad \x1b[2J")
        tune.report({"loss": 9})
        return {"loss": [0.5, math.nan, 0.25][config["x"]], "mixed": [1, "a", [2]][config["x"]]}

    root = tmp_path_factory.mktemp("results")
    runtime.shutdown()
    runtime.init(num_cpus=2, log_to_driver=False)
    options = {
        "metric": "loss",
        "mode": "min",
        "storage_path": root,
        "verbose": 0,
        "raise_on_failed_trial": False,
    }
    tune.run(
        train,
        "paper/iris",
        config={"x": tune.grid_search(range(4)), "note": tune.choice([UNSAFE_TEXT])},
        **options,
    )
    tune.run(train, "paper/wine", config={"x": 0}, log_to_file="all.log", **options)
    runtime.shutdown()
    return root


@pytest.fixture(autouse=True)
def _use_storage_root(root, monkeypatch, tmp_path):
    monkeypatch.setenv("NESTUNE_STORAGE", str(root))
    monkeypatch.chdir(tmp_path)


def test_status_needs_only_the_journal(run_cli, root, tmp_path):
    shutil.copy(root / "paper/iris/journal.jsonl", tmp_path)
    out = run_cli("status", ".", "--watch").out
    assert "3 done, 1 failed of 4 trials" in out and "lowest last loss (0.25)" in out and "\x1b" not in out
    data = run_cli.json("status", "paper/iris")
    assert (data["state"], data["best"]["config"]["x"], len(data["failures"])) == ("ended", 2, 1)
    assert [line.split()[:3] for line in run_cli("status", "paper").out.splitlines()[2:]] == [
        ["iris", "done", "3/4"],
        ["wine", "done", "1/1"],
    ]


def test_logs_and_why(run_cli):
    logs = run_cli("logs", "paper/iris", "best", "-f")
    assert (logs.out, logs.err) == ("out 2\n", "err\n")
    assert sorted(run_cli("logs", "paper/wine", 0).out.splitlines()) == ["err", "out 0"]
    out = run_cli("why", "paper/iris", 3).out
    assert "ERROR. It failed with ValueError: bad" in out and "Traceback" in out and "\x1b" not in out
    data = run_cli.json("why", "paper/iris", 1)
    assert (data["why"], data["metrics"]["loss"]) == ("It ran to its end.", None)
    assert run_cli.json("why", "paper/iris", data["path"]) == run_cli.json(
        "why", "paper/iris", data["trial_id"]
    )


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("stauts", 2, "Did you mean 'status'?"),
        ("status paper/irsi", 1, "Did you mean 'iris'?"),
        ("status papr/iris", 1, "Did you mean 'paper'?"),
        ("why paper 0", 1, "holds 2 experiments"),
        ("why paper/iris 7", 1, "numbered 0 to 3"),
        ("why paper/iris train_00002", 1, "_00002'?"),
        ("stop paper/iris", 1, "is not running"),
        ("priority paper/iris high", 2, "invalid int"),
        ("export paper/iris -o out.txt", 1, ".parquet"),
        ("report paper/iris -o out.html --metric los", 1, "Did you mean 'loss'?"),
    ],
)
def test_invalid_arguments_print_one_line(run_cli, tmp_path, arguments, code, message):
    assert message in run_cli(*arguments.split(), code=code).err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("create_file", [lambda path: path.symlink_to("../../private"), os.mkfifo])
def test_logs_come_only_from_plain_files_inside_the_experiment(run_cli, root, tmp_path, create_file):
    (tmp_path / "private").write_text("mine")
    output = next(shutil.copytree(root / "paper/wine", tmp_path / "theirs").glob("*/all.log"))
    output.unlink()
    create_file(output)
    assert "not a regular file inside" in run_cli("logs", "theirs", 0, code=1).err


def test_mistyped_relative_path_suggests_nearest_directory(run_cli, root, monkeypatch):
    monkeypatch.chdir(root / "paper")
    assert "Did you mean 'wine'?" in run_cli("status", "whine", code=1).err


@pytest.mark.parametrize(
    ("kind", "read", "note"),
    [
        ("csv", pandas.read_csv, "'" + UNSAFE_TEXT),
        ("json", pandas.read_json, UNSAFE_TEXT),
        ("parquet", pandas.read_parquet, UNSAFE_TEXT),
        ("XLSX", pandas.read_excel, "=1+1 _x001B_[2J é"),  # a formula would read back as no value
    ],
)
def test_exports_read_back(run_cli, kind, read, note):
    run_cli("export", "paper/iris", "-o", f"new/out.{kind}")
    table = read(f"new/out.{kind}")
    assert list(table["config/x"]) == [0, 1, 2, 3] and set(table["config/note"]) == {note}
    assert float(table["loss"][2]) == 0.25 and table["trial_status"][3] == "ERROR"


def test_directory_of_experiments_is_exported_and_reported(run_cli, tmp_path):
    run_cli("export", "paper", "-o", "all.json", "--history")
    rows = json.loads((tmp_path / "all.json").read_text())
    assert [row["experiment"] for row in rows] == ["iris"] * 6 + ["wine"] * 2
    assert "5 trials" in run_cli("report", "paper", "-o", "all.html").out
    assert "2 experiments" in (tmp_path / "all.html").read_text()


def test_resources_names_its_sources(run_cli, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "512"}.items():
        monkeypatch.setenv(name, value)
    out = run_cli("resources").out
    assert "CPUs: 1 (from SLURM" in out and "Memory: 512 MB (from SLURM" in out and "also seen" in out
    assert run_cli.json("resources")["memory"]["amount"] == 512 * 2**20


def test_memory_table_abbreviates_many_holders():
    assert machine._format_holders(list("abcde")) == "a, b, c and 2 more"


def test_command_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "tuner", "status", "paper/iris"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "tuner.ui.cli.experiments" in names and not {"numpy", "pandas", "rich", "plotly", "optuna"} & names
