"""Which run this process belongs to."""

import os
import threading
import time
from collections.abc import Callable, Mapping

from runtime.api.client import Client, connect_to_run


class _Session:
    client: Client | None = None
    start_default_run: Callable[[], object]  # Set by `runtime.startup`, which is above this layer.
    inherited_address = ""  # In a forked child: the address of its parent's run.
    in_worker = False
    env_vars: Mapping[str, str] = {}
    setup_hook: Callable[[], object] | str | None = None  # `worker_process_setup_hook` of `runtime_env`.
    environment_at_import: Mapping[str, str] = dict(os.environ)
    lock = threading.RLock()


session = _Session()


def is_initialized() -> bool:
    """Return whether this process is connected to a run."""
    return session.client is not None


def in_worker() -> bool:
    """Return whether this process runs a task or an actor."""
    return session.in_worker


def get_active_time() -> float:
    """Return monotonic seconds that exclude the time for which the run was suspended, as by Ctrl-Z.

    Every timeout of the runtime uses this clock. Readings are comparable within one run on one machine.
    """
    return session.client.connection.clock.get_time() if session.client else time.monotonic()


def get_client() -> Client:
    """Return this process's client. The first use starts a run, or in a forked child joins its parent's."""
    if session.client is None:
        with session.lock:
            if session.client is None and session.inherited_address:
                session.client = connect_to_run(session.inherited_address)
            session.start_default_run()
    assert session.client
    return session.client


def get_client_if_running() -> Client | None:
    """Like `get_client`, but start no run."""
    return get_client() if session.client or session.inherited_address else None


def _disconnect_after_fork() -> None:
    """A forked child must not use its parent's socket, nor keep it open after the parent has died."""
    session.lock = threading.RLock()
    if session.client:
        session.inherited_address = session.client.run.address
        session.client.connection.close(
            "This belongs to the parent of this forked process.", shutdown_socket=False
        )
        session.client = None
        session.in_worker = False


os.register_at_fork(after_in_child=_disconnect_after_fork)
