"""The driver's single view of all fits: its own, those in its threads, and those nested in the run."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import runtime
from runtime.exceptions import RaySystemError
from tuner.controller.periodic_timer import PeriodicTimer
from tuner.ui import text
from tuner.ui.progress import frames
from tuner.ui.progress.frames import TableOptions
from tuner.ui.progress.nested_fits import FitUpdate, NestedFits
from tuner.ui.progress.tracker import ProgressTracker, format_counts
from tuner.ui.progress.views import View, is_in_notebook, open_view

_FRAME_INTERVAL_S = 0.5
_MAX_CPU_FRACTION = 0.005
_LAST_UPDATE_TIMEOUT_S = 0.3  # A nested fit's last update may arrive just after its task's result.


class DriverFit(NamedTuple):
    """A fit that runs in the driver's process."""

    tracker: ProgressTracker
    table_options: TableOptions
    table_interval_s: float | None


class Dashboard:
    """Owns the view, and the timer that redraws it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._driver_fits: dict[str, DriverFit] = {}
        self._nested_fits: NestedFits | None = None
        self._muted_paths: set[str] = set()  # Experiments that are silent or ended, with their nested fits.
        self._view: View | None = None
        self._timer: PeriodicTimer | None = None
        self._start_time = 0.0

    def add_fit(self, fit: DriverFit) -> None:
        """Display `fit` until `remove_fit`."""
        with self._lock:
            self._muted_paths.discard(fit.tracker.state.path)
            if not self._driver_fits:
                self._close_view()
                self._view = open_view("stdout", fit.table_interval_s)
                self._start_time = time.time()
            self._driver_fits[fit.tracker.state.path] = fit
            self._start_timer()

    def mute_fit(self, path: str) -> None:
        """Ignore the fits nested in the experiment `path`."""
        self._muted_paths.add(path)

    def remove_fit(self, path: str) -> str | None:
        """Stop using the fit's tracker. Return the summary of the fits in its trials, if any."""
        with self._lock:
            del self._driver_fits[path]
            self.mute_fit(path)
            if self._driver_fits:
                return None
            self._close_view()
            if self._nested_fits and not all(
                update.parent_path for update in self._nested_fits.updates.values()
            ):
                return None  # They are independent of this fit, and continue.
            return self._stop_display()

    def apply_update(self, update: FitUpdate) -> None:
        """Record a nested fit's progress."""
        with self._lock:
            if update.parent_path in self._muted_paths:
                self.mute_fit(update.progress.path)
                return
            if self._nested_fits is None:
                self._nested_fits = NestedFits(time.time())
                atexit.register(self._handle_exit)
            if self._timer is None:
                self._start_time = time.time()
            self._nested_fits.apply_update(update, time.time())
            if update.first_error and update.first_error.kind not in self._nested_fits.printed_error_kinds:
                self._nested_fits.printed_error_kinds.add(update.first_error.kind)
                text.print_message(update.first_error.message, sys.stderr)
            self._start_timer()

    def _start_timer(self) -> None:
        _register_fork_reset()
        self._timer = self._timer or PeriodicTimer(
            "display", self._redraw_view, _FRAME_INTERVAL_S, _MAX_CPU_FRACTION
        )

    def _stop_display(self) -> str | None:
        nested_fits, self._nested_fits = self._nested_fits, None
        self._close_view()
        if self._timer:
            self._timer.stop(wait=False)  # It may be waiting for the lock.
            self._timer = None
        if nested_fits is None:
            return None
        atexit.unregister(self._handle_exit)
        return nested_fits.format_summary()

    def _close_view(self) -> None:
        if self._view:
            self._view.close()
            self._view = None

    def _redraw_view(self) -> None:
        # The runtime is queried without the lock, which its thread needs to deliver updates.
        nested_fits = self._nested_fits
        earlier_updates = list(nested_fits.active_updates.values()) if nested_fits else []
        run = _query_runtime(runtime.state) if nested_fits else None
        with self._lock:
            now = time.time()
            if nested_fits and run:
                nested_fits.apply_run_state(run, earlier_updates, now)
            if not self._driver_fits:
                if nested_fits is None or nested_fits is not self._nested_fits:
                    return
                self._update_nested_view(nested_fits, run, now)
            if not (self._view and self._view.is_frame_due(now - self._start_time)):
                return
        total, free = _query_runtime(runtime.cluster_resources), _query_runtime(runtime.available_resources)
        with self._lock:
            if self._view:
                frame = self._build_frame(time.time())
                if total and free is not None:
                    frame.notes.append(frames.format_resource_usage(total, free))
                self._view.show_frame(frame)

    def _update_nested_view(self, nested_fits: NestedFits, run: Any, now: float) -> None:
        """While there are only nested fits, open and close the view as they start and end."""
        is_idle = not nested_fits.active_updates and not nested_fits.unfinished_task_count
        if run is None or (is_idle and now - nested_fits.last_update_time > _LAST_UPDATE_TIMEOUT_S):
            self._print_nested_summary()
        elif self._view is None and not is_idle:
            # Not stdout, because these lines interleave with whatever the script prints.
            self._view = open_view("stderr")

    def _build_frame(self, now: float) -> frames.Frame:
        progresses = [fit.tracker.get_progress(now) for fit in self._driver_fits.values()]
        if len(progresses) != 1:
            return (self._nested_fits or NestedFits(self._start_time)).build_frame(progresses, now)
        [fit] = self._driver_fits.values()
        frame = frames.build_fit_frame(fit.tracker, progresses[0], fit.table_options)
        if self._nested_fits:
            overview = self._nested_fits.build_frame([], now)
            frame.notes.append(f"Nested: {overview.position}, with trials {format_counts(overview.counts)}")
        return frame

    def _print_nested_summary(self) -> None:
        with self._lock:
            if not self._driver_fits and (summary := self._stop_display()):
                text.print_message(summary, sys.stdout if is_in_notebook() else sys.stderr)

    def _handle_exit(self) -> None:
        deadline = time.monotonic() + _LAST_UPDATE_TIMEOUT_S
        while (
            (nested_fits := self._nested_fits) and nested_fits.active_updates and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        self._print_nested_summary()


def _query_runtime[T](query: Callable[[], T]) -> T | None:
    """Return None once the run has ended, since a query would then start another."""
    with contextlib.suppress(RaySystemError):
        return query() if runtime.is_initialized() else None
    return None


dashboard = Dashboard()


@functools.cache
def _register_fork_reset() -> None:
    """A forked child has none of the dashboard's threads, and its lock may be held."""
    os.register_at_fork(after_in_child=lambda: Dashboard.__init__(dashboard))


def send_update(update: FitUpdate) -> None:
    """Send a nested fit's progress to the driver's dashboard."""
    with contextlib.suppress(RaySystemError):
        runtime.tell_driver(f"{__name__}:receive_update", update)


def receive_update(update: FitUpdate) -> None:
    """The runtime calls this in the driver, for each `send_update`."""
    dashboard.apply_update(update)
