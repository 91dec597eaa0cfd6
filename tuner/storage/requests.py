"""Requests from the command line to a running fit. They are files, so any machine that shares them can send one."""

import contextlib
import os
import shutil
import time
from typing import Annotated, Literal

import msgspec

from tuner.errors import TuneError
from tuner.storage.files import open_inside, replace_file
from tuner.storage.journal import has_live_writer, read_last_fit

REQUESTS_DIRECTORY = ".requests"  # Exists while a fit runs. Its modification time is the fit's heartbeat.
HEARTBEAT_INTERVAL_S = 2.0
_HEARTBEAT_TIMEOUT_S = 90.0  # Allows for a network file system's caches and for clock skew.
_MAX_FILE_BYTES = 65_536


class Request(msgspec.Struct):
    """Stops the fit or a trial, sets the fit's priority, or asks why a trial waits."""

    action: Literal["stop", "priority", "why"]
    trial: str | None = None
    priority: Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)] = 0


class RequestInbox:
    """The fit's endpoint. It accepts requests from its own user and root, and never raises OSError."""

    def __init__(self, experiment_directory: str) -> None:
        self._directory = f"{experiment_directory}/{REQUESTS_DIRECTORY}"
        self._next_heartbeat_time = time.monotonic() + HEARTBEAT_INTERVAL_S
        self._trusted_uids = {0, os.geteuid()}
        self.close()  # Discards requests to an earlier fit that was killed.
        with contextlib.suppress(OSError):
            os.mkdir(self._directory, 0o755)
            self._trusted_uids.add(os.lstat(self._directory).st_uid)  # Some mounts remap the owner.

    def receive_requests(self) -> list[tuple[str, Request]]:
        """Return the new requests with their ids, oldest first, and update the heartbeat."""
        requests = []
        with contextlib.suppress(OSError):
            if time.monotonic() > self._next_heartbeat_time:
                self._next_heartbeat_time = time.monotonic() + HEARTBEAT_INTERVAL_S
                os.utime(self._directory, follow_symlinks=False)
            for name in sorted(name for name in os.listdir(self._directory) if name.endswith(".ask")):
                with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.MsgspecError):
                    if request := self._consume_file(f"{self._directory}/{name}"):
                        requests.append((name.removesuffix(".ask"), request))
        return requests

    def _consume_file(self, path: str) -> Request | None:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if os.fstat(descriptor).st_uid not in self._trusted_uids:
                return None
            data = os.read(descriptor, _MAX_FILE_BYTES)
        finally:
            os.close(descriptor)
        os.remove(path)
        return msgspec.json.decode(data, type=Request)

    def send_reply(self, request_id: str, text: str) -> None:
        """Write the reply that `wait_for_reply` returns."""
        with contextlib.suppress(OSError):
            replace_file(f"{self._directory}/{request_id}.answer", text.encode(errors="backslashreplace"))

    def close(self) -> None:
        """Delete the requests directory."""
        with contextlib.suppress(OSError):
            os.unlink(self._directory)  # In case it is a symbolic link or a file.
        shutil.rmtree(self._directory, ignore_errors=True)


def send_request(experiment_directory: str, request: Request) -> str:
    """Send `request` to the running fit, and return the path of its future reply."""
    directory = f"{experiment_directory}/{REQUESTS_DIRECTORY}"
    stem = f"{directory}/{time.time_ns()}-{os.urandom(4).hex()}"
    if os.path.islink(directory):
        raise TuneError(f"{directory} is a symbolic link, so no fit created it.")
    try:
        replace_file(f"{stem}.ask", msgspec.json.encode(request))
    except FileNotFoundError:
        raise TuneError(f"The fit in {experiment_directory} is starting or ending. Try again.") from None
    except PermissionError:
        raise TuneError(
            f"The fit in {experiment_directory} is another user's, and accepts requests only from them."
        ) from None
    return f"{stem}.answer"


def wait_for_reply(path: str, deadline: float) -> str | None:
    """Return the reply at `path`, or None if the fit ends or the `time.monotonic()` deadline passes first."""
    directory, name = os.path.split(path)
    with contextlib.suppress(FileNotFoundError):
        # Listed rather than opened, because a network file system caches that a file was missing.
        while name not in os.listdir(directory):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.02)
        with open_inside(directory, path) as file:
            text = file.read(_MAX_FILE_BYTES).decode(errors="replace")
        with contextlib.suppress(OSError):
            os.remove(path)
        return text
    return None


def is_fit_running(experiment_directory: str, host: str) -> bool:
    """Decide by the journal's lock or, where a lock taken on `host` may be invisible, by the heartbeat."""
    return has_live_writer(experiment_directory) or (
        not _is_lock_reliable(experiment_directory, host) and _has_recent_heartbeat(experiment_directory)
    )


def wait_for_heartbeat(experiment_directory: str) -> bool:
    """Return whether a fit whose lock is invisible here still updates its heartbeat. Waits up to 6 s."""
    if not _has_recent_heartbeat(experiment_directory):
        return False
    fit = read_last_fit(experiment_directory)
    if not fit or _is_lock_reliable(experiment_directory, fit.host):
        return False
    first_time = read_heartbeat_time(experiment_directory)
    deadline = time.monotonic() + 3 * HEARTBEAT_INTERVAL_S
    while (latest := read_heartbeat_time(experiment_directory)) == first_time and time.monotonic() < deadline:
        time.sleep(HEARTBEAT_INTERVAL_S / 20)
    return latest not in (None, first_time)


def read_heartbeat_time(experiment_directory: str) -> float | None:
    """Return the time of the last heartbeat of a fit that is running or was killed."""
    with contextlib.suppress(OSError):
        # Opened, because NFS answers a plain stat from its cache for up to a minute.
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        descriptor = os.open(f"{experiment_directory}/{REQUESTS_DIRECTORY}", flags)
        try:
            return os.fstat(descriptor).st_mtime
        finally:
            os.close(descriptor)
    return None


def _has_recent_heartbeat(experiment_directory: str) -> bool:
    return time.time() - (read_heartbeat_time(experiment_directory) or 0) < _HEARTBEAT_TIMEOUT_S


def _is_lock_reliable(experiment_directory: str, host: str) -> bool:
    """On some clusters a lock is visible only on its own machine, and some have no locks."""
    return host == os.uname().nodename and has_live_writer(experiment_directory) is not None
