"""A process's membership in a run."""

import os
import socket
import sys
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Protocol

from runtime import system
from runtime.api.connection import Connection
from runtime.api.reference_table import ReferenceTable
from runtime.exceptions import RaySystemError
from runtime.protocol import wire
from runtime.protocol.clock import RunClock
from runtime.protocol.messages import (
    CLIENT_DECODER,
    RegisterProcess,
    StartRefused,
    TaskEnded,
    TaskEvent,
    TaskItem,
    TaskMessage,
    TaskStarted,
)
from runtime.protocol.records import CallSite, RunInfo
from runtime.script_state.libraries import OWN_DIRECTORIES

if TYPE_CHECKING:
    from runtime.api.futures import FutureResolver

_WELCOME_TIMEOUT = 120  # Generous, for a cold network file system.


class ThrottledStream(Protocol):
    """A generator whose worker pauses when too many of its items are unread."""

    def extend_window(self) -> bool:
        """Let the worker continue if it is paused. Return whether it was."""


class Client:
    """The connection and reference table of the driver or of a worker."""

    _future_resolver: FutureResolver | None = None

    def __init__(self, sock: socket.socket, client_id: int, run: RunInfo) -> None:
        sock.setblocking(True)  # Whatever the user has given to socket.setdefaulttimeout.
        self.run = run
        self.connection = connection = Connection(sock, RunClock(os.path.dirname(run.address)))
        self.references = ReferenceTable(connection)
        self.event_listeners: dict[int, Callable[[TaskEvent], None]] = {}  # By task id.
        self.streams: dict[int, ThrottledStream] = {}  # The unfinished ones, by task id.
        for event_type in (TaskStarted, TaskMessage, TaskItem, TaskEnded):
            connection.handlers[event_type] = self._handle_task_event
        connection.resume_streams = self._resume_streams
        self.assign_id(client_id)

    def assign_id(self, client_id: int) -> None:
        """Become the client `client_id`, as a worker does after the fork."""
        self.id = client_id
        self.new_object_id: Callable[[], int] = count(create_id_range()).__next__

    def get_future_resolver(self) -> FutureResolver:
        """Return the resolver, and start its thread at first use."""
        from runtime.api.futures import FutureResolver

        with self.connection.send_lock:
            self._future_resolver = self._future_resolver or FutureResolver(self.connection, self.references)
        return self._future_resolver

    def _handle_task_event(self, event: TaskEvent) -> None:
        if listener := self.event_listeners.get(event.task_id):
            listener(event)
            if type(event) is TaskEnded:
                self.event_listeners.pop(event.task_id, None)

    def _resume_streams(self) -> bool:
        return sum(stream.extend_window() for stream in list(self.streams.values())) > 0


def create_id_range() -> int:
    """Return the first of any number of consecutive object ids.

    Clients choose ids, so that a submission needs no reply. A random 63-bit start fits msgpack's integers,
    and separates runs as well as clients: it falls among a billion live ids with probability 1e-10.
    """
    return (int.from_bytes(os.urandom(8)) >> 1) + 1


def get_call_site(depth: int) -> CallSite:
    """Return the user's line, at least `depth` calls above the caller."""
    frame = sys._getframe(depth + 1)
    while frame.f_code.co_filename.startswith(OWN_DIRECTORIES) and frame.f_back:
        frame = frame.f_back
    return CallSite(frame.f_code.co_filename, frame.f_lineno or 0)


def connect_to_run(address: str) -> Client:
    """Connect to a run that another of this user's processes has started."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(True)
        system.connect_socket(sock, address)
        return receive_welcome(sock)
    except OSError as error:
        sock.close()
        raise RaySystemError(f"The run at {address} has ended or can't be reached: {error}") from None


def receive_welcome(sock: socket.socket) -> Client:
    """Wait for the node's first message, and return the client that it describes."""
    sock.settimeout(_WELCOME_TIMEOUT)
    try:
        message = wire.receive_first_message(sock, CLIENT_DECODER)
    except EOFError, TimeoutError:
        raise RaySystemError(
            "The runtime's node process did not start; any error of its own is above."
        ) from None
    if isinstance(message, StartRefused):
        raise message.error
    client = Client(sock, message.client_id, message.run)
    client.connection.send(RegisterProcess(os.getpid()))
    return client
