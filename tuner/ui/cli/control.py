"""`nestune stop` and `nestune priority`."""

import time

from tuner.errors import TuneError
from tuner.storage.requests import Request, send_request, wait_for_reply
from tuner.ui.cli.experiments import ExperimentMonitor, find_experiments, open_experiment
from tuner.ui.cli.output import print_text
from tuner.ui.progress.summary import format_headline

REPLY_TIMEOUT_S = 15.0
_MAX_PRIORITY = 10**9


def set_priority(experiment: str, priority: int) -> None:
    """Set the priority of each running experiment at or below `experiment`."""
    if abs(priority) > _MAX_PRIORITY:
        raise TuneError(f"priority must be between -{_MAX_PRIORITY} and {_MAX_PRIORITY}, got {priority}.")
    monitors = _open_running_experiments(experiment)
    _deliver_request(monitors, Request("priority", priority=priority))
    for monitor in monitors:
        print_text(
            f"{monitor.directory} " + (f"has priority {priority}." if monitor.is_running else "has ended.")
        )


def stop_experiment(experiment: str, trial_name: str | None, stop_all: bool) -> None:
    """Stop one trial, one experiment or, with `stop_all`, every experiment below a directory."""
    if trial_name is not None:
        _stop_trial(open_experiment(experiment), trial_name)
        return
    monitors = _open_running_experiments(experiment)
    if len(monitors) > 1 and not stop_all:
        raise TuneError(
            f"{len(monitors)} experiments are running below {experiment}. "
            f"Name one, such as {monitors[0].directory}, or add --all."
        )
    deadline = time.monotonic() + REPLY_TIMEOUT_S
    _deliver_request(monitors, Request("stop"))
    for monitor in monitors:
        while monitor.is_running and time.monotonic() < deadline:
            time.sleep(0.05)
            monitor.read_new_records()
        outcome = "It is stopping." if monitor.is_running else format_headline(monitor.get_progress())
        print_text(f"{monitor.directory}: {outcome}")


def _stop_trial(monitor: ExperimentMonitor, trial_name: str) -> None:
    trial = monitor.find_trial(trial_name)
    if trial.is_finished():
        raise TuneError(f"Trial {trial} has already ended.")
    _deliver_request(_select_running([monitor], monitor.directory), Request("stop", trial.trial_id))
    print_text(f"Stopped trial {trial}. Its reports and checkpoints are kept.")


def _open_running_experiments(name: str) -> list[ExperimentMonitor]:
    return _select_running(list(map(ExperimentMonitor, find_experiments(name))), name)


def _select_running(monitors: list[ExperimentMonitor], name: str) -> list[ExperimentMonitor]:
    if running_monitors := [monitor for monitor in monitors if monitor.is_running]:
        return running_monitors
    if len(monitors) > 1:
        raise TuneError(f"None of the {len(monitors)} experiments below {name} is running.")
    raise TuneError(f"{monitors[0].directory} is not running. {format_headline(monitors[0].get_progress())}")


def _deliver_request(monitors: list[ExperimentMonitor], request: Request) -> None:
    reply_paths = [send_request(monitor.directory, request) for monitor in monitors]
    deadline = time.monotonic() + REPLY_TIMEOUT_S
    for monitor, reply_path in zip(monitors, reply_paths, strict=True):
        has_replied = wait_for_reply(reply_path, deadline) is not None
        monitor.read_new_records()
        if not has_replied and monitor.is_running:
            fit = monitor.state.fit
            raise TuneError(
                f"Process {fit.pid} on {fit.host} has not replied in {REPLY_TIMEOUT_S:g} s. It may be suspended. "
                "The request stays queued, and is executed when the process continues."
            )
