"""Trials as a table, from which both DataFrames and exported files are built."""

import fnmatch
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import searchers
from tuner.core.configs import describe_config
from tuner.core.metrics import AUTO_METRICS, SCALAR_TYPES, Metrics, flatten_dict, to_score
from tuner.core.records import FitStarted
from tuner.core.trial import Trial
from tuner.errors import format_suggestion
from tuner.results.gc_pause import pause_gc
from tuner.results.ranking import (
    Objective,
    find_best_position,
    get_fit_objective,
    get_repeat_groups,
    get_scores,
    get_trial_score,
    is_incomplete,
)

if TYPE_CHECKING:
    import pandas

type Columns = dict[str, list[Any]]
# A report, a flat config, and the tuner's own details such as the status. A tuple, for speed.
type Row = tuple[Metrics, dict[str, Any], dict[str, Any]]

_CLASS_METRIC_ORDER = ("done", "training_iteration", "trial_id", "date", *AUTO_METRICS)


class Table(NamedTuple):
    """Columns by kind. Stored by column, so that type checks run once for each. A missing value is None."""

    metrics: Columns
    automatic_metrics: Columns
    parameters: Columns
    details: Columns

    def to_dataframe(self) -> pandas.DataFrame:
        """Return a DataFrame with Ray's order of columns."""
        return create_dataframe(self.metrics | self.automatic_metrics | self.parameters | self.details)

    def get_export_columns(self) -> Columns:
        """Return the columns in the order for a file: parameters and metrics first, `logdir` last."""
        details = {name: values for name, values in self.details.items() if name != "logdir"}
        return self.parameters | self.metrics | details | self.automatic_metrics | self.details


def create_dataframe(columns: Columns) -> pandas.DataFrame:
    """Return a DataFrame of `columns`, with lone surrogates escaped."""
    import pandas

    try:
        return pandas.DataFrame(columns)
    except UnicodeEncodeError:  # pandas stores text as UTF-8. Checking every cell first would be slow.
        return pandas.DataFrame(
            {escape_surrogates(name): list(map(escape_surrogates, v)) for name, v in columns.items()}
        )


def escape_surrogates(value: Any) -> Any:
    """Escape the lone surrogates in a string, which come from file names that are not UTF-8."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


@pause_gc()
def build_table(rows: Iterable[Row]) -> Table:
    """Arrange `rows` by column. A reported name keeps its column; a clashing one gets a trailing underscore."""
    reports, configs, details = [], [], []
    for report, config, row_details in rows:
        reports.append(flatten_dict(report))
        configs.append(config)
        details.append(row_details)
    metrics = to_columns(reports)
    metrics.setdefault("trial_id", [None] * len(reports))
    used_names = set(metrics)
    order = AUTO_METRICS if "checkpoint_dir_name" in metrics else _CLASS_METRIC_ORDER
    automatic_metrics = {name: metrics.pop(name) for name in order if name in metrics}
    return Table(
        metrics,
        automatic_metrics,
        {make_unique_name(f"config/{name}", used_names): v for name, v in to_columns(configs).items()},
        {make_unique_name(name, used_names): v for name, v in to_columns(details).items()},
    )


def to_columns(rows: list[dict[str, Any]]) -> Columns:
    """Transpose `rows`, with None where a row lacks a column."""
    names: dict[str, Any] = {}
    for row in rows:
        names.update(row)
    return {name: list(map(dict.get, rows, repeat(name))) for name in names}


def make_unique_name(name: str, used_names: set[str]) -> str:
    """Append underscores to `name` until it is not in `used_names`, and add it there."""
    while name in used_names:
        name += "_"
    used_names.add(name)
    return name


def select_columns(columns: Columns, names: str | Sequence[str] | None) -> Columns:
    """Return the named columns in the given order. A name may be a glob, or a parameter without `config/`."""
    if names is None:
        return columns
    selected = {}
    for name in [names] if isinstance(names, str) else names:
        matches = [match for match in (name, f"config/{name}") if match in columns][:1]
        if not (matches := matches or fnmatch.filter(columns, name)):
            raise ValueError(
                f"columns has {name!r}, which matches none of {list(columns)}.{format_suggestion(name, columns)}"
            )
        selected.update({match: columns[match] for match in matches})
    return selected


def get_labeled_config(trial: Trial) -> dict[str, Any]:
    """Return the flat config to display: objects, and values that have `labels=`, are replaced by labels."""
    config = _flatten_config(trial.config)
    return config | trial.labels if trial.labels else config


def _flatten_config(config: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    if not prefix and type(config) is dict and SCALAR_TYPES.issuperset(map(type, config.values())):
        return config
    flat_config = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            described = describe_config({"": value})[""]
            if isinstance(described, dict):
                flat_config.update(_flatten_described(value, described, f"{prefix}{key}/"))
                continue
        flat_config[f"{prefix}{key}"] = value
    return flat_config


def _flatten_described(value: Mapping[Any, Any], described: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Follow the JSON form, which bounds size and depth, so that live and stored results have equal columns."""
    flat_config = {}
    for key, item in value.items():
        if isinstance(section := described[str(key)], dict) and section:
            flat_config.update(_flatten_described(item, section, f"{prefix}{key}/"))
        else:
            flat_config[f"{prefix}{key}"] = item
    return flat_config


def get_scoring_report(trial: Trial, objective: Objective | None) -> Metrics:
    """Return the report that represents a trial: its best under the scope "all", otherwise its last.

    If the last one lacks the tuned metric, as a final test score does, the latest value is filled in.
    """
    if not trial.position:
        return {"trial_id": trial.trial_id}
    position = trial.position
    if objective and objective.scope == "all":
        position = find_best_position(list(trial.history), objective.metric, objective.mode) or position
    report = trial.history.get_report(position)
    if position == trial.position and trial.status == Trial.TERMINATED:
        report["done"] = True
    if objective and position == trial.position and trial.last_result.get(objective.metric) is None:
        value = trial.get_last_value(objective.metric)
        if value is not None:
            report[objective.metric] = value
    return report


def iter_trial_rows(
    trials: Sequence[Trial], fit: FitStarted, objective: Objective | None = None
) -> Iterator[Row]:
    """Yield a row for each trial, with the report that scores it under `objective` or the fit's own."""
    extra_columns = _compute_extra_columns(trials, fit)
    objective = objective or get_fit_objective(fit)
    for index, trial in enumerate(trials):
        details = {
            "logdir": trial.path,
            "trial_status": trial.status,
            "trial_error": trial.failure.summary if trial.failure else None,
            "stop_reason": trial.stop_reason,
            "peak_memory": trial.peak_memory,
        }
        for name, values in extra_columns.items():
            details[name] = values[index]
        yield get_scoring_report(trial, objective), get_labeled_config(trial), details


def _compute_extra_columns(trials: Sequence[Trial], fit: FitStarted) -> Columns:
    """Return the columns that only some experiments have."""
    columns: Columns = {}
    if any(trial.peak_gpu_memory is not None for trial in trials):
        columns["peak_gpu_memory"] = [trial.peak_gpu_memory for trial in trials]
    if len({trial.code_version for trial in trials if trial.num_starts}) > 1:
        columns["code_version"] = [trial.code_version for trial in trials]
    if any(trial.is_excluded for trial in trials):
        columns["in_search_space"] = [not trial.is_excluded for trial in trials]
    if metric := fit.metric:
        objective = Objective(metric, fit.mode or "max", fit.scope)
        if fit.scope.endswith("avg"):
            name = f"{metric}_{fit.scope.replace('-', '_')}"
            columns[name] = [get_trial_score(trial, *objective) for trial in trials]
        if groups := get_repeat_groups(trials):
            columns[f"{metric}_mean"] = searchers.group_means(get_scores(trials, *objective), groups)
    return columns


def iter_history_rows(trials: Sequence[Trial]) -> Iterator[Row]:
    """Yield a row for each report, with the config that the trial had at that time."""
    for trial in trials:
        reports, start = list(trial.history), 0
        if reports and trial.status == Trial.TERMINATED:
            reports[-1]["done"] = True
        configs = [(end, flatten_dict(describe_config(config))) for end, config in trial.earlier_configs]
        for end, config in [*configs, (len(reports), get_labeled_config(trial))]:
            yield from zip(reports[start:end], repeat(config), repeat({}))
            start = max(start, end)


@pause_gc()
def aggregate_trials(trials: Sequence[Trial], fit: FitStarted, over: str | Sequence[str] = ()) -> Columns:
    """Return a row for each config, apart from the parameters `over`, with statistics of each metric."""
    trials = [trial for trial in trials if not trial.is_excluded]
    objective = get_fit_objective(fit)
    configs = list(map(get_labeled_config, trials))
    keys = list({key: None for config in configs for key in config})
    ignored_keys = {searchers.TRIAL_INDEX}
    for name in [over] if isinstance(over, str) else over:
        prefix = f"{name.removeprefix('config/')}/"
        if not (matches := [key for key in keys if f"{key}/".startswith(prefix)]) and trials:
            raise ValueError(
                f"over={name!r} is not a parameter. The parameters are {keys}.{format_suggestion(name, keys)}"
            )
        ignored_keys.update(matches)
    keys = [key for key in keys if key not in ignored_keys]

    groups: dict[str, tuple[dict[str, Any], list[Metrics]]] = {}
    for trial, config in zip(trials, configs, strict=True):
        _, reports = groups.setdefault(repr([config.get(key, ...) for key in keys]), (config, []))
        if trial.position and trial.status == Trial.TERMINATED and not is_incomplete(trial):
            report = flatten_dict(get_scoring_report(trial, objective))
            if objective and objective.scope.endswith("avg"):
                report[objective.metric] = trial.get_score(*objective)
            reports.append(report)

    columns = {f"config/{key}": [config.get(key) for config, _ in groups.values()] for key in keys}
    metrics = {
        name: None
        for _, reports in groups.values()
        for report in reports
        for name, value in report.items()
        if type(value) in (int, float) and name not in AUTO_METRICS
    }
    for name in metrics:
        summaries = [
            summarize_values(report.get(name) for report in reports) for _, reports in groups.values()
        ]
        for suffix, values in zip(("mean", "std", "count"), zip(*summaries, strict=True), strict=True):
            columns[f"{name}_{suffix}"] = list(values)
    return columns


def summarize_values(values: Iterable[Any]) -> tuple[float, float, int]:
    """Return the mean, sample standard deviation and count of the values that are numbers other than NaN."""
    numbers = [number for number in map(to_score, values) if number == number]
    if not numbers:
        return math.nan, math.nan, 0
    mean = sum(numbers) / len(numbers)
    # math.dist avoids overflow, and is far faster than statistics.stdev.
    deviation = math.dist(numbers, [mean] * len(numbers)) / math.sqrt(len(numbers) - 1 or math.nan)
    return mean, deviation, len(numbers)
