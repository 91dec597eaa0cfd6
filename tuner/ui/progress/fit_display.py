"""One fit's contribution to the display."""

import os
import sys
import time
from collections.abc import Sequence

from tuner.controller.observers import FitObserver
from tuner.core import records
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.ui import text
from tuner.ui.progress import summary
from tuner.ui.progress.dashboard import DriverFit, dashboard, send_update
from tuner.ui.progress.frames import TableOptions
from tuner.ui.progress.nested_fits import FailureCount, FirstError, FitUpdate
from tuner.ui.progress.reporters import ProgressReporter, TableReporter
from tuner.ui.progress.tracker import ProgressTracker, format_counts
from tuner.ui.trial_status import get_varied_parameters


class FitDisplay(FitObserver):
    """Puts a fit of the driver on the dashboard, or sends a nested fit's progress there."""

    def __init__(
        self,
        state: ExperimentState,
        verbose: int | None,
        reporter: ProgressReporter | None = None,
        budget_used_s: float = 0.0,
    ) -> None:
        self._state = state
        self._verbose = 1 if verbose is None else verbose
        self._parent = state.fit.parent
        self._has_shown_error = False
        self._unsent_errors: list[FirstError] = []
        table_reporter = reporter if isinstance(reporter, TableReporter) else None
        self._table_options = table_reporter.get_table_options() if table_reporter else TableOptions()
        self._tracker = ProgressTracker(
            state,
            metric=table_reporter.metric if table_reporter else None,
            mode=table_reporter.mode if table_reporter else None,
            row_count=self._table_options.max_rows,
            budget_used_s=budget_used_s,
        )
        # A reporter that overrides a method replaces the view.
        self._reporter = None if table_reporter and not table_reporter.overrides_methods() else reporter
        self._is_on_dashboard = bool(self._verbose and not self._parent and not self._reporter)
        self._prints_summary = self._verbose > (1 if self._parent else 0)
        self._start_display(table_reporter.table_interval_s if table_reporter else None)

    def _start_display(self, table_interval_s: float | None) -> None:
        state, tracker = self._state, self._tracker
        if self._reporter:
            self._reporter.setup(state.fit.time, state.fit.total, tracker.metric, tracker.mode)
        if self._prints_summary:
            counts = format_counts(tracker.get_progress(time.time()).counts)
            description = f"{state.created.trainable} in {state.path}"
            text.print_message(
                f"Resuming {description} ({counts})" if state.trials else f"Running {description}"
            )
        self.tick()
        if self._is_on_dashboard:
            dashboard.add_fit(DriverFit(tracker, self._table_options, table_interval_s))
        elif not self._parent:
            dashboard.mute_fit(state.path)

    def handle_records(self, new_records: Sequence[records.Record]) -> None:
        """Display the trials that `new_records` end."""
        if not self._verbose:
            return
        self._tracker.handle_records(new_records)
        for record in new_records:
            if type(record) is records.Ended:
                self._show_trial_end(self._state.trials_by_id[record.trial], record.failure)
        if self._reporter and self._reporter.should_report(self._state.trials, done=False):
            self._reporter.report(self._state.trials, False)

    def tick(self) -> None:
        """Send a nested fit's progress. A timer thread calls it."""
        self._send_update(is_last=False)

    def close(self, failed: bool) -> None:
        """Remove the fit from the display, and print its summary unless it raised."""
        state = self._state
        nested_summary = dashboard.remove_fit(state.path) if self._is_on_dashboard else None
        self._send_update(is_last=True)
        if failed or not self._verbose:
            return
        if self._reporter and self._reporter.should_report(state.trials, done=True):
            self._reporter.report(state.trials, True)
        if self._prints_summary:
            progress = self._tracker.get_progress(time.time())
            options = None if self._reporter else self._table_options
            text.print_message(summary.format_summary(self._tracker, progress, options))
        if nested_summary:
            text.print_message("\n" + nested_summary)

    def _send_update(self, is_last: bool) -> None:
        if not (self._verbose and self._parent):
            return
        progress = self._tracker.get_progress(time.time())
        if is_last and not progress.end_reason:
            progress = progress._replace(end_reason="interrupted")
        failure_counts = [
            FailureCount(group.cause, group.failure.summary[:200], len(group.trials))
            for group in summary.group_failures(self._state.trials if is_last else ())
        ]
        error = self._unsent_errors.pop() if self._unsent_errors else None
        parent = self._parent
        send_update(
            FitUpdate(progress, os.getpid(), parent.task_id, parent.experiment_path, error, failure_counts)
        )

    def _show_trial_end(self, trial: Trial, failure: records.Failure | None) -> None:
        if failure and not self._has_shown_error:
            self._has_shown_error = True
            retry = "" if trial.is_finished() else ", and will be retried"
            message = (
                f"Trial {trial} failed{retry}:\n{failure.traceback}\n"
                f"Its files are in {trial.path}. Each later failure is in its own trial's error.txt."
            )
            if self._parent:
                self._unsent_errors.append(FirstError(f"{trial.trainable_name}: {failure.kind}", message))
            else:
                text.print_message(message, sys.stderr)
        if self._verbose >= 2:
            values = text.format_assignments({**get_varied_parameters(trial), **trial.own_metrics})
            text.print_message(f"{trial} {trial.status}  {values}")
