"""The executor of a run on one machine."""

import os
from typing import Any

from runtime.node.capacity import Capacity
from runtime.node.output import Console
from runtime.node.scheduler_interface import LocalScheduler
from runtime.node.server import NodeServer
from runtime.node.worker_pool import WorkerPool
from runtime.protocol.records import RunSettings
from runtime.scheduler.events import MachineAdded
from runtime.scheduler.instructions import Send

_MACHINE_ID = 0


class LocalExecutor(WorkerPool):
    """A worker pool that is the scheduler's only machine."""

    def __init__(
        self,
        server: NodeServer,
        scheduler: LocalScheduler,
        console: Console,
        capacity: Capacity,
        settings: RunSettings,
    ) -> None:
        super().__init__(server, console, _MACHINE_ID, capacity, settings.driver_pid)
        self._ip = server.run.ip
        scheduler.send_event(
            MachineAdded(_MACHINE_ID, capacity.amounts, self.gpus.statuses, settings.share_gpus)
        )

    def send_to_remote_client(self, send: Send) -> None:
        """Drop the message: a client that has no connection has exited."""

    def prepare_placement(self) -> None:
        """Read the GPUs if a request for one is queued."""
        self.gpus.poll_if_requested()

    def set_max_machines(self, max_machines: float) -> None:
        """Do nothing: no machine can join."""

    def describe_machines(self) -> list[dict[str, Any]]:
        """Return the "id", "hostname" and "ip" of this machine."""
        return [{"id": _MACHINE_ID, "hostname": os.uname().nodename, "ip": self._ip}]
