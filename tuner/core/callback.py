"""The base classes of plug-ins that observe a fit."""

from typing import Any

from tuner.core.trial import Trial


class Callback:
    """Receives the events of a fit. Hooks are called with keyword arguments, and should accept `**info`.

    They run in order on the thread that called `fit()`, and trials continue while one is slow. `iteration`
    counts the fit's events. A step that a trial repeats after a retry is not passed again.
    """

    # Whether `on_trial_result` may set "should_checkpoint". A class trainable's report then waits for it.
    can_request_checkpoint = True

    def get_state(self) -> Any:
        """Return picklable state to store with the experiment, or None."""
        return None

    def set_state(self, state: Any) -> None:
        """Receive the last stored result of `get_state`, before `setup`, when the experiment is resumed."""

    def setup(self, **info: Any) -> None:
        """The fit begins. `info` has stop, num_samples, total_num_samples and experiment_path."""

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """The hooks for one event follow."""

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """The hooks for one event are complete."""

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial starts, or starts again."""

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """The trial that has just started continues from a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        """A trial reported. Values set in `result` are stored; "should_checkpoint" makes a class save."""

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial saved a checkpoint, which is `trial.checkpoint`."""

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Any, **info: Any
    ) -> None:
        """A trial saved `checkpoint`. It is not deleted before this hook returns."""

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial was terminated without an error."""

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial failed, and will be retried."""

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial failed, and has no retry left."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """The fit ends, for any reason."""


class ProgressReporter:
    """Override `should_report` and `report` to print progress yourself. They run after each event."""

    def setup(
        self,
        start_time: float | None = None,
        total_samples: int | None = None,
        metric: str | None = None,
        mode: str | None = None,
        **info: Any,
    ) -> None:
        """The fit begins."""

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        """Return whether to call `report` now."""
        raise NotImplementedError

    def report(self, trials: list[Trial], done: bool, *sys_info: Any) -> None:
        """Print the progress of `trials`."""
        raise NotImplementedError
