"""The socket and the output pipes between the node and a process that it starts."""

import errno
import os
import resource
import socket
from collections.abc import Callable
from typing import Any

from runtime.node.loop import AsyncConnection, EventLoop
from runtime.node.output import Console, OutputPipe
from runtime.protocol.wire import Decoder, Descriptor

# The node needs descriptors to receive objects and to read /proc, so new processes may not take the last ones.
_RESERVED_DESCRIPTORS = 16


class ChildChannels:
    """Raises OSError if the node is out of descriptors. Nothing is read before `listen`."""

    def __init__(
        self,
        loop: EventLoop,
        console: Console,
        decode: Decoder,
        on_message: Callable[[Any], None],
        on_close: Callable[[], None],
    ) -> None:
        node_socket, child_socket = socket.socketpair()
        # Kept until the child exists: macOS shuts down a socket that only a message in transit refers to.
        self.child_socket = Descriptor(child_socket.detach())
        try:
            if self.child_socket.fd + _RESERVED_DESCRIPTORS > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            self.stdout, self.stderr = (
                OutputPipe(loop, console, "stdout"),
                OutputPipe(loop, console, "stderr"),
            )
        except OSError:
            node_socket.close()
            self.child_socket.close()
            raise
        self.connection = AsyncConnection(loop, node_socket, on_message, on_close, decode=decode)

    def take_child_ends(self) -> tuple[Descriptor, Descriptor, Descriptor]:
        """Return the child's socket, stdout and stderr. Call it once."""
        return self.child_socket, self.stdout.take_write_end(), self.stderr.take_write_end()

    def listen(self) -> None:
        """Start reading. Call it when the child's pid is known, which its messages and output must not precede."""
        self.child_socket.close()
        self.connection.listen()
        self.stdout.listen()
        self.stderr.listen()

    def close(self) -> None:
        """Close the connection, and the pipes after forwarding what they hold."""
        self.child_socket.close()
        self.connection.close()
        self.stdout.close()
        self.stderr.close()
