"""A view that a notebook updates in place, and results as a notebook's table."""

import html
import time
from collections.abc import Sequence

from tuner.core.state import ExperimentState
from tuner.results.reevaluation import read_reevaluation
from tuner.ui import text
from tuner.ui.progress import summary
from tuner.ui.progress.frames import Frame, TableOptions, build_trial_table
from tuner.ui.progress.tracker import ProgressTracker, format_counts

_RESULT_ROW_COUNT = 20
# The classes keep MathJax from interpreting dollar signs in users' text.
_CONTAINER = '<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.6">{}</div>'


class NotebookView:
    """A `View` on one IPython display handle."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._handle.display({"text/plain": ""}, raw=True)  # Now, while the fit's cell is the current one.

    def is_frame_due(self, elapsed_s: float) -> bool:
        """Return True, since a frame replaces the previous one."""
        return True

    def show_frame(self, frame: Frame) -> None:
        """Replace the display with `frame`."""
        bar = "" if frame.fraction is None else f'<progress value="{frame.fraction:.4f}"></progress> '
        header = f"<b>{_escape_html(frame.title)}</b> {bar}{_escape_html(frame.position)}"
        lines = [f"{format_counts(frame.counts)}; {frame.timing}", *frame.notes]
        page = _CONTAINER.format(f"<div>{header}</div>{_render_lines(lines)}{_render_table(frame.table)}")
        self._handle.update({"text/html": page, "text/plain": frame.format_page()}, raw=True)

    def close(self) -> None:
        """Clear the display."""
        self._handle.update({"text/plain": ""}, raw=True)


def render_results(state: ExperimentState) -> str:
    """Return the HTML that a notebook shows for a ResultGrid."""
    tracker = ProgressTracker(state, row_count=_RESULT_ROW_COUNT)
    top_trials, counts = tracker.get_top_trials(), tracker.get_progress(time.time()).counts
    header = f"<div><b>{_escape_html(state.created.name)}</b>: {format_counts(counts)}</div>"
    table = build_trial_table(
        top_trials, tracker.metric, TableOptions(max_metrics=8, max_width=60), tracker.full_length
    )
    hidden_count = sum(not trial.is_removed for trial in state.trials) - len(top_trials)
    footer = [f"and {hidden_count} more; get_dataframe() has them all"] * (hidden_count > 0)
    return _CONTAINER.format(
        header
        + _render_lines(
            summary.describe_best_trial(tracker) + str(read_reevaluation(state) or "").splitlines()
        )
        + _render_table(table)
        + _render_lines(footer + summary.describe_failures(state.trials))
    )


def _escape_html(content: str) -> str:
    return html.escape(text.escape_controls(content))


def _render_lines(lines: Sequence[str]) -> str:
    return "".join(f"<div>{_escape_html(line)}</div>" for line in lines)


def _render_table(rows: Sequence[Sequence[str]]) -> str:
    def render_row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escape_html(cell)}</{tag}>" for cell in cells) + "</tr>"

    if not rows:
        return ""
    body = "".join(render_row(cells, "td") for cells in rows[1:])
    return f'<table style="margin-left:0"><thead>{render_row(rows[0], "th")}</thead><tbody>{body}</tbody></table>'
