"""Searches whose storage_path no worker can see."""

import atexit
import json
import os
import tempfile
import time
from pathlib import Path

import pytest

import runtime as ray
import tuner as tune
from tuner.schedulers import PopulationBasedTraining


@pytest.fixture
def storage(cluster, request):
    ray.init(cluster, ignore_reinit_error=True)
    return cluster.private_directory / request.node.name


def run_fit(trainable, space, storage, tune_config=None, **run):
    run = tune.RunConfig(storage_path=storage, verbose=0, **run)
    return tune.Tuner(trainable, param_space=space, tune_config=tune_config, run_config=run).fit()


def read_checkpoint(checkpoint):
    with checkpoint.as_directory() as directory:
        return json.loads(Path(directory, "state").read_text())


def count_steps(config):
    steps = read_checkpoint(checkpoint) if (checkpoint := tune.get_checkpoint()) else []
    while len(steps) < config["steps"]:
        steps.append(ray.util.get_node_ip_address())
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "state").write_text(json.dumps(steps))
            metrics = {
                "score": len(steps) * config.get("rate", 1),
                "kept": len(list(Path().glob("checkpoint_*"))),
            }
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(directory))
        while len(steps) == config.get("stall_at") and not ray.get_runtime_context().attempt_number:
            time.sleep(0.01)


def test_trial_files_are_stored_under_storage_path(cluster, storage):
    def train(config):
        print("printed", config["end"])
        Path("plots").mkdir()
        Path("plots/a.txt").write_text("a")
        atexit.register(Path("at-exit").write_text, "b")
        count_steps(config)
        if config["end"] == "crash":
            Path("before-crash").write_text("c")
            os._exit(1)

    space = {"steps": 6, "end": tune.grid_search(["return", "crash"])}
    good, crashed = run_fit(train, space, storage, checkpoint_config=tune.CheckpointConfig(num_to_keep=1))
    for result in (good, crashed):
        directory = Path(result.path)
        assert storage in directory.parents
        assert (directory / "plots/a.txt").read_text() == "a"
        assert (directory / "stdout").read_text() == f"printed {result.config['end']}\n"
        assert [path.name for path in directory.glob("checkpoint_*")] == ["checkpoint_000005"]
        assert read_checkpoint(result.checkpoint) == [result.metrics["node_ip"]] * 6
        assert len((directory / "result.json").read_text().splitlines()) == 6
        assert result.metrics["node_ip"] in {machine.ip for machine in cluster.machines}
    assert Path(good.path, "at-exit").exists() and Path(crashed.path, "before-crash").exists()
    assert json.loads(Path(good.path, "result.json").read_text().splitlines()[-1])["done"]


def test_shared_directory_is_not_replicated(storage, tmp_path):
    (result,) = run_fit(lambda config: {"directory": os.getcwd()}, {}, tmp_path)
    assert result.metrics["directory"] == result.path


def test_clones_get_their_checkpoints(storage):
    mutations = {"rate": [1, 100]}
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, hyperparam_mutations=mutations, synch=True
    )
    search = tune.TuneConfig(metric="score", mode="max", scheduler=scheduler)
    results = run_fit(count_steps, {"steps": 6, "rate": tune.grid_search([1, 100])}, storage, search)
    assert not results.errors
    assert [len(read_checkpoint(result.checkpoint)) for result in results] == [6, 6]
    assert list(Path(results.experiment_path).glob("pbt_*"))


def test_nested_fits_get_separate_directories_and_their_results_are_readable_on_any_machine(storage):
    @ray.remote
    def search(steps):
        results = run_fit(
            count_steps, {"steps": steps, "rate": tune.grid_search([1, 2])}, storage, name="same"
        )
        best = results.get_best_result("score", "max")
        return len(Path(best.checkpoint.path, "state").read_text().split()), results

    outcomes = ray.get([search.remote(steps) for steps in (1, 2, 3)])
    assert [steps for steps, _ in outcomes] == [1, 2, 3]
    assert {results.experiment_path for _, results in outcomes} == set(map(str, storage.iterdir()))
    assert len(list(storage.glob("*/*/result.json"))) == 6
    checkpoint = outcomes[2][1][0].checkpoint
    assert (
        len(read_checkpoint(checkpoint)) == len(ray.get(ray.remote(read_checkpoint).remote(checkpoint))) == 3
    )


def test_trial_resumes_from_its_checkpoint_when_its_machine_is_killed(cluster, storage):
    class MachineKiller(tune.Callback):
        victim = None

        def on_trial_result(self, result, **info):
            if result["score"] == 3 and not self.victim:
                self.victim = result["node_ip"]
                cluster.get_machine(self.victim).kill()

    killer = MachineKiller()
    (result,) = run_fit(count_steps, {"steps": 5, "stall_at": 3}, storage, callbacks=[killer])
    (survivor,) = cluster.plan
    assert read_checkpoint(result.checkpoint) == [killer.victim] * 3 + [survivor.ip] * 2
    assert list(result.metrics_dataframe["score"]) == [1, 2, 3, 4, 5]
    assert result.error is None


def test_large_reports_outlive_the_machine_that_made_them(cluster, storage, wait_until):
    def train(config):
        for step in range(3):
            tune.report({"step": step, "text": "x" * 150_000 * step})

    class KillWhenDone(tune.Callback):
        def on_trial_result(self, result, **info):
            if result["step"] == 0:
                wait_until(lambda: not ray.state()["tasks"])
                cluster.get_machine(result["node_ip"]).kill()
                wait_until(lambda: ray.cluster_resources()["CPU"] == 1)

    (result,) = run_fit(train, {}, storage, callbacks=[KillWhenDone()])
    assert list(result.metrics_dataframe["step"]) == [0, 1, 2]


def test_trials_with_bundles_use_a_machine_that_joins(cluster, storage, tmp_path):
    def train(config):
        (tmp_path / str(config["x"])).touch()
        while not ((tmp_path / "1").exists() and (tmp_path / "2").exists()):
            tune.report({"score": 0})
            time.sleep(0.05)

    class MachineAdder(tune.Callback):
        added = None

        def on_trial_result(self, **info):
            self.added = self.added or cluster.add_machines()

    halves = tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 0.5}])
    results = run_fit(
        tune.with_resources(train, halves),
        {"x": tune.grid_search([1, 2])},
        storage,
        callbacks=[MachineAdder()],
    )
    assert results.num_terminated == 2


def test_nested_fit_resumes_when_its_machine_is_lost(cluster, storage, tmp_path, wait_until):
    def train(config):
        with open(tmp_path / "starts", "a") as file:
            file.write(f"{config['x']}")
        while config["x"] == 2 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        count_steps({"steps": 1})

    @ray.remote
    def search():
        (tmp_path / "fit").write_text(ray.util.get_node_ip_address())
        sequential = tune.TuneConfig(max_concurrent_trials=1)
        return [
            len(read_checkpoint(result.checkpoint))
            for result in run_fit(train, {"x": tune.grid_search([1, 2])}, storage, sequential)
        ]

    ref = search.remote()
    wait_until(lambda: (tmp_path / "starts").exists() and (tmp_path / "starts").read_text() == "12")
    cluster.get_machine((tmp_path / "fit").read_text()).kill()
    wait_until(lambda: (tmp_path / "starts").read_text() == "122")
    (tmp_path / "go").touch()
    assert ray.get(ref) == [1, 1]
    assert len(list(storage.iterdir())) == 1 and len(tune.load(storage)) == 2
