"""A line-based log in a trial directory, where the trainable may write a file of the same name."""

import os

from tuner.storage.files import CREATE_FLAGS, replace_file, write_all

FALLBACK_PREFIX = "tuner-"  # For the tuner's file, when the trainable uses its usual name.
_FIRST_LINE_MARKER = b"iterations_since_restore"


def get_log_path(directory: str, name: str) -> str:
    """Return the path at which the log `name` is being written."""
    fallback_path = f"{directory}/{FALLBACK_PREFIX}{name}"
    return fallback_path if os.path.exists(fallback_path) else f"{directory}/{name}"


def is_tuner_log(path: str) -> bool:
    """Return whether `path` is a log that the tuner began, or an empty file."""
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        first_line = file.readline()
    return not first_line or _FIRST_LINE_MARKER in first_line


class LineFile:
    """Appends lines, and moves to the fallback name once another writer has modified the file."""

    def __init__(self, directory: str, name: str) -> None:
        self._fallback_path = f"{directory}/{FALLBACK_PREFIX}{name}"
        self.last_written = b""
        try:
            self._open_path(f"{directory}/{name}", os.O_EXCL)
        except FileExistsError:
            path = get_log_path(directory, name)
            self._open_path(path if is_tuner_log(path) else self._fallback_path)

    def _open_path(self, path: str, flags: int = 0) -> None:
        self._descriptor = os.open(path, os.O_RDWR | CREATE_FLAGS | flags, 0o666)
        self._path = path
        self.size = os.lseek(self._descriptor, 0, os.SEEK_END)

    def read_range(self, start: int, length: int) -> bytes:
        """Return up to `length` bytes from offset `start`."""
        return os.pread(self._descriptor, length, max(start, 0))

    def read_last_line(self) -> bytes:
        """Return the file's last line, without reading the whole file."""
        length = 4096
        while b"\n" not in (tail := self.read_range(self.size - length, length))[:-1] and length < self.size:
            length *= 8
        return tail[tail.rfind(b"\n", 0, -1) + 1 :]

    def move_if_modified(self) -> bool:
        """Continue under the fallback name if another writer changed the file. Returns whether one did."""
        if os.lseek(self._descriptor, 0, os.SEEK_END) == self.size:
            return False
        self.close()
        self._open_path(self._fallback_path)
        self.last_written = b""
        return True

    def append_line(self, line: bytes, header: bytes = b"") -> None:
        """Append `header` and `line` in one write."""
        write_all(self._descriptor, header + line)
        self.size += len(header) + len(line)
        self.last_written = line

    def replace_last_line(self, line: bytes) -> None:
        """Overwrite the line that was written last, unless another writer has changed the file."""
        if self.last_written and os.lseek(self._descriptor, 0, os.SEEK_END) == self.size:
            offset = self.size - len(self.last_written)
            os.pwrite(self._descriptor, line, offset)
            if len(line) < len(self.last_written):
                os.ftruncate(self._descriptor, offset + len(line))

    def replace_lines(self, lines: list[bytes]) -> None:
        """Replace the whole content atomically."""
        self.move_if_modified()
        replace_file(self._path, b"".join(lines))
        self.close()
        self._open_path(self._path)
        self.last_written = lines[-1] if lines else b""

    def close(self) -> None:
        """Close the file descriptor."""
        os.close(self._descriptor)
