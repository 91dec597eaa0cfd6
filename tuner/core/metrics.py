"""Metrics as plain data: the conversion of reports, and access to their values."""

import builtins
import math
import numbers
import re
import sys
import time
from collections.abc import Mapping
from typing import Any

Metrics = dict[str, Any]

SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})
DICT_TYPES = (dict, getattr(builtins, "frozendict", dict))  # frozendict is new in Python 3.15.
_DICT_TYPE_SET = frozenset(DICT_TYPES)
MAX_REPORT_BYTES = 16 * 2**20  # As JSON.
MAX_REPORT_DEPTH = 100  # Levels of dicts and lists.
_MAX_DESCRIPTION_LENGTH = 1000
DEFAULT_METRIC = "_metric"
# In the order of a table's columns.
AUTO_METRICS = (
    "timestamp",
    "checkpoint_dir_name",
    "should_checkpoint",
    "done",
    "training_iteration",
    "trial_id",
    "date",
    "time_this_iter_s",
    "time_total_s",
    "pid",
    "hostname",
    "node_ip",
    "time_since_restore",
    "iterations_since_restore",
)


def to_plain_data(value: Any, max_items: float = math.inf) -> Any:
    """Return the JSON form of `value`. Arrays and lists with more than `max_items` items become text."""
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, Mapping):
        if len(value) > max_items:
            return f"{type(value).__name__} of {len(value)}"
        return {str(key): to_plain_data(item, max_items) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        if len(value) > max_items:
            return f"{type(value).__name__} of {len(value)}"
        return [to_plain_data(item, max_items) for item in value]
    if hasattr(value, "__qualname__"):
        return str(value.__name__)
    if _is_labeled_table(value) and value.size <= max_items:
        return _convert_labeled_table(value)
    if _is_array(value):
        return _convert_array(value, max_items)
    if max_items == math.inf and hasattr(value, "columns") and hasattr(value, "shape"):
        raise ValueError(
            f"Can't report a {type(value).__module__}.{type(value).__name__}. Convert it to a pandas "
            "DataFrame or a dict of lists, or save it to a file in the trial's directory."
        )
    if isinstance(value, numbers.Number) and not isinstance(value, complex) and not hasattr(value, "name"):
        return int(value) if isinstance(value, numbers.Integral) else float(value)  # type: ignore[arg-type]
    # An address would differ from run to run.
    return re.sub(r" at 0x[0-9a-f]+", "", str(value)[:_MAX_DESCRIPTION_LENGTH])


def estimate_min_size(value: Any, max_size: float, max_depth: int = MAX_REPORT_DEPTH) -> int:
    """Return a lower bound on the bytes of `value` as JSON. Counting stops above `max_size`."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        return 2 * math.prod(value.shape) if _is_array(value) or _is_labeled_table(value) else 0
    if not max_depth:
        raise ValueError(
            f"A report may be nested {MAX_REPORT_DEPTH} levels deep, and must not contain itself."
        )
    size = 2 * len(value)
    for item in value:
        if size > max_size:
            break
        if type(item) is not float and type(item) is not int:
            size += estimate_min_size(item, max_size - size, max_depth - 1)
    return size


def check_report_size(size: int) -> None:
    """Raise ValueError if `size` bytes exceed the limit for one report."""
    if size > MAX_REPORT_BYTES:
        raise ValueError(
            f"This report takes {size >> 20} MiB or more, and the limit is {MAX_REPORT_BYTES >> 20}. "
            "Save large arrays to a file in the trial's directory, or in a checkpoint."
        )


def to_plain_report(metrics: Mapping[str, Any]) -> Metrics:
    """Return a report as plain data. Raises ValueError if it is too large."""
    if SCALAR_TYPES.issuperset(map(type, metrics.values())):
        return {str(key): value for key, value in metrics.items()}
    check_report_size(
        estimate_min_size(metrics, MAX_REPORT_BYTES)
    )  # First, since a list is far larger than its array.
    return dict(to_plain_data(metrics))


def _is_labeled_table(value: Any) -> bool:
    """Return whether `value` is a pandas DataFrame, or a Series whose index is not the default one."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, (pandas.Series, pandas.DataFrame)):
        return False
    return bool(value.ndim == 2 or not _has_default_index(value))


def _has_default_index(table: Any) -> bool:
    return table.index.name is None and table.index.equals(sys.modules["pandas"].RangeIndex(len(table)))


def _convert_labeled_table(table: Any) -> Metrics:
    """Return a Series as `{label: value}`, and a DataFrame as `{column: values}` with its index first."""
    is_series = table.ndim == 1
    if not is_series and not _has_default_index(table):
        table = table.reset_index(allow_duplicates=True)
    labels = ["/".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in table.keys()]  # noqa: SIM118
    if len(set(labels)) < len(labels):
        raise ValueError(
            f"Can't report a {type(table).__name__} with duplicate labels: {labels!r:.200}. "
            "Make them unique, or report its .to_numpy()."
        )
    values = table.tolist() if is_series else [column.tolist() for _, column in table.items()]
    return dict(zip(labels, to_plain_data(values), strict=True))


def _is_array(value: Any) -> bool:
    has_items = hasattr(value, "tolist") or hasattr(value, "numpy")
    return has_items and hasattr(value, "shape") and not isinstance(value, type)


def _convert_array(array: Any, max_items: float) -> Any:
    """Convert a numpy, torch, JAX or TensorFlow value, without importing those libraries."""
    size = math.prod(array.shape)
    if size > max_items:
        return f"{type(array).__name__} of shape {tuple(array.shape)}"
    items = (array if hasattr(array, "tolist") else array.numpy()).tolist()
    while size == 1 and isinstance(items, list):
        items = items[0]
    return (
        float(items) if type(items) is type(array) else to_plain_data(items)
    )  # longdouble.tolist() is a longdouble.


def to_strict_json(value: Any) -> Any:
    """Return plain data with None for NaN and the infinities, which most JSON readers reject."""
    if isinstance(value, DICT_TYPES):
        return {key: to_strict_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(to_strict_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flatten_dict(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `{"a": {"b": 1}}` as `{"a/b": 1}`. A dict that is already flat is not copied."""
    if not prefix and _DICT_TYPE_SET.isdisjoint(map(type, nested.values())):
        return nested
    flat = {}
    for key, value in nested.items():
        if type(value) in _DICT_TYPE_SET and value:
            flat.update(flatten_dict(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def get_nested_value(nested: Any, path: str, default: Any = None) -> Any:
    """Return the value at a `path` such as `a/b/0`. Keys may contain slashes themselves."""
    if isinstance(nested, (*DICT_TYPES, list, tuple)):
        for key, value in nested.items() if isinstance(nested, DICT_TYPES) else enumerate(nested):
            if path == str(key):
                return value
            if path.startswith(f"{key}/"):
                nested_value = get_nested_value(value, path.removeprefix(f"{key}/"), default)
                if nested_value is not default:
                    return nested_value
    return default


def to_score(value: Any) -> float:
    """Return a metric's value as a float, or NaN if it is not a number."""
    try:
        return float(value) if isinstance(value, (int, float)) else math.nan
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def reaches_stop_limit(limits: Mapping[str, float], flat: Metrics) -> bool:
    """Return whether a flattened report reaches any limit of a `stop=` dict."""
    return any(to_score(flat.get(key)) >= limit for key, limit in limits.items())


def format_date(now: float) -> str:
    """Return a Unix time as local time, in a form that is safe in file names."""
    return time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(now))


def escape_spreadsheet_cell(value: Any) -> Any:
    """Return a CSV cell that a spreadsheet does not evaluate as a formula."""
    if type(value) is str and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return value
