import os
import signal
from importlib.util import find_spec

import pytest

import tuner as tune
from tuner.schedulers import ASHAScheduler, PopulationBasedTraining

pytestmark = pytest.mark.skipif(not find_spec("lightning"), reason="needs Lightning")


def train(config):
    import lightning
    import pytorch_lightning
    import torch
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    from tuner.integration.pytorch_lightning import TuneReportCheckpointCallback, checkpoint_path

    pl = pytorch_lightning if config.get("old_name") else lightning
    path = checkpoint_path()
    os.environ.update(config.get("environ", {}))  # here, or the frameworks would be imported again for it

    class Line(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.slope = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, x, index):
            if path is None and self.current_epoch == config.get("signal_at"):
                os.kill(os.getpid(), config["signal"])
            loss = ((self.slope - 3) * x).square().mean()
            self.log("train_loss", loss, on_step=False, on_epoch=True)
            self.lr = self.optimizers().param_groups[0]["lr"]
            return loss

        def validation_step(self, x, index):
            self.log_dict({"val_loss": abs(self.slope - 3), "lr": getattr(self, "lr", 0.0)})

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), config.get("lr", 0.125))
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    data = torch.utils.data.DataLoader(torch.linspace(-1, 1, 8), batch_size=4)
    trainer = pl.Trainer(
        max_epochs=4,
        callbacks=[TuneReportCheckpointCallback(**config.get("options", {}))],
        plugins=[SLURMEnvironment()] if "environ" in config else None,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Line(), data, data, ckpt_path=path)


@pytest.mark.parametrize("options", [{"filename": "last.ckpt"}, {"on": "train_epoch_end"}])
def test_resumed_trial_equals_uninterrupted_trial(run_fit, options):
    space = {"signal_at": tune.grid_search([None, 2]), "signal": signal.SIGKILL, "options": options}
    uninterrupted, resumed = run_fit(train, space, failure_config=tune.FailureConfig(max_failures=1))
    assert (uninterrupted.metrics["training_iteration"], resumed.metrics["iterations_since_restore"]) == (
        4,
        2,
    )
    assert list(resumed.metrics_dataframe["val_loss"]) == list(uninterrupted.metrics_dataframe["val_loss"])
    assert os.path.isfile(os.path.join(uninterrupted.checkpoint.path, options.get("filename", "checkpoint")))


def test_old_package_name_with_renamed_metrics_and_asha(run_fit):
    options = {"metrics": {"score": "val_loss", "fit": "train_loss"}, "save_checkpoints": False}
    space = {"lr": tune.grid_search([0.5, 0.001]), "options": options, "old_name": True}
    better, worse = run_fit(
        train, space, scheduler=ASHAScheduler(), metric="score", mode="min", max_concurrent_trials=1
    )
    assert (better.metrics["training_iteration"], worse.metrics["training_iteration"]) == (4, 1)
    assert better.metrics["fit"] > 0 and better.checkpoint is None


def test_misspelled_metric_is_named(run_fit):
    (error,) = run_fit(train, {"options": {"metrics": "val_los"}}).errors
    assert "Did you mean 'val_loss'" in str(error)


def test_clone_keeps_new_learning_rate_and_schedule_progress(run_fit):
    pbt = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        custom_explore_fn=lambda config: {"lr": 0.25},
        synch=True,
    )
    results = run_fit(
        train, {"lr": tune.grid_search([0.5, 0.001])}, scheduler=pbt, metric="val_loss", mode="min"
    )
    assert [result.metrics["lr"] for result in results] == [0.5 / 8, 0.25 / 8]


def test_signal_fails_trial_without_requeue(run_fit, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f"#!/bin/sh\ntouch {tmp_path}/requeued\n")
    scontrol.chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "1"}
    signal_numbers = [signal.SIGTERM, signal.SIGUSR1]
    results = run_fit(train, {"signal_at": 3, "signal": tune.grid_search(signal_numbers), "environ": environ})
    assert [error.signal for error in results.errors] == signal_numbers
    assert [result.metrics["training_iteration"] for result in results] == [3, 3]
    assert not (tmp_path / "requeued").exists()


def test_resume_keeps_early_stopping_state_and_best_model_loads(run_fit):
    import lightning
    import torch

    from tuner.integration.lightning import TuneReportCheckpointCallback, checkpoint_path, load_best_model

    class Plateau(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.weight, self.crash_at = torch.nn.Parameter(torch.zeros(())), config["crash_at"]

        def training_step(self, x, index):
            if self.current_epoch == self.crash_at and self.trainer.ckpt_path is None:
                os._exit(1)
            return -self.weight

        def validation_step(self, x, index):
            self.log("val_loss", abs(self.weight - 2))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    def train_until_plateau(config):
        callbacks = [
            TuneReportCheckpointCallback(),
            lightning.pytorch.callbacks.EarlyStopping("val_loss", patience=3),
            lightning.pytorch.callbacks.ModelCheckpoint(
                ".", "best", monitor="val_loss", enable_version_counter=False
            ),
        ]
        trainer = lightning.Trainer(
            max_epochs=9, callbacks=callbacks, logger=False, enable_progress_bar=False
        )
        trainer.fit(Plateau(config), [torch.ones(1)], [torch.ones(1)], ckpt_path=checkpoint_path())

    space, retry = {"crash_at": tune.grid_search([None, 2, 3])}, tune.FailureConfig(max_failures=1)
    results = run_fit(
        train_until_plateau, space, failure_config=retry, metric="val_loss", mode="min", scope="all"
    )
    for result in results:
        assert list(result.metrics_dataframe["val_loss"]) == [1, 0, 1, 2, 3]
        assert torch.load(f"{result.path}/best.ckpt", weights_only=False)["state_dict"]["weight"] == 2
    assert load_best_model(results).weight == 2
