"""The driver's side of the node process: starting it, printing its output, and waiting for its exit."""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from runtime.api.client import receive_welcome
from runtime.api.threads import InternalThread
from runtime.protocol import wire
from runtime.protocol.messages import CONSOLE_DECODER, CallInDriver, StartNode, WriteOutput
from runtime.protocol.records import RunSettings
from runtime.script_state.libraries import build_python_command


class NodeProcess:
    """Starts a node, and connects to it as `client`. It calls `while_starting` before it waits for the node."""

    def __init__(self, settings: RunSettings, while_starting: Callable[[], None] = lambda: None) -> None:
        _open_standard_descriptors()
        module_name = "runtime.cluster.manager" if settings.cluster else "runtime.node.main"
        driver_socket, node_socket = socket.socketpair()
        self._console_socket, node_console_socket = socket.socketpair()
        self._console_socket.setblocking(True)  # Whatever the user has given to socket.setdefaulttimeout.
        with node_socket, node_console_socket:
            node_socket.setblocking(True)
            fds = node_socket.fileno(), node_console_socket.fileno()
            # In its own session, so that Ctrl-C reaches only the driver, and the node can clean up after it.
            self._process = subprocess.Popen(
                build_python_command(module_name, *map(str, fds)),
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if os.get_inheritable(2) else subprocess.DEVNULL,
                start_new_session=True,
            )
        self._console_thread = InternalThread("output", self._serve_console)
        self._console_thread.start()
        self._run_directory = ""
        try:
            wire.send(driver_socket, [StartNode(settings)])
            while_starting()
            self.client = receive_welcome(driver_socket)
        except BaseException:
            driver_socket.close()
            self.wait()
            raise
        self._run_directory = os.path.dirname(self.client.run.address)

    def wait(self) -> None:
        """Wait for the node, which ends the run once the driver's socket is closed."""
        self._console_thread.join()
        if self._process.wait() and self._run_directory:
            import shutil

            shutil.rmtree(self._run_directory, ignore_errors=True)

    def _serve_console(self) -> None:
        receiver = wire.Receiver(self._console_socket, CONSOLE_DECODER)
        with self._console_socket, suppress(EOFError):
            while True:
                receiver.read()
                while receiver.messages:
                    message = receiver.messages.popleft()
                    _call_function(message) if type(message) is CallInDriver else _write_output(message)


def _open_standard_descriptors() -> None:
    """Open /dev/null for any of 0, 1 and 2 that is closed, or a socket would become a standard stream."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _write_output(output: WriteOutput) -> None:
    with suppress(Exception):  # A missing, closed or full stream must not stop the run.
        stream = getattr(sys, output.stream)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(output.text.encode(encoding, "replace").decode(encoding))
        stream.flush()


def _call_function(message: CallInDriver) -> None:
    from pkgutil import resolve_name

    try:
        resolve_name(message.target)(*pickle.loads(message.pickled_arguments))
    except Exception:
        sys.excepthook(*sys.exc_info())
