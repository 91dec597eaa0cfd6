"""Tracks a fit's progress incrementally, at a cost that doesn't grow with its number of trials."""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tuner.core import records
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.results.ranking import find_best_trial, get_scores, get_trial_score
from tuner.ui import text
from tuner.ui.trial_status import (
    STATUS_LABELS,
    get_full_length,
    get_sort_key,
    get_status_label,
    get_varied_parameters,
)

_UNFINISHED_STATUSES = (Trial.RUNNING, Trial.PAUSED, Trial.PENDING, Trial.INTERRUPTED)


class Progress(NamedTuple):
    """A fit's progress as plain data, which a nested fit sends to the driver."""

    path: str
    name: str
    counts: dict[str, int]  # By status label. "waiting" includes the trials that don't exist yet.
    total: int | None
    elapsed_s: float
    remaining_s: float | None
    end_reason: str | None
    metric: str | None
    mode: str | None
    best_score: float | None = None
    best_trial_id: str = ""
    best_parameters: str = ""

    @property
    def finished_count(self) -> int:
        """The trials that will not run again."""
        return sum(self.counts.get(label, 0) for label in ("done", "pruned", "stopped", "failed"))


class ProgressTracker:
    """The thread that changes `state` calls `handle_records`. One other thread at a time may call the rest."""

    def __init__(
        self,
        state: ExperimentState,
        *,
        metric: str | None = None,
        mode: str | None = None,
        row_count: int = 10,
        budget_used_s: float = 0.0,
    ) -> None:
        self.state = state
        self.metric, self.mode = metric or state.fit.metric, mode or state.fit.mode
        self.full_length = 0
        self._row_count = row_count
        self._budget_used_s = budget_used_s  # By earlier fits of the experiment.
        self._unprocessed_trials = deque(trial for trial in state.trials if trial.is_finished())
        self._top_finished_trials: list[Trial] = []
        self._excluded_trials = [trial for trial in state.trials if trial.is_excluded]
        # The ids of trials that were stopped from outside, and by a policy after each number of reports.
        self._stopped_ids: set[str] = set()
        self._policy_stopped_ids: defaultdict[int, set[str]] = defaultdict(set)
        self._finished_count = 0  # In this fit.
        self._last_finish_time = state.fit.time

    def handle_records(self, new_records: Sequence[records.Record]) -> None:
        """Note the trials that `new_records` finish."""
        for record in new_records:
            if type(record) is records.Ended and record.status in (Trial.TERMINATED, Trial.ERROR):
                self._unprocessed_trials.append(self.state.trials_by_id[record.trial])
                self._finished_count += 1
                self._last_finish_time = record.time

    def get_trials(self, status: str) -> list[Trial]:
        """Return the trials with `status`, copied in one step that no other thread can interrupt."""
        return list(self.state.trials_by_status[status].values())

    def get_top_trials(self) -> list[Trial]:
        """Return the best trials, or the first ones if there is no metric."""
        finished = [self._unprocessed_trials.popleft() for _ in range(len(self._unprocessed_trials))]
        finished = [trial for trial in finished if trial.is_finished() and not trial.is_removed]
        unfinished = [trial for status in _UNFINISHED_STATUSES for trial in self.get_trials(status)]
        unfinished = [trial for trial in unfinished if not trial.is_removed]
        self.full_length = max(self.full_length, get_full_length([*finished, *unfinished]))
        for trial in finished:
            label = get_status_label(trial, trial.position + 1)
            if label == "stopped":
                self._stopped_ids.add(trial.trial_id)
            elif label == "pruned":
                self._policy_stopped_ids[trial.position].add(trial.trial_id)
        self._top_finished_trials = self._select_top_trials(self._top_finished_trials, finished)
        return self._select_top_trials(self._top_finished_trials, unfinished)

    def _select_top_trials(self, *groups: Iterable[Trial]) -> list[Trial]:
        return heapq.nsmallest(
            self._row_count, dict.fromkeys(itertools.chain(*groups)), key=self._get_rank_key
        )

    def _get_rank_key(self, trial: Trial) -> tuple[bool, bool, float, int]:
        is_ranked = not (trial.is_excluded or trial.is_removed)
        score = None
        if self.metric and self.mode and is_ranked:
            score = get_trial_score(trial, self.metric, self.mode, self.state.fit.scope)
        lacks_score, order = get_sort_key(score, self.mode)
        has_failed = trial.failure is not None or trial.stop_reason == "trial_timeout"
        return lacks_score, has_failed and not lacks_score, order, trial.index

    def find_best(self) -> tuple[Trial, float] | None:
        """Return the trial that `get_best_result` would return, and its score or its repeats' mean."""
        best_trial, scope = next(iter(self.get_top_trials()), None), self.state.fit.scope
        if not (self.metric and self.mode and best_trial):
            return None
        repeats = [best_trial]
        if best_trial.group is not None:
            trials = self.state.trials[:]
            best_trial = find_best_trial(trials, self.metric, self.mode, scope) or best_trial
            repeats = [trial for trial in trials if trial.group == best_trial.group]
        scores = [score for score in get_scores(repeats, self.metric, self.mode, scope) if score is not None]
        return (best_trial, sum(scores) / len(scores)) if scores else None

    def get_progress(self, now: float) -> Progress:
        """Return the progress at the Unix time `now`."""
        state, best = self.state, self.find_best()
        counts = {label: len(state.trials_by_status[status]) for status, label in STATUS_LABELS.items()}
        removed_trials = [trial for trial in self._excluded_trials if trial.is_removed]
        for trial in removed_trials:
            counts[STATUS_LABELS[trial.status]] -= 1
        created_count, finished_count = sum(counts.values()), counts["done"] + counts["failed"]
        # Stored trials outside the search space do not count towards the fit's total.
        outside_count = len(self._excluded_trials) - len(removed_trials)
        planned_count = state.fit.total and max(state.fit.total + outside_count, created_count)
        total = created_count if state.search_ended or state.end_reason == "completed" else planned_count
        total = total if total is None or total < 1 << 62 else None  # A grid that can never be finished.
        if total and not state.end_reason:
            counts["waiting"] += total - created_count
        pruned_count = sum(
            len(ids) for length, ids in self._policy_stopped_ids.items() if length < self.full_length
        )
        early_counts = {"pruned": pruned_count, "stopped": len(self._stopped_ids)}
        counts = {"done": 0} | {label: count for label, count in early_counts.items() if count} | counts
        counts["done"] = max(counts["done"] - sum(early_counts.values()), 0)
        progress = Progress(
            state.path,
            state.created.name,
            counts,
            total,
            max(now - state.fit.time, 0),
            None if state.end_reason else self._estimate_remaining_s(now, total and total - finished_count),
            state.end_reason,
            self.metric,
            self.mode,
        )
        if best is None:
            return progress
        trial, score = best
        parameters = text.format_assignments(get_varied_parameters(trial))
        return progress._replace(best_score=score, best_trial_id=trial.trial_id, best_parameters=parameters)

    def _estimate_remaining_s(self, now: float, remaining_count: int | None) -> float | None:
        fit, estimates = self.state.fit, []
        if fit.time_budget_s is not None:
            estimates.append(max(fit.time + fit.time_budget_s - self._budget_used_s - now, 0))
        if remaining_count is not None and self._finished_count:
            estimates.append(
                extrapolate_remaining_s(
                    fit.time, self._last_finish_time, now, self._finished_count, remaining_count
                )
            )
        return min(estimates, default=None)


def extrapolate_remaining_s(
    start_time: float, last_finish_time: float, now: float, finished_count: int, remaining_count: int
) -> float:
    """Return the time left at the mean rate so far. Between finishes it falls by less than one item's duration."""
    mean_duration_s = (last_finish_time - start_time) / finished_count
    return max(remaining_count * mean_duration_s - min(now - last_finish_time, mean_duration_s * 0.9), 0)


def format_counts(counts: Mapping[str, int]) -> str:
    """Return text such as "3 done, 1 failed"."""
    return ", ".join(f"{count} {label}" for label, count in counts.items() if count) or "none done"
