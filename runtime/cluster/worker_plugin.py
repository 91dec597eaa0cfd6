"""Runs inside a Dask worker: starts one remote node, and brokers its connections."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from typing import Any, ClassVar

import dask.config
from distributed import Status, WorkerPlugin
from distributed.comm import Comm, get_address_host

from runtime.cluster.comm_broker import CommBroker
from runtime.cluster.environment import NANNY_HASH_SEED
from runtime.cluster.messages import DaskWorkerInfo, IncomingConnection, StartRemoteNode
from runtime.cluster.tls_errors import isolate_tls_errors
from runtime.protocol.records import RUN_PREFIX
from runtime.script_state.libraries import build_python_command

_CONNECT_TIMEOUT = 60.0  # A driver that has not connected by then is assumed to have died.
_FLUSH_TIMEOUT = 5.0


class RemoteNodePlugin(WorkerPlugin):  # type: ignore[misc]
    """Serves the handler `name`, and removes itself from the worker when its node has exited."""

    _by_worker_and_run: ClassVar[dict[tuple[str, str], RemoteNodePlugin]] = {}

    def __init__(self, run_id: str, name: str) -> None:
        self.name = name
        self._run_id = run_id
        self._broker: CommBroker | None = None
        self._node_socket: socket.socket | None = None

    def setup(self, worker: Any) -> None:
        """Wait for the driver's node to connect."""
        isolate_tls_errors(worker.address)
        self._worker = worker
        self._driver_comm: asyncio.Future[tuple[Comm, bytes]] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._host_node())
        worker.handlers[self.name] = self._handle_comm

    def teardown(self, worker: Any) -> None:
        """Accept no more connections, and make the node exit."""
        worker.handlers.pop(self.name, None)
        self._driver_comm.cancel()
        self._stop_node()

    async def _handle_comm(self, comm: Comm, purpose: bytes) -> Any:
        """Dask reads the comm again when this returns, so it waits until the relay has ended."""
        with suppress(OSError):
            if not self._driver_comm.done():
                self._driver_comm.set_result((comm, purpose))
                await asyncio.wait([self._task])
            elif self._broker:
                descriptor, relay = await self._broker.accept_comm(comm)
                self._broker.send_event(IncomingConnection(purpose, descriptor))
                descriptor.close()
                await asyncio.wait([relay])
        comm.abort()
        return Status.dont_reply

    async def _host_node(self) -> None:
        key = self._worker.address, self._run_id
        try:
            with suppress(OSError):  # Includes TimeoutError.
                comm, node_settings = await asyncio.wait_for(self._driver_comm, _CONNECT_TIMEOUT)
                predecessor, self._by_worker_and_run[key] = self._by_worker_and_run.get(key), self
                await self._run_node(comm, node_settings, predecessor)
        finally:
            if self._by_worker_and_run.get(key) is self:
                del self._by_worker_and_run[key]
            await self._unregister_plugin()

    async def _run_node(self, comm: Comm, node_settings: bytes, predecessor: RemoteNodePlugin | None) -> None:
        self._node_socket, child_socket = socket.socketpair()
        broker = self._broker = CommBroker(self._node_socket, self._worker.connection_args)
        with self._node_socket, child_socket:
            descriptor, _ = await broker.accept_comm(comm)
            # The run has declared that node lost, and its tasks must end before new ones start.
            if predecessor:
                predecessor._stop_node()
                await asyncio.wait([predecessor._task])
            process = subprocess.Popen(
                build_python_command("runtime.cluster.remote_node", str(child_socket.fileno())),
                env=self._get_node_environment(),
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
            child_socket.close()
            run_directory = os.path.realpath(tempfile.mkdtemp(prefix=RUN_PREFIX))
            broker.send_event(
                StartRemoteNode(node_settings, self._describe_worker(run_directory), descriptor)
            )
            descriptor.close()
            await broker.serve()
        await asyncio.to_thread(process.wait)
        await asyncio.to_thread(shutil.rmtree, run_directory, ignore_errors=True)  # In case it was killed.
        await self._unregister_plugin()
        await broker.finish_relays(_FLUSH_TIMEOUT)

    def _stop_node(self) -> None:
        if self._node_socket:
            with suppress(OSError):
                self._node_socket.shutdown(socket.SHUT_RDWR)

    async def _unregister_plugin(self) -> None:
        if self.name in self._worker.plugins:
            await self._worker.plugin_remove(self.name)

    def _describe_worker(self, run_directory: str) -> DaskWorkerInfo:
        worker = self._worker
        return DaskWorkerInfo(
            worker.state.nthreads,
            worker.memory_manager.memory_limit or None,
            dict(worker.state.total_resources),
            get_address_host(worker.contact_address or worker.address),
            run_directory,
        )

    def _get_node_environment(self) -> dict[str, str]:
        """A nanny limits libraries to one thread, whereas a task gets as many threads as it has CPUs."""
        nanny_items = get_nanny_variables().items() if self._worker.nanny else ()
        return {name: value for name, value in os.environ.items() if (name, value) not in nanny_items}


def get_nanny_variables() -> dict[str, str]:
    """Return the environment variables that a Dask nanny sets, unless they are already set."""
    configured = dask.config.get("distributed.nanny.pre-spawn-environ")
    return dict([NANNY_HASH_SEED]) | {
        name: str(value) for name, value in configured.items() if value is not None
    }
