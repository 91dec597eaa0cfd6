"""Gives `ResultGrid` its figures, report and notebook view, which belong to a higher layer than it does."""

import os
from typing import Any

from tuner.core.state import ExperimentState
from tuner.results.grid import ResultGrid

__all__ = ["ResultGrid"]


class _Renderer:
    """Imports the user interface on first use, since most scripts draw nothing."""

    def create_figure(self, state: ExperimentState, kind: str, metric: str | None, mode: str | None) -> Any:
        from tuner.ui.report.figures import create_plotly_figure
        from tuner.ui.report.study import Study

        return create_plotly_figure(Study([state], metric, mode), kind)

    def write_report(
        self, state: ExperimentState, path: str | os.PathLike[str], metric: str | None, mode: str | None
    ) -> None:
        from tuner.ui.report.page import write_page
        from tuner.ui.report.study import Study

        write_page(Study([state], metric, mode), path)

    def format_html(self, state: ExperimentState) -> str:
        from tuner.ui.progress.notebook import render_results

        return render_results(state)


ResultGrid.renderer = _Renderer()
