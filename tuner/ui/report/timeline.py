"""When each trial ran, on which CPUs and GPUs, and inside what."""

import heapq
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuner.core import records as r
from tuner.storage.journal import JournalReader
from tuner.storage.nested_fits import list_nested_fits
from tuner.ui import text
from tuner.ui.report import style
from tuner.ui.report.study import InsufficientDataError, Study
from tuner.ui.report.style import Figure, escape_label
from tuner.ui.trial_status import STATUS_LABELS, get_termination_label

_MAX_BARS = 5000  # Above this, adjacent spans of one kind are merged.
_OVERLAP_TOLERANCE_S = 0.005  # Two fits record one reassignment at slightly different times.
_FIT, _BARRIER, _PRUNED, _RETRIED = "nested fit", "GPU barrier", "pruned or stopped", "retried"
_COLOURS = {
    "done": style.BLUE,
    _PRUNED: "#93b4f5",
    "running": "#059669",
    "paused": "#9333ea",
    "failed": style.RED,
    _RETRIED: "#f9a8a8",
    "interrupted": style.GREY,
    _FIT: "#64748b",
    _BARRIER: style.AMBER,
}


class Span(NamedTuple):
    """One bar of the timeline."""

    start: float
    end: float
    kind: str
    markup: str  # Shown after the id of its trial.
    depth: int = 0
    started: r.Started | None = None
    span_count: int = 1


def read_spans(
    directory: str, is_live: bool, visited_paths: set[str], parent_trial_ids: tuple[str, ...] = ()
) -> Iterator[Span]:
    """Yield each interval in which a trial ran, also in nested fits."""
    visited_paths.add(directory)
    running: dict[str, r.Started] = {}
    directories: dict[str, str] = {}
    positions: dict[str, int] = {}
    ended_tasks: list[tuple[r.Started, r.Ended, int]] = []  # With the trial's position at the end.
    fit, last_time, depth = None, 0.0, len(parent_trial_ids)
    parent_text = f"<br>inside trial {escape_label(parent_trial_ids[-1])}" if parent_trial_ids else ""
    location = f"<br>in {escape_label(os.path.basename(directory), 60)}{parent_text}"

    def create_span(started: r.Started, end: float, kind: str) -> Span:
        return Span(started.time, end, kind, location if fit and fit.parent else "", depth, started)

    def end_open_spans(kind: str) -> Iterator[Span]:
        yield from (create_span(started, last_time, kind) for started in running.values())
        running.clear()
        if fit and fit.parent:
            yield Span(
                fit.time,
                last_time,
                _FIT,
                f"<b>{escape_label(os.path.basename(directory), 60)}</b>{parent_text}",
                depth,
            )

    for record in JournalReader(directory):
        if isinstance(record, r.FitStarted):
            yield from end_open_spans("interrupted")
            fit = record
        elif isinstance(record, r.Added):
            directories[record.trial] = record.directory
        elif isinstance(record, r.Reported):
            positions[record.trial] = record.position
        elif isinstance(record, r.Started):
            if previous_start := running.get(record.trial):  # The runtime retried the task.
                yield create_span(previous_start, record.time - record.queued_s, _RETRIED)
            running[record.trial] = record
        elif isinstance(record, r.Ended) and record.trial in running:
            ended_tasks.append((running.pop(record.trial), record, positions.get(record.trial, 0)))
        last_time = record.time
    full_length = max(positions.values(), default=0)
    for started, ended, position in ended_tasks:
        yield create_span(started, ended.time, _classify_end(ended, position >= full_length))
    yield from end_open_spans("running" if is_live else "interrupted")
    for trial, name in directories.items():
        for nested_path in list_nested_fits(f"{directory}/{name}"):
            if nested_path not in visited_paths and _is_nested_in_trial(nested_path, trial):
                yield from read_spans(nested_path, is_live, visited_paths, (*parent_trial_ids, trial))


def _is_nested_in_trial(directory: str, trial: str) -> bool:
    """Another user's experiment may list any directory, which must not enter its report."""
    fit = next((record for record in JournalReader(directory) if isinstance(record, r.FitStarted)), None)
    return bool(fit and fit.parent and fit.parent.trial_id == trial)


def _classify_end(ended: r.Ended, is_full_length: bool) -> str:
    if ended.status == "TERMINATED":
        return "done" if get_termination_label(ended.reason, is_full_length) == "done" else _PRUNED
    if ended.status == "PENDING":
        return _RETRIED if ended.failure else "paused"
    return STATUS_LABELS[ended.status]


def assign_lanes(spans: list[Span]) -> list[list[Span]]:
    """Distribute `spans` over as few lanes as hold them without overlap, the lowest free lane first."""
    lanes: list[list[Span]] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for span in sorted(spans, key=lambda span: span.start):
        while busy and busy[0][0] <= span.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(lanes)
        if lane == len(lanes):
            lanes.append([])
        lanes[lane].append(span)
        heapq.heappush(busy, (span.end - min(_OVERLAP_TOLERANCE_S, (span.end - span.start) / 2), lane))
    return lanes


def build_named_lanes(spans: list[Span]) -> dict[str, list[Span]]:
    """Return the spans of each lane, by the lane's label."""
    spans_by_level: defaultdict[tuple[int, bool], list[Span]] = defaultdict(list)
    spans_by_gpu: defaultdict[str, list[Span]] = defaultdict(list)
    for span in spans:
        spans_by_level[span.depth, span.started is not None].append(span)
        for gpu in span.started.gpus if span.started else ():
            spans_by_gpu[str(gpu)].append(span)
    lanes = {}
    for (depth, are_trials), level_spans in sorted(spans_by_level.items()):
        sizes = {span.started.cpus for span in level_spans if span.started}
        size = sizes.pop() if len(sizes) == 1 else 0
        for index, lane in enumerate(assign_lanes(level_spans)):
            name = f"CPU {index + 1}" if size == 1 else f"{'CPU slot' if are_trials else 'fit'} {index + 1}"
            if size > 1:
                name = f"CPUs {index * size + 1:g}-{(index + 1) * size:g}"
            lanes["nested " * depth + name] = lane
    for number, (gpu, gpu_spans) in enumerate(sorted(spans_by_gpu.items())):
        gpu_lanes = assign_lanes(gpu_spans)
        for index, lane in enumerate(gpu_lanes):
            name = f"GPU {gpu}" if len(gpu) < 4 else f"GPU {number} ({gpu.removeprefix('GPU-')[:8]})"
            waits = [
                Span(
                    span.start - span.started.barrier_s,
                    span.start,
                    _BARRIER,
                    f"before {_format_heading(span)}",
                )
                for span in lane
                if span.started and span.started.barrier_s
            ]
            lanes[name + (f", share {index + 1}" if gpu_lanes[1:] else "")] = lane + waits
    return lanes


def _merge_thin_spans(lane: list[Span], min_width: float) -> Iterator[Span]:
    """Merge adjacent spans of one kind that are together no wider than `min_width`."""
    for _, same_kind_spans in itertools.groupby(
        sorted(lane, key=lambda s: (s.kind, s.start)), lambda s: s.kind
    ):
        bar, *rest = same_kind_spans
        for span in rest:
            if span.end - bar.start <= min_width:
                bar = Span(bar.start, span.end, bar.kind, "", span_count=bar.span_count + 1)
            else:
                yield bar
                bar = span
        yield bar


def draw_timeline(study: Study) -> Figure:
    """Draw a lane for each CPU slot, GPU and nested fit."""
    visited_paths: set[str] = set()
    outermost_first = sorted(study.states, key=lambda state: state.created.time)
    spans = [
        span
        for state in outermost_first
        if state.path not in visited_paths
        for span in read_spans(state.path, not state.end_reason, visited_paths)
    ]
    if not any(span.started for span in spans):
        raise InsufficientDataError("No trial has started yet.")
    start_time = min(span.start for span in spans)
    duration_s = max(span.end for span in spans) - start_time
    unit, seconds = (
        ("seconds", 1) if duration_s < 600 else ("minutes", 60) if duration_s < 18_000 else ("hours", 3600)
    )
    lanes = build_named_lanes(spans)
    min_width = duration_s * len(lanes) * 2 / _MAX_BARS if len(spans) > _MAX_BARS else 0
    bars: dict[str, dict[str, list[Any]]] = {kind: defaultdict(list) for kind in _COLOURS}
    indexes = {point.trial.trial_id: point.index for point in study.points}
    for row, lane in enumerate(lanes.values()):
        for span in _merge_thin_spans(lane, min_width) if min_width else lane:
            trace = bars[span.kind]
            trace["base"].append(round((span.start - start_time) / seconds, 6))
            trace["x"].append(round(max(span.end - span.start, 0) / seconds, 6))
            trace["y"].append(row)
            trace["customdata"].append(indexes.get(span.started.trial) if span.started else None)
            trace["hovertext"].append(_format_hover(span))
    outline = {"color": "rgba(128,128,128,0.6)", "width": 0.5 if len(spans) < 150 * len(lanes) else 0}
    bar_options = {"type": "bar", "orientation": "h", "hoverinfo": "text", "width": 0.8}
    traces = [
        {**bar_options, **trace, "name": kind, "marker": {"color": _COLOURS[kind], "line": outline}}
        for kind, trace in bars.items()
        if trace
    ]
    rows = list(enumerate(lanes))[:: -(-len(lanes) // 40)]
    names = {"tickvals": [row for row, _ in rows], "ticktext": [escape_label(name) + " " for _, name in rows]}
    return style.build_figure(
        traces,
        height=110 + min(len(lanes) * 28, 760),
        barmode="overlay",
        showlegend=True,
        xaxis=style.build_layout_axis(f"{unit} since the start"),
        yaxis=style.build_layout_axis(None, autorange="reversed", showgrid=False, **names),
    )


def _format_heading(span: Span) -> str:
    return f"<b>{escape_label(span.started.trial)}</b>{span.markup}" if span.started else span.markup


def _format_hover(span: Span) -> str:
    lines = [_format_heading(span) if span.span_count == 1 else f"<b>{span.span_count} short spans</b>"]
    lines.append(f"{span.kind}, {_format_seconds(span.end - span.start)}")
    if started := span.started:
        gpus = f", {text.format_count(len(started.gpus), 'GPU')}" if started.gpus else ""
        lines.append(
            f"{text.format_count(started.cpus, 'CPU')}{gpus}, after {_format_seconds(started.queued_s)} in the queue"
        )
    return "<br>".join(lines)


def _format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else text.format_duration(seconds)
