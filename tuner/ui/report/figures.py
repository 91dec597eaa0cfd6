"""The figures by name, for `ResultGrid.plot`."""

from collections.abc import Callable
from typing import Any

from tuner.errors import format_suggestion, import_extra
from tuner.ui.progress.views import is_in_notebook
from tuner.ui.report import parameter_figures, score_figures, timeline
from tuner.ui.report.study import Study
from tuner.ui.report.style import Figure

FIGURES: dict[str, tuple[str, Callable[[Study], Figure]]] = {
    "best": ("Best so far", score_figures.draw_best_so_far),
    "configs": ("Configs over their repeats", score_figures.draw_config_means),
    "curves": ("Learning curves", score_figures.draw_curves),
    "heatmap": ("Grid", parameter_figures.draw_heat_map),
    "importance": ("Parameter importance", parameter_figures.draw_importance),
    "parallel": ("Parallel coordinates", parameter_figures.draw_parallel_coordinates),
    "parameters": ("Score by parameter", parameter_figures.draw_parameters),
    "pareto": ("Pareto front", score_figures.draw_pareto_front),
    "timeline": ("Timeline", timeline.draw_timeline),
}


def create_plotly_figure(study: Study, kind: str) -> Any:
    """Return the figure `kind` as a plotly Figure."""
    if kind not in FIGURES:
        hint = format_suggestion(kind, FIGURES) or f" The figures are {list(FIGURES)}."
        raise ValueError(f"There is no figure {kind!r}.{hint}")
    title, draw_figure = FIGURES[kind]
    base = import_extra("plotly.graph_objects", "report", "A figure").Figure

    class NotebookFigure(base):  # type: ignore[misc,valid-type]
        """Displays itself without nbformat, whose version plotly's `show` checks for no other use."""

        def _ipython_display_(self) -> None:
            from IPython.display import display

            display(self._repr_mimebundle_(), raw=True)

        def show(self, *args: Any, **kwargs: Any) -> Any:
            return super().show(*args, **kwargs) if args or kwargs else self._ipython_display_()

    figure = (NotebookFigure if is_in_notebook() else base)(draw_figure(study))
    layout = figure.layout
    figure.update_layout(title=title, margin_t=layout.margin.t + 50, height=layout.height + 50, meta=None)
    return figure
