"""Formats values as short text that is safe to print in a terminal."""

import contextlib
import re
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from tuner.core.metrics import to_plain_data

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Return `text` with control characters spelled out, so that a terminal doesn't interpret them."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_unencodable(text: str, file: TextIO) -> str:
    """Return `text` with backslash escapes for the characters that `file` can't encode."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_cell(value: Any, max_width: int = 30) -> str:
    """Return `value` on one line, truncated to `max_width`."""
    if isinstance(value, float):
        return f"{value:.6g}"
    text = escape_controls(" ".join(str(to_plain_data(value, 10)).split()))
    return text if len(text) <= max_width else text[: max(max_width - 3, 1)] + "..."


def format_assignments(values: Mapping[str, Any], max_width: int = 30) -> str:
    """Return `name=value, ...`, with each value truncated to `max_width`."""
    return ", ".join(
        f"{format_cell(name, 80)}={format_cell(value, max_width)}" for name, value in values.items()
    )


def format_count(count: float, noun: str) -> str:
    """Return "1 trial" or "2 trials"."""
    return f"{count:.10g} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in its two largest units."""
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} days {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def pad_cells(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return `rows` with each cell padded to the width of its column."""
    widths = [max(map(_measure_width, column)) for column in zip(*rows, strict=True)]
    return [
        [cell + " " * (width - _measure_width(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in rows
    ]


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as aligned text. The first row is the header."""
    header, *body = pad_cells(rows)
    separator = ["-" * _measure_width(cell) for cell in header]
    separator[-1] = separator[-1][:40]  # A long last column may wrap, and its separator should not.
    return "\n".join("  ".join(row).rstrip() for row in [header, separator, *body])


def print_message(message: str, file: TextIO | None = None) -> None:
    """Print `message` in one write. A closed terminal or pipe is ignored, since it must not end a search."""
    file = file or sys.stdout
    with contextlib.suppress(OSError, ValueError):
        print(escape_unencodable(escape_controls(message), file) + "\n", end="", file=file, flush=True)
