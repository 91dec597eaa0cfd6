"""Selects where frames are drawn: a terminal, a notebook, or a log."""

import os
import sys
from typing import Protocol

from tuner.ui import text
from tuner.ui.progress.frames import Frame

MIN_LINE_INTERVAL_S = 30.0
_MAX_LINE_INTERVAL_S = 600.0


class View(Protocol):
    """A destination of frames."""

    def is_frame_due(self, elapsed_s: float) -> bool:
        """Return whether it would show a frame, `elapsed_s` after it was opened."""

    def show_frame(self, frame: Frame) -> None:
        """Draw `frame`."""

    def close(self) -> None:
        """Erase the last frame, where that is possible."""


class LineView(View):
    """Prints a line at growing intervals or, every `table_interval_s`, the whole frame."""

    def __init__(self, stream_name: str, table_interval_s: float | None = None) -> None:
        self._stream_name, self._table_interval_s = stream_name, table_interval_s
        self._next_frame_s = MIN_LINE_INTERVAL_S if table_interval_s is None else table_interval_s

    def is_frame_due(self, elapsed_s: float) -> bool:
        if elapsed_s < self._next_frame_s:
            return False
        line_interval_s = min(max(MIN_LINE_INTERVAL_S, elapsed_s / 20), _MAX_LINE_INTERVAL_S)
        self._next_frame_s = elapsed_s + (
            line_interval_s if self._table_interval_s is None else self._table_interval_s
        )
        return True

    def show_frame(self, frame: Frame) -> None:
        message = frame.format_line() if self._table_interval_s is None else frame.format_page() + "\n"
        text.print_message(message, getattr(sys, self._stream_name))

    def close(self) -> None:
        pass


def is_in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    return hasattr(shell, "kernel")


def is_on_terminal() -> bool:
    """Return whether stdout is a terminal that can move its cursor."""
    try:
        return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    except AttributeError, ValueError:  # There is no stdout, or it is closed.
        return False


def open_view(stream_name: str = "stdout", table_interval_s: float | None = None) -> View:
    """Return the best view for this process. The arguments apply where nothing can be redrawn."""
    if is_in_notebook():
        from tuner.ui.progress.notebook import NotebookView

        return NotebookView()
    if is_on_terminal():
        from tuner.ui.progress.terminal import TerminalView

        return TerminalView()
    return LineView(stream_name, table_interval_s)
