"""A fair lock on a GPU between runs of any user, built from byte-range locks on one empty file.

The file is never read or written, and the kernel drops a lock when its owner exits. The holder locks
from offset 0, with its script's pid as the length. A waiter locks one byte at `_QUEUE_OFFSET` plus the
time at which it began to wait, so any lock at a lower offset in that range is a waiter ahead of it.
"""

import fcntl
import os
import stat
import struct
from contextlib import suppress

# Seconds for which a free GPU is left to a waiter that is ahead, but may be suspended.
TURN_TIMEOUT = 1.0
_DEFAULT_DIRECTORY = "/tmp"  # Not TMPDIR, which differs between users and between jobs.
_QUEUE_OFFSET = 1 << 32  # Greater than any pid.
_FLOCK = struct.Struct("hhqqi4x")


class Lease:
    """One run's handle on a GPU's lease file. Raises OSError if the file cannot be opened or locked."""

    def __init__(self, gpu_id: str, pid: int) -> None:
        directory = os.environ.get("NESTUNE_LEASES") or _DEFAULT_DIRECTORY
        self.is_held = False
        self._path = os.path.join(directory, f"nestune-{gpu_id.replace('/', '-')}.lease")
        self._pid = pid
        self._queue_position: int | None = None
        self._locked_position: int | None = None  # `_queue_position`, or None after a skipped turn.
        self._was_available = False
        self._free_since: float | None = None
        os.makedirs(directory, exist_ok=True)
        self._fd = _open_lease_file(self._path)
        self.get_holder_pid()  # On a file system without locks, fail here rather than later.

    def get_holder_pid(self) -> int | None:
        """Return the pid of the other script that holds the lease."""
        return self._find_lock(0, 1)

    def has_waiters(self) -> bool:
        """Return whether another run waits for the lease."""
        return self._find_lock(_QUEUE_OFFSET, 0) is not None

    def is_available(self, now: float) -> bool:
        """Return whether this run holds the lease, or is the next to get it."""
        if self.is_held:
            return True
        self._reopen_if_deleted()
        if self.get_holder_pid() is not None:
            self._free_since = None
            return False
        length = self._queue_position - _QUEUE_OFFSET if self._queue_position else 0
        if self._find_lock(_QUEUE_OFFSET, length) is None:
            self._free_since = None
            return True
        if self._free_since is None:
            self._free_since = now
        return now - self._free_since > TURN_TIMEOUT

    def set_waiting(self, since_ns: int | None, now: float) -> None:
        """Join the queue with the arrival time `since_ns`, or leave it if that is None.

        A run uses one arrival time for all GPUs. With different orders, two runs that each need two GPUs
        could be offered one each indefinitely. A run that skips its turn unlocks, but keeps its position.
        """
        self._queue_position = None if since_ns is None or self.is_held else _QUEUE_OFFSET + since_ns
        is_available = self._queue_position is not None and self.is_available(now)
        self._lock_position(None if is_available and self._was_available else self._queue_position)
        self._was_available = is_available

    def acquire(self, now: float) -> bool:
        """Take the lease without blocking, and return whether this run holds it."""
        if not self.is_held and self.is_available(now) and self._set_lock(fcntl.F_WRLCK, 0, self._pid):
            self.is_held = True
            self.set_waiting(None, now)
            with suppress(OSError):
                os.utime(self._fd)  # Otherwise a cleaner of old temporary files would delete it.
        return self.is_held

    def release(self) -> None:
        """Give up the lease."""
        self._set_lock(fcntl.F_UNLCK, 0, _QUEUE_OFFSET)
        self.is_held, self._free_since = False, None

    def close(self) -> None:
        """Close the file, which releases the lease and leaves the queue."""
        os.close(self._fd)

    def _lock_position(self, position: int | None) -> None:
        if position != self._locked_position:
            if position is not None:
                self._set_lock(fcntl.F_RDLCK, position, 1)
            if self._locked_position is not None:
                self._set_lock(fcntl.F_UNLCK, self._locked_position, 1)
            self._locked_position = position

    def _reopen_if_deleted(self) -> None:
        """After a deletion, other runs lock a new file at the same path."""
        if os.fstat(self._fd).st_nlink == 0:
            with suppress(OSError):
                deleted_fd, self._fd, self._locked_position = self._fd, _open_lease_file(self._path), None
                os.close(deleted_fd)

    def _set_lock(self, lock_type: int, start: int, length: int) -> bool:
        try:
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, _FLOCK.pack(lock_type, os.SEEK_SET, start, length, 0))
        except BlockingIOError, PermissionError:
            return False
        return True

    def _find_lock(self, start: int, length: int) -> int | None:
        """Return the length of another run's lock in the range. A `length` of 0 extends to the end."""
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        lock_type, _, _, lock_length, _ = _FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, query))
        return None if lock_type == fcntl.F_UNLCK else int(lock_length)


def _open_lease_file(path: str) -> int:
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    try:
        fd = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
        os.fchmod(fd, 0o666)  # Not umask(0), which would affect the node's other threads and their children.
    except FileExistsError:
        fd = os.open(path, flags)  # With O_CREAT, Linux refuses another user's file in /tmp.
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        os.close(fd)
        raise OSError(f"{path} is not a regular file with a single link")
    return fd
