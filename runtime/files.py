"""Directories of the driver's machine, for tasks on a machine that may not share them.

On the driver's machine, and wherever a directory is shared, it is used directly and nothing is copied.
Elsewhere each process works in its own replica, which starts empty and is pushed when the process ends.
"""

import os
from typing import Any

from runtime.api.session import session
from runtime.protocol.messages import (
    FindLocalPath,
    PullFiles,
    PushFiles,
    RemoveDirectory,
    ReserveFile,
    SyncFiles,
)
from runtime.protocol.records import MACHINE_SHIFT
from runtime.protocol.replica_paths import get_driver_path, parse_replica_path


def local(folder: str) -> str:
    """Return the absolute path under which this process reaches the directory `folder` of the driver's machine."""
    absolute_path = os.path.abspath(os.path.expanduser(folder))
    if not (session.client and is_away()):
        return absolute_path
    is_in_home_directory = folder.partition("/")[0] == "~"  # This means the driver's home directory.
    return str(
        _send_request(
            FindLocalPath, session.client.id, folder if is_in_home_directory else home(absolute_path)
        )
    )


def home(path: str) -> str:
    """Return the path on the driver's machine, which is the one to pass to other processes."""
    return get_driver_path(path)


def is_copy(path: str) -> bool:
    """Return whether `path` is in a replica on this machine."""
    return _get_owner_id(path) is not None


def is_away() -> bool:
    """Return whether this process runs on a cluster's worker, which may lack the driver's directories."""
    return bool(session.client and session.client.id >> MACHINE_SHIFT)


def pull(path: str, *, only: str = "", skip: str = "") -> None:
    """Update the replica. `only` is a glob below `path`. Directories that match the glob `skip` arrive empty."""
    _sync_path(PullFiles, path, os.fspath(only), os.fspath(skip))


def push(path: str, *, appended: bool = False) -> None:
    """Apply this process's changes on the driver's machine. `appended` means that a file has only grown."""
    _sync_path(PushFiles, path, bool(appended))


def reserve(path: str) -> None:
    """Claim the name of a new file in a replica. Raises FileExistsError if another process has it."""
    _sync_path(ReserveFile, path)


def remove(folder: str) -> None:
    """Delete the directory `folder` recursively, whether or not this process has pulled it."""
    import shutil

    _sync_path(RemoveDirectory, folder)
    shutil.rmtree(folder, ignore_errors=True)


def _get_owner_id(path: str) -> int | None:
    parts = parse_replica_path(path)
    is_local = parts and session.client and f"/{parts.run_directory_name}/" in session.client.run.address
    return parts.owner_id if parts and is_local else None


def _sync_path(request_type: type[SyncFiles], path: str, *options: object) -> None:
    if is_away() and (owner_id := _get_owner_id(path := os.path.abspath(path))) is not None:
        _send_request(request_type, owner_id, home(path), *options)


def _send_request(request_type: type[SyncFiles], owner_id: int, path: str, *options: object) -> Any:
    assert session.client
    result = session.client.connection.request(request_type, owner_id, path, *options).result
    if isinstance(result, Exception):
        raise result
    return result
