"""In the driver's node: the connection to one remote node, and what that node has been sent."""

from collections.abc import Callable
from functools import partial
from typing import Any

from runtime.cluster import messages
from runtime.cluster.connector import Connector, to_socket
from runtime.cluster.environment import make_portable
from runtime.cluster.file_sync.server import serve_file_request
from runtime.cluster.object_directory import ObjectDirectory
from runtime.cluster.object_transfer import RemoteSegment, load_remote_segment, make_encoder, prepare_upload
from runtime.node.loop import AsyncConnection
from runtime.node.output import Console
from runtime.node.server import NodeServer
from runtime.objects.segments import Segment
from runtime.protocol.messages import WriteOutput
from runtime.protocol.wire import Descriptor
from runtime.scheduler import events
from runtime.scheduler.instructions import ForgetObject, StartAttempt

type LifecycleMessage = messages.NodeReady | messages.NodeFailed | messages.ReplicasCreated


class RemoteNodeProxy:
    """Passes the node's events to the scheduler. Once it is closed, nothing more is received from the node.

    `on_lifecycle_message` receives what concerns the whole cluster, and None when the connection ends.
    """

    def __init__(
        self,
        machine_id: int,
        endpoint: messages.Endpoint,
        descriptor: Descriptor,
        server: NodeServer,
        console: Console,
        connector: Connector,
        directory: ObjectDirectory,
        baseline_environment: dict[str, str],
        on_lifecycle_message: Callable[[RemoteNodeProxy, LifecycleMessage | None], None],
    ) -> None:
        self.machine_id = machine_id
        self.endpoint = endpoint
        self.client_ids: set[int] = set()  # Of the connected clients that the scheduler knows.
        self.description: dict[str, Any] = {}
        self.silent_tick_count = 0  # Counted in ticks, so that a pause of this process loses no machine.
        self.idle_since = server.loop.now
        self._server, self._console, self._connector, self._directory = server, console, connector, directory
        self._baseline_environment = baseline_environment
        self._defined_ids: set[int] = set()  # The functions and sources that the node has.
        # Keeps each large value alive until the node has released every message that named it.
        self._shared_segments: dict[messages.ObjectKey, list[Segment]] = {}
        self._unwritable_path = ""
        notify_manager = partial(on_lifecycle_message, self)
        self._message_handlers: dict[type, Callable[[Any], None]] = {
            events.ClientMessage: lambda event: server.on_message(event.client_id, event.message),
            events.AttemptStarted: self._add_client,
            events.DriverConnected: self._add_client,
            events.ClientDisconnected: self._remove_client,
            WriteOutput: console.send,
            messages.AppendOutput: self._append_output,
            messages.Heartbeat: lambda _: None,
            messages.NodeDescription: self._store_description,
            messages.ReleaseObjects: self._release_objects,
            messages.RequestReverseConnection: self._open_reverse_connection,
            messages.NodeReady: notify_manager,
            messages.NodeFailed: notify_manager,
            messages.ReplicasCreated: notify_manager,
        }
        self._connection = AsyncConnection(
            server.loop,
            to_socket(descriptor),
            self._handle_message,
            partial(notify_manager, None),
            messages.DRIVER_NODE_DECODER,
            make_encoder({Segment: self._reduce_segment, RemoteSegment: self._reduce_segment}),
        ).listen()
        self.send = self._connection.send
        directory.endpoints[machine_id] = endpoint

    def start_attempt(self, start: StartAttempt) -> None:
        """Send the attempt, after its function and sources if the node lacks them."""
        if start.program_id not in self._defined_ids:
            if start.program.sources not in self._defined_ids:
                self.send(messages.DefineSources(start.program.sources, start.sources))
            program = make_portable(start.program, self._baseline_environment)
            self.send(messages.DefineProgram(start.program_id, program, start.function))
            self._defined_ids.update((start.program_id, start.program.sources))
        self.send(
            messages.StartRemoteAttempt(
                start.attempt_id, start.gpu_ids, start.gpu_fraction, start.program_id, start.assignment
            )
        )
        self.idle_since = self._server.loop.now

    def forget_object(self, object_id: int) -> None:
        """Make the node drop a freed function or source snapshot, if it has that."""
        if object_id in self._defined_ids:
            self._defined_ids.remove(object_id)
            self.send(ForgetObject(object_id))

    def close(self) -> None:
        """Close the connection, and abort the transfers from and to the node."""
        self._connection.close()
        self._shared_segments.clear()
        self._connector.abort_transfers(self.endpoint)
        del self._directory.endpoints[self.machine_id]

    def _handle_message(self, message: Any) -> None:
        self.silent_tick_count = 0
        self._message_handlers.get(type(message), self._server.scheduler.send_event)(message)

    def _add_client(self, event: events.AttemptStarted | events.DriverConnected) -> None:
        self.client_ids.add(event.client_id)
        self._server.scheduler.send_event(event)

    def _remove_client(self, event: events.ClientDisconnected) -> None:
        self.client_ids.discard(event.client_id)
        self._server.scheduler.send_event(event)

    def _store_description(self, message: messages.NodeDescription) -> None:
        self.description = message.description

    def _append_output(self, output: messages.AppendOutput) -> None:
        try:
            if output.path != self._unwritable_path:
                self._console.open_output_file(output.path)(output.data)
        except OSError as error:
            self._unwritable_path = output.path
            self._console.report_write_error(output.path, error)

    def _reduce_segment(self, segment: Segment) -> tuple[Any, ...]:
        if segment.lost:
            return segment.__reduce__()
        key, endpoint = self._directory.share_segment(segment, self.machine_id)
        self._shared_segments.setdefault(key, []).append(segment)
        return load_remote_segment, (key, segment.size, endpoint)

    def _release_objects(self, message: messages.ReleaseObjects) -> None:
        for key in message.keys:
            self._shared_segments[key].pop()
            if not self._shared_segments[key]:
                del self._shared_segments[key]

    def _open_reverse_connection(self, request: messages.RequestReverseConnection) -> None:
        def serve_request(result: Descriptor | Exception) -> None:
            if isinstance(result, Exception):
                self.send(messages.ConnectionResult(request.request_id, result))
            elif self._connection.is_open and isinstance(request.purpose, messages.ObjectRequest):
                upload = prepare_upload(self._directory.get_segment(request.purpose.key))
                self._connector.run_transfer(result, upload, endpoint=self.endpoint)
            elif self._connection.is_open:
                self._connector.run_transfer(result, serve_file_request, endpoint=self.endpoint)

        self._connector.connect(self.endpoint, messages.ReverseConnection(request.request_id), serve_request)
