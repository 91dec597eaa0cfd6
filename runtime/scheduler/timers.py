"""The scheduler's clock and deadlines. Time arrives in events."""

from collections.abc import Iterator
from enum import StrEnum, auto
from math import inf


class TimerKind(StrEnum):
    """What happens when a timer expires."""

    TASK_TIMEOUT = auto()  # Keyed by task id.
    UNBLOCK = auto()  # Keyed by attempt id: it has run without waiting for long enough to count as running.
    PLACEMENT = auto()  # A queued task may be able to start.
    PERIODIC_CHECK = auto()  # For stalls, long waits and infeasible requests.


class Timers:
    """At most one deadline for each kind and key."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.next_deadline = inf  # A lower bound: cancelling a timer does not raise it.
        self._deadlines: dict[tuple[TimerKind, int], float] = {}

    def set_deadline(self, deadline: float, kind: TimerKind, key: int = 0) -> None:
        """Start the timer, or move it to `deadline`."""
        self._deadlines[kind, key] = deadline
        if deadline < self.next_deadline:
            self.next_deadline = deadline

    def cancel(self, kind: TimerKind, key: int = 0) -> float | None:
        """Remove the timer, and return its deadline if it was set."""
        return self._deadlines.pop((kind, key), None)

    def postpone(self, kind: TimerKind, seconds: float) -> None:
        """Move every timer of this kind later."""
        for key in self.get_keys(kind):
            self._deadlines[kind, key] += seconds

    def get_keys(self, kind: TimerKind) -> list[int]:
        """Return the keys of the timers of this kind."""
        return [key for timer_kind, key in self._deadlines if timer_kind is kind]

    def has_pending_change(self) -> bool:
        """Return whether a timer is set whose expiry could end a stall."""
        return any(kind is not TimerKind.PERIODIC_CHECK for kind, _ in self._deadlines)

    def pop_expired(self) -> Iterator[tuple[TimerKind, int]]:
        """Remove and yield each expired timer. The caller may set and cancel timers meanwhile."""
        for timer in [timer for timer, deadline in self._deadlines.items() if deadline <= self.now]:
            if self._deadlines.get(timer, inf) <= self.now:
                del self._deadlines[timer]
                yield timer
        self.next_deadline = min(self._deadlines.values(), default=inf)
