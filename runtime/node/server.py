"""What every node process has, whether or not it runs tasks: a directory, an object store and clients."""

import gc
import os
import resource
import shutil
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

from runtime.node import registry
from runtime.node.loop import AsyncConnection, EventLoop
from runtime.node.scheduler_interface import SchedulerInterface
from runtime.objects.segments import Segment
from runtime.objects.store import Store
from runtime.protocol.clock import TICK_INTERVAL, PublishedClock
from runtime.protocol.messages import NODE_DECODER, ToNode, Welcome
from runtime.protocol.records import RunInfo
from runtime.scheduler.events import ClientDisconnected, DriverConnected
from runtime.system import MAX_OPEN_FILES

_ACCEPT_RETRY_DELAY = 0.1


class NodeServer:
    """Accepts this machine's clients, and passes their messages to `on_message(client_id, message)`."""

    def __init__(
        self,
        loop: EventLoop,
        scheduler: SchedulerInterface,
        run: RunInfo,
        store_limit: int,
        first_client_id: int,
        on_message: Callable[[int, ToNode], None],
    ) -> None:
        self.loop, self.scheduler, self.run, self.on_message = loop, scheduler, run, on_message
        self.directory = os.path.dirname(run.address)
        self.client_ids: Iterator[int] = count(first_client_id)
        self.connections: dict[int, AsyncConnection] = {}  # Of every client on this machine.
        self.pids: dict[int, int] = {}
        self.store = Store(store_limit, _raise_file_limit() // 4, self.directory)
        Segment.on_arrival = self.store.admit
        self.clock = PublishedClock(self.directory)
        self.is_driver_stopped: Callable[[], bool] = lambda: False
        # Only its owner can enter the directory. Binding from inside avoids the limit on a socket path's length.
        os.chdir(self.directory)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(registry.SOCKET_NAME)
        self._listener.listen()
        self._listener.setblocking(False)
        self._start_listening()
        self._tick_clock()

    def add_driver(self, sock: socket.socket, on_close: Callable[[], None] = lambda: None) -> None:
        """Welcome a client that is not a worker."""
        client_id = next(self.client_ids)

        def remove_driver() -> None:
            on_close()
            del self.connections[client_id]
            self.pids.pop(client_id, None)
            self.scheduler.send_event(ClientDisconnected(client_id))

        on_message = partial(self.on_message, client_id)
        connection = AsyncConnection(self.loop, sock, on_message, remove_driver, NODE_DECODER)
        self.connections[client_id] = connection.listen()
        connection.send(Welcome(client_id, self.run))
        self.scheduler.send_event(DriverConnected(client_id))

    def stop_listening(self) -> None:
        """Accept no more clients, and release the clock of those that remain."""
        self.loop.unwatch(self._listener.fileno())
        self.loop.cancel_timer(self._start_listening)
        self.loop.cancel_timer(self._tick_clock)
        self.clock.close()

    def describe_store(self) -> dict[str, int]:
        """Return the store's limit and use in bytes, for `state()`."""
        return {"limit": self.store.limit, "in_memory": self.store.in_memory, "on_disk": self.store.on_disk}

    def _start_listening(self) -> None:
        self.loop.watch(self._listener.fileno(), self._accept_client)

    def _accept_client(self, _: int) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError:  # No descriptor is free. The client stays in the backlog.
            self.loop.unwatch(self._listener.fileno())
            self.loop.call_later(_ACCEPT_RETRY_DELAY, self._start_listening)
        else:
            self.add_driver(sock)

    def _tick_clock(self) -> None:
        self.clock.tick(self.is_driver_stopped())
        self.loop.call_later(TICK_INTERVAL, self._tick_clock)


def ignore_signals() -> None:
    """A batch system signals every process of a job. The driver decides what that means; the node follows."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)


@contextmanager
def use_run_directory(directory: str) -> Iterator[None]:
    """Prepare this process to be a node, and remove `directory` at the end."""
    with suppress(OSError):  # The cache may be relative to the working directory, which the node leaves.
        os.environ["NESTUNE_CACHE"] = registry.get_cache_directory()
    # A node creates few cycles but may hold millions of records, which each full collection must visit.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    try:
        yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _raise_file_limit() -> int:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(hard_limit, MAX_OPEN_FILES) if hard_limit > 0 else MAX_OPEN_FILES
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return limit
