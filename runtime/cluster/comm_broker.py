"""Opens and accepts Dask comms for a node, and relays each to a Unix socket that the node is given."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from distributed.comm import Comm, connect
from distributed.protocol import to_serialize

from runtime.cluster.messages import (
    BROKER_COMMAND_DECODER,
    BrokerEvent,
    ConnectionResult,
    Endpoint,
    IncompatibleWorkerError,
    OpenConnection,
)
from runtime.protocol import wire

_ACCEPTED = "accepted"
# Below glibc's threshold for mmap, which would add two system calls to each read, however small.
_READ_BYTES = 120_000
_BULK_READ_BYTES = 1 << 20  # After a read that has filled `_READ_BYTES`.
# `Comm.write` buffers without limit, so a sender waits once this much is unacknowledged.
_WINDOW_BYTES = 1 << 23
_ACKNOWLEDGE_BYTES = _WINDOW_BYTES // 4


class CommBroker:
    """Executes the commands of one node. Subclasses add to `command_handlers`."""

    def __init__(self, node_socket: socket.socket, connection_args: dict[str, Any]) -> None:
        self.connection_args = connection_args
        self.command_handlers: dict[type, Callable[[Any], Coroutine[Any, Any, None]]] = {
            OpenConnection: self._open_connection
        }
        self._node_socket = node_socket
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Execute commands concurrently, until the node's socket is closed."""
        loop, disconnected = asyncio.get_running_loop(), asyncio.Event()
        receiver = wire.Receiver(self._node_socket, BROKER_COMMAND_DECODER)

        def read_commands() -> None:
            try:
                receiver.read()
            except EOFError, OSError:
                disconnected.set()
            while receiver.messages:
                command = receiver.messages.popleft()
                self._start_task(self.command_handlers[type(command)](command))

        loop.add_reader(self._node_socket, read_commands)
        try:
            await disconnected.wait()
        finally:
            loop.remove_reader(self._node_socket)
            receiver.close()

    def send_event(self, event: BrokerEvent) -> None:
        """Send `event` to the node, unless it has exited."""
        with suppress(OSError):
            wire.send(self._node_socket, [event])

    async def open_comm(self, address: str, timeout: float | None = None) -> Comm:
        """Connect to a Dask scheduler or worker."""
        comm: Comm = await connect(address, timeout, **self.connection_args)
        return comm

    async def connect_node(self, endpoint: Endpoint, purpose: bytes, timeout: float) -> wire.Descriptor:
        """Return a socket that is connected to the remote node at `endpoint`."""
        comm = await self.open_comm(endpoint.worker_address, timeout)
        try:
            await comm.write({"op": endpoint.handler_name, "purpose": purpose})
            if await comm.read() != _ACCEPTED:
                raise ConnectionError("it has left the run")
        except BaseException:
            comm.abort()
            raise
        return self._start_relay(comm)[0]

    async def accept_comm(self, comm: Comm) -> tuple[wire.Descriptor, asyncio.Task[None]]:
        """Answer `connect_node`. Return the node's socket, and the task that relays until it is closed."""
        await comm.write(_ACCEPTED)
        return self._start_relay(comm)

    async def send_result(
        self, request_id: int, attempt: Coroutine[Any, Any, object], timeout: float
    ) -> None:
        """Send the node the result of `attempt`, or its error."""
        try:
            result = await asyncio.wait_for(attempt, timeout)
        except IncompatibleWorkerError as error:
            result = error
        except Exception as error:  # The node must get a result, whatever has failed.
            result = ConnectionError(describe_error(error))
        self.send_event(ConnectionResult(request_id, result))

    async def finish_relays(self, timeout: float) -> None:
        """Let the relays deliver what the node wrote last, for at most `timeout` seconds."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
        for task in self._tasks:
            task.cancel()

    async def _open_connection(self, command: OpenConnection) -> None:
        attempt = self.connect_node(command.endpoint, command.purpose, command.timeout)
        await self.send_result(command.request_id, attempt, command.timeout)

    def _start_relay(self, comm: Comm) -> tuple[wire.Descriptor, asyncio.Task[None]]:
        node_end, relay_end = socket.socketpair()
        for sock in (node_end, relay_end):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BULK_READ_BYTES)
        return wire.Descriptor(node_end.detach()), self._start_task(relay_comm(comm, relay_end))

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


async def relay_comm(comm: Comm, sock: socket.socket) -> None:
    """Copy bytes in both directions until either side closes, and then close both.

    A message on the comm is data (a buffer), an acknowledged byte count (int) or the end of the stream (None).
    The side that receives None closes the comm. If the sender did, a late acknowledgement would reset the
    TCP connection, and discard data that the receiver has not read yet.
    """
    loop, fd = asyncio.get_running_loop(), sock.fileno()
    unacknowledged_bytes, read_bytes = 0, _READ_BYTES
    is_throttled = False
    write_lock = asyncio.Lock()  # A comm allows one writer at a time.

    async def write_message(message: object) -> None:
        try:
            async with write_lock:
                await comm.write(message)
        except OSError:
            comm.abort()

    def forward_to_comm() -> None:
        nonlocal unacknowledged_bytes, read_bytes, is_throttled
        try:
            data = sock.recv(read_bytes)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        unacknowledged_bytes += len(data)
        is_throttled = bool(data) and unacknowledged_bytes >= _WINDOW_BYTES
        if is_throttled or not data:
            loop.remove_reader(fd)
        is_bulk = len(data) >= _READ_BYTES
        read_bytes = _BULK_READ_BYTES if is_bulk else _READ_BYTES
        # Dask copies plain bytes several times, but `to_serialize` has a higher cost for each message.
        message = to_serialize(memoryview(data)) if is_bulk else data or None
        # Started eagerly, since waking a task would take two more iterations of the event loop.
        asyncio.Task(write_message(message), loop=loop, eager_start=True)

    sock.setblocking(False)
    comm.allow_offload = False  # Saves measuring each message, none of which is large enough for a thread.
    loop.add_reader(fd, forward_to_comm)
    try:
        received_bytes = 0
        while (message := await comm.read()) is not None:
            if isinstance(message, int):
                unacknowledged_bytes -= message
                if is_throttled:
                    is_throttled = False
                    loop.add_reader(fd, forward_to_comm)
                continue
            with suppress(OSError):  # The node has closed its end. What it wrote is still being sent.
                await loop.sock_sendall(sock, message)
            received_bytes += len(message)
            if received_bytes >= _ACKNOWLEDGE_BYTES:
                await write_message(received_bytes)
                received_bytes = 0
    except OSError:
        pass
    finally:
        loop.remove_reader(fd)
        comm.abort()
        sock.close()


def describe_error(error: BaseException) -> str:
    """Return the text of a connection error, with that of its cause."""
    text = str(error) or "no answer in time"
    return f"{text} ({error.__cause__})" if error.__cause__ and str(error.__cause__) else text
