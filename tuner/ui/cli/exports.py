"""`nestune export` and `nestune report`."""

from tuner.core.state import ExperimentState
from tuner.errors import TuneError
from tuner.results import exporting
from tuner.results.gc_pause import pause_gc
from tuner.ui import text
from tuner.ui.cli import output
from tuner.ui.cli.experiments import ExperimentMonitor, find_experiments


@pause_gc()
def export_results(
    experiment: str, path: str, history: bool, best: bool, over: list[str] | None, columns: list[str] | None
) -> None:
    """Write the experiments' trials to `path`, in the format of its suffix."""
    encode = exporting.get_encoder(path)
    row_count = exporting.export_table(
        _read_states(experiment), path, history=history, columns=columns, best=best, over=over, encode=encode
    )
    _print_written(text.format_count(row_count, "row"), path)


@pause_gc()
def write_report(experiment: str, path: str, metric: str | None, mode: str | None) -> None:
    """Write the HTML report of the experiments to `path`."""
    from tuner.ui.report.page import write_page
    from tuner.ui.report.study import Study

    if not path.lower().endswith((".html", ".htm")):
        raise TuneError(f"A report is a web page, so its name must end in .html, unlike {path!r}.")
    study = Study(_read_states(experiment), metric, mode)
    write_page(study, path)
    _print_written(f"a report on {text.format_count(len(study.points), 'trial')}", path)


def _read_states(experiment: str) -> list[ExperimentState]:
    return [ExperimentMonitor(directory).state for directory in find_experiments(experiment)]


def _print_written(subject: str, path: str) -> None:
    output.print_text(f"Wrote {subject} to {path}")
