"""Finds experiments and trials by name, and follows an experiment's journal."""

import os
import time
from collections.abc import Iterator

from tuner.core import records as r
from tuner.core.trial import Trial
from tuner.errors import TuneError, format_suggestion
from tuner.results.gc_pause import pause_gc
from tuner.results.loading import resolve_experiments
from tuner.storage.directories import find_newest_run, get_storage_root, is_exact_path
from tuner.storage.journal import JournalReader, has_journal
from tuner.storage.reading import apply_new_records, apply_unrecorded_reports
from tuner.storage.requests import is_fit_running
from tuner.ui.progress.tracker import Progress, ProgressTracker


class _TimingReader(JournalReader):
    """Also keeps the times of a fit's records, which the state doesn't."""

    def __init__(self, directory: str) -> None:
        super().__init__(directory)
        self.end_records: list[r.Ended] = []  # Of the latest fit, not yet passed to the tracker.
        self.last_record_times: dict[str, float] = {}  # By trial id.
        self.last_failures: dict[str, r.Failure] = {}
        self.last_record_time = self.earlier_fits_s = self._fit_start_time = 0.0

    def __iter__(self) -> Iterator[r.Record]:
        for record in super().__iter__():
            self.last_record_times[getattr(record, "trial", "")] = record.time
            if type(record) is r.Ended:
                self.end_records.append(record)
                if record.failure:
                    self.last_failures[record.trial] = record.failure
            elif type(record) is r.FitStarted:
                self.earlier_fits_s += self._fit_start_time and self.last_record_time - self._fit_start_time
                self._fit_start_time, self.end_records = record.time, []
            if type(record) not in r.MANAGEMENT_RECORD_TYPES:
                self.last_record_time = record.time
            yield record


class ExperimentMonitor:
    """An experiment, from its journal alone. If its driver died, it has the end reason "killed"."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._read_journal()
        self.read_new_records()

    @pause_gc()
    def _read_journal(self) -> None:
        self.journal = _TimingReader(self.directory)
        self.state = apply_new_records(self.journal)
        self.tracker = ProgressTracker(self.state, budget_used_s=self.journal.earlier_fits_s)

    def read_new_records(self) -> None:
        """Apply what the journal has gained, and detect a dead driver."""
        if self.state.end_reason and os.path.getsize(self.journal.path) > self.journal.offset:
            self._read_journal()  # It has been resumed.
        # In this order, so that a fit that ends meanwhile isn't reported as killed.
        is_running = not self.state.end_reason and is_fit_running(self.directory, self.state.fit.host)
        fit = self.state.fit
        apply_new_records(self.journal, self.state)
        if self.state.fit is not fit:
            self.tracker = ProgressTracker(self.state, budget_used_s=self.journal.earlier_fits_s)
        elif not is_running and not self.state.end_reason:
            apply_unrecorded_reports(self.state, alive=False)
            self.state.end_reason = "killed"
        self.tracker.handle_records(self.journal.end_records)
        self.journal.end_records = []

    @property
    def is_running(self) -> bool:
        """Whether a fit was writing the journal at the last read."""
        return self.state.end_reason is None

    def get_progress(self) -> Progress:
        """Return the progress now, or at the experiment's end."""
        return self.tracker.get_progress(time.time() if self.is_running else self.journal.last_record_time)

    def find_trial(self, name: str) -> Trial:
        """Return the trial with this id, name, directory or index, or the best one for "best"."""
        if (trial := self._match_trial(name)).is_removed:
            raise TuneError(f"Trial {trial.trial_id} of {self.directory} was removed.")
        return trial

    def _match_trial(self, name: str) -> Trial:
        trials, name = self.state.trials, os.path.basename(name.rstrip("/"))
        if name in self.state.trials_by_id:
            return self.state.trials_by_id[name]
        matches = [trial for trial in trials if name in (trial.name, os.path.basename(trial.path))]
        if not matches and name == "best":
            if not (best := self.tracker.find_best()):
                raise TuneError(
                    f"{self.directory} has no best trial: it has no metric and mode, or no score yet."
                )
            matches = [best[0]]
        if not matches and name.isdecimal() and int(name) < len(trials):
            matches = [trials[int(name)]]
        if len(matches) > 1:
            raise TuneError(
                f"{len(matches)} trials are named {name!r}. Give an id, such as {matches[0].trial_id}."
            )
        if not matches:
            names = [*self.state.trials_by_id, *(trial.name for trial in trials)]
            subject = "Its trials so far" if self.is_running else "Its trials"
            range_hint = f" {subject} are numbered 0 to {len(trials) - 1}." if trials else " It has none yet."
            hint = "" if name.isdecimal() and len(name) < 8 else format_suggestion(name, names)
            raise TuneError(f"{self.directory} has no trial {name!r}.{hint or range_hint}")
        return matches[0]


def find_experiments(name: str) -> list[str]:
    """Return the directory of the experiment `name` or, if `name` is no experiment, those below it."""
    if not name:
        raise TuneError("The experiment's name is empty.")
    path = os.path.expanduser(name).removesuffix("/journal.jsonl")
    for candidate in (path, os.path.join(get_storage_root(), path)):
        directory = os.path.abspath(candidate)
        if has_journal(directory := directory if is_exact_path(path) else find_newest_run(directory)):
            return [directory]
    return resolve_experiments(name)[1]


def open_experiment(name: str) -> ExperimentMonitor:
    """Open the single experiment that `name` identifies."""
    first, *others = find_experiments(name)
    if others:
        raise TuneError(f"{name} holds {len(others) + 1} experiments. Name one, such as {first}.")
    return ExperimentMonitor(first)
