"""Ray's log files of population based training, from which users plot schedules."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress

from tuner.controller.observers import FitObserver
from tuner.core import records as r
from tuner.core.configs import describe_config
from tuner.core.state import ExperimentState
from tuner.storage.files import open_inside, write_file


class PbtLogWriter(FitObserver):
    """Appends each clone to `pbt_global.txt`, and to a copy of the source's `pbt_policy_<id>.txt`."""

    def __init__(self, state: ExperimentState) -> None:
        self._state = state

    def handle_records(self, records: Sequence[r.Record]) -> None:
        for record in records:
            if isinstance(record, r.Cloned):
                self._log_clone(record)

    def _log_clone(self, record: r.Cloned) -> None:
        directory, trials = self._state.path, self._state.trials_by_id
        trial, source = trials[record.trial], trials[record.source]
        checkpoint = source.checkpoints.get(record.directory)
        iterations = trial.last_result.get("training_iteration", 0), checkpoint.iteration if checkpoint else 0
        entry = [
            trial.experiment_tag,
            source.experiment_tag,
            *iterations,
            describe_config(source.config),
            record.config,
        ]
        line = json.dumps(entry).encode() + b"\n"
        write_file(f"{directory}/pbt_global.txt", line, os.O_APPEND)
        source_lines = b""
        with (
            suppress(FileNotFoundError),
            open_inside(directory, f"{directory}/pbt_policy_{source.trial_id}.txt") as file,
        ):
            source_lines = file.read()
        write_file(f"{directory}/pbt_policy_{trial.trial_id}.txt", source_lines + line)
