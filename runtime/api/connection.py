"""A process's socket to the node, shared by its threads. Whichever thread waits does the reading."""

import gc
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING, Any, Concatenate

from runtime.api.threads import AsyncWait, has_child_processes, is_user_thread
from runtime.exceptions import DeadlockError, RaySystemError
from runtime.protocol import wire
from runtime.protocol.clock import RunClock
from runtime.protocol.messages import (
    CLIENT_DECODER,
    ActorReply,
    AnswerReply,
    Probe,
    ProbeResponse,
    RaiseDeadlock,
    Reply,
    Request,
    SetWaiting,
    Subscribe,
    ToNode,
    UpdateReferences,
    ValuesReply,
    Wake,
)

if TYPE_CHECKING:
    from concurrent.futures import Future

_MAX_AWAITED_IDS = 1000  # For each wait, in a `ProbeResponse`.
_MIN_STALL_SECONDS = 0.25  # A younger wait may have begun after the probe was sent.
_MAX_POLL_SECONDS = 86400
# `acquired += map(lock.acquire, _NON_BLOCKING)` acquires a lock and records that in one C call.
# After a plain call, KeyboardInterrupt could come before the assignment, and the lock would stay held.
_NON_BLOCKING = (False,)


class _Waiter:
    __slots__ = ("awaited_ids", "deadlock_message", "has_timeout", "start_time")

    def __init__(self, awaited_ids: Iterable[int] | None, has_timeout: bool) -> None:
        self.awaited_ids = awaited_ids  # None for a wait that is internal to the runtime.
        self.has_timeout = has_timeout
        self.start_time = monotonic()
        self.deadlock_message = ""


class Connection:
    """Sends messages, and calls `handlers` for received ones while a thread is in `wait_until`."""

    def __init__(self, sock: socket.socket, clock: RunClock) -> None:
        self.handlers: dict[type, Callable[[Any], object]] = {
            **dict.fromkeys((Reply, ValuesReply, ActorReply, AnswerReply), self._handle_reply),
            Probe: self._handle_probe,
            RaiseDeadlock: self._handle_deadlock,
            Wake: lambda _: None,
        }
        self.clock = clock
        self.close_reason = ""
        self.holds_cpus = False
        self.has_async_tasks: Callable[[], bool] = lambda: False
        # Called in a stall. Returns whether it has resumed a generator that was throttled.
        self.resume_streams: Callable[[], bool] = lambda: False
        # The update precedes whatever is sent after it, and is repeated until `confirm_references` is called.
        self.get_reference_update: Callable[[], UpdateReferences | None] = lambda: None
        self.confirm_references: Callable[[], None] = lambda: None
        self.async_waits: dict[Future[Any], AsyncWait] = {}
        self.send_lock = threading.RLock()
        self.new_request_id = count(1).__next__
        self._sock = sock
        self._receiver = wire.Receiver(sock, CLIENT_DECODER)
        self._outbox: deque[ToNode | None] = deque()
        self._is_flushing = False
        self._read_lock = threading.RLock()
        self._read_ended = threading.Condition()
        self._read_count = 0
        self._was_read_interrupted = False  # If so, the receiver may hold data that it has not decoded.
        self._waiters: dict[threading.Thread, _Waiter] = {}
        self._cpu_releasers: set[object] = set()
        self._replies: dict[int, Reply] = {}
        self._abandoned_request_ids: set[int] = set()
        self._probe_round = 0

    def send(self, message: ToNode) -> None:
        """Send `message`. It has left the process when this returns."""
        with self.send_lock:
            self._outbox.append(message)
            self._flush_messages()
        if self._outbox:
            self.send_soon(None)

    def send_soon(self, message: ToNode | None) -> None:
        """Send without waiting for another sender or raising, as finalizers and signal handlers must.

        With None, send only the pending reference update.
        """
        if self.close_reason:
            return
        self._outbox.append(message)
        while self._outbox and not self.close_reason:
            acquired: list[bool] = []
            try:
                acquired += map(self.send_lock.acquire, _NON_BLOCKING)
                if not acquired[0] or self._is_flushing:
                    return
                self._flush_messages()
            except RaySystemError:
                return
            finally:
                if True in acquired:
                    self.send_lock.release()

    def wake_reader(self) -> None:
        """Make every waiting thread evaluate its condition again."""
        self.send_soon(Wake())

    def request[**P](
        self, request_type: Callable[Concatenate[int, P], Request], *args: P.args, **kwargs: P.kwargs
    ) -> Reply:
        """Send a request that the node can answer at once, and return its reply."""
        request_id = self.new_request_id()
        self.send(request_type(request_id, *args, **kwargs))
        return self.wait_for_reply(request_id)

    def request_with_timeout(self, request: Request, timeout: float | None) -> Reply | None:
        """Send a request whose reply may depend on another machine. Return None after `timeout`."""
        self.send(request)
        try:
            if not self.wait_until(lambda: request.request_id in self._replies, timeout):
                self.synchronize()
        finally:
            reply = self._abandon_request(request.request_id)
        return reply

    def wait_for_reply(self, request_id: int, awaited_ids: Iterable[int] | None = None) -> Reply:
        """Wait for the reply to a request that has been sent."""
        try:
            self.wait_until(lambda: request_id in self._replies, awaited_ids=awaited_ids)
        except BaseException:
            self._abandon_request(request_id)
            raise
        return self._replies.pop(request_id)

    def wait_until(
        self,
        condition: Callable[[], object],
        timeout: float | None = None,
        awaited_ids: Iterable[int] | None = None,
        release_cpus: bool = False,
    ) -> bool:
        """Handle messages until `condition()`, or return False after `timeout` on the run's clock.

        A wait with `awaited_ids` is the user's, and can raise DeadlockError.
        """
        if condition():
            return True
        waiter = _Waiter(awaited_ids, has_timeout=timeout is not None)
        thread = threading.current_thread()
        remaining = timeout
        deadline = self.clock.get_time() + timeout if timeout else 0.0
        outer_waiter = self._waiters.get(thread)  # A signal handler or finalizer has interrupted that wait.
        try:
            self._waiters[thread] = waiter
            if release_cpus := release_cpus and self.holds_cpus:
                self.release_cpus(waiter)
            while True:
                self._read_or_wait(condition, remaining)
                if condition():
                    return True
                if self._probe_round:
                    self._answer_probe()
                if waiter.deadlock_message:
                    raise DeadlockError(waiter.deadlock_message)
                if timeout == 0 or (timeout and (remaining := deadline - self.clock.get_time()) <= 0):
                    return False
        finally:
            if outer_waiter:
                self._waiters[thread] = outer_waiter
                self.wake_reader()  # This wait may have read the message that the outer one is blocked on.
            else:
                self._waiters.pop(thread, None)
            if release_cpus:
                self.reclaim_cpus(waiter)
            if self._probe_round:
                self._answer_probe()

    def poll(self) -> None:
        """Handle the messages that have arrived."""
        self.wait_until(lambda: False, timeout=0)

    def synchronize(self) -> None:
        """Handle every message that the node has sent so far, including those still in transit."""
        self.request(Subscribe, [])

    def release_cpus(self, releaser: object) -> None:
        """Release the running task's CPUs until every `releaser` has been passed to `reclaim_cpus`."""
        if self.holds_cpus:
            with self.send_lock:
                self._cpu_releasers.add(releaser)
                self.send(SetWaiting(True))

    def reclaim_cpus(self, releaser: object) -> None:
        """Undo `release_cpus`."""
        if releaser in self._cpu_releasers:
            with self.send_lock:
                self._cpu_releasers.discard(releaser)
                if not self._cpu_releasers:
                    self.send_soon(SetWaiting(False))

    def clear_cpu_releasers(self) -> None:
        """Forget the waits that the previous task left open."""
        self._cpu_releasers.clear()

    def close(self, reason: str, shutdown_socket: bool = True) -> None:
        """Make later calls raise `reason`. A forked child must not shut down its parent's socket."""
        self.close_reason = self.close_reason or reason
        if shutdown_socket:
            with suppress(OSError):  # macOS refuses once the peer has disconnected.
                self._sock.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is reading.
            with self._read_lock, self.send_lock:
                self._receiver.close()
        else:
            self._receiver.close()

    def _flush_messages(self) -> None:
        if self._is_flushing:
            return  # A finalizer or signal handler has interrupted the loop below, which will send this too.
        try:
            self._is_flushing = True
            while self._outbox:
                if self.close_reason:
                    raise RaySystemError(self.close_reason)
                messages = []
                while self._outbox:
                    if message := self._outbox.popleft():
                        messages.append(message)
                if update := self.get_reference_update():
                    wire.send(self._sock, [update, *messages])
                    self.confirm_references()
                elif messages:
                    wire.send(self._sock, messages)
        except ConnectionError:
            raise self._record_disconnection() from None
        finally:
            self._is_flushing = False

    def _read_or_wait(self, condition: Callable[[], object], timeout: float | None) -> None:
        """Read once, or wait for the thread that is reading."""
        read_count = self._read_count
        acquired: list[bool] = []
        try:
            acquired += map(self._read_lock.acquire, _NON_BLOCKING)
            if acquired[0]:
                if not condition():
                    self._read_messages(timeout)
                return
        finally:
            if True in acquired:
                try:
                    self._read_lock.release()
                finally:
                    self._read_count += 1
                    if len(self._waiters) > 1:
                        with self._read_ended:
                            self._read_ended.notify_all()
        with self._read_ended:
            if read_count == self._read_count and not condition():
                self._read_ended.wait(None if timeout is None else min(timeout, _MAX_POLL_SECONDS))

    def _read_messages(self, timeout: float | None) -> None:
        if self.close_reason:
            raise RaySystemError(self.close_reason)
        messages = self._receiver.messages
        try:
            if self._was_read_interrupted:
                self._receiver.decode_chunks()
            self._was_read_interrupted = True
            if timeout is None and not messages:
                self._receiver.read()
            elif timeout is not None:
                poller = select.poll()
                poller.register(self._sock, select.POLLIN)
                while not messages and poller.poll(min(timeout, _MAX_POLL_SECONDS) * 1000):
                    self._receiver.read()
                    timeout = 0
            self._was_read_interrupted = False
        except EOFError:
            raise self._record_disconnection() from None
        except OSError:
            if self.close_reason:
                raise RaySystemError(self.close_reason) from None
            raise
        while messages:
            message = messages[0]
            self.handlers[type(message)](message)
            if messages and messages[0] is message:
                messages.popleft()  # Only now, so that Ctrl-C cannot lose it.

    def _record_disconnection(self) -> RaySystemError:
        self.close_reason = self.close_reason or (
            "The runtime's node process has died, and the run's tasks, actors and objects with it. "
            "Call shutdown(), then init() for a new run."
        )
        return RaySystemError(self.close_reason)

    def _abandon_request(self, request_id: int) -> Reply | None:
        """Return the reply if it has arrived. A later one is dropped, since it may hold memory."""
        if request_id not in self._replies:
            self._abandoned_request_ids.add(request_id)
        return self._replies.pop(request_id, None)

    def _handle_reply(self, reply: Reply) -> None:
        if reply.request_id in self._abandoned_request_ids:
            self._abandoned_request_ids.remove(reply.request_id)
        else:
            self._replies[reply.request_id] = reply

    def _handle_probe(self, probe: Probe) -> None:
        self._probe_round = probe.round

    def _answer_probe(self) -> None:
        probe_round, self._probe_round = self._probe_round, 0
        is_stalled, awaited_ids = False, None
        try:
            waiters = [waiter for waiter in list(self._waiters.values()) if waiter.awaited_ids is not None]
            is_blocked = any(waiter.start_time < monotonic() - _MIN_STALL_SECONDS for waiter in waiters)
            is_resumed = (is_blocked or self.async_waits) and self.resume_streams()
            if not is_resumed and self._is_stalled():
                gc.collect()  # A cycle may hold the last handle to the actor that everything waits for.
                is_stalled = True
            waits = [list(waiter.awaited_ids or ()) for waiter in waiters]
            waits += [[wait.object_id] for wait in list(self.async_waits.values())]
            if waits:
                awaited_ids = [object_id for wait in waits for object_id in wait[:_MAX_AWAITED_IDS]]
        finally:  # The node sends no further probe until this one is answered.
            self.send_soon(ProbeResponse(probe_round, is_stalled, awaited_ids))

    def _is_stalled(self) -> bool:
        waiters = dict(self._waiters)
        latest_start = monotonic() - _MIN_STALL_SECONDS
        async_waits = {wait.thread: wait for wait in list(self.async_waits.values())}
        waiting_threads = waiters.keys() | {
            thread for thread, wait in async_waits.items() if wait.is_loop_idle()
        }
        return not (
            any(waiter.has_timeout or waiter.start_time > latest_start for waiter in waiters.values())
            or any(
                thread not in waiting_threads and is_user_thread(thread) for thread in threading.enumerate()
            )
            or self.has_async_tasks()
            or has_child_processes()
        )

    def _handle_deadlock(self, deadlock: RaiseDeadlock) -> None:
        for waiter in list(self._waiters.values()):
            if waiter.awaited_ids is not None:
                waiter.deadlock_message = deadlock.message
                return
        for future in list(self.async_waits):
            with suppress(Exception):  # It has just been cancelled.
                future.set_exception(DeadlockError(deadlock.message))
