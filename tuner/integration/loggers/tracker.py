"""The base of loggers for remote trackers. Hooks only buffer; one thread for each fit sends."""

import os
import threading
import time
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tuner.core.trial import Trial
from tuner.integration.loggers.base import LoggerCallback
from tuner.integration.loggers.scalars import get_scalars, get_step

_SEND_INTERVAL_S = 2.0
_MAX_RETRY_INTERVAL_S = 60.0
# How long a fit that has ended waits for the next trial's data to be sent.
_FLUSH_TIMEOUT_S = 300.0
_UNREACHED_FLUSH_TIMEOUT_S = 10.0


class Point(NamedTuple):
    """The numbers of one report."""

    step: int
    time: float
    scalars: dict[str, float]


@dataclass
class Update:
    """What the tracker has not received about one trial. `has_ended` closes the trial's run."""

    points: list[Point] = field(default_factory=list)
    has_ended: bool = False


class Connection(Protocol):
    """One fit's access to a tracker."""

    def connect(self) -> None:
        """Reach the tracker. It is called until it succeeds."""

    def send_update(self, trial: Trial, update: Update) -> None:
        """Create the trial's run if it has none, and apply `update`. It is retried if it raises."""


class UpdateSender:
    """Sends updates in the background. What fails to be sent is kept, and sent later."""

    def __init__(self, tracker_name: str, connection: Connection, is_connected: bool) -> None:
        self._tracker_name, self._connection, self._is_connected = tracker_name, connection, is_connected
        self._lock = threading.Lock()
        self._updates: dict[Trial, Update] = {}
        self._open_trials: set[Trial] = set()
        self._closing = threading.Event()
        self._last_progress_time = time.monotonic()
        self._last_error: Exception | None = None
        # The runtime's deadlock detector ignores threads with this prefix.
        self.thread = threading.Thread(target=self._send_until_closed, name="nestune-tracker", daemon=True)
        self.thread.start()

    def add_update(self, trial: Trial, update: Update) -> None:
        """Queue `update`, after what is already queued for `trial`."""
        with self._lock:
            pending = self._updates.setdefault(trial, Update())
            pending.points += update.points
            pending.has_ended = update.has_ended
            (self._open_trials.discard if update.has_ended else self._open_trials.add)(trial)

    def close(self) -> None:
        """End the open runs, wait while sending makes progress, and warn about anything unsent."""
        for trial in list(self._open_trials):
            self.add_update(trial, Update(has_ended=True))
        if self._is_connected:
            self._last_progress_time = time.monotonic()
        self._closing.set()
        while self.thread.is_alive() and time.monotonic() < self._last_progress_time + (
            _FLUSH_TIMEOUT_S if self._is_connected and not self._last_error else _UNREACHED_FLUSH_TIMEOUT_S
        ):
            self.thread.join(0.1)
        if self.thread.is_alive() or self._updates:
            warnings.warn(
                f"{self._tracker_name} did not receive all results: {self._last_error or 'it does not answer'}. "
                "They are stored in the experiment's directory.",
                stacklevel=1,
            )

    def _send_until_closed(self) -> None:
        interval_s = 0.0
        while not self._closing.wait(interval_s):
            has_failed = not self._send_pending()
            interval_s = min(2 * interval_s + 1, _MAX_RETRY_INTERVAL_S) if has_failed else _SEND_INTERVAL_S
        # A second attempt, because no later one would follow a transient error.
        _ = self._send_pending() or self._send_pending()

    def _send_pending(self) -> bool:
        """Return whether everything was sent. One trial's error does not hold back the others."""
        if not self._is_connected:
            try:
                self._connection.connect()
            except Exception as error:
                self._last_error = error
                return False
            self._is_connected, self._last_error, self._last_progress_time = True, None, time.monotonic()
        is_complete = True
        for trial in list(self._updates):
            with self._lock:
                update = self._updates.pop(trial)
            try:
                self._connection.send_update(trial, update)
                self._last_progress_time = time.monotonic()
            except Exception as error:
                self._last_error, is_complete = error, False
                with self._lock:
                    self._updates.setdefault(trial, Update(has_ended=update.has_ended)).points[:0] = (
                        update.points
                    )
        if is_complete:
            self._last_error = None
        return is_complete


class TrackerCallback(LoggerCallback):
    """A logger whose tracker may be slow or unavailable, and therefore is never called from a hook."""

    def __init__(self) -> None:
        self._senders: dict[
            str, UpdateSender
        ] = {}  # By experiment path: fits in threads may share a callback.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_senders": {}}

    def _create_sender(self, experiment_name: str) -> UpdateSender:
        raise NotImplementedError

    def _get_scalars(self, result: dict[str, Any]) -> dict[str, float]:
        return get_scalars(result)

    def setup(self, **info: Any) -> None:
        """Start sending for the fit in `info["experiment_path"]`."""
        path = info["experiment_path"]
        self._senders[path] = self._create_sender(os.path.basename(path))

    def log_trial_start(self, trial: Trial) -> None:
        """Open the trial's run."""
        self._add_update(trial, Update())

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """Queue the numbers of `result`."""
        self._add_update(trial, Update([Point(get_step(result), time.time(), self._get_scalars(result))]))

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """Close the trial's run."""
        self._add_update(trial, Update(has_ended=True))

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """Send what is left."""
        path = info.get("experiment_path") or (os.path.dirname(trials[0].path) if trials else None)
        if sender := self._senders.pop(path or "", None):
            sender.close()

    def _add_update(self, trial: Trial, update: Update) -> None:
        self._senders[os.path.dirname(trial.path)].add_update(trial, update)
