import errno
import socket
from unittest import mock

from tuner.worker import child_channel


def test_server_survives_descriptor_exhaustion():
    child_end, trial_end = socket.socketpair()
    child_end.sendall(b'{"method": "ping"}\n')
    listener = mock.Mock()
    listener.accept.side_effect = [OSError(errno.EMFILE, ""), (trial_end, ""), OSError(errno.EBADF, "")]
    child_channel._accept_requests(listener, lambda request: {"echo": request["method"]})
    with child_end:
        assert child_end.recv(100) == b'{"echo": "ping"}\n'
