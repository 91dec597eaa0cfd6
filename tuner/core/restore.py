"""Brings a new `Experiment` to the end of its journal, without repeating a recorded decision."""

from collections.abc import Callable, Iterable, Sequence

from searchers.policy import Action, Clone, Pause, Policy, Resume, Stop
from tuner.core import events as e
from tuner.core import records as r
from tuner.core.configs import ConfigEncoder
from tuner.core.experiment import Experiment, Phase
from tuner.core.metrics import reaches_stop_limit
from tuner.core.rules import ResumeOptions
from tuner.core.state import LIVE_STATUSES
from tuner.core.trial import Trial

# For a trial that was lost with its fit: the reports that only its own log has, and whether it finished.
type ReadUnrecordedReports = Callable[[Trial], tuple[list[r.Reported], bool]]

_SUMMARIZED_TYPES = frozenset({r.Ended, r.Queued, r.Suspended, r.SearcherSaved, r.Created})


class JournalSummary:
    """The first pass before a replay. It keeps no reports, so a journal need not fit in memory twice."""

    def __init__(self, records: Iterable[r.Record] = ()) -> None:
        self.created: r.Created | None = None
        self.last_fit: r.FitStarted | None = None
        self.searcher_saved: r.SearcherSaved | None = None  # The last one.
        self.used_s = 0.0  # By all fits. One that was killed counts up to its last record.
        self.end_indices: dict[str, int] = {}  # For each finished trial, the index of its `Ended` record.
        self.record_count = 0
        last_time: float | None = None  # None between fits.
        for self.record_count, record in enumerate(records, 1):
            if type(record) is r.FitStarted:
                self.last_fit, last_time = record, record.time
            elif last_time is not None and type(record) not in r.MANAGEMENT_RECORD_TYPES:
                self.used_s += max(record.time - last_time, 0.0)
                last_time = None if type(record) is r.FitEnded else record.time
            if type(record) in _SUMMARIZED_TYPES:
                self._add_record(self.record_count - 1, record)

    def _add_record(self, index: int, record: r.Record) -> None:
        if isinstance(record, r.Ended) and record.status in (Trial.TERMINATED, Trial.ERROR):
            self.end_indices[record.trial] = index
        elif isinstance(record, r.Queued):
            self.end_indices.pop(record.trial, None)
        elif isinstance(record, r.Suspended):
            self.used_s -= record.duration_s
        elif isinstance(record, r.SearcherSaved):
            self.searcher_saved = record
        elif isinstance(record, r.Created):
            self.created = record


class ExperimentRestorer:
    """Feeds a journal to `experiment`, and executes its policy calls synchronously.

    A new experiment is restored from an empty journal.
    """

    def __init__(
        self,
        experiment: Experiment,
        policy: Policy,
        codec: ConfigEncoder,
        summary: JournalSummary,
        options: ResumeOptions,
    ) -> None:
        self._experiment = experiment
        self._policy = policy
        self._codec = codec
        self._summary = summary
        self._options = options
        self._instructions: list[e.Instruction] = []
        self._reopened_ids: set[str] = set()
        self._stop_reasons: dict[str, str] = {}  # What the policy returned for each trial's last report.
        # Those stops and pauses that no later record shows. The policy runs behind the journal, and is
        # not called at all in a fit that aborts.
        self._unrecorded_decisions: dict[str, Stop | Pause] = {}
        self._unrecorded_actions: dict[str, list[Action]] = {}  # Likewise: clones, and any for paused trials.
        self._last_report: r.Reported | None = None

    def replay_journal(
        self, records: Iterable[r.Record], exclude_group: Callable[[int | None], None]
    ) -> None:
        """Replay the records that the summary describes. `exclude_group` receives excluded trials' groups."""
        excluded_ids, summary = self._experiment.excluded_ids, self._summary
        for index, record in enumerate(records):
            event = e.RecordReplayed(record.time, record)
            if excluded_ids and isinstance(record, r.TrialRecord) and record.trial in excluded_ids:
                if isinstance(record, r.Added):
                    exclude_group(record.group)
            elif type(record) is r.Reported and index == summary.record_count - 1:
                self._last_report = record  # Its decision may be missing, so it is decided again.
                return
            elif type(record) is r.Added or type(record) is r.Cloned or type(record) is r.Reconfigured:
                event.config = self._codec.decode(record.config, record.pickled)
            elif type(record) is r.Ended:
                is_last_end = index == summary.end_indices.get(record.trial)
                if is_last_end and self._should_reopen(record):
                    self._reopened_ids.add(record.trial)
                event.will_reopen = not is_last_end or record.trial in self._reopened_ids
            if self._unrecorded_decisions or self._unrecorded_actions:
                self._forget_recorded_decision(record)
            if instructions := self._experiment.handle_event(event):
                self._execute_instructions(instructions, event.time)

    def begin_fit(self, fit: r.FitStarted, read_reports: ReadUnrecordedReports) -> list[e.Instruction]:
        """Begin `fit`, with the trials queued that run again. Return the instructions still to execute."""
        state, now = self._experiment.state, fit.time
        if fit.stop_limits != state.fit.stop_limits:
            self._check_no_trial_exceeds_limits()
        is_same_search = (state.fit.num_samples, state.fit.space_digest or fit.space_digest) == (
            fit.num_samples,
            fit.space_digest,
        )
        was_stopped = state.end_reason == "stop_all" and is_same_search and not self._reopened_ids
        self.send_event(e.FitBegan(now, fit, self._summary.used_s))
        if self._last_report:
            self._unrecorded_decisions.pop(self._last_report.trial, None)
            self.send_event(e.ReportReceived(now, self._last_report))
            self._instructions.remove(self._last_report)
        for trial in list(state.trials_by_status[Trial.INTERRUPTED].values()):
            if trial.trial_id in self._unrecorded_decisions or trial.trial_id in self._unrecorded_actions:
                self.send_event(r.Queued(now, trial.trial_id))
        for trial in [
            *state.trials_by_status[Trial.RUNNING].values(),
            *state.trials_by_status[Trial.PENDING].values(),
        ]:
            self._end_lost_task(trial, read_reports, now)
        for trial_id, actions in self._unrecorded_actions.items():
            for action in filter(self._has_source_checkpoint, actions):
                self.send_event(e.DecisionRecovered(now, state.trials_by_id[trial_id], action))
        for trial in state.trials:
            if trial.trial_id in self._reopened_ids:
                from_scratch = trial.status == Trial.ERROR and self._options.errored_from_scratch
                self.send_event(r.Queued(now, trial.trial_id, from_scratch))
            elif trial.is_finished() or trial.trial_id in self._experiment.excluded_ids:
                continue
            elif not self._options.unfinished:
                self.send_event(e.StopRequested(now, trial, "abandoned"))
            elif trial.status == Trial.INTERRUPTED:
                self.send_event(r.Queued(now, trial.trial_id))
        if was_stopped:
            self.send_event(e.HaltRequested(now, "stop_all"))
        return self._instructions

    def send_event(self, event: e.Event) -> None:
        """Send `event`, and append its instructions to the list that `begin_fit` returns."""
        self._execute_instructions(self._experiment.handle_event(event), event.time)

    def _execute_instructions(self, instructions: list[e.Instruction], now: float) -> None:
        for instruction in instructions:  # The list grows as the policy replies.
            if not isinstance(instruction, e.CallPolicy):
                self._instructions.append(instruction)
                continue
            actions = instruction.execute(self._policy)
            if instruction.trial and instruction.method is e.PolicyMethod.HANDLE_REPORT:
                self._remember_decision(instruction.trial.trial_id, actions)
            if actions and self._experiment.phase is Phase.REPLAYING:
                self._remember_actions(actions)
            instructions += self._experiment.handle_event(e.PolicyReplied(now, actions))

    def _remember_decision(self, trial_id: str, actions: Sequence[Action]) -> None:
        self._stop_reasons.pop(trial_id, None)
        self._unrecorded_decisions.pop(trial_id, None)
        for action in actions:
            if isinstance(action, (Stop, Pause)) and action.trial_id in (None, trial_id):
                if self._experiment.phase is Phase.REPLAYING:
                    self._unrecorded_decisions[trial_id] = action
                if isinstance(action, Stop):
                    self._stop_reasons[trial_id] = action.reason
                    return

    def _remember_actions(self, actions: Sequence[Action]) -> None:
        state = self._experiment.state
        for action in actions:
            if isinstance(action, (Clone, Resume, Stop)) and (
                trial := state.trials_by_id.get(action.trial_id or "")
            ):
                is_live_clone = isinstance(action, Clone) and trial.status in LIVE_STATUSES
                if is_live_clone or trial.status == Trial.PAUSED:
                    self._unrecorded_actions.setdefault(trial.trial_id, []).append(action)

    def _forget_recorded_decision(self, record: r.Record) -> None:
        if isinstance(record, r.CommandIssued) or (
            isinstance(record, r.Ended) and record.status not in (Trial.PENDING, Trial.INTERRUPTED)
        ):
            self._unrecorded_decisions.pop(record.trial, None)
        if not isinstance(record, r.TrialRecord) or record.trial not in self._unrecorded_actions:
            return
        actions = self._unrecorded_actions.pop(record.trial)
        if isinstance(record, (r.Cloned, r.Reconfigured)):
            actions = [action for action in actions if not isinstance(action, Clone)]
        elif isinstance(record, r.Started) or (
            isinstance(record, r.Ended) and record.status in (Trial.TERMINATED, Trial.ERROR)
        ):
            return
        elif isinstance(record, (r.Queued, r.Ended)):  # A clone still applies to the trial's next task.
            actions = [action for action in actions if isinstance(action, Clone)]
        if actions:
            self._unrecorded_actions[record.trial] = actions

    def _has_source_checkpoint(self, action: Action) -> bool:
        """A policy that decides differently in the replay may clone a checkpoint that has been deleted."""
        source = action.checkpoint if isinstance(action, Clone) else None
        return not source or source.name in self._experiment.state.trials_by_id[source.trial_id].checkpoints

    def _should_reopen(self, record: r.Ended) -> bool:
        """Return whether this fit continues a trial that `record` finished."""
        rules, last_fit = self._experiment.rules, self._summary.last_fit
        if record.status == Trial.ERROR:
            return self._options.errored or self._options.errored_from_scratch
        if record.reason == "time_budget":
            old_budget_s = (last_fit and last_fit.time_budget_s) or 0.0
            return rules.time_budget_s is None or rules.time_budget_s > old_budget_s
        if record.reason == "stop_condition":
            result = self._experiment.state.trials_by_id[record.trial].last_result
            is_at_limit = reaches_stop_limit(rules.stop_limits, result)
            return not is_at_limit and self._stop_reasons.get(record.trial) != "stop_condition"
        return record.reason == "max_t" and self._stop_reasons.get(record.trial) != "max_t"

    def _check_no_trial_exceeds_limits(self) -> None:
        limits = self._experiment.rules.stop_limits
        for trial in self._experiment.state.trials if limits else ():
            if trial.trial_id in self._experiment.excluded_ids or trial.earlier_configs:
                continue
            reports = trial.history.get_view(max(trial.position - 1, 0))
            if any(reaches_stop_limit(limits, report) for report in reports):
                raise ValueError(
                    f"Can't resume {self._experiment.state.path} with stop={dict(limits)}: trial {trial} has "
                    "already trained past that limit, so new trials would not be comparable with it. "
                    "Use the earlier stop= or a higher one, or give this run another name."
                )

    def _end_lost_task(self, trial: Trial, read_reports: ReadUnrecordedReports, now: float) -> None:
        """Account for a task that was killed together with its fit."""
        if trial.is_finished():
            return
        reports, has_finished = read_reports(trial)
        decision = self._unrecorded_decisions.get(trial.trial_id)
        # A trial that went on to report has passed the point of a pause.
        if trial.unfinished_stop or (isinstance(decision, Pause) and (reports or not trial.can_pause)):
            decision = None
        if (reports or decision) and trial.status == Trial.PENDING:
            self.send_event(r.Started(now, trial.trial_id))
        if decision:
            self.send_event(e.DecisionRecovered(now, trial, decision))
        for report in reports:
            report.time = now
            self.send_event(e.ReportReceived(now, report))
        if trial.status == Trial.RUNNING or trial.command:
            outcome = e.TaskOutcome.COMPLETED if has_finished else e.TaskOutcome.KILLED
            self.send_event(e.TaskEnded(now, trial, outcome))
