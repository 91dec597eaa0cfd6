"""What the figures share. A figure is plain data in plotly's schema.

A trace's `customdata` holds indexes of `Study.points`. `layout.meta` has the coordinates of every trial, also of
those that are not drawn, so that the page can mark the selected one.
"""

import html
import math
from collections.abc import Sequence
from typing import Any

from tuner.ui import text
from tuner.ui.report.axes import spans_decades
from tuner.ui.report.study import Study, TrialPoint

type Figure = dict[str, Any]

# Each is legible on a light and on a dark background.
BLUE, GREY, RED, AMBER, GREEN = "#3b82f6", "#94a3b8", "#ef4444", "#f59e0b", "#10b981"
PALETTE = [BLUE, "#f97316", GREEN, "#a855f7", "#ec4899", "#06b6d4", "#ca8a04", "#84cc16"]
NUMBER_FORMAT = {"exponentformat": "e", "minexponent": 4}  # 1e-4, not 100µ.
_WORST_TO_BEST = ["#fde9a8", "#a7e0c0", "#41b6c4", "#2563eb", "#3730a3"]
_MAX_MARKERS = 1000
_MAX_TICKS = 8


def escape_label(value: Any, max_width: int = 40) -> str:
    """Return `value` as text in which plotly finds neither tags nor formulas."""
    return html.escape(text.format_cell(value, max_width), quote=False).replace("$", "&#36;")


def build_layout_axis(title: str | None, **options: Any) -> dict[str, Any]:
    """Return the layout of an axis."""
    defaults = {"gridcolor": "rgba(148,163,184,0.2)", "zeroline": False, "automargin": True, **NUMBER_FORMAT}
    return {**defaults, "title": {"text": escape_label(title or "", 60)}, **options}


def build_numeric_axis(
    title: str | None, values: Sequence[float], is_log: bool | None = None
) -> dict[str, Any]:
    """Return the layout of an axis for `values`. Unless `is_log` is given, their range decides the scale."""
    if not (spans_decades(values) if is_log is None else is_log):
        return build_layout_axis(title, type="linear")
    ticks = compute_log_ticks(min(values), max(values))
    return build_layout_axis(title, type="log", tickvals=ticks, ticktext=list(map(format_tick, ticks)))


def compute_log_ticks(lower: float, upper: float) -> list[float]:
    """Return round values between the bounds. Plotly would label 0.02 as "2"."""
    powers = range(math.floor(math.log10(lower)), math.ceil(math.log10(upper)) + 1)
    ticks: list[float] = []
    for mantissas in ((1,), (1, 3), (1, 2, 5)):
        candidates = (float(f"{mantissa}e{power}") for power in powers for mantissa in mantissas)
        if len(ticks := [tick for tick in candidates if lower <= tick <= upper]) >= 3:
            return ticks[:: -(-len(ticks) // _MAX_TICKS)]
    return sorted({lower, *ticks, upper})


def format_tick(value: float) -> str:
    """Return "0.001" or "1e-5"."""
    return f"{value:.6g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def build_figure(traces: list[dict[str, Any]], **layout: Any) -> Figure:
    """Return a figure of `traces`, with `layout` over the defaults."""
    defaults = {
        "height": 340,
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "plot_bgcolor": "rgba(0,0,0,0)",
        "hovermode": "closest",
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    }
    return {"data": traces, "layout": defaults | layout}


def build_scatter(
    study: Study, points: Sequence[TrialPoint], x: Sequence[float], y: Sequence[float]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return traces of the finished and the other `points`, which are ranked, and the `meta` that marks them."""
    traces = []
    for is_partial in (True, False):
        rows = [row for row, point in enumerate(points) if point.is_partial == is_partial]
        # The best, and an even sample of the rest.
        visible_rows = rows[:100] + rows[100 :: -(-len(rows) // _MAX_MARKERS) or 1]
        name = "pruned or unfinished" if is_partial else "finished"
        marker = {"color": GREY, "symbol": "circle-open"} if is_partial else {"color": BLUE, "opacity": 0.75}
        if rows:
            traces.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": name
                    if len(visible_rows) == len(rows)
                    else f"{name} ({len(visible_rows)} of {len(rows)})",
                    "x": [x[row] for row in visible_rows],
                    "y": [y[row] for row in visible_rows],
                    "customdata": [points[row].index for row in visible_rows],
                    "hovertext": [escape_label(points[row].trial.trial_id) for row in visible_rows],
                    "hoverinfo": "x+y+text",
                    "marker": {**marker, "size": 8 if len(points) < 300 else 4},
                }
            )
    return traces, {"indexes": [point.index for point in points], "x": list(x), "y": list(y)}


def format_hover(point: TrialPoint, metric: str | None) -> str:
    """Return a trial's id, score and parameters as plotly markup."""
    values = {metric or "": point.score, **dict(list(point.parameters.items())[:12])}
    lines = [
        f"{escape_label(name)}: {escape_label(value)}" for name, value in values.items() if value is not None
    ]
    return "<br>".join([f"<b>{escape_label(point.trial.trial_id)}</b>", *lines])


def build_colour_scale(mode: str | None) -> list[list[Any]]:
    """Return a colour scale on which the best score is darkest."""
    shades = _WORST_TO_BEST if mode == "max" else _WORST_TO_BEST[::-1]
    return [[index / (len(shades) - 1), shade] for index, shade in enumerate(shades)]
