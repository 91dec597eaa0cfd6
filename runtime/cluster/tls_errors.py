"""Keeps one TLS connection's error from closing the other connections of its thread.

After an error such as EPIPE, `ssl` leaves an entry in OpenSSL's error queue, which belongs to the thread. The
next read that would block raises that error again, on whichever socket it is. One closed connection thus ends
all the comms of a Dask event loop. See https://github.com/python/cpython/issues/148594.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any


def isolate_tls_errors(dask_address: str) -> None:
    """If `dask_address` uses TLS, make every `SSLSocket` of this process clear the queue after such an error."""
    if dask_address.startswith("tls://"):
        _patch_ssl_socket()


@cache
def _patch_ssl_socket() -> None:
    for name in ("read", "send", "do_handshake"):
        setattr(ssl.SSLSocket, name, _wrap_method(getattr(ssl.SSLSocket, name)))


def _wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call_method(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):  # Raising one of those clears the queue.
                _clear_error_queue()
            raise

    return call_method


def _clear_error_queue() -> None:
    """`ssl` has no function for this, but does it whenever it raises SSLError."""
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("invalid")
