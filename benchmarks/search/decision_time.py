"""Measures the CPU time of CurveSearch's decisions, near the end of a search with 8 parameters."""

import numpy as np
from policy_simulation import Simulation

from searchers import CurveSearch, uniform

SPACE = {f"x{index}": uniform(0, 1) for index in range(8)}


def measure_decision_seconds(trial_count, epoch_count):
    rng = np.random.default_rng(0)

    def compute_curve(config):
        final_loss = sum((value - 0.3) ** 2 for value in config.values()) + 0.01 * rng.normal()
        return [final_loss + 1 / epoch for epoch in range(1, epoch_count + 1)]

    simulation = Simulation(CurveSearch(epoch_count), SPACE, compute_curve, num_samples=trial_count).run()
    return np.array(simulation.start_seconds[-100:]), np.array(simulation.decision_seconds[-500:])


if __name__ == "__main__":
    for trial_count in (200, 5000):
        for epoch_count in (27, 1):
            start_seconds, all_seconds = measure_decision_seconds(trial_count, epoch_count)
            print(
                f"{trial_count} trials of {epoch_count} epochs: a new config takes "
                f"{1000 * np.median(start_seconds):.1f} ms "
                f"(median); the slowest decision takes {1000 * all_seconds.max():.1f} ms",
                flush=True,
            )
