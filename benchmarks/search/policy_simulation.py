"""Runs a `Policy` on simulated workers, so that a whole search trains nothing."""

import heapq
import random
import time

import numpy as np
from msgspec.structs import replace

from searchers import Search
from searchers.policy import (
    Continue,
    Done,
    Notification,
    Pause,
    Policy,
    Resume,
    SearchSettings,
    Snapshot,
    Start,
    Stop,
    TrialSnapshot,
    TrialStatus,
)


class Simulation:
    """`get_curve(config)` returns the loss after each epoch; an exception in it fails the trial at that epoch.

    An epoch takes `get_epoch_seconds(config)`, times a random factor from 0.8 to 1.2. Decisions take no time.
    """

    def __init__(
        self,
        policy,
        space,
        get_curve,
        *,
        worker_count=4,
        has_checkpoints=True,
        get_epoch_seconds=None,
        **settings,
    ):
        self.policy, self.get_curve = policy, get_curve
        self.worker_count, self.has_checkpoints = worker_count, has_checkpoints
        self.get_epoch_seconds = get_epoch_seconds or (lambda config: 1.0)
        self.settings = SearchSettings(
            space=space, **{"metric": "loss", "mode": "min", "num_samples": -1, "seed": 0, **settings}
        )
        self.trials, self.curves, self.pause_reasons = [], [], {}
        self.losses = []  # Every reported loss, in order.
        self.decision_seconds = []  # The CPU time of each call that returns an action.
        self.start_seconds = []  # The same, for the calls that return `Start`.
        self.journal = []  # The calls that a restore would replay.
        self.now, self.search_ended = 0.0, False
        self._epoch_ends = []  # A heap of (end time, trial index, duration).
        self._rng = random.Random(self.settings.seed)
        policy.set_up(self.settings)

    def run(self, epoch_budget=float("inf")):
        """Run until the policy is done, or until the time budget or `epoch_budget` is used up."""
        while len(self.losses) < epoch_budget:
            while len(self._epoch_ends) < self.worker_count and self._fill_worker():
                pass
            if not self._epoch_ends or self._epoch_ends[0][0] > (self.settings.time_budget_s or float("inf")):
                break
            self.now, index, duration = heapq.heappop(self._epoch_ends)
            self._finish_epoch(index, duration)
        return self

    def replay_into(self, policy):
        """Continue with `policy`, after replaying the journal to it."""
        policy.set_up(self.settings)
        for method_name, arguments in self.journal:
            getattr(policy, method_name)(Snapshot(is_replay=True), *arguments)
        self.policy = policy

    def _call_policy(self, method_name, *arguments):
        sample_limit, time_budget_s = self.settings.num_samples, self.settings.time_budget_s
        snapshot = Snapshot(
            active_count=len(self._epoch_ends),
            worker_count=self.worker_count,
            remaining_trial_count=None if sample_limit == -1 else sample_limit - len(self.trials),
            remaining_time_s=time_budget_s and time_budget_s - self.now,
            search_ended=self.search_ended,
        )
        start_time = time.thread_time()
        action = getattr(self.policy, method_name)(snapshot, *arguments)
        if action:
            self.decision_seconds.append(time.thread_time() - start_time)
        if arguments:
            self.journal.append((method_name, arguments))
        return action

    def _update_trial(self, index, **fields):
        self.trials[index] = replace(self.trials[index], **fields)
        return self.trials[index]

    def _fill_worker(self):
        match self._call_policy("choose_action"):
            case Start(config):
                self.start_seconds.append(self.decision_seconds[-1])
                index, notification = len(self.trials), Notification.TRIAL_ADDED
                self.trials.append(TrialSnapshot(trial_id=str(index), index=index, config=config))
                self.curves.append(self.get_curve(config))
            case Resume(trial_id):
                index, notification = int(trial_id), Notification.TRIAL_RESUMED
                assert self.trials[index].status == TrialStatus.PAUSED
            case action:
                self.search_ended |= isinstance(action, Done)
                return False
        self._call_policy(
            "handle_notification", notification, self._update_trial(index, status=TrialStatus.RUNNING)
        )
        self._start_epoch(index)
        return True

    def _start_epoch(self, index):
        duration = self._rng.uniform(0.8, 1.2) * self.get_epoch_seconds(self.trials[index].config)
        heapq.heappush(self._epoch_ends, (self.now + duration, index, duration))

    def _finish_epoch(self, index, duration):
        trial, curve = self.trials[index], self.curves[index]
        epoch = len(trial.reports) + 1
        if isinstance(loss := curve[epoch - 1], Exception):
            self._end_trial(index, TrialStatus.ERROR, "error")
            return
        self.losses.append(loss)
        elapsed_s = trial.elapsed_s + duration
        reports = [*trial.reports, {"loss": loss, "training_iteration": epoch, "time_total_s": elapsed_s}]
        trial = self._update_trial(
            index, reports=reports, elapsed_s=elapsed_s, can_pause=self.has_checkpoints
        )
        match self._call_policy("handle_report", trial):
            case Stop(reason):
                self._end_trial(index, TrialStatus.TERMINATED, reason)
            case Continue() | Pause() if epoch == len(curve):
                self._end_trial(index, TrialStatus.TERMINATED, "completed")
            case Pause(reason):
                assert self.has_checkpoints
                self.pause_reasons[index] = reason
                trial = self._update_trial(index, status=TrialStatus.PAUSED)
                self._call_policy("handle_notification", Notification.TRIAL_PAUSED, trial)
            case Continue():
                self._start_epoch(index)

    def _end_trial(self, index, status, reason):
        self._call_policy("handle_trial_end", self._update_trial(index, status=status, stop_reason=reason))


class SimulatedResults:
    """The trials of a `Simulation`, with the part of `ResultGrid`'s interface that `warm_start` reads."""

    def __init__(self, trials):
        self.trials, self.experiment_path = trials, f"simulation-{id(self)}"

    def __iter__(self):
        return iter(self.trials)

    def history(self):
        import pandas

        return pandas.DataFrame(
            [{"trial_id": trial.trial_id, **report} for trial in self for report in trial.reports]
        )


class SearcherWithAsha(Policy):
    """A baseline: the searcher `search_alg` with ASHA's stopping rule, from epoch 1 with a reduction factor of 3."""

    def __init__(self, search_alg):
        self.search_alg = search_alg

    def set_up(self, settings):
        self.search = Search(
            settings.space, self.search_alg, "loss", "min", settings.num_samples, settings.seed
        )
        self.trial_count, self.losses_by_epoch = 0, {3**power: [] for power in range(3)}

    def choose_action(self, snapshot):
        self.trial_count += 1
        return Start(self.search.suggest(str(self.trial_count - 1)).config)

    def handle_report(self, snapshot, trial):
        if (losses := self.losses_by_epoch.get(len(trial.reports))) is None:
            return Continue()
        loss = trial.reports[-1]["loss"]
        is_outperformed = losses and not loss <= np.quantile(losses, 1 / 3)
        if np.isfinite(loss):
            losses.append(loss)
        return Stop() if is_outperformed else Continue()

    def handle_trial_end(self, snapshot, trial):
        self.search.on_complete(trial.trial_id, trial.reports[-1])
