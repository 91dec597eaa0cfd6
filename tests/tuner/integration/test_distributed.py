"""Multi-process trials, with the gloo backend."""

import os
import time

import psutil
import pytest

import tuner as tune

torch = pytest.importorskip("torch")


def reduce_ranks(config, scale=1):
    torch.distributed.init_process_group("gloo")
    rank, checkpoint = torch.distributed.get_rank(), tune.get_checkpoint()
    for step in range(checkpoint.get_metadata()["step"] + 1 if checkpoint else 0, 100):
        if rank == 1 and step == 1 and config["crashes"] and not checkpoint:
            os._exit(3)
        total = torch.tensor([(rank + 1) * scale * step])
        torch.distributed.all_reduce(total)
        saved = tune.Checkpoint.from_directory(f"state-{rank}")
        os.makedirs(saved.path, exist_ok=True)
        saved.set_metadata({"step": step})
        pids = [child.pid for child in psutil.Process().parent().children()]
        metrics = {"total": total.item(), "port": os.environ["MASTER_PORT"], "pids": pids}
        tune.report(metrics, checkpoint=saved)
        torch.distributed.barrier()


def test_ranks_reduce_resume_and_stop_together(run_fit):
    trainable = tune.make_distributed(tune.with_parameters(reduce_ranks, scale=10), num_processes=2)
    space, retry = {"crashes": tune.grid_search([False, True])}, tune.FailureConfig(max_failures=1)
    for result in run_fit(trainable, space, stop={"training_iteration": 3}, failure_config=retry):
        assert result.error is None and list(result.metrics_dataframe["total"]) == [0, 30, 60]
        assert len(result.metrics["pids"]) >= 2 and not any(map(psutil.pid_exists, result.metrics["pids"]))


def test_failure_of_one_rank_ends_a_blocked_peer(run_fit):
    def fail_in_rank_one(config):
        if os.environ["RANK"] == "0":
            time.sleep(600)
        raise KeyError("rank one") if config["raises"] else os._exit(3)

    raised, exited = run_fit(
        tune.make_distributed(fail_in_rank_one, 2), {"raises": tune.grid_search([True, False])}
    )
    assert isinstance(raised.error, KeyError) and "Raised in rank 1" in str(raised.error)
    assert "Rank 1 exited with code 3" in str(exited.error)


def test_concurrent_trials_have_separate_loopback_rendezvous(run_fit):
    def describe_rendezvous(config):
        torch.distributed.init_process_group("gloo")
        connections = psutil.Process().parent().net_connections()
        hosts = [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]
        return {"hosts": hosts, "size": torch.distributed.get_world_size()}

    trainable = tune.with_resources(tune.make_distributed(describe_rendezvous, 2), {"cpu": 1})
    assert [(r.metrics["hosts"], r.metrics["size"]) for r in run_fit(trainable, num_samples=2)] == [
        (["127.0.0.1"], 2)
    ] * 2


LIBRARIES_SCRIPT = """
    import os, runtime, tuner as tune
    if "LOCAL_RANK" in os.environ:  # Lightning has run the script again. Its fit need not wait for the imports.
        tune.Tuner(print).fit()

    import lightning, torch
    from accelerate import Accelerator
    from tuner.integration.lightning import TuneReportCheckpointCallback

    class Model(lightning.LightningModule):
        def __init__(self, target):
            super().__init__()
            self.weight, self.target = torch.nn.Parameter(torch.zeros(())), target
        def training_step(self, batch, index):
            return -self.weight * self.target * (self.global_rank + 1)
        def validation_step(self, batch, index):
            self.log("weight", self.weight, sync_dist=True)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    def train_lightning(config):
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy=config["strategy"], max_epochs=1, logger=False,
            callbacks=[TuneReportCheckpointCallback()], enable_progress_bar=False, enable_checkpointing=False,
        )
        trainer.fit(Model(2), [torch.ones(1)], [torch.ones(1)])

    def train_accelerate(config):
        accelerator = Accelerator(cpu=True)
        return {"weight": accelerator.reduce(torch.tensor(accelerator.process_index + 1), "sum").item()}

    def run_trial(trainable, strategy=None):
        return tune.Tuner(trainable, {"strategy": strategy}, run_config=tune.RunConfig(verbose=0)).fit()[0]

    runtime.init(num_cpus=2)
    for result in [
        run_trial(tune.make_distributed(train_lightning, 2), "ddp"),
        run_trial(tune.make_distributed(train_accelerate, 2)),
        run_trial(train_lightning, "ddp_spawn"),
    ]:
        assert result.error is None, result.error
        assert (result.metrics["weight"], result.metrics["training_iteration"]) == (3, 1), result.metrics
    error = run_trial(train_lightning, "ddp").error
    assert "make_distributed" in str(error), error
"""


def test_lightning_and_accelerate_train_and_script_rerun_is_refused(run_script):
    pytest.importorskip("lightning")
    pytest.importorskip("accelerate")
    run_script(LIBRARIES_SCRIPT)
