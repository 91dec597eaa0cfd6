"""Figures of scores: over the search, within each trial, across repeats, and between objectives."""

import itertools
from itertools import repeat
from typing import Any

import searchers
from tuner.core.metrics import flatten_dict
from tuner.core.trial import Trial
from tuner.results.ranking import get_trial_score
from tuner.ui import text
from tuner.ui.report import style
from tuner.ui.report.study import InsufficientDataError, Study, TrialPoint, is_number
from tuner.ui.report.style import Figure, escape_label

_MAX_BACKGROUND_CURVES = 300
_MAX_CURVE_POINTS = 500
_MAX_CONFIGS = 20


def draw_best_so_far(study: Study) -> Figure:
    """Draw each trial's score in the order of the search, and the best finished one so far."""
    points = study.get_scored_points()
    scores = [point.score or 0.0 for point in points]
    traces, meta = style.build_scatter(study, points, [point.index for point in points], scores)
    finished = sorted(study.get_comparable_points(), key=lambda point: point.index)
    bests = list(
        itertools.accumulate((point.score or 0.0 for point in finished), max if study.mode == "max" else min)
    )
    steps = [row for row, best in enumerate(bests) if row == 0 or best != bests[row - 1]] + [len(bests) - 1]
    line = {
        "type": "scatter",
        "mode": "lines",
        "name": "best so far",
        "x": [finished[row].index for row in steps],
        "y": [bests[row] for row in steps],
        "hoverinfo": "skip",
        "line": {"color": style.GREEN, "shape": "hv", "width": 2},
    }
    axes = {
        "xaxis": style.build_layout_axis("trial"),
        "yaxis": style.build_numeric_axis(study.metric, scores),
    }
    return style.build_figure([*traces, line], meta=meta, **axes)


def draw_curves(study: Study) -> Figure:
    """Draw the learning curves of the best trials in colour, over a sample of the others."""
    metric = study.metric or next(iter(study.metric_names), None)
    points = [point for point in study.ranked_points if len(point.trial.history)]
    if not metric or not points:
        raise InsufficientDataError("No trial has reported a number yet.")
    if all(len(point.trial.history) == 1 for point in points):
        raise InsufficientDataError("No trial has reported more than once.")
    best_points, other_points = points[: len(style.PALETTE)], points[len(style.PALETTE) :]
    sampled_points = other_points[:: -(-len(other_points) // _MAX_BACKGROUND_CURVES) or 1]
    background: dict[str, Any] = {"x": [], "y": [], "customdata": [], "hovertext": []}
    for point in sampled_points:
        x, y = read_curves(point.trial, [metric], _MAX_CURVE_POINTS // 10)[0]
        background["x"] += [*x, None]
        background["y"] += [*y, None]
        background["customdata"] += [point.index] * (len(x) + 1)
        background["hovertext"] += [escape_label(point.trial.trial_id)] * (len(x) + 1)
    name = (
        "others" if sampled_points == other_points else f"{len(sampled_points)} of {len(other_points)} others"
    )
    traces: list[dict[str, Any]] = [
        background | {"name": name, "line": {"color": style.GREY, "width": 1}, "opacity": 0.5}
    ] * bool(other_points)
    for point, colour in reversed(list(zip(best_points, style.PALETTE, strict=False))):
        x, y = read_curves(point.trial, [metric], _MAX_CURVE_POINTS)[0]
        labels = {
            "name": escape_label(point.trial.trial_id),
            "hovertext": style.format_hover(point, study.metric),
        }
        traces.append({"x": x, "y": y, "line": {"color": colour, "width": 2}, **labels})
    for trace in traces:
        trace.update(
            type="scatter", mode="lines+markers" if len(trace["x"]) == 1 else "lines", hoverinfo="x+y+text"
        )
    values = [value for trace in traces for value in trace["y"] if value is not None]
    return style.build_figure(
        traces,
        xaxis=style.build_layout_axis("iteration"),
        yaxis=style.build_numeric_axis(metric, values),
        legend={"traceorder": "reversed"},
    )


def read_curves(trial: Trial, metrics: list[str], max_points: int) -> list[tuple[list[int], list[float]]]:
    """Return the positions and values of each of `metrics`. A clone's own count of iterations would jump."""
    reports = list(map(flatten_dict, trial.history))
    curves = []
    for metric in metrics:
        values: list[Any] = list(map(dict.get, reports, repeat(metric)))
        if set(map(type, values)) == {float} and is_number(sum(map(abs, values))):  # The usual case, in C.
            positions = list(range(1, len(values) + 1))
        else:
            positions = [position for position, value in enumerate(values, 1) if is_number(value)]
        if len(positions) > max_points:
            positions = positions[:: -(-len(positions) // max_points)][: max_points - 1] + positions[-1:]
        curves.append((positions, [values[position - 1] for position in positions]))
    return curves


def draw_config_means(study: Study) -> Figure:
    """Draw the mean and standard deviation of the best configs, with each repeat."""
    if not (groups := study.config_groups[:_MAX_CONFIGS]):
        raise InsufficientDataError("The search has not repeated its configs.")
    points = [point for group in groups for point in group.points]
    rows = [row for row, group in enumerate(groups) for _ in group.points]
    scores = [point.score or 0.0 for point in points]
    traces, meta = style.build_scatter(study, points, scores, rows)
    means = {
        "type": "scatter",
        "mode": "markers",
        "name": "mean ± standard deviation",
        "x": [group.mean for group in groups],
        "y": list(range(len(groups))),
        "error_x": {"array": [group.deviation for group in groups]},
        "hoverinfo": "skip",
        "marker": {"color": style.GREEN, "symbol": "diamond", "size": 10},
    }
    labels = [escape_label(text.format_assignments(group.parameters, 12), 44) for group in groups]
    return style.build_figure(
        [means, *traces],
        height=110 + 26 * len(groups),
        meta=meta,
        xaxis=style.build_numeric_axis(study.metric, scores),
        yaxis=style.build_layout_axis(None, autorange="reversed", tickvals=means["y"], ticktext=labels),
    )


def compute_pareto_front(study: Study) -> tuple[list[TrialPoint], list[list[float]], list[int]]:
    """Return the finished points that have every objective, their scores, and the rows that no other dominates."""
    if len(objectives := study.objectives) < 2:
        raise InsufficientDataError("The search has fewer than two objectives.")
    points, rows = [], []
    for point in study.get_comparable_points():
        row = [
            get_trial_score(point.trial, name, mode, point.state.fit.scope)
            for name, mode in objectives.items()
        ]
        if len(scores := [score for score in row if score is not None]) == len(row):
            points.append(point)
            rows.append(scores)
    if not rows:
        raise InsufficientDataError("No trial has a value of every objective yet.")
    return points, rows, sorted(searchers.pareto_front(rows, list(objectives.values())), key=rows.__getitem__)


def draw_pareto_front(study: Study) -> Figure:
    """Draw the first two objectives against each other, and the trials that no other beats on all objectives."""
    points, rows, front = compute_pareto_front(study)
    x, y = ([row[column] for row in rows] for column in (0, 1))
    traces, meta = style.build_scatter(study, points, x, y)
    front_trace = {
        "type": "scatter",
        "mode": "lines+markers" if len(rows[0]) == 2 else "markers",
        "name": "Pareto front",
        "x": [x[row] for row in front],
        "y": [y[row] for row in front],
        "customdata": [points[row].index for row in front],
        "hovertext": [style.format_hover(points[row], study.metric) for row in front],
        "hoverinfo": "x+y+text",
        "marker": {"color": style.GREEN, "size": 9},
    }
    x_name, y_name, *_ = study.objectives
    axes = {"xaxis": style.build_numeric_axis(x_name, x), "yaxis": style.build_numeric_axis(y_name, y)}
    return style.build_figure([*traces, front_trace], meta=meta, **axes)
