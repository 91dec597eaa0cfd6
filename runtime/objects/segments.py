"""A large value is written once to a file in memory, and mapped copy-on-write by each reader."""

import errno
import mmap
import os
import pickle
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, NoReturn

from runtime import exceptions
from runtime.exceptions import ObjectStoreFullError
from runtime.protocol.wire import Descriptor, attach
from runtime.system import append_file_range, create_anonymous_file

_ALIGNMENT = 64
_MAX_WRITE_BYTES = 1 << 30  # macOS refuses a write of 2 GB.
# Copying less is faster than mapping it, and a process may have only about 65,000 mappings.
_MIN_MAPPED_BYTES = 1 << 18


class Segment(Descriptor):
    """A file with a table of (offset, length) pairs, followed by a pickle and its out-of-band buffers."""

    on_arrival: ClassVar[Callable[[Segment], None] | None] = None  # Set in the node, which has the store.
    key: tuple[int, int] | None = None  # Its id in a cluster, once another machine knows of it.
    path: str | None = None  # The spill file, once there is one.
    lost: str | None = None  # Why it could be kept neither in memory nor on disk.

    def __init__(self, fd: int, size: int) -> None:
        super().__init__(fd)
        self.size = size
        if Segment.on_arrival:
            Segment.on_arrival(self)

    @classmethod
    def write(cls, pickle_chunks: list[Any], buffers: list[memoryview]) -> Segment:
        """Return a new segment. Raises ObjectStoreFullError if the memory for it can't be allocated."""
        return cls(*_write_file(pickle_chunks, buffers))

    def read(self) -> list[memoryview]:
        """Return the pickle, then its buffers. Writing to them affects no other reader."""
        if self.lost:
            raise ObjectStoreFullError(self.lost)
        if self.size < _MIN_MAPPED_BYTES:
            view = memoryview(bytearray(os.pread(self.fd, self.size, 0)))
        else:
            view = memoryview(mmap.mmap(self.fd, self.size, access=mmap.ACCESS_COPY, trackfd=False))
        table = struct.unpack_from(f"<{2 * struct.unpack_from('<Q', view)[0]}Q", view, 8)
        return [view[start : start + length] for start, length in zip(table[::2], table[1::2], strict=True)]

    def spill(self, path: str) -> None:
        """Move the content to `path`. It is written, not mapped, so a full disk raises OSError, not SIGBUS."""
        try:
            with open(path, "xb", buffering=0) as file:
                copied_bytes = 0
                while copied_bytes < self.size:
                    copied_bytes += append_file_range(
                        self.fd, copied_bytes, self.size - copied_bytes, file.fileno()
                    )
        except OSError:
            with suppress(OSError):
                os.unlink(path)
            raise
        self.path = path
        self.close()

    def duplicate(self) -> int:
        """Return a new descriptor. If the spill file is damaged, reading the result raises ObjectLostError."""
        if not self.path:
            return super().duplicate()
        try:
            if os.path.getsize(self.path) >= self.size:
                return os.open(self.path, os.O_RDONLY)
            problem = "it was truncated"
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            problem = str(error.strerror)
        message = (
            f"An object was spilled to {self.path}, which can't be read: {problem}. Create the object again. If "
            "temporary files are cleaned up on this machine, point TMPDIR at another directory."
        )
        fd, _ = _write_file([pickle.dumps(Unreadable("ObjectLostError", message))], [])
        os.ftruncate(fd, self.size)  # Its receiver has been given that size.
        return fd

    def __len__(self) -> int:
        return self.size

    def __reduce__(self) -> tuple[Any, ...]:
        return (_make_lost_segment, (self.size, self.lost)) if self.lost else attach(self, Segment, self.size)


class Unreadable:
    """Unpickling it raises `runtime.exceptions.<error_type>`."""

    def __init__(self, error_type: str, message: str) -> None:
        self._arguments = error_type, message

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise_error, self._arguments


def _write_file(pickle_chunks: list[Any], buffers: list[memoryview]) -> tuple[int, int]:
    """Return the descriptor and size of a new anonymous file in the format of a Segment."""
    parts = [[memoryview(chunk).cast("B") for chunk in pickle_chunks], *([buffer] for buffer in buffers)]
    table, size = [len(parts)], 8 + 16 * len(parts)
    for chunks in parts:
        start = size + -size % _ALIGNMENT
        size = start + sum(map(len, chunks))
        table += start, size - start
    header = memoryview(struct.pack(f"<{len(table)}Q", *table))
    file = Descriptor(create_anonymous_file("nestune-object"))
    try:
        for offset, chunks in zip([0, *table[1::2]], [[header], *parts], strict=True):
            for chunk in chunks:
                while chunk:
                    written_bytes = os.pwrite(file.fd, chunk[:_MAX_WRITE_BYTES], offset)
                    chunk, offset = chunk[written_bytes:], offset + written_bytes
    except OSError as error:
        raise ObjectStoreFullError(f"An object of {size} bytes can't be allocated: {error}") from None
    fd, file.fd = file.fd, -1
    return fd, size


def _raise_error(error_type: str, message: str) -> NoReturn:
    raise getattr(exceptions, error_type)(message)


def _make_lost_segment(size: int, reason: str) -> Segment:
    segment = Segment(-1, size)
    segment.lost = reason
    return segment
