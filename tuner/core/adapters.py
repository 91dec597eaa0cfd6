"""Searchers, trial schedulers and stoppers as policies. Each adapter wraps the next one."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from msgspec.structs import replace

from searchers import Search
from searchers import policy as p
from searchers.policy import Actions, Notification, Policy, Snapshot, TrialSnapshot, TrialStatus
from tuner.core.events import to_action_list
from tuner.core.metrics import Metrics, flatten_dict
from tuner.core.schedulers.base import TrialScheduler
from tuner.core.scores import compute_score
from tuner.core.snapshots import (
    ExperimentSnapshot,
    TrialMirror,
    copy_containers,
    has_same_items,
    to_checkpoint_snapshot,
)
from tuner.core.trial import Trial, TrialCheckpoint
from tuner.errors import TuneError

type StopFunction = Callable[[str, Metrics], bool]


class SearcherPolicy(Policy):
    """Starts the trials that a searcher suggests, and never stops one."""

    def __init__(self, search: Search, scope: str, adopted_count: int) -> None:
        """The first `adopted_count` recorded trials were drawn from an earlier search space."""
        self._search = search
        self._scope = scope
        self._adopted_count = adopted_count

    def choose_action(self, snapshot: Snapshot) -> Actions:
        if snapshot.search_ended:
            return p.Wait()
        suggestion = self._search.suggest(snapshot.next_trial_id)
        if suggestion is None:
            return p.Wait()
        if isinstance(suggestion, str):
            return p.Done()
        start = p.Start(suggestion.config, suggestion.varied, suggestion.memo, suggestion.group)
        total, trial_count = self._search.total, cast(ExperimentSnapshot, snapshot).trial_count
        return [start, p.Done()] if total is not None and trial_count + 1 >= total else start

    def handle_report(self, snapshot: Snapshot, trial: TrialSnapshot) -> Actions:
        if self._search.uses_intermediate_results:
            self._search.on_result(trial.trial_id, dict(trial.last_result))
        return None

    def handle_trial_end(self, snapshot: Snapshot, trial: TrialSnapshot) -> Actions:
        if not cast(ExperimentSnapshot, snapshot).will_reopen:
            has_failed = trial.status is TrialStatus.ERROR
            self._search.on_complete(trial.trial_id, self._build_final_result(trial), has_failed)
        return None

    def handle_notification(
        self, snapshot: Snapshot, notification: Notification, trial: TrialSnapshot | None
    ) -> Actions:
        if trial is None:
            pass
        elif notification is Notification.TRIAL_PAUSED:
            self._search.on_pause(trial.trial_id)
        elif notification is Notification.TRIAL_RESUMED:
            self._search.on_unpause(trial.trial_id)
        elif notification is Notification.TRIAL_ADDED and snapshot.is_replay:
            self._replay_trial(trial, cast(ExperimentSnapshot, snapshot).next_trial_index - 1)
        return None

    def _replay_trial(self, trial: TrialSnapshot, index: int) -> None:
        config = cast(dict[str, Any], trial.config)
        try:
            if index < self._adopted_count:
                self._search.reuse_trial(trial.trial_id, config, trial.group)
            else:
                self._search.replay(trial.trial_id, config, trial.replay_data)
        except (LookupError, TypeError, ValueError) as error:
            raise TuneError(
                f"The searcher can't continue from the journal's record of trial {trial.trial_id}: {error!r}. "
                "Resume with the searcher that began the experiment, or give this run another name."
            ) from error

    def _build_final_result(self, trial: TrialSnapshot) -> Metrics | None:
        """Return the last result, with each objective replaced by the score that ranks the trial."""
        result = dict(trial.last_result)
        for metric, mode in self._search.objectives:
            is_scored = self._scope != "last" or result.get(metric) is None
            if is_scored and not math.isnan(score := compute_score(trial.reports, metric, mode, self._scope)):
                result[metric] = score
        return result or None


class _SchedulerController:
    """The `TuneController` that a scheduler's hooks receive. It collects their requests as actions."""

    def __init__(self) -> None:
        self.mirror = TrialMirror()
        self.actions: list[p.Action] = []
        self.replaying = False
        self.search_ended = False

    def get_trials(self) -> Sequence[Trial]:
        return self.mirror.trials

    def get_trials_in(self, status: str) -> Collection[Trial]:
        return self.mirror.trials_by_status[status].values()

    def get_live_trials(self) -> Collection[Trial]:
        return self.mirror.get_live_trials()

    def stop_trial(self, trial: Trial) -> None:
        self.actions.append(p.Stop(trial_id=trial.trial_id))

    def pause_trial(self, trial: Trial) -> None:
        self.actions.append(p.Pause(trial_id=trial.trial_id))

    def resume_trial(self, trial: Trial) -> None:
        self.actions.append(p.Resume(trial.trial_id))

    def clone_trial(self, trial: Trial, checkpoint: TrialCheckpoint, config: dict[str, Any]) -> None:
        self.actions.append(
            p.Clone(trial.trial_id, to_checkpoint_snapshot(checkpoint), copy_containers(config))
        )

    def request_checkpoint(self, trial: Trial) -> None:
        self.actions.append(p.Continue(save_checkpoint=True))

    def keep_checkpoint(self, checkpoint: TrialCheckpoint) -> None:
        self.actions.append(p.RetainCheckpoint(to_checkpoint_snapshot(checkpoint)))

    def release_checkpoint(self, checkpoint: TrialCheckpoint) -> None:
        self.actions.append(p.ReleaseCheckpoint(to_checkpoint_snapshot(checkpoint)))


class SchedulerPolicy(Policy):
    """Lets a trial scheduler decide about the trials that the `inner` policy starts.

    The scheduler receives mirrored trials. A config that it modifies becomes a `Clone` action.
    """

    def __init__(self, inner: Policy, scheduler: TrialScheduler, trainable_name: str) -> None:
        self._inner = inner
        self._scheduler = scheduler
        self._trainable_name = trainable_name
        self._controller = _SchedulerController()
        self._last_configs: dict[str, dict[str, Any]] = {}  # Copies, to detect modifications.

    def choose_action(self, snapshot: Snapshot) -> Actions:
        controller = self._update_controller(snapshot)
        if controller.get_trials_in(Trial.PAUSED):
            trial = self._scheduler.choose_trial_to_run(controller)
            if trial is not None and trial.status == Trial.PAUSED:
                controller.resume_trial(trial)
                return self._collect_actions(None)
        actions = to_action_list(self._inner.choose_action(snapshot))
        if actions and isinstance(start := actions[0], p.Start):
            actions[0] = self._add_new_trial(cast(ExperimentSnapshot, snapshot), start)
        return actions + self._collect_actions(None)

    def handle_report(self, snapshot: Snapshot, trial: TrialSnapshot) -> Actions:
        controller = self._update_controller(snapshot)
        self._inner.handle_report(snapshot, trial)
        mirrored_trial = controller.mirror.trials_by_id[trial.trial_id]
        result = mirrored_trial.last_result = dict(trial.last_result)
        decision = self._scheduler.on_trial_result(controller, mirrored_trial, result)
        if result.get("should_checkpoint"):
            controller.request_checkpoint(mirrored_trial)
        if decision == TrialScheduler.STOP:
            controller.stop_trial(mirrored_trial)
        elif decision == TrialScheduler.PAUSE:
            controller.pause_trial(mirrored_trial)
        elif decision not in (TrialScheduler.CONTINUE, TrialScheduler.NOOP):
            raise ValueError(
                f"{type(self._scheduler).__name__}.on_trial_result returned {decision!r}. "
                "Return TrialScheduler.CONTINUE, PAUSE or STOP."
            )
        return self._collect_actions(trial)

    def handle_trial_end(self, snapshot: Snapshot, trial: TrialSnapshot) -> Actions:
        controller = self._update_controller(snapshot)
        self._inner.handle_trial_end(snapshot, trial)
        mirrored_trial = controller.mirror.trials_by_id[trial.trial_id]
        if trial.status is TrialStatus.ERROR:
            self._scheduler.on_trial_error(controller, mirrored_trial)
        elif cast(ExperimentSnapshot, snapshot).previous_status == Trial.RUNNING:
            self._scheduler.on_trial_complete(controller, mirrored_trial, dict(trial.last_result))
        else:
            self._scheduler.on_trial_remove(controller, mirrored_trial)
        self._last_configs.pop(trial.trial_id, None)
        return self._collect_actions(None)

    def handle_notification(
        self, snapshot: Snapshot, notification: Notification, trial: TrialSnapshot | None
    ) -> Actions:
        controller, scheduler = self._update_controller(snapshot), self._scheduler
        self._inner.handle_notification(snapshot, notification, trial)
        mirrored_trial: Any = trial and controller.mirror.trials_by_id[trial.trial_id]
        match notification:
            case Notification.TRIAL_ADDED if snapshot.is_replay:
                recorded_config = copy_containers(mirrored_trial.config)
                scheduler.on_trial_add(controller, mirrored_trial)
                mirrored_trial.config = recorded_config
                self._remember_config(mirrored_trial)
            case Notification.TRIAL_REOPENED:
                scheduler.on_trial_add(controller, mirrored_trial)
            case Notification.TRIAL_PAUSED:
                scheduler.on_trial_pause(controller, mirrored_trial)
            case Notification.CHECKPOINT_SAVED:
                scheduler.on_checkpoint(controller, mirrored_trial, mirrored_trial.checkpoint)
            case Notification.SEARCH_ENDED:
                scheduler.on_search_end(controller)
            case Notification.IDLE:
                scheduler.on_idle(controller)
        return self._collect_actions(trial)

    def _update_controller(self, snapshot: Snapshot) -> _SchedulerController:
        controller = self._controller
        controller.replaying, controller.search_ended = snapshot.is_replay, snapshot.search_ended
        for attributes in cast(ExperimentSnapshot, snapshot).changed_attributes:
            known_trial = controller.mirror.trials_by_id.get(attributes["trial_id"])
            old_config = known_trial and known_trial.config
            trial = controller.mirror.update_trial(attributes)
            if trial.config is not old_config:
                self._remember_config(trial)
        return controller

    def _add_new_trial(self, snapshot: ExperimentSnapshot, start: p.Start) -> p.Start:
        """Call `on_trial_add` before the trial is recorded, since the hook may complete its config."""
        trial = Trial(snapshot.next_trial_id, start.config, self._trainable_name, snapshot.next_trial_index)
        trial.group = start.group
        suggested_keys = set(flatten_dict(trial.config))
        self._controller.mirror.insert_trial(trial)
        self._scheduler.on_trial_add(self._controller, trial)
        added_values = {
            k: value for k, value in flatten_dict(trial.config).items() if k not in suggested_keys
        }
        return replace(start, config=copy_containers(trial.config), varied={**start.varied, **added_values})

    def _remember_config(self, trial: Trial) -> None:
        self._last_configs[trial.trial_id] = copy_containers(trial.config)

    def _collect_actions(self, subject: TrialSnapshot | None) -> list[p.Action]:
        """Return the hooks' requests, after the config changes of `subject` and of the trials to resume."""
        actions, self._controller.actions = self._controller.actions, []
        trial_ids = [action.trial_id for action in actions if isinstance(action, p.Resume)]
        for trial_id in [subject.trial_id, *trial_ids] if subject else trial_ids:
            trial = self._controller.mirror.trials_by_id[trial_id]
            if not has_same_items(trial.config, self._last_configs.get(trial_id, trial.config)):
                self._remember_config(trial)
                actions.insert(0, p.Clone(trial_id, None, copy_containers(trial.config)))
        return actions


class StopperPolicy(Policy):
    """Adds the decisions of a stopper, or of a `stop=` function, to those of the `inner` policy."""

    def __init__(self, inner: Policy, stopper: StopFunction) -> None:
        self._inner = inner
        self._stopper = stopper
        self._stop_all: Callable[[], bool] | None = getattr(stopper, "stop_all", None)
        self._has_stopped_all = False

    def should_stop_all(self) -> bool:
        """Return whether the stopper's `stop_all` is true, or has been."""
        self._has_stopped_all = self._has_stopped_all or bool(self._stop_all and self._stop_all())
        return self._has_stopped_all

    def choose_action(self, snapshot: Snapshot) -> Actions:
        return p.StopAll() if self.should_stop_all() else self._inner.choose_action(snapshot)

    def handle_report(self, snapshot: Snapshot, trial: TrialSnapshot) -> Actions:
        if not self._stopper(trial.trial_id, dict(trial.last_result)):
            return self._append_stop_all(snapshot, self._inner.handle_report(snapshot, trial))
        actions = self._inner.handle_report(
            snapshot, replace(trial, last_result={**trial.last_result, "done": True})
        )
        return self._append_stop_all(snapshot, [p.Stop("stop_condition"), *to_action_list(actions)])

    def handle_trial_end(self, snapshot: Snapshot, trial: TrialSnapshot) -> Actions:
        return self._append_stop_all(snapshot, self._inner.handle_trial_end(snapshot, trial))

    def handle_notification(
        self, snapshot: Snapshot, notification: Notification, trial: TrialSnapshot | None
    ) -> Actions:
        actions = self._inner.handle_notification(snapshot, notification, trial)
        return (
            self._append_stop_all(snapshot, actions) if notification is Notification.FIT_STARTED else actions
        )

    def _append_stop_all(self, snapshot: Snapshot, actions: Actions) -> Actions:
        if snapshot.is_replay or not self.should_stop_all():
            return actions
        return [*to_action_list(actions), p.StopAll()]
