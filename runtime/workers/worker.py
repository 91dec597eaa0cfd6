"""A worker's main loop, from the fork to its exit."""

import _signal  # type: ignore[import-not-found]
import socket
import sys
import traceback
from collections import deque
from functools import partial
from typing import Any, NoReturn

from runtime.api.actors import unwrap_actor_class_names
from runtime.api.client import Client
from runtime.api.interrupts import install_interrupt_redelivery
from runtime.api.session import session
from runtime.api.task_context import RunningTask, worker_state
from runtime.exceptions import RaySystemError
from runtime.machine.gpus.frameworks import read_peak_gpu_bytes
from runtime.objects.serialization import unpack
from runtime.protocol.messages import (
    ExitWorker,
    ForgetProgram,
    InterruptTask,
    RunTask,
    StreamConsumed,
    TaskFinished,
)
from runtime.protocol.program import WorkerSettings
from runtime.protocol.records import Assignment, RunInfo, Value
from runtime.script_state.randomness import reseed_generators
from runtime.script_state.transfer import LoadedFunction, load_script_state
from runtime.system import CAN_FORK, PeakMemoryTracker
from runtime.workers import execution, shutdown
from runtime.workers.actor_host import ActorHost, create_actor_host
from runtime.workers.execution import TaskResult
from runtime.workers.fork_safety import find_runtime_hazard
from runtime.workers.task_environment import TaskEnvironment
from runtime.workers.zombies import zombie_reaper

# An actor's background loop never ends by itself, and other tasks may be waiting for its GPU.
_ACTOR_THREAD_TIMEOUT = 1.0
_THREAD_TIMEOUT_FRACTION = 0.7  # Of `ExitWorker.timeout`; the rest is for exit hooks.


class Worker:
    """Created once, in the fork server: whatever a fork builds for itself costs it pages to copy."""

    def __init__(self, sock: socket.socket, run: RunInfo) -> None:
        self._client = Client(sock, 0, run)
        self._queued_tasks: deque[RunTask] = deque()
        self._exit_request: ExitWorker | None = None
        self._functions: dict[
            int, Value | LoadedFunction
        ] = {}  # By program id: a `Value` until its first call.
        self._is_interruptible = False
        self._has_pending_interrupt = False
        self._interrupt_handler = self._handle_interrupt  # One bound method, to compare by identity.
        self._actor_host: ActorHost | None = None
        self._environment = TaskEnvironment(self._client.connection.send_soon)
        self._client.connection.handlers |= {
            RunTask: self._queue_task,
            ExitWorker: self._request_exit,
            ForgetProgram: self._forget_function,
            InterruptTask: self._cancel_task,
            StreamConsumed: self._record_consumed,
        }

    def prepare(self) -> None:
        """Record what the worker inherits. Call it before the fork, and again after any further import."""
        self._last_inherited_module = next(reversed(sys.modules))
        worker_state.peak_memory = PeakMemoryTracker()
        install_interrupt_redelivery()
        self._environment.prepare()

    def initialize(self, settings: WorkerSettings) -> None:
        """Call in the worker's own process, once its own socket is in place."""
        self._client.assign_id(settings.client_id)
        session.client, session.in_worker = self._client, True
        worker_state.directory, worker_state.gpu_ids = settings.directory, settings.gpu_ids
        _signal.signal(_signal.SIGINT, self._interrupt_handler)
        zombie_reaper.watch_forks()
        self._environment.initialize(settings)
        reseed_generators()

    def run_until_exit(self) -> NoReturn:
        """Run tasks until the last one or an exit request, then exit the process."""
        exit_code = 0
        try:
            self._run_tasks()
        except SystemExit as system_exit:
            exit_code = system_exit.code or 0 if isinstance(system_exit.code, int | None) else 1
            if isinstance(system_exit.code, str):
                print(system_exit.code, file=sys.stderr)
        except RaySystemError:
            exit_code = 1
        except BaseException:
            traceback.print_exc()
            exit_code = 1
        self._environment.stop_monitoring()
        host, timeout = self._actor_host, self._exit_request.timeout if self._exit_request else None
        finalize = not (host and host.is_evicted)
        if host and finalize:
            host.instance = None
        thread_timeout = _ACTOR_THREAD_TIMEOUT if host else timeout and timeout * _THREAD_TIMEOUT_FRACTION
        shutdown.exit_process(
            exit_code, self._last_inherited_module, finalize, thread_timeout, self._drop_all_functions
        )

    def _run_tasks(self) -> None:
        is_first = True
        while self._client.connection.wait_until(lambda: self._queued_tasks or self._exit_request):
            if not self._queued_tasks:
                return
            is_last = self._queued_tasks[0].is_last
            self._run_next_task(is_first)
            if is_last:
                return
            is_first = False
            zombie_reaper.reap_orphans()
            self._client.references.flush()

    def _run_next_task(self, is_first: bool) -> None:
        message, task, connection = self._queued_tasks.popleft(), worker_state.task, self._client.connection
        assert task
        peak_memory = worker_state.peak_memory if task.options.has_inbox else None
        connection.holds_cpus = True
        if message.function:
            self._functions[message.program_id] = message.function
        if not is_first:
            connection.clear_cpu_releasers()
            if peak_memory:
                peak_memory.reset()
        # An earlier task or a library's import may have replaced it, and `cancel` would have no effect.
        if _signal.getsignal(_signal.SIGINT) is not self._interrupt_handler:
            _signal.signal(_signal.SIGINT, self._interrupt_handler)
        if task.options.actor:
            host = self._actor_host = create_actor_host(self._client, task)
            failure = host.construct(
                partial(self._call_function, message.program_id, message.assignment),
                message.assignment.saved_state,
            )
            del message  # Its arguments would otherwise live as long as the actor.
            result = failure or host.serve(lambda: self._exit_request)
        else:
            result = self._run_function(task, message, is_first)
        peak_bytes = peak_memory.read_peak_bytes() if peak_memory else 0
        peak_gpu_bytes = read_peak_gpu_bytes() if task.options.resources.uses_gpu else 0
        connection.holds_cpus = False
        shutdown.flush_output()
        connection.send(TaskFinished(result.values, result.retry_hints, peak_bytes, peak_gpu_bytes))

    def _call_function(self, program_id: int, assignment: Assignment) -> Any:
        self._environment.prepare_task()
        loaded = self._functions[program_id]
        if isinstance(loaded, Value):
            loaded = self._functions[program_id] = load_script_state(
                loaded, lambda: CAN_FORK and not find_runtime_hazard()
            )
            loaded.program_id = program_id
        loaded.activate()
        if self._actor_host:
            unwrap_actor_class_names(loaded.function)
        if assignment.saved_state:
            return unpack(assignment.saved_state)
        return execution.call_function(loaded.function, assignment)

    def _drop_all_functions(self) -> None:
        for program_id in list(self._functions):
            self._drop_function(program_id, is_exiting=True)

    def _drop_function(self, program_id: int, is_exiting: bool = False) -> None:
        if isinstance(loaded := self._functions.pop(program_id, None), LoadedFunction):
            loaded.close(is_exiting)

    def _run_function(self, task: RunningTask, message: RunTask, is_first: bool) -> TaskResult:
        connection = self._client.connection
        try:
            try:
                self._is_interruptible = True
                if self._has_pending_interrupt:  # It was meant for this task or for the previous one.
                    self._has_pending_interrupt = False
                    connection.synchronize()
                elif is_first:  # A signal that arrived during the fork was lost.
                    connection.poll()
                if task.is_cancelled:
                    raise KeyboardInterrupt
                value = self._call_function(message.program_id, message.assignment)
                return execution.pack_return_value(self._client, task, value)
            finally:
                self._is_interruptible = False
        except SystemExit:
            raise
        except BaseException as error:
            self._is_interruptible = False
            if isinstance(error, KeyboardInterrupt):
                connection.synchronize()
                if task.is_cancelled:
                    return execution.pack_cancellation(task)
            return execution.pack_exception(task, error)

    def _handle_interrupt(self, *_: object) -> None:
        """Handle SIGINT, which follows an `InterruptTask` message."""
        self._has_pending_interrupt = True
        if self._is_interruptible:
            raise KeyboardInterrupt

    def _queue_task(self, message: RunTask) -> None:
        # Set here, since the same read may contain the task's cancellation. One task is assigned at a time.
        worker_state.task = RunningTask(message.assignment)
        self._queued_tasks.append(message)

    def _request_exit(self, message: ExitWorker) -> None:
        self._exit_request = message

    def _forget_function(self, message: ForgetProgram) -> None:
        self._drop_function(message.program_id)
        self._client.references.flush()

    def _cancel_task(self, message: InterruptTask) -> None:
        if (task := worker_state.task) and task.id == message.task_id:
            task.is_cancelled = True

    def _record_consumed(self, message: StreamConsumed) -> None:
        if (task := worker_state.task) and task.id == message.task_id:
            task.consumed_bytes = max(task.consumed_bytes, message.consumed_bytes)
