"""Runs one long search in fresh processes, and fails unless processes, descriptors and memory stay flat.

The driver's memory is shown but not judged, since it holds every trial's result.
"""

import argparse
import os
import random
import sys
import tempfile
import time

import psutil

import runtime
import tuner as tune

SAMPLE_COUNT = 20
COUNTS = ("processes", "driver fds", "node fds", "fork server fds")
SIZES = ("node MB", "fork server MB", "driver MB")
# For garbage that awaits collection. In the full run, a leak of 42 bytes a trial exceeds it.
TOLERANCE_MB = 2.0
ROLE_LABELS = {"driver": "driver", "node": "node", "template": "fork server"}  # By role in `runtime.state()`.


def train(config):
    reused = "SOAK_HAS_RUN" in os.environ
    os.environ["SOAK_HAS_RUN"] = "1"
    if config["x"] < 0.01:
        raise ValueError("One trial in a hundred fails,")
    if config["x"] < 0.02:
        os._exit(1)  # and one crashes.
    return {"loss": config["x"], "reused": reused}


class SamplingSearcher(tune.Searcher):
    """Measures the run before every `interval`th config. No trial can start meanwhile, unlike in a callback."""

    def __init__(self, interval):
        super().__init__()
        self.interval, self.suggested_count, self.samples = interval, 0, []
        self.rng, self.start_time = random.Random(0), time.monotonic()

    def suggest(self, trial_id):
        self.suggested_count += 1
        if self.suggested_count % self.interval == 0:
            sample = {"trials": self.suggested_count, "seconds": time.monotonic() - self.start_time}
            self.samples.append(sample := sample | measure_processes())
            if len(self.samples) == 1:
                print(*(f"{name:>15}" for name in sample))
            print(*(f"{round(value, 1):15}" for value in sample.values()), flush=True)
        return {"x": self.rng.random()}

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass


def measure_processes():
    """Wait until the running trials have ended, so that samples are comparable under any load."""
    deadline = time.monotonic() + 180
    while (state := runtime.state())["tasks"] or any(
        entry["role"] == "worker" for entry in state["processes"]
    ):
        assert time.monotonic() < deadline, f"Tasks or workers remain after 180 s: {state}"
        time.sleep(0.01)
    driver = psutil.Process()
    groups = {
        label: [psutil.Process(entry["pid"]) for entry in state["processes"] if entry["role"] == role]
        for role, label in ROLE_LABELS.items()
    }
    assert all(groups.values()), state
    sample = {"processes": 1 + len(driver.children(recursive=True))}
    for label, processes in groups.items():
        sample[f"{label} fds"] = sum(process.num_fds() for process in processes)
        memories = [process.memory_info() for process in processes]
        sample[f"{label} MB"] = sum(memory.rss - memory.shared for memory in memories) / 2**20
    return {name: sample[name] for name in COUNTS + SIZES}


def find_growing_metrics(samples):
    """Return the metrics whose minimum in the last quarter exceeds their maximum in the first."""
    early, late = samples[: SAMPLE_COUNT // 4], samples[-SAMPLE_COUNT // 4 :]
    tolerances = dict.fromkeys(COUNTS, 0) | {"node MB": TOLERANCE_MB, "fork server MB": TOLERANCE_MB}
    return [
        name
        for name in tolerances
        if min(sample[name] for sample in late) > max(sample[name] for sample in early) + tolerances[name]
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100_000, help="each takes about 20 kB in TMPDIR")
    trial_count = max(SAMPLE_COUNT, parser.parse_args().trials)
    searcher = SamplingSearcher(trial_count // SAMPLE_COUNT)
    runtime.init(num_cpus=2, num_gpus=0)
    with tempfile.TemporaryDirectory(prefix="soak-") as storage:
        results = tune.Tuner(
            train,
            tune_config=tune.TuneConfig(search_alg=searcher, num_samples=trial_count),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        assert len(results) == searcher.suggested_count == trial_count
        for result in results:
            assert result.error if result.config["x"] < 0.02 else result.metrics["reused"] is False, result
    if growing_metrics := find_growing_metrics(searcher.samples):
        sys.exit(f"Not flat: {', '.join(growing_metrics)}")
    print(f"Flat over {trial_count} trials.")


if __name__ == "__main__":
    main()
