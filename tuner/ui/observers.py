"""The observers that every fit gets: its progress display and the automatic loggers."""

from tuner.controller.observers import FitObserver
from tuner.core.config import RunConfig
from tuner.core.state import ExperimentState
from tuner.integration.loggers.tensorboard import TensorBoardObserver, needs_automatic_events
from tuner.ui.progress.fit_display import FitDisplay


def create_observers(state: ExperimentState, run: RunConfig, budget_used_s: float) -> list[FitObserver]:
    """Return the observers of a fit that is about to run."""
    display = FitDisplay(state, run.verbose, run.progress_reporter, budget_used_s)
    return [display, TensorBoardObserver(state)] if needs_automatic_events(run.callbacks or ()) else [display]
