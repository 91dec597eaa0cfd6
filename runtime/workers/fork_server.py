"""The fork server: a process that imports the script's modules once, forks workers, and reaps them."""

import _signal  # type: ignore[import-not-found]
import gc
import io
import os
import select
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from runtime import system
from runtime.objects.serialization import unpack
from runtime.protocol import wire
from runtime.protocol.fork_server_messages import (
    COMMAND_DECODER,
    AddSources,
    ChildExited,
    ChildForked,
    Configure,
    ForgetSources,
    Fork,
    ForkFailed,
    FromForkServer,
    ImportModules,
    PreloadModules,
)
from runtime.script_state.replay import replay
from runtime.script_state.sources import SourceSnapshot
from runtime.workers import signaling
from runtime.workers.importer import Importer
from runtime.workers.worker import Worker

SOCKET_FD = 3
_EXIT_TIMEOUT_SECONDS = 10  # For the exit handlers of libraries.


class ForkServer:
    """Executes the node's commands, which arrive on `SOCKET_FD`."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=SOCKET_FD)
        self._socket.set_inheritable(False)
        self._receiver = wire.Receiver(self._socket, COMMAND_DECODER)
        self._importer = Importer(self._send_event)
        self._worker: Worker  # What each fork becomes.
        self._snapshots: dict[int, SourceSnapshot] = {}
        self._child_ids: dict[int, int] = {}  # By pid.
        self._pending_events: list[FromForkServer] = []
        self._is_prepared = False  # Whether it has only forked since `_prepare_to_fork`.
        self._handlers: dict[type, Callable[[Any], None]] = {
            Configure: self._handle_configure,
            AddSources: self._add_sources,
            ForgetSources: self._forget_sources,
            ImportModules: self._import_modules,
            PreloadModules: self._preload_modules,
            Fork: self._handle_fork,
        }

    def serve(self, parent_pid: int) -> NoReturn:
        """Run until the node closes the socket, or the process `parent_pid` dies."""
        self._pid = os.getpid()
        self._signal_pipe = os.pipe()
        os.set_blocking(self._signal_pipe[1], False)
        self._install_signal_handlers()
        system.set_parent_death_signal(parent_pid, signal.SIGHUP)
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        poller.register(self._signal_pipe[0], select.POLLIN)
        with suppress(EOFError, ConnectionError):
            while True:
                for fd, _ in poller.poll():
                    if fd == SOCKET_FD:
                        self._receiver.read()
                    else:
                        os.read(fd, 4096)
                        self._reap_children()
                while self._receiver.messages:
                    command = self._receiver.messages.popleft()
                    self._is_prepared &= type(command) is Fork
                    self._handlers[type(command)](command)
                    del command  # Closes its descriptors.
                self._flush_events()
        self._exit_process()

    def _install_signal_handlers(self) -> None:
        signal.signal(signal.SIGHUP, lambda *_: self._exit_process())
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        signal.set_wakeup_fd(self._signal_pipe[1], warn_on_full_buffer=False)

    def _handle_configure(self, command: Configure) -> None:
        self._worker = create_worker(self._socket, command)

    def _add_sources(self, command: AddSources) -> None:
        if command.snapshot is not None:
            self._snapshots[command.sources_id] = unpack(command.snapshot)
        self._snapshots[command.sources_id].prepare_files(command.paths)

    def _forget_sources(self, command: ForgetSources) -> None:
        del self._snapshots[command.sources_id]

    def _import_modules(self, command: ImportModules) -> None:
        replay.use_sources(command.sources_id, self._snapshots[command.sources_id])
        self._importer.import_modules(command.imports, command.is_replay)
        self._restore_process_settings()

    def _preload_modules(self, command: PreloadModules) -> None:
        self._importer.preload_modules(command.module_names, command.large_globals)
        self._restore_process_settings()

    def _restore_process_settings(self) -> None:
        """A module may have installed signal handlers or warning filters of its own."""
        self._install_signal_handlers()
        # `os.fork` warns of any thread, and those that remain, such as jemalloc's, are designed to be forked.
        if len(os.listdir("/proc/self/task")) > 1:
            warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"runtime\.workers\.")

    def _handle_fork(self, command: Fork) -> None:
        if not self._importer.is_fork_safe:
            return  # The node has received `ImportUnsafe`, and uses another fork server.
        try:
            pid = self._start_child(command)
        except OSError as error:
            self._pending_events.append(ForkFailed(command.child_id, error.strerror or str(error)))
            return
        self._child_ids[pid] = command.child_id
        self._pending_events.append(ChildForked(command.child_id, pid))

    def _start_child(self, command: Fork) -> int:
        if command.worker and command.worker.sources != replay.sources_id:
            replay.use_sources(command.worker.sources, self._snapshots[command.worker.sources])
        if not self._is_prepared:
            self._prepare_to_fork()
        if pid := os.fork():
            return pid
        try:
            self._detach_child(command)
            if not command.worker:
                self._child_ids.clear()
                self._pending_events.clear()
                self._receiver = wire.Receiver(self._socket, COMMAND_DECODER)
                self.serve(self._pid)
            for number in (_signal.SIGCHLD, _signal.SIGTERM, _signal.SIGHUP):
                _signal.signal(number, _signal.SIG_DFL)  # The enums of `signal` would copy 40 pages.
            system.set_parent_death_signal(self._pid, _signal.SIGKILL)
            system.adopt_orphans()
            os.setpgid(0, 0)
            self._worker.initialize(command.worker)
            self._worker.run_until_exit()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _prepare_to_fork(self) -> None:
        """After a fork, both processes copy every page that they touch, so all that can be is done before."""
        sys.stdout.flush()
        sys.stderr.flush()
        self._worker.prepare()
        gc.freeze()
        self._is_prepared = True

    def _detach_child(self, command: Fork) -> None:
        signal.set_wakeup_fd(-1)
        os.dup2(command.stdout.fd, 1)
        os.dup2(command.stderr.fd, 2)
        os.dup2(command.socket.fd, SOCKET_FD, inheritable=False)
        for file in (command.socket, command.stdout, command.stderr):
            file.close()
        self._receiver.messages.clear()  # They hold the descriptors of other workers.
        self._receiver.drop_files()
        for fd in self._signal_pipe:
            os.close(fd)
        self._importer.resources.detach_from_parent()

    def _reap_children(self) -> None:
        while self._child_ids:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if child_id := self._child_ids.pop(pid, None):
                self._pending_events.append(ChildExited(child_id, os.waitstatus_to_exitcode(status)))

    def _send_event(self, event: FromForkServer) -> None:
        self._pending_events.append(event)
        self._flush_events()

    def _flush_events(self) -> None:
        """Called once for several forks: after each fork, this process copies every page that it touches."""
        if self._pending_events:
            wire.send(self._socket, self._pending_events)
            self._pending_events.clear()

    def _kill_descendants(self) -> None:
        signaling.kill_descendants()

    def _exit_process(self) -> NoReturn:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.alarm(_EXIT_TIMEOUT_SECONDS)
        try:
            self._kill_descendants()
            self._importer.resources.run_exit_handlers()
        finally:
            os._exit(0)


def create_worker(node_socket: socket.socket, command: Configure) -> Worker:
    """Adopt the submitter's interpreter settings, and return a worker that is yet to be initialized."""
    replay.apply_context(command.context)
    with suppress(OSError):
        os.chdir(command.directory)
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(line_buffering=True)  # A crash must lose no complete line.
    # The kernel should kill a worker before the node or the driver. Forks inherit the score.
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score_file:
        score_file.write(b"500")
    return Worker(node_socket, command.run)


def main(node_pid: str) -> None:
    """The entry point of the process."""
    ForkServer().serve(int(node_pid))
