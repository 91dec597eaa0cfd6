"""The base class of loggers, and Ray's loggers whose files every trial writes by itself."""

from typing import Any

from tuner.core.callback import Callback
from tuner.core.trial import Trial


class LoggerCallback(Callback):
    """A Callback with one hook for each event that a logger records."""

    can_request_checkpoint = False  # So no report waits for it.

    def log_trial_start(self, trial: Trial) -> None:
        """Called when a task of `trial` starts."""

    def log_trial_restore(self, trial: Trial) -> None:
        """Called when `trial` starts from a checkpoint."""

    def log_trial_save(self, trial: Trial) -> None:
        """Called when `trial` has saved a checkpoint."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """Called for each report of `trial`."""

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """Called when `trial` has finished or failed."""

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=True)


class JsonLoggerCallback(LoggerCallback):
    """Has no effect: each trial writes its `result.json` and `params.json` itself."""


class CSVLoggerCallback(LoggerCallback):
    """Has no effect: each trial writes its `progress.csv` itself."""
