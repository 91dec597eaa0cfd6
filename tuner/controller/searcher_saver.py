"""Stores the state of a user's Searcher that defines `save` and `restore`."""

import os
import time
import warnings
from collections.abc import Sequence

from runtime import files
from searchers import Search
from tuner.controller.fit_loop import FitLoop
from tuner.controller.observers import FitObserver
from tuner.core import records as r
from tuner.storage.journal import JournalReader
from tuner.storage.pickles import PYTHON_VERSION, contains_bytecode, to_minor_version

_FILE_NAMES = ("searcher-0.pkl", "searcher-1.pkl")  # Alternated, so that the recorded one is always complete.
_MAX_TIME_FRACTION = 0.1


def restore_searcher(search: Search, directory: str, record: r.SearcherSaved | None) -> None:
    """Restore `search` from the save that `record` describes, if there is one."""
    if not (record and search.has_saved_state and os.path.exists(path := f"{directory}/{record.file}")):
        return
    if os.path.isfile(path) and _has_bytecode(path):
        writer_version = _read_writer_version(directory)
        if writer_version != PYTHON_VERSION:
            warnings.warn(
                f"{path} holds bytecode of Python {writer_version}, which Python {PYTHON_VERSION} cannot run. "
                "The searcher's state is rebuilt from the recorded trials instead.",
                stacklevel=1,
            )
            return
    search.restore(path, record.replay_position)


def _has_bytecode(path: str) -> bool:
    with open(path, "rb") as file:
        return contains_bytecode(file.read())


def _read_writer_version(directory: str) -> str:
    """Return the Python version of the fit that last saved the searcher."""
    fit_version = writer_version = ""
    for record in JournalReader(directory):
        if isinstance(record, r.FitStarted):
            fit_version = to_minor_version(record.versions.get("python", ""))
        elif isinstance(record, r.SearcherSaved):
            writer_version = fit_version
    return writer_version


class SearcherSaver(FitObserver):
    """Saves the searcher, between calls to the policy, after trials have been added or have ended."""

    def __init__(self, search: Search, loop: FitLoop, last_record: r.SearcherSaved | None) -> None:
        self._search = search
        self._loop = loop
        self._last_file = last_record and last_record.file
        self._next_save_time = 0.0
        self._is_saving = False
        self._is_stale = False

    def handle_records(self, records: Sequence[r.Record]) -> None:
        for record in records:
            if isinstance(record, r.SearcherSaved):
                self._last_file, self._is_saving = record.file, False
            self._is_stale |= isinstance(record, r.Added | r.Ended | r.FitEnded)
        is_due = self._loop.experiment.state.end_reason or time.monotonic() >= self._next_save_time
        if self._is_stale and is_due and not self._is_saving:
            self._is_saving, self._is_stale = True, False
            self._loop.call_between_policy_calls(self._save_searcher)

    def _save_searcher(self) -> r.SearcherSaved:
        start_time = time.monotonic()
        file_name = _FILE_NAMES[self._last_file == _FILE_NAMES[0]]
        path = f"{self._loop.experiment.state.path}/{file_name}"
        replay_position = self._search.save(path)
        files.push(path)
        self._next_save_time = start_time + (time.monotonic() - start_time) / _MAX_TIME_FRACTION
        return r.SearcherSaved(time.time(), file_name, replay_position)
