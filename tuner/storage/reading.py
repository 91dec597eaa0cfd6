"""Reads stored experiments. This runs none of the user's code, and unpickles nothing without a codec."""

import contextlib
import os
from typing import Any

import msgspec

from tuner.core import records as r
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.errors import TuneError
from tuner.storage.checkpoint import SavedCheckpoint
from tuner.storage.config_codec import ConfigCodec, RemovedOptionError, restore_timestamps
from tuner.storage.encoding import from_json
from tuner.storage.files import open_inside
from tuner.storage.journal import JournalReader, has_journal, has_live_writer
from tuner.storage.requests import is_fit_running
from tuner.storage.trial_log import read_unrecorded_reports


def apply_new_records(
    reader: JournalReader, state: ExperimentState | None = None, codec: ConfigCodec | None = None
) -> ExperimentState:
    """Apply the reader's new records to `state`, or to a new state, and return that."""
    for record in reader:
        if type(record) is r.Created:
            state = ExperimentState(reader.directory, record, SavedCheckpoint)
            continue
        assert state
        if type(record) is r.Added or type(record) is r.Cloned or type(record) is r.Reconfigured:
            if record.timestamps:
                restore_timestamps(record.config, record.timestamps)
            if codec:
                with contextlib.suppress(RemovedOptionError):  # Such a trial keeps its JSON form.
                    record.config = codec.decode(record.config, record.pickled)
        state.apply_record(record)
    if state is None:
        raise TuneError(f"{reader.path} is empty: its run ended before it wrote a record.")
    return state


def read_experiment(path: str | os.PathLike[str], codec: ConfigCodec | None = None) -> ExperimentState:
    """Return the experiment's current state, including reports that only its trials' logs hold."""
    directory = os.path.abspath(os.path.expanduser(path))
    if not has_journal(directory):
        raise FileNotFoundError(f"{directory} is not an experiment directory: it has no journal.jsonl.")
    had_writer = has_live_writer(directory)  # Checked first, because the fit may end during the read.
    state = apply_new_records(JournalReader(directory), None, codec)
    is_running = had_writer or (not state.end_reason and is_fit_running(directory, state.fit.host))
    apply_unrecorded_reports(state, is_running)
    return state


def apply_unrecorded_reports(state: ExperimentState, alive: bool) -> None:
    """Apply the reports in the logs of unfinished trials. Unless the fit is `alive`, also end those trials."""
    running, pending = (state.trials_by_status[status].values() for status in (Trial.RUNNING, Trial.PENDING))
    for trial in [*running, *pending]:
        reports, is_finished = read_unrecorded_reports(trial)
        for report in reports:
            state.apply_record(report)
        if alive:
            continue
        if is_finished or trial.command == "stop":
            reason = trial.command_reason or "completed"
            state.apply_record(r.Ended(0.0, trial.trial_id, "TERMINATED", reason))
        else:
            state.apply_record(r.Ended(0.0, trial.trial_id, "INTERRUPTED", "killed"))


def read_trial(path: str | os.PathLike[str]) -> tuple[Trial, r.FitStarted]:
    """Return a trial and its latest fit: from the journal, or from its own files if it was copied alone."""
    directory = os.path.abspath(os.path.expanduser(path))
    if has_journal(parent := os.path.dirname(directory)):
        state = read_experiment(parent)
        for trial in state.trials:
            if trial.path == directory and not trial.is_removed:
                return trial, state.fit
    if not os.path.isfile(f"{directory}/params.json"):
        raise FileNotFoundError(
            f"{directory} is not a trial directory. For a whole experiment, use ResultGrid.from_path()."
        )
    return _read_detached_trial(os.path.realpath(directory)), r.FitStarted(0.0)


def _read_detached_trial(directory: str) -> Trial:
    parent, name = os.path.split(directory)
    with open_inside(directory, f"{directory}/params.json") as file:
        try:
            config = msgspec.convert(from_json(file.read()), dict[str, Any])
        except (ValueError, msgspec.MsgspecError) as error:
            raise TuneError(f"{directory}/params.json is damaged: {error}.") from None
    state = ExperimentState(parent, r.Created(0.0, r.FORMAT_VERSION, "", "", "", {}), SavedCheckpoint)
    state.apply_record(r.Added(0.0, name, name, name, "", config))
    [trial] = state.trials
    reports, is_finished = read_unrecorded_reports(trial)
    for report in reports:
        if report.checkpoint and not os.path.isdir(f"{directory}/{report.checkpoint.directory}"):
            report.checkpoint = None
        state.apply_record(report)
    if is_finished:
        state.apply_record(r.Ended(0.0, name, "TERMINATED"))
    elif os.path.isfile(f"{directory}/error.txt"):
        with open_inside(directory, f"{directory}/error.txt") as file:
            failure = r.Failure("TrialError", "", file.read().decode(errors="replace"))
        state.apply_record(r.Ended(0.0, name, "ERROR", "error", failure))
    else:
        state.apply_record(r.Ended(0.0, name, "INTERRUPTED"))
    trial.trial_id = str(trial.last_result.get("trial_id", name))
    return trial
