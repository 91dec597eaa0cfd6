"""Reading results. The experiments here are written record by record, with no process."""

import csv
import errno
import json
import math
import os
import pickle
import re
import shutil
import zipfile
from xml.etree import ElementTree

import pandas
import pytest

import tuner as tune
from tuner.core import records as r
from tuner.ui.cli.experiments import find_experiments
from tuner.ui.cli.main import main
from tuner.ui.progress.tracker import ProgressTracker

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("scope", "expected_index"), [("last", 0), ("all", 1), ("avg", 2), ("last-5-avg", 3), ("last-10-avg", 4)]
)
def test_each_scope_selects_its_best_trial(store_experiment, scope, expected_index):
    results = store_experiment(
        [9] * 11 + [1],
        [0] + [9] * 11,
        [4] * 12,
        [9] * 7 + [2] * 5,
        [99] * 2 + [3] * 10,
        metric="loss",
        mode="min",
    )
    assert results.get_best_result(scope=scope).config == {"x": expected_index}


@pytest.mark.parametrize("scope", ["last", "all", "avg"])
@pytest.mark.parametrize(("mode", "expected_index"), [("min", 3), ("max", 4)])
def test_nan_infinity_text_and_failure_never_win(store_experiment, scope, mode, expected_index):
    results = store_experiment([NAN], [INF], [], [1], [2], [-INF], ["high"], [None])
    assert results.get_best_result("loss", mode, scope).config == {"x": expected_index}


def test_filter_nan_and_inf_false_allows_infinity_but_not_nan(store_experiment):
    assert store_experiment([NAN], [1], [INF]).get_best_result(
        "loss", "max", filter_nan_and_inf=False
    ).config == {"x": 2}


def test_failed_trial_ranks_only_among_failed_trials_and_warns(store_experiment):
    results = store_experiment([2], [1], [3], failing=[1], metric="loss", mode="min")
    assert results.get_best_result().config == results.pareto_front(["loss"], ["min"])[0].config == {"x": 0}
    assert ProgressTracker(results.state).find_best()[0].config == {"x": 0}
    results = store_experiment([2], [1], [NAN], failing=[0, 1], name="worse", metric="loss", mode="min")
    with pytest.warns(UserWarning, match="the best is .*t1, which failed with Oops"):
        assert results.get_best_result().config == {"x": 1}
    assert ProgressTracker(results.state).find_best()[0].config == {"x": 1}


def test_missing_best_trial_error_names_the_cause(store_experiment):
    results = store_experiment([NAN], [NAN])
    with pytest.raises(ValueError, match="no metric"):
        results.get_best_result()
    with pytest.raises(RuntimeError, match="all NaN"):
        results.get_best_result("loss", "min")
    with pytest.raises(RuntimeError, match="Did you mean 'loss'"):
        results.get_best_result("los", "min")
    with pytest.raises(RuntimeError, match="2 of 2 trials failed, the first with Oops"):
        store_experiment([], [], name="failed").get_best_result("loss", "min")
    with pytest.warns(UserWarning, match="failed with Oops"):
        assert store_experiment([], name="lone").get_best_result().config == {"x": 0}


def test_repeats_are_ranked_by_their_mean(store_experiment):
    results = store_experiment([0], [10], [3], [3], groups=[0, 0, 1, 1], metric="loss", mode="min")
    assert results.get_best_result().metrics["loss"] == 3
    assert list(results.get_dataframe()["loss_mean"]) == [5, 5, 3, 3]


def test_pareto_front_has_the_nondominated_trials(store_experiment):
    points = [(1, 1), (2, 5), (2, 4), (3, 9), (NAN, 99)]
    results = store_experiment(
        *[[{"loss": a, "speed": b}] for a, b in points], objectives=[("loss", "min"), ("speed", "max")]
    )
    assert [result.config["x"] for result in results.pareto_front()] == [0, 1, 3]
    assert [result.config["x"] for result in results.pareto_front(["loss", "speed"], ["min", "min"])] == [0]
    assert results.get_best_result("speed").config == {"x": 4}


def test_tables_have_every_trial_in_order(store_experiment):
    results = store_experiment(
        [3, 1, 2], [], [{"loss": 5, "deep": {"a": 1}}], configs=[{"net": {"width": 8}}, {}, {}]
    )
    table = results.get_dataframe()
    assert " ".join(table.columns) == (
        "loss deep/a done training_iteration trial_id config/net/width "
        "logdir trial_status trial_error stop_reason peak_memory"
    )
    assert list(table["trial_id"]) == ["t0", "t1", "t2"] and table["trial_error"][1] == "Oops: =no"
    assert list(table["logdir"]) == [result.path for result in results]
    assert results.get_dataframe("loss", "min")["training_iteration"][0] == 2
    assert list(results.history()["done"]) == [False, False, True, True]
    assert isinstance(results.errors[0], tune.TrialError) and results.num_errors == 1
    assert tune.Result.from_path(results[2].path).metrics["deep/a"] == 1
    assert pickle.loads(pickle.dumps(results)).get_dataframe().equals(table)


def test_reported_column_is_never_overwritten(store_experiment):
    row = store_experiment([{"trial_status": "mine", "config": {"x": "mine too"}}]).get_dataframe().iloc[0]
    assert list(row[["trial_status", "trial_status_", "config/x", "config/x_"]]) == [
        "mine",
        "TERMINATED",
        "mine too",
        0,
    ]


def test_csv_starts_with_parameters_and_escapes_formulas(store_experiment, tmp_path):
    store_experiment([{"loss": -1.5, "=note": "@é"}], configs=[{"text": "=1+1"}]).to_csv(
        tmp_path / "new/table.csv"
    )
    header, row = csv.reader((tmp_path / "new/table.csv").read_text("utf-8-sig").splitlines())
    assert header[:4] == ["config/text", "loss", "'=note", "trial_status"]
    assert row[:4] == ["'=1+1", "-1.5", "'@é", "TERMINATED"]


def test_load_combines_experiments_into_one_table(store_experiment, tmp_path, monkeypatch):
    store_experiment([2], [1], name="paper/iris/fold0", tags={"fold": 0}, metric="loss", mode="min")
    store_experiment([3], [4], [], name="paper/iris/fold1", tags={"fold": 1}, metric="loss", mode="min")
    store_experiment([0], name="other")
    monkeypatch.setenv("NESTUNE_STORAGE", str(tmp_path))
    assert list(tune.load("paper")["is_best"]) == [False, True, True, False, False]
    best = tune.load(tmp_path / "paper", best=True)
    assert best[["experiment", "tags/fold", "loss"]].values.tolist() == [
        ["paper/iris/fold0", 0, 1],
        ["paper/iris/fold1", 1, 3],
    ]
    assert list(tune.load("paper", best=True, mode="max")["loss"]) == [2, 4]
    with pytest.raises(FileNotFoundError, match="Did you mean 'paper'"):
        tune.load("papr")


@pytest.mark.parametrize(
    "line",
    [
        "not json",
        "[]",
        '{"event": "unheard of", "time": 0}',
        '{"event": "started", "time": 0, "trial": "nobody"}',
        '{"event": "deleted", "time": 0, "trial": "t0", "folder": "never saved"}',
        '{"event": "added", "time": 0, "trial": "a", "name": "", "tag": "", "config": {}, "folder": "../up"}',
    ],
)
def test_damaged_journal_error_names_the_line(store_experiment, tmp_path, line):
    store_experiment([1])
    with open(tmp_path / "run/journal.jsonl", "a") as journal:
        journal.write(line)
        journal.flush()
        assert len(tune.ResultGrid.from_path(tmp_path / "run")) == 1  # unfinished, so not yet a line
        journal.write("\n")
    with pytest.raises(tune.TuneError, match=r"Line 6 of .* is damaged"):
        tune.ResultGrid.from_path(tmp_path / "run")


def test_newer_format_error_asks_for_upgrade(tmp_path):
    (tmp_path / "journal.jsonl").write_text(json.dumps({"format": r.FORMAT_VERSION + 1}) + "\n")
    with pytest.raises(tune.TuneError, match="Upgrade"):
        tune.ResultGrid.from_path(tmp_path)


def test_dataframes_escape_lone_surrogates(store_experiment):
    surrogate_text = "caf\udce9"
    escaped_text = r"caf\udce9"
    results = store_experiment(
        [{"loss": 1, surrogate_text: surrogate_text}],
        [2],
        configs=[{"file": surrogate_text}, {"file": "plain"}],
    )
    for table in (results.get_dataframe(), results.history(), tune.load(results.experiment_path)):
        assert list(table["config/file"]) == [escaped_text, "plain"] and list(table["loss"]) == [1, 2]
        assert table[escaped_text].iloc[0] == escaped_text and table[escaped_text].isna().iloc[1]
    assert results[0].config["file"] == surrogate_text and len(results[0].metrics_dataframe) == 1


@pytest.mark.parametrize("suffix", ["json", "parquet", "xlsx"])
def test_export_keeps_every_value_exact(store_experiment, tmp_path, suffix):
    columns = {"big": [2**53 + 1, 0.5], "huge": [2**70, 1], "surrogate_text": ["caf\udce9", "#N/A"]}
    results = store_experiment(*[[{name: values[row] for name, values in columns.items()}] for row in (0, 1)])
    path = tmp_path / f"table.{suffix}"
    assert main(["export", results.experiment_path, "-o", str(path)]) == 0
    if suffix == "json":
        rows = json.loads(path.read_text())
        assert {name: [row[name] for row in rows] for name in columns} == columns
        return
    table = (
        pandas.read_parquet(path)
        if suffix == "parquet"
        else pandas.read_excel(path, dtype=str, na_filter=False)
    )
    assert [list(table[name]) for name in columns] == [
        [str(2**53 + 1), "0.5"],
        [str(2**70), "1"],
        [r"caf\udce9", "#N/A"],
    ]


def test_timed_out_trial_ranks_only_if_no_trial_completed(store_experiment):
    assert store_experiment([2], [1], timed_out=[1]).get_best_result("loss", "min").config == {"x": 0}
    results = store_experiment([2], [1], timed_out=[0, 1], name="slow")
    with pytest.warns(UserWarning, match="trial_timeout_s"):
        assert results.get_best_result("loss", "min").config == {"x": 1}


def test_scope_selects_report_and_checkpoint_in_results_and_tables(store_experiment):
    options = {"metric": "loss", "mode": "min", "checkpoints": True}
    results = store_experiment([5, 1, 9], [3, 3, 3], scope="all", **options)
    best = results.get_best_result()
    assert best.metrics["loss"] == 1 and best.checkpoint.path.endswith("t0/checkpoint_000002")
    assert tune.Result.from_path(best.path).checkpoint == best.checkpoint
    assert list(results.get_dataframe()["loss"]) == list(tune.load(results.experiment_path)["loss"]) == [1, 3]
    assert results.get_best_result(scope="last").config == {"x": 1}
    results = store_experiment([5, 1, 9], [6, 6, 6], scope="avg", name="mean", **options)
    assert list(results.get_dataframe()["loss_avg"]) == [5, 6]
    assert results.get_best_result().checkpoint.path.endswith("t0/checkpoint_000003")


def test_final_report_without_tuned_metric_keeps_the_score(store_experiment):
    results = store_experiment([2, {"test": 7}], [1, {"test": 8}], metric="loss", mode="min")
    assert results.get_dataframe()[["loss", "test"]].values.tolist() == [[2, 7], [1, 8]]
    assert results.get_best_result().metrics["loss"] == 1


def test_results_list_only_existing_checkpoints(store_experiment):
    [result] = store_experiment([3, 1, 2], checkpoints=True)
    shutil.rmtree(f"{result.path}/checkpoint_000002")
    assert [metrics["loss"] for _, metrics in result.best_checkpoints] == [3, 2]
    assert result.get_best_checkpoint("loss", "min") == result.checkpoint
    shutil.rmtree(result.path)
    assert result.checkpoint is None
    with pytest.raises(RuntimeError, match="all been deleted"):
        result.get_best_checkpoint("loss", "min")


def test_aggregate_metrics_and_export_options(store_experiment, tmp_path):
    configs = [{"lr": lr, "seed": seed} for lr in (1, 2) for seed in range(3)]
    results = store_experiment(
        [1], [2], [6], [2], [3], [0], configs=configs, failing=[5], metric="loss", mode="min"
    )
    table = results.aggregate_metrics(over="seed")
    assert list(table) == ["config/lr", "loss_mean", "loss_std", "loss_count"]
    assert table.values.ravel().tolist() == pytest.approx([1, 3, 7**0.5, 3, 2, 2.5, 0.5**0.5, 2])
    with pytest.raises(ValueError, match="Did you mean 'seed'"):
        results.aggregate_metrics(over="sed")
    path = tmp_path / "table.csv"
    results.to_csv(path, columns=["loss", "config/*"], best=True)
    assert path.read_text().split() == ["loss,config/lr,config/seed", "1,1,0"]
    results.to_csv(path, columns=["lr", "loss_mean"], over="seed", best=True)
    assert path.read_text().split() == ["config/lr,loss_mean", "1,3.0"]
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        results.to_csv(path, columns=["los"])


def test_load_sorts_naturally_and_accepts_globs_lists_and_links(store_experiment, tmp_path):
    for name, loss in (("w10", 1), ("w2", NAN), ("w1", 3)):
        store_experiment([loss], name=f"study/{name}", metric="loss", mode="min")
    store_experiment([4], name="disk/w3", metric="loss", mode="min")
    (tmp_path / "study/w3").symlink_to(tmp_path / "disk/w3")
    (tmp_path / "study/loop").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match="No trial has a score in study/w2"):
        table = tune.load(tmp_path / "study", best=True)
    assert list(table["experiment"]) == ["study/w1", "study/w2", "study/w3", "study/w10"]
    assert list(table["is_best"]) == [True, False, True, True]
    assert list(tune.load(f"{tmp_path}/study/w1*")["experiment"]) == ["w1", "w10"]
    assert list(tune.load([tmp_path / "study/w10", tmp_path / "disk"])["experiment"]) == [
        "study/w10",
        "disk/w3",
    ]


def test_reused_name_resolves_to_newest_run(store_experiment, tmp_path):
    store_experiment([1], name="paper/fold0")
    store_experiment([2], name="paper/fold0", suffix="_2027-01-01_00-00-00_0123abcd")
    for path in ("paper", "paper/fold0"):
        with pytest.warns(UserWarning, match="all_runs=True"):
            table = tune.load(tmp_path / path)
        assert list(table["loss"]) == [2] and table["experiment"][0].endswith("fold0")
    assert list(tune.load(tmp_path / "paper/fold0", all_runs=True)["loss"]) == [1, 2]
    assert main(["export", str(tmp_path / "paper/fold0"), "-o", str(tmp_path / "table.csv")]) == 0
    assert list(pandas.read_csv(tmp_path / "table.csv")["loss"]) == [2]


def test_failed_export_leaves_previous_file(store_experiment, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    results, path = store_experiment([1]), tmp_path / "exports/table.csv"
    results.to_csv(path, columns="loss")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*table\.csv"):
        results.to_csv(path)
    assert path.read_text().split() == ["loss", "1"] and os.listdir(path.parent) == ["table.csv"]


def test_xlsx_keeps_text_exact_or_refuses_it(store_experiment, tmp_path):
    texts = [
        "crop_x1024_y768",
        "_x0041_x0042_",
        "a\x01b\r\nc",
        " padded ",
        "=1+1",
        "<r>rich</r>",
        "http://a.b",
    ]
    path = tmp_path / "table.xlsx"
    store_experiment(*[[{"text": text}] for text in texts]).export(path, columns="text")
    with zipfile.ZipFile(path) as archive:
        strings = ElementTree.fromstring(archive.read("xl/sharedStrings.xml"))

    def decode_escapes(element):
        return re.sub("_x([0-9A-F]{4})_", lambda match: chr(int(match[1], 16)), element.text)

    decoded = ["".join(map(decode_escapes, item.iterfind(".//{*}t"))) for item in strings]
    assert decoded == ["text", *texts] and pandas.read_excel(path)["text"][0] == texts[0]
    store_experiment(*[[{"text": text}] for text in texts[3:]], name="inline").export(path, columns="text")
    assert list(pandas.read_excel(path)["text"]) == texts[3:]
    with pytest.raises(ValueError, match="'text' has a value of 32768 characters"):
        store_experiment([{"text": "x" * 32_768}], name="long").export(path)


def test_experiment_analysis_matches_ray(store_experiment):
    results = store_experiment([3, 1, 2], [], [4, 5], configs=[{"a": {"b": 1}}, {}, {}], checkpoints=True)
    analysis = tune.ExperimentAnalysis(results.experiment_path)
    assert analysis.get_all_configs(prefix=True)["t0"] == {"config/a/b": 1}
    assert list(analysis.dataframe()["loss"]) == list(analysis.dataframe("loss")["loss"]) == [2, 5]
    assert list(analysis.dataframe("loss", "min")["loss"]) == [1, 4]
    assert analysis.get_last_checkpoint().path.endswith("t0/checkpoint_000003")
    assert analysis.get_best_checkpoint(analysis.trials[0], mode="min").path.endswith("checkpoint_000001")
    assert analysis.get_best_checkpoint(analysis.trials[1], "loss", "min") is None
    assert analysis.get_best_trial("absent", "min") is None
    for misuse in (lambda: analysis.best_config, lambda: analysis.dataframe(mode="min")):
        with pytest.raises(ValueError, match="metric"):
            misuse()
    analysis = tune.ExperimentAnalysis(results.experiment_path, default_metric="loss", default_mode="max")
    assert list(analysis.best_result_df.index) == ["t2"] and analysis.best_result["loss"] == 5


def test_first_run_of_reused_name_is_addressable_and_never_deletes_newest(store_experiment, tmp_path):
    first = store_experiment([1])
    newest = store_experiment([2], suffix="_2027-01-01_00-00-00_0123abcd")
    for path, expected in ((first.experiment_path, 1), (f"{tmp_path}/run/.", 1), (newest.experiment_path, 2)):
        assert list(tune.load(path)["loss"]) == [expected]
    with pytest.raises(ValueError, match=r"run/\. for the first"):
        tune.remove_experiment(tmp_path / "run", yes=True)
    assert main(["rm", str(tmp_path / "run"), "--yes"]) == 1
    assert find_experiments(f"{tmp_path}/run/.") == [first.experiment_path]
    tune.remove_experiment(first.experiment_path, yes=True)
    assert list(tune.load(tmp_path / "run", all_runs=True)["loss"]) == [2]
