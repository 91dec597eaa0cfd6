"""Configs and options in storage: labels, timestamps, extreme values and `tuner.pkl`."""

import builtins
import datetime
import os
import pickle
import pickletools
from functools import partial

import numpy as np
import pandas as pd
import pytest

import searchers
import tuner as tune
from tuner import logger, schedulers, stopper
from tuner.integration.loggers.wandb import WandbLoggerCallback
from tuner.storage.config_codec import ConfigCodec
from tuner.storage.options import get_constructor_arguments, pack_options, read_option, write_options


class Optimizer:
    def __init__(self, learning_rate):
        self.learning_rate, self.momentum = learning_rate, 0.9


def make_loss(weight):
    def compute_loss(error):
        return weight * error

    return compute_loss


def get_labels(values):
    codec = ConfigCodec({"a": tune.grid_search(values)})
    return [codec.encode_fields({"a": value})["labels"]["a"] for value in values]


def test_distinct_objects_get_distinct_short_labels():
    assert get_labels([Optimizer(0.1), Optimizer(1e-3), Optimizer]) == [
        "Optimizer(learning_rate=0.1)",
        "Optimizer(learning_rate=0.001)",
        "Optimizer",
    ]
    assert get_labels([make_loss(1), make_loss(5)]) == ["compute_loss(weight=1)", "compute_loss(weight=5)"]
    assert get_labels([lambda x: x + 1, lambda x: x - 1]) == ["lambda: x + 1", "lambda: x - 1"]
    assert get_labels([partial(round, ndigits=1), partial(round, ndigits=2)])[1] == "round(ndigits=2)"
    for values in (
        [np.zeros(2000), np.ones(2000)],
        [Optimizer(1), Optimizer(1)],
        [[Optimizer(1)], [Optimizer(2)]],
    ):
        first, second = get_labels(values)
        assert first != second and len(first) < 60


def test_live_and_stored_tables_have_the_same_configs(fit, tmp_path):
    start = pd.Timestamp("2024-03-01 09:30", tz="UTC")
    deep, cyclic = [], {}
    for _ in range(150):
        deep = [deep]
    space = {
        "optimizer": tune.grid_search([Optimizer(0.1), Optimizer(0.2)], labels=["slow", "fast"]),
        "net": getattr(builtins, "frozendict", dict)(depth=1),
        "start": start,
        "window": (datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 2, 3)),
        "deep": deep,
    }
    cyclic["self"] = cyclic
    results = fit(lambda config: 0, space, tags={"deep": deep, "cyclic": cyclic, "huge": 10**5000})
    stored = tune.ResultGrid.from_path(results.experiment_path)
    assert stored[0].config["window"] == list(space["window"])
    for grid in (results, stored):
        table = grid.get_dataframe()
        assert list(table["config/optimizer"]) == ["slow", "fast"] and list(table["config/net/depth"]) == [
            1,
            1,
        ]
        assert table["config/start"][0] == start and table["config/start"].dtype.kind == "M"
        for suffix in ("csv", "json", "parquet", "xlsx"):
            grid.export(tmp_path / f"table.{suffix}")
        assert pd.read_parquet(tmp_path / "table.parquet")["config/start"][0] == start


def create_built_in_objects():
    return [
        schedulers.ASHAScheduler(metric="a", mode="min", max_t=9),
        schedulers.HyperBandScheduler(max_t=9),
        schedulers.MedianStoppingRule(grace_period=3),
        schedulers.PopulationBasedTraining(hyperparam_mutations={"a": [1, 2]}),
        schedulers.FIFOScheduler(),
        stopper.CombinedStopper(stopper.TimeoutStopper(5), stopper.MaximumIterationStopper(2)),
        stopper.TrialPlateauStopper("a"),
        stopper.ExperimentPlateauStopper("a", top=3),
        stopper.FunctionStopper(max),
        searchers.Repeater(
            searchers.ConcurrencyLimiter(searchers.BasicVariantGenerator(random_state=1), 2), 3
        ),
        searchers.OptunaSearch(metric="a", mode="max", seed=1),
        logger.TBXLoggerCallback(),
        logger.MLflowLoggerCallback(experiment_name="a"),
        tune.CLIReporter(max_progress_rows=3),
        tune.JupyterNotebookReporter(max_progress_rows=3),
        tune.RunConfig("a", checkpoint_config=tune.CheckpointConfig(2)),
    ]


@pytest.mark.parametrize("instance", create_built_in_objects(), ids=lambda instance: type(instance).__name__)
def test_stored_options_reference_only_public_names(instance, tmp_path):
    packed = pack_options(run_config=instance)
    texts = [text for _, text, _ in pickletools.genops(pickle.loads(packed)["options"]["run_config"])]
    assert not [
        text
        for text in texts
        if str(text).startswith(("tuner.core", "tuner.ui", "tuner.integ", "searchers."))
    ]
    write_options(str(tmp_path), packed)
    restored = read_option(str(tmp_path), "run_config")
    assert type(restored) is type(instance)
    assert get_constructor_arguments(restored)[1].keys() >= get_constructor_arguments(instance)[1].keys()


def test_password_in_storage_url_is_readable_by_owner_only(fit, tmp_path):
    searcher = searchers.OptunaSearch(storage=f"sqlite:///{tmp_path}/s3cret.db")
    fit(lambda config: 0, {"x": tune.uniform(0, 1)}, name="run", search_alg=searcher, mode="min")
    paths = [
        path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()
    ]
    assert [(path.name, os.stat(path).st_mode & 0o077) for path in paths] == [("tuner.pkl", 0)]


def test_pickle_of_another_python_uses_current_definitions(run_script):
    source = """
        import dataclasses, enum
        from tuner.storage.pickles import RebindingUnpickler, dump_pickle

        class Kind(enum.Enum):
            LINEAR = 1

        @dataclasses.dataclass
        class Model:
            kind: Kind

        def scale(value):
            return value

        data = dump_pickle([Model(Kind.LINEAR), scale, lambda: 0])

        def scale(value):
            return 2 * value

        model, function, unnamed = RebindingUnpickler(data, "3.99").load()
        print(model == Model(Kind.LINEAR), function(4))
        unnamed()
    """
    process = run_script(source, returncode=1)
    assert process.stdout == "True 8\n" and "<lambda> as bytecode of Python 3.99" in process.stderr


def test_stored_wandb_logger_keeps_its_init_options(tmp_path):
    run_config = tune.RunConfig(callbacks=[WandbLoggerCallback("paper", mode="offline")])
    write_options(str(tmp_path), pack_options(run_config=run_config))
    [callback] = read_option(str(tmp_path), "run_config").callbacks
    assert (callback.project, callback.init_options) == ("paper", {"mode": "offline"})
