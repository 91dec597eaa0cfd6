"""The interface of trial schedulers, and the controller that their hooks receive."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from tuner.core.trial import Trial, TrialCheckpoint


class TuneController(Protocol):
    """A scheduler's view of the experiment. Requests take effect when the hook has returned."""

    @property
    def replaying(self) -> bool:
        """Whether a restore replays recorded events. Requests about trials are then ignored."""

    @property
    def search_ended(self) -> bool:
        """Whether every trial of this fit has been added."""

    def get_trials(self) -> Sequence[Trial]:
        """Return every trial, in the order of creation."""

    def get_trials_in(self, status: str) -> Collection[Trial]:
        """Return the trials that have `status`, in the order in which they got it."""

    def get_live_trials(self) -> Collection[Trial]:
        """Return the trials that are pending, running or paused."""

    def stop_trial(self, trial: Trial) -> None:
        """Terminate a trial: a running one at its next report, any other immediately."""

    def pause_trial(self, trial: Trial) -> None:
        """Pause a trial: a running one at its next report with a checkpoint, a pending one immediately."""

    def resume_trial(self, trial: Trial) -> None:
        """Queue a paused trial, or cancel a pause that has not taken effect."""

    def clone_trial(self, trial: Trial, checkpoint: TrialCheckpoint, config: dict[str, Any]) -> None:
        """Make `trial` continue from another trial's checkpoint, with a new config."""

    def request_checkpoint(self, trial: Trial) -> None:
        """Make a class trainable save after the current report. It has no effect on a function."""

    def keep_checkpoint(self, checkpoint: TrialCheckpoint) -> None:
        """Protect a checkpoint from deletion until a matching `release_checkpoint`."""

    def release_checkpoint(self, checkpoint: TrialCheckpoint) -> None:
        """Undo one `keep_checkpoint`."""


class TrialScheduler:
    """Decides at each report whether a trial continues. Every hook has a default.

    Hooks are called one at a time, possibly on a background thread. A change to `trial.config` takes effect
    at the trial's next start.
    """

    CONTINUE = "CONTINUE"
    PAUSE = "PAUSE"
    STOP = "STOP"
    NOOP = "NOOP"

    # Class attributes, since users' subclasses often don't call __init__.
    _metric: str | None = None
    _mode: str | None = None

    def __init__(self, metric: str | None = None, mode: str | None = None) -> None:
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}.")
        self._metric = metric
        self._mode = mode

    @property
    def metric(self) -> str | None:
        """The metric that trials are compared by."""
        return self._metric

    @property
    def mode(self) -> str | None:
        """Whether "min" or "max" is best."""
        return self._mode

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Begin a fit with TuneConfig's metric and mode. Return False if they conflict with its own."""
        if (metric and self._metric not in (None, metric)) or (mode and self._mode not in (None, mode)):
            return False
        self._metric = metric or self._metric
        self._mode = mode or self._mode
        return True

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        """A trial was created. Its config may still be completed here."""

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        """Return CONTINUE, PAUSE or STOP for the trial that reported `result`."""
        return TrialScheduler.CONTINUE

    def on_checkpoint(
        self, tune_controller: TuneController, trial: Trial, checkpoint: TrialCheckpoint
    ) -> None:
        """A trial saved. If the checkpoint came with a report, `on_trial_result` follows."""

    def on_trial_pause(self, tune_controller: TuneController, trial: Trial) -> None:
        """A trial has become PAUSED: its process has exited and its checkpoint is recorded."""

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        """A running trial has become TERMINATED, for any reason."""

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        """A pending or paused trial has become TERMINATED."""

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        """A trial has failed and has no retry left."""

    def on_search_end(self, tune_controller: TuneController) -> None:
        """No more trials will be added."""

    def on_idle(self, tune_controller: TuneController) -> None:
        """Every live trial is paused and the searcher suggests none. Unless one is resumed, the oldest is."""

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        """Return a paused trial for a free worker, or None to prefer a new trial. Must have no side effects."""
        if not tune_controller.search_ended:
            return None
        return next(iter(tune_controller.get_trials_in(Trial.PAUSED)), None)


class FIFOScheduler(TrialScheduler):
    """Runs every trial to its end, in the order of creation."""
