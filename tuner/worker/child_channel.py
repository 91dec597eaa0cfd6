"""The socket through which a trial's descendant processes call `report` and `get_checkpoint`.

They find it through an environment variable, so it serves forked, spawned and exec'd processes alike.
Each connection carries one JSON request and one JSON reply.
"""

import _thread
import atexit
import contextlib
import errno
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

ADDRESS_VARIABLE = "NESTUNE_LOCAL_TRIAL_ADDRESS"
_ACCEPT_RETRY_DELAY_S = 0.1

type Message = dict[str, Any]

_addresses_by_pid: dict[int, str] = {}  # By pid, since a forked child inherits no server thread.


def serve_children(handle_request: Callable[[Message], Message]) -> None:
    """Start this process's server unless it is running, and publish its address to new children."""
    if (address := _addresses_by_pid.get(os.getpid())) is None:
        name = f"nestune-{os.urandom(8).hex()}"
        # An abstract socket leaves no file if the trial is killed. On macOS, TMPDIR is private to the user.
        address = f"@{name}" if sys.platform == "linux" else f"{os.environ.get('TMPDIR', '/tmp')}/{name}"
        listener = socket.socket(socket.AF_UNIX)
        listener.settimeout(None)
        listener.bind(_to_socket_address(address))
        listener.listen()
        if not address.startswith("@"):
            os.chmod(address, 0o600)
            atexit.register(_remove_socket_file, address, os.getpid())
        # Every trial pays for this, and `threading.Thread` would also wait until the thread has been scheduled.
        _thread.start_new_thread(_accept_requests, (listener, handle_request))
        _addresses_by_pid[os.getpid()] = address
    os.environ[ADDRESS_VARIABLE] = address


def send_to_trial(request: Message) -> Message | None:
    """Return the reply of the trial that started this process, or None if no trial did."""
    if not (address := os.environ.get(ADDRESS_VARIABLE)):
        return None
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)
        try:
            connection.connect(_to_socket_address(address))
        except ConnectionRefusedError, FileNotFoundError:
            return None
        if not _is_same_user(connection):
            return None
        _write_message(connection, request)
        return _read_message(connection) or None


def _accept_requests(listener: socket.socket, handle_request: Callable[[Message], Message]) -> None:
    while True:
        try:
            connection = listener.accept()[0]
        except OSError as error:
            if error.errno == errno.EBADF:  # The trainable has closed every descriptor.
                return
            time.sleep(_ACCEPT_RETRY_DELAY_S)  # No descriptor is free. A child waits in the backlog.
            continue
        with connection, contextlib.suppress(OSError, ValueError):  # The child may be killed at any point.
            connection.settimeout(None)
            if _is_same_user(connection):
                _write_message(connection, handle_request(_read_message(connection)))


def _write_message(connection: socket.socket, message: Message) -> None:
    import json

    connection.sendall(json.dumps(message).encode() + b"\n")


def _read_message(connection: socket.socket) -> Message:
    import json

    with connection.makefile("rb") as file:
        return dict(json.loads(file.readline()))


def _is_same_user(connection: socket.socket) -> bool:
    """An abstract socket has no file permissions, so check the peer's user id."""
    if sys.platform != "linux":
        return True
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)  # pid, uid, gid
    return int.from_bytes(credentials[4:8], sys.byteorder) == os.geteuid()


def _to_socket_address(address: str) -> str:
    return "\0" + address[1:] if address.startswith("@") else address


def _remove_socket_file(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        os.unlink(path)
