"""Turns Ctrl-C and SIGTERM into requests that a fit handles between events."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import runtime
from tuner.controller.periodic_timer import PeriodicTimer

_POLL_INTERVAL_S = 0.2
_END_REASONS: dict[int, str] = {signal.SIGINT: "interrupted", signal.SIGTERM: "sigterm"}
_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_listeners: list[Callable[[str], None]] = []  # One for each running fit, in any thread.
_interrupted_program: object = None


@contextmanager
def intercept_signals(interrupt: Callable[[str], None]) -> Iterator[None]:
    """Call `interrupt(reason)` at the first SIGINT or SIGTERM. A second one has its default effect.

    A handler that the user has set is not replaced. In a worker, KeyboardInterrupt cancels the task instead.
    """
    signal_numbers, timer, in_driver = [], None, not runtime.in_worker()
    if in_driver and threading.current_thread() is threading.main_thread():
        signal_numbers = [n for n, default in _DEFAULT_HANDLERS.items() if signal.getsignal(n) == default]
    elif in_driver and not hasattr(sys, "ps1"):  # At a prompt, Ctrl-C is meant for the current line or cell.
        timer = PeriodicTimer("ctrl-c", lambda: _poll_main_thread(interrupt), _POLL_INTERVAL_S)
    _listeners.append(interrupt)
    try:
        for signal_number in signal_numbers:
            signal.signal(signal_number, _handle_signal)
        yield
    finally:
        if timer:
            timer.stop()
        _listeners.remove(interrupt)
        for signal_number in signal_numbers:
            if signal.getsignal(signal_number) is _handle_signal:
                signal.signal(signal_number, _DEFAULT_HANDLERS[signal_number])


def raise_if_interrupted() -> None:
    """Raise KeyboardInterrupt if Ctrl-C ended an earlier fit of this script, notebook cell or statement."""
    if _interrupted_program is not None and _interrupted_program == _identify_program():
        raise KeyboardInterrupt("Ctrl-C interrupted an earlier fit() of this program, so no more fits start.")


def _identify_program() -> object:
    """Return a value that is constant during one script, notebook cell or statement at a prompt."""
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        return shell.execution_count
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and not (
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
    ):
        frame = frame.f_back
    return frame


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    global _interrupted_program
    reason = _END_REASONS[signal_number]
    signal.signal(signal_number, _DEFAULT_HANDLERS[signal_number])
    if signal_number == signal.SIGINT:
        _interrupted_program = _identify_program()
    for interrupt in list(_listeners):
        interrupt(reason)


def _poll_main_thread(interrupt: Callable[[str], None]) -> None:
    """Interrupt a fit in another thread if the main thread is handling a KeyboardInterrupt, or died of one."""
    exception = sys._current_exceptions().get(threading.main_thread().ident or 0)
    if isinstance(exception or getattr(sys, "last_exc", None), KeyboardInterrupt):
        interrupt("interrupted")
