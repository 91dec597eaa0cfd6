"""The running trial as its own code sees it: `report`, `get_checkpoint` and `get_context`."""

import builtins
import math
import os
import threading
import time
import warnings
from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Protocol

import runtime
from runtime import files
from runtime.util import get_node_ip_address
from tuner.core.metrics import Metrics, flatten_dict, format_date, reaches_stop_limit, to_plain_report
from tuner.core.records import CheckpointInfo, Command, Reported, Saved
from tuner.core.resources import PlacementGroupFactory
from tuner.storage.checkpoint import Checkpoint, get_stored_checkpoint
from tuner.storage.checkpoint_store import CheckpointStore
from tuner.storage.trial_log import TrialLog
from tuner.worker.child_channel import Message, send_to_trial
from tuner.worker.messages import Assignment, KillRequest, TrialSetup, decode_answer, encode_message

# Back-pressure: a trial waits for an answer after this many reports or bytes.
_MAX_UNANSWERED_REPORTS = 256
_MAX_UNANSWERED_BYTES = 4 * 2**20
# Between a scheduler's milestones, a trial still asks this often whether the fit has been halted.
_MAX_UNANSWERED_S = 0.02
# A `finally` block may report once or twice more. A trainable that continues has caught the SystemExit.
_MAX_IGNORED_EXITS = 3
_PUSH_INTERVAL_S = 5.0  # For a trial that writes to a replica of its directory.
# A SystemExit in another thread or process may never reach the trainable's own thread.
_EXIT_TIMEOUT_S = 10.0


class Channel(Protocol):
    """The connection from a trial to its fit."""

    def send(self, value: Any, /) -> None:
        """Send a message."""

    def ask(self, value: Any, /) -> Any:
        """Send a message, and return the answer."""


class TrialExit(SystemExit):
    """Raised by `report` to end the trainable."""


class Session:
    """The state of the trial that runs in this process."""

    def __init__(self, setup: TrialSetup, assignment: Assignment, channel: Channel, is_class: bool) -> None:
        self.setup = setup
        self.assignment = assignment
        self.is_class = is_class
        self.pid = os.getpid()
        self.position = assignment.position
        self.iteration = assignment.iteration
        self.command: Command | None = None
        self.has_commanded_child = False  # Whether a child process has received `command`.
        self.unsent_report: Reported | None = None
        self.save_function: Callable[[str], object] | None = None  # Of a class trainable.
        self.log = TrialLog(assignment.directory, assignment.config_json, assignment.position)

        self._channel = channel
        self._store = CheckpointStore(
            assignment.directory, assignment.num_checkpoints, setup.replaces_checkpoints
        )
        self._checkpoint_path = assignment.checkpoint
        self._has_read_checkpoint = False
        self._skipped_to_report: Metrics | None = None  # The checkpoint's report, until a later one is made.
        self._sequence_number = assignment.num_reports
        self.elapsed_s = assignment.elapsed_s
        self.report_count = 0  # In this task.
        self._seconds_since_start = 0.0
        self._unanswered_bytes = 0
        self._last_answer_time = -math.inf
        self._passed_milestone_count = 0
        self._ignored_exit_count = 0
        self._hostname = os.uname().nodename
        self._ip_address = get_node_ip_address()
        self._replicas: list[str] = []
        if files.is_away():
            directories = [assignment.directory] if setup.chdir else [os.getcwd(), assignment.directory]
            self._replicas = list(filter(files.is_copy, directories))
        self._next_push_time = time.monotonic() + _PUSH_INTERVAL_S
        self._timestamp, self._date = 0, ""
        self._lock = threading.RLock()
        self.restart_step_timer()

    @property
    def starts_over(self) -> bool:
        """Whether the trainable is at its beginning, because it has neither reported nor read a checkpoint."""
        return self.report_count == 0 and not self._has_read_checkpoint

    def restart_step_timer(self) -> None:
        """Measure `time_this_iter_s` from now."""
        self._step_start_time = time.monotonic()

    def get_checkpoint(self) -> Checkpoint | None:
        """Return the trial's latest checkpoint. The first call continues the trial's counters from it."""
        assignment = self.assignment
        if self._checkpoint_path == assignment.checkpoint:
            if self.position < assignment.position:
                # The trainable reported first, such as an initial evaluation, and so appeared to start over.
                with self._lock:
                    self.position, self.iteration = assignment.position, assignment.iteration
                    self.elapsed_s = assignment.elapsed_s
                    self._skipped_to_report = self.log.skip_to_checkpoint()
            # Not at the start: earlier draws, such as a validation split, must repeat those of the first task.
            if assignment.resume_seed is not None and not self._has_read_checkpoint:
                runtime.seed_generators(assignment.resume_seed)
        self._has_read_checkpoint = True
        return get_stored_checkpoint(self._checkpoint_path) if self._checkpoint_path else None

    def report(
        self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None, is_last: bool = False
    ) -> None:
        """Record a report, and raise SystemExit if the trial must exit. `is_last` marks a return value."""
        with self._lock:
            if self.command:
                self._ignored_exit_count += 1
                if self._ignored_exit_count == _MAX_IGNORED_EXITS:
                    self._request_kill()
            else:
                self._record_report(metrics, checkpoint, is_last)
            if self.command and not is_last:
                self._raise_exit()

    def report_for_child(self, metrics: Metrics, checkpoint: Checkpoint | None) -> bool:
        """Record a child process's report, and return whether the child must exit."""
        with self._lock:
            if not self.command:
                self._record_report(metrics, checkpoint, is_last=False)
            if self.command and not self.has_commanded_child:
                self.has_commanded_child = True
                self._start_exit_timer()
            return self.command is not None

    def save_final_checkpoint(self, save: Callable[[str], object]) -> None:
        """If the last report stopped the trial, give it a checkpoint of what `save(directory)` writes."""
        with self._lock:
            if self.command is Command.STOP:
                self._send_checkpoint(self._store.save(save))

    def finish(self) -> None:
        """Mark the last report as done, since the trial will not run again."""
        with self._lock:
            if metrics := self._skipped_to_report:
                # The checkpoint left nothing to do, so its report is the result, not the initial evaluation.
                trial_id = self.assignment.trial_id
                self._channel.send(Reported(0.0, trial_id, self._sequence_number + 1, self.position, metrics))
            self.log.mark_done()

    def push_replicas(self) -> None:
        """Copy new files to the driver's machine, which must have them before the fit records them."""
        if not self._replicas:
            return
        start_time = time.monotonic()
        for directory in self._replicas:
            files.push(directory)
        self._next_push_time = start_time + max(_PUSH_INTERVAL_S, 20 * (time.monotonic() - start_time))

    def describe_context(self) -> dict[str, Any]:
        """Return the values of `TuneContext`, as JSON data."""
        assignment, setup = self.assignment, self.setup
        return {
            "experiment_name": setup.experiment_name,
            "launch_dir": setup.launch_dir,
            "metric": setup.metric,
            "trial_id": assignment.trial_id,
            "trial_name": assignment.name,
            "trial_dir": assignment.directory,
            "bundles": assignment.bundles,
            "seed": assignment.seed,
        }

    def _record_report(
        self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None, is_last: bool
    ) -> None:
        result = self._build_result(metrics, is_last)
        is_done = result["done"]
        info = self._store_checkpoint(result, checkpoint)
        if info or is_done:
            self.push_replicas()  # Before the log has the row, since the fit trusts every row that it reads.
        self._unanswered_bytes += self.log.append(result, self._sequence_number + 1, self.position + 1, info)
        self._sequence_number += 1
        self.position += 1
        self._skipped_to_report = None
        if self._replicas and (info or is_done or time.monotonic() > self._next_push_time):
            self.push_replicas()
        record = Reported(0.0, self.assignment.trial_id, self._sequence_number, self.position, result, info)
        if self.setup.awaits_decisions:
            # A function that never calls `get_checkpoint` would restart although it saves.
            record.can_pause = bool(self.save_function or (info and self._has_read_checkpoint))
        if is_last and not files.is_away():
            # It is sent with the task's result, which saves a message. After a crash, the log has it.
            self.unsent_report = record
        elif self.setup.awaits_callbacks or (not is_done and self._must_await_answer(result)):
            self._await_answer(record)
        else:
            self._channel.send(encode_message(record))
        if is_done:
            self.command = Command.STOP
        self.restart_step_timer()

    def _must_await_answer(self, result: Metrics) -> bool:
        return (
            (self.setup.awaits_decisions and self._may_be_decided(result))
            or self.report_count % _MAX_UNANSWERED_REPORTS == 0
            or self._unanswered_bytes > _MAX_UNANSWERED_BYTES
        )

    def _may_be_decided(self, result: Metrics) -> bool:
        """Return whether the answer to `result` may be a command, and note the milestones that it passes."""
        milestones = self.setup.milestones
        # A scheduler does not see the steps that a retry repeats, so it may pass a milestone later.
        if milestones is None or self.assignment.ran_before or result.get("should_checkpoint"):
            return True
        flat_result = flatten_dict(result)
        progress = flat_result.get(milestones.time_attr)
        if not (isinstance(progress, (int, float)) and progress < milestones.max_time):
            return True
        if (reached_count := bisect_right(milestones.times, progress)) > self._passed_milestone_count:
            if isinstance(flat_result.get(milestones.metric), (int, float)):
                self._passed_milestone_count = reached_count
            return True
        return time.monotonic() - self._last_answer_time > _MAX_UNANSWERED_S

    def _await_answer(self, record: Reported) -> None:
        answer = decode_answer(self._channel.ask(encode_message(record)))
        self._unanswered_bytes, self._last_answer_time = 0, time.monotonic()
        self.command = answer.command
        if answer.save_checkpoint and self.save_function and not record.checkpoint:
            self._send_checkpoint(self._store.save(self.save_function))

    def _send_checkpoint(self, name: str) -> None:
        info = self._adopt_checkpoint(name)
        self.push_replicas()
        self._channel.send(Saved(0.0, self.assignment.trial_id, info))

    def _raise_exit(self) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            raise TrialExit(0)
        self._start_exit_timer()
        raise SystemExit(0)  # For a subclass, `threading` would print a traceback.

    def _start_exit_timer(self) -> None:
        timer = threading.Timer(_EXIT_TIMEOUT_S, self._request_kill)
        timer.daemon = True
        timer.start()

    def _request_kill(self) -> None:
        if current_session is self:
            self._channel.send(KillRequest())

    def _build_result(self, metrics: Mapping[str, Any], is_last: bool) -> Metrics:
        """Return the user's metrics, plus the automatic ones whose names they do not use."""
        result = to_plain_report(metrics)
        if self._replicas:
            result = _to_driver_paths(result)
        if self.starts_over:
            self.position, self.iteration, self.elapsed_s = 0, 0, 0.0
        step_s = time.monotonic() - self._step_start_time
        self.iteration += 1
        self.elapsed_s += step_s
        self.report_count += 1
        self._seconds_since_start += step_s
        if (timestamp := int(time.time())) != self._timestamp:
            self._timestamp, self._date = timestamp, format_date(timestamp)
        automatic: Metrics = {} if self.is_class else {"timestamp": timestamp, "checkpoint_dir_name": None}
        automatic.update(
            done=False,
            training_iteration=self.iteration,
            trial_id=self.assignment.trial_id,
            date=self._date,
            timestamp=timestamp,
            time_this_iter_s=step_s,
            time_total_s=self.elapsed_s,
            pid=self.pid,
            hostname=self._hostname,
            node_ip=self._ip_address,
            time_since_restore=self._seconds_since_start,
            iterations_since_restore=self.report_count,
        )
        result = {**result, **automatic, **result}
        limits = self.setup.stop_limits
        result["done"] = bool(
            is_last or result["done"] or (limits and reaches_stop_limit(limits, flatten_dict(result)))
        )
        return result

    def _store_checkpoint(self, result: Metrics, checkpoint: Checkpoint | None) -> CheckpointInfo | None:
        setup = self.setup
        if checkpoint is not None:
            name = self._store.copy(checkpoint)
            result["checkpoint_dir_name"] = result["checkpoint_dir_name"] or name
            result.setdefault("should_checkpoint", True)
        elif self.save_function and (
            result.get("should_checkpoint")
            or (result["done"] and setup.checkpoint_at_end)
            or (setup.checkpoint_frequency and self.iteration % setup.checkpoint_frequency == 0)
        ):
            name = self._store.save(self.save_function)
        else:
            return None
        return self._adopt_checkpoint(name)

    def _adopt_checkpoint(self, name: str) -> CheckpointInfo:
        self._checkpoint_path = f"{self.assignment.directory}/{name}"
        return CheckpointInfo(name, self.iteration, self.elapsed_s)


def _to_driver_paths(value: Any) -> Any:
    """Replace paths in a replica, which is deleted when the trial ends, with the driver's paths."""
    if isinstance(value, dict):
        return {key: _to_driver_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_driver_paths(item) for item in value]
    return files.home(value) if isinstance(value, str) and value.startswith("/") else value


# Global rather than thread-local, so that threads that the trainable starts can report.
current_session: Session | None = None
_discards_reports = False


def _get_own_session() -> Session | None:
    """Return `current_session`, unless this process inherited it through a fork."""
    return current_session if current_session and current_session.pid == os.getpid() else None


def _check_function_trainable(session: Session) -> None:
    if session.is_class:
        raise RuntimeError("A Trainable class reports by returning a dict from step(), not with report().")


def handle_child_request(request: Message) -> Message:
    """Execute a child process's call in the current trial. The reply is empty if there is none."""
    if (session := current_session) is None:
        return {}
    try:
        if request["method"] == "report":
            _check_function_trainable(session)
            checkpoint = Checkpoint(path) if (path := request["checkpoint"]) else None
            return {"must_exit": session.report_for_child(request["metrics"], checkpoint)}
        if request["method"] == "get_checkpoint":
            checkpoint = session.get_checkpoint()
            return {"checkpoint": checkpoint and checkpoint.path}
        return session.describe_context()
    except Exception as error:
        error_type = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
        return {"error_type": error_type.__name__, "error_message": str(error)}


def _call_parent_trial(method: str, **arguments: Any) -> Message | None:
    reply = send_to_trial({"method": method, **arguments})
    if reply and "error_type" in reply:
        raise getattr(builtins, reply["error_type"])(reply["error_message"])
    return reply


def report(
    metrics: Mapping[str, Any] | None = None, *, checkpoint: Checkpoint | None = None, **keywords: Any
) -> None:
    """Record one iteration, and a copy of `checkpoint`. Raises SystemExit if the trial must stop or pause.

    It also works in any thread or descendant process of the trial.
    """
    if keywords or not (type(metrics) is dict or isinstance(metrics, Mapping)):
        name = next(iter(keywords), "loss")
        raise TypeError(
            f'report() takes a dict, as in report({{"{name}": 0.1}}), got {keywords or metrics!r}.'
        )
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"checkpoint= takes Checkpoint.from_directory(directory), got {checkpoint!r}.")
    if session := _get_own_session():
        _check_function_trainable(session)
        session.report(metrics, checkpoint)
        return
    if _discards_reports:
        return
    reply = _call_parent_trial(
        "report", metrics=to_plain_report(metrics), checkpoint=checkpoint and checkpoint.path
    )
    if reply is None:
        warnings.warn("report() was called outside a trial, so nothing is recorded.", stacklevel=2)
    elif reply["must_exit"]:
        raise SystemExit(0)


def save_final_checkpoint(save: Callable[[str], object]) -> None:
    """After `report` has stopped this process's trial, store what `save(directory)` writes as its checkpoint."""
    if session := _get_own_session():
        session.save_final_checkpoint(save)


def discard_reports() -> None:
    """Make `report` do nothing in this child process, as in every rank of a distributed trial but the first."""
    global _discards_reports
    _discards_reports = True


def raise_if_stopped() -> None:
    """Raise SystemExit if a report of this trial, as from a child process, was answered with stop or pause."""
    if (session := _get_own_session()) and session.command:
        raise TrialExit(0)


def get_report_count() -> int:
    """Return how many reports this trial's task and its descendants have made. Outside a trial it is 0."""
    return current_session.report_count if current_session else 0


def get_checkpoint() -> Checkpoint | None:
    """Return the checkpoint to continue from, if the trial has one."""
    if session := _get_own_session():
        return session.get_checkpoint()
    reply = _call_parent_trial("get_checkpoint")
    return get_stored_checkpoint(reply["checkpoint"]) if reply and reply["checkpoint"] else None


class TuneContext:
    """Describes the running trial. Outside a trial, every getter returns None."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get_experiment_name(self) -> str | None:
        """Return the experiment's name."""
        return self._values.get("experiment_name")

    def get_launch_dir(self) -> str | None:
        """Return the directory in which `fit()` was called."""
        return self._values.get("launch_dir")

    def get_metric(self) -> str | None:
        """Return the metric that trials are ranked by."""
        return self._values.get("metric")

    def get_trial_id(self) -> str | None:
        """Return the trial's id."""
        return self._values.get("trial_id")

    def get_trial_name(self) -> str | None:
        """Return the trial's name."""
        return self._values.get("trial_name")

    def get_trial_dir(self) -> str | None:
        """Return the trial's directory."""
        return self._values.get("trial_dir")

    def get_trial_resources(self) -> PlacementGroupFactory | None:
        """Return the resources that the trial requested."""
        return PlacementGroupFactory(self._values["bundles"]) if self._values else None

    def get_trial_seed(self) -> int | None:
        """Return the seed of the trial's random generators, under `TuneConfig(seed=...)`."""
        return self._values.get("seed")


def get_context() -> TuneContext:
    """Return the context of the running trial."""
    if current_session:
        return TuneContext(current_session.describe_context())
    return TuneContext(_call_parent_trial("get_context") or {})
