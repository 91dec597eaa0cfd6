import importlib.util
import os
from pathlib import Path

import pytest

import runtime
import tuner as tune


@pytest.fixture(scope="session")
def simulation():
    """The Simulation class. Tests are imported by path, so they can't import each other."""
    spec = importlib.util.spec_from_file_location("simulation", Path(__file__).with_name("simulation.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Simulation


@pytest.fixture(scope="module")
def shared_runtime():
    """One runtime for a whole test module."""
    runtime.shutdown()
    yield
    runtime.shutdown()


@pytest.fixture
def running_runtime(shared_runtime):
    """The module's runtime, started again if an earlier test has ended it."""
    runtime.init(num_cpus=2, resources={"licence": 1}, ignore_reinit_error=True)


@pytest.fixture
def fit(running_runtime, tmp_path):
    """`fit(trainable, space, **options)` takes the options of TuneConfig and RunConfig together."""

    def fit(trainable, space=None, **options):
        os.environ.pop("PYTEST_CURRENT_TEST", None)  # Otherwise each test needs its own fork server.
        search = {name: options.pop(name) for name in tune.TuneConfig.__dataclass_fields__ if name in options}
        run = tune.RunConfig(**{"storage_path": tmp_path, "verbose": 0, **options})
        return tune.Tuner(
            trainable, param_space=space, tune_config=tune.TuneConfig(**search), run_config=run
        ).fit()

    return fit
