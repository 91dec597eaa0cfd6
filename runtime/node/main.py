"""The process that hosts the scheduler, from the driver's settings to the end of the run."""

import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from runtime import system
from runtime.node import reaper, registry
from runtime.node.capacity import Capacity
from runtime.node.local_executor import LocalExecutor
from runtime.node.loop import AsyncConnection, EventLoop
from runtime.node.output import Console
from runtime.node.scheduler_interface import Executor, LocalScheduler
from runtime.node.server import NodeServer, ignore_signals, use_run_directory
from runtime.node.worker_pool import WorkerPool
from runtime.protocol import messages, wire
from runtime.protocol.records import RUN_PREFIX, RunInfo, RunSettings, from_fixed_point
from runtime.scheduler import events, instructions

_OUTPUT_FLUSH_TIMEOUT = 40.0  # For the driver to read the last output.
_DRIVER_CHECK_INTERVAL = 0.5
_MIN_SUSPENSION_SECONDS = 0.01  # Less is the difference between two readings of the clock.
_PLACEMENT_REQUESTED = events.PlacementRequested()

type ExecutorFactory = Callable[[NodeServer, LocalScheduler, Console, Capacity, RunSettings], Executor]


class Node:
    """Passes events to the scheduler, and executes its instructions.

    The constructor raises ValueError or ConnectionError if the settings cannot be met.
    """

    def __init__(
        self, settings: RunSettings, directory: str, output: socket.socket, create_executor: ExecutorFactory
    ) -> None:
        self._settings = settings
        self._launch_directory = ""
        with suppress(OSError):  # It has been deleted.
            self._launch_directory = os.getcwd()
        self._parent_pid = os.getppid()  # The reaper, or the driver where there is none.
        self._is_closing = False
        self._suspended_seconds = 0.0  # The total that the scheduler has been told.
        self._printed_errors: set[int] = set()
        self._capacity = capacity = Capacity(settings)
        self._loop = loop = EventLoop()
        self._scheduler = scheduler = LocalScheduler(loop.now)
        connection = AsyncConnection(loop, output, lambda _: None, lambda: None).listen()
        self._console = Console(connection, settings.log_to_driver)
        run_id = os.path.basename(directory).rpartition("-")[2]
        address = os.path.join(directory, registry.SOCKET_NAME)
        run = RunInfo(run_id, address, settings.namespace, bool(settings.cluster))
        # The messages that are not the scheduler's.
        self._message_handlers: dict[type, Callable[[int, Any], object]] = {
            messages.Wake: self._send_to_client,
            messages.CallInDriver: lambda _, call: self._console.send(call),
            messages.SetMaxMachines: lambda _, message: self._executor.set_max_machines(message.max_machines),
            messages.PutLargeObject: self._put_large_object,
            messages.GetMachines: self._describe_machines,
            messages.GetState: self._describe_state,
        }
        self._server = NodeServer(loop, scheduler, run, capacity.store_bytes, 1, self._handle_message)
        self._server.is_driver_stopped = partial(system.is_stopped, settings.driver_pid)
        self._executor = create_executor(self._server, scheduler, self._console, capacity, settings)
        if isinstance(pool := self._executor, WorkerPool):
            self._message_handlers[messages.PrestartForkServer] = lambda _, message: (
                pool.prestart_fork_server(message)
            )

    def serve(self, driver: socket.socket) -> None:
        """Run the event loop until the driver disconnects or dies."""
        self._server.add_driver(driver, self._request_close)
        self._check_driver()
        try:
            while not self._is_closing:
                self._loop.run_once(self._scheduler.state.next_deadline, self._advance_clock)
                self._execute_instructions()
        finally:
            self._close_node()

    def _advance_clock(self, now: float) -> None:
        suspended_seconds = now - self._server.clock.get_time() - self._suspended_seconds
        if suspended_seconds < _MIN_SUSPENSION_SECONDS:
            suspended_seconds = 0.0
        self._suspended_seconds += suspended_seconds
        self._scheduler.send_event(events.ClockAdvanced(now, suspended_seconds))

    def _handle_message(self, client_id: int, message: messages.ToNode) -> None:
        if isinstance(message, messages.Request):
            self._execute_instructions()  # The reply must reflect all the client's earlier messages.
        try:
            if handler := self._message_handlers.get(type(message)):
                handler(client_id, message)
            else:
                self._scheduler.send_event(events.ClientMessage(client_id, message))
        except Exception as error:
            if not (connection := self._server.connections.get(client_id)):
                raise
            # The sender may be waiting for an effect of the message, so it must get an error.
            self._console.print_notice(
                f"A client was disconnected, since its {type(message).__name__} message could not be handled.\n"
                f"{_format_exception(error)}"
            )
            connection.disconnect()

    def _execute_instructions(self) -> None:
        """Place the queue and execute instructions until neither leads to another event."""
        scheduler, executor, connections = self._scheduler, self._executor, self._server.connections
        while not self._is_closing:
            executor.prepare_placement()
            if scheduler.state.needs_placement:
                scheduler.send_event(_PLACEMENT_REQUESTED)
            batch, scheduler.pending_instructions = scheduler.pending_instructions, []
            for instruction in batch:
                if type(instruction) is instructions.Send:
                    if not (connection := connections.get(instruction.client_id)):
                        executor.send_to_remote_client(instruction)
                    elif type(instruction.message) is messages.ObjectReady:
                        connection.send_batched(instruction.message)
                    else:
                        connection.send(instruction.message)
                elif type(instruction) is instructions.StartAttempt:
                    executor.start_attempt(instruction)
                elif type(instruction) is instructions.StopAttempt:
                    executor.stop_attempt(instruction)
                elif type(instruction) is instructions.ForgetObject:
                    executor.forget_object(instruction.object_id)
                elif type(instruction) is instructions.PrintNotice:
                    self._console.print_notice(instruction.text)
                elif type(instruction) is instructions.ReportUnhandledError:
                    self._print_unhandled_error(instruction)
            if not (scheduler.pending_instructions or scheduler.state.needs_placement):
                return

    def _print_unhandled_error(self, report: instructions.ReportUnhandledError) -> None:
        """Print each distinct error once, since a loop of calls may repeat one thousands of times."""
        failure = report.error.failure
        if failure and hash(failure.message) not in self._printed_errors:
            self._printed_errors.add(hash(failure.message))
            self._console.print_notice(
                f"Unhandled error, whose reference was dropped without get():\n{failure.message}"
            )

    def _send_to_client(self, client_id: int, message: messages.ToClient) -> None:
        self._scheduler.pending_instructions.append(instructions.Send(client_id, message))

    def _put_large_object(self, client_id: int, request: messages.PutLargeObject) -> None:
        error_text = request.put.value.segment.lost
        if not error_text:
            self._scheduler.send_event(events.ClientMessage(client_id, request.put))
        self._send_to_client(client_id, messages.Reply(request.request_id, error_text))

    def _describe_machines(self, client_id: int, request: messages.GetMachines) -> None:
        machines = self._scheduler.state.machines.by_id
        totals = {machine.id: from_fixed_point(machine.total.to_amounts()) for machine in machines.values()}
        result = [
            entry | {"resources": totals.get(entry["id"])} for entry in self._executor.describe_machines()
        ]
        self._send_to_client(client_id, messages.Reply(request.request_id, result))

    def _describe_state(self, client_id: int, request: messages.GetState) -> None:
        driver_pid = self._settings.driver_pid
        state = self._scheduler.state.describe_state()
        state["allowance"] = self._capacity.describe()
        state |= self._executor.describe()
        own_processes = [{"pid": driver_pid, "role": "driver"}, {"pid": os.getpid(), "role": "node"}]
        state |= {
            "run": self._server.run.id,
            "driver": {
                "pid": driver_pid,
                "argv": self._settings.driver_argv,
                "folder": self._launch_directory,
            },
            "processes": own_processes + state["processes"],
        }
        self._send_to_client(client_id, messages.Reply(request.request_id, state))

    def _request_close(self) -> None:
        self._is_closing = True

    def _check_driver(self) -> None:
        """The driver's socket closes when it dies, unless a child that C code forked still holds it open."""
        driver_pid = self._settings.driver_pid
        reaper_parent_pid = (
            None if self._parent_pid == driver_pid else system.get_parent_pid(self._parent_pid)
        )
        self._is_closing |= os.getppid() != self._parent_pid or reaper_parent_pid not in (driver_pid, None)
        self._loop.call_later(_DRIVER_CHECK_INTERVAL, self._check_driver)

    def _close_node(self) -> None:
        self._is_closing = True
        self._server.stop_listening()
        for (
            instruction
        ) in self._scheduler.pending_instructions:  # The driver's exit has dropped its references.
            if type(instruction) is instructions.ReportUnhandledError:
                self._print_unhandled_error(instruction)
        self._executor.close()
        self._loop.run_until(lambda: not self._console.connection.backlog, _OUTPUT_FLUSH_TIMEOUT)


def _format_exception(error: Exception) -> str:
    try:
        import traceback  # At the top of the module, it would slow down the start of every run.
    except OSError:  # No descriptor is free.
        return repr(error)
    return "".join(traceback.format_exception(error)).rstrip()


def main(driver_fd: str, output_fd: str, create_executor: ExecutorFactory = LocalExecutor) -> None:
    """Run the node on the two sockets that the driver has passed, and exit the process."""
    ignore_signals()
    driver, output = socket.socket(fileno=int(driver_fd)), socket.socket(fileno=int(output_fd))
    driver.set_inheritable(False)
    output.set_inheritable(False)
    settings = wire.receive_first_message(driver, messages.NODE_DECODER).settings
    directory = os.path.abspath(tempfile.mkdtemp(prefix=RUN_PREFIX))
    with use_run_directory(directory):
        if system.CAN_FORK:
            reaper.fork_node(directory, (driver, output))
        try:
            node = Node(settings, directory, output, create_executor)
        except (ValueError, ConnectionError) as error:
            with suppress(ConnectionError):
                wire.send(driver, [messages.StartRefused(error)])
            return
        registry.register_run(directory)
        try:
            node.serve(driver)
        finally:
            registry.unregister_run(directory)
    os._exit(0)
