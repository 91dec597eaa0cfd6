"""Checks the versions of Dask's processes, and installs this package's plugins in them."""

import pickle
import sysconfig
from collections.abc import Callable
from functools import cache
from importlib import metadata
from typing import Any

from distributed.comm import Comm

from runtime.cluster.autoscaling import PLUGIN_NAME, DemandPlugin
from runtime.cluster.messages import IncompatibleWorkerError
from runtime.cluster.worker_plugin import RemoteNodePlugin

_DISTRIBUTION = "nestune"
_NOT_INSTALLED = "(not installed)"
_PICKLE_PROTOCOL = 4  # The other side's Python version is not known yet.


async def install_worker_plugin(comm: Comm, run_id: str, handler_name: str) -> None:
    """Add a `RemoteNodePlugin` to one worker. Raises IncompatibleWorkerError if its versions differ.

    `Client.register_plugin` would also send it to every later worker, and one that lacks nestune would
    then fail to start.
    """
    try:
        python_version = await _call_function(comm, sysconfig.get_python_version)
        _check_version("Python", python_version, sysconfig.get_python_version())
        _check_version(_DISTRIBUTION, await _fetch_version(comm), _get_own_version())
        plugin = pickle.dumps(RemoteNodePlugin(run_id, handler_name))
        await _send_request(comm, op="plugin-add", plugin=plugin, name=handler_name)
    except RuntimeError as error:
        raise IncompatibleWorkerError(f"it can't run nestune: {error}") from None


async def install_scheduler_plugin(comm: Comm) -> None:
    """Add the `DemandPlugin`, unless the scheduler has it. Raises RuntimeError if that fails."""
    try:
        plugin = pickle.dumps(DemandPlugin(), _PICKLE_PROTOCOL)
        await _send_request(
            comm, op="register_scheduler_plugin", plugin=plugin, name=PLUGIN_NAME, idempotent=True
        )
    except RuntimeError as error:
        raise RuntimeError(
            f"it can't load nestune's plugin ({error}). Install the driver's version of nestune there too"
        ) from None


def _check_version(name: str, worker_version: str, driver_version: str) -> None:
    if worker_version != driver_version:
        raise IncompatibleWorkerError(
            f"it has {name} {worker_version}, and the driver has {driver_version}. Install the same on both"
        )


@cache
def _get_own_version() -> str:
    try:
        return metadata.version(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return _NOT_INSTALLED


async def _fetch_version(comm: Comm) -> str:
    try:
        return await _call_function(comm, metadata.version, _DISTRIBUTION)
    except RuntimeError:
        return _NOT_INSTALLED


async def _call_function(comm: Comm, function: Callable[..., str], *args: str) -> str:
    """Like `Client.run`. A function of the standard library is pickled by name, so any Python can load it."""
    pickled_function, pickled_args = (pickle.dumps(value, _PICKLE_PROTOCOL) for value in (function, args))
    return str((await _send_request(comm, op="run", function=pickled_function, args=pickled_args))["result"])


async def _send_request(comm: Comm, **request: object) -> Any:
    await comm.write(request)
    reply = await comm.read()
    if reply and reply["status"] != "OK":
        raise RuntimeError(reply["exception_text"])
    return reply
