"""A trial's `result.json` and `progress.csv`, which the trial's own process writes.

A report is appended to `result.json` before it is sent, so it survives if the fit dies before receiving it.
"""

import csv
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import msgspec

from tuner.core.metrics import Metrics, check_report_size, escape_spreadsheet_cell, flatten_dict
from tuner.core.records import CheckpointInfo, Count, Reported
from tuner.core.trial import Trial
from tuner.errors import TuneError
from tuner.storage.encoding import from_json, to_json
from tuner.storage.files import open_inside, remove_file, replace_file
from tuner.storage.line_file import LineFile, get_log_path

RESULT_FILE = "result.json"
PROGRESS_FILE = "progress.csv"
EARLIER_RESULTS_FILE = ".earlier-results"

_NOT_DONE = b'"done":false'
_csv_writer = csv.writer(SimpleNamespace(write=str))  # With this sink, `writerow` returns the line.
# A line's `_record` field: the sequence number, position and checkpoint, which the journal needs too.
_RecordField = tuple[Count, Count, CheckpointInfo | None]


class TrialLog:
    """Writes one attempt's reports. `checkpoint_position` is that of the checkpoint that it may load."""

    def __init__(self, directory: str, config_json: str, checkpoint_position: int = 0) -> None:
        self._directory = directory
        self._checkpoint_position = checkpoint_position
        self._config_field = b',"config":' + config_json.encode()
        self._result_file: LineFile | None = None
        self._progress_file: LineFile | None = None
        self._columns: dict[str, None] = {}
        self._last_row: Metrics = {}
        self._is_progress_stale = False  # progress.csv lacks a column, and the rows since that appeared.
        self._next_rewrite_time = 0.0

    def append(self, metrics: Metrics, sequence_number: int, position: int, checkpoint: Any) -> int:
        """Append a report to both files, and return its size in bytes."""
        config = b"" if "config" in metrics else self._config_field
        record_field = (sequence_number, position, to_json(checkpoint) if checkpoint else b"null")
        line = to_json(metrics, metrics)[:-1] + config + b',"_record":[%d,%d,%b]}\n' % record_field
        check_report_size(len(line) - len(config))
        if self._result_file is None:
            self._result_file = LineFile(self._directory, RESULT_FILE)
            if self._result_file.size and not self._try_continue(self._result_file, position - 1):
                self._truncate_results(self._result_file, position - 1)
        else:
            self._result_file.move_if_modified()
        self._result_file.append_line(line)
        self._last_row = flatten_dict(metrics)
        self._append_row(self._last_row)
        return len(line)

    def skip_to_checkpoint(self) -> Metrics | None:
        """Restore the reports up to the checkpoint, for an attempt that loads it late. Returns the last one."""
        if not (self._result_file and self._progress_file):
            return None
        self._truncate_results(self._result_file, self._checkpoint_position)
        self._rewrite_progress(self._progress_file)
        reports = (report for _, report in _read_reports(self._directory))
        return next((r.metrics for r in reports if r.position == self._checkpoint_position), None)

    def _try_continue(self, result_file: LineFile, report_count: int) -> bool:
        """Return whether the log ends after `report_count` reports. Reads only its end, since pauses are frequent."""
        last_report = _parse_report(result_file.read_last_line())
        if not last_report or last_report.position != report_count:
            return False
        if report_count < self._checkpoint_position or os.path.exists(self._earlier_results_path):
            return False
        progress_file = self._progress_file = LineFile(self._directory, PROGRESS_FILE)
        row = flatten_dict(last_report.metrics)
        header, line = _format_csv_line(row), _format_csv_line(row.values())
        if (
            progress_file.read_range(0, len(header)) == header
            and progress_file.read_range(progress_file.size - len(line), len(line)) == line
        ):
            self._columns = dict.fromkeys(row)
        return True

    @property
    def _earlier_results_path(self) -> str:
        return f"{self._directory}/{EARLIER_RESULTS_FILE}"

    def _truncate_results(self, result_file: LineFile, report_count: int) -> None:
        """Drop the reports after the first `report_count`, which this attempt repeats. The journal keeps them.

        Those up to the checkpoint move to `EARLIER_RESULTS_FILE`, since this or a later attempt may load it.
        """
        reports = [*_read_reports(self._directory, EARLIER_RESULTS_FILE), *_read_reports(self._directory)]
        lines = sorted({report.position: line for line, report in reports}.items())
        moved = [line for position, line in lines if report_count < position <= self._checkpoint_position]
        if moved:
            replace_file(self._earlier_results_path, b"".join(moved))
        result_file.replace_lines([line for position, line in lines if position <= report_count])
        if not moved:
            remove_file(self._earlier_results_path)

    def mark_done(self) -> None:
        """Set `done` in the last report."""
        if self._checkpoint_position:
            remove_file(self._earlier_results_path)
        if self._result_file and self._result_file.last_written and self._last_row.get("done") is False:
            self._result_file.replace_last_line(_set_done(self._result_file.last_written))
            if self._progress_file and not self._is_progress_stale:
                self._progress_file.replace_last_line(self._format_row({**self._last_row, "done": True}))

    def close(self) -> None:
        """Complete `progress.csv` and close both files."""
        if self._progress_file and self._is_progress_stale:
            self._rewrite_progress(self._progress_file)
        for file in (self._result_file, self._progress_file):
            if file:
                file.close()

    def _append_row(self, row: Metrics) -> None:
        if self._progress_file is None:
            self._progress_file = LineFile(self._directory, PROGRESS_FILE)
            if not self._progress_file.size:
                self._columns = dict.fromkeys(row)
                self._progress_file.append_line(self._format_row(row), header=_format_csv_line(row))
                return
        has_new_column = not row.keys() <= self._columns.keys()
        if self._is_progress_stale or has_new_column or self._progress_file.move_if_modified():
            self._is_progress_stale = True
            if time.monotonic() >= self._next_rewrite_time:
                self._rewrite_progress(self._progress_file)
        else:
            self._progress_file.append_line(self._format_row(row))

    def _rewrite_progress(self, progress_file: LineFile) -> None:
        start_time = time.monotonic()
        rows = [flatten_dict(report.metrics) for _, report in _read_reports(self._directory)]
        self._columns = _list_columns(rows)
        progress_file.replace_lines(_format_csv_table(rows))
        self._last_row = rows[-1] if rows else {}
        self._is_progress_stale = False
        # A trial whose every report has a new key spends at most a tenth of its time on rewrites.
        self._next_rewrite_time = start_time + 10 * (time.monotonic() - start_time)

    def _format_row(self, row: Metrics) -> bytes:
        return _format_csv_line(map(row.get, self._columns))


def update_logged_reports(directory: str, get_updates: Callable[[Reported], Metrics]) -> None:
    """While the trial has no task: set the values that `get_updates` returns in both of its logs.

    What the trainable itself has appended to either file is kept.
    """
    lines, old_rows, new_rows = [], [], []
    for line in _read_lines(directory, RESULT_FILE):
        if report := _parse_report(line):
            metrics = report.metrics | get_updates(report)
            last_fields = {key: value for key, value in from_json(line).items() if key not in report.metrics}
            line = to_json(metrics | last_fields) + b"\n"
            old_rows.append(flatten_dict(report.metrics))
            new_rows.append(flatten_dict(metrics))
        lines.append(line)
    if new_rows:
        replace_file(get_log_path(directory, RESULT_FILE), b"".join(lines))
        if b"".join(_read_lines(directory, PROGRESS_FILE)) == b"".join(_format_csv_table(old_rows)):
            replace_file(get_log_path(directory, PROGRESS_FILE), b"".join(_format_csv_table(new_rows)))


def _list_columns(rows: list[Metrics]) -> dict[str, None]:
    return {key: None for row in rows for key in row}


def _format_csv_table(rows: list[Metrics]) -> list[bytes]:
    columns = _list_columns(rows)
    return [_format_csv_line(columns), *(_format_csv_line(map(row.get, columns)) for row in rows)]


def _set_done(line: bytes) -> bytes:
    """Set the top-level `done` without changing the line's length, so that a kill cannot leave half a line."""
    nested_count = 0
    if line.count(_NOT_DONE) > 1:
        earlier_items = itertools.takewhile(lambda item: item[0] != "done", from_json(line).items())
        nested_count = to_json(dict(earlier_items)).count(_NOT_DONE)
    *head, tail = line.split(_NOT_DONE, nested_count + 1)
    return _NOT_DONE.join(head) + b'"done":true ' + tail if head else line


def _format_csv_line(values: Iterable[Any]) -> bytes:
    return str(_csv_writer.writerow(map(escape_spreadsheet_cell, values))).encode(errors="backslashreplace")


def _parse_report(line: bytes) -> Reported | None:
    """Return None unless `line` is complete and the tuner wrote it."""
    try:
        metrics = from_json(line)
        sequence_number, position, checkpoint = msgspec.convert(metrics.pop("_record"), _RecordField)
    except ValueError, TypeError, KeyError, AttributeError, msgspec.MsgspecError:
        return None
    if next(reversed(metrics), None) == "config":
        del metrics["config"]
    return Reported(0.0, "", sequence_number, position, metrics, checkpoint) if line.endswith(b"\n") else None


def _read_lines(directory: str, name: str) -> Iterator[bytes]:
    try:
        file = open_inside(os.path.dirname(directory), get_log_path(directory, name))
    except FileNotFoundError, NotADirectoryError, TuneError:
        return
    with file:
        yield from file


def _read_reports(directory: str, name: str = RESULT_FILE) -> Iterator[tuple[bytes, Reported]]:
    return ((line, report) for line in _read_lines(directory, name) if (report := _parse_report(line)))


def read_unrecorded_reports(trial: Trial) -> tuple[list[Reported], bool]:
    """Return the reports in the trial's log that its fit has not recorded, and whether the trial finished."""
    reports, is_finished = [], False
    for _, report in _read_reports(trial.path):
        if report.sequence_number > trial.num_reports:
            report.trial = trial.trial_id
            reports.append(report)
        # The log of a trial that runs again after an end may still end with that end's line, marked done.
        is_finished = (
            report.metrics.get("done") is True and report.sequence_number > trial.reports_before_task
        )
    return reports, is_finished
