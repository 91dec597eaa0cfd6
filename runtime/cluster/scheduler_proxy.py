"""On a remote node: the `SchedulerInterface` and the console, both forwarded to the driver's node."""

import os
import signal
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from math import inf

from runtime.cluster.file_sync.replica_manager import ReplicaManager
from runtime.cluster.messages import AppendOutput
from runtime.node.loop import AsyncConnection, EventLoop
from runtime.node.output import Console
from runtime.protocol.messages import ActorCallFinished
from runtime.scheduler import events
from runtime.scheduler.memory import get_soft_limit

# Between memory readings while no limit is near, since a thousand machines share one scheduler.
_READING_INTERVAL = 1.0
# A batch system ends a job's processes one by one. If this node is among them within this time, the
# scheduler must see a lost machine, not a crashed task.
_SIGTERM_DELAY = 1.0
# `AttemptStarted` waits this long for another event, so that a short task needs one comm message, not two.
_START_EVENT_DELAY = 0.005


class SchedulerProxy:
    """Sends events in order. A result waits until the files that its task has written have been pushed."""

    def __init__(
        self, loop: EventLoop, connection: AsyncConnection, replicas: ReplicaManager, memory_limit: int
    ) -> None:
        self.is_gpu_requested = False
        self.idle_actor_ids: set[int] = set()  # Known only during shutdown.
        self.memory_limits: dict[int, int] = {}  # The memory= option, by attempt id.
        self._loop, self._connection, self._replicas = loop, connection, replicas
        self._soft_memory_limit = get_soft_limit(memory_limit)
        self._was_above_soft_limit = False
        self._last_reading_time = -inf
        self._client_ids: dict[int, int] = {}  # By attempt id.
        self._delayed_events: dict[int, list[events.MachineEvent]] = {}  # By attempt id, after a SIGTERM.
        self._notice_keys: set[Hashable] = set()
        self._queued_events: deque[events.MachineEvent] = deque()
        self._blocked_event_ids: set[int] = set()  # The `id()` of the queued events whose push is running.

    def send_event(self, event: events.MachineEvent) -> None:
        """Forward `event`, unless it is a repeated notice or a memory reading that cannot matter."""
        match event:
            case events.ClientMessage(message=ActorCallFinished()):
                self._send_after_push(event, None)
                return
            case events.AttemptFinished(attempt_id):
                self._send_after_push(event, self._client_ids[attempt_id])
                return
            case events.AttemptStarted(attempt_id, client_id):
                self._client_ids[attempt_id] = client_id
                if not self._queued_events:
                    self._loop.call_later(_START_EVENT_DELAY, self._send_unblocked_events)
                self._queued_events.append(event)
                return
            case events.ResourcesReleased(attempt_id):
                self._client_ids.pop(attempt_id, None)
                self.memory_limits.pop(attempt_id, None)
                if attempt_id in self._delayed_events:
                    self._delayed_events[attempt_id].append(event)
                    return
            case events.AttemptCrashed(attempt_id, cause) if (
                cause.failure and cause.failure.signal == signal.SIGTERM
            ):
                self._delayed_events[attempt_id] = [event]
                self._loop.call_later(_SIGTERM_DELAY, self._send_delayed_events, attempt_id)
                return
            case events.MemoryMeasured() if not self._is_reading_due(event):
                return
            case events.NoticeRequested(key):
                if key in self._notice_keys:
                    return
                self._notice_keys.add(key)
        self._send_in_order(event)

    def has_queued_gpu_request(self) -> bool:
        """Return whether a queued task requests a GPU, as last reported by the driver's node."""
        return self.is_gpu_requested

    def is_idle_actor(self, client_id: int) -> bool:
        """Return whether the client was an actor with no call in flight when the run began to end."""
        return client_id in self.idle_actor_ids

    def _send_in_order(self, event: events.MachineEvent) -> None:
        self._queued_events.append(event)
        self._send_unblocked_events()

    def _send_after_push(self, event: events.MachineEvent, client_id: int | None) -> None:
        if replicas := self._replicas.get_unpushed_replicas(client_id):
            self._queued_events.append(event)
            self._blocked_event_ids.add(id(event))
            self._send_unblocked_events()
            self._replicas.push_replicas(replicas, partial(self._unblock_event, event))
        else:
            self._send_in_order(event)

    def _unblock_event(self, event: events.MachineEvent) -> None:
        self._blocked_event_ids.remove(id(event))
        self._send_unblocked_events()

    def _send_unblocked_events(self) -> None:
        while self._queued_events and id(self._queued_events[0]) not in self._blocked_event_ids:
            self._connection.send(self._queued_events.popleft())

    def _send_delayed_events(self, attempt_id: int) -> None:
        for event in self._delayed_events.pop(attempt_id):
            self._send_in_order(event)

    def _is_reading_due(self, reading: events.MemoryMeasured) -> bool:
        is_above_soft_limit = reading.total_bytes > self._soft_memory_limit
        usage = reading.bytes_by_attempt
        is_due = (
            is_above_soft_limit
            or self._was_above_soft_limit
            or self._loop.now >= self._last_reading_time + _READING_INTERVAL
            or any(usage.get(attempt_id, 0) > limit for attempt_id, limit in self.memory_limits.items())
        )
        if is_due:
            self._was_above_soft_limit, self._last_reading_time = is_above_soft_limit, self._loop.now
        return is_due


class RemoteConsole(Console):
    """A console whose connection leads to the driver's node."""

    def print_notice(self, text: str) -> None:
        """Print a message of the runtime, with this machine's name."""
        super().print_notice(f"(on {os.uname().nodename}) {text}")

    def open_output_file(self, path: str) -> Callable[[bytes], object]:
        """Return a function that appends to `path` on the driver's machine."""
        return lambda data: self.connection.send(AppendOutput(path, data))
