"""`nestune logs` and `nestune why`."""

import codecs
import contextlib
import re
import sys
import time
from typing import TextIO

import runtime
from tuner.core.trial import Trial
from tuner.errors import TuneError
from tuner.storage.files import open_inside
from tuner.storage.requests import Request, send_request, wait_for_reply
from tuner.ui import text
from tuner.ui.cli import output
from tuner.ui.cli.experiments import ExperimentMonitor, open_experiment
from tuner.ui.progress import summary
from tuner.ui.trial_status import get_varied_parameters

_POLL_INTERVAL_S = 0.2
REPLY_TIMEOUT_S = 3.0
_SAFE_CONTROL_CODE = re.compile(r"(\x1b\[[0-9;]*m|[\r\x08])")  # Colours and progress bars.

_STOP_REASON_TEXTS = {
    "completed": "It ran to its end",
    "max_t": "It reached max_t, the length of a full training",
    "stop_condition": "It met the stop= condition",
    "trial_timeout": "It reached trial_timeout_s",
    "time_budget": "The experiment's time budget was spent",
    "stop_all": "The stopper ended the experiment",
    "requested": "It was stopped on request",
    "abandoned": "It was unfinished when the experiment was restored with resume_unfinished=False",
    "interrupted": "Its fit was interrupted",
    "sigterm": "Its fit got SIGTERM, as when a batch job's time is up",
    "fail_fast": "Another trial failed, and fail_fast ended the fit",
    "aborted": "Its fit ended with an error",
    "killed": "Its driver died",
    "error": "It failed",
    "scheduler": "It was stopped by the scheduler",
    "stopper": "It was stopped by the stopper",
}


class _LogFollower:
    """Copies what is appended to a file, byte for byte, except that control codes are escaped for a terminal."""

    def __init__(self, experiment: str, path: str, target: TextIO) -> None:
        self._experiment, self._path, self._target = experiment, path, target
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.offset = 0

    def copy_new_bytes(self) -> None:
        with contextlib.suppress(FileNotFoundError), open_inside(self._experiment, self._path) as file:
            file.seek(self.offset)
            while data := file.read(1 << 20):
                self.offset += len(data)
                if self._target.isatty():
                    parts = _SAFE_CONTROL_CODE.split(self._decode(data))
                    parts[::2] = map(text.escape_controls, parts[::2])
                    self._target.write(text.escape_unencodable("".join(parts), self._target))
                else:
                    self._target.buffer.write(data)
                self._target.flush()


def show_logs(experiment: str, trial_name: str, follow: bool) -> None:
    """Print a trial's stdout and stderr; with `follow`, until it ends."""
    monitor = open_experiment(experiment)
    trial = monitor.find_trial(trial_name)
    names = dict.fromkeys(monitor.state.fit.output_files)
    paths = [f"{trial.path}/{name}" for name in names]
    followers = [
        _LogFollower(monitor.directory, *pair) for pair in zip(paths, (sys.stdout, sys.stderr), strict=False)
    ]
    while True:
        is_last = not follow or not monitor.is_running or trial.is_finished()
        for follower in followers:
            follower.copy_new_bytes()
        if is_last:
            break
        time.sleep(_POLL_INTERVAL_S)
        monitor.read_new_records()
    if not any(follower.offset for follower in followers):
        text.print_message(f"Trial {trial} has printed nothing.", sys.stderr)


def explain_trial(experiment: str, trial_name: str, as_json: bool) -> None:
    """Print what a trial waits for, or how it ended."""
    monitor = open_experiment(experiment)
    trial = monitor.find_trial(trial_name)
    explanation = _describe_state(monitor, trial)
    failure = monitor.journal.last_failures.get(trial.trial_id) if trial.num_failures else None
    if as_json:
        output.print_json(
            {
                "trial_id": trial.trial_id,
                "status": trial.status,
                "stop_reason": trial.stop_reason,
                "why": explanation,
                "config": trial.config,
                "metrics": trial.own_metrics,
                "reports": trial.position,
                "peak_memory": trial.peak_memory,
                "peak_gpu_memory": trial.peak_gpu_memory,
                "failures": trial.num_failures,
                "error": failure and failure.summary,
                "traceback": failure and failure.traceback,
                "path": trial.path,
            }
        )
        return
    lines = [f"Trial {trial} is {trial.status}. {explanation}"]
    if trial.config:
        lines.append(f"Config: {text.format_assignments(get_varied_parameters(trial) or trial.config, 200)}")
    if trial.position:
        lines.append(f"Report {trial.position}: {text.format_assignments(trial.own_metrics)}")
    if trial.peak_memory:
        lines.append(f"Peak memory: {runtime.format_size(trial.peak_memory)}")
    if trial.peak_gpu_memory:
        lines.append(f"Peak GPU memory: {runtime.format_size(trial.peak_gpu_memory)}")
    lines.append(f"Directory: {trial.path}")
    if failure:
        failure_header = (
            "" if trial.failure and trial.num_failures == 1 else f"Failure {trial.num_failures}, its last:\n"
        )
        lines += ["", failure_header + (failure.traceback or failure.summary)]
    output.print_text("\n".join(lines))


def _describe_state(monitor: ExperimentMonitor, trial: Trial) -> str:
    if trial.is_finished() or trial.status == Trial.INTERRUPTED:
        reason = trial.stop_reason or "completed"
        outcome = _STOP_REASON_TEXTS.get(reason) or f"It was stopped: {reason}"
        resume = " Resuming the experiment runs it again." if trial.status == Trial.INTERRUPTED else ""
        return f"{outcome}{f' with {trial.failure.summary}' if trial.failure else '.'}{resume}"
    if not monitor.is_running:
        outcome = summary.END_REASON_LABELS.get(monitor.state.end_reason or "", "Ended").lower()
        return f"It waits for the experiment to be resumed, whose fit is over: {outcome}."
    idle_time = text.format_duration(max(time.time() - monitor.journal.last_record_times[trial.trial_id], 0))
    if trial.status == Trial.PAUSED:
        return f"The trial scheduler paused it {idle_time} ago, and hasn't chosen it again. It holds no resources."
    reply = None
    with contextlib.suppress(TuneError, OSError):  # Another user's experiment is read-only.
        reply = wait_for_reply(
            send_request(monitor.directory, Request("why", trial.trial_id)),
            time.monotonic() + REPLY_TIMEOUT_S,
        )
    if reply is None and trial.status == Trial.PENDING:
        reply = "It waits for resources or for its turn; the fit didn't say which."
    pending_command = f"It will {trial.command} at its next report." if trial.command else ""
    return " ".join(filter(None, [reply, pending_command, f"Its last event was {idle_time} ago."]))
