"""Bounded nesting: limits the concurrent instances of one function at one depth, blocked or not."""

from collections.abc import Iterable
from math import inf

from msgspec import Struct

from runtime.scheduler.records import Attempt, Task

# A resumed task counts as blocked for this long. It is also the step between extra instances.
UNBLOCK_DELAY = 0.05
# A resumed child counts as running just after UNBLOCK_DELAY, and its parent must not look idle before that.
_UNBLOCK_MARGIN = 0.01
# The step between extra instances if only some of the started ones wait without an active descendant.
_PARTIAL_WAIT_DELAY = 5.0
_MAX_STALL_INSTANCES = 16  # Extra instances that a stall starts before it is declared a deadlock.


class InstanceGroup(Struct, eq=False):
    """The started instances of one function at one depth."""

    attempts: set[Attempt] = set()
    cpus: int = 0
    blocked_count: int = 0
    busy_count: int = 0  # Instances that have an active descendant.
    changed_at: float = 0.0
    stall_instance_budget: int | None = None  # None until a stall.


class InstanceLimiter:
    """Decides when another instance may start, and tracks which tasks have active descendants."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, int], InstanceGroup] = {}

    def get_group(self, task: Task) -> InstanceGroup | None:
        """Return the started instances of the task's function at its depth. Actors are not limited."""
        return None if task.actor else self._groups.get((task.program.code, task.depth))

    def get_start_time(self, task: Task, total_cpus: int) -> float:
        """Return when `task` may start if nothing changes: 0 unless it would be an extra instance."""
        group, cpus = self.get_group(task), task.request.cpus
        if not group or not cpus or group.cpus + cpus <= total_cpus:
            return 0.0
        if group.stall_instance_budget:
            return group.changed_at
        if not group.blocked_count or group.busy_count == len(group.attempts):
            return inf
        excess_cpus = group.cpus + cpus - total_cpus
        extra_count = -(-excess_cpus // cpus)
        # An instance that polls is never blocked for long, but it has waited since the last change.
        if not group.busy_count and all(
            attempt.is_waiting or attempt.last_wait_time >= group.changed_at for attempt in group.attempts
        ):
            return group.changed_at + extra_count * UNBLOCK_DELAY + _UNBLOCK_MARGIN
        idle_attempts = [
            attempt
            for attempt in group.attempts
            if attempt.is_waiting and not attempt.task.active_child_count
        ]
        if sum(attempt.request.cpus for attempt in idle_attempts) >= excess_cpus:
            return (
                max(attempt.last_wait_time for attempt in idle_attempts) + extra_count * _PARTIAL_WAIT_DELAY
            )
        return inf

    def allow_stall_instances(self, task: Task) -> bool:
        """Let some extra instances start unconditionally. Return False if that was tried since one ended."""
        group = self.get_group(task)
        if not group or group.stall_instance_budget is not None:
            return False
        group.stall_instance_budget = _MAX_STALL_INSTANCES
        return True

    def add_attempt(self, attempt: Attempt, now: float) -> None:
        """Count an attempt that has been allocated resources."""
        task = attempt.task
        if task.actor:
            return
        key = task.program.code, task.depth
        group = self._groups.get(key) or self._groups.setdefault(key, InstanceGroup())
        group.attempts.add(attempt)
        group.cpus += attempt.request.cpus
        group.busy_count += bool(task.active_child_count)
        group.changed_at = now
        if group.stall_instance_budget:
            group.stall_instance_budget -= 1

    def remove_attempt(self, attempt: Attempt, now: float) -> None:
        """Stop counting an attempt that has its outcome."""
        task = attempt.task
        if group := self.get_group(task):
            group.attempts.remove(attempt)
            group.cpus -= attempt.request.cpus
            group.blocked_count -= attempt.is_blocked
            group.busy_count -= bool(task.active_child_count)
            group.changed_at = now
            group.stall_instance_budget = None
            if not group.attempts:
                del self._groups[task.program.code, task.depth]

    def record_blocked_change(self, attempt: Attempt) -> None:
        """Count a change of `attempt.is_blocked`."""
        if group := self.get_group(attempt.task):
            group.blocked_count += 1 if attempt.is_blocked else -1

    def set_active(self, task: Task, is_active: bool, now: float) -> None:
        """Set `task.is_active`, and update its ancestors' `active_child_count`."""
        if task.is_active == is_active:
            return
        task.is_active = is_active
        step = 1 if is_active else -1
        subtree_changed = not task.active_child_count
        while subtree_changed and (parent := task.parent):
            parent.active_child_count += step
            subtree_changed = parent.active_child_count == int(is_active)
            if subtree_changed and parent.attempt and (group := self.get_group(parent)):
                group.busy_count += step
                group.changed_at = now
            subtree_changed = subtree_changed and not parent.is_active
            task = parent

    def check_invariants(self, tasks: Iterable[Task]) -> None:
        """Assert that the groups' running totals match the unfinished `tasks`."""
        expected_groups: dict[tuple[str, int], set[Attempt]] = {}
        busy_tasks: set[Task] = set()
        for task in tasks:
            if task.attempt and not task.actor:
                expected_groups.setdefault((task.program.code, task.depth), set()).add(task.attempt)
            ancestor = task.parent if task.is_active else None
            while ancestor:
                busy_tasks.add(ancestor)
                ancestor = ancestor.parent
        assert expected_groups == {key: group.attempts for key, group in self._groups.items()}
        for group in self._groups.values():
            assert group.cpus == sum(attempt.request.cpus for attempt in group.attempts)
            assert group.blocked_count == sum(attempt.is_blocked for attempt in group.attempts)
            assert group.busy_count == sum(attempt.task in busy_tasks for attempt in group.attempts)
