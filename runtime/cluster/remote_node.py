"""The node on a Dask worker, which runs attempts for the scheduler in the driver's node."""

import os
import pickle
import signal
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from math import inf
from time import monotonic
from typing import Any

from msgspec.structs import replace

from runtime.cluster import environment, messages
from runtime.cluster.connector import Callback, Connector, Transfer, to_socket
from runtime.cluster.file_sync.replica_manager import ReplicaManager
from runtime.cluster.object_transfer import (
    CachedSegment,
    RemoteSegment,
    SegmentCache,
    load_remote_segment,
    make_encoder,
    prepare_upload,
)
from runtime.cluster.scheduler_proxy import RemoteConsole, SchedulerProxy
from runtime.machine.resource_limits import Limit, detect_resource_limits
from runtime.node import registry
from runtime.node.capacity import Capacity
from runtime.node.loop import AsyncConnection, EventLoop
from runtime.node.server import NodeServer, ignore_signals, use_run_directory
from runtime.node.worker_pool import WorkerPool
from runtime.objects.segments import Segment
from runtime.protocol import wire
from runtime.protocol.messages import PutLargeObject, PutObject, Reply, SyncFiles, ToNode
from runtime.protocol.program import Program
from runtime.protocol.records import CPU, GPU, MACHINE_SHIFT, MEMORY, RunInfo, Value
from runtime.scheduler.events import ClientMessage
from runtime.scheduler.instructions import ForgetObject, Send, StartAttempt, StopAttempt

# Of the run's machine timeout. A disconnected node must have killed its tasks before they start elsewhere.
_OWN_TIMEOUT_RATIO = 0.6
_CHECK_INTERVAL = 0.25
_DESCRIPTION_INTERVAL = 5.0  # For changes in memory use alone, which are constant.


class RemoteNode:
    """Raises ValueError or OSError if the Dask worker's resources cannot be provided."""

    def __init__(
        self,
        settings: messages.RemoteNodeSettings,
        worker_info: messages.DaskWorkerInfo,
        driver_socket: socket.socket,
        broker_socket: socket.socket,
    ) -> None:
        self._machine_id, run_settings = settings.machine_id, settings.run_settings
        self._environment = dict(os.environ)
        self._dask_worker_pid = os.getppid()
        self._timeout = settings.machine_timeout * _OWN_TIMEOUT_RATIO
        self._is_closing = False
        self._programs: dict[int, tuple[Program, Value]] = {}
        self._sources: dict[int, Value] = {}
        self._object_numbers = count()
        self._released_keys: deque[messages.ObjectKey] = deque()
        self._description_summary: object = None
        capacity = _get_capacity(settings, worker_info)
        loop = self._loop = EventLoop()
        driver = self._driver = AsyncConnection(
            loop,
            driver_socket,
            self._handle_driver_message,
            self._disconnect_from_run,
            messages.REMOTE_NODE_DECODER,
            make_encoder({Segment: self._reduce_segment}),
        ).listen()
        broker = AsyncConnection(
            loop,
            broker_socket,
            self._handle_message,
            self._disconnect_from_run,
            messages.BROKER_EVENT_DECODER,
        ).listen()
        self._connector = Connector(loop, broker, settings.machine_timeout)
        self._cache = RemoteSegment.cache = SegmentCache(loop, self._start_transfer)
        RemoteSegment.factory = partial(RemoteSegment, on_release=self._released_keys.append)
        console = RemoteConsole(driver, run_settings.log_to_driver)
        self._replicas = ReplicaManager(
            worker_info.run_directory,
            settings.driver_home_directory,
            self._start_transfer,
            console.print_notice,
            partial(driver.send, messages.ReplicasCreated(worker_info.run_directory)),
        )
        self._scheduler = SchedulerProxy(loop, driver, self._replicas, int(capacity.memory.amount))
        address = os.path.join(worker_info.run_directory, registry.SOCKET_NAME)
        run = RunInfo(settings.run_id, address, run_settings.namespace, True, worker_info.ip)
        first_client_id = self._machine_id << MACHINE_SHIFT | 1
        self._server = NodeServer(
            loop, self._scheduler, run, capacity.store_bytes, first_client_id, self._handle_client_message
        )
        self._pool = WorkerPool(self._server, console, self._machine_id, capacity, self._dask_worker_pid)
        self._pool.save_files = self._replicas.close_replica
        self._message_handlers: dict[type, Callable[[Any], object]] = {
            Send: self._send_to_client,
            StopAttempt: self._pool.stop_attempt,
            ForgetObject: self._forget_object,
            messages.StartRemoteAttempt: self._start_attempt,
            messages.DefineProgram: self._define_program,
            messages.DefineSources: lambda message: self._sources.update(
                {message.object_id: message.sources}
            ),
            messages.DropObject: lambda message: self._cache.entries.pop(message.key, None),
            messages.WatchReplicas: lambda message: self._replicas.unowned.watch(message.run_directories),
            messages.SetGpuDemand: self._set_gpu_demand,
            messages.SetDriverSuspended: self._set_driver_suspended,
            messages.Heartbeat: driver.send,
            messages.CloseNode: self._request_close,
            messages.ConnectionResult: lambda event: self._connector.resolve_request(
                event.request_id, event.result
            ),
            messages.IncomingConnection: self._accept_connection,
        }
        driver.send(
            messages.NodeReady(
                capacity.amounts, self._pool.gpus.statuses, os.uname().nodename, worker_info.ip
            )
        )
        self._last_message_time = monotonic()
        self._run_periodic_check()

    def serve(self) -> None:
        """Run the event loop until the run ends, or until the driver's node or the Dask worker is lost."""
        loop, received_signals = self._loop, []
        signal.signal(signal.SIGTERM, lambda number, _: received_signals.append(number))
        try:
            while not self._is_closing:
                loop.run_once(inf, lambda _: self._disconnect_from_run() if received_signals else None)
                self._pool.gpus.poll_if_requested()
                loop.flush()
                if self._released_keys:
                    keys = [self._released_keys.popleft() for _ in range(len(self._released_keys))]
                    self._driver.send(messages.ReleaseObjects(keys))
        finally:
            self._server.stop_listening()
            self._pool.close()
            self._connector.abort_transfers(None)
            self._replicas.unowned.remove_all()
            loop.run_until(lambda: not self._driver.backlog, self._timeout)

    # Messages from the driver's node and the broker

    def _handle_driver_message(self, message: object) -> None:
        self._last_message_time = self._loop.now
        self._message_handlers[type(message)](message)

    def _handle_message(self, message: object) -> None:
        self._message_handlers[type(message)](message)

    def _send_to_client(self, send: Send) -> None:
        if connection := self._server.connections.get(send.client_id):
            connection.send(send.message)

    def _start_attempt(self, start: messages.StartRemoteAttempt) -> None:
        program, function = self._programs[start.program_id]
        request = start.assignment.options.resources
        if request.others and (memory_limit := request.memory):
            self._scheduler.memory_limits[start.attempt_id] = memory_limit
        self._pool.start_attempt(
            StartAttempt(
                start.attempt_id,
                self._machine_id,
                start.gpu_ids,
                start.gpu_fraction,
                program,
                start.program_id,
                function,
                self._sources[program.sources],
                start.assignment,
            )
        )

    def _define_program(self, message: messages.DefineProgram) -> None:
        program = environment.localize_program(message.program, self._environment, self._replicas.get_root)
        self._programs[message.object_id] = program, message.function

    def _forget_object(self, message: ForgetObject) -> None:
        self._programs.pop(message.object_id, None)
        self._sources.pop(message.object_id, None)
        self._pool.forget_object(message.object_id)

    def _set_gpu_demand(self, message: messages.SetGpuDemand) -> None:
        self._scheduler.is_gpu_requested = message.has_queued_request

    def _set_driver_suspended(self, message: messages.SetDriverSuspended) -> None:
        self._server.is_driver_stopped = lambda: message.is_suspended

    def _request_close(self, message: messages.CloseNode) -> None:
        self._scheduler.idle_actor_ids, self._is_closing = message.idle_actor_ids, True

    def _disconnect_from_run(self) -> None:
        """The run counts nothing more from this machine, so it must have no further effects."""
        self._is_closing = True
        self._driver.close()
        self._connector.abort_transfers(None)
        self._connector.fail_requests()

    def _run_periodic_check(self) -> None:
        now = self._loop.now
        if now - self._last_message_time > self._timeout or os.getppid() != self._dask_worker_pid:
            self._disconnect_from_run()
        description = self._pool.describe()
        description["fetched"] = self._cache.fetched_bytes
        summary = (
            now // _DESCRIPTION_INTERVAL,
            len(description["processes"]),
            description["store"],
            description["fetched"],
        )
        if summary != self._description_summary:
            self._description_summary = summary
            self._driver.send(messages.NodeDescription(description))
        self._loop.call_later(_CHECK_INTERVAL, self._run_periodic_check)

    # Messages from this machine's clients

    def _handle_client_message(self, client_id: int, message: ToNode) -> None:
        if isinstance(message, SyncFiles):
            request_id = message.request_id
            self._replicas.handle_request(
                message, lambda result: self._send_to_client(Send(client_id, Reply(request_id, result)))
            )
            return
        put = message.put if type(message) is PutLargeObject else message
        if type(put) is PutObject and put.program:
            put.program = environment.make_portable(put.program, self._environment)
        self._scheduler.send_event(ClientMessage(client_id, message))

    def _reduce_segment(self, segment: Segment) -> tuple[Any, ...]:
        if segment.lost:
            return segment.__reduce__()
        key = messages.ObjectKey(self._machine_id, next(self._object_numbers))
        self._cache.entries[key] = CachedSegment(segment)
        return load_remote_segment, (key, segment.size, None)

    # Transfers

    def _start_transfer(
        self,
        endpoint: messages.Endpoint | None,
        purpose: messages.ConnectionPurpose,
        transfer: Transfer,
        callback: Callback,
    ) -> None:
        run_transfer = partial(self._connector.run_transfer, transfer=transfer, callback=callback)
        if not self._driver.is_open:
            callback(ConnectionError("this machine has left the run"))
        elif endpoint:
            self._connector.connect(endpoint, purpose, run_transfer)
        else:
            self._driver.send(
                messages.RequestReverseConnection(self._connector.add_request(run_transfer), purpose)
            )

    def _accept_connection(self, event: messages.IncomingConnection) -> None:
        match pickle.loads(event.purpose):
            case messages.ObjectRequest(key):
                self._connector.run_transfer(event.descriptor, prepare_upload(self._cache.get_segment(key)))
            case messages.ReverseConnection(request_id):
                self._connector.resolve_request(request_id, event.descriptor)


def _get_capacity(settings: messages.RemoteNodeSettings, worker_info: messages.DaskWorkerInfo) -> Capacity:
    limits, resources = detect_resource_limits(), worker_info.resources
    limits.cpu_limits.append(Limit(worker_info.thread_count, "the Dask worker's threads"))
    if worker_info.memory_limit:
        limits.memory_limits.append(Limit(worker_info.memory_limit, "the Dask worker's memory limit"))
    for name, resource_limits in ((CPU, limits.cpu_limits), (MEMORY, limits.memory_limits)):
        if name in resources:
            resource_limits.append(Limit(resources[name], f"the Dask worker's resource {name!r}"))
    run_settings = replace(
        settings.run_settings,
        driver_pid=os.getppid(),
        gpus=int(resources[GPU]) if GPU in resources else None,
        resources=tuple(
            (name, amount) for name, amount in resources.items() if name not in (CPU, GPU, MEMORY)
        ),
    )
    return Capacity(run_settings, limits)


def main(broker_fd: str) -> None:
    """Run a remote node on the socket that the worker plugin has passed, and exit the process."""
    ignore_signals()
    broker_socket = socket.socket(fileno=int(broker_fd))
    broker_socket.set_inheritable(False)
    start = wire.receive_first_message(broker_socket, messages.BROKER_EVENT_DECODER)
    driver_socket = to_socket(start.descriptor)
    with use_run_directory(start.worker_info.run_directory):
        try:
            node = RemoteNode(
                pickle.loads(start.node_settings), start.worker_info, driver_socket, broker_socket
            )
        except (ValueError, OSError) as error:
            [packet] = wire.encode([messages.NodeFailed(str(error).rstrip("."))])
            driver_socket.sendall(packet.data)
            return
        node.serve()
    os._exit(0)
