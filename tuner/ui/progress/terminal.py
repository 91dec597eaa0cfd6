"""A view that stays below all other output.

rich styles it. rich's own `Live` would render it again for each printed line, and parse that line.
"""

import contextlib
import os
import random
import sys
import threading
import time
from typing import Any, TextIO

from tuner.ui import text
from tuner.ui.progress.frames import Frame

# Importing rich draws a random number, which must not come from the generator that the user has seeded.
_getrandbits, random.getrandbits = random.getrandbits, random.Random().getrandbits
try:
    from rich.console import Console
    from rich.text import Text
finally:
    random.getrandbits = _getrandbits

_STYLES = {
    "done": "green",
    "pruned": "blue",
    "running": "cyan",
    "paused": "yellow",
    "failed": "red",
    "interrupted": "yellow",
}
_ALWAYS_SHOWN_LABELS = ("done", "running", "waiting", "failed")
_BAR_WIDTH = 24
_MIN_REDRAW_INTERVAL_S = 0.05

# The cursor stays where the program's output left it, above the view. So nothing printed is ever erased,
# not even by a log handler that bypasses `sys.stdout`, and a partial line or a prompt survives.
_SAVE_CURSOR, _RESTORE_CURSOR, _NEXT_LINE, _DOWN_OR_SCROLL = "\x1b7", "\x1b8", "\x1b[B\r", "\x1bD"
_ERASE_LINE, _ERASE_BELOW = "\x1b[2K", "\x1b[J"


class TerminalView:
    """A `View` that is redrawn with ANSI escape sequences."""

    def __init__(self) -> None:
        self._file = sys.stdout
        self._console = Console(file=self._file, force_jupyter=False)
        self._lock = threading.RLock()
        self._escape_sequence = ""
        self._draw_time: float | None = None
        self._next_redraw_time = 0.0
        self._pid = os.getpid()
        self._proxies = {
            name: _StreamProxy(stream, self)
            for name in ("stdout", "stderr")
            if (stream := getattr(sys, name)).isatty()
        }
        for name, proxy in self._proxies.items():
            setattr(sys, name, proxy)

    def is_frame_due(self, elapsed_s: float) -> bool:
        """Return False while the job is in the background, where the terminal belongs to the shell."""
        try:
            return os.tcgetpgrp(self._file.fileno()) == os.getpgrp()
        except OSError, ValueError:
            return True

    def show_frame(self, frame: Frame | str) -> None:
        """Draw `frame` below the cursor, cropped to the terminal."""
        console = self._console
        width, height = console.size
        if isinstance(frame, str):
            lines = list(Text(text.escape_controls(frame)).wrap(console, width - 1))
        else:
            lines = _style_frame(frame, console.options.ascii_only)
        del lines[max(height - 2, 1) :]
        with console.capture() as capture:
            console.print(Text("\n").join(lines), width=width - 1, no_wrap=True, overflow="crop", end="")
        body = "".join(_NEXT_LINE + _ERASE_LINE + line for line in capture.get().split("\n"))
        reserve_lines = f"{_DOWN_OR_SCROLL * len(lines)}\x1b[{len(lines)}A"
        with self._lock:
            self._escape_sequence = text.escape_unencodable(
                f"{reserve_lines}{_SAVE_CURSOR}{body}{_ERASE_BELOW}{_RESTORE_CURSOR}", self._file
            )
            self._draw_frame()

    def close(self) -> None:
        """Erase the view, and restore stdout and stderr."""
        with self._lock:
            self._erase_frame()
            self._escape_sequence = ""
        for name, proxy in self._proxies.items():
            if getattr(sys, name) is proxy:
                setattr(sys, name, proxy.stream)

    def write_above(self, stream: TextIO, output: str) -> int:
        """Write `output` to `stream`, and redraw the view below it."""
        if not self._escape_sequence or os.getpid() != self._pid:
            return stream.write(output)
        with self._lock:
            self._erase_frame()
            character_count = stream.write(output)
            # Rate-limited, so that continuous output does not cause a redraw for each line.
            if (
                output.endswith(("\n", "\r"))
                and time.monotonic() > self._next_redraw_time
                and self.is_frame_due(0)
            ):
                self._next_redraw_time = time.monotonic() + _MIN_REDRAW_INTERVAL_S
                stream.flush()
                self._draw_frame()
            return character_count

    def _draw_frame(self) -> None:
        self._write_codes(self._escape_sequence)
        self._draw_time = time.monotonic()

    def _erase_frame(self) -> None:
        if self._draw_time is not None and self.is_frame_due(0):
            self._write_codes(f"{_SAVE_CURSOR}{_NEXT_LINE}{_ERASE_BELOW}{_RESTORE_CURSOR}")
        self._draw_time = None

    def _write_codes(self, codes: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # The terminal is closed.
            self._file.write(codes)
            self._file.flush()


class _StreamProxy:
    """Replaces stdout or stderr, so that output appears above the view."""

    def __init__(self, stream: TextIO, view: TerminalView) -> None:
        self.stream, self._view = stream, view

    def write(self, output: str) -> int:
        return self._view.write_above(self.stream, output)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _style_frame(frame: Frame, ascii_only: bool) -> list[Text]:
    header_line = Text.assemble((frame.title, "bold"), "  ")
    if frame.fraction is not None:
        filled = round(frame.fraction * _BAR_WIDTH)
        full, empty = "#-" if ascii_only else "━─"
        header_line.append(full * filled, "green").append(empty * (_BAR_WIDTH - filled) + "  ", "dim")
    counts = Text("  ").join(
        Text(f"{count} {label}", _STYLES.get(label, "") if count else "dim")
        for label, count in frame.counts.items()
        if count or label in _ALWAYS_SHOWN_LABELS
    )
    lines = [
        Text(),
        header_line.append(frame.position),
        counts.append(f"  {frame.timing}", "dim"),
        *map(Text, frame.notes),
    ]
    if frame.table:
        header, *rows = text.pad_cells(frame.table)
        lines += [Text(), Text("  ".join(header), "bold")]
        for name, status, *other_cells in rows:
            lines.append(
                Text.assemble(
                    name, "  ", (status, _STYLES.get(status.strip(), "")), "  ", "  ".join(other_cells)
                )
            )
    return lines
