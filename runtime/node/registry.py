"""A symbolic link to the directory of each of the user's live runs, whatever TMPDIR it was started with."""

import os
from contextlib import suppress

from runtime.protocol.records import RUN_PREFIX

SOCKET_NAME = "socket"


def get_cache_directory() -> str:
    """Return the directory below which the user's live runs are listed."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nestune")
    return os.path.abspath(os.environ.get("NESTUNE_CACHE") or default)


def register_run(run_directory: str) -> None:
    """List the run. With a read-only home directory it works, but is not listed."""
    with suppress(OSError):
        os.makedirs(_get_registry_directory(), exist_ok=True)
        os.symlink(run_directory, _get_link_path(run_directory))


def unregister_run(run_directory: str) -> None:
    """Remove the run's link, if it has one."""
    with suppress(OSError):
        os.unlink(_get_link_path(run_directory))


def list_addresses() -> list[str]:
    """Return the socket path of each run, and remove the links whose directory no longer exists."""
    addresses, registry_directory = [], _get_registry_directory()
    for name in sorted(os.listdir(registry_directory)) if os.path.isdir(registry_directory) else ():
        with suppress(OSError):
            run_directory = os.readlink(_get_link_path(name))
            if os.path.lexists(run_directory):
                addresses.append(os.path.join(run_directory, SOCKET_NAME))
            elif name.startswith(RUN_PREFIX):
                unregister_run(name)
    return addresses


def _get_registry_directory() -> str:
    return os.path.join(get_cache_directory(), "runs", os.uname().nodename)  # Machines often share a home.


def _get_link_path(run_directory: str) -> str:
    return os.path.join(_get_registry_directory(), os.path.basename(run_directory))
