"""Figures of how scores depend on parameters."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

from tuner.ui import text
from tuner.ui.report import style
from tuner.ui.report.axes import Axis, build_axis, build_varying_axes, select_active
from tuner.ui.report.importance import compute_importance
from tuner.ui.report.study import InsufficientDataError, Study, TrialPoint
from tuner.ui.report.style import Figure, escape_label

_MAX_PAIRS = 10
_MAX_LEVELS = 200
_MAX_LABELLED_CELLS = 150
_MAX_AXES = 12
_MAX_TICKS = 15
_MAX_LINES = 10_000


def select_main_parameters(study: Study) -> list[str]:
    """Return the parameters that get a figure of their own, the most important first."""
    names = [axis.name for axis in build_varying_axes(study, study.get_scored_points())]
    with contextlib.suppress(InsufficientDataError):
        shares = compute_importance(study).shares
        names.sort(key=lambda name: -shares.get(name, 0))
    return names[:_MAX_AXES]


def draw_parameter(study: Study, name: str) -> Figure:
    """Draw the score against one parameter, on that parameter's own scale and range."""
    points = select_active(study.get_scored_points(), name)
    axis = build_axis(study, name, points)
    if not axis.is_numeric:
        points = study.get_scored_points()
        axis = build_axis(study, name, points)
    if axis.is_numeric:
        x, bounds = list(axis.values), axis.get_bounds()
        lower, upper = map(axis.to_position, bounds)
        margin = 0.05 * (upper - lower) or 0.5
        x_axis = style.build_numeric_axis(name, bounds, axis.is_log) | {
            "range": [lower - margin, upper + margin]
        }
        if len(axis.levels) <= 6:
            x_axis |= _build_ticks({level: level for level in axis.levels})
    else:
        # A deterministic jitter keeps the markers of one category apart.
        x = [
            round(index + 0.4 * (point.index * 0.618 % 1 - 0.5), 3)
            for index, point in zip(axis.indexes, points, strict=True)
        ]
        x_axis = _build_level_axis(axis) | {"range": [-0.5, len(axis.levels) - 0.5]}
    scores = [point.score or 0.0 for point in points]
    traces, meta = style.build_scatter(study, points, x, scores)
    y_axis = style.build_numeric_axis(study.metric, scores)
    margins = {"l": 10, "r": 10, "t": 10, "b": 10}
    return style.build_figure(
        traces, height=240, margin=margins, showlegend=False, meta=meta, xaxis=x_axis, yaxis=y_axis
    )


def draw_parameters(study: Study) -> Figure:
    """Draw `draw_parameter` for each main parameter, in one grid."""
    figures = [draw_parameter(study, name) for name in select_main_parameters(study)]
    traces: list[dict[str, Any]] = []
    axes: dict[str, Any] = {}
    for number, figure in enumerate(figures, 1):
        suffix = str(number) if number > 1 else ""
        traces += [trace | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"} for trace in figure["data"]]
        axes |= {f"{name}{suffix}": figure["layout"][name] for name in ("xaxis", "yaxis")}
    row_count = math.ceil(len(figures) / 3)
    grid = {"rows": row_count, "columns": min(len(figures), 3), "pattern": "independent"}
    return style.build_figure(traces, height=280 * row_count, showlegend=False, grid=grid, **axes)


def draw_importance(study: Study) -> Figure:
    """Draw each parameter's share of the variation in the trials' ranks."""
    shares = list(compute_importance(study).shares.items())[:20][::-1]
    rows = list(range(len(shares)))
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": [share for _, share in shares],
        "y": rows,
        "texttemplate": "%{x:.0%}",
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "marker": {"color": style.BLUE},
    }
    labels = [escape_label(name) + " " for name, _ in shares]
    return style.build_figure(
        [trace],
        height=100 + 30 * len(rows),
        xaxis=style.build_layout_axis("share of importance", tickformat=".0%", range=[0, 1.1]),
        yaxis=style.build_layout_axis(None, showgrid=False, tickvals=rows, ticktext=labels),
    )


def draw_heat_map(study: Study) -> Figure:
    """Draw the best finished score for each pair of grid values. A menu selects the pair of parameters."""
    points = study.get_comparable_points()
    names = [
        name
        for name in study.parameter_names
        if study.get_declaration(name).startswith("grid_search") or name == study.experiment_column
    ]
    axes = [
        axis for name in names if 1 < len((axis := build_axis(study, name, points)).levels) <= _MAX_LEVELS
    ]
    if not axes:
        raise InsufficientDataError(
            f"The search has no grid_search parameter with 2 to {_MAX_LEVELS} values."
        )
    pairs = list(itertools.islice(itertools.combinations(axes, 2), _MAX_PAIRS)) or [
        (axes[0], Axis("", [""] * len(points)))
    ]
    traces = [_build_cells(study, points, *pair) | {"visible": pair is pairs[0]} for pair in pairs]
    indexes = [point.index for point in points]
    layouts = [
        {
            "xaxis": _build_level_axis(x),
            "yaxis": _build_level_axis(y),
            "meta": {"indexes": indexes, "x": x.indexes, "y": y.indexes},
        }
        for x, y in pairs
    ]
    buttons = [
        {
            "label": f"{escape_label(x.name)} by {escape_label(y.name)}",
            "method": "update",
            "args": [{"visible": [pair == (x, y) for pair in pairs]}, layout],
        }
        for (x, y), layout in zip(pairs, layouts, strict=True)
    ]
    position = {"x": 0, "xanchor": "left", "y": 1.01, "yanchor": "bottom"}
    menu = {"buttons": buttons, "bgcolor": "#f1f5f9", "font": {"color": "#0f172a"}, **position}
    return style.build_figure(traces, updatemenus=[menu] if pairs[1:] else [], **layouts[0])


def _build_level_axis(axis: Axis) -> dict[str, Any]:
    return style.build_layout_axis(axis.name, showgrid=False, **_build_ticks(dict(enumerate(axis.levels))))


def _build_ticks(
    values: dict[Any, Any], format_label: Callable[[Any, int], str] = escape_label
) -> dict[str, Any]:
    positions = list(values)[:: -(-len(values) // _MAX_TICKS)]
    return {"tickvals": positions, "ticktext": [format_label(values[position], 20) for position in positions]}


def _build_cells(study: Study, points: list[TrialPoint], x: Axis, y: Axis) -> dict[str, Any]:
    cells: list[list[TrialPoint | None]] = [[None] * len(x.levels) for _ in y.levels]
    for point, column, row in zip(points, x.indexes, y.indexes, strict=True):
        cells[row][column] = cells[row][column] or point
    title = {"text": escape_label(study.metric, 20)}
    return {
        "type": "heatmap",
        "z": [[point and point.score for point in row] for row in cells],
        "customdata": [[point and point.index for point in row] for row in cells],
        "hovertext": [[point and style.format_hover(point, study.metric) for point in row] for row in cells],
        "hoverinfo": "text",
        "hoverongaps": False,
        "texttemplate": "%{z:.4~g}" if len(x.levels) * len(y.levels) <= _MAX_LABELLED_CELLS else "",
        "colorscale": style.build_colour_scale(study.mode),
        "colorbar": {**style.NUMBER_FORMAT, "title": title, "thickness": 12, "outlinewidth": 0},
        "xgap": 1,
        "ygap": 1,
    }


def draw_parallel_coordinates(study: Study) -> Figure:
    """Draw each finished trial as a line through its parameters and its score."""
    points = study.get_comparable_points()
    points = points[:: -(-len(points) // _MAX_LINES)]
    score_axis = Axis(study.metric or "", [point.score for point in points])
    axes = [*build_varying_axes(study, points)[:_MAX_AXES], score_axis]
    # Lines with a higher colour value are drawn in front, and those should be the best.
    colours = [value if study.mode == "max" else -value for value in score_axis.get_positions()]
    trace = {
        "type": "parcoords",
        "dimensions": list(map(_build_dimension, axes)),
        "line": {"color": colours, "colorscale": style.build_colour_scale("max")},
        "labelfont": {"size": 13},
        "tickfont": {"size": 11},
    }
    meta = {"indexes": [point.index for point in points]}
    return style.build_figure([trace], height=400, margin={"l": 70, "r": 50, "t": 56, "b": 24}, meta=meta)


def _build_dimension(axis: Axis) -> dict[str, Any]:
    positions = axis.get_positions()
    dimension = {
        "label": escape_label(axis.name, 24),
        "values": positions,
        "range": [min(positions), max(positions)],
    }
    if not axis.is_numeric or len(axis.levels) <= 8:
        # Unlike its other text, plotly shows these ticks without parsing them.
        return dimension | _build_ticks(
            dict(sorted(dict(zip(positions, axis.values, strict=True)).items())), text.format_cell
        )
    if axis.is_log:
        ticks = {
            math.log10(tick): style.format_tick(tick)
            for tick in style.compute_log_ticks(axis.levels[0], axis.levels[-1])
        }
        # The axis is drawn from its first tick to its last.
        return dimension | _build_ticks({min(positions): "", max(positions): "", **ticks})
    return dimension
