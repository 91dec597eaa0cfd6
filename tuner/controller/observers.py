"""The interface through which displays and loggers follow a fit."""

from collections.abc import Callable, Sequence

from tuner.core.config import RunConfig
from tuner.core.records import Record
from tuner.core.state import ExperimentState


class FitObserver:
    """Follows one fit. Every method has a default that does nothing."""

    def handle_records(self, records: Sequence[Record]) -> None:
        """Receive records that are applied and journaled. It runs on the event loop, so it must be quick."""

    def tick(self) -> None:
        """Do periodic work. It runs twice a second on a timer thread, while the state may change."""

    def close(self, failed: bool) -> None:
        """Finish, after the last `tick`. `failed` means that `fit()` is about to raise."""


# Receives the restored state, the fit's options and the seconds of the time budget that earlier fits used.
type ObserverFactory = Callable[[ExperimentState, RunConfig, float], Sequence[FitObserver]]
