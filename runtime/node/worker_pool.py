"""Assigns attempts to worker processes on one machine, and releases their resources when those have exited."""

import errno
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, NamedTuple

from runtime.machine.gpus.errors import mentions_gpu_out_of_memory
from runtime.node.capacity import Capacity
from runtime.node.child_channels import ChildChannels
from runtime.node.fork_server_pool import ForkServerPool, Selection
from runtime.node.gpu_gate import GpuGate
from runtime.node.import_warnings import ImportWarnings
from runtime.node.memory_guard import MemoryGuard, WorkerProcess
from runtime.node.orphans import Orphans
from runtime.node.output import Console
from runtime.node.server import NodeServer
from runtime.node.worker_lifecycle import LIVE_STATES, WorkerAction, WorkerEvent, WorkerLifecycle, WorkerState
from runtime.protocol.fork_server_messages import (
    ChildEvent,
    ChildExited,
    ChildForked,
    ChildLost,
    Fork,
    ForkFailed,
)
from runtime.protocol.messages import (
    NODE_DECODER,
    ExitWorker,
    ForgetProgram,
    ImportPreloadable,
    ImportSlow,
    PrestartForkServer,
    RunTask,
    SendToSubmitter,
    TaskFinished,
    ToNode,
)
from runtime.protocol.program import WorkerSettings
from runtime.protocol.records import Value, ValueKind, make_failure
from runtime.scheduler.events import (
    AttemptCrashed,
    AttemptFinished,
    AttemptRejected,
    AttemptStarted,
    ClientDisconnected,
    NoticeRequested,
    ResourcesReleased,
    ResultsPinned,
)
from runtime.scheduler.instructions import StartAttempt, StopAttempt
from runtime.script_state.libraries import is_base_module
from runtime.workers import signaling

_EXHAUSTION_ERRORS = frozenset([errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM])
_TRIM_INTERVAL_SECONDS = 1.0
_RETRY_INTERVAL_SECONDS = 0.25  # For attempts that wait for descriptors or process slots.
_ACTOR_START_TIMEOUT_SECONDS = 5.0  # While only other actors, which may never exit, hold those.
_GPU_IDLE_TIMEOUT_SECONDS = 0.5  # How long a reusable worker keeps its GPUs without a task.
_EXIT_TIMEOUT_SECONDS = 60.0  # For exit handlers and threads that are not daemons.
_SHORT_EXIT_TIMEOUT_SECONDS = 5.0  # The same at the end of the run, or after a worker has disconnected.
_CLEANUP_TIMEOUT_SECONDS = 40.0  # For a GPU's barrier, and processes that are slow to die.
CLOSE_TIMEOUT_SECONDS = _SHORT_EXIT_TIMEOUT_SECONDS + _CLEANUP_TIMEOUT_SECONDS


class WorkerKind(NamedTuple):
    """Workers of one kind can run each other's tasks."""

    selection: Selection
    sources: int
    directory: str
    gpu_ids: tuple[str, ...]
    gpu_fraction: int


@dataclass(eq=False, slots=True)
class WorkerHandle:
    """The node's record of one worker."""

    id: int
    kind: WorkerKind
    channels: ChildChannels = field(init=False)
    lifecycle: WorkerLifecycle = field(default_factory=WorkerLifecycle)
    pid: int | None = None
    attempt: StartAttempt | None = None
    is_last_task: bool = False
    was_stopped: bool = False  # The scheduler has asked to stop an attempt that it was given.
    program_ids: set[int] = field(default_factory=set)  # The functions that it has been sent.
    call_counts: dict[str, int] = field(default_factory=dict)  # By `Program.code`, for `max_calls`.
    result: TaskFinished | None = None
    end_event: ChildEvent | None = None
    exit_deadline: float = inf
    barrier_seconds: float = 0.0


class WorkerPool:
    """Executes the scheduler's instructions for the machine `machine_id`, and sends it the resulting events.

    `driver_pid` is the process that has started the node, whose memory counts too.
    """

    def __init__(
        self, server: NodeServer, console: Console, machine_id: int, capacity: Capacity, driver_pid: int
    ) -> None:
        loop, scheduler = server.loop, server.scheduler
        # Receives a dead worker's id, and a callback for when the files that it wrote have reached the driver.
        self.save_files: Callable[[int, Callable[[], None]], None] = lambda _, callback: callback()
        self.gpus = GpuGate(loop, scheduler, machine_id, capacity.gpus, console.print_notice)
        self.console = console
        self._server, self._capacity = server, capacity
        self._loop, self._scheduler, self._send_event = loop, scheduler, scheduler.send_event
        self._orphans = Orphans(loop, console.print_notice)
        self._fork_servers = ForkServerPool(
            server, console, self._orphans, self.gpus, self._handle_process_event
        )
        self._memory = MemoryGuard(
            loop, scheduler, server.store, self, machine_id, capacity.memory, driver_pid
        )
        self._import_warnings = ImportWarnings(self._fork_servers.get_hazard)
        self._workers: dict[int, WorkerHandle] = {}  # Until their resources are released.
        self._workers_by_attempt: dict[int, WorkerHandle] = {}
        self._idle_workers: dict[int, WorkerHandle] = {}  # The one that has been idle longest is first.
        self._idle_workers_by_kind: dict[WorkerKind, dict[int, WorkerHandle]] = {}
        # Attempts that wait for an exiting worker's GPUs, for descriptors or for a process slot.
        self._delayed_attempts: dict[int, StartAttempt] = {}
        self._actor_deadlines: dict[int, float] = {}  # By attempt id.
        self._is_closing = False
        self._action_handlers: dict[WorkerAction, Callable[[WorkerHandle], None]] = {
            WorkerAction.REGISTER_PROCESS: self._register_process,
            WorkerAction.REPORT_START: self._report_start,
            WorkerAction.REPORT_RESULT: self._report_result,
            WorkerAction.WITHHOLD_RESULT: self._withhold_result,
            WorkerAction.ADD_TO_IDLE: self._add_to_idle,
            WorkerAction.REMOVE_FROM_IDLE: self._remove_from_idle,
            WorkerAction.SEND_EXIT: self._send_exit,
            WorkerAction.START_EXIT_TIMER: self._start_exit_timer,
            WorkerAction.START_DISCONNECT_TIMER: partial(self._start_exit_timer, is_short=True),
            WorkerAction.WARN_OF_BLOCKED_EXIT: self._warn_of_blocked_exit,
            WorkerAction.KILL: self._kill_worker,
            WorkerAction.CLEAN_UP: self._clean_up,
            WorkerAction.REPORT_OUTCOME: self._report_outcome,
            WorkerAction.RELEASE_RESOURCES: self._release_resources,
        }
        loop.call_later(_TRIM_INTERVAL_SECONDS, self._trim_processes)
        for note in capacity.notes:
            console.print_notice(note)

    # The scheduler's instructions

    def start_attempt(self, start: StartAttempt) -> None:
        """Send the attempt to an idle worker or a new one, now or once a process can be started."""
        try:
            program, options = start.program, start.options
            selection = self._fork_servers.select_server(start)
            kind = WorkerKind(
                selection, program.sources, program.directory, start.gpu_ids, start.gpu_fraction
            )
            is_reusable = options.max_calls != 1 and not options.actor
            if is_reusable and (idle_workers := self._idle_workers_by_kind.get(kind)):
                worker = next(reversed(idle_workers.values()))
                self._send_task(worker, start)
                self._dispatch_event(worker, WorkerEvent.TASK_ASSIGNED)
            elif start.gpu_ids and self._vacate_gpus(start.gpu_ids):
                self._delayed_attempts[start.attempt_id] = start
            else:
                self._fork_worker(kind, start)
        except (OSError, RuntimeError) as error:  # RuntimeError: no thread could be started.
            self._handle_start_error(start, error)

    def stop_attempt(self, stop: StopAttempt) -> None:
        """Kill the attempt's worker, or interrupt its task."""
        if self._delayed_attempts.pop(stop.attempt_id, None):
            self._abandon_attempt(stop.attempt_id, None)
        if not (worker := self._workers_by_attempt.get(stop.attempt_id)):
            return
        worker.was_stopped = True
        if stop.force:
            self._dispatch_event(worker, WorkerEvent.KILL_REQUESTED)
        else:
            worker.channels.connection.flush()  # `InterruptTask` must have arrived when the signal does.
            self._signal_worker(worker, signal.SIGINT)

    def forget_object(self, object_id: int) -> None:
        """Make fork servers and workers drop what they have derived from a freed object."""
        self._fork_servers.forget_object(object_id)
        for worker in self._workers.values():
            if object_id in worker.program_ids and not worker.is_last_task:
                worker.program_ids.remove(object_id)
                worker.channels.connection.send(ForgetProgram(object_id))

    # The node's and the memory guard's requests

    def prestart_fork_server(self, message: PrestartForkServer) -> None:
        """Begin the driver's imports in a fork server."""
        self._fork_servers.prestart_server(message.program, message.sources)

    def list_worker_processes(self) -> list[WorkerProcess]:
        """Return the workers whose processes exist."""
        return [
            WorkerProcess(worker.pid, worker.attempt.attempt_id, worker.attempt.options.resources.memory)
            if worker.attempt
            else WorkerProcess(worker.pid, None, None)
            for worker in self._workers.values()
            if worker.pid and worker.lifecycle.state in LIVE_STATES
        ]

    def list_fork_server_pids(self) -> list[int]:
        """Return the pids of the running fork servers."""
        return [server.pid for server in self._fork_servers.servers.values() if server.pid]

    def stop_idle_processes(self) -> None:
        """Stop all idle workers and unused fork servers, but keep one fork server if no work is running."""
        self._stop_idle_workers(keep_count=0)
        self._fork_servers.stop_unused_servers(keep_count=0 if self._workers else 1)

    def describe(self) -> dict[str, Any]:
        """Return this machine's part of `runtime.state()`."""
        processes: list[dict[str, Any]] = [
            {"pid": pid, "role": "template"} for pid in self.list_fork_server_pids()
        ]
        processes += [
            {
                "pid": worker.pid,
                "role": "worker",
                "work": worker.attempt.options.name if worker.attempt else None,
                "memory": self._memory.bytes_by_pid.get(worker.pid),
            }
            for worker in self._workers.values()
            if worker.pid
        ]
        return {
            "processes": processes,
            "allowance": self._capacity.describe(),
            "gpus": [status.describe() for status in self.gpus.statuses],
            "memory_used": self._memory.total_bytes,
            "store": self._server.describe_store(),
        }

    def close(self) -> None:
        """Let idle workers and actors exit, kill the rest, and return once every process is dead."""
        self._is_closing = True
        self._delayed_attempts.clear()
        for worker in list(self._workers.values()):
            is_idle = not worker.attempt or worker.result or self._scheduler.is_idle_actor(worker.id)
            self._dispatch_event(
                worker, WorkerEvent.EXIT_REQUESTED if is_idle else WorkerEvent.KILL_REQUESTED
            )
        self._fork_servers.cancel_pending_forks()
        self._loop.run_until(lambda: not self._workers, CLOSE_TIMEOUT_SECONDS)
        self._fork_servers.close(_SHORT_EXIT_TIMEOUT_SECONDS)
        for child in self._orphans.own_children:
            child.wait(_SHORT_EXIT_TIMEOUT_SECONDS)
        completions: list[bool] = []
        self._orphans.kill_all(lambda: completions.append(True))
        self.gpus.close()
        self._loop.run_until(lambda: completions, _CLEANUP_TIMEOUT_SECONDS)

    # Starting workers

    def _fork_worker(self, kind: WorkerKind, start: StartAttempt) -> None:
        fork_server = kind.selection.server
        worker = WorkerHandle(next(self._server.client_ids), kind)
        worker.channels = ChildChannels(
            self._loop,
            self.console,
            NODE_DECODER,
            partial(self._handle_message, worker),
            partial(self._dispatch_event, worker, WorkerEvent.DISCONNECTED),
        )
        environment = {}
        if start.gpu_ids:
            if not self.gpus.claim(worker.id, start):
                worker.channels.close()
                self._abandon_attempt(start.attempt_id, None)
                return
            inherited = dict(fork_server.key.context.environment)
            environment = self.gpus.get_worker_environment(worker.id, inherited)
        settings = WorkerSettings(
            client_id=worker.id,
            directory=self._fork_servers.directories.resolve_path(kind.directory),
            sources=kind.sources,
            deferred_imports=kind.selection.deferred_imports,
            gpu_ids=self.gpus.get_visible_ids(start.gpu_ids),
            environment=environment,
        )
        self._fork_servers.fork_worker(
            fork_server, start, Fork(worker.id, settings, *worker.channels.take_child_ends())
        )
        self._workers[worker.id] = worker
        self._server.connections[worker.id] = worker.channels.connection
        self._send_task(worker, start)
        if start.options.has_inbox and self.gpus.ids:  # Trials are the tasks with an inbox.
            imported_names = [module_import.name for module_import in start.program.script_imports]
            self.gpus.warn_about_idle_gpus(start.options.name, [*imported_names, *start.program.packages])

    def _send_task(self, worker: WorkerHandle, start: StartAttempt) -> None:
        options, channels = start.options, worker.channels
        worker.attempt = start
        self._workers_by_attempt[start.attempt_id] = worker
        call_count = worker.call_counts[start.program.code] = (
            worker.call_counts.get(start.program.code, 0) + 1
        )
        worker.is_last_task = bool(options.actor) or 0 < options.max_calls <= call_count
        function = None if start.program_id in worker.program_ids else start.function
        worker.program_ids.add(start.program_id)
        if options.output:
            channels.stdout.copy_to(options.output.stdout)
            channels.stderr.copy_to(options.output.stderr)
        if start.gpu_ids:
            self.gpus.begin_attempt(worker.id)
        # A GPU task's worker waits for ExitWorker, so that its memory is sampled before the exit frees it.
        exits_by_itself = worker.is_last_task and (bool(options.actor) or not start.gpu_ids)
        channels.connection.send(RunTask(start.program_id, function, exits_by_itself, start.assignment))

    def _vacate_gpus(self, gpu_ids: tuple[str, ...]) -> bool:
        """Stop the workers that use these GPUs without an attempt. Return whether there is any."""
        occupants = [
            worker
            for worker in self._workers.values()
            if not worker.attempt and not set(gpu_ids).isdisjoint(worker.kind.gpu_ids)
        ]
        for worker in occupants:
            self._stop_idle_worker(worker.id)
        return bool(occupants)

    def _handle_start_error(self, start: StartAttempt, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno not in _EXHAUSTION_ERRORS:
            self._abandon_attempt(
                start.attempt_id, f"No process could be started for {start.options.name}: {error}."
            )
        else:
            self._wait_for_process_slot(start, str(error))

    def _wait_for_process_slot(self, start: StartAttempt, reason: str) -> None:
        """Retry later. Failing would make the next attempt fail in the same way, and so on through the queue."""
        text = f"No process could be started for {start.options.name}: {reason}. Check `ulimit -n -u` and free memory."
        if start.options.actor:
            if any(worker.attempt and not worker.attempt.options.actor for worker in self._workers.values()):
                self._actor_deadlines.pop(start.attempt_id, None)
            deadline = self._loop.now + _ACTOR_START_TIMEOUT_SECONDS
            if self._actor_deadlines.setdefault(start.attempt_id, deadline) < self._loop.now:
                self._abandon_attempt(start.attempt_id, text)
                return
        self._send_event(
            NoticeRequested("process slots", f"{text} Work waits until a process can be started.")
        )
        self._stop_idle_workers(keep_count=0)
        self._fork_servers.stop_unused_servers(keep_count=1)
        if not self._is_closing:
            self._delayed_attempts[start.attempt_id] = start
            self._loop.call_later(_RETRY_INTERVAL_SECONDS, self._start_delayed_attempts)

    def _start_delayed_attempts(self) -> None:
        attempts, self._delayed_attempts = self._delayed_attempts, {}
        for start in attempts.values():
            self.start_attempt(start)

    def _abandon_attempt(self, attempt_id: int, error_text: str | None) -> None:
        """End an attempt that has no worker. Without `error_text` the scheduler queues its task again."""
        self._actor_deadlines.pop(attempt_id, None)
        if error_text:
            self._send_event(AttemptCrashed(attempt_id, make_failure("WorkerCrashedError", error_text), 0))
        else:
            self._send_event(AttemptRejected(attempt_id))
        self._send_event(ResourcesReleased(attempt_id))

    # Events, which the state machine turns into actions

    def _dispatch_event(self, worker: WorkerHandle, event: WorkerEvent) -> None:
        for action in worker.lifecycle.handle_event(event):
            self._action_handlers[action](worker)

    def _handle_process_event(self, event: ChildEvent) -> None:
        if not (worker := self._workers.get(event.child_id)):
            return  # A derived fork server that has been stopped.
        if isinstance(event, ChildForked):
            worker.pid = event.pid
            self._dispatch_event(worker, WorkerEvent.FORKED)
            return
        if worker.pid:
            worker.channels.connection.drain()
        was_killed_externally = isinstance(event, ChildExited) and event.exit_code == -signal.SIGKILL
        was_killed_externally &= worker.lifecycle.state is not WorkerState.KILLED
        if was_killed_externally and worker.attempt and not worker.result:
            self._memory.report_oom_kill(worker.attempt.attempt_id)
        worker.end_event = event
        self._dispatch_event(worker, WorkerEvent.PROCESS_ENDED)

    def _handle_message(self, worker: WorkerHandle, message: ToNode) -> None:
        if type(message) is TaskFinished:
            self._handle_result(worker, message)
        elif type(message) is ImportPreloadable:
            # A reused worker imports a small module once, whereas a larger fork server slows every fork.
            if worker.is_last_task or not is_base_module(message.module_name):
                self._fork_servers.preload_modules(worker.kind.selection.server, [message.module_name])
        elif type(message) is ImportSlow:
            if worker.attempt and (
                notice := self._import_warnings.record_slow_import(
                    worker.attempt, worker.kind.selection, message
                )
            ):
                self._send_event(notice)
        else:
            if worker.kind.gpu_ids and type(message) is SendToSubmitter:
                self.gpus.record_progress(worker.id)
            self._server.on_message(worker.id, message)

    def _handle_result(self, worker: WorkerHandle, result: TaskFinished) -> None:
        is_last_task = worker.is_last_task
        if worker.kind.gpu_ids:
            self.gpus.sample_memory()
            # After an error such as a device-side assertion, the process's GPU context may be unusable.
            is_last_task |= not _has_succeeded(result)
        if worker.lifecycle.state is not WorkerState.KILLED:
            worker.result = result
        self._dispatch_event(
            worker, WorkerEvent.LAST_TASK_FINISHED if is_last_task else WorkerEvent.TASK_FINISHED
        )

    def _handle_exit_timeout(self, worker_id: int) -> None:
        self._dispatch_event(self._workers[worker_id], WorkerEvent.EXIT_TIMED_OUT)

    def _stop_idle_worker(self, worker_id: int) -> None:
        if worker := self._idle_workers.get(worker_id):
            self._dispatch_event(worker, WorkerEvent.EXIT_REQUESTED)

    def _stop_idle_workers(self, keep_count: int) -> None:
        for worker_id in list(self._idle_workers)[: max(0, len(self._idle_workers) - keep_count)]:
            self._stop_idle_worker(worker_id)

    def _trim_processes(self) -> None:
        self._stop_idle_workers(keep_count=max(2, int(self._capacity.cpus.amount)))
        self._fork_servers.stop_unused_servers()
        self._loop.call_later(_TRIM_INTERVAL_SECONDS, self._trim_processes)

    # Actions

    def _register_process(self, worker: WorkerHandle) -> None:
        assert worker.pid
        worker.channels.listen()
        self._server.pids[worker.id] = worker.pid
        if worker.kind.gpu_ids:
            self.gpus.attach(worker.id, worker.pid)
        if self._actor_deadlines:
            self._actor_deadlines.clear()

    def _report_start(self, worker: WorkerHandle) -> None:
        assert worker.attempt and worker.pid
        channels = worker.channels
        channels.stdout.prefix = channels.stderr.prefix = f"({worker.attempt.options.name} pid={worker.pid}) "
        self._send_event(AttemptStarted(worker.attempt.attempt_id, worker.id, worker.pid))

    def _report_result(self, worker: WorkerHandle) -> None:
        assert worker.attempt
        attempt_id = worker.attempt.attempt_id
        worker.channels.stdout.end_task()
        worker.channels.stderr.end_task()
        self._send_event(self._build_outcome(worker, attempt_id))
        self._send_event(ResourcesReleased(attempt_id))
        del self._workers_by_attempt[attempt_id]
        worker.attempt = worker.result = None

    def _withhold_result(self, worker: WorkerHandle) -> None:
        assert worker.attempt and worker.result
        # The objects that the result refers to must outlive the worker's own references.
        if object_ids := [object_id for value in worker.result.values for object_id in value.references]:
            self._send_event(ResultsPinned(worker.attempt.attempt_id, object_ids))

    def _add_to_idle(self, worker: WorkerHandle) -> None:
        self._idle_workers[worker.id] = self._idle_workers_by_kind.setdefault(worker.kind, {})[worker.id] = (
            worker
        )
        if worker.kind.gpu_ids:
            self._loop.call_later(_GPU_IDLE_TIMEOUT_SECONDS, self._stop_idle_worker, worker.id)

    def _remove_from_idle(self, worker: WorkerHandle) -> None:
        workers_of_kind = self._idle_workers_by_kind[worker.kind]
        del self._idle_workers[worker.id], workers_of_kind[worker.id]
        if not workers_of_kind:
            del self._idle_workers_by_kind[worker.kind]

    def _send_exit(self, worker: WorkerHandle) -> None:
        if worker.kind.gpu_ids or not (
            worker.is_last_task and worker.result
        ):  # Otherwise it exits by itself.
            worker.channels.connection.send(ExitWorker(self._get_exit_timeout()))
        worker.is_last_task = True

    def _get_exit_timeout(self) -> float:
        return _SHORT_EXIT_TIMEOUT_SECONDS if self._is_closing else _EXIT_TIMEOUT_SECONDS

    def _start_exit_timer(self, worker: WorkerHandle, is_short: bool = False) -> None:
        timeout = _SHORT_EXIT_TIMEOUT_SECONDS if is_short else self._get_exit_timeout()
        worker.exit_deadline = min(worker.exit_deadline, self._loop.now + timeout)
        self._loop.call_at(worker.exit_deadline, self._handle_exit_timeout, worker.id)

    def _warn_of_blocked_exit(self, worker: WorkerHandle) -> None:
        assert worker.attempt
        self.console.print_notice(
            f"{worker.attempt.options.name} had finished, but a thread or exit handler kept its process alive, "
            "so the process was killed. Join your threads, or make them daemons."
        )

    def _kill_worker(self, worker: WorkerHandle) -> None:
        if worker.kind.gpu_ids:
            self.gpus.sample_memory()
        self._signal_worker(worker, signal.SIGKILL)

    def _signal_worker(self, worker: WorkerHandle, signal_number: int) -> None:
        parent_pid = worker.kind.selection.server.pid
        if worker.pid and parent_pid and worker.lifecycle.state in LIVE_STATES:
            signaling.signal_child(worker.pid, parent_pid, signal_number)

    def _clean_up(self, worker: WorkerHandle) -> None:
        worker.channels.connection.close()
        self._loop.cancel_timer(self._handle_exit_timeout, worker.id)
        on_cleaned_up = partial(self._dispatch_event, worker, WorkerEvent.CLEANED_UP)
        self._orphans.kill_all(
            lambda: self.save_files(worker.id, on_cleaned_up),
            (worker.kind.selection.server.pid or 0, worker.id, worker.pid),
        )

    def _report_outcome(self, worker: WorkerHandle) -> None:
        worker.channels.close()
        del self._server.connections[worker.id]
        self._server.pids.pop(worker.id, None)
        self._send_event(ClientDisconnected(worker.id))
        if worker.attempt and not isinstance(worker.end_event, ForkFailed):
            self._send_event(self._build_outcome(worker, worker.attempt.attempt_id))

        def handle_gpus_released(barrier_seconds: float) -> None:
            worker.barrier_seconds = barrier_seconds
            self._dispatch_event(worker, WorkerEvent.GPUS_RELEASED)

        if worker.kind.gpu_ids:
            self.gpus.release(worker.id, handle_gpus_released)
        else:
            handle_gpus_released(0.0)

    def _release_resources(self, worker: WorkerHandle) -> None:
        start, end_event = worker.attempt, worker.end_event
        worker.attempt = worker.result = None
        del self._workers[worker.id]
        if start:
            del self._workers_by_attempt[start.attempt_id]
            if not isinstance(end_event, ForkFailed):
                self._send_event(ResourcesReleased(start.attempt_id, worker.barrier_seconds))
            elif end_event.reason and not worker.was_stopped:
                self._wait_for_process_slot(start, end_event.reason)
                return
            else:
                self._abandon_attempt(start.attempt_id, None)
        if self._delayed_attempts:
            self._start_delayed_attempts()

    def _build_outcome(self, worker: WorkerHandle, attempt_id: int) -> AttemptFinished | AttemptCrashed:
        result, peak_memory = worker.result, self._memory.pop_peak_bytes(attempt_id)
        peak_gpu_memory, is_out_of_memory = None, False
        if worker.kind.gpu_ids:
            is_out_of_memory = (
                bool(result.retry_hints and result.retry_hints.gpu_out_of_memory)
                if result
                else mentions_gpu_out_of_memory(worker.channels.stderr.get_tail())
            )
            peak_gpu_memory = self.gpus.end_attempt(
                worker.id, bool(result and _has_succeeded(result)), is_out_of_memory
            )
        if not result:
            return AttemptCrashed(
                attempt_id, _describe_crash(worker), peak_memory, peak_gpu_memory, is_out_of_memory
            )
        if result.peak_gpu_memory:
            peak_gpu_memory = max(peak_gpu_memory or 0, result.peak_gpu_memory)
        peak_memory = max(peak_memory, result.peak_memory)
        return AttemptFinished(attempt_id, result.values, result.retry_hints, peak_memory, peak_gpu_memory)


def _has_succeeded(result: TaskFinished) -> bool:
    return all(value.kind is ValueKind.RETURNED for value in result.values)


def _describe_crash(worker: WorkerHandle) -> Value:
    assert worker.attempt
    event, signal_number = worker.end_event, None
    if isinstance(event, ChildLost):
        cause = event.cause
    else:
        assert isinstance(event, ChildExited)
        cause = f"exited with code {event.exit_code} before it had finished"
        if event.exit_code < 0:
            signal_number = -event.exit_code
            cause = f"was killed by {_describe_signal(signal_number)}"
    pid_text = f" (pid {worker.pid})" if worker.pid else ""
    message = f"The process{pid_text} that ran {worker.attempt.options.name} {cause}."
    if last_lines := worker.channels.stderr.get_tail():
        message += f" Its last lines on stderr:\n{last_lines}"
    return make_failure("WorkerCrashedError", message, signal=signal_number)


def _describe_signal(signal_number: int) -> str:
    try:
        return f"{signal.Signals(signal_number).name} ({signal.strsignal(signal_number)})"
    except ValueError:
        return f"signal {signal_number}"
