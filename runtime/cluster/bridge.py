"""The broker of the driver's node. It is a process of its own, so that the user's code cannot block it."""

import asyncio
import logging
import os
import pickle
import socket

import dask.config
from distributed.comm import Comm

from runtime.cluster import dask_bootstrap, messages
from runtime.cluster.autoscaling import PLUGIN_NAME
from runtime.cluster.comm_broker import CommBroker, describe_error
from runtime.cluster.tls_errors import isolate_tls_errors
from runtime.node.server import ignore_signals
from runtime.protocol.wire import Descriptor

_SUBSCRIBE_TIMEOUT = 30.0


class Bridge(CommBroker):
    """A broker that also follows Dask's scheduler, and starts remote nodes."""

    _scheduler_comm: Comm

    def __init__(self, node_socket: socket.socket) -> None:
        super().__init__(node_socket, {})
        self.command_handlers |= {
            messages.ConnectScheduler: self._connect_scheduler,
            messages.ReportDemand: self._report_demand,
            messages.LaunchRemoteNode: self._launch_remote_node,
        }

    async def _connect_scheduler(self, command: messages.ConnectScheduler) -> None:
        isolate_tls_errors(command.address)
        try:
            security, comm_config = pickle.loads(command.dask_settings)
            dask.config.set({"distributed.comm": comm_config})
            self.connection_args = security.get_connection_args("client")
            comm = self._scheduler_comm = await self.open_comm(command.address)
            workers = None
            async with asyncio.timeout(_SUBSCRIBE_TIMEOUT):
                while not workers:  # The end of another run may remove the plugin between these two steps.
                    await dask_bootstrap.install_scheduler_plugin(comm)
                    await comm.write({"op": PLUGIN_NAME})
                    workers = await comm.read()
            self.send_event(messages.DaskWorkers(**workers))
        except Exception as error:
            self.send_event(messages.SchedulerUnreachable(describe_error(error)))

    async def _report_demand(self, demand: messages.ReportDemand) -> None:
        try:
            await self._scheduler_comm.write(
                {
                    "missing_worker_count": demand.missing_worker_count,
                    "retirable_addresses": demand.retirable_addresses,
                }
            )
            self.send_event(messages.DaskWorkers(**await self._scheduler_comm.read()))
        except OSError:
            self.send_event(messages.SchedulerUnreachable("the connection has ended"))

    async def _launch_remote_node(self, command: messages.LaunchRemoteNode) -> None:
        async def launch_node() -> Descriptor:
            comm = await self.open_comm(command.endpoint.worker_address, command.timeout)
            try:
                await dask_bootstrap.install_worker_plugin(
                    comm, command.run_id, command.endpoint.handler_name
                )
            finally:
                comm.abort()
            return await self.connect_node(command.endpoint, command.node_settings, command.timeout)

        await self.send_result(command.request_id, launch_node(), command.timeout)


def main(node_fd: str) -> None:
    """Serve the node at the other end of the socket `node_fd`, and exit when it closes that."""
    ignore_signals()
    logging.disable(logging.WARNING)  # The node reports failures itself.
    asyncio.new_event_loop().run_until_complete(Bridge(socket.socket(fileno=int(node_fd))).serve())
    os._exit(0)
