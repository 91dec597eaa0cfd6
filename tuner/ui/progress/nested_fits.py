"""The driver's record of the fits that run in its tasks, actors and trials."""

from typing import Any, NamedTuple

from tuner.ui.progress import frames, summary
from tuner.ui.progress.tracker import Progress, extrapolate_remaining_s


class FirstError(NamedTuple):
    """A nested fit's first failure. The driver prints `message` once for each `kind`."""

    kind: str
    message: str


class FailureCount(NamedTuple):
    """How many trials of a nested fit failed for `cause`, and one of their messages."""

    cause: str
    message: str
    trial_count: int


class FitUpdate(NamedTuple):
    """What a nested fit sends to the driver. Only the last one has `failure_counts`."""

    progress: Progress
    pid: int
    task_id: str | None
    parent_path: str | None  # Of the experiment in whose trial it runs.
    first_error: FirstError | None
    failure_counts: list[FailureCount]


class NestedFits:
    """The latest update of each nested fit, by experiment path."""

    def __init__(self, now: float) -> None:
        self.start_time = self.last_update_time = self._last_end_time = now
        self.updates: dict[str, FitUpdate] = {}
        self.active_updates: dict[str, FitUpdate] = {}
        self.printed_error_kinds: set[str] = set()
        self.unfinished_task_count = 0  # Tasks with the same name as one that has started a fit.
        self._unstarted_count = 0
        self._task_ids: set[str | None] = set()
        self._task_names: set[str] = set()

    def apply_update(self, update: FitUpdate, now: float) -> None:
        """Record `update` as its fit's latest."""
        path = update.progress.path
        self.updates[path] = self.active_updates[path] = update
        self.last_update_time = now
        self._task_ids.add(update.task_id)
        if update.progress.end_reason:
            del self.active_updates[path]
            self._last_end_time = now

    def apply_run_state(self, run: dict[str, Any], earlier_updates: list[FitUpdate], now: float) -> None:
        """Count the fits still to come, and mark those that died. `earlier_updates` predate `run`."""
        # A fit may outlive its task in a thread, and a cluster's processes are not listed.
        live_ids = {process["pid"] for process in (*run["processes"], *run["actors"])}
        live_ids |= {task["id"] for task in run["tasks"]}
        for update in earlier_updates:
            progress = update.progress
            if (
                live_ids.isdisjoint([update.pid, update.task_id or ""])
                and self.active_updates.get(progress.path) is update
            ):
                counts = {
                    **progress.counts,
                    "running": 0,
                    "waiting": 0,
                    "interrupted": progress.counts["running"],
                }
                self.apply_update(
                    update._replace(progress=progress._replace(end_reason="killed", counts=counts)), now
                )
        self._task_names.update(task["name"] for task in run["tasks"] if task["id"] in self._task_ids)
        task_ids = [task["id"] for task in run["tasks"] if task["name"] in self._task_names]
        self.unfinished_task_count = len(task_ids)
        self._unstarted_count = sum(task_id not in self._task_ids for task_id in task_ids)

    def build_frame(self, driver_fits: list[Progress], now: float) -> frames.Frame:
        """Return the overview of the nested fits and `driver_fits`."""
        fits = [update.progress for update in self.updates.values()]
        ended_count, remaining_s = len(fits) - len(self.active_updates), None
        if ended_count and self._unstarted_count:
            remaining_count = len(self.active_updates) + self._unstarted_count
            remaining_s = extrapolate_remaining_s(
                self.start_time, self._last_end_time, now, ended_count, remaining_count
            )
        elif not self._unstarted_count:
            active_fits = [*driver_fits, *(update.progress for update in self.active_updates.values())]
            remaining_s = max(
                (fit.remaining_s for fit in active_fits if fit.remaining_s is not None), default=None
            )
        return frames.build_overview_frame(
            driver_fits + fits, self._unstarted_count, now - self.start_time, remaining_s
        )

    def format_summary(self) -> str:
        """Return one summary of all nested fits."""
        totals: dict[str, tuple[str, int]] = {}
        for update in self.updates.values():
            for failure in update.failure_counts:
                message, trial_count = totals.get(failure.cause, (failure.message, 0))
                totals[failure.cause] = message, trial_count + failure.trial_count
        fits = [update.progress for update in self.updates.values()]
        causes = sorted(totals.values(), key=lambda total: -total[1])
        return summary.format_nested_summary(fits, self.last_update_time - self.start_time, causes)
