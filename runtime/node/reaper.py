"""The node's parent, which waits for it and then removes the processes and files that it has left."""

import os
import shutil
import signal
import socket
import time
from collections.abc import Iterable

from runtime import system
from runtime.node import registry
from runtime.workers import signaling

_GRACE_PERIOD = 1.0  # For fork servers to run their libraries' exit hooks.
_KILL_TIMEOUT = (
    5  # A process that is blocked in the kernel can't be killed, and the driver waits for this one.
)


def fork_node(run_directory: str, node_sockets: Iterable[socket.socket]) -> None:
    """Return in a fork, which is the node. The orphans that the node adopts would otherwise outlive it."""
    system.adopt_orphans()
    if not (node_pid := os.fork()):
        return
    try:
        for sock in node_sockets:
            sock.close()
        os.waitpid(node_pid, 0)
        deadline = time.monotonic() + _GRACE_PERIOD
        while system.find_orphans(()) is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        signal.alarm(_KILL_TIMEOUT)
        signaling.kill_descendants()
    finally:
        registry.unregister_run(run_directory)
        shutil.rmtree(run_directory, ignore_errors=True)
        os._exit(0)
