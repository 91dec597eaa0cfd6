"""The content of a progress view at one moment, independent of where it is drawn."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import runtime
from tuner.core.metrics import get_nested_value
from tuner.core.trial import Trial
from tuner.ui import text
from tuner.ui.progress.tracker import Progress, ProgressTracker, format_counts
from tuner.ui.trial_status import STATUS_LABELS, get_sort_key, get_status_label

_MAX_RUNNING_ROWS = 6  # For running trials that are not among the best.
_MAX_FIT_ROWS = 8
_FIT_STATUS_LABELS = {None: "running", "completed": "done", "requested": "stopped", "stop_all": "stopped"}


class TableOptions(NamedTuple):
    """The layout of a table of trials. The dicts map names to headers; None infers them from the trials."""

    metrics: Mapping[str, str] | None = None
    parameters: Mapping[str, str] | None = None
    max_metrics: int = 5
    max_rows: int = 10
    max_width: int = 30
    max_failure_causes: int = 5


class Frame(NamedTuple):
    """All its text is printable, and none of it is markup."""

    title: str
    counts: Mapping[str, int]
    position: str  # Such as "12/40 trials".
    fraction: float | None
    timing: str
    notes: list[str]
    table: list[list[str]]  # The first row is the header.

    def format_line(self) -> str:
        """Return the frame without its table, on one line."""
        parts = [f"{self.title}: {self.position} ({format_counts(self.counts)})", self.timing, *self.notes]
        return ". ".join(parts) + "."

    def format_page(self) -> str:
        """Return the whole frame as plain text."""
        lines = [f"{self.title}: {self.position}, {self.timing}", format_counts(self.counts), *self.notes]
        return "\n".join([*lines, "", text.format_table(self.table)] if self.table else lines)


def build_trial_table(
    trials: Sequence[Trial], metric: str | None, options: TableOptions, full_length: int
) -> list[list[str]]:
    """Return a header, and a row for each of `trials`."""
    if not trials:
        return []
    parameters, metrics = options.parameters, options.metrics
    if parameters is None:
        parameters = _select_headers((name for trial in trials for name in trial.varied_keys), 5)
    if metrics is None:
        names = [*filter(None, [metric]), *(name for trial in trials for name in trial.own_metrics)]
        metrics = _select_headers(names, options.max_metrics)
        metrics.update(training_iteration="iterations", time_total_s="seconds")
    rows: list[list[Any]] = [["trial", "status", *parameters.values(), *metrics.values()]]
    for trial in trials:
        result = dict(trial.last_result)
        if metric and (value := trial.get_last_value(metric)) is not None:
            result[metric] = value
        if isinstance(seconds := result.get("time_total_s"), float):
            result["time_total_s"] = f"{seconds:.1f}"
        rows.append(
            [
                trial.trial_id if trial.name.endswith(trial.trial_id) else trial.name,
                get_status_label(trial, full_length),
                *(trial.labels.get(name) or get_nested_value(trial.config, name, "") for name in parameters),
                *(result.get(name, "") for name in metrics),
            ]
        )
    return [[text.format_cell(value, options.max_width) for value in row] for row in rows]


def _select_headers(names: Iterable[str], max_count: int) -> dict[str, str]:
    return {name: name for name in list(dict.fromkeys(names))[:max_count]}


def build_fit_frame(tracker: ProgressTracker, progress: Progress, options: TableOptions) -> Frame:
    """Return the frame of one fit."""
    finished_count, top_trials = progress.finished_count, tracker.get_top_trials()
    running_trials = tracker.get_trials(Trial.RUNNING)
    notes = _describe_best(progress, f"trial {progress.best_trial_id}")
    if running_trials and (concurrency := running_trials[-1].gpu_concurrency):
        notes.append(f"GPU packing: {text.format_count(concurrency, 'trial')} for each GPU")
    other_trials = [trial for trial in running_trials if trial not in top_trials][:_MAX_RUNNING_ROWS]
    return Frame(
        text.format_cell(progress.name, 60),
        progress.counts,
        f"{finished_count}/{progress.total} trials"
        if progress.total
        else text.format_count(finished_count, "trial"),
        finished_count / progress.total if progress.total else None,
        _format_timing(progress.elapsed_s, progress.remaining_s),
        notes,
        build_trial_table(top_trials + other_trials, tracker.metric, options, tracker.full_length),
    )


def build_overview_frame(
    fits: Sequence[Progress], unstarted_count: int, elapsed_s: float, remaining_s: float | None
) -> Frame:
    """Return the frame of several fits, of which `unstarted_count` more are expected."""
    counts: Counter[str] = Counter(dict.fromkeys(STATUS_LABELS.values(), 0))
    for fit in fits:
        counts.update(fit.counts)
    active_fits = [fit for fit in fits if not fit.end_reason]
    total, ended_count = len(fits) + unstarted_count, len(fits) - len(active_fits)
    active_progress = sum(fit.finished_count / fit.total for fit in active_fits if fit.total)
    top_fits = get_top_fits(fits)
    visible_fits = [*top_fits[: max(_MAX_FIT_ROWS - len(active_fits), 3)], *active_fits[:_MAX_FIT_ROWS]]
    return Frame(
        "All fits",
        counts,
        f"{ended_count}/{total} fits",
        (ended_count + active_progress) / total if total else None,
        _format_timing(elapsed_s, remaining_s),
        [
            note
            for fit in top_fits[:1]
            for note in _describe_best(fit, f"trial {fit.best_trial_id} of {fit.name}")
        ],
        build_fit_table({fit.path: fit for fit in visible_fits}.values()),
    )


def get_top_fits(fits: Sequence[Progress]) -> list[Progress]:
    """Return the fits with the best scores, if all have the same metric and mode."""
    scored_fits = [fit for fit in fits if fit.best_score is not None]
    if len({(fit.metric, fit.mode) for fit in scored_fits}) != 1:
        return []
    return heapq.nsmallest(_MAX_FIT_ROWS, scored_fits, key=lambda fit: get_sort_key(fit.best_score, fit.mode))


def build_fit_table(fits: Iterable[Progress]) -> list[list[str]]:
    """Return a header, and a row for each of `fits`."""
    rows = [
        [
            text.format_cell(fit.name, 50),
            _FIT_STATUS_LABELS.get(fit.end_reason) or text.format_cell(fit.end_reason).replace("_", " "),
            f"{fit.finished_count - fit.counts['failed']}" + f"/{fit.total}" * bool(fit.total),
            str(fit.counts["failed"] or ""),
            "" if fit.best_score is None else text.format_assignments({fit.metric or "": fit.best_score}),
            fit.best_parameters,
        ]
        for fit in fits
    ]
    return [["fit", "status", "done", "failed", "best", "with"], *rows] if rows else []


def _format_timing(elapsed_s: float, remaining_s: float | None) -> str:
    estimate = "" if remaining_s is None else f", about {text.format_duration(remaining_s)} left"
    return f"{text.format_duration(elapsed_s)} elapsed{estimate}"


def _describe_best(progress: Progress, trial_description: str) -> list[str]:
    if progress.best_score is None:
        return []
    score = f"{text.format_cell(progress.metric)} {progress.best_score:.6g}"
    parameters = f", with {progress.best_parameters}" if progress.best_parameters else ""
    return [f"Best so far: {score} in {text.format_cell(trial_description, 120)}{parameters}"]


def format_resource_usage(total: Mapping[str, float], free: Mapping[str, float]) -> str:
    """Return text such as "In use: 1/2 CPUs"."""
    parts = []
    for name, amount in sorted(total.items(), key=lambda item: (item[0] not in ("CPU", "GPU"), item[0])):
        used = amount - free.get(name, 0)
        if name == "memory":
            parts += [f"{runtime.format_size(used)}/{runtime.format_size(amount)} reserved"] if used else []
        elif amount and name != "object_store_memory":
            parts.append(
                f"{used:.4g}/{amount:g} {name + 's' if name in ('CPU', 'GPU') else text.format_cell(name)}"
            )
    return "In use: " + ", ".join(parts)
