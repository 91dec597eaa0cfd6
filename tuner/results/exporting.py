"""Writes tables of trials as CSV, JSON, Parquet or xlsx files."""

import csv
import datetime
import io
import json
import math
import os
import re
import stat
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import msgspec

from tuner.core.configs import describe_config
from tuner.core.metrics import SCALAR_TYPES, escape_spreadsheet_cell, to_strict_json
from tuner.core.state import ExperimentState
from tuner.errors import import_extra
from tuner.results import tables
from tuner.results.gc_pause import pause_gc
from tuner.results.ranking import find_best_trial, resolve_objective
from tuner.results.tables import Columns, escape_surrogates
from tuner.storage.directories import get_named_path
from tuner.storage.files import sync_descriptor

# Excel's limits. The row limit excludes the header.
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_CELL_LENGTH = 1_048_575, 16_384, 32_767
_MAX_EXACT_SHEET_INTEGER = 10**15
_ESCAPE = re.compile(r"_x[0-9a-fA-F]{4}_")  # A reader decodes it to one character.
# XlsxWriter escapes such text, except where two share an underscore.
_OVERLAPPING_ESCAPES = re.compile(r"_x[0-9A-Fa-f]{4}(_x[0-9A-Fa-f]{4}|[\x00-\x1f\ufffe\uffff])")


@pause_gc()
def export_table(
    states: Sequence[ExperimentState],
    path: str | os.PathLike[str],
    *,
    history: bool = False,
    columns: str | Sequence[str] | None = None,
    best: bool = False,
    over: str | Sequence[str] | None = None,
    encode: Callable[[Columns], bytes] | None = None,
) -> int:
    """Write the experiments' trials in the format of `path`'s suffix, and return the number of rows.

    `history` writes every report, `best` only each experiment's best trial, and `over` one row for each
    config, as `aggregate_metrics` does. With both `best` and `over`, it is the config with the best mean.
    """
    if history and over is not None:
        raise ValueError("history and over cannot be combined: one row is either a report or a config.")
    encode = encode or get_encoder(os.fspath(path))
    paths = [get_named_path(state.path) for state in states]
    paths = paths if len(set(paths)) == len(paths) else [state.path for state in states]
    root = os.path.commonpath(paths)
    rows: list[tables.Row] = []
    aggregated_rows = []
    for state, named_path in zip(states, paths, strict=True):
        source = {"experiment": os.path.relpath(named_path, root)} if len(states) > 1 else {}
        if over is None:
            state_rows = _select_rows(state, history, best)
            rows += [(report, config, details | source) for report, config, details in state_rows]
        else:
            aggregated_rows += [source | row for row in _select_aggregated_rows(state, over, best)]
    table = (
        tables.build_table(rows).get_export_columns() if over is None else tables.to_columns(aggregated_rows)
    )
    table = tables.select_columns(table, columns)
    write_export(encode({name: _to_plain_column(values) for name, values in table.items()}), path)
    return len(rows) + len(aggregated_rows)


def _select_rows(state: ExperimentState, history: bool, best: bool) -> list[tables.Row]:
    trials = [trial for trial in state.trials if not trial.is_removed]
    best_trial = find_best_trial(trials, *resolve_objective(state.fit)) if best else None
    if history:
        return list(tables.iter_history_rows([t for t in trials if t is best_trial or not best]))
    rows = zip(trials, tables.iter_trial_rows(trials, state.fit), strict=True)
    if best and not best_trial:
        return [({}, {}, {})]  # The experiment keeps its row, though it has no score.
    return [row for trial, row in rows if trial is best_trial or not best]


def _select_aggregated_rows(
    state: ExperimentState, over: str | Sequence[str], best: bool
) -> list[dict[str, Any]]:
    columns = tables.aggregate_trials(state.trials, state.fit, over)
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if not best:
        return rows
    metric, mode, _ = resolve_objective(state.fit)
    sign = 1 if mode == "max" else -1
    scored_rows = [row for row in rows if math.isfinite(row.get(f"{metric}_mean", math.nan))]
    # As under a Repeater, only the configs with the most scores compete: a mean of fewer owes more to luck.
    return [max(scored_rows, key=lambda r: (r[f"{metric}_count"], sign * r[f"{metric}_mean"]), default={})]


def _to_plain_column(values: list[Any]) -> list[Any]:
    if SCALAR_TYPES.issuperset(map(type, values)):
        return values
    return [v if isinstance(v, datetime.date) else describe_config({"": v})[""] for v in values]


def write_export(data: bytes, path: str | os.PathLike[str]) -> None:
    """Write `data` atomically, so that a failure leaves the previous file at `path` unchanged."""
    target = os.path.expanduser(path)
    if os.path.exists(target) and not os.path.isfile(target):  # Such as /dev/stdout.
        with open(target, "wb") as file:
            file.write(data)
        return
    directory, name = os.path.split(target := os.path.realpath(target))
    os.makedirs(directory, exist_ok=True)
    partial_path = f"{directory}/.{name[:40]}.{os.urandom(4).hex()}.partial"
    try:
        with open(partial_path, "xb") as file:
            if os.path.exists(target):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(target).st_mode))
            file.write(data)
            file.flush()
            sync_descriptor(file.fileno())
        os.replace(partial_path, target)
    except BaseException as error:
        if os.path.lexists(partial_path):
            os.unlink(partial_path)
        if isinstance(error, OSError):
            error.filename = target
        raise


def get_encoder(path: str) -> Callable[[Columns], bytes]:
    """Return the function that encodes a table in the format of `path`'s suffix."""
    encoders = {
        ".csv": encode_csv,
        ".json": _encode_objects,
        ".parquet": _encode_parquet,
        ".xlsx": _encode_xlsx,
    }
    if encoder := encoders.get(os.path.splitext(path)[1].lower()):
        return encoder
    raise ValueError(f"The name {path!r} must end in one of {', '.join(encoders)}, which chooses the format.")


def encode_csv(columns: Columns) -> bytes:
    """Encode a table as CSV in which no cell is a spreadsheet formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(escape_spreadsheet_cell, columns))
    cells = (
        map(escape_spreadsheet_cell, values) if str in _get_value_types(values) else values
        for values in columns.values()
    )
    writer.writerows(zip(*cells, strict=True))
    text = buffer.getvalue()
    # Without a byte order mark, Excel decodes other characters in the machine's own code page.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig", errors="backslashreplace")


def encode_json(value: Any) -> bytes:
    """Encode strict JSON, with null for NaN and the infinities."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError, OverflowError, TypeError:
        return json.dumps(to_strict_json(value), default=lambda timestamp: timestamp.isoformat()).encode()


def _encode_objects(columns: Columns) -> bytes:
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return b"[\n%b\n]\n" % b",\n".join(map(encode_json, rows))


def _get_value_types(values: list[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def _to_text(value: Any) -> str:
    text = str(value) if isinstance(value, str | datetime.date) else json.dumps(value, ensure_ascii=False)
    return str(escape_surrogates(text))


def _encode_parquet(columns: Columns) -> bytes:
    arrow = import_extra("pyarrow", "parquet", "Parquet")

    def create_array(values: list[Any]) -> Any:
        value_types = _get_value_types(values)
        if value_types <= {int, float} or (len(value_types) == 1 and not value_types & {list, dict}):
            try:
                return arrow.array(values)
            except OverflowError, UnicodeEncodeError, arrow.ArrowInvalid:
                pass  # An integer that the column's type cannot hold exactly, or a lone surrogate.
        # A Parquet column has one type, so a column of mixed types holds text.
        return arrow.array([None if value is None else _to_text(value) for value in values])

    table = arrow.table({_to_text(name): create_array(values) for name, values in columns.items()})
    buffer = io.BytesIO()
    import_extra("pyarrow.parquet", "parquet", "Parquet").write_table(table, buffer)
    return buffer.getvalue()


def _encode_xlsx(columns: Columns) -> bytes:
    xlsxwriter = import_extra("xlsxwriter", "xlsx", "An xlsx export")
    row_count = max(map(len, columns.values()), default=0)
    if row_count > _MAX_SHEET_ROWS or len(columns) > _MAX_SHEET_COLUMNS:
        raise ValueError(f"{row_count} rows of {len(columns)} columns do not fit in a sheet. Use .parquet.")
    import tempfile

    buffer = io.BytesIO()
    # With constant_memory, each finished row moves to a temporary file. Its strings are then inline, and
    # openpyxl does not unescape those.
    cells = (value for value in chain(columns, *columns.values()) if type(value) not in (int, float, bool))
    has_escapes = any(map(_ESCAPE.search, map(str, cells)))
    with (
        tempfile.TemporaryDirectory() as directory,
        xlsxwriter.Workbook(buffer, {"constant_memory": not has_escapes, "tmpdir": directory}) as workbook,
    ):
        sheet, names = workbook.add_worksheet("trials"), list(columns)
        sheet.freeze_panes(1, 0)
        for column_index, name in enumerate(names):
            sheet.set_column(column_index, column_index, min(max(len(name), 11) + 2, 40))
        for row_index, row in enumerate(chain([names], zip(*columns.values(), strict=True))):
            for column_index, value in enumerate(row):
                if value is not None:
                    _write_cell(sheet, row_index, column_index, value, names[column_index])
    return buffer.getvalue()


def _write_cell(sheet: Any, row_index: int, column_index: int, value: Any, column_name: str) -> None:
    if isinstance(value, bool):
        sheet.write_boolean(row_index, column_index, value)
    elif (isinstance(value, int) and abs(value) < _MAX_EXACT_SHEET_INTEGER) or (
        isinstance(value, float) and math.isfinite(value)
    ):
        sheet.write_number(row_index, column_index, value)
    else:
        text = _to_text(value)
        if (length := len(text.encode("utf-16-le")) // 2) > _MAX_CELL_LENGTH:
            raise ValueError(
                f"Column {column_name[:100]!r} has a value of {length} characters, and an xlsx cell holds "
                f"{_MAX_CELL_LENGTH}. Leave the column out with columns=, or use .csv, .json or .parquet."
            )
        if _OVERLAPPING_ESCAPES.search(text):
            sheet.write_rich_string(row_index, column_index, *text)  # One run for each character.
        else:
            sheet.write_string(row_index, column_index, text)
