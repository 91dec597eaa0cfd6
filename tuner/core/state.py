"""The state that an experiment's records describe: the same for a running fit, a restore and a reader."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from tuner.core import records as r
from tuner.core.metrics import Metrics
from tuner.core.trial import HasPath, PendingClone, Trial, TrialCheckpoint

LIVE_STATUSES = (Trial.PENDING, Trial.RUNNING, Trial.PAUSED)
STATUSES = (*LIVE_STATUSES, Trial.TERMINATED, Trial.ERROR, Trial.INTERRUPTED)


class TrialIndex:
    """Trials in the order of creation, by id and by status."""

    def __init__(self) -> None:
        self.trials: list[Trial] = []
        self.trials_by_id: dict[str, Trial] = {}
        # OrderedDict, because finding the first key of a dict slows down as keys are removed.
        self.trials_by_status: dict[str, OrderedDict[str, Trial]] = {
            status: OrderedDict() for status in STATUSES
        }

    def insert_trial(self, trial: Trial) -> None:
        """Append a new trial."""
        self.trials.append(trial)
        self.trials_by_id[trial.trial_id] = self.trials_by_status[trial.status][trial.trial_id] = trial

    def set_status(self, trial: Trial, status: str) -> None:
        """Change a trial's status, and move it to the end of the trials that have `status`."""
        del self.trials_by_status[trial.status][trial.trial_id]
        self.trials_by_status[status][trial.trial_id] = trial
        trial.status = status

    def get_live_trials(self) -> list[Trial]:
        """Return the pending, running and paused trials."""
        return [trial for status in LIVE_STATUSES for trial in self.trials_by_status[status].values()]


class ExperimentState(TrialIndex, HasPath):
    """An experiment's trials and its latest fit. It changes only by applying records."""

    def __init__(self, path: str, created: r.Created, checkpoint_type: type[TrialCheckpoint]) -> None:
        super().__init__()
        self._checkpoint_type = checkpoint_type
        self.path = path
        self.created = created
        self.fit = r.FitStarted(created.time)  # The latest one.
        self.end_reason: str | None = None
        self.search_ended = False
        self.reevaluation_directory: str | None = None

    def create_trial(self, trial_id: str, config: dict[str, Any]) -> Trial:
        """Return the next trial, which becomes part of the state in `add_trial`."""
        return Trial(trial_id, config, self.created.trainable, len(self.trials))

    def add_trial(self, record: r.Added, trial: Trial) -> None:
        """Apply `record` to a trial from `create_trial`."""
        trial.name = record.name
        trial.path = f"{self.path}/{record.directory}"
        trial.experiment_tag = record.tag
        trial.varied_keys = tuple(record.varied)
        trial.group = record.group
        if record.labels:
            trial.labels = record.labels
        self.insert_trial(trial)

    def clone_trial(self, record: r.Cloned | r.Reconfigured, config: dict[str, Any]) -> None:
        """Apply `record`, with `config` in place of its JSON form."""
        trial = self.trials_by_id[record.trial]
        if isinstance(record, r.Cloned):
            checkpoint = self.trials_by_id[record.source].checkpoints[record.directory]
            self._cancel_clone(trial)
            checkpoint.reference_count += 1
            trial.pending_clone = PendingClone(checkpoint, config, record.labels)
        else:
            source = trial.pending_clone.checkpoint if trial.pending_clone else None
            trial.pending_clone = PendingClone(source, config, record.labels)
        if trial.status != Trial.RUNNING and trial.command is None:
            self._apply_clone(trial)

    def apply_record(self, record: r.Record) -> None:
        """Apply a record. Configs stay as stored; `add_trial` and `clone_trial` take decoded ones."""
        if handler := _RECORD_HANDLERS.get(type(record)):
            handler(self, record)

    def _apply_addition(self, record: r.Added) -> None:
        self.add_trial(record, self.create_trial(record.trial, record.config))

    def _apply_search_end(self, record: r.SearchEnded) -> None:
        self.search_ended = True

    def _apply_priority(self, record: r.Prioritized) -> None:
        self.fit.priority = record.priority

    def _apply_fit_end(self, record: r.FitEnded) -> None:
        self.end_reason = record.reason

    def _apply_reevaluation(self, record: r.Reevaluated) -> None:
        self.reevaluation_directory = record.directory

    def _apply_fit_start(self, record: r.FitStarted) -> None:
        for is_excluded, trial_ids in ((False, self.fit.excluded), (True, record.excluded)):
            for trial in filter(None, map(self.trials_by_id.get, trial_ids)):
                trial.is_excluded = is_excluded or trial.is_removed
        self.fit, self.end_reason, self.search_ended = record, None, False

    def _apply_start(self, record: r.Started) -> None:
        trial = self.trials_by_id[record.trial]
        trial.num_starts += 1
        trial.steps_before_task = len(trial.history)
        trial.code_version = self.fit.code_version
        if record.gpu_concurrency:
            trial.gpu_concurrency = record.gpu_concurrency
        self.set_status(trial, Trial.RUNNING)

    def _apply_command(self, record: r.CommandIssued) -> None:
        trial = self.trials_by_id[record.trial]
        trial.command, trial.command_reason = record.command, record.reason

    def _apply_save(self, record: r.Saved) -> None:
        self._add_checkpoint(self.trials_by_id[record.trial], record.checkpoint)

    def _apply_deletion(self, record: r.Deleted) -> None:
        trial = self.trials_by_id[record.trial]
        if trial.checkpoints.pop(record.directory, None) is trial.checkpoint:
            self._set_checkpoint(trial, None)

    def _apply_stored_clone(self, record: r.Cloned | r.Reconfigured) -> None:
        self.clone_trial(record, record.config)

    def _apply_added_metrics(self, record: r.MetricsAdded) -> None:
        self._update_report(self.trials_by_id[record.trial], record.position, record.metrics)

    def _apply_removal(self, record: r.Removed) -> None:
        trial = self.trials_by_id[record.trial]
        trial.is_removed = trial.is_excluded = True
        trial.checkpoints = {}
        self._set_checkpoint(trial, None)

    def _apply_report(self, record: r.Reported) -> None:
        trial = self.trials_by_id[record.trial]
        step_count = len(trial.history)
        trial.num_reports = record.sequence_number
        trial.is_repeating = record.position <= step_count
        trial.can_pause = record.can_pause
        trial.position = min(max(record.position, 1), step_count + 1)
        trial.history.set_report(trial.position, record.metrics)
        # Built from the history's row, so that it shares the interned keys.
        trial.last_result = trial.build_result(trial.history.get_report(trial.position))
        if record.checkpoint:
            self._add_checkpoint(trial, record.checkpoint)

    def _update_report(self, trial: Trial, position: int, metrics: Metrics) -> None:
        if 1 <= position <= len(trial.history):
            trial.history.set_report(position, trial.history.get_report(position) | metrics)
            result = trial.build_result(metrics)
            del result["config"]
            self._update_result(trial, position, result)

    def _update_result(self, trial: Trial, position: int, metrics: Metrics) -> None:
        """Replace the results at `position`. They are never mutated, since other threads may hold them."""
        old_result = trial.last_result
        if position == trial.position:
            trial.last_result = old_result | metrics
        for checkpoint in reversed(trial.checkpoints.values()):
            if checkpoint.position < position:
                break
            if checkpoint.position == position:
                is_shared = checkpoint.metrics is old_result
                checkpoint.metrics = trial.last_result if is_shared else checkpoint.metrics | metrics

    def _add_checkpoint(self, trial: Trial, info: r.CheckpointInfo) -> None:
        checkpoint = trial.checkpoints[info.directory] = self._checkpoint_type(
            f"{trial.path}/{info.directory}",
            trial.trial_id,
            trial.position,
            trial.last_result,
            info.iteration,
            info.elapsed_s,
        )
        trial.num_checkpoints += 1
        self._set_checkpoint(trial, checkpoint)

    def _apply_end(self, record: r.Ended) -> None:
        trial = self.trials_by_id[record.trial]
        self.set_status(trial, record.status)
        is_finished = trial.is_finished()
        if not is_finished and trial.command == r.Command.STOP:
            trial.unfinished_stop = (trial.position, trial.command_reason)
        elif trial.unfinished_stop and record.status == Trial.TERMINATED:
            trial.unfinished_stop = None
        trial.command = trial.command_reason = None
        trial.stop_reason = record.reason
        trial.reports_before_task = trial.num_reports
        if record.peak_memory is not None:
            trial.peak_memory = max(record.peak_memory, trial.peak_memory or 0)
        if record.peak_gpu_memory is not None:
            trial.peak_gpu_memory = max(record.peak_gpu_memory, trial.peak_gpu_memory or 0)
        if record.failure:
            trial.num_failures += 1
            trial.failure = record.failure if record.status == Trial.ERROR else None
        if record.status == Trial.TERMINATED and trial.last_result:
            if trial.last_result.get("done") is not True:
                self._update_report(trial, trial.position, {"done": True})
            if record.reason == "completed":
                # A rerun that ends earlier than the previous attempt invalidates that attempt's later steps.
                trial.history.truncate(trial.position)
        if not is_finished:
            self._apply_clone(trial)
        elif trial.pending_clone:
            self._cancel_clone(trial)

    def _apply_requeue(self, record: r.Queued) -> None:
        trial = self.trials_by_id[record.trial]
        if trial.status == Trial.TERMINATED and trial.last_result:
            self._update_report(trial, trial.position, {"done": False})
        if trial.is_finished():
            trial.num_failures = 0
            trial.failure = trial.exception = None
        if record.from_scratch:
            trial.position = 0
            trial.history.truncate(0)
            trial.last_result, trial.earlier_configs, trial.unfinished_stop = {}, (), None
            self._set_checkpoint(trial, None)
        trial.stop_reason = None
        self.set_status(trial, Trial.PENDING)

    def _apply_clone(self, trial: Trial) -> None:
        if clone := trial.pending_clone:
            trial.earlier_configs += ((trial.position, trial.config),)
            trial.config, trial.labels = clone.config, clone.labels
            if clone.checkpoint:
                trial.history.truncate(trial.position)
                self._set_checkpoint(trial, clone.checkpoint)
            self._cancel_clone(trial)

    def _cancel_clone(self, trial: Trial) -> None:
        if clone := trial.pending_clone:
            if clone.checkpoint:
                clone.checkpoint.reference_count -= 1
            trial.pending_clone = None

    def _set_checkpoint(self, trial: Trial, checkpoint: TrialCheckpoint | None) -> None:
        if trial.checkpoint:
            trial.checkpoint.reference_count -= 1
        if checkpoint:
            checkpoint.reference_count += 1
        trial.checkpoint = checkpoint
        trial.checkpoint_position = trial.position if checkpoint else 0


# Records of other types change nothing in the state.
_RECORD_HANDLERS: Mapping[type, Callable[[ExperimentState, Any], None]] = {
    r.FitStarted: ExperimentState._apply_fit_start,
    r.FitEnded: ExperimentState._apply_fit_end,
    r.SearchEnded: ExperimentState._apply_search_end,
    r.Prioritized: ExperimentState._apply_priority,
    r.Reevaluated: ExperimentState._apply_reevaluation,
    r.Added: ExperimentState._apply_addition,
    r.Started: ExperimentState._apply_start,
    r.Reported: ExperimentState._apply_report,
    r.MetricsAdded: ExperimentState._apply_added_metrics,
    r.Saved: ExperimentState._apply_save,
    r.Deleted: ExperimentState._apply_deletion,
    r.CommandIssued: ExperimentState._apply_command,
    r.Cloned: ExperimentState._apply_stored_clone,
    r.Reconfigured: ExperimentState._apply_stored_clone,
    r.Ended: ExperimentState._apply_end,
    r.Queued: ExperimentState._apply_requeue,
    r.Removed: ExperimentState._apply_removal,
}
