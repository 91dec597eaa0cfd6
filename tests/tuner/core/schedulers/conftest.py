import runpy
from pathlib import Path

import pytest

import tuner as tune


@pytest.fixture(scope="session")
def simulate():
    """`simulate(scheduler, qualities, measure)`: simulated trials, one for each `config["q"]`."""
    simulation = runpy.run_path(str(Path(__file__).parents[2] / "simulation.py"))["Simulation"]

    def simulate(
        scheduler,
        qualities,
        measure=lambda q, step: q,
        step_count=9,
        checkpoint_interval=1,
        stop=None,
        **options,
    ):
        return simulation(
            {"q": tune.grid_search(qualities)},
            tune.TuneConfig(**{"metric": "score", "mode": "max", "scheduler": scheduler, **options}),
            tune.RunConfig(stop=stop),
            measure=lambda config, step: {"score": measure(config["q"], step)},
            step_count=step_count,
            checkpoint_interval=checkpoint_interval,
        )

    return simulate
