"""Each logger, read back with the real library."""

import math
import random
import socket
import struct
import time
from pathlib import Path

import pytest

import tuner as tune
from tuner.air.integrations.mlflow import MLflowLoggerCallback, setup_mlflow
from tuner.integration.loggers.event_file import _compute_checksum
from tuner.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback

SPACE = {"lr": tune.grid_search([0.5, 2]), "net": {"kind": "résnet", "bias": True}}


@pytest.fixture(scope="module", autouse=True)
def _disable_mlflow_telemetry():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        yield


@pytest.fixture
def run_trials(running_runtime, tmp_path):
    def run_trials(trainable, config=SPACE, **options):
        defaults = {"storage_path": tmp_path, "verbose": 0, "raise_on_failed_trial": False}
        return tune.run(trainable, config=config, **defaults, **options).trials

    return run_trials


def train(config):
    for step in (1, 2, 3):
        tune.report({"loss": config["lr"] / step, "val": {"top@1": step}, "huge": 1e200, "note": "text"})
    if config["lr"] == 2:
        raise ValueError


def read_events(trial):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(trial.path, {"scalars": 0}).Reload()


@pytest.mark.parametrize("callbacks", [[], [TBXLoggerCallback(), JsonLoggerCallback(), CSVLoggerCallback()]])
def test_tensorboard_reads_metrics_and_hyperparameters(run_trials, callbacks):
    from tensorboard.plugins.hparams import api_pb2, metadata

    for trial, status in zip(
        run_trials(train, callbacks=callbacks), ["STATUS_SUCCESS", "STATUS_FAILURE"], strict=True
    ):
        events, lr = read_events(trial), trial.config["lr"]
        points = [(point.step, point.value) for point in events.Scalars("ray/tune/loss")]
        assert points == [(step, pytest.approx(lr / step)) for step in (1, 2, 3)]
        assert events.Scalars("ray/tune/val/top@1")[-1].value == 3
        assert events.Scalars("ray/tune/huge")[0].value == math.inf
        content = events.PluginTagToContent("hparams")
        logged = metadata.parse_session_start_info_plugin_data(
            content[metadata.SESSION_START_INFO_TAG]
        ).hparams
        assert (logged["lr"].number_value, logged["net/kind"].string_value) == (lr, "résnet")
        assert logged["net/bias"].bool_value is True
        ending = metadata.parse_session_end_info_plugin_data(content[metadata.SESSION_END_INFO_TAG])
        assert api_pb2.Status.Name(ending.status) == status
        assert len(list(Path(trial.path).glob("events.*"))) == 1


def test_checksum_equals_tensorboards_for_every_length():
    from tensorboard.summary.writer.record_writer import masked_crc32c

    data = random.Random(0).randbytes(1000)
    for length in [*range(12), *range(250, 264), 512, 1000]:
        assert _compute_checksum(data[:length]) == struct.pack("<I", masked_crc32c(data[:length]))


def test_automatic_events_are_written_while_trial_runs(run_trials):
    def wait_for_events(config):
        for step in range(1000):
            tune.report({"n": step})
        while not list(Path().glob("events.*")):
            time.sleep(0.02)
        return {"n": 1000}

    [trial] = run_trials(wait_for_events, {})
    steps = [point.step for point in read_events(trial).Scalars("ray/tune/n")]
    assert steps == sorted(set(steps)) and steps[-1] == 1001


def test_every_short_trial_has_automatic_events(run_trials):
    trials = run_trials(lambda config: {"loss": 1}, {}, num_samples=120, reuse_actors=True)
    assert sum(any(Path(trial.path).glob("events.*")) for trial in trials) == 120


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    import mlflow

    uri = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"
    client = mlflow.MlflowClient(uri)

    def list_runs(name):
        logged = client.search_runs([client.get_experiment_by_name(name).experiment_id])
        return sorted(logged, key=lambda mlflow_run: mlflow_run.info.run_name)

    return uri, client, list_runs


def test_mlflow_continues_run_after_resume(run_trials, store, tmp_path, monkeypatch):
    uri, client, list_runs = store
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "")
    client.create_experiment("paper", str(tmp_path / "artifacts"))
    logger = MLflowLoggerCallback(
        uri, tags={"data": "iris", "fold": 0}, save_artifact=True, tracking_token="hush-hush"
    )
    trials = run_trials(train, name="paper", callbacks=[logger])
    finished_run, failed_run = list_runs("paper")
    assert (finished_run.info.run_name, finished_run.info.status, failed_run.info.status) == (
        trials[0].name,
        "FINISHED",
        "FAILED",
    )
    assert finished_run.data.params == {"lr": "0.5", "net/kind": "résnet", "net/bias": "True"}
    assert finished_run.data.tags["data"] == "iris" and finished_run.data.metrics["val/top_1"] == 3
    history = client.get_metric_history(finished_run.info.run_id, "loss")
    assert sorted((point.step, point.value) for point in history) == [(n, 0.5 / n) for n in (1, 2, 3)]
    assert "params.json" in [file.path for file in client.list_artifacts(finished_run.info.run_id)]
    assert b"hush-hush" not in (tmp_path / "paper/tuner.pkl").read_bytes()

    def train_after_repair(config):
        return {"loss": 7}

    train_after_repair.__name__ = "train"
    tune.Tuner.restore(tmp_path / "paper", train_after_repair, restart_errored=True).fit()
    assert [(mlflow_run.info.run_id, mlflow_run.info.status) for mlflow_run in list_runs("paper")] == [
        (finished_run.info.run_id, "FINISHED"),
        (failed_run.info.run_id, "FINISHED"),
    ]


def test_mlflow_receives_data_after_outage(run_trials, store, monkeypatch):
    uri, client, list_runs = store
    log_batch = type(client).log_batch

    def fails_once(*arguments, **options):
        monkeypatch.setattr(type(client), "log_batch", log_batch)
        raise ConnectionError("down")

    monkeypatch.setattr(type(client), "log_batch", fails_once)
    run_trials(train, name="outage", callbacks=[MLflowLoggerCallback(uri)])
    logged = [
        (mlflow_run.info.status, mlflow_run.data.params["lr"], mlflow_run.data.metrics["loss"])
        for mlflow_run in list_runs("outage")
    ]
    assert logged == [("FINISHED", "0.5", 0.5 / 3), ("FAILED", "2", 2 / 3)]


def test_setup_mlflow_resolves_store_against_launch_directory(run_trials, store, monkeypatch):
    uri, _, list_runs = store
    monkeypatch.chdir(Path(uri.removeprefix("sqlite:///")).parent)

    def log_inside_trial(config):
        setup_mlflow(config, tracking_uri="sqlite:///mlflow.db").log_metric("own", 4)

    [trial] = run_trials(log_inside_trial, {"lr": 1}, name="inside")
    assert trial.failure is None
    [logged] = list_runs("inside")
    assert (logged.info.status, logged.data.params, logged.data.metrics) == (
        "FINISHED",
        {"lr": "1"},
        {"own": 4},
    )


def test_mlflow_accepts_surrogate_in_parameter(run_trials, store):
    uri, _, list_runs = store
    logger = MLflowLoggerCallback(uri, experiment_name="odd")
    run_trials(lambda config: {"loss": 1}, {"file": "caf\udce9"}, callbacks=[logger])
    [logged] = list_runs("odd")
    assert (logged.info.status, logged.data.params) == ("FINISHED", {"file": r"caf\udce9"})


def test_mlflow_keeps_distinct_metrics_distinct(run_trials, store, capfd):
    uri, _, list_runs = store
    metrics = {"top@1": 1, "top#1": 2, "top_1": 3}
    run_trials(lambda config: metrics, {}, name="names", callbacks=[MLflowLoggerCallback(uri)])
    logged = {
        name: value for name, value in list_runs("names")[0].data.metrics.items() if name.startswith("top")
    }
    assert sorted(logged.values()) == [1, 2, 3] and logged["top_1"] == 3
    assert capfd.readouterr() == ("", "")


def test_unresponsive_mlflow_server_blocks_no_trial(run_trials, monkeypatch):
    monkeypatch.setattr("tuner.integration.loggers.tracker._UNREACHED_FLUSH_TIMEOUT_S", 0.1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as server:  # It accepts connections, and never answers.
        logger = MLflowLoggerCallback(f"http://127.0.0.1:{server.getsockname()[1]}")
        with pytest.warns(UserWarning, match="MLflow did not receive all results"):
            trials = run_trials(train, callbacks=[logger])
    assert [trial.last_result["training_iteration"] for trial in trials] == [3, 3]


def test_wandb_has_finished_run_for_each_trial(run_script, tmp_path):
    source = """
        import tuner as tune
        from tuner.air.integrations.wandb import WandbLoggerCallback, setup_wandb

        def train(config):
            run = setup_wandb(config, id=None) if config["x"] else None
            for step in range(9):
                run and run.log({"inner": step})
                tune.report({"loss": config["x"] + step, "secret": 1})

        logger = WandbLoggerCallback("paper", excludes=["secret"])
        space, stop = {"x": tune.grid_search([0, 1])}, {"training_iteration": 2}
        tune.run(train, "run", config=space, stop=stop, callbacks=[logger], storage_path=".", verbose=0)
    """
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "HOME": str(tmp_path),
    }
    process = run_script(source, env=offline)
    assert "Traceback" not in process.stdout + process.stderr
    contents = [path.read_bytes() for path in tmp_path.glob("run/*/wandb/offline-run-*/*.wandb")]
    assert sorted((b"loss" in content, b"inner" in content) for content in contents) == [
        (False, True),
        (True, False),
        (True, False),
    ]
    assert not any(b"secret" in content for content in contents)
