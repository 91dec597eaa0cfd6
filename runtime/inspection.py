"""Queries about this machine that start no run."""

import os
from contextlib import closing, suppress
from typing import Any

from runtime.api.client import connect_to_run
from runtime.exceptions import RaySystemError
from runtime.protocol.messages import GetState
from runtime.protocol.records import RunSettings


def live_runs() -> list[dict[str, Any]]:
    """Return the `state` of each run that this user has on this machine."""
    from runtime.node import registry

    states = []
    for address in registry.list_addresses():
        with suppress(RaySystemError):  # The run has just ended.
            connection = connect_to_run(address).connection
            try:
                states.append(connection.request(GetState).result)
            finally:
                connection.close("The query has ended.")
    return states


def allowance() -> dict[str, Any]:
    """Return the resource limits that a run started here would have, each with its source."""
    from runtime.node.capacity import Capacity

    capacity = Capacity(RunSettings(os.getpid()))
    with closing(capacity.gpus):
        gpus = [status.describe() for status in capacity.gpus.read_statuses()]
    return capacity.describe() | {"gpus": gpus, "notes": capacity.notes}
