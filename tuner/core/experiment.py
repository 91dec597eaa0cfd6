"""The trial lifecycle, as a state machine without side effects: events in, instructions out."""

from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

from searchers import policy as p
from searchers.policy import Notification
from tuner.core import events as e
from tuner.core import records as r
from tuner.core.configs import ConfigEncoder
from tuner.core.events import PolicyMethod, TaskOutcome
from tuner.core.metrics import reaches_stop_limit, to_score
from tuner.core.naming import TrialNamer
from tuner.core.records import Command
from tuner.core.retention import CheckpointRetention
from tuner.core.rules import FINAL_END_REASONS, ExperimentRules
from tuner.core.snapshots import ExperimentSnapshot, SnapshotBuilder
from tuner.core.state import LIVE_STATUSES, ExperimentState
from tuner.core.trial import Trial, TrialCheckpoint
from tuner.core.validation import MetricValidator
from tuner.errors import TuneError

SUGGESTION_POLL_INTERVAL_S = 0.05
SUGGESTION_TIMEOUT_S = 60.0
HALT_POLICY_TIMEOUT_S = 3.0  # How long a halted fit waits for its policy.
HALT_SAVE_TIMEOUT_S = 60.0  # How long it waits for a trial to save its last checkpoint.
_STEP_TIME_MARGIN = 2.0  # A trial's next step is expected to take at most this multiple of its last one.
_SHORT_TASK_S = 0.01  # Such tasks can end faster than the fit launches them one at a time.
_MAX_IDLE_FRACTION = 0.02  # Of a task's duration, that its worker may spend waiting for the next config.

PENDING, RUNNING, PAUSED = Trial.PENDING, Trial.RUNNING, Trial.PAUSED
TERMINATED, ERROR, INTERRUPTED = Trial.TERMINATED, Trial.ERROR, Trial.INTERRUPTED

# Every legal change of a trial's status, and the policy call that follows it.
TRANSITIONS: Mapping[tuple[str, str], PolicyMethod | Notification | None] = {
    (PENDING, RUNNING): None,
    (PENDING, PAUSED): Notification.TRIAL_PAUSED,
    (PENDING, INTERRUPTED): None,
    (PENDING, TERMINATED): PolicyMethod.HANDLE_TRIAL_END,
    (PENDING, ERROR): PolicyMethod.HANDLE_TRIAL_END,
    (RUNNING, PENDING): None,  # A retry or a restart.
    (RUNNING, PAUSED): Notification.TRIAL_PAUSED,
    (RUNNING, INTERRUPTED): None,
    (RUNNING, TERMINATED): PolicyMethod.HANDLE_TRIAL_END,
    (RUNNING, ERROR): PolicyMethod.HANDLE_TRIAL_END,
    (PAUSED, PENDING): Notification.TRIAL_RESUMED,
    (PAUSED, TERMINATED): PolicyMethod.HANDLE_TRIAL_END,
    (INTERRUPTED, PENDING): None,
    (INTERRUPTED, TERMINATED): PolicyMethod.HANDLE_TRIAL_END,
    (TERMINATED, PENDING): Notification.TRIAL_REOPENED,
    (ERROR, PENDING): Notification.TRIAL_REOPENED,
}


class Phase(Enum):
    """The phases of a fit, in order."""

    REPLAYING = auto()  # The records of earlier fits.
    RESTORING = auto()  # Their unfinished trials.
    RUNNING = auto()
    ENDED = auto()


def get_earliest_time(left: float | None, right: float | None) -> float | None:
    """Return the smaller of two deadlines or timeouts. None means never."""
    return right if left is None or (right is not None and right < left) else left


class Experiment:
    """Decides which trials run. It changes only in `handle_event`, and time arrives in the events."""

    def __init__(
        self,
        state: ExperimentState,
        rules: ExperimentRules,
        *,
        namer: TrialNamer,
        codec: ConfigEncoder,
        retention: CheckpointRetention,
        validator: MetricValidator,
        snapshots: SnapshotBuilder,
        excluded_ids: frozenset[str] = frozenset(),
    ) -> None:
        self.state = state
        self.rules = rules
        self.phase = Phase.REPLAYING
        self.halt_reason: str | None = None
        self.max_concurrent = rules.max_concurrent
        self.launched_trials: dict[str, Trial] = {}  # The trials that have a task.
        self.excluded_ids = excluded_ids  # Stored trials that the policy never sees.

        self._namer = namer
        self._codec = codec
        self._retention = retention
        self._validator = validator
        self._snapshots = snapshots
        self._instructions: list[e.Instruction] = []
        self._now = 0.0
        self._will_reopen = False

        self._pending_calls: deque[e.CallPolicy] = deque()  # The policy replies in this order.
        self._issued_call_count = 0
        self.is_policy_enabled = True

        self._queued_trials: set[Trial] = set()  # Launched trials whose tasks have not started.
        self._queue_limit = 1
        self._pause_requests: dict[Trial, str | None] = {}  # Reasons, until the trial can pause.
        self._saving_trials: set[Trial] = set()  # Commanded to exit, and saving a checkpoint first.
        self._worker_limit: int | None = None
        self._max_running_count = 1

        self._should_choose = True  # Whether anything has changed since the last `choose_action`.
        self._choose_after_call: int | None = None  # The call whose reply precedes `choose_action`.
        self._choice_started_at: float | None = None  # Set while `choose_action` is pending.
        self._choice_duration_s = 0.0
        self._task_duration_s = float("inf")
        self._starved_since: float | None = None

        self._budget_deadline: float | None = None
        self._poll_deadline: float | None = None
        self._kill_deadline: float | None = None
        self._halted_at = 0.0
        self._awaits_unsaved_steps = False  # Whether the halt lets a class finish its step, to save.

    @property
    def is_finished(self) -> bool:
        """Whether the fit has ended, and the policy has received all of its events."""
        return self.phase is Phase.ENDED and not self._pending_calls

    @property
    def next_deadline(self) -> float | None:
        """The time at which a `TimerExpired` is due."""
        if self.halt_reason:
            deadlines = (self._kill_deadline, self._get_policy_deadline())
        else:
            deadlines = (self._budget_deadline, self._poll_deadline)
        return get_earliest_time(*deadlines)

    def handle_event(self, event: e.Event) -> list[e.Instruction]:
        """Apply `event`, and return the instructions to execute, in order.

        If it raises, as for an invalid report, the next call also returns the instructions so far.
        """
        self._now = event.time
        _EVENT_HANDLERS[type(event)](self, event)
        if self.phase is not Phase.REPLAYING and self.phase is not Phase.RESTORING:
            self._advance_fit()
        instructions, self._instructions = self._instructions, []
        return instructions

    def check_invariants(self) -> None:
        """Assert that the indexes agree. Tests call this after every event."""
        state, launched = self.state, self.launched_trials
        assert sum(map(len, state.trials_by_status.values())) == len(state.trials) == len(state.trials_by_id)
        assert all(state.trials_by_status[trial.status][trial.trial_id] is trial for trial in state.trials)
        for trial in state.trials:
            for checkpoint in (trial.checkpoint, trial.pending_clone and trial.pending_clone.checkpoint):
                assert (
                    not checkpoint or checkpoint.name in state.trials_by_id[checkpoint.trial_id].checkpoints
                )
        if self.phase in (Phase.REPLAYING, Phase.RESTORING):
            return
        assert self._queued_trials == {trial for trial in launched.values() if trial.status != RUNNING}
        assert len(self._queued_trials) <= self.rules.max_queued_count
        assert launched.keys() >= state.trials_by_status[RUNNING].keys()
        assert all(
            trial.trial_id in launched for trial in state.trials if trial.command or trial.pending_clone
        )
        assert all(trial.trial_id in launched for trial in (*self._pause_requests, *self._saving_trials))
        assert not launched.keys() & self.excluded_ids
        assert len(launched) <= (self.rules.max_concurrent or len(launched))
        # Liveness: some event is still to come.
        assert self.is_finished or launched or self._pending_calls or self.next_deadline is not None

    # Events

    def _handle_replayed_record(self, event: e.RecordReplayed) -> None:
        self._will_reopen = event.will_reopen
        self._apply_record(event.record, event.config)
        self._will_reopen = False
        if type(record := event.record) is r.Reported and record.trial not in self.excluded_ids:
            trial = self.state.trials_by_id[record.trial]
            self._validator.observe_result(trial.last_result)
            self._send_report_to_policy(trial, None)

    def _handle_fit_began(self, event: e.FitBegan) -> None:
        self.phase = Phase.RESTORING
        self._commit_record(event.record)
        if self.rules.time_budget_s is not None:
            self._budget_deadline = event.time + self.rules.time_budget_s - event.time_used_s
        for trial in self.state.get_live_trials():
            if trial.trial_id in self.excluded_ids:
                self._commit_record(r.Ended(self._now, trial.trial_id, "INTERRUPTED", "excluded"))
        self._call_policy(Notification.FIT_STARTED)

    def _handle_restore_finished(self, event: e.RestoreFinished) -> None:
        self.phase = Phase.RUNNING
        self._end_search_at_limit()

    def _handle_task_started(self, record: r.Started) -> None:
        self._queued_trials.discard(self.state.trials_by_id[record.trial])
        self._commit_record(record)
        self._max_running_count = max(self._max_running_count, len(self.state.trials_by_status[RUNNING]))

    def _handle_report(self, event: e.ReportReceived) -> None:
        record = event.record
        trial = self.state.trials_by_id[record.trial]
        awaited_report = record.sequence_number if event.awaits_answer else None
        is_pending = False
        if record.sequence_number > trial.num_reports:  # Otherwise it was read from the trial's own log.
            self._commit_record(record)
            if not self.halt_reason:
                self._validator.check_report(trial)
            is_pending = self._send_report_to_policy(trial, awaited_report)
            if record.metrics.get("done"):
                is_at_limit = reaches_stop_limit(self.rules.stop_limits, trial.last_result)
                self._command_stop(trial, "stop_condition" if is_at_limit else "completed")
            elif trial.unfinished_stop and trial.position >= trial.unfinished_stop[0]:
                self._command_stop(trial, trial.unfinished_stop[1])
        if awaited_report and not is_pending:
            self._answer_report(trial, awaited_report, save_checkpoint=False)

    def _handle_checkpoint_saved(self, record: r.Saved) -> None:
        self._commit_record(record)
        self._saving_trials.discard(self.state.trials_by_id[record.trial])
        if self.halt_reason and self._kill_deadline is not None:
            self._kill_deadline = min(self._kill_deadline, self._now + self.rules.grace_period_s)

    def _handle_task_ended(self, event: e.TaskEnded) -> None:
        trial = event.trial
        self.launched_trials.pop(trial.trial_id, None)
        # The task ended before the pause could be its answer. A retry would train past that report.
        if trial in self._pause_requests:
            pause_reason = self._pause_requests.pop(trial)
            if trial.command is None and 0 < trial.checkpoint_position == trial.position:
                self._commit_record(r.CommandIssued(self._now, trial.trial_id, Command.PAUSE, pause_reason))
        self._saving_trials.discard(trial)
        self._queued_trials.discard(trial)
        if isinstance(duration_s := trial.last_result.get("time_since_restore"), float):
            self._task_duration_s = duration_s
            is_short = duration_s < _SHORT_TASK_S
            self._queue_limit = min(self._queue_limit + 1, self.rules.max_queued_count) if is_short else 1
        if event.outcome is TaskOutcome.DISK_FULL:
            self._halt_fit("disk_full")
        status, reason = self._get_end_status(event)
        # The trial is not at fault for a full disk, a halt, or a timeout that leaves it a result.
        is_excused = event.outcome is TaskOutcome.DISK_FULL or status == INTERRUPTED
        is_excused |= status == TERMINATED and (
            event.outcome is TaskOutcome.TIMED_OUT or bool(self.halt_reason)
        )
        failure = None if is_excused else event.failure
        self._commit_record(
            r.Ended(
                self._now, trial.trial_id, status, reason, failure, event.peak_memory, event.peak_gpu_memory
            )
        )
        if status == ERROR and self.rules.fail_fast:
            self._halt_fit("fail_fast")
        elif status == TERMINATED and reason not in ("trial_timeout", "requested") and not self.halt_reason:
            self._validator.check_finished_trial(trial)

    def _get_end_status(self, event: e.TaskEnded) -> tuple[r.EndStatus, str | None]:
        trial, outcome, halt_reason = event.trial, event.outcome, self.halt_reason
        if outcome is TaskOutcome.DISK_FULL:
            is_pausing = trial.command == Command.PAUSE
            return ("PAUSED", trial.command_reason) if is_pausing else ("INTERRUPTED", "disk_full")
        if halt_reason == "sigterm":
            outcome = TaskOutcome.KILLED  # SIGTERM reaches the trials too, so a clean exit proves nothing.
        may_retry = self.rules.max_failures == -1 or trial.num_failures < self.rules.max_failures
        # After a stop no retry would repeat the code that raised, so only an external failure is tolerated.
        has_failed_to_exit = trial.command == Command.STOP and not event.is_external_failure
        if outcome is TaskOutcome.FAILED and (has_failed_to_exit or not may_retry):
            return "ERROR", "error"
        if trial.command == Command.STOP and not self._lacks_final_checkpoint(trial, outcome):
            return "TERMINATED", trial.command_reason
        if outcome is TaskOutcome.TIMED_OUT:
            return ("TERMINATED" if trial.num_reports else "ERROR"), "trial_timeout"
        if outcome is TaskOutcome.COMPLETED:
            return "TERMINATED", "completed"
        if trial.command == Command.PAUSE:
            return "PAUSED", trial.command_reason
        if halt_reason and outcome is not TaskOutcome.FAILED:
            return "INTERRUPTED", halt_reason
        return "PENDING", None

    def _lacks_final_checkpoint(self, trial: Trial, outcome: TaskOutcome) -> bool:
        """Return whether an interruption or a failure ended a stopped trial before its final checkpoint."""
        is_interrupted = self.phase is Phase.RESTORING or self.halt_reason not in (None, *FINAL_END_REASONS)
        return (
            self.rules.saves_final_checkpoint
            and (outcome is TaskOutcome.FAILED or (outcome is TaskOutcome.KILLED and is_interrupted))
            and trial.command_reason not in FINAL_END_REASONS
            and trial.checkpoint_position != trial.position
        )

    def _handle_stop_request(self, event: e.StopRequested) -> None:
        self._stop_trial(event.trial, event.reason)
        if event.trial.trial_id in self.launched_trials:
            self._instructions.append(e.KillTask(event.trial))

    def _handle_recovered_decision(self, event: e.DecisionRecovered) -> None:
        self._apply_action(event.action, event.trial, is_choice=False)

    def _handle_halt_request(self, event: e.HaltRequested) -> None:
        if event.reason == "aborted":
            self._disable_policy()  # The policy may be the cause.
            self._saving_trials.clear()
        self._halt_fit(event.reason)

    def _handle_limit_change(self, event: e.ConcurrencyLimitChanged) -> None:
        self.max_concurrent, self._worker_limit = event.max_concurrent, event.worker_count

    def _handle_suspension(self, record: r.Suspended) -> None:
        self._commit_record(record)
        if self._budget_deadline is not None:
            self._budget_deadline += record.duration_s
        self._starved_since = None

    def _handle_timer(self, event: e.TimerExpired) -> None:
        if self._poll_deadline is not None and self._now >= self._poll_deadline:
            self._poll_deadline, self._should_choose = None, True

    def _handle_policy_reply(self, event: e.PolicyReplied) -> None:
        if not self.is_policy_enabled:
            return
        call = self._pending_calls.popleft()
        if self.phase is Phase.REPLAYING and not event.actions:
            return
        trial = self.state.trials_by_id[call.trial.trial_id] if call.trial else None
        paused_trials = self.state.trials_by_status[PAUSED]
        paused_count = len(paused_trials)
        is_choice = call.method is PolicyMethod.CHOOSE_ACTION
        if is_choice:
            assert self._choice_started_at is not None
            self._choice_duration_s, self._choice_started_at = self._now - self._choice_started_at, None
        for action in event.actions:
            self._apply_action(action, trial, is_choice)
        if trial and call.awaited_report:
            self._answer_report(trial, call.awaited_report, p.Continue(True) in event.actions)
        if self.phase is not Phase.RUNNING or self.halt_reason or self._count_active_trials():
            return
        if is_choice and not self._should_choose and not self._pending_calls:
            self._handle_idle_choice()
        elif call.method is Notification.IDLE and 0 < paused_count == len(paused_trials):
            self._resume_trial(next(iter(paused_trials.values())))

    def _handle_idle_choice(self) -> None:
        """Prevent a hang when no trial is active and `choose_action` has changed nothing."""
        if self.state.trials_by_status[PAUSED]:
            self._commit_record(r.Idle(self._now))
            return
        if self._starved_since is None:
            self._starved_since = self._now
        if self._now - self._starved_since > SUGGESTION_TIMEOUT_S:
            raise TuneError(
                f"No trial is running, but for {SUGGESTION_TIMEOUT_S:g} s the searcher's suggest() has returned "
                "None (or the policy Wait), which means 'ask again later'. To end the search, return "
                "Searcher.FINISHED (or Done)."
            )
        self._poll_deadline = self._now + SUGGESTION_POLL_INTERVAL_S

    # Records

    def _commit_record(self, record: r.Record, config: dict[str, Any] | None = None) -> None:
        self._instructions.append(record)
        self._apply_record(record, config)

    def _apply_record(self, record: r.Record, config: dict[str, Any] | None) -> None:
        """Apply a new or replayed record to the state, and notify the policy."""
        state = self.state
        self._should_choose = True
        if type(record) is r.Added:
            trial = state.create_trial(record.trial, record.config if config is None else config)
            self._register_trial(record, trial)
        elif isinstance(record, r.TrialRecord):
            trial = state.trials_by_id[record.trial]
            old_status = trial.status
            if config is not None and isinstance(record, (r.Cloned, r.Reconfigured)):
                state.clone_trial(record, config)
            else:
                state.apply_record(record)
            if trial.trial_id not in self.excluded_ids:
                self._propagate_change(trial, record, old_status)
        else:
            state.apply_record(record)
            if isinstance(record, r.SearchEnded):
                self._call_policy(Notification.SEARCH_ENDED)
            elif isinstance(record, r.Idle):
                self._call_policy(Notification.IDLE)

    def _register_trial(self, record: r.Added, trial: Trial) -> None:
        self._namer.reserve_directory(record.directory)
        self.state.add_trial(record, trial)
        if trial.trial_id not in self.excluded_ids:
            trial.replay_data = record.replay_data
            self._snapshots.add_trial(trial)
            # Outside a replay, the adapters know the trials that they start.
            if self.phase is Phase.REPLAYING or self.rules.has_custom_policy:
                self._call_policy(Notification.TRIAL_ADDED, trial)

    def _propagate_change(self, trial: Trial, record: r.TrialRecord, old_status: str) -> None:
        self._snapshots.mark_changed(trial)
        if self._retention.is_enabled:
            self._retention.observe_record(self.state, trial, record)
        if trial.status != old_status:
            transition = old_status, trial.status
            # An edited journal may contain any transition; only new ones must be legal.
            method = TRANSITIONS.get(transition) if self.phase is Phase.REPLAYING else TRANSITIONS[transition]
            if method and self.rules.sends_status_changes_to_policy:
                self._call_policy(method, trial, previous_status=old_status)
        elif (
            self.rules.sends_reports_to_policy
            and isinstance(record, (r.Reported, r.Saved))
            and record.checkpoint
        ):
            self._call_policy(Notification.CHECKPOINT_SAVED, trial)

    def _delete_expired_checkpoints(self) -> None:
        call_counts = self._issued_call_count, self._count_answered_calls()
        for checkpoint in self._retention.pop_expired_checkpoints(self.state, *call_counts):
            self._commit_record(r.Deleted(self._now, checkpoint.trial_id, checkpoint.name))

    # Calls to the policy

    def _call_policy(
        self,
        method: PolicyMethod | Notification,
        trial: Trial | None = None,
        awaited_report: int | None = None,
        previous_status: str | None = None,
    ) -> bool:
        if not self.is_policy_enabled:
            return False
        snapshot = self._build_snapshot(method, previous_status)
        trial_snapshot = self._snapshots.get_trial_snapshot(trial) if trial else None
        call = e.CallPolicy(self._now, method, snapshot, trial_snapshot, awaited_report)
        self._pending_calls.append(call)
        self._instructions.append(call)
        self._issued_call_count += 1
        return True

    def _send_report_to_policy(self, trial: Trial, awaited_report: int | None) -> bool:
        if trial.is_repeating or trial.command or not self.rules.sends_reports_to_policy:
            return False
        return self._call_policy(PolicyMethod.HANDLE_REPORT, trial, awaited_report)

    def _build_snapshot(
        self, method: PolicyMethod | Notification, previous_status: str | None
    ) -> ExperimentSnapshot:
        builder, rules, deadline = self._snapshots, self.rules, self._budget_deadline
        changed_trials, changed_attributes = builder.collect_changes()
        trial_count, next_index = len(builder.indices), len(self.state.trials)
        needs_next_id = rules.has_custom_policy or method is PolicyMethod.CHOOSE_ACTION
        return ExperimentSnapshot(
            trials=builder.trials,
            changed_trials=changed_trials,
            active_count=self._count_active_trials(),
            worker_count=self._max_running_count,
            remaining_trial_count=(
                None if rules.max_trial_count is None else max(rules.max_trial_count - trial_count, 0)
            ),
            remaining_time_s=None if deadline is None else max(deadline - self._now, 0.0),
            search_ended=self.state.search_ended,
            next_trial_id=self._namer.get_trial_id(next_index) if needs_next_id else "",
            is_replay=self.phase is Phase.REPLAYING,
            trial_indices=builder.indices,
            changed_attributes=changed_attributes,
            trial_count=trial_count,
            next_trial_index=next_index,
            previous_status=previous_status,
            will_reopen=self._will_reopen,
        )

    def _count_active_trials(self) -> int:
        return len(self.state.trials_by_status[RUNNING]) + len(self.state.trials_by_status[PENDING])

    def _count_answered_calls(self) -> int:
        return self._issued_call_count - len(self._pending_calls)

    def _get_policy_deadline(self) -> float | None:
        if self.halt_reason and self._pending_calls:
            return max(self._halted_at, self._pending_calls[0].time) + HALT_POLICY_TIMEOUT_S
        return None

    def _disable_policy(self) -> None:
        self.is_policy_enabled = False
        self._pending_calls.clear()

    # The policy's actions

    def _apply_action(self, action: p.Action, subject: Trial | None, is_choice: bool) -> None:
        match action:
            case p.Continue() | p.Wait():
                pass
            case p.RetainCheckpoint() | p.ReleaseCheckpoint():
                if checkpoint := self._find_checkpoint(action.checkpoint):
                    checkpoint.reference_count += 1 if isinstance(action, p.RetainCheckpoint) else -1
            case _ if self.phase in (Phase.REPLAYING, Phase.ENDED):
                pass
            case p.Start() if is_choice and not self.state.search_ended:
                self._add_trial(action)
            case p.Done() if is_choice:
                self._finish_search(action.reason)
            case p.StopAll():
                self._halt_fit("stop_all")
            case p.Stop():
                self._stop_trial(self._get_target(action, subject), action.reason)
            case p.Pause():
                self._pause_trial(self._get_target(action, subject), action.reason)
            case p.Resume():
                self._resume_trial(self._get_target(action, subject))
            case p.Clone():
                self._clone_trial(trial := self._get_target(action, subject), action)
                if is_choice:
                    self._resume_trial(trial)
            case _:
                raise ValueError(
                    f"The policy returned {action!r:.200}, which is not valid here. Return an action from "
                    "searchers.policy; Start and Done only from choose_action, and Start only while "
                    "snapshot.search_ended is false."
                )

    def _get_target(self, action: p.Stop | p.Pause | p.Resume | p.Clone, subject: Trial | None) -> Trial:
        trial = subject if action.trial_id is None else self.state.trials_by_id.get(action.trial_id)
        if trial is None or trial.trial_id in self.excluded_ids:
            raise ValueError(f"The policy returned {action!r:.200}, whose trial_id names no trial.")
        return trial

    def _find_checkpoint(self, reference: p.CheckpointSnapshot) -> TrialCheckpoint | None:
        return self.state.trials_by_id[reference.trial_id].checkpoints.get(reference.name)

    def _add_trial(self, action: p.Start) -> None:
        if action.group is not None and self._retention.ranks_trials:
            raise ValueError(
                "CheckpointConfig(num_trials_to_keep=...) ranks single trials, but a Repeater ranks their "
                "means, so the best result could lose its checkpoint. Use num_to_keep instead."
            )
        trial = self.state.create_trial(self._namer.get_trial_id(len(self.state.trials)), action.config)
        fields = self._codec.encode_fields(action.config)
        labeled_values = {key: fields["labels"].get(key, value) for key, value in action.varied.items()}
        directory = self._namer.name_trial(trial, labeled_values, self._now)
        record = r.Added(
            self._now,
            trial.trial_id,
            trial.name,
            directory,
            trial.experiment_tag,
            varied=list(trial.varied_keys),
            replay_data=action.replay_data,
            group=action.group,
            **fields,
        )
        self._instructions.append(record)
        self._register_trial(record, trial)
        self._should_choose, self._starved_since = True, None
        self._end_search_at_limit()

    def _end_search_at_limit(self) -> None:
        limit = self.rules.max_trial_count
        if limit is not None and len(self._snapshots.indices) >= limit and not self.state.search_ended:
            self._commit_record(r.SearchEnded(self._now))

    def _finish_search(self, reason: str) -> None:
        if not self.state.search_ended:
            self._commit_record(r.SearchEnded(self._now))
        elif not self._count_active_trials() and not self._should_choose:  # The snapshot was up to date.
            for trial in list(self.state.trials_by_status[PAUSED].values()):
                self._stop_trial(trial, trial.stop_reason or reason)

    def _stop_trial(self, trial: Trial, reason: str) -> None:
        if trial.is_finished() or trial.trial_id in self.excluded_ids:
            return
        if trial.trial_id in self.launched_trials or trial.status == RUNNING:
            self._command_stop(trial, reason)
        else:
            self._commit_record(r.Ended(self._now, trial.trial_id, "TERMINATED", reason))

    def _command_stop(self, trial: Trial, reason: str | None) -> None:
        if trial.command != Command.STOP:
            self._issue_command(trial, Command.STOP, reason)

    def _issue_command(self, trial: Trial, command: Command, reason: str | None = None) -> None:
        self._commit_record(r.CommandIssued(self._now, trial.trial_id, command, reason))
        if trial in self._queued_trials:
            self._instructions.append(e.KillTask(trial))

    def _pause_trial(self, trial: Trial, reason: str | None) -> None:
        if trial.command in (Command.STOP, Command.PAUSE):
            return
        if trial in self._queued_trials or trial.command == Command.RESTART:
            self._issue_command(trial, Command.PAUSE, reason)
        elif trial.trial_id in self.launched_trials:
            self._pause_requests[trial] = reason
        elif trial.status == RUNNING and trial.can_pause:  # Its task was lost with an earlier fit.
            self._issue_command(trial, Command.PAUSE, reason)
        elif trial.status == PENDING:
            self._commit_record(r.Ended(self._now, trial.trial_id, "PAUSED", reason))

    def _resume_trial(self, trial: Trial) -> None:
        self._pause_requests.pop(trial, None)
        if trial.status == PAUSED:
            self._commit_record(r.Queued(self._now, trial.trial_id))
        elif trial.command == Command.PAUSE:
            self._issue_command(trial, Command.RESTART)

    def _clone_trial(self, trial: Trial, action: p.Clone) -> None:
        if trial.status not in LIVE_STATUSES or trial.command == Command.STOP:
            return
        if (source := action.checkpoint) and not self._find_checkpoint(source):
            raise ValueError(
                f"The scheduler cloned {source}, which has been deleted. Call keep_checkpoint(), or return "
                "RetainCheckpoint, for a checkpoint that it needs later."
            )
        if trial in self._queued_trials and not trial.command:
            self._issue_command(trial, Command.RESTART)  # First, since its queued task has the old config.
        fields = self._codec.encode_fields(action.config)
        if source is None:
            self._commit_record(r.Reconfigured(self._now, trial.trial_id, **fields), action.config)
            return
        self._commit_record(
            r.Cloned(self._now, trial.trial_id, source.trial_id, source.name, **fields), action.config
        )
        # Last, so that a journal that is truncated here has not lost the clone.
        if trial.status == RUNNING and not trial.command:
            self._issue_command(trial, Command.RESTART)

    def _answer_report(self, trial: Trial, sequence_number: int, save_checkpoint: bool) -> None:
        if trial.trial_id not in self.launched_trials or sequence_number != trial.num_reports:
            return  # The task that made the report has died.
        is_cloned = bool(trial.pending_clone and trial.pending_clone.checkpoint)
        if trial in self._pause_requests and trial.command != Command.STOP and (trial.can_pause or is_cloned):
            self._issue_command(trial, Command.PAUSE, self._pause_requests.pop(trial))
        if trial.command == Command.STOP:
            saves_before_exit = self.rules.saves_final_checkpoint
        else:
            saves_before_exit = trial.command is not None and not is_cloned
        if saves_before_exit and trial.checkpoint_position != trial.position:
            self._saving_trials.add(trial)
        save_checkpoint = save_checkpoint or saves_before_exit or self._may_be_last_report(trial)
        self._instructions.append(e.AnswerReport(trial, sequence_number, trial.command, save_checkpoint))

    def _may_be_last_report(self, trial: Trial) -> bool:
        """Return whether the time budget may kill a class in its next step, before its final checkpoint."""
        if self._budget_deadline is None or not self.rules.saves_final_checkpoint or trial.command:
            return False
        step_s = _STEP_TIME_MARGIN * to_score(trial.last_result.get("time_this_iter_s"))
        return step_s > self.rules.grace_period_s and self._now + step_s > self._budget_deadline

    # Starting trials, and ending the fit

    def _advance_fit(self) -> None:
        """Act on the state that an event has left."""
        if self.phase is Phase.RUNNING:
            self._start_or_kill_tasks()
        if (
            self.halt_reason
            and (deadline := self._get_policy_deadline()) is not None
            and self._now >= deadline
        ):
            self._disable_policy()
        if self._retention.has_surplus:
            self._delete_expired_checkpoints()
        if self.phase is Phase.RUNNING and not self.launched_trials and self._can_end():
            self._end_fit()

    def _start_or_kill_tasks(self) -> None:
        if self._budget_deadline is not None and self._now >= self._budget_deadline and not self.halt_reason:
            self._halt_fit("time_budget")
        if not self.halt_reason:
            self._fill_free_slot()
        elif self._kill_deadline is not None and self._now >= self._kill_deadline:
            save_deadline = self._halted_at + HALT_SAVE_TIMEOUT_S
            spared_trials = self._get_unsaved_trials() if self._now < save_deadline else ()
            self._kill_deadline = save_deadline if spared_trials else None
            # The newest first: they are the queued ones, which would start in place of any other.
            trials = reversed(self.launched_trials.values())
            self._instructions += [e.KillTask(trial) for trial in trials if trial not in spared_trials]

    def _get_unsaved_trials(self) -> set[Trial]:
        """Return the trials that a halt waits for, because they will save their final checkpoint."""
        running_trials = self.state.trials_by_status[RUNNING].values() if self._awaits_unsaved_steps else ()
        return self._saving_trials | {t for t in running_trials if t.checkpoint_position != t.position}

    def _fill_free_slot(self) -> None:
        """Queue one trial beyond those that have started, so that configs are chosen late; more short ones."""
        state = self.state
        if not self._can_launch():
            return
        for trial in state.trials_by_status[PENDING].values():
            if trial not in self._queued_trials:
                self.launched_trials[trial.trial_id] = trial
                self._queued_trials.add(trial)
                self._instructions.append(e.LaunchTask(trial))
                if not self._can_launch():
                    return
        if not self._should_choose or self._choice_started_at is not None:
            return
        if state.search_ended and not state.trials_by_status[PAUSED]:
            return
        # A searcher that is slow compared with a trial suggests one config early, so that no worker idles.
        is_choice_slow = self._choice_duration_s > _MAX_IDLE_FRACTION * self._task_duration_s
        has_free_worker = not self._worker_limit or len(self.launched_trials) < self._worker_limit
        if not (has_free_worker or (is_choice_slow and not self.rules.has_custom_policy)):
            return
        # Wait for the earlier decisions, but not for later ones, which a slow policy may never catch up with.
        if self._choose_after_call is None:
            self._choose_after_call = self._issued_call_count
        if self._count_answered_calls() >= self._choose_after_call:
            self._should_choose, self._choose_after_call, self._poll_deadline = False, None, None
            self._choice_started_at = self._now
            self._call_policy(PolicyMethod.CHOOSE_ACTION)

    def _can_launch(self) -> bool:
        is_at_limit = self.max_concurrent and len(self.launched_trials) >= self.max_concurrent
        return len(self._queued_trials) < self._queue_limit and not is_at_limit

    def _halt_fit(self, reason: str) -> None:
        is_final = reason in FINAL_END_REASONS
        if self.halt_reason and is_final:
            return
        self._kill_deadline = self._now + (self.rules.grace_period_s if is_final else 0.0)
        self._awaits_unsaved_steps = self.rules.saves_final_checkpoint and reason in (
            "time_budget",
            "stop_all",
        )
        if not self.halt_reason:
            self.halt_reason, self._halted_at = reason, self._now
        if is_final:
            for trial in self.launched_trials.values():
                self._command_stop(trial, reason)

    def _can_end(self) -> bool:
        if self._pending_calls:
            return False
        has_live_trials = any(self.state.trials_by_status[status] for status in LIVE_STATUSES)
        return self.halt_reason is not None or (self.state.search_ended and not has_live_trials)

    def _end_fit(self) -> None:
        state, reason = self.state, self.halt_reason or "completed"
        self.phase, self._kill_deadline = Phase.ENDED, None
        if self.halt_reason:
            for trial in [*state.get_live_trials(), *state.trials_by_status[INTERRUPTED].values()]:
                if reason in FINAL_END_REASONS and trial.trial_id not in self.excluded_ids:
                    self._commit_record(r.Ended(self._now, trial.trial_id, "TERMINATED", reason))
                elif trial.status in (PENDING, RUNNING):
                    self._commit_record(r.Ended(self._now, trial.trial_id, "INTERRUPTED", reason))
            self._delete_expired_checkpoints()
        self._commit_record(r.FitEnded(self._now, reason))


_EVENT_HANDLERS: Mapping[type, Callable[[Experiment, Any], None]] = {
    e.RecordReplayed: Experiment._handle_replayed_record,
    e.FitBegan: Experiment._handle_fit_began,
    e.RestoreFinished: Experiment._handle_restore_finished,
    e.ReportReceived: Experiment._handle_report,
    e.TaskEnded: Experiment._handle_task_ended,
    e.DecisionRecovered: Experiment._handle_recovered_decision,
    e.StopRequested: Experiment._handle_stop_request,
    e.HaltRequested: Experiment._handle_halt_request,
    e.ConcurrencyLimitChanged: Experiment._handle_limit_change,
    e.PolicyReplied: Experiment._handle_policy_reply,
    e.TimerExpired: Experiment._handle_timer,
    r.Started: Experiment._handle_task_started,
    r.Saved: Experiment._handle_checkpoint_saved,
    r.Suspended: Experiment._handle_suspension,
    r.Queued: Experiment._commit_record,
    r.MetricsAdded: Experiment._commit_record,
    r.Prioritized: Experiment._commit_record,
    r.SearcherSaved: Experiment._commit_record,
}
