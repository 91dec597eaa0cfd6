"""The node's event loop, and its connections, which never block."""

import errno
import pickle
import select
import socket
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from runtime.protocol import wire
from runtime.protocol.messages import Reply
from runtime.system import Poller

_MESSAGES_PER_FRAME = 64  # Bounds the descriptors that a reader must hold at once.
_BATCH_DELAY = 0.001
_MAX_UNBATCHED_MESSAGES = 64
_MAX_EVENTS_PER_POLL = 128
_EXHAUSTION_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS, errno.ENOBUFS, errno.ENOMEM)
_SEND_RETRY_DELAY = 0.05


class EventLoop:
    """Calls handlers for readable descriptors and due timers. `now` is the time of the last wake-up."""

    def __init__(self) -> None:
        self.now = monotonic()
        self.unflushed: set[AsyncConnection] = set()
        self._poller = Poller()
        self._handlers: dict[int, Callable[[int], object]] = {}
        self._timers: dict[tuple[Callable[..., object], tuple[Hashable, ...]], float] = {}
        self._next_timer = inf  # Never later than the earliest timer.

    def watch(self, fd: int, handler: Callable[[int], object]) -> None:
        """Call `handler(event_mask)` whenever `fd` is readable."""
        self._handlers[fd] = handler
        self._poller.register(fd, select.POLLIN)

    def watch_writes(self, fd: int, enabled: bool) -> None:
        """Set whether the handler of `fd` is also called when it is writable."""
        self._poller.modify(fd, select.POLLIN | (select.POLLOUT if enabled else 0))

    def unwatch(self, fd: int) -> None:
        """Stop watching `fd`, if it is watched."""
        if self._handlers.pop(fd, None):
            self._poller.unregister(fd)

    def call_at(self, time: float, callback: Callable[..., object], *args: Hashable) -> None:
        """Call `callback(*args)` at `time`, replacing any timer with the same callback and arguments."""
        self._timers[callback, args] = time
        self._next_timer = min(self._next_timer, time)

    def call_later(self, seconds: float, callback: Callable[..., object], *args: Hashable) -> None:
        """Like `call_at`, `seconds` from now."""
        self.call_at(self.now + seconds, callback, *args)

    def cancel_timer(self, callback: Callable[..., object], *args: Hashable) -> None:
        """Cancel the timer with this callback and these arguments, if there is one."""
        self._timers.pop((callback, args), None)

    def flush(self) -> None:
        """Write the queued messages of every connection."""
        while self.unflushed:
            self.unflushed.pop().flush()

    def run_once(self, deadline: float, on_wake: Callable[[float], object]) -> None:
        """Wait for events until `deadline` at most, call `on_wake(now)`, then the handlers and due timers."""
        self.flush()
        timeout = max(0, min(deadline, self._next_timer) - monotonic())
        events = self._poller.poll(timeout, _MAX_EVENTS_PER_POLL)
        now = self.now = monotonic()
        on_wake(now)
        for fd, mask in events:
            if handler := self._handlers.get(fd):
                handler(mask)
        if now >= self._next_timer:
            self._run_due_timers(now)

    def run_until(self, condition: Callable[[], object], timeout: float) -> None:
        """Run the loop until `condition()`, or for `timeout` seconds."""
        deadline = monotonic() + timeout
        self.flush()
        while not condition() and self.now < deadline:
            self.run_once(self.now + 0.01, lambda _: None)
            self.flush()

    def _run_due_timers(self, now: float) -> None:
        for key in [key for key, time in self._timers.items() if time <= now]:
            if self._timers.get(key, inf) <= now:  # An earlier callback may have moved or cancelled it.
                del self._timers[key]
                callback, args = key
                callback(*args)
        self._next_timer = min(self._timers.values(), default=inf)


class AsyncConnection:
    """A non-blocking socket of messages. `on_close` is called if the peer disconnects or sends garbage."""

    def __init__(
        self,
        loop: EventLoop,
        sock: socket.socket,
        on_message: Callable[[Any], object],
        on_close: Callable[[], object],
        decode: wire.Decoder = pickle.loads,
        encode: wire.Encoder = wire.encode,
    ) -> None:
        self.is_open = True
        self.backlog: deque[wire.Packet] = deque()  # Encoded, but not yet accepted by the socket.
        self._loop = loop
        self._sock = sock
        self._encode = encode
        self._receiver = wire.Receiver(sock, decode)
        self._on_message, self._on_close = on_message, on_close
        self._messages: list[Any] = []
        self._delayed_replies: list[wire.Packet] = []
        self._is_listening = self._is_watching_writes = False
        self._messages_since_read = 0
        sock.setblocking(False)

    def listen(self) -> AsyncConnection:
        """Begin to receive messages. Returns self."""
        self._loop.watch(self._sock.fileno(), self._handle_events)
        self._is_listening = True
        if self.backlog:
            self._loop.unflushed.add(self)
        return self

    def send(self, message: Any) -> None:
        """Queue `message` until the loop next flushes."""
        if self.is_open:
            self._messages.append(message)
            self._loop.unflushed.add(self)

    def send_batched(self, message: Any) -> None:
        """Like `send`, but wake a peer that has received many messages and sent none once for several."""
        self._messages_since_read += 1
        if self._messages_since_read < _MAX_UNBATCHED_MESSAGES:
            self.send(message)
        elif self.is_open:
            if not self._messages:
                self._loop.call_later(_BATCH_DELAY, self._schedule_flush)
            self._messages.append(message)

    def flush(self) -> None:
        """Write as much as the socket accepts."""
        messages, self._messages = self._messages, []
        backlog, is_full = self.backlog, False
        if self._delayed_replies:
            replies, self._delayed_replies = self._delayed_replies, []
            for packet in replies:
                self._queue_reply(packet)
        if len(messages) == 1:
            self._queue_frame(messages)
        else:
            for start in range(0, len(messages), _MESSAGES_PER_FRAME):
                self._queue_frame(messages[start : start + _MESSAGES_PER_FRAME])
        try:
            while backlog:
                data = backlog[0].data
                sent_bytes = wire.transmit(self._sock, backlog[0])
                if sent_bytes < len(data):
                    backlog[0] = wire.Packet(memoryview(data)[sent_bytes:])
                else:
                    backlog.popleft()
        except BlockingIOError:
            is_full = True
        except wire.FileInTransit as delay:
            delay.waiting.add(self)
        except OSError as error:
            if error.errno in _EXHAUSTION_ERRNOS:  # Readers return descriptors as they receive their frames.
                self._loop.call_later(_SEND_RETRY_DELAY, self._schedule_flush)
            else:
                # What the peer has already sent must still be read. The end of that closes the connection.
                backlog.clear()
                with suppress(OSError):  # A TCP socket that has been reset.
                    self._sock.shutdown(socket.SHUT_RDWR)
        if self._is_listening and self._is_watching_writes != is_full:
            self._is_watching_writes = is_full
            self._loop.watch_writes(self._sock.fileno(), is_full)

    def drain(self) -> None:
        """Handle every message that has arrived."""
        while self.is_open and self._read_messages():
            pass

    def disconnect(self) -> None:
        """Close the socket, and call `on_close` as if the peer had disconnected."""
        on_close = self._on_close
        self.close()
        on_close()

    def close(self) -> None:
        """Close the socket without calling `on_close`, and drop what is unsent."""
        if self.is_open:
            self.is_open = False
            self._loop.unwatch(self._sock.fileno())
            self._loop.unflushed.discard(self)
            self._receiver.close()
            # The callbacks form a cycle with their owner, which would keep its objects until a collection.
            self._on_message, self._on_close = lambda _: None, lambda: None
            self._encode = wire.encode
            self._messages.clear()
            self._delayed_replies.clear()
            self.backlog.clear()

    def _schedule_flush(self) -> None:
        if self.is_open:
            self._loop.unflushed.add(self)

    def _queue_frame(self, messages: list[Any]) -> None:
        packets = self._encode(messages)
        if not (packets[0].files and any(isinstance(message, Reply) for message in messages)):
            self.backlog.extend(packets)
        elif len(messages) > 1:
            for message in messages:
                self._queue_frame([message])
        elif len(packets) > 1:
            self.backlog.extend(packets)
        else:
            self._queue_reply(packets[0])

    def _queue_reply(self, packet: wire.Packet) -> None:
        """A reply whose files are still in transit from another machine delays no other message."""
        try:
            for file in packet.files:
                file.check_arrived()
        except wire.FileInTransit as delay:
            delay.waiting.add(self)
            self._delayed_replies.append(packet)
        else:
            self.backlog.append(packet)

    def _handle_events(self, mask: int) -> None:
        if mask & select.POLLOUT:
            self._loop.unflushed.add(self)
        if mask != select.POLLOUT:
            self._read_messages()

    def _read_messages(self) -> bool:
        try:
            self._receiver.read()
        except BlockingIOError:
            return False
        except Exception:  # Also a frame that can't be decoded, as when user code has written to the socket.
            self.disconnect()
            return False
        self._messages_since_read = 0
        messages = self._receiver.messages
        while messages and self.is_open:
            self._on_message(messages.popleft())
        return True
