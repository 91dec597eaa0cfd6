"""What workers print: forwarded to the driver, appended to files, and buffered for a crash report."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from runtime.machine.processes import escape_unprintable
from runtime.node.loop import AsyncConnection, EventLoop
from runtime.protocol.messages import CallInDriver, WriteOutput
from runtime.protocol.wire import Descriptor

type StreamName = Literal["stdout", "stderr"]

_TAIL_BYTES = 4000
_TAIL_LINES = 12
_MAX_LINE_BYTES = 1 << 16
_MAX_UNREAD_BYTES = 1 << 25  # Past this the driver has stopped reading, and the node's memory comes first.
_MAX_READS_PER_DRAIN = 64  # An orphan process may never stop writing.


class Console:
    """The driver's stdout and stderr."""

    def __init__(self, connection: AsyncConnection, shows_worker_output: bool) -> None:
        self.connection = connection
        self.shows_worker_output = shows_worker_output
        self._unread_bytes = 0  # Since the connection's backlog was last empty.

    def send(self, message: WriteOutput | CallInDriver) -> None:
        """Forward `message`, unless the driver has too much unread."""
        previous_bytes = self._unread_bytes if self.connection.backlog else 0
        size = len(message.text if isinstance(message, WriteOutput) else message.pickled_arguments)
        self._unread_bytes = previous_bytes + size
        if self._unread_bytes < _MAX_UNREAD_BYTES:
            self.connection.send(message)
        elif previous_bytes < _MAX_UNREAD_BYTES:
            text = "nestune: Workers print faster than their output is read, so some is left out.\n"
            self.connection.send(WriteOutput("stderr", text))

    def print_notice(self, text: str) -> None:
        """Print a message of the runtime. It may quote names, whose control characters are escaped."""
        lines = f"nestune: {text}".split("\n")
        self.send(WriteOutput("stderr", "".join(f"{escape_unprintable(line)}\n" for line in lines)))

    def open_output_file(self, path: str) -> Callable[[bytes], object]:
        """Return a function that appends to `path`. Both may raise OSError."""
        with suppress(FileExistsError):
            os.makedirs(os.path.dirname(path))
        # Without O_NONBLOCK, a FIFO without a reader would block the node.
        file = Descriptor(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666))
        return lambda data: os.write(file.fd, data)

    def report_write_error(self, path: str, error: OSError) -> None:
        """Print that an output file has failed."""
        self.print_notice(f"Output can't be kept in {path}: {error.strerror}.")


class OutputPipe:
    """The stdout or stderr of a worker or fork server. Each forwarded line starts with `prefix`."""

    def __init__(self, loop: EventLoop, console: Console, stream: StreamName) -> None:
        self.prefix = ""
        self._loop, self._console = loop, console
        self._stream: StreamName = stream
        read_fd, write_fd = os.pipe()
        self._read_end = Descriptor(read_fd)
        self._write_end: Descriptor | None = Descriptor(write_fd)
        self._partial_line = self._tail = b""
        self._path: str | None = None
        self._append_to_file: Callable[[bytes], object] | None = None
        os.set_blocking(read_fd, False)

    def listen(self) -> None:
        """Start forwarding output as it arrives."""
        self._loop.watch(self._read_end.fd, self._read_pipe)

    def take_write_end(self) -> Descriptor:
        """Return the end that the process writes to. This can be called once."""
        write_end, self._write_end = self._write_end, None
        assert write_end
        return write_end

    def copy_to(self, path: str | None) -> None:
        """Also append later output to `path`. What is already in the pipe belongs to the previous file."""
        self.drain()
        self._path, self._append_to_file = path, None

    def end_task(self) -> None:
        """Close the task's file, and terminate its last line."""
        if self._path:
            self.copy_to(None)
        elif self._partial_line:
            self._forward_lines(b"\n")

    def drain(self) -> None:
        """Forward what is in the pipe."""
        for _ in range(_MAX_READS_PER_DRAIN):
            if not self._read_pipe():
                break
        if self._partial_line:
            self._forward_lines(b"\n")

    def get_tail(self) -> str:
        """Return the last lines that were read."""
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return "\n".join(lines[-_TAIL_LINES:])

    def close(self) -> None:
        """Drain and close the pipe."""
        self.drain()
        self._loop.unwatch(self._read_end.fd)
        self._read_end.close()
        self._append_to_file = None

    def _read_pipe(self, _: int = 0) -> bool:
        try:
            data = os.read(self._read_end.fd, 1 << 16) if self._read_end.fd >= 0 else b""
        except BlockingIOError:
            return False
        if not data:
            self._loop.unwatch(self._read_end.fd)
            return False
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self._path:
            self._write_to_file(self._path, data)
        if self._console.shows_worker_output:
            self._forward_lines(data)
        return True

    def _write_to_file(self, path: str, data: bytes) -> None:
        try:
            self._append_to_file = self._append_to_file or self._console.open_output_file(path)
            self._append_to_file(data)
        except OSError as error:
            self._path = self._append_to_file = None
            self._console.report_write_error(path, error)

    def _forward_lines(self, data: bytes) -> None:
        lines = (self._partial_line + data).splitlines(keepends=True)
        is_complete = lines[-1].endswith((b"\n", b"\r")) or len(lines[-1]) > _MAX_LINE_BYTES
        self._partial_line = b"" if is_complete else lines.pop()
        if lines:
            prefix = escape_unprintable(self.prefix)
            text = "".join(prefix + line.decode(errors="replace") for line in lines)
            self._console.send(WriteOutput(self._stream, text))
