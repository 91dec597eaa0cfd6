"""The C library, for the system calls that Python does not wrap."""

from functools import cache
from typing import Any


@cache
def load_libc() -> Any:
    """Return the C library. ctypes is imported on first use, which keeps `import runtime` fast."""
    import ctypes

    return ctypes.CDLL(None, use_errno=True)
