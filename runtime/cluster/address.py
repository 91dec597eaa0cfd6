"""In the driver: interprets `init(address=...)`, and reports how far that cluster can scale."""

import os
import pickle
from time import sleep
from typing import Any

from runtime.api.connection import Connection
from runtime.api.session import session
from runtime.api.threads import InternalThread
from runtime.cluster.environment import MACHINE_VARIABLES
from runtime.cluster.messages import ClusterSettings
from runtime.protocol.messages import SetMaxMachines
from runtime.units import parse_duration

try:
    import dask.config
    from distributed import LocalCluster, Security

    from runtime.cluster.autoscaling import get_max_workers
    from runtime.cluster.worker_plugin import get_nanny_variables
except ImportError as error:
    raise ImportError("init(address=...) needs Dask: pip install 'nestune[dask]'") from error

_TIMEOUT_VARIABLE = "NESTUNE_MACHINE_TIMEOUT"
_DEFAULT_MACHINE_TIMEOUT = 30
_POLL_INTERVAL = 0.2


class ClusterAddress:
    """A Dask scheduler, given as an address, a `Client` or a cluster object."""

    def __init__(self, address: Any) -> None:
        if not hasattr(os, "eventfd"):
            raise ValueError(
                "init(address=...) needs Linux, on the driver's machine too. Run it on a login node."
            )
        self._cluster = None  # Only the object that starts the workers knows how many are coming.
        if isinstance(address, str):
            url, security = _get_configured_address() if address == "auto" else address, None
        elif hasattr(address, "scheduler_address"):
            url, security, self._cluster = (
                address.scheduler_address,
                getattr(address, "security", None),
                address,
            )
        elif hasattr(address, "scheduler_info"):
            if address.scheduler is None:
                raise ValueError("init() was given a Dask Client that is closed, or has not connected yet.")
            url, security, self._cluster = address.scheduler.address, address.security, address.cluster
        else:
            raise TypeError(
                f"address= takes a Dask scheduler's address, a Client or a cluster, not {address!r}."
            )
        if url.rpartition("://")[0] not in ("", "tcp", "tls"):
            raise ValueError(
                f"The address {url!r} can't be used: nestune needs a Dask scheduler on tcp:// or tls://. "
                'Give a LocalCluster protocol="tcp", or omit the address to use this machine alone.'
            )
        self._url = url
        self._security = security or Security()

    def pickle_settings(self, env_vars: dict[str, str]) -> bytes:
        """Return the value of `RunSettings.cluster`. `env_vars` are those of `init(runtime_env=...)`."""
        if name := next(filter(MACHINE_VARIABLES.fullmatch, env_vars), None):
            raise ValueError(
                f"With address=, init(runtime_env=...) can't set {name}, which is specific to each machine. "
                "Set it where the Dask workers start, or in one task's .options(runtime_env=...)."
            )
        timeout = parse_duration(
            os.environ.get(_TIMEOUT_VARIABLE) or _DEFAULT_MACHINE_TIMEOUT, _TIMEOUT_VARIABLE
        )
        if timeout < 1:
            raise ValueError(f"{_TIMEOUT_VARIABLE} must be at least one second, got {timeout:g}.")
        baseline = _read_initial_environment()
        if isinstance(self._cluster, LocalCluster):  # Its nannies set their variables in this process too.
            baseline = get_nanny_variables() | baseline
        baseline = {name: value for name, value in baseline.items() if name not in env_vars}
        dask_settings = pickle.dumps((self._security, dask.config.get("distributed.comm")))
        return pickle.dumps(
            ClusterSettings(self._url, dask_settings, get_max_workers(self._cluster), timeout, baseline)
        )

    def watch_max_workers(self, connection: Connection) -> None:
        """Start a thread that reports the effects of `scale` and `adapt` to the node."""

        def poll_cluster() -> None:
            reported_count = None
            while not connection.close_reason:
                if reported_count != (max_count := get_max_workers(self._cluster)):
                    connection.send_soon(SetMaxMachines(reported_count := max_count))
                sleep(_POLL_INTERVAL)

        if self._cluster is not None:
            InternalThread("cluster", poll_cluster).start()


def _read_initial_environment() -> dict[str, str]:
    with open("/proc/self/environ", "rb") as file:
        entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry]
    environment = {name: value for name, _, value in entries}
    # setproctitle overwrites that memory. The shell's secrets must not then count as the program's changes.
    at_import = session.environment_at_import
    return dict(at_import) if 2 * len(environment.keys() & at_import.keys()) < len(at_import) else environment


def _get_configured_address() -> str:
    if address := dask.config.get("scheduler-address", None):
        return str(address)
    raise ConnectionError(
        "address='auto' needs DASK_SCHEDULER_ADDRESS to be set. Set it, give the Dask scheduler's address, or "
        "omit the address to use this machine alone."
    )
