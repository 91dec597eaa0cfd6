"""Redelivers a KeyboardInterrupt that Python has discarded because it was raised in a finalizer."""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_REDELIVERY_DELAY = 0.002


class _UnraisableHook:
    def __init__(self, previous_hook: Callable[[Any], object]) -> None:
        self._previous_hook = previous_hook

    def __call__(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
            # From another thread: a signal sent here would be handled in this hook, and discarded again.
            with suppress(RuntimeError):  # The interpreter is exiting.
                _thread.start_new_thread(_send_interrupt, (threading.get_ident(),))
                return
        self._previous_hook(unraisable)


def _send_interrupt(thread_id: int) -> None:
    time.sleep(_REDELIVERY_DELAY)
    signal.pthread_kill(thread_id, signal.SIGINT)


def install_interrupt_redelivery() -> None:
    """Make Ctrl-C and `cancel` take effect when they interrupt a `__del__` or a weak reference's callback."""
    if not isinstance(sys.unraisablehook, _UnraisableHook):
        sys.unraisablehook = _UnraisableHook(sys.unraisablehook)
