"""`nestune status`."""

import contextlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import runtime
from tuner.errors import TuneError
from tuner.results.reevaluation import read_reevaluation
from tuner.storage.journal import JOURNAL_FILE
from tuner.ui import text
from tuner.ui.cli import output
from tuner.ui.cli.experiments import ExperimentMonitor, find_experiments
from tuner.ui.cli.machine import NO_RUN_MESSAGE, format_run_header
from tuner.ui.progress import frames, summary, views
from tuner.ui.progress.frames import TableOptions

_POLL_INTERVAL_S = 1.0
_NEXT_FIT_TIMEOUT_S = 10.0  # A directory whose experiments have all ended may be about to get another.
_MAX_GROUP_ROWS = 30


class _Status(NamedTuple):
    """The status at one time. Each representation is computed on demand."""

    format_text: Callable[[], str]
    serialize: Callable[[], Any]
    build_frame: Callable[[], frames.Frame] | None = None
    has_ended: bool = False


def show_status(experiment: str | None, watch: bool, as_json: bool) -> None:
    """Print the status of `experiment`, or of this machine's live runs."""
    read_status = _read_live_runs if experiment is None else _ExperimentGroup(experiment).read_status
    status = read_status()
    if watch and not status.has_ended:
        status = (
            _watch_in_terminal(read_status)
            if views.is_on_terminal() and not as_json
            else _watch_as_lines(read_status, as_json)
        )
    if as_json:
        output.print_json(status.serialize(), on_one_line=watch)
    else:
        output.print_text(status.format_text())


def _watch_in_terminal(read_status: Callable[[], _Status]) -> _Status:
    from tuner.ui.progress.terminal import TerminalView

    with contextlib.closing(TerminalView()) as view:
        while not (status := read_status()).has_ended:
            if view.is_frame_due(0):
                view.show_frame(status.build_frame() if status.build_frame else status.format_text())
            time.sleep(_POLL_INTERVAL_S)
    return status


def _watch_as_lines(read_status: Callable[[], _Status], as_json: bool) -> _Status:
    """Print the status whenever more than its times have changed."""
    previous_content: object = None
    while not (status := read_status()).has_ended:
        frame = status.build_frame() if status.build_frame else None
        content = (frame.counts, frame.table) if frame else status.format_text()
        if content != previous_content and as_json:
            output.print_json(status.serialize(), on_one_line=True)
        elif content != previous_content:
            output.print_text(frame.format_line() if frame else f"{content}\n")
        previous_content = content
        time.sleep(_POLL_INTERVAL_S)
    return status


class _ExperimentGroup:
    def __init__(self, name: str) -> None:
        self._name = name
        self._monitors: dict[str, ExperimentMonitor] = {}
        self._unreadable_directories: set[str] = set()
        self._start_time = time.time()

    def read_status(self) -> _Status:
        directories = find_experiments(self._name)
        for directory in directories:
            try:
                if directory in self._monitors:
                    self._monitors[directory].read_new_records()
                elif directory not in self._unreadable_directories:
                    self._monitors[directory] = ExperimentMonitor(directory)
            except (TuneError, OSError) as error:
                if len(directories) == 1:
                    raise
                self._unreadable_directories.add(directory)
                self._monitors.pop(directory, None)
                text.print_message(f"nestune: Skipped: {error}", sys.stderr)
        if len(directories) == 1:
            monitor = self._monitors[directories[0]]
            return _Status(
                lambda: _describe_experiment(monitor),
                lambda: _serialize_experiment(monitor),
                lambda: _build_frame(monitor),
                not monitor.is_running,
            )
        monitors = list(self._monitors.values())
        common_path = os.path.commonpath(directories)
        fits = [
            monitor.get_progress()._replace(name=os.path.relpath(monitor.directory, common_path))
            for monitor in monitors
        ]
        self._start_time = min(
            [self._start_time, *(monitor.state.fit.time for monitor in monitors if monitor.is_running)]
        )
        cutoff_time = time.time() - _NEXT_FIT_TIMEOUT_S
        return _Status(
            lambda: text.format_table(frames.build_fit_table(fits)) if fits else "No experiment can be read.",
            lambda: [_serialize_experiment(monitor) for monitor in monitors],
            lambda: frames.build_overview_frame(fits, 0, time.time() - self._start_time, None),
            has_ended=not any(
                monitor.is_running or monitor.journal.last_record_time > cutoff_time for monitor in monitors
            ),
        )


def _build_frame(experiment: ExperimentMonitor) -> frames.Frame:
    frame = frames.build_fit_frame(experiment.tracker, experiment.get_progress(), TableOptions())
    fit = experiment.state.fit
    idle_time = text.format_duration(max(time.time() - experiment.journal.last_record_time, 0))
    priority = "" if fit.priority is None else f" at priority {fit.priority}"
    frame.notes.append(
        f"Running{priority} in process {fit.pid} on {text.format_cell(fit.host, 80)}; last event {idle_time} ago"
    )
    frame.notes.extend(summary.describe_failures(experiment.tracker.get_trials("ERROR")))
    return frame


def _describe_experiment(experiment: ExperimentMonitor) -> str:
    if experiment.is_running:
        return f"{_build_frame(experiment).format_page()}\n\nResults: {experiment.directory}"
    description = summary.format_summary(experiment.tracker, experiment.get_progress(), TableOptions())
    if reevaluation := read_reevaluation(experiment.state):
        description += f"\n\n{reevaluation}"
    if experiment.state.end_reason != "killed":
        return description
    fit, last_write_time = experiment.state.fit, time.localtime(experiment.journal.last_record_time)
    return (
        f"The driver is dead: process {fit.pid} on {fit.host} wrote last at "
        f"{time.strftime('%Y-%m-%d %H:%M:%S', last_write_time)}, and never finished.\n{description}"
    )


def _serialize_experiment(experiment: ExperimentMonitor) -> dict[str, Any]:
    state, progress, best = experiment.state, experiment.get_progress(), experiment.tracker.find_best()
    return {
        "path": state.path,
        "name": state.created.name,
        "state": "running"
        if experiment.is_running
        else "dead"
        if progress.end_reason == "killed"
        else "ended",
        "end_reason": progress.end_reason,
        "host": state.fit.host,
        "pid": state.fit.pid,
        "priority": state.fit.priority,
        "counts": progress.counts,
        "total": progress.total,
        "seconds": progress.elapsed_s,
        "seconds_left": progress.remaining_s,
        "metric": progress.metric,
        "mode": progress.mode,
        "best": best and {"trial_id": best[0].trial_id, "score": best[1], "config": best[0].config},
        "reevaluation": (reevaluation := read_reevaluation(state)) and reevaluation.serialize(),
        "failures": [
            {"error": failure.summary, "trials": [trial.trial_id for trial in trials]}
            for _, failure, trials in summary.group_failures(state.trials)
        ],
    }


def _read_live_runs() -> _Status:
    runs = [
        {key: run[key] for key in ("run", "driver", "resources", "tasks", "actors")}
        | {"experiments": _find_open_experiments(run)}
        for run in runtime.live_runs()
    ]
    hint = " For an experiment that runs elsewhere or has ended, use 'nestune status EXPERIMENT'."
    return _Status(lambda: "\n\n".join(map(_describe_run, runs)) or NO_RUN_MESSAGE + hint, lambda: runs)


def _find_open_experiments(run: dict[str, Any]) -> list[str]:
    """Return the experiments whose journal a process of `run` has open for writing."""
    import psutil

    directories = []
    for process in run["processes"]:
        if process["role"] in ("driver", "worker"):
            with contextlib.suppress(psutil.Error):
                files = psutil.Process(process["pid"]).open_files()
                paths = [
                    file.path for file in files if getattr(file, "mode", "a") != "r"
                ]  # Only Linux gives the mode.
                directories += [
                    os.path.dirname(path) for path in paths if os.path.basename(path) == JOURNAL_FILE
                ]
    return sorted(set(directories))


def _describe_run(run: dict[str, Any]) -> str:
    lines = [format_run_header(run), frames.format_resource_usage(**run["resources"])]
    lines += [f"Experiment: {directory}" for directory in run["experiments"]]
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for kind in ("task", "actor"):
        for entry in run[f"{kind}s"]:
            groups[kind, entry["state"], entry["why"], entry["created_at"]].append(entry["name"])
    rows = [
        [len(names), kind, names[0] + (", ..." if len(set(names)) > 1 else ""), state, why]
        for (kind, state, why, _), names in sorted(groups.items(), key=lambda item: item[0][1] != "running")
    ]
    if rows:
        lines += [
            "",
            output.format_rows(["count", "kind", "name", "state", "why"], rows[:_MAX_GROUP_ROWS], 400),
        ]
    if len(rows) > _MAX_GROUP_ROWS:
        lines.append(f"and {len(rows) - _MAX_GROUP_ROWS} more rows; --json has them all")
    return "\n".join(lines if rows else [*lines, "It has no unfinished task or actor."])
