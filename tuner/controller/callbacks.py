"""Calls the user's Callback hooks for the records of a fit, and stores the callbacks' state."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import runtime
from tuner.core import records as r
from tuner.core.callback import Callback
from tuner.core.metrics import Metrics, to_plain_report
from tuner.core.snapshots import (
    TrialAttributes,
    TrialMirror,
    copy_attributes,
    copy_containers,
    has_same_items,
)
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial, TrialCheckpoint
from tuner.storage.files import make_directory, open_inside, replace_file
from tuner.storage.pickles import RebindingUnpickler, dump_pickle, get_writer_version
from tuner.storage.trial_log import update_logged_reports

STATE_FILE = "callbacks.pkl"
_MAX_SAVE_TIME_FRACTION = 0.05


class CallbackRunner:
    """The event loop enqueues records, and the thread that called `fit()` runs the hooks for them.

    Hooks may lag behind the fit, so they receive mirrored trials, as they were when the records were made.
    """

    def __init__(self, callbacks: Sequence[Callback], state: ExperimentState) -> None:
        self._callbacks = callbacks
        self._state = state
        self._mirror = TrialMirror()
        self._jobs: deque[Callable[[], None]] = deque()
        self._iteration = 0
        self._started_ids: set[str] = set()
        self._checkpoint_requests: dict[str, bool] = {}  # For each trial's last report.
        # What hooks have set in reports and the trials' own files lack: by trial id and sequence number.
        self._unlogged_metrics: dict[str, dict[int, Metrics]] = {}
        self._next_save_time = 0.0
        self._has_state = any(type(callback).get_state is not Callback.get_state for callback in callbacks)
        self.added_records: deque[r.MetricsAdded] = deque()  # For the event loop to take.

    @property
    def has_pending_jobs(self) -> bool:
        """Whether `run_pending_jobs` has anything to do."""
        return bool(self._jobs)

    def set_up(self, stop: object) -> None:
        """Restore the callbacks' stored state, and call their `setup`."""
        state = self._state
        for trial in state.trials:
            self._mirror.update_trial(copy_attributes(trial))
        self._restore_states()
        for callback in self._callbacks:
            callback.setup(
                stop=stop,
                num_samples=state.fit.num_samples,
                total_num_samples=state.fit.total,
                experiment_path=state.path,
            )

    def enqueue_records(self, records: Sequence[r.Record]) -> None:
        """On the event loop: enqueue the hooks for the records of one event."""
        trials: dict[Trial, None] = {}
        hook_calls: list[tuple[r.TrialRecord, Metrics | None, TrialCheckpoint | None]] = []
        for record in records:
            if isinstance(record, r.TrialRecord):
                trial = self._state.trials_by_id[record.trial]
                trials[trial] = None
                info = record.checkpoint if isinstance(record, r.Reported | r.Saved) else None
                checkpoint = trial.checkpoints.get(info.directory) if info else None
                hook_calls.append((record, self._get_new_result(trial, record), checkpoint))
        self._jobs.append(partial(self._run_step, list(map(copy_attributes, trials)), hook_calls))

    def enqueue_function(self, function: Callable[[], None]) -> None:
        """On the event loop: run `function` after the hooks that are already enqueued."""
        self._jobs.append(function)

    def run_pending_jobs(self) -> None:
        """Run the enqueued hooks and functions, including those that are enqueued meanwhile."""
        while self._jobs:
            self._jobs.popleft()()
            if self._has_state and time.monotonic() >= self._next_save_time:
                self._save_states()

    def has_requested_checkpoint(self, trial_id: str) -> bool:
        """Return whether a callback set "should_checkpoint" in the trial's last report."""
        return self._checkpoint_requests.pop(trial_id, False)

    def close(self) -> None:
        """Call `on_experiment_end`, and store the callbacks' state. The event loop must have ended."""
        for trial in self._state.trials:
            self._log_added_metrics(self._mirror.update_trial(copy_attributes(trial)))
        for callback in self._callbacks:
            callback.on_experiment_end(trials=self._mirror.trials)
        if self._has_state:
            self._save_states()

    def _get_new_result(self, trial: Trial, record: r.TrialRecord) -> Metrics | None:
        """Return the result for `on_trial_result`, or None unless `record` reports a new step."""
        if not isinstance(record, r.Reported) or record.position <= trial.steps_before_task:
            return None
        result = trial.build_result(record.metrics)
        if record.sequence_number != trial.num_reports:
            return result
        if trial.command_reason == "stop_condition":
            result["done"] = True
        return None if trial.is_repeating else result

    def _run_step(
        self,
        changed_trials: list[TrialAttributes],
        hook_calls: list[tuple[r.TrialRecord, Metrics | None, TrialCheckpoint | None]],
    ) -> None:
        for attributes in changed_trials:
            self._mirror.update_trial(attributes)
        self._call_hook("on_step_begin")
        for record, result, checkpoint in hook_calls:
            trial = self._mirror.trials_by_id[record.trial]
            match record:
                case r.Started():
                    self._start_trial(trial)
                    if trial.checkpoint:
                        self._call_hook("on_trial_restore", trial=trial)
                case r.Reported() if result is not None:
                    self._report_result(trial, record, result)
                case r.Ended(status="TERMINATED"):
                    self._log_added_metrics(trial)
                    self._call_hook("on_trial_complete", trial=trial)
                case r.Ended(status="ERROR"):
                    self._log_added_metrics(trial)
                    self._call_hook("on_trial_error", trial=trial)
                case r.Ended(failure=r.Failure()):
                    self._call_hook("on_trial_recover", trial=trial)
            if checkpoint:
                self._call_hook("on_trial_save", trial=trial)
                self._call_hook("on_checkpoint", trial=trial, checkpoint=checkpoint)
        self._call_hook("on_step_end")
        self._iteration += 1

    def _start_trial(self, trial: Trial) -> None:
        make_directory(trial.path)  # Loggers open files in it, possibly before the trial has created it.
        self._started_ids.add(trial.trial_id)
        self._call_hook("on_trial_start", trial=trial)

    def _report_result(self, trial: Trial, record: r.Reported, original_result: Metrics) -> None:
        if trial.trial_id not in self._started_ids:  # A resume delivers reports that a killed fit never read.
            self._start_trial(trial)
        result = trial.last_result = copy_containers(original_result)
        self._call_hook("on_trial_result", trial=trial, result=result)
        self._checkpoint_requests[trial.trial_id] = bool(result.get("should_checkpoint"))
        changed_metrics = {
            key: value
            for key, value in result.items()
            if key not in ("config", "done") and not has_same_items(value, original_result.get(key, ...))
        }
        if changed_metrics:
            metrics = to_plain_report(changed_metrics)
            self.added_records.append(r.MetricsAdded(time.time(), trial.trial_id, record.position, metrics))
            self._unlogged_metrics.setdefault(trial.trial_id, {})[record.sequence_number] = metrics

    def _log_added_metrics(self, trial: Trial) -> None:
        """Add the hooks' values to the files of a trial that has no task, since its task is their writer."""
        added_metrics = self._unlogged_metrics.pop(trial.trial_id, None)
        if not added_metrics or trial.status == Trial.RUNNING:
            return

        def get_updates(report: r.Reported) -> Metrics:
            if report.sequence_number in added_metrics or not 1 <= report.position <= len(trial.history):
                return added_metrics.get(report.sequence_number, {})
            # A fit that was killed may have recorded values, and not logged them.
            recorded = trial.history.get_report(report.position)
            return {key: value for key, value in recorded.items() if key not in report.metrics}

        # The journal has the values too, and its writer handles a full disk.
        with contextlib.suppress(OSError):
            update_logged_reports(trial.path, get_updates)

    def _call_hook(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(iteration=self._iteration, trials=self._mirror.trials, **arguments)

    def _save_states(self) -> None:
        start_time = time.monotonic()
        states = [(type(callback).__qualname__, callback.get_state()) for callback in self._callbacks]
        path = f"{self._state.path}/{STATE_FILE}"
        replace_file(path, dump_pickle([(name, state) for name, state in states if state is not None]))
        runtime.files.push(path)
        self._next_save_time = start_time + (time.monotonic() - start_time) / _MAX_SAVE_TIME_FRACTION

    def _restore_states(self) -> None:
        path = f"{self._state.path}/{STATE_FILE}"
        if not self._has_state or not os.path.exists(path):
            return
        with open_inside(self._state.path, path) as file:
            data = file.read()
        states: list[tuple[str, Any]] = RebindingUnpickler(data, get_writer_version(data) or "").load()
        # By class name and then in order, so that adding or removing a callback affects no other.
        for callback in self._callbacks:
            names = [name for name, _ in states]
            if (name := type(callback).__qualname__) in names:
                callback.set_state(states.pop(names.index(name))[1])
