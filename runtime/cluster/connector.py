"""A node's side of its broker: connections to other nodes, each used by one thread for one transfer."""

import os
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import count
from typing import Any

from runtime.cluster.messages import ConnectionPurpose, Endpoint, OpenConnection
from runtime.node.loop import AsyncConnection, EventLoop
from runtime.protocol.wire import Descriptor

type Transfer = Callable[[socket.socket], Any]  # Runs in a thread.
type Callback = Callable[[Any], None]  # Runs in the event loop, with a result or an exception.
# Connects to an endpoint, or to the driver's node if that is None, and runs the transfer.
type StartTransfer = Callable[[Endpoint | None, ConnectionPurpose, Transfer, Callback], None]

_BROKER_CLOSED = "the connection to Dask has ended"


def to_socket(descriptor: Descriptor) -> socket.socket:
    """Return a socket that replaces `descriptor`."""
    with closing(descriptor):
        return socket.socket(fileno=descriptor.duplicate())


class Connector:
    """Requests connections from the broker, and runs transfers on them."""

    def __init__(self, loop: EventLoop, broker: AsyncConnection, timeout: float) -> None:
        self.broker = broker  # Replaced if its process is restarted.
        self._timeout = timeout
        self._request_ids = count(1)
        self._callbacks: dict[int, Callback] = {}
        self._endpoints_by_socket: dict[socket.socket, Endpoint | None] = {}
        self._completions: deque[tuple[socket.socket, Callback, object]] = deque()
        self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        loop.watch(self._wake_fd, self._run_completions)

    def add_request(self, callback: Callback) -> int:
        """Return a new request id, whose result `resolve_request` passes to `callback`."""
        request_id = next(self._request_ids)
        self._callbacks[request_id] = callback
        return request_id

    def resolve_request(self, request_id: int, result: object) -> None:
        """Pass a `Descriptor` or an exception to the request's callback."""
        if callback := self._callbacks.pop(request_id, None):
            callback(result)

    def fail_requests(self) -> None:
        """Fail every pending request, after the connection to the broker has ended."""
        for request_id in list(self._callbacks):
            self.resolve_request(request_id, ConnectionError(_BROKER_CLOSED))

    def connect(self, endpoint: Endpoint, purpose: ConnectionPurpose, callback: Callback) -> None:
        """Connect to a remote node. `callback` receives a `Descriptor` or an exception."""
        if self.broker.is_open:
            request_id = self.add_request(callback)
            self.broker.send(OpenConnection(request_id, endpoint, pickle.dumps(purpose), self._timeout))
        else:
            callback(ConnectionError(_BROKER_CLOSED))

    def run_transfer(
        self,
        connection: Descriptor | Exception,
        transfer: Transfer,
        callback: Callback = lambda _: None,
        endpoint: Endpoint | None = None,
    ) -> None:
        """Run `transfer` in a thread, then `callback` in the loop. `endpoint` is for `abort_transfers`."""
        if isinstance(connection, Exception):
            callback(connection)
            return
        sock = to_socket(connection)
        sock.settimeout(self._timeout)
        self._endpoints_by_socket[sock] = endpoint

        def complete(result: object) -> None:
            self._completions.append((sock, callback, result))
            os.eventfd_write(self._wake_fd, 1)

        def run_in_thread() -> None:
            try:
                result = transfer(sock)
            except Exception as error:
                result = error.with_traceback(None)
            complete(result)

        try:
            threading.Thread(target=run_in_thread, daemon=True).start()
        except RuntimeError as error:  # The limit on threads is reached.
            complete(OSError(str(error)))

    def abort_transfers(self, endpoint: Endpoint | None) -> None:
        """Shut down the sockets of the transfers that were started with `endpoint`."""
        for sock, socket_endpoint in self._endpoints_by_socket.items():
            if socket_endpoint == endpoint:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def _run_completions(self, _: int) -> None:
        os.eventfd_read(self._wake_fd)
        while self._completions:
            sock, callback, result = self._completions.popleft()
            del self._endpoints_by_socket[sock]
            sock.close()
            callback(result)
