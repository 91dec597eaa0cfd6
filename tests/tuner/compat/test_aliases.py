"""Ray's module paths, and `import ray` itself."""

import importlib
import subprocess
import sys

import pytest

import tuner as tune
from tuner.compat import aliases

FRAMEWORKS = ("keras", "lightgbm", "pytorch_lightning", "transformers", "xgboost")

SCRIPT = """
import sys
import ray
from ray import air, train, tune
from ray.tune.schedulers.pbt import PopulationBasedTraining
from ray.tune.search.basic_variant import BasicVariantGenerator
from ray.util.queue import Queue

def objective(config):
    import ray.exceptions
    from ray.air import session
    session.report({"square": ray.get(square.remote(config["x"])), "id": train.get_context().get_trial_id()})

square = ray.remote(lambda x: x * x)
tune.register_trainable("objective", objective)
analysis = tune.run("objective", config={"x": int(sys.argv[1])}, verbose=0)
print(analysis.trials[0].last_result["square"], tune.Tuner.__module__, sys.argv[2])
try:
    import ray.data
except ImportError as error:
    print(error)
"""
EXPECTED_OUTPUT = "9 tuner.tuner --help\n`ray` is nestune here, which has no module ray.data.\n"


def test_run_ray_shadows_installed_ray(tmp_path, monkeypatch):
    (tmp_path / "installed/ray").mkdir(parents=True)
    (tmp_path / "installed/ray/__init__.py").write_text("raise SystemExit('the real Ray')")
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"), prepend=":")
    command = [sys.executable, "-m", "tuner", "run-ray", "script.py", "3", "--help"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == EXPECTED_OUTPUT


def test_install_ray_alias_reaches_workers(run_script):
    assert (
        run_script(f"import tuner\ntuner.install_ray_alias()\n{SCRIPT}", 3, "--help").stdout
        == EXPECTED_OUTPUT
    )


def test_install_after_real_ray_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", pytest)
    with pytest.raises(RuntimeError, match="already imported"):
        tune.install_ray_alias()


def test_every_alias_has_an_importable_target():
    targets = {target for target in aliases._ALIASES.values() if not target.endswith(FRAMEWORKS)}
    assert all(map(importlib.import_module, sorted(targets)))


def test_utilities_follow_ray():
    nested = {"a": {"b": [1, {"c": 2}]}, "d": 3}
    assert tune.utils.flatten_dict(nested) == {"a/b": [1, {"c": 2}], "d": 3}
    assert tune.utils.flatten_dict(nested, ".", flatten_list=True) == {"a.b.0": 1, "a.b.1.c": 2, "d": 3}
    assert tune.utils.merge_dicts(nested, {"a": {"e": 4}}) == {"a": {"b": [1, {"c": 2}], "e": 4}, "d": 3}


def test_run_starts_new_trials_from_restore_checkpoint(two_cpus, tmp_path):
    class Counter(tune.Trainable):
        count = 0

        def step(self):
            self.count += 1
            return {"count": self.count}

        def save_checkpoint(self, checkpoint_dir):
            return {"count": self.count}

        def load_checkpoint(self, checkpoint):
            self.count = checkpoint["count"]

    def read_checkpoint(config):
        return {"path": tune.get_checkpoint().path}

    assert tune.utils.validate_save_restore(Counter)
    path = tune.run(Counter, stop={"count": 2}, verbose=0).trials[0].checkpoint.path
    result = tune.run(Counter, restore=path, stop={"count": 5}, verbose=0).trials[0].last_result
    assert (result["count"], result["training_iteration"], result["iterations_since_restore"]) == (5, 5, 3)
    assert tune.run(read_checkpoint, restore=path, verbose=0).trials[0].last_result["path"] == path
