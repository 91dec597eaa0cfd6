"""Large values between machines. A message carries only a key, and each machine fetches the bytes once."""

import io
import os
import pickle
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from msgspec import msgpack

from runtime.cluster.connector import StartTransfer, Transfer
from runtime.cluster.messages import Endpoint, ObjectKey, ObjectRequest
from runtime.node.loop import AsyncConnection, EventLoop
from runtime.objects.segments import Segment, Unreadable
from runtime.protocol import wire
from runtime.system import create_anonymous_file
from runtime.units import format_size

_BUFFER_BYTES = 1 << 20


class RemoteSegment(Segment):
    """A segment of another machine. When it is sent to a client, this machine's copy is sent instead."""

    # Pickling has no context argument, so each node sets these two for its process.
    cache: ClassVar[SegmentCache]
    factory: ClassVar[Callable[[ObjectKey, int, Endpoint | None], RemoteSegment]]
    key: ObjectKey

    def __init__(
        self, key: ObjectKey, size: int, endpoint: Endpoint | None, on_release: Callable[[ObjectKey], None]
    ) -> None:
        self.fd, self.key, self.size = -1, key, size
        self.endpoint = endpoint  # Where to fetch it; None for the driver's node.
        self._on_release = on_release

    def __reduce__(self) -> tuple[Any, ...]:
        return wire.attach(self.cache.fetch(self), Segment, self.size)

    def __del__(self) -> None:  # type: ignore[override]
        self._on_release(self.key)


def load_remote_segment(key: ObjectKey, size: int, endpoint: Endpoint | None) -> RemoteSegment:
    """Unpickle a large value that another machine has sent."""
    return RemoteSegment.factory(key, size, endpoint)


def make_encoder(reducers: dict[type, Callable[[Any], Any]]) -> wire.Encoder:
    """Return the encoder of a connection to another machine, which cannot carry file descriptors."""

    def encode_messages(messages: list[Any]) -> list[wire.Packet]:
        # A frame that contains a segment is pickled. A reducer has side effects, so none may run before that.
        with suppress(TypeError, UnicodeEncodeError, OverflowError):
            return wire.build_frame(msgpack.encode(messages))
        body = io.BytesIO()
        pickler = pickle.Pickler(body, 5)
        pickler.dispatch_table = reducers
        pickler.dump(messages)
        return wire.build_frame(body.getvalue())

    return encode_messages


class CachedSegment(wire.Descriptor):
    """A segment that is on this machine or in transit. A message that contains it waits for its arrival."""

    def __init__(self, segment: Segment | None = None) -> None:
        super().__init__(-1)
        self.segment = segment
        self.waiting_connections: set[AsyncConnection] = set()

    def check_arrived(self) -> None:
        """Raise FileInTransit while the segment is in transit."""
        if self.segment is None:
            raise wire.FileInTransit(self.waiting_connections)

    def duplicate(self) -> int:
        """Return a new descriptor of the segment."""
        self.check_arrived()
        assert self.segment is not None
        return self.segment.duplicate()


class SegmentCache:
    """The large values that this machine has or is fetching, by key."""

    def __init__(self, loop: EventLoop, start_transfer: StartTransfer) -> None:
        self.entries: dict[ObjectKey, CachedSegment] = {}
        self.fetched_bytes = 0
        self._loop = loop
        self._start_transfer = start_transfer

    def fetch(self, remote: RemoteSegment) -> CachedSegment:
        """Return this machine's copy of `remote`, and start its transfer if there is none."""
        if (entry := self.entries.get(remote.key)) is None:
            entry = self.entries[remote.key] = CachedSegment()
            download, store = (
                partial(_download_segment, remote.size),
                partial(self._store_download, remote, entry),
            )
            self._start_transfer(remote.endpoint, ObjectRequest(remote.key), download, store)
        return entry

    def get_segment(self, key: ObjectKey) -> Segment | None:
        """Return the segment, if it is on this machine."""
        entry = self.entries.get(key)
        return entry.segment if entry else None

    def _store_download(self, remote: RemoteSegment, entry: CachedSegment, result: int | Exception) -> None:
        if isinstance(result, int):
            self.fetched_bytes += remote.size
            entry.segment = Segment(result, remote.size)
            error = Unreadable("ObjectStoreFullError", entry.segment.lost) if entry.segment.lost else None
        else:
            error = Unreadable(
                "ObjectLostError",
                f"An object of {format_size(remote.size)} is lost, since the machine that held it can't be "
                f"reached: {result}. Run the task that produced it again.",
            )
        if error:
            # The waiting messages are already encoded, so the error must be the content of the file.
            entry.segment = Segment.write([pickle.dumps(error)], [])
            if entry.segment.fd >= 0:  # Its readers map `remote.size` bytes.
                os.ftruncate(entry.segment.fd, max(entry.segment.size, remote.size))
            self.entries.pop(remote.key, None)
        self._loop.unflushed.update(
            connection for connection in entry.waiting_connections if connection.is_open
        )
        entry.waiting_connections.clear()


def prepare_upload(segment: Segment | None) -> Transfer:
    """Return a transfer that sends `segment`. Call this in the loop's thread, which alone may spill it."""
    if segment is None or segment.lost:
        return lambda _: None
    file, size = wire.Descriptor(segment.duplicate()), segment.size

    def upload(sock: socket.socket) -> None:
        with open(file.fd, "rb", buffering=0, closefd=False) as stream:
            sock.sendfile(stream, 0, size)

    return upload


def _download_segment(size: int, sock: socket.socket) -> int:
    fd, buffer = create_anonymous_file("nestune-object"), memoryview(bytearray(min(size, _BUFFER_BYTES)))
    try:
        with open(fd, "wb", closefd=False) as file:
            while size:
                if not (received_bytes := sock.recv_into(buffer)):
                    raise ConnectionError("it has left the run")
                size -= file.write(buffer[:received_bytes])
    except BaseException:
        os.close(fd)
        raise
    return fd
