"""Assembles the report: its data, script modules and plotly, in one file that needs no network."""

import base64
import contextlib
import json
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from importlib import resources
from typing import Any

from tuner.core.configs import describe_config
from tuner.errors import TuneError, import_extra
from tuner.results.exporting import encode_json, write_export
from tuner.results.gc_pause import pause_gc
from tuner.results.ranking import get_fit_objective
from tuner.results.result import Result
from tuner.storage.files import open_inside
from tuner.ui import text
from tuner.ui.progress import summary
from tuner.ui.report import findings, parameter_figures, score_figures, style
from tuner.ui.report.figures import FIGURES
from tuner.ui.report.importance import compute_importance
from tuner.ui.report.study import InsufficientDataError, Study, TrialPoint, is_number

_MAX_METRIC_COLUMNS = 20
_MAX_FAILURE_GROUPS = 20
# Totals over all trials, which keep the file of a large search quick to open.
_MAX_CURVE_VALUES = 600_000
_MAX_LOG_BYTES = 2_000_000
_MAX_TRIAL_LOG_BYTES = 4000


@pause_gc()
def write_page(study: Study, path: str | os.PathLike[str]) -> None:
    """Write the report on `study` to `path`."""
    plotly_script = import_extra("plotly.offline", "report", "The report").get_plotlyjs().encode()
    assets = resources.files("tuner.ui.report") / "assets"
    modules = {
        asset.name: f"data:text/javascript;base64,{base64.b64encode(asset.read_bytes()).decode()}"
        for asset in assets.iterdir()
        if asset.name.endswith(".js")
    }
    # Without "<", nothing in the data can end its element. The page inserts all of it as text.
    data = encode_json(_collect_data(study)).replace(b"<", b"\\u003c")
    elements = [
        b"<style>%b</style>" % (assets / "page.css").read_bytes(),
        b'<script id="data" type="application/json">%b</script>' % data,
        b"<script>%b</script>" % plotly_script,
        b'<script type="importmap">%b</script>' % json.dumps({"imports": modules}).encode(),
    ]
    write_export((assets / "page.html").read_bytes().replace(b"<!-- assets -->", b"\n".join(elements)), path)


def _collect_data(study: Study) -> dict[str, Any]:
    state = study.states[0]
    start_time = time.localtime(min(state.created.time for state in study.states))
    outcome = summary.END_REASON_LABELS.get(state.end_reason or "", "Running")
    outcome = outcome if len(study.states) == 1 else f"{len(study.states)} experiments"
    metrics = list(dict.fromkeys(filter(None, [study.metric, *study.metric_names])))
    max_points = min(max(_MAX_CURVE_VALUES // (len(study.points) * len(metrics) or 1), 8), 300)
    log_bytes = min(_MAX_LOG_BYTES // (len(study.points) or 1), _MAX_TRIAL_LOG_BYTES)
    return {
        "title": text.escape_controls(study.title),
        "subtitle": text.escape_controls(
            f"{state.created.trainable} · started {time.strftime('%Y-%m-%d %H:%M', start_time)} · {outcome}"
        ),
        "counts": Counter(point.status for point in study.points).most_common(),
        "winner": _compute_or_explain(_describe_winner, study),
        "tables": _compute_or_explain(_build_summary_tables, study),
        "figures": {
            kind: _compute_or_explain(FIGURES[kind][1], study)
            for kind in FIGURES.keys() - {"curves", "parameters"}
        },
        "explained": _compute_or_explain(lambda study: compute_importance(study).explained, study),
        "parameters": _compute_or_explain(_build_parameter_panels, study),
        "failures": _describe_failures(study),
        "time": [
            [status, count, text.format_duration(seconds)]
            for status, count, seconds in findings.sum_seconds_by_status(study)
        ],
        "suggestions": _compute_or_explain(findings.suggest_next_steps, study),
        "metrics": [text.format_cell(name, 80) for name in metrics],
        "curveStyle": {
            "palette": style.PALETTE,
            "grey": style.GREY,
            "layout": style.build_figure(
                [],
                height=420,
                xaxis=style.build_layout_axis("iteration"),
                yaxis=style.build_layout_axis(None),
            )["layout"],
        },
        "ranking": [point.index for point in study.ranked_points],
        "table": _build_trial_table(study, metrics[:_MAX_METRIC_COLUMNS]),
        "trials": [_describe_trial(point, metrics, max_points, log_bytes) for point in study.points],
    }


def _compute_or_explain(compute: Callable[[Study], Any], study: Study) -> dict[str, Any]:
    try:
        return {"value": compute(study)}
    except InsufficientDataError as error:
        return {"reason": str(error)}


def _describe_winner(study: Study) -> dict[str, Any]:
    winner = findings.find_winner(study)
    notes = list(map(text.escape_controls, winner.notes))
    return {
        "index": winner.point.index,
        "criterion": winner.criterion,
        "score": winner.score_text,
        "notes": notes,
    }


def _build_summary_tables(study: Study) -> list[dict[str, Any]]:
    """Return the tables of each experiment's winner, of repeated configs, and of the Pareto front."""

    def format_parameters(point: TrialPoint) -> str:
        return text.format_assignments(
            {name: point.parameters[name] for name in study.tuned_names if name in point.parameters}
        )

    metric, tables = text.format_cell(study.metric, 60), []
    if len(winners := findings.find_experiment_winners(study)) > 1:
        rows = [[p.index, study.get_experiment_name(p.state), p.score, format_parameters(p)] for p in winners]
        tables.append(("Each experiment's winner", ["experiment", metric, "config"], rows))
    if groups := study.config_groups:
        rows = [
            [
                g.points[0].index,
                f"{g.mean:.6g} ± {g.deviation:.2g}",
                len(g.points),
                format_parameters(g.points[0]),
            ]
            for g in groups
        ]
        tables.append(
            ("Each config's mean", [f"{metric}, mean ± standard deviation", "trials", "config"], rows)
        )
    with contextlib.suppress(InsufficientDataError):
        points, scores, front = score_figures.compute_pareto_front(study)
        rows = [[points[row].index, *scores[row], format_parameters(points[row])] for row in front]
        tables.append(("Trials on the Pareto front", [*study.objectives, "config"], rows))
    return [{"title": title, "columns": columns, "rows": rows} for title, columns, rows in tables]


def _build_parameter_panels(study: Study) -> list[dict[str, Any]]:
    return [
        {
            "name": text.format_cell(name, 80),
            "range": text.format_cell(study.get_declaration(name), 70),
            "edge": findings.find_edge(study, name),
            "figure": parameter_figures.draw_parameter(study, name),
        }
        for name in parameter_figures.select_main_parameters(study)
    ]


def _describe_failures(study: Study) -> list[dict[str, Any]]:
    points = {point.trial: point for point in study.points}
    return [
        {
            "summary": f"{len(group.trials)} failed with {text.format_cell(group.failure.summary, 200)}",
            "indexes": [points[trial].index for trial in group.trials],
            "traits": findings.find_shared_traits(study, [points[trial] for trial in group.trials]),
        }
        for group in summary.group_failures(study.trials)[:_MAX_FAILURE_GROUPS]
    ]


def _build_trial_table(study: Study, metrics: list[str]) -> dict[str, Any]:
    rows = []
    for point in study.points:
        trial, result = point.trial, point.trial.last_result
        cells = [
            trial.trial_id if trial.name.endswith(trial.trial_id) else f"{trial.name} ({trial.trial_id})",
            point.status,
            *(
                point.score if name == study.metric and point.score is not None else result.get(name)
                for name in metrics
            ),
            *map(point.parameters.get, study.parameter_names),
            result.get("training_iteration"),
            round(seconds, 2) if is_number(seconds := result.get("time_total_s", "")) else None,
            trial.failure.summary if trial.failure else (trial.stop_reason or "").replace("_", " "),
        ]
        rows.append(
            [cell if cell is None or is_number(cell) else text.format_cell(cell, 200) for cell in cells]
        )
    columns = ["trial", "status", *metrics, *study.parameter_names, "iterations", "seconds", "reason"]
    return {"columns": [text.format_cell(name, 60) for name in columns], "rows": rows}


def _describe_trial(point: TrialPoint, metrics: list[str], max_points: int, log_bytes: int) -> dict[str, Any]:
    """Return what the details panel shows. Configs are text, since JavaScript would round large integers."""
    trial, config = point.trial, describe_config(point.trial.config)
    checkpoint = (
        Result(trial, get_fit_objective(point.state.fit)).checkpoint if trial.num_checkpoints else None
    )
    curves = score_figures.read_curves(trial, metrics, max_points)
    return {
        "python": _format_python(config),
        "json": json.dumps(config, indent=2),
        "path": trial.path,
        "checkpoint": checkpoint and checkpoint.path,
        "error": trial.failure and text.escape_controls(trial.failure.traceback[-_MAX_TRIAL_LOG_BYTES:]),
        "log": _read_log_end(
            point, _MAX_TRIAL_LOG_BYTES // 4 if trial.failure and log_bytes < 1000 else log_bytes
        ),
        "curves": [[positions, [float(f"{value:.6g}") for value in values]] for positions, values in curves],
    }


def _format_python(value: Any, indent: str = "") -> str:
    if isinstance(value, dict) and value:
        items = (
            f"{indent}    {key!r}: {_format_python(item, indent + '    ')},\n" for key, item in value.items()
        )
        return f"{{\n{''.join(items)}{indent}}}"
    if isinstance(value, list):
        return f"[{', '.join(_format_python(item, indent) for item in value)}]"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _read_log_end(point: TrialPoint, max_bytes: int) -> str:
    parts = []
    for name in dict.fromkeys(point.state.fit.output_files):
        if os.path.lexists(path := f"{point.trial.path}/{name}"):
            with contextlib.suppress(OSError, TuneError), open_inside(point.state.path, path) as file:
                file.seek(max(os.fstat(file.fileno()).st_size - max_bytes // 2, 0))
                parts.append(file.read(max_bytes // 2).decode(errors="replace"))
    # As a terminal shows it: without colours, and with only the last state of a progress bar.
    content = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|[^\r\n]*\r(?!\n)", "", "".join(parts))
    return text.escape_controls(content.replace("\r", ""))
