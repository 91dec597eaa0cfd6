"""Times resuming, extending and reading a finished grid search: `python benchmarks/stored_experiments.py N...`.

The journal of N trials is synthetic. Times are the driver's CPU seconds, with the runtime already started.
"""

import shutil
import sys
import tempfile
import time
from contextlib import suppress
from unittest import mock

import tuner as tune
from tuner.core import records as r


def train(config):
    return {"loss": config["x"]}


def run_search(directory, point_count, name="study"):
    return tune.Tuner(
        train,
        param_space={"x": tune.grid_search(list(range(point_count))), "width": 8},
        tune_config=tune.TuneConfig(metric="loss", mode="min", seed=0),
        run_config=tune.RunConfig(name, directory, resume=True, verbose=0),
    ).fit()


def write_finished_trials(plan, launcher, journal, state, summary, fit_started, *_):
    """Replaces the fit's event loop."""
    journal.append([fit_started])
    for index in range(plan.search.total):
        trial_id, now = f"{state.created.uid[:5]}_{index:05d}", time.time()
        suggestion = plan.search.suggest(trial_id)
        metrics = {"loss": index, "done": True, "training_iteration": 1, "trial_id": trial_id}
        config, replay_data = suggestion.config, suggestion.memo
        journal.append(
            [
                r.Added(now, trial_id, trial_id, trial_id, str(index), config, None, ["x"], replay_data),
                r.Started(now, trial_id, 1),
                r.Reported(now, trial_id, 1, 1, metrics),
                r.Ended(now, trial_id, "TERMINATED", "completed"),
            ]
        )
    journal.append([r.SearchEnded(time.time()), r.FitEnded(time.time(), "completed")])
    raise InterruptedError


def measure_call(label, function, *arguments):
    start_time = time.process_time()
    result = function(*arguments)
    print(f"  {label}: {time.process_time() - start_time:.2f} s", flush=True)
    return result


for trial_count in map(int, sys.argv[1:]):
    print(f"{trial_count:,} trials")
    with tempfile.TemporaryDirectory() as directory:
        run_search(directory, 1, "warm-up").get_dataframe()
        with mock.patch("tuner.controller.fit.run_trials", write_finished_trials), suppress(InterruptedError):
            run_search(directory, trial_count)
        shutil.copytree(f"{directory}/study", f"{directory}/copy")
        assert len(measure_call("resume", run_search, directory, trial_count)) == trial_count
        assert len(measure_call("extend", run_search, directory, trial_count + 1, "copy")) == trial_count + 1
        measure_call("resume after extending", run_search, directory, trial_count + 1, "copy")
        measure_call("tune.load", tune.load, f"{directory}/study")
        results = tune.ResultGrid.from_path(f"{directory}/study")
        measure_call("aggregate_metrics", results.aggregate_metrics, "width")
        measure_call("to_csv", results.to_csv, f"{directory}/table.csv")
        del results
