"""The driver's node on a cluster: starts, monitors and stops the remote nodes."""

import os
import pickle
import select
import socket
import subprocess
from functools import partial
from itertools import count
from typing import Any

from msgspec.structs import replace

from runtime.cluster import messages
from runtime.cluster.connector import Connector
from runtime.cluster.membership import Membership
from runtime.cluster.object_directory import ObjectDirectory
from runtime.cluster.remote_node_proxy import LifecycleMessage, RemoteNodeProxy
from runtime.node import main as node_main
from runtime.node.capacity import Capacity
from runtime.node.loop import AsyncConnection
from runtime.node.output import Console
from runtime.node.scheduler_interface import LocalScheduler
from runtime.node.server import NodeServer
from runtime.node.worker_pool import CLOSE_TIMEOUT_SECONDS
from runtime.protocol.records import MACHINE_SHIFT, RunSettings
from runtime.protocol.wire import Descriptor
from runtime.scheduler import events, scaling
from runtime.scheduler.instructions import Send, StartAttempt, StopAttempt
from runtime.script_state.libraries import build_python_command

_TICK_INTERVAL = 0.25
_HEARTBEATS_PER_TIMEOUT = 10
_RELAUNCH_DELAY = 1.0
_CONNECT_TIMEOUT = 70.0
_JOIN_TIMEOUT = 30.0  # How long `init` waits for the workers that already exist.
_NODE_START_TIMEOUT = 120.0  # Allows for a cold file system, or for the exit of the worker's previous node.


class ClusterManager:
    """The `Executor` of a run on a Dask cluster.

    The constructor returns once the existing workers have joined. It raises ConnectionError if Dask's
    scheduler is unreachable, and ValueError if every worker is refused.
    """

    def __init__(
        self,
        driver_fd: int,
        server: NodeServer,
        scheduler: LocalScheduler,
        console: Console,
        _: Capacity,
        settings: RunSettings,
    ) -> None:
        self._server, self._loop, self._scheduler, self._console = server, server.loop, scheduler, console
        self._cluster_settings: messages.ClusterSettings = pickle.loads(settings.cluster)
        self._run_settings = replace(settings, cluster=b"")
        self._machine_ids = count(1)
        self._proxies: dict[int, RemoteNodeProxy] = {}  # By machine id, from the connection to its loss.
        self._node_infos: dict[int, messages.NodeReady] = {}  # Includes lost machines.
        self._gpu_proxies: set[RemoteNodeProxy] = set()
        self._has_queued_gpu_request = self._is_driver_suspended = False
        self._replica_directories: list[str] = []
        self._launched_addresses: set[str] = set()
        self._failed_addresses: set[str] = set()  # Refused, or unreachable since they last joined.
        self._membership = Membership(scheduler.send_event, self._cluster_settings.max_machines)
        self._tick_count = 0
        self._has_connected = self._is_closing = False
        self._is_update_pending = True  # Dask's scheduler has not answered the last command.
        self._may_restart_bridge = False  # Not one that has never connected: the next would fail too.
        self._start_bridge()
        self._connector = Connector(self._loop, self._bridge, self._cluster_settings.machine_timeout)
        self._directory = ObjectDirectory(self._loop, self._connector)
        self._publish_status()
        self._handle_tick()
        self._wait_for_workers(driver_fd)

    # The Executor protocol

    def start_attempt(self, start: StartAttempt) -> None:
        """Send the attempt to its machine, unless that has just been lost."""
        if proxy := self._proxies.get(start.machine_id):
            proxy.start_attempt(start)

    def stop_attempt(self, stop: StopAttempt) -> None:
        """Forward `stop` to the attempt's machine."""
        if proxy := self._proxies.get(stop.machine_id):
            proxy.send(stop)

    def forget_object(self, object_id: int) -> None:
        """Make every machine drop a freed function or source snapshot."""
        for proxy in self._proxies.values():
            proxy.forget_object(object_id)

    def send_to_remote_client(self, send: Send) -> None:
        """Forward `send` to the client's machine."""
        if proxy := self._proxies.get(send.client_id >> MACHINE_SHIFT):
            proxy.send(send)

    def prepare_placement(self) -> None:
        """Report to the machines which large values are freed, and whether to run their clocks and poll GPUs."""
        for machine_id, key in self._directory.pop_freed_objects():
            if proxy := self._proxies.get(machine_id):
                proxy.send(messages.DropObject(key))
        if self._is_driver_suspended != self._server.clock.is_suspended:
            self._is_driver_suspended = not self._is_driver_suspended
            for machine_id in self._membership.machine_ids.values():
                self._proxies[machine_id].send(messages.SetDriverSuspended(self._is_driver_suspended))
        if self._gpu_proxies and self._has_queued_gpu_request != self._scheduler.has_queued_gpu_request():
            self._has_queued_gpu_request = not self._has_queued_gpu_request
            for proxy in self._gpu_proxies:
                proxy.send(messages.SetGpuDemand(self._has_queued_gpu_request))

    def set_max_machines(self, max_machines: float) -> None:
        """Record how far the cluster can scale up."""
        self._membership.max_machines = max_machines
        self._publish_status()

    def describe(self) -> dict[str, Any]:
        """Return the cluster's entries of `runtime.state()`."""
        machines = [
            {
                "id": machine_id,
                "host": self._node_infos[machine_id].hostname,
                "worker": proxy.endpoint.worker_address,
            }
            | proxy.description
            for machine_id, proxy in self._proxies.items()
            if machine_id in self._node_infos
        ]
        return {
            "processes": [{"pid": self._bridge_process.pid, "role": "bridge"}],
            "gpus": [
                gpu.describe()
                for machine in self._scheduler.state.machines.by_id.values()
                for gpu in machine.gpus
            ],
            "memory_used": sum(machine.get("memory_used", 0) for machine in machines),
            "store": self._server.describe_store(),
            "fetched": self._directory.cache.fetched_bytes,
            "machines": machines,
        }

    def describe_machines(self) -> list[dict[str, Any]]:
        """Return the "id", "hostname" and "ip" of every machine that has joined."""
        return [
            {"id": machine_id, "hostname": info.hostname, "ip": info.ip}
            for machine_id, info in sorted(self._node_infos.items())
        ]

    def close(self) -> None:
        """Return once every remote node has exited, so that the cluster can be used again."""
        self._is_closing = True
        for proxy in self._proxies.values():
            proxy.send(messages.CloseNode(set(filter(self._scheduler.is_idle_actor, proxy.client_ids))))
        self._loop.run_until(lambda: not self._proxies, CLOSE_TIMEOUT_SECONDS)
        self._bridge.close()
        self._bridge_process.kill()
        self._bridge_process.wait()

    # Joining and leaving

    def _wait_for_workers(self, driver_fd: int) -> None:
        membership = self._membership

        def has_driver_exited() -> bool:
            # The driver sends nothing before its `Welcome`, so a readable socket is a closed one.
            return bool(select.select([driver_fd], [], [], 0)[0])

        self._loop.run_until(
            lambda: self._has_connected or membership.scheduler_error or has_driver_exited(), _CONNECT_TIMEOUT
        )
        self._loop.run_until(
            lambda: (
                self._failed_addresses.issuperset(membership.get_joinable_addresses()) or has_driver_exited()
            ),
            _JOIN_TIMEOUT,
        )
        if not self._has_connected:
            self.close()
            raise ConnectionError(
                f"No Dask scheduler answers at {self._cluster_settings.address}: "
                f"{membership.scheduler_error or 'no answer in time'}. "
                "Check the address, and that the TLS settings are the cluster's."
            )
        if membership.refusal_reasons and not membership.machine_ids:
            self.close()
            raise ValueError(
                f"No worker can take part. {membership.describe_refusal(min(membership.refusal_reasons))}"
            )

    def _launch_node(self, address: str) -> None:
        """Each launch has a new machine id, so that no late message of a lost machine can be counted."""
        machine_id, run_id = next(self._machine_ids), self._server.run.id
        endpoint, timeout = (
            messages.Endpoint(address, f"nestune-{run_id}-{machine_id}"),
            self._cluster_settings.machine_timeout,
        )
        settings = messages.RemoteNodeSettings(
            run_id, machine_id, timeout, os.path.expanduser("~"), self._run_settings
        )
        request_id = self._connector.add_request(partial(self._handle_launch_result, machine_id, endpoint))
        self._bridge.send(
            messages.LaunchRemoteNode(request_id, endpoint, run_id, pickle.dumps(settings), timeout)
        )
        self._launched_addresses.add(address)

    def _handle_launch_result(
        self, machine_id: int, endpoint: messages.Endpoint, result: Descriptor | Exception
    ) -> None:
        if isinstance(result, Exception):
            self._allow_relaunch(endpoint.worker_address)
            if isinstance(result, messages.IncompatibleWorkerError):
                self._refuse_worker(endpoint.worker_address, str(result))
            else:
                self._report_unreachable(endpoint.worker_address, str(result))
        elif not self._is_closing:
            self._proxies[machine_id] = RemoteNodeProxy(
                machine_id,
                endpoint,
                result,
                self._server,
                self._console,
                self._connector,
                self._directory,
                self._cluster_settings.baseline_environment,
                self._handle_lifecycle_message,
            )

    def _handle_lifecycle_message(self, proxy: RemoteNodeProxy, message: LifecycleMessage | None) -> None:
        match message:
            case messages.NodeReady():
                self._add_machine(proxy, message)
            case messages.NodeFailed(reason):
                self._refuse_worker(proxy.endpoint.worker_address, reason)
                self._remove_machine(proxy, reason)
            case messages.ReplicasCreated(run_directory):
                self._replica_directories.append(run_directory)
                for machine_id in self._membership.machine_ids.values():
                    self._proxies[machine_id].send(messages.WatchReplicas([run_directory]))
            case None:
                self._remove_machine(proxy, "its connection ended")

    def _add_machine(self, proxy: RemoteNodeProxy, info: messages.NodeReady) -> None:
        self._node_infos[proxy.machine_id] = info
        self._membership.machine_ids[proxy.endpoint.worker_address] = proxy.machine_id
        self._failed_addresses.discard(proxy.endpoint.worker_address)
        self._scheduler.send_event(
            events.MachineAdded(proxy.machine_id, info.amounts, info.gpus, self._run_settings.share_gpus)
        )
        proxy.send(messages.WatchReplicas(self._replica_directories.copy()))
        proxy.send(messages.SetDriverSuspended(self._is_driver_suspended))
        if info.gpus:
            self._gpu_proxies.add(proxy)
            proxy.send(messages.SetGpuDemand(self._has_queued_gpu_request))

    def _remove_machine(self, proxy: RemoteNodeProxy, reason: str) -> None:
        machine_id, address = proxy.machine_id, proxy.endpoint.worker_address
        proxy.close()
        del self._proxies[machine_id]
        self._gpu_proxies.discard(proxy)
        self._membership.remove_worker(address)
        self._allow_relaunch(address)
        if self._is_closing:
            return
        if machine := self._scheduler.state.machines.by_id.get(machine_id):
            name = f"{self._node_infos[machine_id].hostname} ({address})"
            if not machine.is_suspended:
                self._console.print_notice(f"The machine {name} is lost: {reason}.")
            self._scheduler.send_event(
                events.MachineLost(machine_id, sorted(proxy.client_ids), f"{name}: {reason}")
            )
        else:
            self._report_unreachable(address, reason)
        self._publish_status()

    def _allow_relaunch(self, address: str) -> None:
        self._loop.call_later(_RELAUNCH_DELAY, self._launched_addresses.discard, address)

    def _refuse_worker(self, address: str, reason: str) -> None:
        self._membership.refusal_reasons[address] = reason
        self._failed_addresses.add(address)
        self._console.print_notice(self._membership.describe_refusal(address))

    def _report_unreachable(self, address: str, reason: str) -> None:
        if address not in self._failed_addresses and self._membership.is_running_by_address.get(address):
            self._failed_addresses.add(address)
            self._console.print_notice(
                f"The Dask worker {address} has not joined, and will be tried again: {reason}."
            )

    def _publish_status(self) -> None:
        status = self._membership.get_status()
        if status != self._scheduler.state.machines.cluster_status:
            self._scheduler.send_event(status)

    # The bridge

    def _start_bridge(self) -> None:
        own_socket, bridge_socket = socket.socketpair()
        with bridge_socket:
            command = build_python_command("runtime.cluster.bridge", str(bridge_socket.fileno()))
            self._bridge_process = subprocess.Popen(
                command, pass_fds=[bridge_socket.fileno()], stdin=subprocess.DEVNULL
            )
        self._bridge = AsyncConnection(
            self._loop,
            own_socket,
            self._handle_bridge_event,
            self._handle_bridge_exit,
            messages.BROKER_EVENT_DECODER,
        ).listen()
        self._bridge.send(
            messages.ConnectScheduler(self._cluster_settings.address, self._cluster_settings.dask_settings)
        )

    def _restart_bridge(self) -> None:
        if self._is_closing:
            return
        try:
            self._start_bridge()
        except OSError as error:
            text = f"No process could be started to connect to Dask: {error}. Work waits until one can."
            self._scheduler.send_event(events.NoticeRequested("bridge", text))
            self._loop.call_later(_RELAUNCH_DELAY, self._restart_bridge)
        else:
            self._connector.broker = self._bridge

    def _handle_bridge_event(self, event: messages.BrokerEvent) -> None:
        match event:
            case messages.ConnectionResult(request_id, result):
                self._connector.resolve_request(request_id, result)
            case messages.DaskWorkers():
                self._update_workers(event)
            case messages.SchedulerUnreachable(reason):
                self._handle_scheduler_error(reason)

    def _handle_bridge_exit(self) -> None:
        """The bridge has died, or this process had no free descriptor to receive a connection from it."""
        self._bridge_process.kill()
        self._bridge_process.wait()
        if self._may_restart_bridge:
            self._may_restart_bridge, self._is_update_pending = False, True
            self._loop.call_later(_RELAUNCH_DELAY, self._restart_bridge)
        else:
            self._handle_scheduler_error("the process that connects to it has died")
        self._connector.fail_requests()

    def _update_workers(self, workers: messages.DaskWorkers) -> None:
        self._has_connected = self._may_restart_bridge = True
        self._is_update_pending = False
        self._membership.update_workers(workers)
        for proxy in list(self._proxies.values()):
            if proxy.endpoint.worker_address not in workers.is_running_by_address:
                self._remove_machine(proxy, "its Dask worker has left the cluster")
        for address in self._membership.get_joinable_addresses():
            if address not in self._launched_addresses and not self._is_closing:
                self._launch_node(address)
        self._publish_status()

    def _handle_scheduler_error(self, reason: str) -> None:
        self._may_restart_bridge = False
        if self._has_connected and not (self._membership.scheduler_error or self._is_closing):
            self._console.print_notice(
                f"The Dask scheduler is out of reach, so no machine can join: {reason}."
            )
        self._membership.scheduler_error = self._membership.scheduler_error or reason
        self._publish_status()

    # Heartbeats and demand

    def _handle_tick(self) -> None:
        self._tick_count += 1
        machine_timeout = self._cluster_settings.machine_timeout
        heartbeat_ticks = max(1, int(machine_timeout / _TICK_INTERVAL / _HEARTBEATS_PER_TIMEOUT))
        for machine_id, proxy in list(self._proxies.items()):
            proxy.silent_tick_count += 1
            has_joined, silent_seconds = (
                machine_id in self._node_infos,
                proxy.silent_tick_count * _TICK_INTERVAL,
            )
            if silent_seconds > (machine_timeout if has_joined else _NODE_START_TIMEOUT):
                self._remove_machine(proxy, f"it was silent for {silent_seconds:.0f} s")
            elif has_joined and (self._tick_count + machine_id) % heartbeat_ticks == 0:
                proxy.send(messages.Heartbeat())
        if not (self._is_update_pending or self._membership.scheduler_error):
            self._is_update_pending = True
            queue, machines = self._scheduler.state.queue, self._scheduler.state.machines
            needed_ids = scaling.get_needed_machine_ids(queue, machines)
            missing_count = scaling.count_missing_machines(queue, machines, self._loop.now)
            self._bridge.send(
                self._membership.update_demand(needed_ids, missing_count, self._get_idle_seconds)
            )
        self._loop.call_later(_TICK_INTERVAL, self._handle_tick)

    def _get_idle_seconds(self, machine_id: int) -> float:
        proxy = self._proxies[machine_id]
        if (
            self._scheduler.state.machines.by_id[machine_id].attempts
            or self._directory.object_counts[machine_id]
        ):
            proxy.idle_since = self._loop.now
        return self._loop.now - proxy.idle_since


def main(driver_fd: str, output_fd: str) -> None:
    """Run the driver's node with a `ClusterManager`."""
    node_main.main(driver_fd, output_fd, partial(ClusterManager, int(driver_fd)))
