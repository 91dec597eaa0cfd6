"""Distributes calls over a set of actors."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from runtime.api.actors import READY_METHOD, ActorHandle
from runtime.api.refs import ObjectRef, get
from runtime.api.session import get_active_time, get_client
from runtime.api.waiting import wait
from runtime.exceptions import RayError
from runtime.protocol.records import ValueKind

type _Refs = ObjectRef[Any] | list[ObjectRef[Any]]  # A list for a method with several returns.
type _Submit = Callable[[ActorHandle, Any], _Refs]


class _RunningCall(NamedTuple):
    actor: ActorHandle
    number: int  # In order of submission.
    refs: _Refs


class ActorPool:
    """Gives each value to a free actor that has started, so a pool larger than the machine still finishes.

    An actor that has died leaves the pool.
    """

    def __init__(self, actors: Iterable[ActorHandle]) -> None:
        self._idle_actors: deque[ActorHandle] = deque()
        self._starting_actors: dict[ObjectRef[Any], ActorHandle] = {}  # By the reference of a ping.
        self._failed_actors: set[ActorHandle] = set()  # Their last call has failed, so they may be dead.
        self._running_calls: dict[ObjectRef[Any], _RunningCall] = {}  # By their first reference.
        self._backlog: deque[tuple[_Submit, Any]] = deque()
        self._finished_refs: dict[int, _Refs] = {}  # By call number, in order of completion.
        self._call_count = 0
        self._next_number = 0  # Every earlier result has been returned or dropped.
        for actor in actors:
            self.push(actor)

    def map(self, fn: _Submit, values: Iterable[Any]) -> Iterator[Any]:
        """Submit `fn(actor, value)` for each value, and iterate over the results in the order of `values`."""
        return self._map_values(fn, values, self.get_next)

    def map_unordered(self, fn: _Submit, values: Iterable[Any]) -> Iterator[Any]:
        """Like `map`, in order of completion."""
        return self._map_values(fn, values, self.get_next_unordered)

    def submit(self, fn: _Submit, value: Any) -> None:
        """Call `fn(actor, value)`, which submits one call, as soon as an actor is free."""
        self._backlog.append((fn, value))
        self._dispatch_backlog()
        if self._backlog and self._starting_actors:
            # With no call running, wait for an actor, or nothing would run until a result is requested.
            self._collect_ready(0 if self._running_calls else None)

    def has_next(self) -> bool:
        """Return whether a submitted value's result has not been returned yet."""
        return bool(self._backlog or self._running_calls or self._finished_refs)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Return the result of the earliest submission. With `ignore_if_timedout`, a timeout drops it."""
        return self._pop_result(self._find_earliest_result, timeout, ignore_if_timedout)

    def get_next_unordered(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Like `get_next`, but return whichever result is ready first."""
        return self._pop_result(lambda: next(iter(self._finished_refs), None), timeout, ignore_if_timedout)

    def has_free(self) -> bool:
        """Return whether an actor has no value assigned to it."""
        return len(self._idle_actors) + len(self._starting_actors) > len(self._backlog)

    def pop_idle(self) -> ActorHandle | None:
        """Remove and return a free actor, or return None if there is none."""
        if not self.has_free():
            return None
        return self._idle_actors.pop() if self._idle_actors else self._starting_actors.popitem()[1]

    def push(self, actor: ActorHandle) -> None:
        """Add an actor. Raises ValueError if it is already in the pool."""
        busy_actors = (call.actor for call in self._running_calls.values())
        if actor in (*self._idle_actors, *self._starting_actors.values(), *busy_actors):
            raise ValueError(f"{actor} already belongs to this ActorPool.")
        self._ping_actor(actor)

    def _ping_actor(self, actor: ActorHandle) -> None:
        self._starting_actors[getattr(actor, READY_METHOD).remote()] = actor

    def _map_values(self, fn: _Submit, values: Iterable[Any], get_result: Callable[[], Any]) -> Iterator[Any]:
        # As on Ray, earlier submissions still run, but their results are dropped.
        while self._backlog or self._running_calls:
            self._abandon_earliest_call() if self._running_calls else self._collect_ready(None)
        self._finished_refs.clear()
        for value in values:
            self.submit(fn, value)

        def iterate_results() -> Iterator[Any]:
            while self.has_next():
                yield get_result()

        return iterate_results()

    def _find_earliest_result(self) -> int | None:
        running_numbers = {call.number for call in self._running_calls.values()}
        while self._next_number < self._call_count and self._next_number not in running_numbers:
            if self._next_number in self._finished_refs:
                return self._next_number
            self._next_number += 1
        return None

    def _pop_result(self, find_result: Callable[[], int | None], timeout: float | None, abandon: bool) -> Any:
        if not self.has_next():
            raise StopIteration("No more results to get.")
        deadline = None if timeout is None else get_active_time() + timeout
        while (number := find_result()) is None:
            if not self._collect_ready(None if deadline is None else max(0, deadline - get_active_time())):
                if abandon and self._running_calls:
                    self._abandon_earliest_call()
                raise TimeoutError(f"Timed out waiting for result, with timeout={timeout}.")
        return get(self._finished_refs.pop(number))

    def _abandon_earliest_call(self) -> None:
        self._idle_actors.append(self._running_calls.pop(next(iter(self._running_calls))).actor)
        self._dispatch_backlog()

    def _collect_ready(self, timeout: float | None) -> bool:
        """Wait for an actor to start or to finish a call. Return False after `timeout`."""
        if not (self._running_calls or self._starting_actors):
            raise RuntimeError("The pool has submitted values, but no live actor. Add one with push().")
        ready_refs, _ = wait([*self._starting_actors, *self._running_calls], timeout=timeout)
        for ref in ready_refs:
            if ref in self._running_calls:
                self._handle_call_end(ref)
            else:
                self._handle_ping(ref)
        self._dispatch_backlog()
        return bool(ready_refs)

    def _handle_call_end(self, ref: ObjectRef[Any]) -> None:
        call = self._running_calls.pop(ref)
        self._finished_refs[call.number] = call.refs
        value = get_client().references.cached_values[ref.id]
        if value and value.kind is ValueKind.FAILED:
            self._failed_actors.add(call.actor)
            self._ping_actor(call.actor)
        else:
            self._idle_actors.append(call.actor)

    def _handle_ping(self, ref: ObjectRef[Any]) -> None:
        actor = self._starting_actors.pop(ref)
        has_failed = actor in self._failed_actors
        self._failed_actors.discard(actor)
        try:
            get(ref)
        except RayError:
            if has_failed:
                return
            # An actor that could not start gets one call, whose result reports the cause.
        self._idle_actors.append(actor)

    def _dispatch_backlog(self) -> None:
        while self._idle_actors and self._backlog:
            fn, value = self._backlog.popleft()
            refs = fn(self._idle_actors[0], value)
            first_ref = refs[0] if isinstance(refs, list) else refs
            self._running_calls[first_ref] = _RunningCall(self._idle_actors.popleft(), self._call_count, refs)
            self._call_count += 1
