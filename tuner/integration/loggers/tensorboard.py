"""TensorBoard events: written by default if TensorBoard is installed, or in full by `TBXLoggerCallback`."""

import contextlib
import functools
import importlib.util
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from tuner.controller.observers import FitObserver
from tuner.core.callback import Callback
from tuner.core.records import Ended, Record
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.integration.loggers.base import LoggerCallback
from tuner.integration.loggers.event_file import EventFile

_MAX_REPORTS_PER_TICK = 100  # For each trial. Faster reports are sampled.
_INLINE_BATCH_SIZE = 16
_MAX_INLINE_WRITE_S = 0.005


class TBXLoggerCallback(LoggerCallback):
    """Writes every report, and the hyperparameters, into each trial's directory. It requires no package."""

    def __init__(self) -> None:
        self._files: dict[str, EventFile] = {}

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """Append the numbers of `result`."""
        self._get_file(trial).append_reports([result])

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """Append the trial's status."""
        self._get_file(trial).append_reports([], has_ended=True)
        del self._files[trial.path]

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """Forget the files of unfinished trials."""
        for trial in trials:
            self._files.pop(trial.path, None)

    def _get_file(self, trial: Trial) -> EventFile:
        if trial.path not in self._files:
            self._files[trial.path] = EventFile(trial)
        return self._files[trial.path]


class TensorBoardObserver(FitObserver):
    """Writes every trial's events from the timer thread, so that no report waits for them.

    When many trials end between two ticks, the event loop writes their files itself, in batches, for as long
    as writes are quick. The timer thread would exchange the GIL with it at every system call.
    """

    def __init__(self, state: ExperimentState) -> None:
        self._state = state
        self._ended_trials: deque[Trial] = deque()
        self._files: dict[Trial, EventFile] = {}
        self._written_counts = {trial: trial.num_reports for trial in state.trials}
        self._lock = threading.Lock()
        self._last_write_s = 0.0

    def handle_records(self, records: Sequence[Record]) -> None:
        """Write or queue the events of the trials that `records` end."""
        for record in records:
            if type(record) is Ended and (trial := self._state.trials_by_id[record.trial]).num_starts:
                self._ended_trials.append(trial)
        if len(self._ended_trials) >= _INLINE_BATCH_SIZE and self._lock.acquire(blocking=False):
            try:
                while self._ended_trials and self._last_write_s < _MAX_INLINE_WRITE_S:
                    self._write_ended_trial()
            finally:
                self._lock.release()

    def tick(self) -> None:
        """Write the reports that have arrived since the last call."""
        with self._lock:
            for trial in list(self._state.trials_by_status[Trial.RUNNING].values()):
                if trial.num_reports > self._written_counts.get(trial, 0):
                    self._write_new_reports(trial, has_ended=False)
            for _ in range(len(self._ended_trials)):
                self._write_ended_trial()

    def close(self, failed: bool) -> None:
        """Write what is left."""
        self.tick()

    def _write_ended_trial(self) -> None:
        start_time, trial = time.monotonic(), self._ended_trials.popleft()
        self._write_new_reports(trial, trial.is_finished())
        self._last_write_s = time.monotonic() - start_time

    def _write_new_reports(self, trial: Trial, has_ended: bool) -> None:
        event_file = self._files.pop(trial, None) or EventFile(trial)
        report_count, position = trial.num_reports, trial.position
        start = max(position - (report_count - self._written_counts.get(trial, 0)), 0)
        self._written_counts[trial] = report_count
        # The journal has every report, and its writer handles a full disk.
        with contextlib.suppress(OSError):
            event_file.append_reports(
                trial.history.sample_reports(start, position, _MAX_REPORTS_PER_TICK), has_ended
            )
        if not has_ended:
            self._files[trial] = event_file


def needs_automatic_events(callbacks: Sequence[Callback]) -> bool:
    """Return whether a fit with `callbacks` gets a `TensorBoardObserver`."""
    is_disabled = os.environ.get("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS") == "1"
    has_logger = any(isinstance(callback, TBXLoggerCallback) for callback in callbacks)
    return not is_disabled and not has_logger and _is_tensorboard_installed()


@functools.cache
def _is_tensorboard_installed() -> bool:
    return any(importlib.util.find_spec(name) for name in ("tensorboardX", "tensorboard"))
