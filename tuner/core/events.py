"""The events that an `Experiment` receives, and the instructions that it returns."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from searchers.policy import Action, Actions, Notification, Policy, TrialSnapshot
from tuner.core import records as r
from tuner.core.snapshots import ExperimentSnapshot
from tuner.core.trial import Trial


class TaskOutcome(Enum):
    """How a trial's task ended."""

    COMPLETED = auto()  # The trainable returned.
    EXITED = auto()  # It obeyed a command.
    KILLED = auto()  # By the fit, or together with it.
    FAILED = auto()
    TIMED_OUT = auto()
    DISK_FULL = auto()


class RecordReplayed(Struct):
    """A record of an earlier fit. `config` is the decoded config, if the record has one."""

    time: float
    record: r.Record
    config: dict[str, Any] | None = None
    will_reopen: bool = False  # Whether the trial that `record` ends runs again later.


class FitBegan(Struct):
    """The replay is complete. Earlier fits used `time_used_s` of the time budget."""

    time: float
    record: r.FitStarted
    time_used_s: float = 0.0


class RestoreFinished(Struct):
    """Every trial of earlier fits has the status that it continues with, so trials may start."""

    time: float


class ReportReceived(Struct):
    """A trial reported. With `awaits_answer`, it is blocked until an `AnswerReport`."""

    time: float
    record: r.Reported
    awaits_answer: bool = False


class TaskEnded(Struct):
    """A trial's task ended."""

    time: float
    trial: Trial
    outcome: TaskOutcome
    failure: r.Failure | None = None
    peak_memory: int | None = None
    peak_gpu_memory: int | None = None
    is_external_failure: bool = False  # Its process died or lacked a machine resource.


class DecisionRecovered(Struct):
    """A replay's decision about a trial, which an earlier fit ended too soon to record."""

    time: float
    trial: Trial
    action: Action


class StopRequested(Struct):
    """The user terminates a trial. Its task is killed, since it may never report again."""

    time: float
    trial: Trial
    reason: str


class HaltRequested(Struct):
    """The fit must start nothing more, and end its running trials."""

    time: float
    reason: str


class ConcurrencyLimitChanged(Struct):
    """`max_concurrent` limits all tasks; no config is chosen while `worker_count` tasks exist."""

    time: float
    max_concurrent: int | None
    worker_count: int | None = None


class PolicyReplied(Struct):
    """The result of the oldest unanswered `CallPolicy`."""

    time: float
    actions: Sequence[Action]


class TimerExpired(Struct):
    """`Experiment.next_deadline` may have passed."""

    time: float


type Event = (
    RecordReplayed
    | FitBegan
    | RestoreFinished
    | ReportReceived
    | TaskEnded
    | DecisionRecovered
    | StopRequested
    | HaltRequested
    | ConcurrencyLimitChanged
    | PolicyReplied
    | TimerExpired
    | r.Started
    | r.Saved
    | r.Queued
    | r.MetricsAdded
    | r.Prioritized
    | r.SearcherSaved
    | r.Suspended
)


class LaunchTask(Struct):
    """Submit a task for `trial`."""

    trial: Trial


class KillTask(Struct):
    """Kill the task of `trial`."""

    trial: Trial


class AnswerReport(Struct):
    """Unblock the report `sequence_number` of `trial`."""

    trial: Trial
    sequence_number: int
    command: r.Command | None
    save_checkpoint: bool


class PolicyMethod(Enum):
    """The methods of `Policy` other than `handle_notification`."""

    CHOOSE_ACTION = auto()
    HANDLE_REPORT = auto()
    HANDLE_TRIAL_END = auto()


class CallPolicy(Struct):
    """Call the policy, after all earlier calls, and send the result in a `PolicyReplied`."""

    time: float
    method: PolicyMethod | Notification
    snapshot: ExperimentSnapshot
    trial: TrialSnapshot | None = None
    awaited_report: int | None = None  # The sequence number of a report that waits for the result.

    def execute(self, policy: Policy) -> Sequence[Action]:
        """Make the call, and return its actions."""
        actions: Actions
        if isinstance(self.method, Notification):
            actions = policy.handle_notification(self.snapshot, self.method, self.trial)
        elif self.trial is None:
            actions = policy.choose_action(self.snapshot)
        elif self.method is PolicyMethod.HANDLE_REPORT:
            actions = policy.handle_report(self.snapshot, self.trial)
        else:
            actions = policy.handle_trial_end(self.snapshot, self.trial)
        return to_action_list(actions)


def to_action_list(actions: Actions) -> list[Action]:
    """Return the result of a `Policy` method as a list."""
    if actions is None:
        return []
    return list(actions) if isinstance(actions, (list, tuple)) else [actions]  # type: ignore[list-item]


# A record must be appended to the journal before any later instruction is executed.
type Instruction = r.Record | LaunchTask | KillTask | AnswerReport | CallPolicy
