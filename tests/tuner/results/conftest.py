from contextlib import closing
from itertools import count

import pytest

import tuner as tune
from tuner.core import records as r
from tuner.storage.directories import open_journal


@pytest.fixture
def store_experiment(tmp_path):
    """`store_experiment(*trials)` writes a journal. A trial is a list of reports or losses; an empty one failed."""
    clock = count()

    def store_experiment(
        *trials,
        name="run",
        suffix="",
        configs=None,
        groups=None,
        failing=(),
        timed_out=(),
        checkpoints=False,
        **fit,
    ):
        directory = tmp_path / f"{name}{suffix}"
        records = [
            r.Created(next(clock), r.FORMAT_VERSION, name, "0" * 16, "train", {}),
            r.FitStarted(0, **fit),
        ]
        for index, reports in enumerate(trials):
            trial, config = f"t{index}", configs[index] if configs else {"x": index}
            records.append(r.Added(0, trial, trial, trial, "", config, group=groups and groups[index]))
            for step, report in enumerate(reports, 1):
                report = report if isinstance(report, dict) else {"loss": report}
                automatic = {"done": False, "training_iteration": step, "trial_id": trial}
                checkpoint = r.CheckpointInfo(f"checkpoint_{step:06d}", step, 0) if checkpoints else None
                records.append(r.Reported(0, trial, step, step, {**report, **automatic}, checkpoint))
                if checkpoint:
                    (directory / trial / checkpoint.directory).mkdir(parents=True)
                    (directory / trial / checkpoint.directory / "weights").write_bytes(bytes(1000))
            if reports and index not in failing:
                records.append(
                    r.Ended(0, trial, "TERMINATED", "trial_timeout" if index in timed_out else "completed")
                )
            else:
                records.append(r.Ended(0, trial, "ERROR", "error", r.Failure("Oops", "=no\nway")))
        with closing(open_journal(str(directory), new=True)) as journal:
            journal.append(records)
        return tune.ResultGrid.from_path(directory)

    return store_experiment
