"""Ray's progress reporters, for `RunConfig(progress_reporter=...)`."""

import heapq
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.core.callback import ProgressReporter as ProgressReporter
from tuner.core.trial import Trial
from tuner.results.ranking import get_trial_score
from tuner.ui import text
from tuner.ui.progress import summary
from tuner.ui.progress.frames import TableOptions, build_trial_table
from tuner.ui.progress.tracker import format_counts
from tuner.ui.trial_status import get_full_length, get_sort_key, get_status_label

type Names = Sequence[str] | Mapping[str, str]


class TableReporter(ProgressReporter):
    """Configures the default view's table. Where that view can't be redrawn, the table is printed periodically."""

    def __init__(
        self,
        *,
        metric_columns: Names | None = None,
        parameter_columns: Names | None = None,
        total_samples: int | None = None,
        max_progress_rows: int = 20,
        max_error_rows: int = 20,
        max_column_length: int = 20,
        max_report_frequency: float = 5,
        infer_limit: int = 3,
        print_intermediate_tables: bool | None = None,
        metric: str | None = None,
        mode: str | None = None,
        sort_by_metric: bool = False,
    ) -> None:
        # Stored for Tuner.restore.
        self.constructor_arguments = {name: value for name, value in locals().items() if name != "self"}
        # total_samples and sort_by_metric have no effect: the fit knows its size, and rows are always sorted.
        if mode not in ("min", "max", None):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}.")
        self._metrics = _parse_headers(metric_columns, "metric_columns")
        self._parameters = _parse_headers(parameter_columns, "parameter_columns")
        self._table_limits = (infer_limit, max(max_progress_rows, 1), max_column_length)
        self._max_error_rows = max_error_rows
        self._prints_tables = print_intermediate_tables is not False
        self._interval_s = max_report_frequency
        self._next_report_time = 0.0
        self.metric, self.mode = metric, mode
        self._ranking = metric, mode

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        """Show `metric`, under the header `representation`."""
        default_columns = {"training_iteration": "iterations", "time_total_s": "seconds"}
        self._metrics = {**(self._metrics or default_columns), metric: representation or metric}

    def add_parameter_column(self, parameter: str, representation: str | None = None) -> None:
        """Show `parameter`, under the header `representation`."""
        self._parameters = {**(self._parameters or {}), parameter: representation or parameter}

    def get_table_options(self) -> TableOptions:
        """Return the layout that this reporter configures."""
        return TableOptions(self._metrics, self._parameters, *self._table_limits, self._max_error_rows)

    @property
    def table_interval_s(self) -> float | None:
        """Seconds between printed tables, or None if none are printed."""
        return self._interval_s if self._prints_tables else None

    def overrides_methods(self) -> bool:
        """Return False if it only holds options, so that the default view can replace it."""
        subclass = type(self)
        return (
            subclass.report is not TableReporter.report
            or subclass.should_report is not TableReporter.should_report
        )

    def setup(
        self,
        start_time: float | None = None,
        total_samples: int | None = None,
        metric: str | None = None,
        mode: str | None = None,
        **info: Any,
    ) -> None:
        self._ranking = metric, mode

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        if not done and time.monotonic() < self._next_report_time:
            return False
        self._next_report_time = time.monotonic() + self._interval_s
        return True

    def report(self, trials: list[Trial], done: bool, *sys_info: Any) -> None:
        (metric, mode), options, full_length = (
            self._ranking,
            self.get_table_options(),
            get_full_length(trials),
        )
        lines = [
            "Trials: " + format_counts(Counter(get_status_label(trial, full_length) for trial in trials))
        ]
        if trials and (done or self._prints_tables):
            scores = {
                trial: get_trial_score(trial, metric, mode) if metric and mode else None for trial in trials
            }
            top_trials = heapq.nsmallest(
                options.max_rows, trials, key=lambda trial: get_sort_key(scores[trial], mode)
            )
            lines.append(text.format_table(build_trial_table(top_trials, metric, options, full_length)))
        text.print_message(
            "\n".join(
                lines if done else lines + summary.describe_failures(trials, options.max_failure_causes)
            )
            + "\n"
        )


class CLIReporter(TableReporter):
    """Selects the columns and rows of the progress table.

    Keyword Args:
        metric_columns (list | dict): The metrics to show, or a dict from their names to headers.
        parameter_columns (list | dict): The same for parameters. A nested one is named "a/b".
        total_samples (int): Has no effect, since the fit knows its size.
        max_progress_rows (int): The maximum number of trials in the table.
        max_error_rows (int): The maximum number of causes of failure.
        max_column_length (int): The maximum length of a cell.
        max_report_frequency (float): Seconds between tables in a file or pipe.
        infer_limit (int): The number of metrics that are shown if `metric_columns` is None.
        print_intermediate_tables (bool): With False, a file or pipe gets progress lines instead of tables.
        metric (str): The metric that sorts the table; by default the fit's.
        mode (str): "min" or "max"; by default the fit's.
        sort_by_metric (bool): Has no effect, since rows are always sorted.
    """


class JupyterNotebookReporter(TableReporter):
    """Selects the columns and rows of the progress table, with the options of `CLIReporter`."""

    def __init__(self, *, overwrite: bool = True, **options: Any) -> None:
        if not overwrite:
            raise ValueError(
                "overwrite=False is not supported: the view is updated in place. "
                "To keep a line for each trial, use RunConfig(verbose=2)."
            )
        super().__init__(**options)


def _parse_headers(names: Names | None, option: str) -> dict[str, str] | None:
    if isinstance(names, str):
        raise TypeError(f"{option} must be a list, as in [{names!r}], or a dict from names to headers.")
    if not names:
        return None
    return dict(names) if isinstance(names, Mapping) else {name: name for name in names}
