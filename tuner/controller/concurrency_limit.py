"""Keeps a fit's limits on concurrent trials in step with the total resources."""

import time

import runtime
from tuner.controller.launcher import Launcher
from tuner.core.events import ConcurrencyLimitChanged

_UPDATE_INTERVAL_S = 1.0


class ConcurrencyLimitUpdater:
    """Computes the limits after the first launch and, on a cluster, whose size may change, periodically."""

    def __init__(self, launcher: Launcher, max_concurrent: int | None, chooses_late: bool) -> None:
        """With `chooses_late`, configs depend on earlier results, so none is chosen before a worker is free."""
        self._launcher = launcher
        self._max_concurrent = max_concurrent
        self._chooses_late = chooses_late
        self._next_update_time = 0.0 if chooses_late or launcher.has_child_bundles else float("inf")

    def poll_limits(self) -> ConcurrencyLimitChanged | None:
        """Return the current limits if an update is due. The runtime must have been started."""
        if time.monotonic() < self._next_update_time:
            return None
        is_cluster = runtime.get_runtime_context().on_cluster
        self._next_update_time = time.monotonic() + _UPDATE_INTERVAL_S if is_cluster else float("inf")
        capacity = self._launcher.count_concurrent_trials()
        bundle_limit = capacity if self._launcher.has_child_bundles else None
        return ConcurrencyLimitChanged(
            time.time(),
            min(filter(None, (self._max_concurrent, bundle_limit)), default=None),
            capacity if self._chooses_late and not is_cluster else None,  # A cluster scales on queued tasks.
        )
