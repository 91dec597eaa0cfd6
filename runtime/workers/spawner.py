"""The fork server of systems where forking is unsafe: it imports nothing, and starts an interpreter per worker."""

import gc
import os
import pickle
import signal
import socket
import time
from typing import NoReturn

from runtime import system
from runtime.objects.serialization import unpack
from runtime.protocol.fork_server_messages import AddSources, Configure, Fork
from runtime.script_state.libraries import build_python_command
from runtime.script_state.replay import replay
from runtime.system.portable.processes import get_worker_marker
from runtime.workers import signaling
from runtime.workers.fork_server import SOCKET_FD, ForkServer, create_worker

_STARTUP_FD = 4  # A file with what a fork would have inherited.


class Spawner(ForkServer):
    """The node sends it no imports: its workers get them all as `WorkerSettings.deferred_imports`."""

    def _handle_configure(self, command: Configure) -> None:
        self._configuration = command
        self._source_paths: set[str] = set()

    def _add_sources(self, command: AddSources) -> None:
        if command.snapshot is not None:
            self._snapshots[command.sources_id] = unpack(command.snapshot)
        self._source_paths.update(command.paths)

    def _start_child(self, command: Fork) -> int:
        assert command.worker
        snapshot = self._snapshots[command.worker.sources]
        source_paths = self._source_paths & snapshot.texts.keys()
        with open(system.create_anonymous_file("nestune-startup"), "r+b") as startup_file:
            pickle.dump((self._configuration, command.worker, snapshot, source_paths), startup_file)
            startup_file.seek(0)
            fds = {
                1: command.stdout.fd,
                2: command.stderr.fd,
                SOCKET_FD: command.socket.fd,
                _STARTUP_FD: startup_file.fileno(),
            }
            arguments = build_python_command(__name__, flags=self._configuration.context.flags)
            return os.posix_spawn(
                arguments[0],
                arguments,
                os.environ | {get_worker_marker(self._pid, command.child_id): "1"},
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, child_fd) for child_fd, fd in fds.items()],
                setpgroup=0,
                setsigmask=[signal.SIGINT],  # A cancellation stays pending until the worker has its handler.
            )

    def _kill_descendants(self) -> None:
        trees = [(self._pid, child_id, pid) for pid, child_id in self._child_ids.items()]
        while orphans := system.find_orphans(trees):
            for pid, parent_pid in orphans.items():
                signaling.signal_child(pid, parent_pid, signal.SIGKILL)
            time.sleep(0.005)


def main(node_pid: str | None = None) -> NoReturn:
    """The entry point of the spawner if `node_pid` is given, and of one of its workers otherwise."""
    if node_pid:
        Spawner().serve(int(node_pid))
    with open(_STARTUP_FD, "rb") as startup_file:
        configuration, settings, snapshot, source_paths = pickle.load(startup_file)
    node_socket = socket.socket(fileno=SOCKET_FD)
    node_socket.set_inheritable(False)
    worker = create_worker(node_socket, configuration)
    replay.use_sources(settings.sources, snapshot)
    snapshot.prepare_files(source_paths)
    worker.prepare()
    gc.freeze()
    worker.initialize(settings)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    worker.run_until_exit()
